"""The shortest interval and the mode, from a table of the CDF that is refined around them."""

import numpy as np

from jaxlimits.inference.points import Points
from jaxlimits.inference.quadrature import Quadrature
from jaxlimits.numerics.arrays import Array

_GROUPS = 16


def _ends(cuts: Array, below: Array, density: Array, level: float, floor: float) -> Array:
    """The shortest interval of the Hermite spline of σ against the CDF, which starts at `floor`."""
    from scipy.interpolate import CubicHermiteSpline
    from scipy.optimize import minimize_scalar

    order = np.argsort(cuts)
    cuts, below, density = cuts[order], below[order], density[order]
    rising = below > np.concatenate([[0], np.maximum.accumulate(below)[:-1]]) + 1e-9
    cuts, below = np.append(floor, cuts[rising]), np.append(0, below[rising])
    secant = np.diff(cuts) / np.diff(below)
    most = 3 * np.minimum(np.append(secant, np.inf), np.append(np.inf, secant))
    slope = np.minimum(1 / np.maximum(np.append(density[0], density[rising]), 1e-300), most)
    quantile = CubicHermiteSpline(below, cuts, slope)

    def length(start: Array) -> Array:
        return quantile(start + level) - quantile(start)

    starts = np.linspace(0, max(below[-1] - level, 0), 2001)
    best = int(np.argmin(length(starts)))
    start = 0.0
    if best:
        bounds = starts[best - 1], starts[min(best + 1, len(starts) - 1)]
        start = minimize_scalar(length, bounds=bounds, options={"xatol": 1e-13}).x
    return quantile([start, start + level])


def shortest_interval(points: Points, level: float) -> tuple[Array, Array]:
    """The ends and their errors. For draws, the errors come from leaving out groups of units."""
    tail = 1 - level
    span = points.quantiles(np.array([min(tail / 50, 1e-3), 1 - tail / 5]), tolerance=0.05).values
    floor = 0.0 if span[0] < 0.05 * span[1] else span[0] - (span[1] - span[0]) / 4
    cuts = np.append(
        np.linspace(span[0], span[1], 28),
        span[0] + (span[1] - span[0]) * np.geomspace(1e-3, 0.02, 4),
    )
    if isinstance(points, Quadrature):
        table = points.at(cuts)
        below, density = table.below, table.density
        for reach in (0.05, 0.004):
            ends = _ends(cuts, below, density, level, max(floor, 0))
            near = (
                ends[:, None]
                + np.minimum(ends, ends[1] - ends[0])[:, None] * reach * np.linspace(-1, 1, 8)
            ).ravel()
            table = points.at(np.maximum(near, 1e-9 * span[0]))
            cuts = np.append(cuts, near)
            below = np.append(below, table.below)
            density = np.append(density, table.density)
        final = _ends(cuts[cuts > 0], below[cuts > 0], density[cuts > 0], level, max(floor, 0))
        spread = table.error.max() / table.density[-1] + np.abs(final - ends) * 0.01
        return final, np.where(final > 0, spread, 0)
    sums = [points.grouped(block, _GROUPS) for block in cuts.reshape(2, -1)]
    mass, (below, density) = sums[0][0], (np.vstack([part[i] for part in sums]) for i in (1, 2))
    subsets = np.vstack([np.ones(_GROUPS), 1 - np.eye(_GROUPS)])
    found = np.array(
        [
            _ends(cuts, below @ s / (mass @ s), density @ s / (mass @ s), level, max(floor, 0))
            for s in subsets
        ]
    )
    return found[0], np.sqrt((_GROUPS - 1) * found[1:].var(axis=0))


def mode(points: Points) -> float:
    low, high = 0.0, float(points.quantiles(np.array([0.99]), tolerance=0.05).values[0])
    if float(points.problem.weighting.gamma - points.problem.weighting.lone_events) > 0:
        return 0.0
    for _ in range(8 if isinstance(points, Quadrature) else 3):
        cuts = np.linspace(low, high, 16)
        marginal = points.at(np.maximum(cuts, 1e-12 * high))
        # A peak narrower than the spacing shows in the CDF even if no cut lands on it.
        between = np.diff(marginal.below) / np.diff(cuts)
        best = int(
            np.argmax(marginal.density if 2 * marginal.density.max() > between.max() else between)
        )
        low, high = cuts[max(best - 1, 0)], cuts[min(best + 1, 15)]
    return float(cuts[best])
