"""Running sums for many pseudo-experiments, and the limits that follow from them."""

from typing import NamedTuple

import numpy as np

from jaxlimits.inference.measure import Masses
from jaxlimits.inference.points import BANDWIDTH, smoothed_density
from jaxlimits.numerics.arrays import Array

UNITS = 16  # independent chains, or sets of antithetic points, in each pseudo-experiment


class Shares(NamedTuple):
    """Equal lots of points, summed. The last axis runs over the lots."""

    toy: Array
    log_unit: Array
    totals: Array  # [weight, weight × tail, weight × density; unit]
    square: Array
    count: Array


class Estimate(NamedTuple):
    step: Array  # in ln σ, from the cut to the limit
    spread: Array  # the limit's relative error
    distance: Array  # the e-folds of tail probability that the step spans
    effective: Array


class Sums:
    """Eqs. 5.12 and 5.13 at each pseudo-experiment's own cut."""

    def __init__(self, cut: Array, level: float, slope: float) -> None:
        self.cut, self.slope = np.array(cut), slope
        self.sign, self.wanted = (1, 1 - level) if level >= 0.5 else (-1, level)
        self.totals = np.zeros((3, UNITS, len(cut)))
        self.square, self.count = np.zeros((2, len(cut)))
        self.log_unit = np.full(len(cut), -np.inf)

    def tail(self, masses: Masses) -> Array:
        return (masses.above if self.sign > 0 else masses.below)[0]

    def shares(self, toy: Array, log_weight: Array, masses: Masses, cuts: Array) -> Shares:
        """Sum points that are laid out as [call, draw, unit, lot], given `toy` as [call, lot]."""
        shape = (len(toy), -1, UNITS, toy.shape[1])
        density = smoothed_density(masses, cuts, BANDWIDTH * cuts / self.slope)
        log_weight, tail, density = (
            np.concatenate(a.reshape(shape), axis=-1)
            for a in (log_weight, self.tail(masses), density)
        )
        log_unit = np.maximum(log_weight.max(axis=(0, 1)), -1e300)
        weight = np.exp(log_weight - log_unit)
        totals = np.stack([(weight * values).sum(axis=0) for values in (1, tail, density)])
        count = np.full(toy.size, weight[..., 0].size)
        return Shares(toy.ravel(), log_unit, totals, (weight * weight).sum(axis=(0, 1)), count)

    def add(self, shares: Shares) -> None:
        """A `toy` of −1 marks padding."""
        toy, log_unit, totals, square, count = (a[..., shares.toy >= 0] for a in shares)
        touched = np.unique(toy)
        before = np.maximum(self.log_unit[touched], -1e300)
        np.maximum.at(self.log_unit, toy, log_unit)
        old, new = np.exp(before - self.log_unit[touched]), np.exp(log_unit - self.log_unit[toy])
        self.totals[..., touched] *= old
        self.square[touched] *= old * old
        starts = np.searchsorted(toy, touched)
        for sums, parts in (
            (self.totals, totals * new),
            (self.square, square * new * new),
            (self.count, count),
        ):
            sums[..., touched] += np.add.reduceat(parts, starts, axis=-1)

    @property
    def log_mass(self) -> Array:
        mass = np.maximum(self.totals[0].sum(axis=0), 1e-300)
        return self.log_unit + np.log(mass / np.maximum(self.count, 1))

    def estimate(self) -> Estimate:
        mass, tail, density = np.maximum(self.totals.sum(axis=1), 1e-150)
        share, slope = tail / mass, np.clip(self.cut * density / tail, 0.02, 1e6)
        variance = UNITS * (self.totals[1] - share * self.totals[0]).var(axis=0, ddof=1)
        excess = np.log(share / self.wanted)
        # An exponential upper tail extrapolates in σ, not in its logarithm.
        step = (
            np.log1p(np.clip(excess / slope, -0.6, 3))
            if self.sign > 0
            else np.clip(-excess / slope, -2, 2)
        )
        blind = (density < 1e-100) | (share < 1e-100)
        return Estimate(
            np.where(blind, self.sign * np.sign(excess) / self.slope, step),
            np.sqrt(variance) / tail / slope,
            np.where(blind, np.inf, np.abs(excess)),
            np.where(mass > 1e-140, mass * mass / np.maximum(self.square, 1e-300), 0),
        )

    def move(self, found: Estimate, chosen: Array) -> None:
        """Recentre the cuts. Sums follow along the tail, unless the move is too long for that."""
        mass, tail = np.maximum(self.totals[:2].sum(axis=1), 1e-150)
        self.totals[1:] *= np.where(chosen, self.wanted * mass / tail, 1)
        self.cut = np.where(chosen, self.cut * np.exp(found.step), self.cut)
        # Later on, a long move means a rare, large term, and discarding those would bias the limit.
        self.forget(chosen & (found.distance > np.where(self.count <= 256, 0.35, 1.5)))

    def forget(self, chosen: Array) -> None:
        self.totals[..., chosen], self.square[chosen], self.count[chosen] = 0, 0, 0
        self.log_unit[chosen] = -np.inf
