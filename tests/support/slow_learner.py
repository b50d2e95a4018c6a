"""A learner whose steps take the device far longer than Python needs to dispatch them."""

import jax
import jax.numpy as jnp


@jax.jit
def slow_step(total, rows):
    square = jnp.full((256, 256), total + rows.sum())
    return jax.lax.fori_loop(0, 40, lambda _, square: jnp.tanh(square @ square), square).sum()


def most_steps_waiting(minibatches, field):
    """In a plain loop that never waits for a result. Each such step holds its minibatch."""
    totals, waiting = [jnp.float32(0)], []
    for minibatch in minibatches:
        waiting.append(sum(not total.is_ready() for total in totals))
        totals.append(slow_step(totals[-1], minibatch[field]))
    return max(waiting)
