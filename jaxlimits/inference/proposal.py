"""The proposal g: an equal mixture of two Student-t densities, one for each lobe of eq. 5.10."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.numerics.arrays import Array, matmul, namespace, total
from jaxlimits.numerics.devices import program
from jaxlimits.numerics.randomness import log_uniform, normals

MIN_DOF, MAX_DOF = 4.0, 300.0
_TRIES = 4  # of the gamma sampler; all fail once in 1e7 draws at the fewest degrees of freedom
_STRIDES = np.array([(5**0.5 - 1) / 2, 2**0.5 - 1, 3**0.5 - 1, 7**0.5 - 2])
_EDGE = 1 - 2.0**-24


class Proposal(NamedTuple):
    """Arrays have the components first."""

    location: Array
    factor: Array  # position = location + factor·t, for a standard Student-t vector t
    dof: Array
    inverse: Array
    log_constant: Array
    maps: Array  # the factor, above the other component's inverse times it
    apart: Array  # the location, in the other component's standard coordinates

    @staticmethod
    def of(location: Array, factor: Array, dof: Array) -> "Proposal":
        size = location.shape[1]
        constant = [
            math.lgamma((v + size) / 2) - math.lgamma(v / 2) - size / 2 * math.log(v * math.pi)
            for v in dof
        ]
        inverse = np.linalg.inv(factor)
        maps = np.concatenate([factor, inverse[::-1] @ factor], axis=1)
        apart = np.einsum("cij,cj->ci", inverse[::-1], location - location[::-1])
        return Proposal(
            location, factor, dof, inverse, constant - np.linalg.slogdet(factor)[1], maps, apart
        )

    def aimed(self) -> "Proposal":
        """The same density, with its first axes along the lobes' separation and the stiffest ones.

        Most of the variance lies there, and `Lattice` spreads the points evenly along them.
        """
        factors = []
        for factor, inverse in zip(self.factor, self.inverse, strict=True):
            stiff = np.linalg.eigh(factor.T @ factor)[1][:, : len(_STRIDES) - 1]
            axes = np.column_stack([inverse @ (self.location[1] - self.location[0]), stiff])
            factors.append(factor @ np.linalg.qr(axes, mode="complete").Q)
        return Proposal.of(self.location, np.array(factors), self.dof)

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


class Lattice:
    """For each independent unit, a randomly shifted Kronecker sequence in a few dimensions.

    Every point is uniform, so estimates stay unbiased and the units' scatter is still the error.
    """

    def __init__(self, generator: np.random.Generator, *units: int) -> None:
        self.shifts = generator.random((len(_STRIDES), 2, *units))

    def at(self, index: Array, last: Array = slice(None)) -> Array:
        """Point number `index` of the units that `last` picks on their last axis, for `draw`."""
        points = self.shifts[..., last].T + np.multiply.outer(index, _STRIDES).reshape(
            -1, *[1] * (self.shifts.ndim - 2), len(_STRIDES)
        )
        return (points.T % 1).reshape(len(_STRIDES), -1).astype(np.float32)


def _chi_square(dof: Array, normals: Array) -> Array:
    """Marsaglia and Tsang's method with a fixed number of tries, since jax.random.gamma loops."""
    x, first, second = jnp.split(normals, 3, axis=1)
    shape = dof[:, None, None] / 2 - 1 / 3
    cube = jnp.maximum(1 + x / jnp.sqrt(9 * shape), 1e-6) ** 3
    accepted = log_uniform(first, second) < x * x / 2 + shape * (1 - cube + jnp.log(cube))
    chosen: Array = 1.0
    for attempt in range(_TRIES):
        chosen = jnp.where(accepted[:, attempt], cube[:, attempt], chosen)
    return 2 * shape[:, 0] * chosen


def draw(proposal: Proposal, seed: Array, count: int, lattice: Array) -> tuple[Array, Array]:
    """Positions and ln g. The batch's quarters are t and t′ of the two components, then −t and −t′.

    Joint sampling, whose error is eq. 5.14, gives no `lattice`. Then all are independent.
    """
    noise = normals(seed, proposal.location.shape[1] + 1, count if lattice is None else count // 2)
    return _transform(proposal, noise, lattice)


@program
def _transform(proposal: Proposal, noise: Array, lattice: Array) -> tuple[Array, Array]:
    size, dof, joint = proposal.location.shape[1], proposal.dof, lattice is None
    if not joint:
        # The antithetic point takes the negative half of the first axis.
        centred = jnp.concatenate([lattice[:1], 2 * lattice[1:] - 1]).clip(-_EDGE, _EDGE)[:size]
        noise = noise.at[: len(centred)].set(math.sqrt(2) * jax.lax.erf_inv(centred))
    noise = jnp.stack([noise, noise] if joint else jnp.split(noise, 2, axis=1)).astype(float)
    t = (
        noise[:, :size]
        * jnp.sqrt(dof[:, None] / _chi_square(dof, noise[:, -3 * _TRIES :]))[:, None]
    )
    # Each component's draws, and the same in the other component's standard coordinates.
    offset, seen = jnp.split(matmul(proposal.maps, t), 2, axis=1)
    own, length, cross = (
        (a * b).sum(axis=1) for a, b in ((t, t), (seen, seen), (seen, proposal.apart[..., None]))
    )
    length += (proposal.apart**2).sum(axis=1, keepdims=True)
    positions, radii = [], []
    for sign in (1,) if joint else (1, -1):
        positions += list(proposal.location[..., None] + sign * offset)
        other = length + 2 * sign * cross
        radii += [jnp.stack([own[0], other[0]]), jnp.stack([other[1], own[1]])]
    if joint:
        first = noise[0, size] > 0
        return jnp.where(first, *positions), proposal.log_density_at(jnp.where(first, *radii))
    position = jnp.pad(jnp.concatenate(positions, axis=1), ((1, 0), (0, 0)))
    return position, proposal.log_density_at(jnp.concatenate(radii, axis=1))
