"""Tiny environments whose true values are known. Each class is also a factory, as in `--env module:TwoRooms`."""

import contextlib
import signal
import sys

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from trainer.envs import Actions, Step


class TwoRooms:
    """Half of the episodes start in room 0, which pays nothing and leads to room 1. That pays 1 a step for ever.

    Every episode is truncated after one step. With a discount of 1/2 the true values are 1 and 2. Treating
    truncation as termination gives 0 and 1, and bootstrapping from the reset observation gives 1/2 and 3/2.
    """

    actions = Actions(2)

    def __init__(self, num_envs):
        self.always = jnp.ones(num_envs, bool)

    def reset(self, key):
        room = jax.random.bernoulli(key, 0.5, self.always.shape).astype(jnp.int32)
        return room, jax.nn.one_hot(room, 2)

    def step(self, key, room, action):
        final = jax.nn.one_hot(self.always * 1, 2)
        return Step(*self.reset(key), room.astype(jnp.float32), ~self.always, self.always, final)


class Corridor:
    """Three cells, then the end. Leaving the last pays 8, so with a discount of 1/2 the values are 2, 4 and 8."""

    actions = Actions(2)

    def __init__(self, num_envs):
        self.start = jnp.zeros(num_envs, jnp.int32)

    def reset(self, key):
        return self.start, jax.nn.one_hot(self.start, 3)

    def step(self, key, cell, action):
        ended = cell == 2
        following = jnp.where(ended, 0, cell + 1)
        return Step(following, jax.nn.one_hot(following, 3), 8.0 * ended, ended, ended & False, jax.nn.one_hot(cell, 3))


def swallows_ctrl_c(num_envs):
    """As JAX sometimes does. A learner is spared, so that its actor can be tried."""
    if "learner" not in sys.argv:
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    return Corridor(num_envs)


class Darts:
    """One throw, which costs its squared distance from `(aim, -aim)`. The aim is shown far from 0, beside a picture."""

    actions = Actions(2, continuous=True)

    def __init__(self, num_envs):
        self.always = jnp.ones(num_envs, bool)

    @staticmethod
    def shown(aim):
        return {"aim": 5000 + 100 * aim[:, None], "picture": jnp.zeros((len(aim), 4, 4, 1), jnp.uint8)}

    def reset(self, key):
        aim = jax.random.uniform(key, self.always.shape, minval=-1)
        return aim, self.shown(aim)

    def step(self, key, aim, action):
        reward = -100 * jnp.square(action - jnp.stack([aim, -aim], axis=1)).sum(1)
        return Step(*self.reset(key), reward, self.always, ~self.always, self.shown(aim))


class Countdown(gymnasium.Env):
    """Action 6 terminates, and the third step truncates. The reward is the action, and the observation the time."""

    action_space = spaces.Discrete(2, start=5)
    observation_space = spaces.Dict({"time": spaces.Box(0, 9, (1,), np.float64), "seen": spaces.Discrete(4)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return {"time": np.zeros(1), "seen": 0}, {}

    def step(self, action):
        self.time += 1
        return {"time": np.full(1, float(self.time)), "seen": self.time}, action, action == 6, self.time == 3, {}


def countdowns(num_envs):
    return gymnasium.vector.SyncVectorEnv([Countdown] * num_envs, copy=False, autoreset_mode="SameStep")


def resets_late(num_envs):
    return gymnasium.vector.SyncVectorEnv([Countdown] * num_envs)


def one_env(num_envs):
    return Countdown()


def too_few(num_envs):
    return Corridor(num_envs - 1)


def short_cartpole(num_envs):
    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(max_steps_in_episode=2)


class Clock:
    """Truncated at step 5, with the observation being the time. `change` is what a simulator does to each step."""

    actions = Actions(2)

    def __init__(self, num_envs, change=lambda step: step):
        self.zeros, self.change = jnp.zeros(num_envs), change

    def reset(self, key):
        return self.zeros, {"time": self.zeros[:, None]}

    def step(self, key, steps, action):
        steps += 1
        obs, final_obs = ({"time": time[:, None]} for time in (steps % 5, (steps - 1) % 5 + 1))
        return self.change(Step(steps, obs, self.zeros + 1, steps < 0, steps % 5 == 0, final_obs))


class Lock:
    """Shows a digit of 3 and a digit of 4. Each that the action repeats pays 1, and one that is masked costs 1,000.

    One wrong choice for each digit is masked.
    """

    actions = Actions((3, 4))

    def __init__(self, num_envs):
        self.always = jnp.ones(num_envs, bool)

    def reset(self, key):
        digits = jax.random.randint(key, (len(self.always), 2), 0, jnp.array([3, 4]))
        shown = [jax.nn.one_hot(digits[:, part], size) for part, size in enumerate((3, 4))]
        allowed = [1 - jnp.roll(one, 1, axis=1) for one in shown]
        return digits, {"digits": jnp.concatenate(shown, 1), "action_mask": jnp.concatenate(allowed, 1)}

    def step(self, key, digits, action):
        reward = (action == digits).sum(1) - 1000 * (action == (digits + 1) % jnp.array([3, 4])).sum(1)
        state, obs = self.reset(key)
        return Step(state, obs, reward, self.always, ~self.always, obs)


class Switches(gymnasium.Env):
    """It fills one array for every observation, with the time and the last action, and is truncated at step 3."""

    action_space = spaces.MultiDiscrete([[2, 3]], start=[[10, 20]])
    observation_space = spaces.Box(0, 99, (3,))

    def __init__(self):
        self.buffer = np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        assert action in self.action_space
        self.buffer[:] = self.buffer[0] + 1, *action[0]
        return self.buffer, 0.0, False, self.buffer[0] == 3, {}


def switches(num_envs):
    return gymnasium.vector.SyncVectorEnv([Switches] * num_envs, autoreset_mode="SameStep")


def switches_elsewhere(num_envs):
    return gymnasium.vector.AsyncVectorEnv([Switches] * num_envs, context="spawn", autoreset_mode="SameStep")
