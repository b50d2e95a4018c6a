"""`spillway-train actor`."""

import secrets
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

import jax

from spillway import InvalidInputError, NotFoundError, Store
from trainer.actors.exchange import POLL_SECONDS, Bulletin, Exchange
from trainer.envs.opening import open_envs
from trainer.interrupts import raise_swallowed_interrupt
from trainer.learning.agent import settled
from trainer.ppo.acting import Acting
from trainer.ppo.state import Actor, Boundary, Policy, Transition
from trainer.runs.health import FaultCheck
from trainer.runs.run import device_name
from trainer.settings.conversion import typed
from trainer.settings.ppo import ActorConfig, LearnerConfig
from trainer.settings.run import store_url

_LONGEST_PAUSE = 1.0


def act(options: ActorConfig) -> int:
    """Play until the learner has finished. Gives the number of segments uploaded."""
    with ExitStack() as stack:
        store = stack.enter_context(Store(store_url(options.store), timeout=options.store_timeout))
        config = _learners_config(store, options)
        envs = stack.enter_context(open_envs(config.env, config.num_envs, config.mask_actions))
        acting = Acting(config, envs)
        key = jax.random.key(secrets.randbits(32) if options.seed is None else options.seed)
        exchange = Exchange(store, config, jax.eval_shape(acting.new_policy, key))
        writer = store.dataset(options.dataset).writer(
            f"actor-{secrets.token_hex(4)}", pack=options.pack or config.pack
        )
        print(f"{writer.name} is playing {config.env} on {device_name()}", file=sys.stderr, flush=True)

        @jax.jit
        def play(policy: Policy, before: Actor) -> tuple[Actor, Transition, Boundary]:
            carry: Any = policy, config.discount, before
            (*_, after), segment = jax.lax.scan(acting.step, carry, length=config.num_steps)
            return after, segment, acting.boundary(policy, before, after)

        actor, uploaded = settled(acting.new_actor)(key), 0
        while not (bulletin := _next_turn(exchange, config)).finished:
            actor, segment, boundary = play(bulletin.policy, actor)
            raise_swallowed_interrupt()
            FaultCheck(envs, agents=1, first_step=0).after_playing(actor)
            writer.add(segment, per_segment=boundary, iteration=bulletin.version, policy_version=bulletin.version)
            writer.flush()  # so that the next turn counts it
            uploaded += 1
        return uploaded


def _next_turn(exchange: Exchange, config: LearnerConfig) -> Bulletin:
    """Wait while the learner has this update's segments and the next one's, since more would only grow stale."""
    enough, began = config.num_segments * (2 if config.max_lag else 1), time.monotonic()
    while not (bulletin := exchange.latest()) or not (bulletin.finished or len(exchange.usable(bulletin)) < enough):
        time.sleep(min(POLL_SECONDS + (time.monotonic() - began) / 20, _LONGEST_PAUSE))
    return bulletin


def _learners_config(store: Store, options: ActorConfig) -> LearnerConfig:
    deadline = time.monotonic() + options.store_timeout
    while time.monotonic() < deadline:
        with suppress(NotFoundError):
            attrs = store.dataset(options.dataset).info()["attrs"]
            if attrs.get("algorithm") != LearnerConfig.command:
                raise InvalidInputError(f"dataset {options.dataset!r} is not a learner's")
            config = LearnerConfig(**typed(LearnerConfig, attrs["config"], "the learner's settings"))
            # Importing a module runs it, so whoever can write to the store must not be the one to choose.
            if config.env != options.env and (":" in config.env or options.env):
                raise InvalidInputError(f"the learner trains on {config.env!r}; pass that as --env to agree to it")
            return config
        time.sleep(0.2)
    raise NotFoundError(f"no learner has made dataset {options.dataset!r} within {options.store_timeout} s")
