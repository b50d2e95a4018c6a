"""A scan in chunks of steps. Rows come from the host before each chunk, and leave for it afterwards."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from spillway.offload.sizing import even_steps, spilled_group_steps, spilled_segment_steps
from spillway.offload.tickets.issuing import Issuer
from spillway.offload.tickets.ledger import Ledger
from spillway.offload.tickets.node import Tickets, is_tickets, tickets_in
from spillway.offload.tickets.outputs import Group
from spillway.offload.tickets.redeeming import Redeemer
from spillway.protocol.schema import Field


@dataclass(frozen=True)
class Chunks:
    ledger: Ledger
    to_pack: Container[Field]
    segment_steps: int | None

    def scan(
        self, step: Any, init: Any, xs: Any, length: int, unroll: int | bool, groups: list[Group]
    ) -> tuple[Any, Any]:
        """As `lax.scan`. The outputs in `groups` come out as tickets."""
        steps = self._steps_a_chunk(xs, length, groups)
        count = length // steps
        if not self.ledger.is_in_a_store:  # fields without tickets are stored only for a store's other readers
            groups = [replace(group, recorded={}) for group in groups]
        issuers = [self._issuer(group, length) for group in groups]
        xs = jax.tree.map(lambda x: x.reshape(count, steps, *x.shape[1:]), xs)

        def chunk(carry: Any, inputs: tuple[jax.Array, Any]) -> tuple[Any, Any]:
            index, part = inputs
            following = [one.words[jnp.minimum(index + 1, count - 1)] for one in _away(xs)]
            part = self.redeemed(part, following, index + 1 < count)
            carry, ys = jax.lax.scan(step, carry, part, steps, unroll=unroll)
            leaves, tree = jax.tree.flatten(ys, is_leaf=is_tickets)
            for group, issuer in zip(groups, issuers, strict=True):
                arrays = [leaves[place] for place in (*group.spilled, *group.recorded)]
                words = issuer.issue(arrays, index * steps, len(group.leading))
                for place, field in group.spilled.items():
                    leaves[place] = Tickets(field, words)
            return carry, jax.tree.unflatten(tree, leaves)

        carry, ys = jax.lax.scan(chunk, init, (jnp.arange(count, dtype=jnp.uint32), xs))
        return carry, jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), ys)

    def redeemed(self, tree: Any, following: list[jax.Array] | None = None, has_following: Any = False) -> Any:
        """`[count, ...]` tickets as their rows. `following` has the words of the next call's, to read ahead."""
        ahead = iter(following or [one.words for one in _away(tree)])

        def rows_of(node: Any) -> Any:
            if not is_tickets(node) or node.field.packing:
                return node
            redeemer = Redeemer(self.ledger, node.field, node.field in self.to_pack)
            return redeemer.redeem(node.words, next(ahead), has_following)

        return jax.tree.map(rows_of, tree, is_leaf=is_tickets)

    def _issuer(self, group: Group, length: int) -> Issuer:
        spilled = list(group.spilled.values())
        to_pack = [field for field in spilled if field in self.to_pack]
        return Issuer(self.ledger, spilled, list(group.recorded.values()), to_pack, length)

    def _steps_a_chunk(self, xs: Any, length: int, groups: list[Group]) -> int:
        wanted = [length]
        if away := _away(xs):
            step_bytes = sum(math.prod(one.words.shape[1:-1]) * one.field.row_bytes for one in away)
            wanted.append(spilled_group_steps(step_bytes))
        for group in groups:
            row_bytes = sum(field.row_bytes for field in group.spilled.values())
            wanted.append(self.segment_steps or spilled_segment_steps(math.prod(group.leading), row_bytes))
        return even_steps(length, min(wanted), may_exceed=not self.segment_steps)


def _away(tree: Any) -> list[Tickets]:
    """Those whose rows are not on the device."""
    return [one for one in tickets_in(tree) if not one.field.packing]
