"""The proposal g: an equal mixture of two Student-t densities, one for each lobe of eq. 5.10."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.numerics.arrays import Array, matmul, namespace, total

MIN_DOF, MAX_DOF = 4.0, 300.0
_TRIES = 4  # of the gamma sampler; all fail once in 1e7 draws at the fewest degrees of freedom


class Proposal(NamedTuple):
    """Arrays have the components first."""

    location: Array
    factor: Array  # position = location + factor·t, for a standard Student-t vector t
    inverse: Array
    log_constant: Array
    dof: Array

    @staticmethod
    def of(location: Array, factor: Array, dof: Array) -> "Proposal":
        size = location.shape[1]
        constant = [
            math.lgamma((v + size) / 2) - math.lgamma(v / 2) - size / 2 * math.log(v * math.pi)
            for v in dof
        ]
        return Proposal(
            location, factor, np.linalg.inv(factor), constant - np.linalg.slogdet(factor)[1], dof
        )

    def standardised(self, position: Array, component: int) -> Array:
        return matmul(self.inverse[component], position - self.location[component][:, None])

    def log_density_at(self, radii: Array) -> Array:
        """ln g, from each component's squared distance [component, point]."""
        xp = namespace(radii)
        dof, size = self.dof[:, None], self.location.shape[1]
        terms = self.log_constant[:, None] - (dof + size) / 2 * xp.log(1 + radii / dof)
        return xp.logaddexp(terms[0], terms[1]) - math.log(2)

    def log_density(self, position: Array) -> Array:
        return self.log_density_at(
            np.stack([total(self.standardised(position, i) ** 2) for i in (0, 1)])
        )


def _chi_square(dof: Array, normals: Array) -> Array:
    """Marsaglia and Tsang's method with a fixed number of tries, since jax.random.gamma loops."""
    x, first, second = jnp.split(normals, 3)
    shape = dof / 2 - 1 / 3
    cube = jnp.maximum(1 + x / jnp.sqrt(9 * shape), 1e-6) ** 3
    log_uniform = -(first * first + second * second) / 2
    accepted = log_uniform < x * x / 2 + shape * (1 - cube + jnp.log(cube))
    chosen = jnp.ones_like(cube[0])
    for attempt in range(_TRIES):
        chosen = jnp.where(accepted[attempt], cube[attempt], chosen)
    return 2 * shape * chosen


@functools.partial(jax.jit, static_argnames=("count", "joint"))
def draw(proposal: Proposal, seed: Array, count: int, joint: bool) -> tuple[Array, Array]:
    """Positions and ln g. Each quarter of the batch repeats the first one's random numbers.

    The quarters are +t and −t of each component. For `joint` sampling, which draws σ too and
    whose error is eq. 5.14, all points are independent.
    """
    size, base = proposal.location.shape[1], count // (1 if joint else 4)
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    normals = jax.random.normal(key, (size + 3 * _TRIES, base), jnp.float32).astype(float)
    positions, radii = [], []
    for own in (0, 1):
        noise = jnp.split(normals, 2, axis=1)[own] if joint else normals
        dof, other = proposal.dof[own], 1 - own
        t = noise[:size] * jnp.sqrt(dof / _chi_square(dof, noise[size:]))
        offset, radius = matmul(proposal.factor[own], t), total(t * t)
        seen = matmul(proposal.inverse[other], offset)
        apart = proposal.standardised(proposal.location[own][:, None], other)
        length, cross = total(seen * seen) + (apart * apart).sum(), 2 * matmul(apart[:, 0], seen)
        for sign in (1,) if joint else (1, -1):
            positions.append(proposal.location[own][:, None] + sign * offset)
            radii.append(jnp.stack([radius, length + sign * cross][:: 1 - 2 * own]))
    position = jnp.concatenate(positions, axis=1)
    if not joint:
        position = jnp.concatenate([jnp.zeros((1, count)), position])
    return position, proposal.log_density_at(jnp.concatenate(radii, axis=1))
