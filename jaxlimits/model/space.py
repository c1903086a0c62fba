"""The map from sampling coordinates z to the values of all parameters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.model.parameters import Correlation, Parameter
from jaxlimits.numerics.arrays import Array, matmul, namespace, pytree, rows, total
from jaxlimits.priors.base import Prior

# Rows of the value array that follow the parameters: the constant 0, then σ.
ZERO, POI = "\0zero", "\0poi"


@pytree
class Copula:
    priors: tuple[Prior, ...]
    index: Array
    excess_precision: Array  # R⁻¹ − I, since the marginal priors are counted already

    def log_density(self, x: Array) -> Array:
        values = rows(x, self.index)
        scores = jnp.stack([prior.normal_score(values[i]) for i, prior in enumerate(self.priors)])
        return -0.5 * total(scores * matmul(self.excess_precision, scores))


@pytree
class Space:
    """Priors of one family are stacked and evaluated together. Arrays are [parameter, point]."""

    families: tuple[Prior, ...]
    coordinates: tuple[Array, ...]  # the rows of z that each family reads
    constants: Array  # fixed parameters, then ZERO and POI
    copulas: tuple[Copula, ...]

    @property
    def dimension(self) -> int:
        return sum(len(index) for index in self.coordinates)

    def unfold(self, z: Array) -> tuple[Array, Array]:
        """The values x, with σ = 1 in the last row, and the log prior of each coordinate."""
        xp = namespace(z, self.constants, *jax.tree.leaves(self.families))
        pairs = zip(self.families, self.coordinates, strict=True)
        parts = [family.unfold(rows(z, index)) for family, index in pairs]
        constants = xp.broadcast_to(self.constants[:, None], (len(self.constants), z.shape[1]))
        x = xp.concatenate([value for value, _ in parts] + [constants])
        return x, xp.concatenate([log_prior for _, log_prior in parts] or [0 * x[-1:]])

    def log_copula(self, x: Array) -> Array:
        return sum(copula.log_density(x) for copula in self.copulas)

    def with_priors(
        self, families: tuple[Prior, ...], correlated: Sequence[tuple[Prior, ...]]
    ) -> "Space":
        """The same layout with other priors, which each copula needs as well."""
        pairs = zip(self.copulas, correlated, strict=True)
        copulas = tuple(dataclasses.replace(copula, priors=priors) for copula, priors in pairs)
        return Space(families, self.coordinates, self.constants, copulas)


def arrange(
    sampled: Sequence[Parameter], held: Sequence[Parameter], correlations: Sequence[Correlation]
) -> tuple[Space, dict[str, int]]:
    """The space whose coordinate i is sampled[i], and the row of x that holds each name."""
    families = list(by_family(sampled).values())
    order = [sampled[i] for members in families for i in members] + list(held)
    row = {name: i for i, name in enumerate([p.name for p in order] + [ZERO, POI])}
    constants = [p.start for p in held] + [0.0, 1.0]
    space = Space(
        tuple(stack([sampled[i].prior for i in members]) for members in families),
        tuple(np.array(members, np.int32) for members in families),
        namespace(*constants).array(constants),
        tuple(_copula(correlation, row) for correlation in correlations),
    )
    return space, row


def by_family(parameters: Sequence[Parameter]) -> dict[Any, list[int]]:
    """Positions of the parameters whose priors can be stacked, in a fixed order of families."""
    members: dict[Any, list[int]] = {}
    for position, parameter in enumerate(parameters):
        members.setdefault(jax.tree.structure(parameter.prior), []).append(position)
    return dict(sorted(members.items(), key=lambda item: str(item[0])))


def stack(priors: Sequence[Prior]) -> Prior:
    """One prior of the same family whose numbers are columns."""
    return jax.tree.map(lambda *values: namespace(*values).array(values)[:, None], *priors)


def _copula(correlation: Correlation, row: dict[str, int]) -> Copula:
    xp = namespace(correlation.matrix)
    return Copula(
        tuple(p.prior for p in correlation.parameters),
        np.array([row[p.name] for p in correlation.parameters], np.int32),
        xp.linalg.inv(correlation.matrix) - np.eye(len(correlation.parameters)),
    )
