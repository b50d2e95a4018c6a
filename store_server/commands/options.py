"""Each command's flags and help, apart from the libraries that it runs on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from spillway.protocol.errors import InvalidInputError, require_int
from spillway.protocol.schema import MAX_CHOSEN_SEGMENTS
from store_server.settings import Serve

DatasetName = Annotated[Positional[str], arg(metavar="DATASET")]


@dataclass(frozen=True, kw_only=True)
class Remote:
    store: Annotated[str | None, arg(metavar="URL")] = None
    """The running store. The default is SPILLWAY_URL, or else http://127.0.0.1:8750. Its token is SPILLWAY_TOKEN."""

    def __post_init__(self) -> None:
        # An unset shell variable leaves a flag empty, which must not come to mean everything, or another store.
        for name, value in vars(self).items():
            if value in ("", ()):
                raise InvalidInputError(f"{name.replace('_', '-')} is given, but empty")


@dataclass(frozen=True, kw_only=True)
class Reading(Remote):
    data: Annotated[Path | None, arg(metavar="DIR")] = None
    """In place of a running store: a data directory that none is using, or the folder of a finished run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and self.store:
            raise InvalidInputError("give either --store or --data, not both")


@dataclass(frozen=True, kw_only=True)
class Choosing(Remote):
    iteration: int | None = None
    """Only the segments of this iteration."""
    writer: str | None = None
    """Only the segments of this writer."""
    segments: tuple[int, ...] | None = None
    """Only the segments with these ids."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("the number of --segments", len(self.segments or ()), 0, MAX_CHOSEN_SEGMENTS)

    @property
    def is_everything(self) -> bool:
        return self.iteration is None and self.writer is None and self.segments is None


@dataclass(frozen=True, kw_only=True)
class Ls(Choosing, Reading):
    """List a store's datasets, or one dataset's segments."""

    dataset: Annotated[Positional[str | None], arg(metavar="[DATASET]")] = None
    """List this dataset's segments."""
    json: bool = False
    """Print JSON, for scripts."""


@dataclass(frozen=True, kw_only=True)
class Info(Reading):
    """Show a dataset's size, settings and fields."""

    dataset: DatasetName
    """The dataset's name."""
    statistics: bool = False
    """Also each field's range, mean and stored size. Those of a large dataset come from a sample."""
    json: bool = False
    """Print JSON, for scripts."""


@dataclass(frozen=True, kw_only=True)
class Episodes(Reading):
    """List a dataset's episodes, with their lengths and returns."""

    dataset: DatasetName
    """The dataset's name."""
    iteration: int | None = None
    """Only those whose last step is of this iteration."""
    writer: str | None = None
    """Only those of this writer."""
    best: bool = False
    """The complete ones by their return, highest first, in place of the latest."""
    limit: int | None = None
    """The most to show. The default is 50, or all with --json."""
    json: bool = False
    """Print JSON, for scripts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is not None:
            require_int("--limit", self.limit, 1)


@dataclass(frozen=True, kw_only=True)
class Rm(Choosing):
    """Delete a dataset, or some of its segments, for good. It first asks for the dataset's name again."""

    dataset: DatasetName
    """The dataset's name."""
    yes: bool = False
    """Do not ask. Without a terminal, this is required."""
    json: bool = False
    """Print JSON, for scripts."""


@dataclass(frozen=True, kw_only=True)
class Export(Choosing, Reading):
    """Write a dataset, or some of its segments, as ordinary Zarr to a folder or to S3, or as a Minari dataset."""

    dataset: DatasetName
    """The dataset's name."""
    destination: Annotated[Positional[str], arg(metavar="DESTINATION")]
    """A new or empty folder, or s3://BUCKET/PREFIX."""
    format: Literal["zarr", "minari"] = "zarr"
    """Minari gets the complete episodes."""
    overwrite: bool = False
    """First remove the export, whole or unfinished, that is there. Nothing else is ever removed."""


@dataclass(frozen=True, kw_only=True)
class Import(Remote):
    """Read an export, or data in another format, into a dataset. If it is interrupted, run it again."""

    sources: Annotated[Positional[tuple[str, ...]], arg(metavar="SOURCE [SOURCE ...]", help_behavior_hint="(required)")]
    """An export's folder or s3:// URL, a Minari dataset, flat HDF5, Zarr with episode_ends, a Vault, or .npz files."""
    dataset: str | None = None
    """The dataset's name. The default is that of the exported dataset, or of the file."""
    append: bool = False
    """Add to a dataset that already has other segments."""
    no_env_axis: bool = False
    """For .npz: the arrays are [steps, ...], the log of one env."""
    fields: tuple[str, ...] | None = None
    """Read only these arrays."""
    per_segment: tuple[str, ...] | None = None
    """For .npz: these arrays are [envs, ...]. Each file is then one segment."""
    max_steps: int | None = None
    """A new dataset's longest segment. The default is as many steps as fit in 64 MiB."""
    iteration: int | None = None
    """The iteration to record."""

    def __post_init__(self) -> None:
        if not self.sources or not all(self.sources):
            raise InvalidInputError("expected a file, a folder or an s3:// URL to import")
        super().__post_init__()
        for name, least in (("max_steps", 1), ("iteration", 0)):
            if (value := getattr(self, name)) is not None:
                require_int(f"--{name.replace('_', '-')}", value, least)


@dataclass(frozen=True)
class Verify:
    """Check every shard of a data directory. The exit status is 1 if damage remains.

    Without a flag it changes nothing, and a store may be running. With one, stop the store first.
    """

    data: Annotated[Path, arg(help_behavior_hint=f"(default: SPILLWAY_DATA, or else {Serve.data})")] = Serve.data
    """The data directory."""
    drop_damaged: bool = False
    """Delete the segments that are damaged."""
    rebuild_catalog: bool = False
    """Make a new catalog from the Zarr tree. The old one, if any, is kept under another name."""
