"""Drawing for each pseudo-experiment until its limit has the precision."""

from collections.abc import Callable

import numpy as np

from jaxlimits.numerics.arrays import Array
from jaxlimits.studies.toys.chains import ToyChains
from jaxlimits.studies.toys.importance import ToyImportance

_LEAST_POINTS, _LEAST_EFFECTIVE = 256, 60
_ROUNDS, _POOLING_ROUNDS = 60, 6
# A toy's variance is taken to be at least this share of the mean of all, which have seen rare,
# large terms that it may not have.
_POOLED = 0.7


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
    most = max(source.patience / precision**2, 2**12)
    shares, (done, beyond) = usable.astype(int), np.zeros((2, count), bool)
    spread, distance, effective, drawn = np.zeros((4, count))
    for round_ in range(_ROUNDS):
        active = shares > 0
        if not active.any():
            break
        source.add(shares, tick)
        found, drawn = sums.estimate(), sums.count.copy()
        spread, distance, effective = (
            np.where(active, new, old)
            for new, old in zip(found[1:], (spread, distance, effective), strict=True)
        )
        variance = drawn * spread**2
        if round_ < _POOLING_ROUNDS:
            known = variance[(effective >= _LEAST_EFFECTIVE) & (distance < 0.5)]
            pooled = np.minimum(known, source.patience / 5).sum() / max(len(known), 1)
        needed = np.maximum(variance, _POOLED * pooled) / precision**2
        enough = drawn * _LEAST_EFFECTIVE / np.maximum(effective, 1)
        settled = (drawn >= np.maximum(needed, _LEAST_POINTS)) & (distance < 0.15)
        if truth is not None:
            step = np.where(active, found.step, 0)
            margin = 4 * precision * np.sqrt(needed / np.maximum(drawn, 1)) + 0.3 * np.abs(step)
            clear = np.abs(np.log(sums.cut / truth) + step) > margin
            clear |= np.isinf(distance) & (sums.cut == truth)
            beyond |= active & clear & (drawn >= np.maximum(enough, _LEAST_POINTS / 2))
            needed = np.minimum(needed, 2 * drawn)
        done = beyond | settled & (effective >= _LEAST_EFFECTIVE)
        # A toy that waits for its second share keeps its cut, which may be the truth.
        sums.move(found, active & (done | (truth is None) | (drawn >= _LEAST_POINTS / 2)))
        if isinstance(source, ToyImportance) and round_ < 6 and len(centre) > 1:
            source.repair(found, active & ~done, centre)
        goal = np.max([1.1 * needed, 1.1 * enough, 1.15 * drawn], axis=0).clip(_LEAST_POINTS)
        more = np.clip(
            np.ceil((np.minimum(goal, most) - drawn) / source.share),
            1,
            3 * drawn / source.share + 1,
        )
        more = np.where(sums.count > 0, more, np.clip(drawn / source.share, 1, 4))
        shares = np.where(usable & ~done & (drawn < most), more, 0).astype(int)
    # Where the posterior is nearly flat at the limit, a run of its own would do no better.
    rough = (drawn >= most) & (effective >= 10 * _LEAST_EFFECTIVE) & (distance < 0.15)
    rough &= spread < 5 * precision
    limit = np.where((done | rough) & ~source.block.spoiled, sums.cut, np.nan)
    return limit, spread * limit
