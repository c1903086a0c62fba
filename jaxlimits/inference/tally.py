"""Running sums that give a quantile and its error, in memory that does not grow."""

from typing import Any

import numpy as np

from jaxlimits.inference.measure import Masses
from jaxlimits.inference.points import BANDWIDTH, Quantiles, smoothed_density
from jaxlimits.numerics.arrays import Array

_LARGEST_KEPT = 1024


class Tally:
    """The weight sums of eqs. 5.12 and 5.13, with F(θ) in place of the step function.

    Sums are kept for each independent unit: a chain, or a share of the antithetic pairs.
    """

    def __init__(self, levels: Array, start: Quantiles, units: int) -> None:
        self.upper_tail = (levels >= 0.5)[:, None]
        self.wanted = np.minimum(levels, 1 - levels)
        self.cuts = start.values
        self.bandwidth = BANDWIDTH * self.wanted / start.density
        self.count, self.log_unit = 0, -np.inf
        self.mass = np.zeros(units)
        self.tail, self.density = np.zeros((2, len(levels), units))
        self.square_weight = 0.0
        self.square_term = np.zeros(len(levels))
        self.largest = np.zeros((1 + len(levels), 0))  # weights, then each level's terms

    def add(self, log_weight: Array, masses: Masses) -> None:
        self.count += len(log_weight)
        if not np.isfinite(log_weight.max()):
            return
        if log_weight.max() > self.log_unit:
            self._rescale(float(log_weight.max()))
        weight = np.exp(log_weight - self.log_unit)
        tail = np.where(self.upper_tail, masses.above, masses.below)
        density = smoothed_density(masses, self.cuts, self.bandwidth)
        for sums, values in ((self.mass, 1.0), (self.tail, tail), (self.density, density)):
            sums += (weight * values).reshape(*sums.shape[:-1], -1, len(self.mass)).sum(axis=-2)
        terms = weight * np.abs(tail - self.wanted[:, None])
        self.square_weight += weight @ weight
        self.square_term += (terms * terms).sum(axis=1)
        self.largest = np.hstack([self.largest, np.vstack([weight, terms])])
        if self.largest.shape[1] > 8 * _LARGEST_KEPT:
            self.largest = np.partition(self.largest, -_LARGEST_KEPT)[:, -_LARGEST_KEPT:]

    def _rescale(self, log_unit: float) -> None:
        factor, self.log_unit = np.exp(self.log_unit - log_unit), log_unit
        for sums in (self.mass, self.tail, self.density, self.largest):
            sums *= factor
        self.square_weight *= factor**2
        self.square_term *= factor**2

    def recentre(self) -> float:
        """Move the cuts to the quantiles along an exponential tail; return the e-folds moved."""
        tail, density = self.tail.sum(axis=1), self.density.sum(axis=1)
        if not (tail > 0).all() or not (density > 0).all():
            return np.inf
        ratio = self.wanted * self.mass.sum() / tail
        step = np.where(self.upper_tail[:, 0], -1, 1) * np.log(ratio) * tail / density
        self.cuts = np.maximum(self.cuts + step, self.cuts / 4)
        self.tail *= ratio[:, None]
        self.density *= ratio[:, None]
        return float(np.abs(np.log(ratio)).max())

    def quantiles(self, independent: bool = False) -> Quantiles:
        """The estimates, once recentred. If the points are `independent`, the error is eq. 5.14."""
        residual = self.tail - self.wanted[:, None] * self.mass
        variance = (
            self.square_term if independent else len(self.mass) * residual.var(axis=1, ddof=1)
        )
        density = np.maximum(self.density.sum(axis=1), 1e-300)
        return Quantiles(
            self.cuts, np.sqrt(variance) / density, density / max(self.mass.sum(), 1e-300)
        )

    @property
    def effective_size(self) -> float:
        """(Σw)² ÷ Σw²."""
        return float(self.mass.sum() ** 2 / max(self.square_weight, 1e-300))

    @property
    def term_variance(self) -> Array:
        """N·Σw²(F − α)² ÷ (Σw)²: the variance of the CDF from one point."""
        return self.count * self.square_term / max(self.mass.sum() ** 2, 1e-300)

    @property
    def rne(self) -> float:
        """The relative numerical efficiency of eq. 5.17, for the least efficient level."""
        return float(
            (self.wanted * (1 - self.wanted) / np.maximum(self.term_variance, 1e-300)).min()
        )

    @property
    def dominance(self) -> float:
        """The share of the variance that the largest single term holds."""
        if not self.largest.size:
            return 1.0
        return float(
            (self.largest[1:].max(axis=1) ** 2 / np.maximum(self.square_term, 1e-300)).max()
        )

    def pareto_k(self) -> tuple[float, float]:
        """The tail index of the weights, and the worst one of the terms w·|F − α|."""
        indices = [tail_index(row, self.count) for row in self.largest]
        return indices[0], max(indices[1:])

    def diagnostics(self) -> dict[str, Any]:
        return {
            "samples": self.count,
            "effective_sample_size": self.effective_size,
            "rne": self.rne,
            "pareto_k": tail_index(self.largest[0], self.count),
        }

    @property
    def log_mass(self) -> float:
        return float(self.log_unit + np.log(self.mass.sum() / self.count))


def tail_index(values: Array, count: int | None = None) -> float:
    """The shape k of a generalised Pareto fit to the largest of `count` values.

    The estimator is that of Zhang and Stephens, Technometrics 51 (2009) 316.
    """
    count = count or len(values)
    largest = np.sort(values)[-int(min(count / 5, 3 * np.sqrt(count), _LARGEST_KEPT - 1)) - 1 :]
    if len(largest) < 10:
        return np.inf
    excess = largest[1:] - largest[0]
    quartile = excess[len(excess) // 4]
    if not quartile > 1e-12 * largest[-1]:
        return np.inf if excess[-1] > 1e3 * largest[0] else -1.0
    grid = 1 / excess[-1] + (1 - np.sqrt(48 / (np.arange(48) + 0.5))) / (3 * quartile)
    shape = np.log1p(-grid[:, None] * excess).mean(axis=1)
    log_likelihood = len(excess) * (np.log(-grid / shape) - shape - 1)
    weight = np.exp(log_likelihood - log_likelihood.max())
    return float(np.log1p(-(grid @ weight / weight.sum()) * excess).mean())
