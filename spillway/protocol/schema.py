"""A dataset's fields and segment size, and the checks that a segment must pass."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spillway.protocol.arithmetic import divided
from spillway.protocol.caching import cached_property
from spillway.protocol.errors import InvalidInputError, require_int
from spillway.protocol.packing import MOST_SPARE, Packing, codes_for

ROW_IDS, WEIGHTS = "_row", "_weight"
WIDE_ROW_BYTES = 256  # below this, a frame's header and index entry eat most of what compression saves
MAX_CHOSEN_SEGMENTS = 4096  # their ids travel in a URL
MAX_NAME_LENGTH = 256
MAX_AXES = 16
MAX_ROW_BYTES = 2**28
MAX_SEGMENT_ROWS = 2**24
MAX_NARROW_BYTES = 2**30

_NATIVE_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_BYTE_DTYPES = (
    *("int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "int1", "uint1"),
)
_LONG_ITEMSIZES = {"float128": 16, "complex256": 32}  # kept as a last axis of bytes
# Zarr readers know neither JAX's extra dtypes nor long doubles, so those are kept as their bits.
STORED_DTYPES = {
    **{name: name for name in _NATIVE_DTYPES},
    **dict.fromkeys((*_BYTE_DTYPES, *_LONG_ITEMSIZES), "uint8"),
    "bfloat16": "uint16",
}

KeyPath = tuple[str | int, ...]


def check_dataset_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", name):
        raise InvalidInputError(
            f"dataset name {name!r} must be 1 to 128 ASCII letters, digits, '.', '_' or '-', "
            "and start with a letter or digit"
        )
    return name


@dataclass(frozen=True)
class Field:
    """One pytree leaf. `shape` is that of one row; `path` is where the leaf sits in the tree.

    A wide field is stored as a zstd frame for each row, and any other as one for each segment. Packing comes first.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: KeyPath
    wide: bool
    per_segment: bool = False
    key_impl: str | None = None
    packing: Packing | None = None

    @classmethod
    def create(
        cls,
        name: Any,
        dtype: Any,
        shape: Any,
        path: Any = None,
        wide: Any = None,
        per_segment: Any = False,
        key_impl: Any = None,
        packing: Any = None,
    ) -> "Field":
        """A field from values that nobody has checked yet."""
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InvalidInputError(f"field name {name!r} must be 1 to {MAX_NAME_LENGTH} printable characters")

        def require(condition: bool, complaint: str) -> None:
            if not condition:
                raise InvalidInputError(f"field {name!r} {complaint}", field=name)

        path = (name,) if path is None else path
        require(
            isinstance(dtype, str) and dtype in STORED_DTYPES,
            f"has dtype {dtype}; expected bool, an integer, a float or a complex type",
        )
        require(
            isinstance(shape, list | tuple)
            and len(shape) <= MAX_AXES
            and all(type(edge) is int and edge >= 0 for edge in shape),
            f"has row shape {shape}; expected at most {MAX_AXES} lengths of 0 or more",
        )
        require(
            isinstance(path, list | tuple)
            and all(type(key) in (str, int) for key in path)
            and field_name(tuple(path), per_segment is True) == name,
            f"has path {path!r}; expected the strings and integers that, joined by dots, give its name",
        )
        require(isinstance(per_segment, bool) and isinstance(wide, bool | None), "needs true or false for its flags")
        require(
            key_impl is None or (isinstance(key_impl, str) and key_impl.isidentifier() and dtype == "uint32"),
            f"has key_impl {key_impl!r}; expected the name of a JAX generator, on uint32 data",
        )
        itemsize = _LONG_ITEMSIZES.get(dtype) or np.dtype(STORED_DTYPES[dtype]).itemsize
        require(
            math.prod(max(edge, 1) for edge in shape) * itemsize <= MAX_ROW_BYTES,
            f"has rows of shape {tuple(shape)}; a row may have at most {MAX_ROW_BYTES} bytes",
        )
        row_bytes = math.prod(shape) * itemsize
        if packing is not None:
            packing = _checked_packing(packing, dtype, tuple(shape), require)
            require(packing.row_bytes < row_bytes, "has a packing that does not make its rows smaller")
            row_bytes = packing.row_bytes
        wide = row_bytes >= WIDE_ROW_BYTES if wide is None else wide and row_bytes > 0
        return cls(name, dtype, tuple(shape), tuple(path), wide, per_segment, key_impl, packing)

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Field":
        name, dtype, shape, path, wide = map(body.get, ("name", "dtype", "shape", "path", "wide"))
        per_segment = body.get("per_segment", False)
        return cls.create(name, dtype, shape, path, wide, per_segment, body.get("key_impl"), body.get("packing"))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype,
            "shape": list(self.shape),
            "path": list(self.path),
            "wide": self.wide,
            "per_segment": self.per_segment,
            "key_impl": self.key_impl,
        } | ({"packing": self.packing.to_json()} if self.packing else {})

    def without_packing(self) -> "Field":
        return replace(self, packing=None)

    @cached_property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(STORED_DTYPES[self.dtype]).newbyteorder("<")

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape, _LONG_ITEMSIZES[self.dtype]) if self.dtype in _LONG_ITEMSIZES else self.shape

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.stored_shape) * self.stored_dtype.itemsize

    @cached_property
    def stored_row_bytes(self) -> int:
        """What zstd is given of each row."""
        return self.packing.row_bytes if self.packing else self.row_bytes

    def leading_shape(self, steps: int, envs: int) -> tuple[int, ...]:
        return (envs,) if self.per_segment else (steps, envs)

    def row_count(self, steps: int, envs: int) -> int:
        return math.prod(self.leading_shape(steps, envs))

    def values(self, rows: np.ndarray) -> np.ndarray:
        """`[count, row_bytes]` bytes seen as `[count, *shape]`, or as their bits if NumPy lacks the dtype."""
        dtype = self.dtype if self.dtype in _LONG_ITEMSIZES else self.stored_dtype
        return rows.reshape(-1).view(dtype).reshape(len(rows), *self.shape)

    def describe(self) -> str:
        dtype = f"{self.key_impl} key data" if self.key_impl else self.dtype
        return f"{'per-segment ' if self.per_segment else ''}dtype {dtype} with rows of shape {self.shape}"


def _checked_packing(given: Any, dtype: str, shape: tuple[int, ...], require: Callable[[bool, str], None]) -> Packing:
    types = {name: type(value) for name, value in given.items()} if isinstance(given, dict) else None
    require(
        types == {"bits": int, "signed": bool, "spare": int} and 0 <= given["spare"] <= MOST_SPARE,
        f"has packing {given!r}; expected bits, signed, and a spare of 0 to {MOST_SPARE}",
    )
    require(
        (given["bits"], given["signed"]) in codes_for(dtype),
        f"has packing {given!r}; the (bits, signed) that {dtype} can take are {codes_for(dtype)}",
    )
    return Packing(dtype, shape, **given)


def field_name(path: KeyPath, per_segment: bool) -> str:
    """Keys joined by dots. A tree that is one bare array has no keys, and gets a stock name."""
    if not path:
        return "per_segment" if per_segment else "data"
    return ".".join(map(str, path))


def row_shape(name: str, shape: Sequence[int], per_segment: bool) -> tuple[int, ...]:
    """What is left of an array's shape after `[steps, envs]`, or after `[envs]` for a per-segment field."""
    leading = 1 if per_segment else 2
    if len(shape) < leading:
        expected = "[envs, ...]" if per_segment else "[steps, envs, ...]"
        raise InvalidInputError(f"field {name!r} has shape {tuple(shape)}; expected {expected}", field=name)
    return tuple(shape[leading:])


def segment_size(shapes: Sequence[tuple[Field, tuple[int, ...]]]) -> tuple[int, int]:
    """The steps and envs that all arrays share. The majority decides, so that an error names the odd one out."""
    sizes = Counter(shape[:2] for field, shape in shapes if not field.per_segment)
    if not sizes:
        raise InvalidInputError("a segment needs at least one field of shape [steps, envs, ...]")
    steps, envs = min(sizes, key=lambda size: (-sizes[size], size))
    example = next(field.name for field, shape in shapes if not field.per_segment and shape[:2] == (steps, envs))
    for field, shape in shapes:
        expected = field.leading_shape(steps, envs)
        if shape[: len(expected)] != expected:
            raise InvalidInputError(
                f"field {field.name!r} has shape {shape}; expected it to start with {expected}, "
                f"since {example!r} has {steps} steps of {envs} envs",
                field=field.name,
            )
    if not steps or not envs:
        raise InvalidInputError(
            f"field {example!r} has {steps} steps of {envs} envs; expected at least one of each", field=example
        )
    return steps, envs


def select_names(known: Sequence[str], wanted: Iterable[str]) -> set[str]:
    """The fields that `wanted` stands for. The name of a subtree stands for all its leaves."""
    chosen = set()
    for name in wanted:
        matches = [name] if name in known else [other for other in known if other.startswith(f"{name}.")]
        if not matches:
            expected = ", ".join(map(repr, known))
            raise InvalidInputError(f"there is no field {name!r}; expected one of {expected}", field=name)
        chosen.update(matches)
    return chosen


def select_fields(fields: Sequence[Field], wanted: Sequence[str]) -> list[Field]:
    """The fields that a read asks for, in the schema's order. Naming none gives all but the per-segment ones."""
    names = select_names([field.name for field in fields], wanted)
    return [field for field in fields if (field.name in names if wanted else not field.per_segment)]


@dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]
    max_steps: int
    max_envs: int

    def __post_init__(self) -> None:
        require_int("max_steps", self.max_steps, 1)
        require_int("max_envs", self.max_envs, 1)
        _check_names(self.fields)
        if not any(field.row_bytes and not field.per_segment for field in self.fields):
            raise InvalidInputError("a dataset needs at least one field of shape [steps, envs, ...] that is not empty")
        narrow_bytes = sum(self.segment_bytes(field) for field in self.fields if not field.wide)
        if self.segment_rows > MAX_SEGMENT_ROWS or narrow_bytes > MAX_NARROW_BYTES:
            raise InvalidInputError(
                f"{self.max_steps} steps of {self.max_envs} envs are too many for one segment, which holds at most "
                f"{MAX_SEGMENT_ROWS} rows and {MAX_NARROW_BYTES} bytes of narrow fields; lower max_steps"
            )

    @property
    def segment_rows(self) -> int:
        return self.max_steps * self.max_envs

    def row_ids(self, segments: Any, steps: Any = 0, envs: Any = 0) -> Any:
        """The id of this step of this env in this segment. Integers and int64 arrays broadcast together.

        Every segment has the ids of a full one, so an id never depends on what other segments hold.
        """
        return segments * self.segment_rows + self.cells(steps, envs)

    def cells(self, steps: Any, envs: Any) -> Any:
        """The place of this step of this env within its segment."""
        return steps * self.max_envs + envs

    def locate(self, row_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The segment, step and env of each row."""
        segments, cells = self.segments_and_cells(row_ids)
        return segments, *self.steps_and_envs(cells)

    def segments_and_cells(self, row_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return divided(row_ids, self.segment_rows)

    def steps_and_envs(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return divided(cells, self.max_envs)

    def segment_bytes(self, field: Field) -> int:
        return field.row_count(self.max_steps, self.max_envs) * field.stored_row_bytes

    def check_fields(self, fields: Sequence[Field]) -> None:
        """Require the same fields as this schema has, in any order."""
        if tuple(fields) == self.fields:
            return
        _check_names(fields)
        given = {field.name: field for field in fields}
        for expected in self.fields:
            field = given.pop(expected.name, None)
            if field is None:
                raise InvalidInputError(
                    f"field {expected.name!r} is missing; expected {expected.describe()}", field=expected.name
                )
            if field.describe() != expected.describe():
                raise InvalidInputError(
                    f"field {field.name!r} has {field.describe()}; expected {expected.describe()}", field=field.name
                )
        for name in given:
            known = ", ".join(repr(field.name) for field in self.fields)
            raise InvalidInputError(f"field {name!r} is not in the dataset; expected only {known}", field=name)

    def check_size(self, steps: int, envs: int, *, may_split: bool = False) -> None:
        """Require a block to fit a segment, or to fit several if it may be split along time."""
        if steps <= self.max_steps and envs <= self.max_envs:
            return
        looks_env_major = steps == self.max_envs != envs and envs <= self.max_steps
        if may_split and envs <= self.max_envs and not looks_env_major:
            return
        hint = "; it looks env-major, so swap its first two axes" if looks_env_major else ""
        raise InvalidInputError(
            f"the segment has {steps} steps of {envs} envs; expected at most {self.max_steps} steps "
            f"of {self.max_envs} envs{hint}"
        )


@dataclass(frozen=True, kw_only=True)
class PartialSchema:
    """What is known of a schema so far."""

    fields: tuple[Field, ...] | None = None
    max_steps: int | None = None
    max_envs: int | None = None

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "PartialSchema":
        fields = tuple(map(Field.from_json, body.get("fields") or ())) or None
        return PartialSchema(fields=fields, max_steps=body.get("max_steps"), max_envs=body.get("max_envs"))

    def schema(self) -> Schema | None:
        if self.fields is None or self.max_steps is None or self.max_envs is None:
            return None
        return Schema(self.fields, self.max_steps, self.max_envs)

    def schema_for(self, fields: tuple[Field, ...], steps: int, envs: int) -> Schema:
        """The schema, with whatever is still undeclared taken from a segment."""
        return Schema(self.fields or fields, self.max_steps or steps, self.max_envs or envs)


def _check_names(fields: Sequence[Field]) -> None:
    for name, count in Counter(field.name for field in fields).items():
        if count > 1:
            raise InvalidInputError(f"{count} fields are named {name!r}; rename all but one", field=name)
        if name in (ROW_IDS, WEIGHTS):
            kept_for = "row ids" if name == ROW_IDS else "importance weights"
            raise InvalidInputError(f"field name {name!r} is kept for {kept_for} in replies; rename it", field=name)
    branches = {(field.per_segment, field.path[:depth]) for field in fields for depth in range(len(field.path))}
    for field in fields:
        if (field.per_segment, field.path) in branches:
            raise InvalidInputError(f"field {field.name!r} is both an array and a subtree", field=field.name)
