"""The `import` command."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spillway import formats
from spillway.client.transport import Transport
from spillway.formats.arrays import UnknownLayoutError
from spillway.formats.recognition import files_in, is_npz
from spillway.formats.source import Source
from spillway.protocol.errors import InvalidInputError, NotFoundError, TooLargeError
from spillway.protocol.message import Column
from spillway.protocol.schema import Field, Schema
from store_server.commands import export_format
from store_server.commands.connection import connected
from store_server.commands.export_reader import ExportReader
from store_server.commands.import_target import Target
from store_server.commands.messages import counted, printable
from store_server.commands.npz_reader import NpzReader
from store_server.commands.options import Import
from store_server.commands.place import is_url, open_place
from store_server.commands.recognised_reader import RecognisedReader
from store_server.commands.terminal import progress
from store_server.storage.ingest import Upload
from store_server.storage.zarr_metadata import DOCUMENT

Reader = NpzReader | RecognisedReader

_SEGMENT_BYTES = 2**26
_SEGMENT_ROWS = 2**20
_NPZ_FLAGS = ("no_env_axis", "fields", "per_segment", "max_steps", "iteration")


def run(options: Import) -> None:
    first = options.sources[0]
    with connected(options.store) as store:
        if len(options.sources) == 1 and (is_url(first) or _is_export(Path(os.path.expanduser(first)))):
            target = _import_export(store, options)
        else:
            target = _import_files(store, options)
        kept = target.remote.info(update_zarr=True)["segments"]
    earlier = f", after {counted(target.repeated, 'segment')} imported before" if target.repeated else ""
    print(f"Imported {counted(target.added, 'segment')} into {target.name!r}{earlier}. It now has {kept:,}.")
    for writer, name in target.renamed.items():
        print(printable(f"Steps of writer {writer!r} are under {name!r}, so that they join no other run's."))
    for remark in target.remarks:
        print(printable(remark))


def _is_export(path: Path) -> bool:
    """Also an unfinished or damaged one, of which its own reader has more to say."""
    if any((path / name).exists() for name in (export_format.UNFINISHED, "segment_digest")):
        return True
    return (path / DOCUMENT).is_file() and export_format.KEY.encode() in (path / DOCUMENT).read_bytes()


def _import_export(store: Transport, options: Import) -> Target:
    for flag in _NPZ_FLAGS:
        if getattr(options, flag) is not getattr(Import, flag):
            raise InvalidInputError(f"--{flag.replace('_', '-')} is not for an export, which is read as it is")
    with open_place(options.sources[0], read_only=True) as place:
        export = ExportReader(place)
        manifest, records = export.manifest, export.records
        target = Target(store, options.dataset, manifest.name)
        present = target.imported_before([manifest.uid], options.append)[manifest.uid]
        schema = replace(
            export.schema, **{size: target.info[size] for size in ("max_steps", "max_envs") if target.info.get(size)}
        )
        for steps, envs in set(records[["steps", "envs"]].tolist()):
            schema.check_size(steps, envs)
        target.declare(schema, export.attrs, manifest.roles)
        with progress(f"Importing {target.name}", len(records)) as advance:
            for index, record in enumerate(records):
                if record["id"] in present:
                    target.repeated += 1
                else:
                    origin = export_format.origin(record, manifest.writers)
                    target.append_exported(export.segment(index), manifest.uid, record["id"], origin)
                advance(1)
    return target


def _import_files(store: Transport, options: Import) -> Target:
    paths = [Path(os.path.expanduser(source)) for source in options.sources]
    for source, path in zip(options.sources, paths, strict=True):
        if is_url(source) or (path.is_dir() and len(paths) > 1):
            raise InvalidInputError(f"{source} is not a file; import one export or folder at a time")
        if not path.exists():
            raise NotFoundError(f"there is nothing at {source}")
    if options.dataset is None and len(paths) > 1:
        raise InvalidInputError("several files need a name for their dataset; give one with --dataset")
    target = Target(store, options.dataset, paths[0].resolve().name if paths[0].is_dir() else paths[0].stem)
    known = tuple(map(Field.from_json, target.info.get("fields", ())))
    readers = _readers(paths, options, known)
    schema = _schema_for(readers, known, target.info, options.max_steps)

    with progress("Checking", sum(reader.unpacked_bytes for reader in readers)) as advance:
        by_digest = {reader.digest(advance): reader for reader in readers}
    present = target.imported_before(by_digest, options.append)
    attrs: dict[str, Any] = {}
    if isinstance(readers[0], RecognisedReader):
        attrs, target.remarks = readers[0].source.attrs, _remarks(readers[0].source)
    target.declare(schema, attrs, {})
    with progress(f"Importing {target.name}", sum(reader.steps for reader in by_digest.values())) as advance:
        for digest, reader in by_digest.items():
            # A writer for each file, so that no sequence of steps is taken to run from one into another.
            origin = {"writer": f"{printable(reader.path.stem)[:200]}-{digest[:8]}", "iteration": options.iteration}
            step = max((start + steps for start, steps in present[digest].items()), default=0)
            target.repeated += len(present[digest])
            advance(step)
            for upload in reader.blocks(step, schema.max_steps) if step < reader.steps else ():
                _append_within_limits(target, upload, digest, step, origin)
                step += upload.steps
                advance(upload.steps)
    return target


def _readers(paths: list[Path], options: Import, known: tuple[Field, ...]) -> Sequence[Reader]:
    """Files whose arrays are all `[steps, envs, ...]`, or as the flags say, are read just as they are."""
    files = files_in(paths[0]) if paths[0].is_dir() and any(paths[0].glob("*.npz")) else paths
    are_npz, has_layout_flags = all(map(is_npz, files)), options.no_env_axis or options.per_segment
    if has_layout_flags and not are_npz:
        raise InvalidInputError("--no-env-axis and --per-segment are only for .npz files")
    refusal = None
    try:
        if are_npz and (has_layout_flags or paths[0].is_file()):
            return [NpzReader(file, options, known) for file in files]
    except InvalidInputError as error:
        if has_layout_flags:
            raise
        refusal = error
    try:
        return [RecognisedReader(paths[0].resolve(), formats.read(paths, fields=options.fields))]
    except InvalidInputError as error:
        if not are_npz or not isinstance(error.__cause__, UnknownLayoutError):
            raise
        if refusal:
            raise refusal from None
    return [NpzReader(file, options, known) for file in files]


def _remarks(source: Source) -> list[str]:
    names = ", ".join(field.name for field in source.fields)
    read = f"Read {counted(source.steps, 'step')} of {counted(source.envs, 'env')} as {source.format}: {names}."
    return [read, *(f"Left out {name!r}: {reason}." for name, reason in source.left_out.items())]


def _schema_for(readers: Sequence[Reader], known: tuple[Field, ...], info: dict[str, Any], steps: int | None) -> Schema:
    """One that every file fits, or else the reason why not, before anything is stored."""
    fields = known or readers[0].fields
    may_split = not any(field.per_segment for field in fields)
    envs = info.get("max_envs") or max(reader.envs for reader in readers)
    longest = max(reader.steps for reader in readers)
    fitting = min(_SEGMENT_BYTES // max(sum(field.row_bytes for field in fields), 1), _SEGMENT_ROWS) // envs
    default = min(longest, max(fitting, 1)) if may_split else longest
    schema = Schema(fields, steps or info.get("max_steps") or default, envs)
    for reader in readers:
        try:
            schema.check_fields(reader.fields)
            schema.check_size(reader.steps, reader.envs, may_split=may_split)
        except InvalidInputError as error:
            raise InvalidInputError(f"{reader.path}: {error}") from None
    return schema


def _append_within_limits(target: Target, upload: Upload, source: str, step: int, origin: dict[str, Any]) -> None:
    """A block that is too large for this store goes in halves."""
    try:
        target.append(upload, source, step, origin | {"first_step": step})
    except TooLargeError:
        if upload.steps == 1 or any(field.per_segment for field in upload.fields):
            raise
        half = upload.steps // 2
        for start, stop in ((0, half), (half, upload.steps)):
            rows = slice(start * upload.envs, stop * upload.envs)
            part = Upload(stop - start, upload.envs, [Column(one.field, one.rows[rows]) for one in upload.columns])
            _append_within_limits(target, part, source, step + start, origin)
