"""A posterior as weighted nuisance points, and the quantiles of σ that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxlimits.errors import ConvergenceError
from jaxlimits.inference.measure import Masses, Measurement
from jaxlimits.inference.problem import Problem
from jaxlimits.numerics.arrays import Array, namespace

# Half the width of the centred difference of eq. 5.15, in units of the tail's e-folding length.
BANDWIDTH = 0.3
_CUTS_AT_ONCE = 16


class Marginal(NamedTuple):
    """The marginal posterior of σ at some cuts."""

    below: Array
    above: Array
    density: Array
    error: Array  # of `below`, and so of `above`


class Quantiles(NamedTuple):
    values: Array
    errors: Array
    density: Array


def normalised(log_weight: Array) -> Array:
    if not np.isfinite(log_weight.max()):
        raise ConvergenceError("every point has zero weight: the posterior was not found")
    weight = np.exp(log_weight - log_weight.max())
    return weight / weight.sum()


def smoothed_density(masses: Masses, cuts: Array, bandwidth: Array) -> Array:
    """The conditional densities, with those too narrow to be hit spread over ± bandwidth."""
    cuts, bandwidth = cuts.reshape(len(cuts), -1), bandwidth.reshape(len(cuts), -1)
    narrow = masses.upper - masses.lower < 2 * bandwidth
    xp = namespace(masses.density)
    near = xp.abs((masses.lower + masses.upper) / 2 - cuts) < bandwidth
    return xp.where(narrow, near / (bandwidth + xp.minimum(bandwidth, cuts)), masses.density)


def weighted_quantile(values: Array, weight: Array, level: Array) -> Array:
    order = np.argsort(values)
    cumulative = np.cumsum(weight[order])
    return np.interp(level, (cumulative - weight[order] / 2) / cumulative[-1], values[order])


@dataclass
class Points:
    """Draws from a proposal. Point i belongs to the independent unit i mod `units`."""

    problem: Problem
    position: Array
    log_proposal: Array
    units: int
    normalised_proposal: bool = True  # false for chains, which give no marginal density

    def measure(self, cuts: Array) -> Measurement:
        return self.problem.measure(self.position, cuts)

    def weights(self, found: Measurement) -> Array:
        return normalised(found.masses.log_mass - self.log_proposal)

    def at(self, cuts: Array) -> Marginal:
        if len(cuts) <= 2 or len(cuts) == _CUTS_AT_ONCE:
            return self._at(cuts)
        blocks = np.resize(cuts, (-(-len(cuts) // _CUTS_AT_ONCE), _CUTS_AT_ONCE))
        parts = [self._at(block) for block in blocks]
        return Marginal(
            *(np.concatenate(column)[: len(cuts)] for column in zip(*parts, strict=True))
        )

    def _at(self, cuts: Array) -> Marginal:
        return self.summarise(self.measure(cuts), cuts)

    def summarise(self, found: Measurement, cuts: Array) -> Marginal:
        masses, weight = found.masses, self.weights(found)
        below, above = masses.below @ weight, masses.above @ weight
        density = smoothed_density(masses, cuts, self.bandwidth(found, below, above)) @ weight
        return Marginal(below, above, density, self.error(weight * (masses.above - above[:, None])))

    def grouped(self, cuts: Array, groups: int) -> tuple[Array, Array, Array]:
        """The mass, and the CDF and density at each cut, summed in independent groups."""
        found = self.measure(cuts)
        masses, weight = found.masses, self.weights(found)
        bandwidth = self.bandwidth(found, masses.below @ weight, masses.above @ weight)
        terms = (weight, weight * masses.below, weight * smoothed_density(masses, cuts, bandwidth))
        mass, below, density = (t.reshape(*t.shape[:-1], -1, groups).sum(axis=-2) for t in terms)
        return mass, below, density

    def bandwidth(self, found: Measurement, below: Array, above: Array) -> Array:
        """From the spacing of the conditionals' centres, which is all that narrow ones show."""
        weight, centre = self.weights(found), (found.masses.lower + found.masses.upper) / 2
        reach = np.maximum(BANDWIDTH * np.minimum(below, above), 10 * weight @ weight)
        low, high = weighted_quantile(centre, weight, np.stack([below - reach, below + reach]))
        return np.maximum((high - low) / 2, 1e-300)

    def error(self, terms: Array) -> Array:
        """The standard error of sums over the last axis, from the scatter of the units."""
        sums = terms.reshape(*terms.shape[:-1], -1, self.units).sum(axis=-2)
        return np.sqrt(self.units * sums.var(axis=-1, ddof=1))

    def log_mass(self) -> float:
        """ln ∫ q(σ, θ) dσ dθ (eqs. 5.5, 5.7)."""
        log_weight = self.measure(np.ones(1)).masses.log_mass - self.log_proposal
        return float(log_weight.max() + np.log(np.exp(log_weight - log_weight.max()).mean()))

    def first(self, count: int) -> "Points":
        """At most about `count` of the points, as whole units and antithetic sets."""
        step = max(self.units * 8, self.problem.batch)
        count = max(count // step, 1) * step
        return replace(
            self, position=self.position[:, :count], log_proposal=self.log_proposal[:count]
        )

    def resampled(self, count: int, generator: np.random.Generator) -> Array:
        """Positions of equal weight, in random order."""
        return self.position[:, self._picks(count, generator)]

    def _picks(self, count: int, generator: np.random.Generator) -> Array:
        cumulative = np.cumsum(self.weights(self.measure(np.ones(1))))
        ticks = (np.arange(count) + generator.random()) / count
        return generator.permutation(np.searchsorted(cumulative, ticks * cumulative[-1]))

    def first_guess(self, levels: Array) -> Array:
        found = self.measure(np.ones(1))
        lower, upper = found.masses.lower, np.minimum(found.masses.upper, 1e300)
        return weighted_quantile(lower + (upper - lower) / 4, self.weights(found), levels)

    def quantiles(self, levels: Array, guess: Array = None, tolerance: float = 1e-4) -> Quantiles:
        """Solve eq. 5.6 until the tail probability is right to a relative `tolerance`."""
        if self.problem.rule is None:
            found = self.measure(np.ones(1))
            guess, tolerance = weighted_quantile(found.sigma, self.weights(found), levels), np.inf
        return solve(
            self.at, levels, self.first_guess(levels) if guess is None else guess, tolerance
        )


def solve(
    at: Callable[[Array], Marginal], levels: Array, guess: Array, tolerance: float
) -> Quantiles:
    """Newton's method on ln(tail probability) against ln σ, kept inside a shrinking bracket."""
    upper_tail = levels >= 0.5
    wanted, sign = np.where(upper_tail, 1 - levels, levels), np.where(upper_tail, 1.0, -1.0)
    position = np.log(np.maximum(guess, 1e-300))
    low, high = np.full(len(levels), -np.inf), np.full(len(levels), np.inf)
    last_move = np.full(len(levels), np.inf)
    for _ in range(200):
        sigma = np.exp(position)
        marginal = at(sigma)
        tail = np.maximum(np.where(upper_tail, marginal.above, marginal.below), 1e-300)
        excess = sign * np.log(tail / wanted)
        low, high = np.where(excess > 0, position, low), np.where(excess > 0, high, position)
        step = np.clip(excess * tail / np.maximum(sigma * marginal.density, 1e-305), -4, 4)
        # A small Monte Carlo error ends the search early on a staircase of narrow conditionals.
        done = (np.abs(excess) <= tolerance) | (high - low < 1e-13)
        done |= (np.abs(tail - wanted) < 0.02 * marginal.error) & (np.abs(excess) < 0.05)
        if done.all():
            step = np.where(np.abs(excess) < min(0.1, 2 * tolerance + 0.05), step, 0)
            step = (
                0 * step if tolerance == np.inf else np.clip(step, low - position, high - position)
            )
            density = np.maximum(marginal.density, 1e-300)
            return Quantiles(sigma * np.exp(step), marginal.error / density, density)
        inside = (position + step > low) & (position + step < high)
        bisect = np.isfinite(high - low) & (~inside | (np.abs(step) > 0.7 * last_move))
        with np.errstate(invalid="ignore"):
            moved = np.where(done, position, np.where(bisect, (low + high) / 2, position + step))
        last_move, position = np.abs(moved - position), moved
    raise ConvergenceError("no value of σ reaches the requested probability")
