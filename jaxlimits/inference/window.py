"""Where the conditional posterior of σ has its mass, at each nuisance point."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlimits.inference.target import Conditional
from jaxlimits.model.binned import LinearSlice, weigh
from jaxlimits.numerics.arrays import Array, total
from jaxlimits.numerics.special import log1pmx

frozen = jax.lax.stop_gradient


class Window(NamedTuple):
    """An interval that holds all but e^−depth of the mass, and a split point near the peak."""

    lower: Array
    middle: Array
    upper: Array
    support: tuple[Array, Array]
    log_peak: Array
    relative: Callable[[Array], Array]  # the log density minus `log_peak`, for σ [node, point]


class _Shape(NamedTuple):
    """ℓ′ = gain − loss, −ℓ″ and ℓ‴/2 of the log density ℓ(σ)."""

    gain: Array
    loss: Array
    curvature: Array
    skew: Array


def _shape(bins: LinearSlice, power: Array, sigma: Array) -> _Shape:
    means, slope = bins.means(sigma), bins.totals.signal
    if bins.totals.pull is not None:
        slope += bins.totals.pull * sigma * bins.totals.signal_variance / bins.pooled_error(sigma)
    if bins.floor is not None:
        slope = jnp.where(means > bins.floor[:, None], slope, 0)
    rate = slope / jnp.where(means > 0, means, 1)
    gain, curvature, skew = (weigh(bins.counts, rate**k) + power / sigma**k for k in (1, 2, 3))
    return _Shape(gain, total(slope), jnp.maximum(curvature, 0), skew)


def _peak(bins: LinearSlice, power: Array, lower: Array, upper: Array, guess: Array) -> Array:
    """Newton's method on 1/gain − 1/loss, which finds a single bin's peak in one step."""
    span = upper - lower
    inside = (guess > lower) & (guess < upper)
    start = jnp.where(inside, guess, lower + jnp.minimum(span / 2, guess))

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sigma, _, iteration = state
        gain, loss, curvature, _ = _shape(bins, power, sigma)
        boost = jnp.where((gain > 0) & (loss > 0), gain / loss, 1)
        step = boost * (gain - loss) / (curvature + 1e-300)
        step = jnp.clip(
            step, 0.97 * (lower - sigma), jnp.minimum(0.97 * (upper - sigma), 1e6 * sigma)
        )
        far = step * step * (curvature + (gain - loss) ** 2) > 0.05
        return sigma + step, jnp.any((far | (step > sigma - lower)) & (span > 0)), iteration + 1

    return jax.lax.while_loop(lambda s: s[1] & (s[2] < 40), improve, (start, True, 0))[0]


def _reach(fall: Array, curvature: Array, bend: Array, depth: Array) -> Array:
    """The δ at which fall·δ + curvature·δ²/2(1 + bend·δ) reaches `depth`.

    By Jensen's inequality over the bins, the log density has dropped at least that far.
    """
    linear = fall - depth * bend
    discriminant = linear * linear + 4 * depth * (fall * bend + curvature / 2)
    denominator = linear + jnp.sqrt(jnp.maximum(discriminant, 0))
    return jnp.where((denominator > 0) & (discriminant >= 0), 2 * depth / denominator, jnp.inf)


def _relative(bins: LinearSlice, anchor: Array, dtype: Array) -> Callable[[Array], Array]:
    """ln L(σ) − ln L(anchor). Only the small, second-order part is in `dtype`."""
    means = bins.means(anchor)
    empty = means <= 0
    means = jnp.where(empty, 1, means)
    counts = bins.counts.astype(dtype)
    if bins.totals.pull is None and bins.floor is None:
        signal, background = bins.totals.signal, jnp.where(empty, 1, bins.totals.background)
        slope = weigh(bins.counts, signal / means) - total(signal)
        share, rest = (
            (part / means).astype(dtype)[:, None] for part in (anchor * signal, background)
        )

        def straight(sigma: Array) -> Array:
            ratio = sigma / anchor
            terms = log1pmx((ratio - 1).astype(dtype) * share, ratio.astype(dtype) * share + rest)
            return weigh(counts, terms) + (sigma - anchor) * slope

        return straight

    def bent(sigma: Array) -> Array:
        ratio = jnp.where(empty, 1, bins.means(sigma) / means)
        terms = log1pmx((ratio - 1).astype(dtype), ratio.astype(dtype))
        return weigh(counts, terms) + weigh(bins.counts, ratio - 1) - total(means * (ratio - 1))

    return jax.vmap(bent)


def concave_window(conditional: Conditional, guess: Array, depth: Array, dtype: Array) -> Window:
    """For bin means linear in σ and a power-law prior, whose log density is concave."""
    weighting, bins = conditional.weighting, conditional.likelihood.where_signal()
    acceptance = conditional.likelihood.acceptance(weighting.included)
    least, most = bins.support()
    unit = jnp.where(weighting.correlated & (acceptance > 0), acceptance, 1)
    most = jnp.maximum(jnp.minimum(most, jnp.minimum(weighting.cutoff, 1e200) / unit), least)
    power = weighting.moment - weighting.gamma
    # As much of σ^power as the events without background can keep concave.
    tame = jnp.maximum(power, -weighting.lone_events)
    fixed, low, high = frozen((bins, least, most))
    peak = _peak(fixed, tame, low, high, frozen(guess))
    gain, loss, curvature, skew = _shape(fixed, tame, peak)
    bend = 2 / 3 * skew / (curvature + 1e-300)
    bend = jnp.where(curvature > 0, bend, 0)
    below = _reach(gain - loss, curvature, -bend, depth)
    above = jnp.minimum(
        _reach(loss - gain, curvature, bend, depth), jnp.minimum(high - peak, 1e30 * peak)
    )
    likelihood = _relative(bins, peak, dtype)

    def tighten(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reach, _, iteration = state
        edge = peak + reach
        drop = -_relative(fixed, peak, dtype)(edge[None])[0] - tame * jnp.log(edge / peak)
        off = (drop > 1.8 * depth) | ((drop < 0.9 * depth) & (reach < high - peak))
        factor = jnp.clip(1.2 * depth / jnp.maximum(drop, 1e-3), 1e-8, 10) ** 0.55
        reach = jnp.where(off, jnp.minimum(reach * factor, high - peak), reach)
        return reach, jnp.any(off & (high > low)), iteration + 1

    above = jax.lax.while_loop(lambda s: s[1] & (s[2] < 30), tighten, (above, True, 0))[0]
    # Ends on the support stay differentiable; the others have no mass beyond them to move.
    to_least = below >= jnp.where(power < tame, 0.7 * peak, peak - low)
    lower = jnp.where(to_least | (below >= peak - low), least, peak - below)
    upper = jnp.where(above >= high - peak, most, peak + above)
    middle = jnp.clip(peak, 0.75 * lower + 0.25 * upper, 0.25 * lower + 0.75 * upper)
    log_peak = jnp.where(high > low, conditional.log_density(peak), -jnp.inf)

    def relative(sigma: Array) -> Array:
        return likelihood(sigma) + power * jnp.log(sigma / peak)

    return Window(lower, middle, upper, (least, most), log_peak, relative)


def searched_window(conditional: Conditional, guess: Array, depth: Array) -> Window:
    """For any density: scan ln σ, then zoom in on the part within `depth` of the highest point."""
    prior, weighting = conditional.weighting.informative, conditional.weighting
    least, most = 0 * guess, jnp.where(weighting.correlated, jnp.inf, weighting.cutoff + 0 * guess)
    if prior is not None:
        least, most = jnp.maximum(least, prior.lower), jnp.minimum(most, prior.upper)
    fixed, steps = frozen(conditional), jnp.linspace(0, 1, 97)[:, None]
    centre = jnp.log(jnp.clip(guess, least, most))
    start = frozen(
        (jnp.maximum(centre - 140, jnp.log(least)), jnp.minimum(centre + 50, jnp.log(most)))
    )

    def zoom(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        left, right = state[:2]
        grid = left + steps * (right - left)
        values = jax.lax.map(lambda row: fixed.log_density(jnp.exp(row)) + row, grid)
        high = values >= values.max(axis=0) - depth
        step = (right - left) / 96
        left = jnp.maximum(jnp.where(high, grid, jnp.inf).min(axis=0) - step, left)
        right = jnp.minimum(jnp.where(high, grid, -jnp.inf).max(axis=0) + step, right)
        best = jnp.take_along_axis(grid, values.argmax(axis=0)[None], axis=0)[0]
        return (left, right, best, values.max(axis=0) - best), None

    left, right, best, log_peak = jax.lax.scan(zoom, (*start, *start), None, length=6)[0]
    anchor = jnp.where(jnp.isfinite(log_peak), log_peak, 0)

    def relative(sigma: Array) -> Array:
        return jax.lax.map(conditional.log_density, sigma) - anchor

    return Window(jnp.exp(left), jnp.exp(best), jnp.exp(right), (least, most), log_peak, relative)
