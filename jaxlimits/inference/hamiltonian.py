"""The compiled step of many Hamiltonian Monte Carlo chains, with the chains on the last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlimits.inference.target import Target
from jaxlimits.inference.whitening import Whitening
from jaxlimits.numerics.arrays import Array, namespace, total
from jaxlimits.numerics.devices import program
from jaxlimits.numerics.randomness import log_uniform
from jaxlimits.numerics.special import log

BLOCK = 8  # trajectories in one call
_ACCEPTANCE = 0.8
_JUMP_WIDTH = 1.5


class Tilt(NamedTuple):
    """A smooth form of the step in eq. 5.10: it lifts the density beyond each cut."""

    cut: Array
    width: Array  # negative for a lower tail
    boost: Array

    def factor(self, sigma: Array) -> Array:
        """Cuts and widths are [level], or [level, chain]."""
        cut, width = (array.reshape(len(array), -1) for array in (self.cut, self.width))
        step = (1 + namespace(sigma).tanh((sigma - cut) / (2 * width))) / 2
        return 1 + (self.boost[:, None] * step).sum(axis=0)


class Tuning(NamedTuple):
    whitening: Whitening
    tilt: Tilt
    jump_odds: Array  # the cumulative probability that a jump moves each coordinate
    steps: Array
    gain: Array  # of the step size's adaptation; zero once draws are kept


class State(NamedTuple):
    position: Array
    log_density: Array
    force: Array  # the gradient, in whitened coordinates
    sigma: Array


class Block(NamedTuple):
    """Arrays have the moves first: a jump, then a trajectory, and so on."""

    states: State
    accepted: Array
    step_size: Array


@program
def advance(
    target: Target, tuning: Tuning, start: Array, step_size: Array, normals: Array
) -> Block:
    """Run BLOCK trajectories from each starting position.

    Before each one, a chain may jump: one coordinate is mirrored or drawn afresh, which crosses
    the barrier of a two-peaked nuisance. A jump is a trajectory of one step of length zero, so
    the gradient is compiled only once.
    """
    size, chains = start.shape
    whitening = tuning.whitening

    def log_density(position: Array) -> tuple[Array, tuple[Array, Array]]:
        value, sigma = target.log_joint(position)
        value += log(tuning.tilt.factor(sigma))
        return value.sum(), (value, sigma)

    def move(carry: tuple[State, Array], index: Array) -> tuple[tuple[State, Array], Block]:
        state, step_size = carry
        jumping = index % 2 == 0
        noise = jax.lax.dynamic_slice_in_dim(normals, index // 2 * chains, chains, axis=1)
        noise, spare = noise[:size], noise[size:].astype(float)
        pick, length = (jnp.exp(log_uniform(spare[i], spare[i + 1])) for i in (0, 2))
        threshold = jnp.where(
            jumping, log_uniform(spare[4], spare[5]), log_uniform(spare[6], spare[7])
        )
        odds = tuning.jump_odds[:, None]
        chosen = (odds[:-1] <= pick) & (pick < odds[1:]) & jumping & (index > 0)
        landing = jnp.where(spare[8] > 0, -state.position, _JUMP_WIDTH * spare[9])
        position = jnp.where(chosen, landing, state.position)
        # Varied steps avoid resonances. The last trajectory's are short, to get through funnels.
        fine = index == 2 * BLOCK - 1
        share = jnp.where(fine, 0.06 + 0.4 * length * length, 0.5 + 0.75 * length)
        step = jnp.where(jumping, 0, step_size * share).astype(jnp.float32)
        steps = jnp.where(jumping, 1, jnp.where(fine, 3, 1) * tuning.steps)

        def leapfrog(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            position = carry[0].position + whitening.push(step * carry[1])
            gradient, (value, sigma) = jax.grad(log_density, has_aux=True)(position)
            force = whitening.pull(gradient)
            force = jnp.where(jnp.isfinite(force), force, 0)
            return State(position, value, force, sigma), carry[1] + step * force

        first = (state._replace(position=position), noise + step / 2 * state.force)
        end, momentum = jax.lax.fori_loop(0, steps, leapfrog, first)
        kinetic = ((momentum - step / 2 * end.force) ** 2 - noise**2) / 2
        asymmetry = (position**2 - state.position**2) / (2 * _JUMP_WIDTH**2)
        gain = end.log_density - state.log_density + total(asymmetry - kinetic)
        accept = (threshold < gain) | (index == 0)
        state = jax.tree.map(lambda new, old: jnp.where(accept, new, old), end, state)
        # Shorter steps cannot save a trajectory that ends beyond a wall.
        tried = jnp.maximum(jnp.isfinite(end.log_density).mean(dtype=float), 0.7)
        change = jnp.where(
            jumping | fine, 0, tuning.gain * (accept.mean(dtype=float) / tried - _ACCEPTANCE)
        )
        step_size = jnp.clip(step_size * jnp.exp(change), 1e-6, 1.2)
        return (state, step_size), Block(state, accept, step_size)

    blank = State(start, jnp.zeros(chains), jnp.zeros(start.shape, jnp.float32), jnp.zeros(chains))
    return jax.lax.scan(move, (blank, step_size), jnp.arange(2 * BLOCK))[1]
