"""Elementary functions in forms that keep their precision at counts of 1e8."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.numerics.arrays import Array, namespace, traced


@jax.custom_jvp
def _vector_log(x: Array) -> Array:
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    # x = 2^(k − 1023)·m with m in [√½, √2), and ln m = 2·atanh((m − 1)/(m + 1)).
    k = jax.lax.shift_right_logical(bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD), np.int64(52))
    # A product, not a change of bits: JAX can drop the custom rule when it takes a Hessian.
    m = x * jax.lax.bitcast_convert_type((2046 - k) << 52, jnp.float64)
    t = (m - 1) / (m + 1)
    series: Array = 2 / 19
    square = t * t
    for odd in range(17, 0, -2):
        series = series * square + 2 / odd
    return (k.astype(jnp.int32) - 1023).astype(float) * np.log(2) + t * series


_vector_log.defjvps(lambda tangent, _, x: tangent / x)


def log(x: Array) -> Array:
    """ln x for x between 1e-307 and 1e307. XLA's own float64 log is a scalar call on CPUs."""
    if traced(x) and x.dtype == np.float64:
        return _vector_log(x)
    return namespace(x).log(x)


def log1pmx(u: Array, one_plus_u: Array) -> Array:
    """ln(1 + u) − u. The caller gives 1 + u too, so that neither end loses digits."""
    return (_traced_log1pmx if traced(u, one_plus_u) else _log1pmx)(u, one_plus_u)


def _floored(ratio: Array) -> Array:
    tiny = 1e-30 if ratio.dtype == np.float32 else 1e-150
    return namespace(ratio).where(ratio > tiny, ratio, tiny)


def _log1pmx(u: Array, one_plus_u: Array) -> Array:
    xp = namespace(u, one_plus_u)
    radius, order = (0.06, 6) if u.dtype == np.float32 else (0.01, 9)
    near = xp.abs(u) < radius
    small = xp.where(near, u, 0)
    series = (-1) ** (order + 1) / order
    for power in range(order - 1, 1, -1):
        series = series * small + (-1) ** (power + 1) / power
    return xp.where(near, series * small * small, log(_floored(one_plus_u)) - u)


_traced_log1pmx = jax.custom_jvp(_log1pmx)


@_traced_log1pmx.defjvp
def _log1pmx_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Array:
    """One division, where the series and the logarithm would take a dozen operations."""
    u, one_plus_u = primals
    usable = _floored(one_plus_u) == one_plus_u
    slope = jnp.where(usable, -u / jnp.where(usable, one_plus_u, 1), -1)
    return _traced_log1pmx(u, one_plus_u), slope * tangents[0]


def smooth_step(u: Array) -> Array:
    """h(u) = (3u⁵ − 10u³ + 15u)/8 inside |u| < 1, and sign(u) outside."""
    inside = namespace(u).clip(u, -1, 1)
    square = inside * inside
    return inside * (1.875 + square * (0.375 * square - 1.25))


def soft_bound(t: Array, lower: Array, upper: Array, width: Array) -> tuple[Array, Array]:
    """Fold the real line into (lower, upper); return the image and the log Jacobian.

    The map is the identity until `width` from a bound. At e widths past that point the gap to
    the bound is width·exp(−e − e²/2), so a density that is finite there gets a Gaussian tail.
    """
    xp = namespace(t, lower, upper, width)
    # Infinite bounds would turn derivatives into NaN.
    lower, upper = xp.maximum(lower, -1e100), xp.minimum(upper, 1e100)
    below, above = lower + width - t, t - (upper - width)
    excess = xp.maximum(xp.maximum(below, above), 0) / width
    capped = xp.minimum(excess, 19.0)  # the cube of the gap must stay a normal number
    gap = width * xp.exp(-capped - capped * capped / 2)
    image = xp.where(below > 0, lower + gap, xp.where(above > 0, upper - gap, t))
    return image, log(1 + excess) - excess - excess * excess / 2


def log_sum_exp(values: Array) -> Array:
    """ln Σ exp over the first axis; −∞ where every term is."""
    xp = namespace(values)
    peak = xp.max(values, axis=0)
    found = xp.isfinite(peak)
    shift = xp.where(found, peak, 0)
    terms = xp.sum(xp.exp(values - shift), axis=0)
    return xp.where(found, shift + xp.log(xp.where(found, terms, 1)), peak)
