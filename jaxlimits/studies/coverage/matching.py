"""ñ under the coverage-matching prior of eq. 6.15, with g = 1."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, double_precision
from jaxlimits.numerics.rules import gauss_legendre
from jaxlimits.numerics.special import log1pmx
from jaxlimits.studies.coverage.thresholds import Experiments, smallest, thresholds

_OUTER, _INNER = 40, 20
_TAIL = 1e-10


@jax.jit
def _cdf(
    n: Array, k: Array, m: Array, b: Array, auxiliary: Array, exposure: Array, ranges: Array
) -> Array:
    """P(σ·L ≤ exposure), integrated over r = √μ_S and the angle φ with A = sin²φ.

    The narrower variable is outside and the wider one is split at the cut, so both are smooth.
    """
    (r_low, r_high), (angle_low, angle_high) = ranges
    swap = r_low / r_high < angle_low / angle_high
    outer_range = jnp.where(swap, ranges[1], ranges[0])
    low, high = jnp.where(swap, ranges[0], ranges[1])
    nodes, outer_weights = gauss_legendre(_OUTER)
    outer = outer_range[0] + (outer_range[1] - outer_range[0]) * nodes[:, None]
    root = jnp.sqrt(exposure)
    cut = jnp.clip(
        jnp.where(swap, root * jnp.sin(outer), jnp.arcsin(jnp.minimum(outer / root, 1))), low, high
    )
    nodes, weights = gauss_legendre(_INNER)
    anchor, centre = ((r_low + r_high) / 2) ** 2 + b, jnp.sin((angle_low + angle_high) / 2) ** 2

    def side(start: Array, stop: Array) -> Array:
        inner = start + (stop - start) * nodes[:, None, None]
        r, share = jnp.where(swap, inner, outer), jnp.sin(jnp.where(swap, outer, inner)) ** 2
        events, rest = r * r, jnp.maximum(1 - share, 1e-300)
        shift = (events + b) / anchor - 1
        log_density = n * log1pmx(shift, (events + b) / anchor) + (n - anchor) * shift
        log_density += m * jnp.log(share / centre) + (k - m - 0.5) * jnp.log(rest / (1 - centre))
        prior = jnp.sqrt((auxiliary * share + rest * events**2 / (events + b)) / (events + b))
        values = jnp.exp(log_density) * prior * r * (stop - start)
        return jnp.einsum("i,o,ioc->c", weights, outer_weights, values, precision="highest")

    first, second = side(low, cut), side(cut, high)
    return jnp.where(swap, first, second) / (first + second)


@double_precision
def posterior_cdf(
    counts: Array, experiments: Experiments, auxiliary: Array, exposure: Array
) -> Array:
    from scipy.special import betaincinv

    k, m, background = experiments[:3]
    peak, width = np.maximum(counts - background, 0), np.sqrt(counts + 1)
    deficit = np.maximum(background - counts, 0) / np.maximum(background, 1e-300)
    top = peak + np.minimum(7 * width + 22, 30 / np.maximum(deficit, 1e-9))
    events = np.sqrt([np.maximum(peak - 6.7 * width, 0), top])
    shares = [betaincinv(m + 0.5, k - m, _TAIL), betaincinv(m + 1, k - m, 1 - _TAIL)]
    ranges = np.array([events, np.arcsin(np.sqrt(shares))])
    size = devices.batch_size(2 * _OUTER * _INNER, 128, 128)
    return devices.in_batches(_cdf, size, counts, k, m, background, auxiliary, exposure, ranges)


def matching_thresholds(experiments: Experiments, exposure: Array, auxiliary: Array) -> Array:
    """With m = k the posterior is improper: the limit is infinite, and every count covers."""
    from scipy.special import ndtri

    result = np.zeros(len(exposure))
    open_ = np.flatnonzero((experiments.m < experiments.k) & (exposure > 0))
    if not open_.size:
        return result
    experiments, exposure, auxiliary = experiments.take(open_), exposure[open_], auxiliary[open_]

    def score(index: Array, counts: Array) -> Array:
        cdf = posterior_cdf(counts, experiments.take(index), auxiliary[index], exposure[index])
        return -ndtri(np.clip(cdf, 1e-12, 1 - 1e-12))

    guess = thresholds(experiments, exposure)
    slope = 1 / np.sqrt(guess + 1 + guess**2 / (experiments.m + 1))
    result[open_] = smallest(score, -ndtri(experiments.level), guess, slope)
    return result
