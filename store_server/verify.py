"""The `verify` command."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tyro
from rich.console import Console
from rich.progress import track

from store_server.protocol.errors import NotFoundError
from store_server.storage import rebuild, scrub
from store_server.storage.data_directory import DataDirectory
from store_server.storage.layout import Layout


@dataclass(frozen=True)
class Verify:
    """Check every shard of a data directory. The exit status is 1 if damage remains.

    Without a flag it changes nothing, and a store may be running. With one, stop the store first.
    """

    data: Path = Path("spillway-data")
    """The data directory."""
    drop_damaged: tyro.conf.FlagCreatePairsOff[bool] = False
    """Delete the segments that are damaged."""
    rebuild_catalog: tyro.conf.FlagCreatePairsOff[bool] = False
    """Make a new catalog from the Zarr tree. The old one, if any, is kept under another name."""


def verify(options: Verify) -> bool:
    """Whether the directory is sound at the end."""
    layout = Layout(options.data)
    if not layout.zarr_root.is_dir():
        raise NotFoundError(f"{layout.path} is not a data directory: it has no zarr/")
    layout.check_format()
    changes = options.drop_damaged or options.rebuild_catalog
    with ExitStack() as stack:
        if changes:
            stack.enter_context(layout.claimed())
        total, damaged = _rebuild(layout, options) if options.rebuild_catalog else _scrub(layout, options)
    for damage in damaged:
        print(f"{'Dropped' if options.drop_damaged else 'Damaged'}: {damage}")
    print(f"Checked {total} segments: {total - len(damaged)} sound, {len(damaged)} damaged.")
    if damaged and not options.drop_damaged:
        print("Nothing was changed. Restore those files, or add --drop-damaged to delete the segments.")
        return False
    if changes:
        DataDirectory(layout.path).close()  # removes dropped shards, and writes the Zarr metadata again
    if options.rebuild_catalog:
        print("Rebuilt the catalog.")
    return True


def _scrub(layout: Layout, options: Verify) -> tuple[int, list[scrub.Damage]]:
    layout.check_catalog()
    console = Console(stderr=True)
    total, damaged = scrub.scrub(
        layout, partial(track, console=console, transient=True, disable=not console.is_terminal)
    )
    if options.drop_damaged:
        scrub.drop(layout, damaged)
    return total, damaged


def _rebuild(layout: Layout, options: Verify) -> tuple[int, list[scrub.Damage]]:
    datasets = rebuild.recover(layout)
    damaged = [damage for dataset in datasets for damage in dataset.damaged]
    if options.drop_damaged or not damaged:
        rebuild.replace_catalog(layout, datasets)
    return sum(len(dataset.segments) for dataset in datasets) + len(damaged), damaged
