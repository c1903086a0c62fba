"""ñ: the smallest count whose limit covers the true cross section (eq. 6.8)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlimits.inference.single_channel import convolve, exactly
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.families import Beta


class Experiments(NamedTuple):
    """Flat arrays of what fixes a limit, apart from the count. `background` is in events."""

    k: Array
    m: Array
    background: Array
    gamma: Array
    level: Array

    def take(self, index: Array) -> "Experiments":
        return Experiments(*(column[index] for column in self))


def distinct(*columns: Array) -> tuple[Array, Array]:
    """The first position of each distinct row of some columns, and each row's rank among them."""
    code = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if column.size and column.min() != column.max():
            values, rank = np.unique(column, return_inverse=True)
            code = code * len(values) + rank
            if code.max() > 2**31:
                code = np.unique(code, return_inverse=True)[1]
    _, first, rank = np.unique(code, return_index=True, return_inverse=True)
    return first, rank


class Limits:
    """Limits on σ·L, each computed once however many grid points need it."""

    def __init__(self, experiments: Experiments) -> None:
        first, self.kind = distinct(*experiments)
        self.kinds = experiments.take(first)
        self.keys, self.values = np.zeros(0, np.int64), np.zeros(0)

    def __call__(self, index: Array, counts: Array) -> Array:
        keys = counts.astype(np.int64) * len(self.kinds.k) + self.kind[index]
        new = np.setdiff1d(keys, self.keys)
        if new.size:
            n, kind = np.divmod(new, len(self.kinds.k))
            self.keys = np.append(self.keys, new)
            self.values = np.append(self.values, limits(self.kinds.take(kind), n))
            order = np.argsort(self.keys, kind="stable")
            self.keys, self.values = self.keys[order], self.values[order]
        return self.values[np.searchsorted(self.keys, keys)]


def limits(experiments: Experiments, counts: Array) -> Array:
    """Limits on σ·L from eq. 6.5. Where k is infinite, m holds the known acceptance."""
    k, m, background, gamma, level = experiments
    known, result = np.isinf(k), np.zeros(len(counts))
    for part, prior in ((known, exactly), (~known, lambda m: Beta(m + 1, k[~known] - m + 1))):
        if part.any():
            result[part] = convolve(
                counts[part], background[part], prior(m[part]), gamma[part], level[part]
            )
    return result


def smallest(
    score: Callable[[Array, Array], Array], goal: Array, guess: Array, slope: Array
) -> Array:
    """The least n ≥ 0 with score(index, n) ≥ goal, for scores that rise with n at about `slope`."""
    low, high = np.full(len(goal), -1.0), np.full(len(goal), np.inf)
    index, count, slope = np.arange(len(goal)), np.maximum(np.round(guess), 0), slope.copy()
    previous = None
    for iteration in range(200):
        value = score(index, count)
        enough = value >= goal[index]
        low[index[~enough]], high[index[enough]] = count[~enough], count[enough]
        if previous is not None:
            secant = (value - previous[1]) / (count - previous[0])
            slope[index] = np.where(secant > 0, secant, slope[index])
        root = np.minimum(np.ceil(count + (goal[index] - value) / slope[index]), 4 * count + 100)
        if iteration > 5 and iteration % 2:
            root = np.where(np.isfinite(high[index]), np.ceil((low + high)[index] / 2), 2 * count)
        open_ = high[index] - low[index] > 1
        index, previous = index[open_], (count[open_], value[open_])
        if not index.size:
            break
        count = np.clip(root[open_], low[index] + 1, high[index] - 1)
    return high


def thresholds(experiments: Experiments, exposure: Array) -> Array:
    """ñ for each experiment, at σ·L = exposure."""
    from scipy.special import betaincinv, ndtri

    table = Limits(experiments)
    k, m, background, _, level = table.kinds
    # At large counts the limit is (n − b) over this quantile of the acceptance.
    share = betaincinv(m + 1, k - m + 1, 1 - level)[table.kind]
    events = exposure * share + background[table.kind]
    guess = events - ndtri(level)[table.kind] * np.sqrt(events) / 2
    return smallest(table, exposure, guess, 1 / share)
