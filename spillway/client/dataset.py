"""A handle on one dataset of a store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol

import numpy as np

from spillway.client.batches import Batch
from spillway.client.codecs import codec_of
from spillway.client.episodes import Listed, list_episodes
from spillway.client.epochs import EpochPlan
from spillway.client.iterators import BatchIterator
from spillway.client.pytree import flatten
from spillway.client.reading import names_of, placement_for, scope_of
from spillway.client.remote import RemoteDataset
from spillway.client.sampler import Samples, draw_query, window_query
from spillway.client.session import Session
from spillway.client.stream import DEFAULT_PENDING_BYTES
from spillway.client.structures import Structures
from spillway.client.survey import Pack
from spillway.client.transitions import Transitions, transition_query, transitions_in
from spillway.client.writer import Writer
from spillway.protocol.errors import InvalidInputError, NotFoundError, require_int, require_number
from spillway.protocol.replay import MAX_SAMPLES_AT_ONCE, MAX_SAMPLES_PER_INSERT, check_priorities
from spillway.protocol.schema import Field, select_fields


class _Owner(Protocol):
    """What a dataset needs of its `Store`."""

    session: Session


class Dataset:
    """Get one from `Store.dataset`. The dataset itself is created by its first segment or its first setting.

    It may be shared by threads, inherited through a fork, and pickled, and so may its iterators.
    """

    def __init__(self, store: _Owner, name: str, example: Any) -> None:
        self.session = store.session
        self.remote = RemoteDataset(store.session.transport, name)
        self.name = name
        self._example = None if example is None else flatten(example)[1]
        self._listed: Listed | None = None

    def __repr__(self) -> str:
        return f"Dataset({self.remote.url!r})"

    def __len__(self) -> int:
        """The rows that are stored now."""
        return self.remote.info_if_exists().get("rows", 0)

    def __bool__(self) -> bool:
        """A handle is true even if its dataset is empty."""
        return True

    @property
    def _structures(self) -> Structures:
        return Structures(self._example, self.session.written_to(self.name))

    def writer(
        self,
        name: str | None = None,
        *,
        first_step: int = 0,
        resume: bool = False,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        timeout: float | None = None,
        pack: Pack = False,
    ) -> Writer:
        """Start a stream of segments. Leaving its `with` block waits until all are stored.

        Args:
            name: Recorded with each segment. The default is random.
            first_step: Where this writer's count of steps starts, if it carries on an earlier one's.
            resume: Take over from the earlier writers of this name. Their segments that hold step `first_step` or a
                later one are dropped before this returns, and whatever they still send gets `ConflictError`.
            max_pending_bytes: `add` blocks while this much is waiting to be compressed or sent.
            timeout: Seconds for which the dataset's ratio may hold a segment back. The default is the store's timeout.
            pack: If this writer makes the dataset's schema, pack the fields that gain from it, or only those named.
        """
        return Writer(self, name, first_step, max_pending_bytes, resume, timeout, pack)

    def gather(self, rows: Any, *, fields: str | Sequence[str] | None = None, device: Any = None) -> Batch:
        """Read the rows with these ids, in this order. `fields` and `device` are as for `minibatches`."""
        rows = np.asarray(rows)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise InvalidInputError(f"rows must be a flat list of integers, not {rows.dtype} of shape {rows.shape}")
        device, names = placement_for(device, len(rows)), names_of(fields)
        reply = self.remote.gather(rows, names, self.remote.uid_for(rows))
        return self._structures.batch_of(reply, names, device)

    def minibatches(
        self,
        size: int,
        *,
        length: int | None = None,
        within_episode: bool = False,
        epochs: int = 1,
        seed: int = 0,
        iteration: int | None = None,
        writer: str | None = None,
        segments: Sequence[int] | None = None,
        envs: range | None = None,
        rank: int = 0,
        world_size: int = 1,
        fields: str | Sequence[str] | None = None,
        device: Any = None,
    ) -> Iterator[Batch]:
        """Shuffled epochs over the rows that are stored now. Each has every row once, so its last batch may be short.

        Args:
            size: Rows in a minibatch, or sequences if there is a `length`.
            length: Shuffle whole sequences of this many consecutive steps of one env of one writer, which gives leaves
                of `[size, length, ...]`. Steps that fill no sequence, before a gap or at the end, are left out.
            within_episode: Cut those sequences from each episode's start, and leave out what remains of it.
            epochs: Passes over the rows, each in another order.
            seed: The same seed and rows give the same order.
            iteration: Only segments of this iteration.
            writer: Only segments of this writer.
            segments: Only the segments with these ids.
            envs: Only this range of envs.
            rank: Which of `world_size` readers this is.
            world_size: How many readers split each epoch between them. They need the same seed and the same rows.
            fields: Only these fields or subtrees. The default is all but the per-segment fields.
            device: A JAX device, a platform such as "gpu", or a `NamedSharding` of the first axis, to decode to. The
                default gives NumPy arrays.
        """
        epochs, scope = require_int("epochs", epochs, 1), scope_of(iteration, writer, segments, envs)
        plan = self._epoch_plan(size, length, within_episode, seed, scope, rank, world_size, fields, device)
        return BatchIterator(plan.epochs(plan.snapshot(), range(epochs)))

    def to_torch(
        self,
        size: int,
        *,
        length: int | None = None,
        within_episode: bool = False,
        seed: int = 0,
        iteration: int | None = None,
        writer: str | None = None,
        envs: range | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        fields: str | Sequence[str] | None = None,
    ) -> Any:
        """For `DataLoader(..., batch_size=None)`. Each pass gives every row once, as tensors, in another order.

        The arguments are those of `minibatches`. `rank` and `world_size` are by default `torch.distributed`'s.
        """
        from spillway.client.torch_feed import TorchFeed, rank_among

        scope, (rank, world_size) = scope_of(iteration, writer, None, envs), rank_among(rank, world_size)
        return TorchFeed(self._epoch_plan(size, length, within_episode, seed, scope, rank, world_size, fields, None))

    def _epoch_plan(
        self,
        size: int,
        length: int | None,
        within_episode: bool,
        seed: int,
        scope: dict[str, Any],
        rank: int,
        world_size: int,
        fields: str | Sequence[str] | None,
        device: Any,
    ) -> EpochPlan:
        size, world_size = require_int("size", size, 1), require_int("world_size", world_size, 1)
        rank, seed = require_int("rank", rank, 0, world_size - 1), require_int("seed", seed, 0, 2**64 - 1)
        length = None if length is None else require_int("length", length, 1)
        device, names, info = placement_for(device, size), names_of(fields), self.remote.info()
        stored = [Field.from_json(field) for field in info["fields"]]
        if not stored:
            raise InvalidInputError(f"dataset {self.name!r} has no rows yet")
        chosen = select_fields(stored, names)
        self._structures.check_example(chosen, stored)
        scope = scope | {"length": length, "within_episode": within_episode or None}
        query = {"size": size, "seed": seed, "rank": rank, "world_size": world_size, "fields": names}
        return EpochPlan(self.remote, info, scope, query, chosen, device, self._structures.assembler(length))

    def episodes(self) -> dict[str, np.ndarray]:
        """The stored episodes, in the order in which their last steps arrived, as arrays of one length.

        They are "writer", "env", "start", "length", "return", "iteration", "complete", "terminated" and "row".
        """
        episodes, self._listed = list_episodes(self.remote)
        return episodes

    def episode(self, index: int, *, fields: str | Sequence[str] | None = None, device: Any = None) -> Batch:
        """One episode, with leaves of `[length, ...]`. `fields` and `device` are as for `minibatches`.

        `index` is into what this handle's `episodes` last gave, so an eviction never makes it another episode. One
        that is negative or past the end of that list counts the episodes that are stored now.
        """
        index, names = require_int("index", index, -(2**63)), names_of(fields)
        query = self._listed.query(index) if self._listed and 0 <= index < len(self._listed.rows) else {"index": index}
        reply = self.remote.read("GET", "episode", query | {"fields": names})
        return self._structures.batch_of(reply, names, placement_for(device, len(reply.rows)))

    def sample(
        self,
        size: int,
        *,
        seed: int | None = None,
        length: int | None = None,
        within_episode: bool = False,
        priority_exponent: float = 0.0,
        importance_exponent: float = 1.0,
        min_rows: int | None = None,
        min_iteration: int | None = None,
        timeout: float | None = None,
        fields: str | Sequence[str] | None = None,
        device: Any = None,
    ) -> Batch:
        """Draw with replacement from the rows that are stored now, in one round trip. It waits until there are some.

        Args:
            size: Rows to draw, or windows if there is a `length`.
            seed: The same seed, rows and priorities give the same batch. The default is random.
            length: Draw windows of this many consecutive steps of one env of one writer, which gives leaves of
                `[size, length, ...]`. A window's priority is its first row's.
            within_episode: Draw only windows that stay within one episode.
            priority_exponent: A row's chance is in proportion to its priority to this power, so 0 is uniform.
            importance_exponent: `batch.weights` are in proportion to 1 / chance to this power.
            min_rows: Wait until there are this many acceptable rows.
            min_iteration: Accept only rows of this iteration or a later one.
            timeout: Seconds to wait for rows, or for the ratio, before `NotReadyError`. The default is the store's
                timeout, and `math.inf` waits for ever.
            fields: As for `minibatches`.
            device: As for `minibatches`.
        """
        query = draw_query(size, seed, priority_exponent, importance_exponent, min_rows, min_iteration)
        query |= window_query(length, within_episode)
        return Samples(
            self.remote, query, names_of(fields), placement_for(device, size), self._structures, timeout
        ).one()

    def samples(
        self,
        size: int,
        *,
        seed: int | None = None,
        length: int | None = None,
        within_episode: bool = False,
        priority_exponent: float = 0.0,
        importance_exponent: float = 1.0,
        min_rows: int | None = None,
        min_iteration: int | None = None,
        timeout: float | None = None,
        fields: str | Sequence[str] | None = None,
        device: Any = None,
        ahead: int = 2,
    ) -> Iterator[Batch]:
        """`sample` without end.

        Up to `ahead` batches, from 0 to 64, are drawn before their turn. More is faster where batches are small, but
        new rows and priorities show that many batches late.
        """
        query = draw_query(size, seed, priority_exponent, importance_exponent, min_rows, min_iteration)
        query |= window_query(length, within_episode)
        ahead, device = require_int("ahead", ahead, 0, MAX_SAMPLES_AT_ONCE), placement_for(device, size)
        return BatchIterator(Samples(self.remote, query, names_of(fields), device, self._structures, timeout, ahead))

    def transitions(
        self,
        size: int,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        stack: Mapping[str, int] | None = None,
        padding: Literal["first", "zero"] = "first",
        seed: int | None = None,
        priority_exponent: float = 0.0,
        importance_exponent: float = 1.0,
        min_rows: int | None = None,
        min_iteration: int | None = None,
        timeout: float | None = None,
        fields: str | Sequence[str] | None = None,
        device: Any = None,
    ) -> Transitions:
        """As `sample`, and the batch also has each row's n-step `returns`, `discounts` and `next_data`.

        Args:
            n_step: How many rewards to sum, unless the episode ends sooner.
            discount: By which each later reward counts less.
            stack: Fields or subtrees, each with a number of frames. Leaves are `[size, frames, ...]`, oldest first.
            padding: What a stack has before its episode's start: the first frame again, as in Gymnasium, or zeros.
        """
        query = draw_query(size, seed, priority_exponent, importance_exponent, min_rows, min_iteration)
        query |= transition_query(n_step, discount, stack, padding) | {"fields": names_of(fields)}
        device = placement_for(device, size)
        reply = self.remote.transport.waiting(
            lambda wait: self.remote.read("GET", "transitions", query | {"timeout": wait}), timeout
        )
        return transitions_in(reply, query, self._structures, device)

    def update_priorities(self, rows: Any, priorities: Any) -> None:
        """Set a priority of 0 or more for each row, or for each window of `[size, length]` rows.

        Rows that have been evicted are ignored, and a repeated row gets its last value.
        """
        rows, priorities = np.asarray(rows), np.asarray(priorities)
        if (rows.size and rows.dtype.kind not in "iu") or not np.can_cast(priorities.dtype, np.float64):
            raise InvalidInputError(
                f"expected integer rows and real priorities, not {rows.dtype} and {priorities.dtype}"
            )
        if rows.ndim == 2 and rows.size and priorities.ndim == 1:
            rows = rows[:, 0]
        checked = check_priorities(rows, priorities.astype(np.float64))
        self.remote.update_priorities(rows.ravel(), checked.ravel(), self.remote.uid_for(rows))

    def set_ratio(self, samples_per_insert: float | None, *, tolerance: int = 0, min_rows: int = 0) -> None:
        """Make `sample` and all writers wait for each other. This is a setting of the dataset, and None removes it.

        Args:
            samples_per_insert: How many rows or windows are drawn for each row that is added.
            tolerance: By how many samples either side may be ahead before it waits.
            min_rows: The first so many rows earn no samples, and sampling waits for them.
        """
        if samples_per_insert is None:
            with suppress(NotFoundError):
                self.remote.set_ratio(None)
            return
        ratio = {
            "samples_per_insert": require_number("samples_per_insert", samples_per_insert, MAX_SAMPLES_PER_INSERT),
            "tolerance": require_int("tolerance", tolerance),
            "min_rows": require_int("min_rows", min_rows),
        }
        self.remote.set_ratio(ratio)

    def info(self) -> dict[str, Any]:
        """The dataset's metadata, as the REST interface gives it: `fields`, `rows`, `stored_bytes` and more."""
        return self.remote.info(update_zarr=True)

    def codec(self, device: Any = None) -> str:
        """What decompresses this dataset's rows for a device, or for NumPy: "cpu" or "nvcomp"."""
        return codec_of(map(Field.from_json, self.remote.info()["fields"]), placement_for(device, 0)).name

    def segments(self, *, iteration: int | None = None, writer: str | None = None) -> list[dict[str, Any]]:
        """The records of the stored segments, in order of arrival."""
        return list(self.remote.segments(scope_of(iteration, writer)))

    def delete_segment(self, segment: int) -> None:
        """Remove a segment, if it is not gone already."""
        self.remote.delete_segment(require_int("segment", segment), self.remote.seen_uid)

    def delete(self) -> None:
        """Remove the dataset and all its data, if it exists. This store's writers to it drop what is not yet sent."""
        self.session.discard_streams(self.name)
        self._listed = None
        with suppress(NotFoundError):
            self.remote.delete()
