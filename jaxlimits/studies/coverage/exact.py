"""Exact coverage and expected limits for the model of section 6.

There, n ~ Poisson((σ·A + b)·L), and the prior on A is the beta density that follows from m
successes in k trials. All arguments broadcast. Each sum leaves out less than 1e-9 of its
probability.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.inference.settings import checked_levels
from jaxlimits.inference.single_channel import GAMMA_RANGE, convolve
from jaxlimits.model.table import padded
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, double_precision, real, require, rows
from jaxlimits.numerics.special import log
from jaxlimits.priors.families import Beta
from jaxlimits.studies.coverage.matching import matching_thresholds
from jaxlimits.studies.coverage.thresholds import Experiments, Limits, distinct, thresholds

MAX_TERMS = 50_000_000
MAX_EVENTS = 1e9
_RANGES = {
    "sigma": (0, 1e100),
    "acceptance": (0, 1),
    "luminosity": (1e-100, 1e100),
    "background_rate": (0, 1e100),
    "auxiliary_rate": (0, 1e100),
    "gamma": GAMMA_RANGE,
    "k": (0, np.inf),
    "m": (0, 1e100),
    "level": (0, 1),
}


def likely_counts(mean: Array, variance: Array) -> tuple[Array, Array]:
    """Bounds outside which a Poisson or binomial count lies with probability below 1e-10 each."""
    reach = 6.4 * np.sqrt(variance)
    return np.maximum(np.floor(mean - reach - 7 * (variance < 0.8 * mean)), 0), np.ceil(
        mean + reach + 8
    )


def _flat(given: dict[str, Any]) -> tuple[tuple[int, ...], dict[str, Array]]:
    """The shape of the grid, and a sum's numeric arguments checked, broadcast and flattened."""
    arguments = {name: v for name, v in given.items() if name in _RANGES and v is not None}
    checked_levels(arguments["level"])
    arrays = {name: real(value, name) for name, value in arguments.items()}
    for name, array in arrays.items():
        low, high = _RANGES[name]
        require((array >= low) & (array <= high), f"{name} must lie between {low:g} and {high:g}")
    try:
        shape = np.broadcast_shapes(*map(np.shape, arrays.values()))
    except ValueError as error:
        raise JaxlimitsError(f"the arrays do not broadcast: {error}") from None
    _refuse_size(int(np.prod(shape, dtype=float)))
    grid = {name: np.broadcast_to(array, shape).ravel() for name, array in arrays.items()}
    grid["exposure"] = grid["sigma"] * grid["luminosity"]
    grid["background"] = grid["background_rate"] * grid["luminosity"]
    require(
        grid["exposure"] + grid["background"] <= MAX_EVENTS,
        f"(σ + b)·L may be at most {MAX_EVENTS:g}",
    )
    if "m" in grid:
        require(grid["m"] <= grid["k"], "m cannot exceed k")
    return shape, grid


def _refuse_size(terms: float) -> None:
    if terms > MAX_TERMS:
        raise JaxlimitsError(
            f"this grid needs {terms:,.0f} terms; the limit is {MAX_TERMS:,}. Split it"
        )


def _experiments(grid: dict[str, Array], index: Array, m: Array) -> Experiments:
    return Experiments(
        grid["k"][index], m, *(grid[name][index] for name in ("background", "gamma", "level"))
    )


def _ragged(low: Array, high: Array) -> tuple[Array, Array, Array]:
    """For each range of integers in turn: its position, its values, and where each range starts."""
    sizes = (high - low + 1).astype(np.int64)
    _refuse_size(sizes.sum())
    starts = np.cumsum(sizes) - sizes
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return owner, np.arange(len(owner)) - starts[owner] + low[owner], starts


def _thresholds(grid: dict[str, Array], index: Array, m: Array, prior: str) -> Array:
    require(np.isfinite(grid["k"]), "k must be finite")
    experiments, exposure = _experiments(grid, index, m), grid["exposure"][index]
    if prior == "correlated":
        return thresholds(experiments, exposure)
    if prior != "matching":
        raise unknown_name("prior", prior, ("correlated", "matching"))
    require(grid["gamma"] == 0, "gamma does not apply to the matching prior")
    return matching_thresholds(
        experiments, exposure, grid["auxiliary" if "auxiliary" in grid else "k"][index]
    )


def _fixed_thresholds(grid: dict[str, Array], prior: str = "correlated") -> Array:
    first, rank = distinct(
        *(grid[name] for name in ("exposure", "k", "m", "background", "gamma", "level"))
    )
    return _thresholds(grid, first, grid["m"][first], prior)[rank]


@functools.partial(devices.program, static=["counts"])
def _sum_6_8(table: Array, log_choose: Array, point: Array, counts: int) -> Array:
    """Both distributions by recurrence, over only the terms that this batch needs."""
    k, acceptance, mean, fewest, first_probability, most, first_m, last_m, entry = point

    def fewer(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        probability, at_least, kept = state
        kept = jax.lax.dynamic_update_index_in_dim(kept, at_least, step, 0)
        return probability * mean / (fewest + step + 1), at_least - probability, kept

    start = first_probability, jnp.ones_like(mean), jnp.zeros((counts, len(mean)))
    at_least = jax.lax.fori_loop(0, (most - fewest).max().astype(int) + 1, fewer, start)[2]
    entry, column = entry.astype(np.int32), np.arange(len(mean), dtype=np.int32)
    passing, failing = (jnp.maximum(p, 1e-20) for p in (acceptance, 1 - acceptance))
    log_weight = rows(log_choose, entry) + first_m * log(passing) + (k - first_m) * log(failing)

    def add(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (weight, coverage), m = state, first_m + step
        needed = table.at[entry + step].get(mode="clip")
        row = jnp.clip(needed - fewest, 0, counts - 1).astype(np.int32)
        covered = rows(at_least.ravel(), row * len(mean) + column)
        coverage += jnp.where((m <= last_m) & (needed <= most), weight * covered, 0)
        return weight * (k - m) * passing / ((m + 1) * failing), coverage

    steps = (last_m - first_m).max().astype(np.int32) + 1
    return jax.lax.fori_loop(np.int32(0), steps, add, (jnp.exp(log_weight), 0 * mean))[1]


def _log_choose(k: Array, m: Array) -> Array:
    from scipy.special import betaln

    return -betaln(m + 1, k - m + 1) - np.log(k + 1)


def _poisson(count: Array, mean: Array) -> Array:
    from scipy.special import gammaln, xlogy

    return np.exp(xlogy(count, mean) - mean - gammaln(count + 1))


def _successes(grid: dict[str, Array]) -> tuple[Array, Array]:
    k, acceptance = grid["k"], grid["acceptance"]
    require((k % 1 == 0) & (k <= MAX_EVENTS), "k must be a whole number of trials")
    low, high = likely_counts(k * acceptance, k * acceptance * (1 - acceptance))
    return low, np.minimum(high, k)


def _binomial(grid: dict[str, Array], prior: str) -> Array:
    if not grid["k"].size:
        return np.zeros(0)
    low, high = _successes(grid)
    names = ("exposure", "k", "background", "gamma", "level", "auxiliary")
    first, row = distinct(*(grid[name] for name in names if name in grid))
    least, most = np.full(len(first), np.inf), np.zeros(len(first))
    np.minimum.at(least, row, low)
    np.maximum.at(most, row, high)
    owner, m, starts = _ragged(least, most)
    table = _thresholds(grid, first[owner], m, prior)
    log_choose = _log_choose(grid["k"][first][owner], m)
    tables = devices.resident([np.resize(array, padded(len(m))) for array in (table, log_choose)])
    mean = grid["exposure"] * grid["acceptance"] + grid["background"]
    fewest, top = likely_counts(mean, mean)
    entry = starts[row] + low - least[row]
    point = (
        grid["k"],
        grid["acceptance"],
        mean,
        fewest,
        _poisson(fewest, mean),
        top,
        low,
        high,
        entry,
    )
    counts = padded((top - fewest).max() + 1)
    program = functools.partial(_sum_6_8, *tables, counts=counts)
    batch = devices.batch_size(counts // 2, 8, 4096)
    return np.clip(devices.in_batches(program, batch, point), 0, 1)


@double_precision
def binomial_auxiliary(
    sigma: Any,
    acceptance: Any,
    *,
    k: Any,
    luminosity: Any = 1.0,
    background_rate: Any = 0.0,
    gamma: Any = 0.0,
    level: Any = 0.95,
    prior: str = "correlated",
) -> Array:
    """C = Σₘ Binomial(m; k, A)·P(ñ, σAL + bL), with n and m fluctuating (eq. 6.8).

    `prior="matching"` uses eq. 6.15 with μ = k/L in place of the correlated prior.
    """
    shape, grid = _flat(locals())
    return _binomial(grid, prior).reshape(shape)[()]


def _blocks(sizes: Array, most: float) -> Iterator[Array]:
    """Consecutive positions whose sizes add up to about `most`."""
    block = np.cumsum(sizes) // most
    return iter(np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(block)) + 1))


@double_precision
def poisson_auxiliary(
    sigma: Any,
    acceptance: Any,
    *,
    auxiliary_rate: Any,
    luminosity: Any = 1.0,
    background_rate: Any = 0.0,
    gamma: Any = 0.0,
    level: Any = 0.95,
    prior: str = "correlated",
) -> Array:
    """Eq. 6.8 averaged over k ~ Poisson(μ·L), with μ the auxiliary rate (eq. 6.13)."""
    shape, grid = _flat(locals())
    trials = grid["auxiliary"] = grid["auxiliary_rate"] * grid["luminosity"]
    low, high = likely_counts(trials, trials)
    terms = (high - low + 1) * (13 * np.sqrt(high * grid["acceptance"]) + 9)
    _refuse_size(terms.max(initial=0))
    coverage = np.zeros(len(trials))
    for block in _blocks(terms, 5e6):
        owner, k, _ = _ragged(low[block], high[block])
        part = {name: column[block][owner] for name, column in grid.items()} | {"k": k}
        coverage[block] = np.bincount(
            owner, _poisson(k, part["auxiliary"]) * _binomial(part, prior), len(block)
        )
    return coverage.reshape(shape)[()]


def threshold(
    sigma: Any,
    *,
    k: Any,
    m: Any,
    luminosity: Any = 1.0,
    background_rate: Any = 0.0,
    gamma: Any = 0.0,
    level: Any = 0.95,
    prior: str = "correlated",
) -> Array:
    """ñ, the smallest count whose limit is at least σ (Fig. 17)."""
    shape, grid = _flat(locals())
    return _fixed_thresholds(grid, prior).astype(np.int64).reshape(shape)[()]


def _at_least(count: Array, mean: Array) -> Array:
    from scipy.special import gammainc

    return np.where(count > 0, gammainc(np.maximum(count, 1), mean), 1.0)


def fixed_acceptance(
    sigma: Any,
    acceptance: Any,
    *,
    k: Any,
    m: Any,
    luminosity: Any = 1.0,
    background_rate: Any = 0.0,
    gamma: Any = 0.0,
    level: Any = 0.95,
    prior: str = "correlated",
) -> Array:
    """C = P(ñ, σAL + bL): only n fluctuates, at a fixed true acceptance (eq. 6.18)."""
    shape, grid = _flat(locals())
    mean = grid["exposure"] * grid["acceptance"] + grid["background"]
    return _at_least(_fixed_thresholds(grid, prior), mean).reshape(shape)[()]


def prior_averaged(
    sigma: Any,
    *,
    k: Any,
    m: Any,
    luminosity: Any = 1.0,
    background_rate: Any = 0.0,
    gamma: Any = 0.0,
    level: Any = 0.95,
    prior: str = "correlated",
) -> Array:
    """Eq. 6.18 averaged over the beta prior of the acceptance (eq. 6.20).

    By eq. 3.23, that is P(ñ, bL) + Q(ñ, bL) × the γ = 0 posterior CDF at σ for ñ − 1 events.
    """
    shape, grid = _flat(locals())
    needed = _fixed_thresholds(grid, prior)
    acceptance = Beta(grid["m"] + 1, grid["k"] - grid["m"] + 1)
    cdf = convolve(
        np.maximum(needed - 1, 0), grid["background"], acceptance, 0.0, cut=grid["exposure"]
    )
    without_signal = _at_least(needed, grid["background"])
    return (without_signal + (1 - without_signal) * np.clip(cdf, 0, 1)).reshape(shape)[()]


def expected_limit(
    sigma: Any,
    acceptance: Any,
    *,
    k: Any,
    m: Any = None,
    luminosity: Any = 1.0,
    background_rate: Any = 0.0,
    gamma: Any = 0.0,
    level: Any = 0.95,
) -> Array:
    """The mean limit when the true cross section is σ (eq. 3.31, Fig. 19).

    m fluctuates as in eq. 6.8 unless it is given. An infinite k means that A is known.
    """
    shape, grid = _flat(locals())
    known, share = np.isinf(grid["k"]), grid["acceptance"]
    require(~known | (share > 0), "a known acceptance must be positive")
    point, weight = np.arange(len(share)), np.ones(len(share))
    successes = grid.get("m")
    if successes is None:
        trials = np.where(known, 0, grid["k"])
        point, successes, _ = _ragged(*_successes(grid | {"k": trials}))
        log_pass, log_fail = (np.log(np.maximum(p[point], 1e-300)) for p in (share, 1 - share))
        weight = np.exp(
            _log_choose(trials[point], successes)
            + successes * log_pass
            + (trials[point] - successes) * log_fail
        )
    table = Limits(_experiments(grid, point, np.where(known[point], share[point], successes)))
    mean = (grid["exposure"] * share + grid["background"])[point]
    low, high = likely_counts(mean, mean)
    result = np.zeros(len(share))
    for block in _blocks(high - low + 1, 5e6):
        owner, counts, _ = _ragged(low[block], high[block])
        row = block[owner]
        result += np.bincount(
            point[row], weight[row] * _poisson(counts, mean[row]) * table(row, counts), len(share)
        )
    return (result / grid["luminosity"]).reshape(shape)[()]
