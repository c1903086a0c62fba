"""A coordinate for each free factor in which its posterior is nearly normal.

The model's own is ln μ, which finds a factor of any size and keeps a product of factors on a
straight ridge. But a factor that few events measure has an exponential tail in it.
"""

import numpy as np

from jaxlimits.model.base import BaseModel
from jaxlimits.numerics.arrays import Array, namespace, pytree, rows, traced
from jaxlimits.numerics.special import log, soft_bound
from jaxlimits.priors.families import Free

_STRONGEST, _WEAKEST = 0.7, 1e-3
_RETURN = 0.7  # how soon the coordinate turns logarithmic again, for heavy upper tails


@pytree
class Bend:
    """Near `centre` the new coordinate is linear in μ^power, with the same slope as the old."""

    index: Array
    centre: Array  # [factor, 1], like the two below
    power: Array
    width: Array  # of the soft wall at μ = 0

    @staticmethod
    def straight(model: BaseModel) -> "Bend":
        """The identity, with a place for each factor, so that bending it compiles nothing."""
        priors = (parameter.prior for parameter in model.sampled)
        index = np.flatnonzero([isinstance(p, Free) and p.logarithmic for p in priors])
        zeros = np.zeros((len(index), 1))
        return Bend(index.astype(np.int32), zeros, zeros, zeros + 0.5)

    def fitted(self, centre: Array, marginal: Array, conditional: Array) -> "Bend":
        """From each factor's mode, and its width with the other parameters free and held."""
        # A power curves the ridge by this many of its own widths.
        curving = marginal**2 / conditional
        power = _STRONGEST / (1 + (curving / 2) ** 2)
        power, width = power * (power > _WEAKEST), np.clip(power * marginal, 0.15, 0.8)
        return Bend(self.index, centre[:, None], power[:, None], width[:, None])

    def _unbent(self, y: Array) -> tuple[Array, Array]:
        xp = namespace(y, self.power)
        power = xp.maximum(self.power, _WEAKEST)
        growth = xp.exp(xp.clip(_RETURN * power * (y - self.centre), -100, 100))
        sinh, cosh = (growth - 1 / growth) / 2, (growth + 1 / growth) / 2
        base, log_slope = soft_bound(1 + sinh / _RETURN, 0.0, np.inf, self.width)
        bent = self.power > 0
        return (
            xp.where(bent, self.centre + log(base) / power, y),
            xp.where(bent, log_slope + log(cosh / base), 0),
        )

    def __call__(self, y: Array) -> tuple[Array, Array]:
        """The model's coordinates z [nuisance, point], and ln |∂z/∂y|."""
        if not len(self.index):
            return y, 0.0
        z, log_slope = self._unbent(rows(y, self.index))
        if traced(z):
            y = y.at[self.index].set(z, mode="promise_in_bounds", unique_indices=True)
        else:
            y = np.array(y)
            y[self.index] = z
        return y, log_slope.sum(axis=0)

    def inverse(self, z: Array) -> Array:
        """The y of one point."""
        grid = self.centre + np.sinh(np.linspace(-5, 5, 4001))
        y = np.array(z)
        for i, old, new in zip(self.index, self._unbent(grid)[0], grid, strict=True):
            y[i] = np.interp(z[i], old, new)
        return y
