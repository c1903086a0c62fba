"""The limit with some nuisances held, from the points of the run in which they floated."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxlimits.inference.points import Points, normalised
from jaxlimits.inference.results import Limit
from jaxlimits.numerics.arrays import Array

_LEAST_EFFECTIVE = 150


class Change(NamedTuple):
    value: float
    error: float


class Pinning:
    """Turns draws from the posterior into weighted draws with some nuisances held.

    With `shear`, the other coordinates move along their regression on the held ones, which
    preserves volume and keeps the control regions fitted. The held ones stay behind as dummies
    with a normal density, so the weights need nothing but the posterior at the moved points.
    """

    def __init__(self, points: Points, limit: Limit, shear: bool) -> None:
        self.shear = shear
        self.points = points
        self.cut = np.array([limit.value])
        self.levels = np.array([limit.level])
        found = points.measure(self.cut)
        self.weight = points.weights(found)
        self.base = points.quantiles(self.levels, self.cut, 0.01)
        self.influence = self._influence(points, self.base.values, self.base.density)
        self.centred = points.position - (points.position @ self.weight)[:, None]
        self.variance = self.centred**2 @ self.weight + 1e-300

    def _influence(self, points: Points, cut: Array, density: Array) -> Array:
        found = points.measure(cut)
        weight, above = points.weights(found), found.masses.above[0]
        return weight * (above - weight @ above) / density

    def _sheared(self, z: Array, held: Array) -> Array:
        weight, features = self.weight, np.vstack([z, z * z])
        centred = features - (features @ weight)[:, None]
        covariance = centred * weight @ centred.T
        slopes = np.linalg.solve(covariance, centred * weight @ self.centred.T)
        # Slopes that are only noise would add to the weights' variance.
        size = ((covariance @ slopes) * slopes).sum(axis=0) / self.variance
        slopes *= size > 8 * len(features) * (weight @ weight)
        moved = slopes.T @ (np.append(held, held * held)[:, None] - features)
        moved += self.points.position
        return moved

    def change(self, pins: tuple[Array, Array]) -> Change | None:
        """With these coordinates at these values; None if too few points keep any weight."""
        index, held = pins
        position, weight = self.points.position, self.weight
        z, offset = position[index], self.centred[index]
        moved = self._sheared(z, held) if self.shear else position.copy()
        moved[index] = held[:, None]
        dummy = -0.5 * (offset * np.linalg.solve(0.8 * offset * weight @ offset.T, offset)).sum(
            axis=0
        )
        dummy = dummy if len(index) > 1 else _log_split_normal(z[0], weight)
        pinned = dataclasses.replace(
            self.points, position=moved, log_proposal=self.points.log_proposal - dummy
        )
        found = pinned.measure(self.base.values)
        if not np.isfinite(found.masses.log_mass.max()):
            return None
        new = normalised(found.masses.log_mass - pinned.log_proposal)
        if 1 / (new @ new) < _LEAST_EFFECTIVE:
            return None
        marginal = pinned.summarise(found, self.base.values)
        tail, wanted, sign = (
            (marginal.above, 1 - self.levels, 1)
            if self.levels >= 0.5
            else (marginal.below, self.levels, -1)
        )
        excess = np.log(np.maximum(tail, 1e-300) / wanted)
        if abs(excess[0]) < 0.15:
            value = self.base.values + sign * excess * tail / marginal.density
            influence = new * (found.masses.above[0] - marginal.above) / marginal.density
        elif not self.shear:
            return None
        else:
            value, _, density = pinned.quantiles(self.levels, self.base.values, 0.03)
            influence = self._influence(pinned, value, density)
        return Change(
            float(value[0] - self.base.values[0]),
            float(self.points.error(influence - self.influence)),
        )


def _log_split_normal(z: Array, weight: Array) -> Array:
    """A smooth density with the skewness of the draws: a normal on each side of their peak."""
    centre = weight @ z
    skew = weight @ (z - centre) ** 3 / (weight @ (z - centre) ** 2)
    centre -= np.clip(skew / 2, -np.std(z) / 2, np.std(z) / 2)
    upper = z > centre
    widths = [
        np.average((z[side] - centre) ** 2, weights=weight[side] + 1e-300)
        for side in (upper, ~upper)
    ]
    return -0.5 * (z - centre) ** 2 / (0.97 * np.where(upper, *widths))
