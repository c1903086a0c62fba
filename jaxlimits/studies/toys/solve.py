"""Drawing for each pseudo-experiment until its limit has the precision."""

from collections.abc import Callable

import numpy as np

from jaxlimits.numerics.arrays import Array
from jaxlimits.studies.toys.chains import ToyChains
from jaxlimits.studies.toys.importance import ToyImportance
from jaxlimits.studies.toys.sums import Estimate

_LEAST_POINTS, _LEAST_EFFECTIVE = 256, 60
_ROUNDS, _EARLY_ROUNDS = 60, 6
_NEAR = 0.15  # e-folds of tail probability between a cut and its limit
# A toy's variance is taken to be at least this share of the mean of all, which have seen rare,
# large terms that it may not have.
_POOLED = 0.7


class _Progress:
    """Each toy's latest estimate, and the points that it has and needs."""

    def __init__(self, count: int, precision: float, patience: float) -> None:
        self.precision, self.patience = precision, patience
        self.most = max(patience / precision**2, 2**12)
        self.latest = Estimate(*np.zeros((4, count)))

    def update(self, found: Estimate, drawn: Array, active: Array, early: bool) -> None:
        self.latest, self.drawn = Estimate(*np.where(active, found, self.latest)), drawn.copy()
        _, spread, distance, effective = self.latest
        variance = drawn * spread**2
        if early:
            known = variance[(effective >= _LEAST_EFFECTIVE) & (distance < 0.5)]
            self.pooled = np.minimum(known, self.patience / 5).sum() / max(len(known), 1)
        self.for_precision = np.maximum(variance, _POOLED * self.pooled) / self.precision**2
        self.for_weights = drawn * _LEAST_EFFECTIVE / np.maximum(effective, 1)

    def precise(self) -> Array:
        needed = np.maximum(self.for_precision, self.for_weights).clip(_LEAST_POINTS)
        return (self.drawn >= needed) & (self.latest.distance < _NEAR)

    def clear_of(self, truth: float, cut: Array) -> Array:
        """The toys for which it is plain on which side of `truth` the limit lies."""
        step, error = self.latest.step, np.sqrt(self.for_precision / np.maximum(self.drawn, 1))
        clear = np.abs(np.log(cut / truth) + step) > 4 * self.precision * error + 0.3 * np.abs(step)
        clear |= np.isinf(self.latest.distance) & (cut == truth)
        return clear & (self.drawn >= np.maximum(self.for_weights, _LEAST_POINTS / 2))

    def rough(self) -> Array:
        """Where the posterior is so flat at the limit that a run of its own would do no better."""
        _, spread, distance, effective = self.latest
        sound = (effective >= 10 * _LEAST_EFFECTIVE) & (distance < _NEAR)
        return sound & (self.drawn >= self.most) & (spread < 5 * self.precision)

    def shares(self, size: int, restarted: Array, growth: float) -> Array:
        """How many more shares of this size each toy should get, if it is not done."""
        drawn = self.drawn
        needed = np.maximum(np.minimum(self.for_precision, growth * (drawn + 1)), self.for_weights)
        goal = np.maximum(1.1 * needed, 1.15 * drawn).clip(_LEAST_POINTS, self.most)
        more = np.clip(np.ceil((goal - drawn) / size), 1, 3 * drawn / size + 1)
        more = np.where(restarted, np.clip(drawn / size, 1, 4), more)
        return np.where(drawn < self.most, more, 0).astype(int)


def solve(
    source: ToyImportance | ToyChains,
    centre: Array,
    precision: float,
    truth: float | None,
    tick: Callable[[], None],
) -> tuple[Array, Array]:
    """Limits and errors; NaN where the points were not good enough.

    Given a `truth`, a toy stops as soon as it is clear on which side of it the limit lies.
    """
    sums, count = source.sums, source.block.count
    usable = source.warm_up(tick) if isinstance(source, ToyChains) else np.ones(count, bool)
    if truth is not None:
        sums.cut[:] = truth
    progress = _Progress(count, precision, source.patience)
    shares, done = usable.astype(int), np.zeros(count, bool)
    for round_ in range(_ROUNDS):
        active, early = shares > 0, round_ < _EARLY_ROUNDS
        source.add(shares, tick)
        found = sums.estimate()
        progress.update(found, sums.count, active, early)
        done |= active & progress.precise()
        moving = active
        if truth is not None:
            done |= active & progress.clear_of(truth, sums.cut)
            # A toy that waits for its second share keeps its cut, which may be the truth.
            moving = active & (done | (progress.drawn >= _LEAST_POINTS / 2))
        sums.move(found, moving)
        if isinstance(source, ToyImportance) and early and len(centre) > 1:
            source.repair(found, active & ~done, centre)
        shares = progress.shares(source.share, sums.count == 0, np.inf if truth is None else 2)
        shares *= usable & ~done
        if not shares.any():
            break
    limit = np.where((done | progress.rough()) & ~source.block.spoiled, sums.cut, np.nan)
    return limit, progress.latest.spread * limit
