"""Telling a format by what is in its files."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from spillway.formats.arrays import Arrays, blaming
from spillway.formats.hdf5 import open_hdf5
from spillway.formats.layouts import by_step
from spillway.formats.minari_reader import read_minari
from spillway.formats.npz import open_npz
from spillway.formats.source import Source
from spillway.formats.vault import open_vault
from spillway.formats.zarr_log import open_zarr
from spillway.protocol.errors import InvalidInputError, NotFoundError

Where = str | os.PathLike[str]
Open = Callable[[Path], AbstractContextManager[Arrays]]

_READ = "Minari, flat HDF5, Zarr with episode_ends, a Flashbax Vault, or .npz files"
_HDF5_SUFFIXES, _HDF5_MAGIC = (".h5", ".hdf5", ".hdf"), b"\x89HDF"
_ZARR_DOCUMENTS = "zarr.json", ".zgroup"
# Formats that are not read, by their files' names.
_OTHERS = {
    r"meta/info\.json": "a LeRobot dataset",
    r"(.*/)?(dataset_info\.json|.*\.tfrecord.*)": "RLDS, TFRecord or another dataset library's own format",
    r".*\.(pkl|pickle|pt|pth|joblib)(\.gz)?|.*/data\.pkl": "a pickle, which could run code and is never loaded",
    r".*\.(parquet|arrow|feather)": "a Parquet or Arrow table",
    r".*\.npy": "a single NumPy array; save them together with numpy.savez",
    r".*\.(csv|tsv|json|jsonl)": "text",
    r".*\.(tar|tgz|gz|zip|7z|xz)": "an archive; unpack it first",
}


def read(source: Where | Sequence[Where], *, fields: str | Sequence[str] | None = None) -> Source:
    """Recognise and check a file, a folder or several files. The result gives blocks that `Writer.add` takes.

    Arrays keep their names. An episode's final observation is in `final_` and that name, at its last step.

    Args:
        source: A Minari dataset, flat HDF5, Zarr with `episode_ends`, a Flashbax Vault, or `.npz` files.
        fields: Only these arrays or subtrees.
    """
    sources = [source] if isinstance(source, str | os.PathLike) else source
    paths = [Path(os.path.expanduser(one)) for one in sources]
    wanted = [fields] if isinstance(fields, str) else fields
    for path in paths:
        if not path.exists():
            raise NotFoundError(f"there is nothing at {path}")
    if len(paths) == 1 and (found := _whole_dataset(paths[0], wanted)):
        return found
    files = [file for path in paths for file in (files_in(path) if path.is_dir() else [path])]
    kinds = {file: _kind_of(file) for file in dict.fromkeys(files)}

    def logs() -> Generator[tuple[Path, Arrays], None, None]:
        for file, (_, opened) in kinds.items():
            with blaming(file), opened(file) as arrays:
                yield file, by_step(arrays, is_one_of_many=len(kinds) > 1 or paths[0].is_dir())

    return Source(" and ".join(sorted({name for name, _ in kinds.values()})), logs, wanted)


def _whole_dataset(path: Path, wanted: Sequence[str] | None) -> Source | None:
    """Of the formats that are a folder."""

    def single(format: str, folder: Path, opened: Open) -> Source:
        def logs() -> Generator[tuple[Path, Arrays], None, None]:
            with blaming(folder), opened(folder) as arrays:
                yield folder, arrays

        return Source(format, logs, wanted)

    if any((path / name).is_file() or name in _zipped_names(path) for name in _ZARR_DOCUMENTS):
        return single("Zarr with episode_ends", path, open_zarr)
    for folder in (path, path / "data", *[path.parent] * (path.name == "main_data.hdf5")):
        if "minari_version" in _metadata_in(folder):
            return read_minari(folder, wanted)
    vaults = [folder for folder in (path, *sorted(path.glob("*"))) if "structure_dtype" in _metadata_in(folder)]
    if len(vaults) > 1:
        raise InvalidInputError(f"{path} holds {len(vaults)} Vaults; name one, such as {vaults[0]}")
    return single("Flashbax Vault", vaults[0], open_vault) if vaults else None


def _metadata_in(folder: Path) -> dict[str, object]:
    if not (file := folder / "metadata.json").is_file():
        return {}
    with blaming(file):
        content = json.loads(file.read_bytes())
    return content if isinstance(content, dict) else {}


def _zipped_names(path: Path) -> list[str]:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return []
    with blaming(path), zipfile.ZipFile(path) as archive:
        return archive.namelist()


def files_in(folder: Path) -> list[Path]:
    """Its `.npz` and HDF5 files, with episode 2 before episode 10."""
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if not (files := [path for path in visible if path.suffix.lower() in (".npz", *_HDF5_SUFFIXES)]):
        inside = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
        raise _not_read(folder, inside) if visible else NotFoundError(f"there is nothing at {folder}")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(32), path.name))


def is_npz(file: Path) -> bool:
    return file.suffix.lower() == ".npz" or any(name.endswith(".npy") for name in _zipped_names(file))


def _kind_of(file: Path) -> tuple[str, Open]:
    with blaming(file), file.open("rb") as stream:
        start = stream.read(len(_HDF5_MAGIC))
    if start == _HDF5_MAGIC or file.suffix.lower() in _HDF5_SUFFIXES:
        return "flat HDF5", open_hdf5
    if is_npz(file):
        return ".npz", open_npz
    raise _not_read(file, [file.name, *_zipped_names(file)])


def _not_read(path: Path, names: list[str]) -> InvalidInputError:
    for pattern, format in _OTHERS.items():
        if any(re.fullmatch(pattern, name, re.IGNORECASE) for name in names):
            return InvalidInputError(f"{path} looks like {format}. Spillway reads {_READ}")
    return InvalidInputError(f"{path} is in no format that Spillway knows. It reads {_READ}")
