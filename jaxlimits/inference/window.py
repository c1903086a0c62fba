"""Where the conditional posterior of σ has its mass, at each nuisance point."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.inference.target import Conditional
from jaxlimits.model.binned import LinearSlice, weigh
from jaxlimits.numerics.arrays import Array, matmul, total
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


class _Peak(NamedTuple):
    """ℓ′, −ℓ″ and ℓ‴/2 of the log density ℓ, at a σ near its maximum."""

    sigma: Array
    slope: Array
    curvature: Array
    skew: Array


def _peak(bins: LinearSlice, power: Array, lower: Array, upper: Array, guess: Array) -> _Peak:
    """Newton's method on 1/gain − 1/loss, with ℓ′ = gain − loss: one step for a single bin."""
    span = upper - lower
    inside = (guess > lower) & (guess < upper)
    start = jnp.where(inside, guess, lower + jnp.minimum(span / 2, guess))

    def improve(state: tuple[_Peak, Array, Array]) -> tuple[_Peak, Array, Array]:
        _, sigma, iteration = state
        means, slope = bins.means(sigma), bins.slopes(sigma)
        rate = slope / jnp.where(means > 0, means, 1)
        gain, curvature, skew = (weigh(bins.counts, rate**k) + power / sigma**k for k in (1, 2, 3))
        loss, curvature = total(slope), jnp.maximum(curvature, 0)
        boost = jnp.where((gain > 0) & (loss > 0), gain / loss, 1)
        step = boost * (gain - loss) / (curvature + 1e-300)
        longest = jnp.minimum(0.97 * (upper - sigma), 1e6 * sigma)
        step = jnp.clip(step, 0.97 * (lower - sigma), longest)
        far = (step * step * (curvature + (gain - loss) ** 2) > 0.1) | (step > sigma - lower)
        moved = jnp.where(far & (span > 0), sigma + step, sigma)
        return _Peak(sigma, gain - loss, curvature, skew), moved, iteration + 1

    def unsettled(state: tuple[_Peak, Array, Array]) -> Array:
        return jnp.any(state[0].sigma != state[1]) & (state[2] < 40)

    return jax.lax.while_loop(unsettled, improve, (_Peak(*[-1 - start] * 4), start, 0))[0]


def _reach(peak: _Peak, direction: int, depth: Array) -> Array:
    """The δ at which fall·δ + curvature·δ²/2(1 + bend·δ) reaches `depth`.

    By Jensen's inequality over the bins, the log density has dropped at least that far.
    """
    fall, curvature = -direction * peak.slope, peak.curvature
    bend = jnp.where(curvature > 0, direction * 2 / 3 * peak.skew / (curvature + 1e-300), 0)
    linear = fall - depth * bend
    discriminant = linear * linear + 4 * depth * (fall * bend + curvature / 2)
    denominator = linear + jnp.sqrt(jnp.maximum(discriminant, 0))
    return jnp.where((denominator > 0) & (discriminant >= 0), 2 * depth / denominator, jnp.inf)


class _Expansion(NamedTuple):
    """Each bin's mean over its mean at σ = anchor, and the first-order part of ln L."""

    anchor: Array
    slope: Array
    bins: LinearSlice  # rescaled so that its means are 1 at σ = 1
    excess: Array  # n − ν, which only bins that are not straight need

    @staticmethod
    def of(bins: LinearSlice, anchor: Array, dtype: Array) -> "_Expansion":
        means = bins.means(anchor)
        relative = bins.relative_to(means, anchor)
        excess = bins.counts.reshape(len(means), -1) - means
        if not bins.straight:
            return _Expansion(anchor, None, relative, excess)
        slope = total(excess * relative.totals.signal)
        return _Expansion(anchor, slope, jax.tree.map(lambda a: a.astype(dtype), relative), None)

    def log_likelihood(self, sigma: Array, dtype: Array) -> Array:
        """ln L(σ) − ln L(anchor). Only the small, second-order part is in `dtype`."""
        ratio = sigma / self.anchor
        short, change = ratio.astype(dtype), (ratio - 1).astype(dtype)

        def add(value: Array, row: tuple[LinearSlice, Array]) -> tuple[Array, None]:
            one, excess = row
            if one.straight:
                # A product, whose transpose is far faster than that of broadcasting.
                signal = one.totals.signal
                if sigma.ndim > 1:
                    signal = matmul(np.ones((len(sigma), 1), dtype), signal[None])
                return value + one.counts * log1pmx(change * signal, one.means(short)), None
            mean = one.means(ratio)
            second_order = one.counts * log1pmx((mean - 1).astype(dtype), mean.astype(dtype))
            return value + excess * (mean - 1) + second_order, None

        if sigma.ndim == 1:
            terms = add(0.0, (self.bins.columns(), self.excess))[0]
            return total(terms) + ((ratio - 1) * self.slope if self.bins.straight else 0)
        # One bin at a time keeps the sum in cache, and in a loop that XLA vectorises.
        start = jnp.zeros(sigma.shape, dtype if self.bins.straight else float)
        value = jax.lax.scan(
            jax.checkpoint(add, prevent_cse=False), start, (self.bins, self.excess)
        )[0]
        return value + (ratio - 1) * self.slope if self.bins.straight else value


def concave_window(conditional: Conditional, guess: Array, depth: Array, dtype: Array) -> Window:
    """For bin means linear in σ and a power-law prior, whose log density is concave."""
    weighting, bins = conditional.weighting, conditional.likelihood.where_signal()
    acceptance = conditional.likelihood.acceptance(weighting.included)
    least, most = bins.support()
    unit = jnp.where(weighting.correlated & (acceptance > 0), acceptance, 1)
    most = jnp.maximum(jnp.minimum(most, jnp.minimum(weighting.cutoff, 1e200) / unit), least)
    power = weighting.moment - weighting.gamma
    # As much of σ^power as the events without background can keep concave.
    tame = frozen(jnp.maximum(power, -0.999 * weighting.lone_events))
    low, high = frozen((least, most))
    found = _peak(frozen(bins), tame, low, high, frozen(guess))
    peak, room = found.sigma, high - found.sigma
    below = _reach(found, -1, depth)
    above = jnp.minimum(_reach(found, 1, depth), jnp.minimum(room, 1e30 * peak))
    expansion = _Expansion.of(bins, peak, dtype)

    def tighten(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, reach, short, long, iteration = state
        edge = peak + reach
        drop = -frozen(expansion).log_likelihood(edge, dtype) - tame * jnp.log(edge / peak)
        too_long, too_short = drop > 1.8 * depth, (drop < 0.85 * depth) & (reach < room)
        short, long = jnp.where(too_short, reach, short), jnp.where(too_long, reach, long)
        factor = jnp.sqrt(jnp.clip(1.15 * depth / jnp.maximum(drop, 1e-3), 1e-8, 10))
        moved = jnp.minimum(reach * factor, room)
        # Near a bin whose mean reaches zero, the drop is too steep for that step. A bracket that
        # has closed there ends on its long side, which loses nothing.
        moved = jnp.where((moved > short) & (moved < long), moved, (short + long) / 2)
        closed = short > 0.85 * long
        moved = jnp.where(closed, long, jnp.where(too_long | too_short, moved, reach))
        return reach, jnp.where(high > low, moved, reach), short, long, iteration + 1

    start = (-1 - above, above, 0 * peak, jnp.full_like(peak, jnp.inf), 0)
    above = jax.lax.while_loop(lambda s: jnp.any(s[0] != s[1]) & (s[-1] < 30), tighten, start)[1]
    # Ends on the support stay differentiable; the others have no mass beyond them to move.
    to_least = (below >= peak - low) | ((power < tame) & (below >= 0.7 * peak))
    lower = jnp.where(to_least, least, peak - below)
    upper = jnp.where(above >= room, most, peak + above)
    middle = jnp.clip(peak, 0.75 * lower + 0.25 * upper, 0.25 * lower + 0.75 * upper)
    # Past 1e120 the curvature underflows. Only an acceptance with no prior mass puts σ there.
    log_peak = jnp.where((high > low) & (guess < 1e120), conditional.log_density(peak), -jnp.inf)

    def relative(sigma: Array) -> Array:
        prior = power * jnp.log(
            (sigma / peak).astype(dtype).clip(1e-30 if dtype == jnp.float32 else 1e-150)
        )
        return expansion.log_likelihood(sigma, dtype) + prior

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
