"""The best return that Pendulum allows. Its state is two numbers, so dynamic programming on a grid can solve it."""

import gymnax
import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

_Position = tuple[jax.Array, jax.Array]  # an angle and its speed


class _Solver:
    """Values are `[points, points]` tables, by angle and speed, of the best return over the steps that are left."""

    def __init__(self, points: int, torques: int) -> None:
        self._env, self._params = gymnax.make("Pendulum-v1")
        self._key = jax.random.key(0)  # a step draws nothing from it
        self._any_state = self._env.reset(self._key, self._params)[1]
        self._angles = jnp.linspace(-jnp.pi, jnp.pi, points)
        self._speeds = jnp.linspace(-self._params.max_speed, self._params.max_speed, points)
        self._torques = jnp.linspace(-self._params.max_torque, self._params.max_torque, torques)[:, None]

    def solve(self) -> jax.Array:
        """The values after each step of an episode."""
        angles, speeds = jnp.meshgrid(self._angles, self._speeds, indexing="ij")
        best_everywhere = jax.vmap(jax.vmap(self._best, (None, 0)), (None, 0))

        def step_back(later: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            return best_everywhere(later, (angles, speeds))[0], later

        steps = self._params.max_steps_in_episode
        return jax.lax.scan(step_back, jnp.zeros_like(angles), length=steps, reverse=True)[1]

    def play(self, values_by_step: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An episode's return, and what the values predicted at its start."""
        state = self._env.reset(key, self._params)[1]
        start = state.theta, state.theta_dot

        def act(position: _Position, later: jax.Array) -> tuple[_Position, jax.Array]:
            return self._step(position, self._best(later, position)[1])

        return jax.lax.scan(act, start, values_by_step)[1].sum(), self._best(values_by_step[0], start)[0]

    def _best(self, later: jax.Array, position: _Position) -> tuple[jax.Array, jax.Array]:
        """The best return from here, and the torque that gives it."""
        following, rewards = jax.vmap(self._step, (None, 0))(position, self._torques)
        returns = rewards + self._interpolated(later, following)
        return returns.max(), self._torques[returns.argmax()]

    def _step(self, position: _Position, torque: jax.Array) -> tuple[_Position, jax.Array]:
        state = self._any_state.replace(theta=position[0], theta_dot=position[1])
        _, state, reward, *_ = self._env.step_env(self._key, state, torque, self._params)
        return (state.theta, state.theta_dot), reward

    def _interpolated(self, values: jax.Array, position: _Position) -> jax.Array:
        (angle, speed), last = position, len(values) - 1
        row = (angle / (2 * jnp.pi) + 0.5) % 1 * last
        column = (speed / (2 * self._params.max_speed) + 0.5) * last
        return map_coordinates(values, [row, column], order=1, mode="nearest")


def best_returns(episodes: int, points: int = 513, torques: int = 41) -> tuple[jax.Array, jax.Array]:
    """As played in the env, and as predicted. The two agree once the grid is fine enough."""
    solver = _Solver(points, torques)
    return jax.vmap(solver.play, (None, 0))(solver.solve(), jax.random.split(jax.random.key(0), episodes))
