"""The compiled step of many Hamiltonian Monte Carlo chains, with the chains on the last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlimits.inference.target import Target
from jaxlimits.inference.whitening import Whitening
from jaxlimits.numerics.arrays import Array, total

BLOCK = 8  # trajectories in one call
_ACCEPTANCE = 0.8
_JUMP_WIDTH = 1.5


class Tilt(NamedTuple):
    """A smooth form of the step in eq. 5.10: it lifts the density beyond each cut."""

    cut: Array
    width: Array  # negative for a lower tail
    boost: Array

    def log_factor(self, sigma: Array) -> Array:
        step = jax.nn.sigmoid((sigma - self.cut[:, None]) / self.width[:, None])
        return jnp.log(1 + total(self.boost[:, None] * step))


class Tuning(NamedTuple):
    whitening: Whitening
    tilt: Tilt
    jump_odds: Array  # the cumulative probability that a jump moves each coordinate
    steps: Array
    gain: Array  # of the step size's adaptation; zero once draws are kept


class State(NamedTuple):
    position: Array
    log_density: Array
    gradient: Array
    sigma: Array


class Block(NamedTuple):
    """Arrays have the trajectories first."""

    states: State
    accepted: Array
    step_size: Array


@jax.jit
def advance(target: Target, tuning: Tuning, start: Array, step_size: Array, seed: Array) -> Block:
    """Run BLOCK trajectories from each starting position.

    Before each one, a chain may jump: one coordinate is mirrored or drawn afresh, which crosses
    the barrier of a two-peaked nuisance. A jump is a trajectory of one step of length zero, so
    the gradient is compiled only once.
    """
    size, chains = start.shape
    whitening = tuning.whitening
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    normals = jax.random.normal(key, (BLOCK, size + 6, chains), jnp.float32)
    uniforms = jax.scipy.special.ndtr(normals[:, size + 1 :]).astype(float)

    def log_density(position: Array) -> tuple[Array, tuple[Array, Array]]:
        value, sigma = target.log_joint(position)
        value += tuning.tilt.log_factor(sigma)
        return value.sum(), (value, sigma)

    def move(carry: tuple[State, Array], index: Array) -> tuple[tuple[State, Array], Block]:
        state, step_size = carry
        jumping, uniform = index % 2 == 0, uniforms[index // 2]
        noise = normals[index // 2].astype(float)
        fresh = _JUMP_WIDTH * noise[size]
        odds = tuning.jump_odds[:, None]
        chosen = (odds[:-1] <= uniform[0]) & (uniform[0] < odds[1:]) & jumping & (index > 0)
        mirror = uniform[1] < 0.5
        position = jnp.where(chosen, jnp.where(mirror, -state.position, fresh), state.position)
        asymmetry = total(position**2 - state.position**2) / (2 * _JUMP_WIDTH**2)
        # Steps of varied length get through narrow regions and avoid resonances.
        step = jnp.where(jumping, 0, step_size * (0.4 + 0.9 * jnp.sqrt(uniform[2])))
        momentum = noise[:size] + step / 2 * whitening.pull(state.gradient)

        def leapfrog(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            position = carry[0].position + step * whitening.push(carry[1])
            gradient, (value, sigma) = jax.grad(log_density, has_aux=True)(position)
            gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
            return State(position, value, gradient, sigma), carry[1] + step * whitening.pull(
                gradient
            )

        steps = jnp.where(jumping, 1, tuning.steps)
        end, momentum = jax.lax.fori_loop(
            0, steps, leapfrog, (state._replace(position=position), momentum)
        )
        momentum -= step / 2 * whitening.pull(end.gradient)
        kinetic = total(momentum**2 - noise[:size] ** 2) / 2
        chance = jnp.exp(jnp.minimum(end.log_density - state.log_density - kinetic + asymmetry, 0))
        chance = jnp.where(jnp.isnan(chance), 0, chance)
        accept = (jnp.where(jumping, uniform[3], uniform[4]) < chance) | (index == 0)
        state = jax.tree.map(lambda new, old: jnp.where(accept, new, old), end, state)
        change = jnp.where(jumping, 0, tuning.gain * (chance.mean() - _ACCEPTANCE))
        step_size = jnp.minimum(step_size * jnp.exp(change), 1.2)
        return (state, step_size), Block(state, accept, step_size)

    blank = State(start, jnp.zeros(chains), jnp.zeros_like(start), jnp.zeros(chains))
    moves = jax.lax.scan(move, (blank, step_size), jnp.arange(2 * BLOCK))[1]
    return jax.tree.map(lambda array: array[1::2], moves)
