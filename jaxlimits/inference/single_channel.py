"""Many single-channel limits in one compiled call (eqs. 3.23, 6.5).

Under the correlated prior with a known background, μ_S and the efficiency ε stay independent,
so P(σ > x) = P(ε < μ_S/x): a multiplicative convolution. Both densities are integrated on
panels that resolve each of them, which needs no incomplete gamma function.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.inference.limits import upper_limit
from jaxlimits.inference.settings import checked_levels
from jaxlimits.model.counting import counting, element
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, double_precision, matmul, real, require, total
from jaxlimits.numerics.rules import gauss_legendre, partial_integrals
from jaxlimits.numerics.special import log1pmx
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Beta, Gamma, LogNormal, TruncatedNormal, Uniform
from jaxlimits.priors.signal import CORRELATED, Correlated, SignalPrior, signal_prior

GAMMA_RANGE = (-1.0, 0.75)
_ORDER = 8
_AROUND_PEAK = np.array([-8.5, -5.5, -3.4, -1.6, 0, 1.6, 3.4, 5.5, 8.5, 13, 19, 27, 40])
_TOWARD_ZERO = np.array([-0.6, -1.7, -3.4, -6.5])
_FAR_TOWARD_ZERO = np.array([-11.0, -19, -33])
_FINER_TOWARD_ZERO = np.array([-3.0, -4.5, -6.2, -8.3, -11, -15, -21, -33])
_EFFICIENCY_EDGES = np.array(
    [-30, -18, -12, -8.5, -6.5, -5, -3.9, -2.8, -1.5, 0, 1.5, 3, 4.6, 7, 11, 24]
)


def _event_edges(
    counts: Array, background: Array, gamma: Array, fine: bool
) -> tuple[Array, Array, Array]:
    """Sorted panel edges in ln μ_S, a μ_S near the peak, and the width there."""
    deficit = np.maximum(background - counts, 0) / np.maximum(background, 1e-300)
    width = np.maximum(1 / (deficit + 1 / np.sqrt(counts + 1)), 1)
    peak = np.maximum(counts - background, 0)
    # Low levels and γ > 0 put the mass that matters close to zero.
    far = _FINER_TOWARD_ZERO if fine else _FAR_TOWARD_ZERO
    low = np.log(peak + width) + np.vstack(
        [_TOWARD_ZERO[:, None] + 0 * gamma, far[:, None] / np.minimum(1 - gamma, 1)]
    )
    around = peak + width * _AROUND_PEAK[:, None]
    around = np.where(around > 0, np.log(np.maximum(around, 1e-300)), low[-1])
    return np.sort(np.vstack([low, np.maximum(around, low[-1])]), axis=0), peak + width / 2, width


def _merged(first: Array, second: Array) -> Array:
    """Merge two sorted arrays along the first axis, without the cost of a sort."""
    size, beyond = len(first) + len(second), jnp.full_like(second, np.inf)
    first = jnp.concatenate([beyond, -beyond[:1], first, beyond])

    def take(count: Array, merged: Array) -> Array:
        # Each value is the least that any choice of `count` values from the second can give.
        rest = jax.lax.dynamic_slice_in_dim(first, len(second) + 1 - count, size)
        return jnp.minimum(merged, jnp.maximum(rest, second[count - 1]))

    return jax.lax.fori_loop(1, len(second) + 1, take, first[-size:])


def _survival(
    cell: tuple[Array, ...], efficiency: Prior, own_edges: Array, log_cut: Array
) -> tuple[Array, Array]:
    """P(σ > x), and the density of ln σ there."""
    counts, background, gamma, edges, anchor = cell
    nodes, weights = gauss_legendre(_ORDER)
    merged = _merged(edges, own_edges + log_cut)
    width = jnp.diff(merged, axis=0)
    middle = (merged[:-1] + merged[1:]) / 2 - log_cut
    inside = (middle > own_edges[0]) & (middle < own_edges[-1])
    centre = efficiency.chart(np.float64(0.0))[0]
    mean, unit, log_anchor = anchor + background, jnp.exp(-log_cut), jnp.log(anchor)
    log_height = efficiency.log_kernel(centre) + jnp.log(centre) + log_cut

    def at(node: Array) -> tuple[Array, Array]:
        log_events = merged[:-1] + width * node
        events = jnp.exp(log_events)
        shift = (events - anchor) / mean
        likelihood = counts * log1pmx(shift, (events + background) / mean) + (counts - mean) * shift
        prior = jnp.exp(efficiency.log_kernel(events * unit) + log_events - log_height)
        return jnp.exp(likelihood + (1 - gamma) * (log_events - log_anchor)), jnp.where(
            inside, prior, 0
        )

    # A loop over the nodes, because XLA does not vectorise what it fuses with a reshape.
    density, prior = jax.lax.map(at, nodes)

    def integrals(values: Array) -> Array:
        return matmul(weights, values.reshape(_ORDER, -1)).reshape(width.shape) * width

    panels = integrals(prior)
    within = matmul(partial_integrals(_ORDER), prior.reshape(_ORDER, -1)).reshape(prior.shape)
    cumulative = within * width + matmul(np.tri(len(panels), k=-1), panels)
    norm = total(panels) * total(integrals(density))
    return total(integrals(density * cumulative)) / norm, total(integrals(density * prior)) / norm


@functools.partial(devices.program, static=["solve"])
def _batch(
    cell: tuple[Array, ...], efficiency: Prior, log_cut: Array, level: Array, solve: bool
) -> Array:
    own_edges = jnp.log(jnp.maximum(efficiency.chart(_EFFICIENCY_EDGES[:, None])[0], 1e-100))
    if not solve:
        return 1 - _survival(cell, efficiency, own_edges, log_cut)[0]
    upper = level >= 0.5

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        position, low, high, _, iteration = state
        above, density = _survival(cell, efficiency, own_edges, position)
        tail = jnp.maximum(jnp.where(upper, above, 1 - above), 1e-14)
        excess = jnp.where(upper, 1, -1) * jnp.log(tail / jnp.where(upper, 1 - level, level))
        low, high = jnp.where(excess > 0, position, low), jnp.where(excess > 0, high, position)
        moved = position + jnp.clip(excess * tail / jnp.maximum(density, 1e-300), -3, 3)
        moved = jnp.where((moved >= low) & (moved <= high), moved, (low + high) / 2)
        return moved, low, high, jnp.abs(excess).max(), iteration + 1

    far = jnp.full_like(log_cut, np.inf)
    start = (log_cut, -far, far, np.inf, 0)
    return jnp.exp(jax.lax.while_loop(lambda s: (s[3] > 3e-4) & (s[4] < 80), improve, start)[0])


@double_precision
def convolve(
    counts: Array,
    background: Array,
    efficiency: Prior,
    gamma: Array,
    level: Array = None,
    cut: Array = None,
) -> Array:
    """Limits at `level`, or else the posterior CDF at `cut`. All arguments broadcast."""
    from scipy.special import ndtri

    leaves, structure = jax.tree.flatten(efficiency)
    arrays = np.broadcast_arrays(
        counts, background, gamma, cut if level is None else level, *leaves
    )
    fine = bool(np.any(arrays[2] > 0) or (level is not None and np.any(arrays[3] < 0.3)))
    flat = [np.asarray(array, float).ravel() for array in arrays]

    batch = devices.batch_size(4000, 64, 64)
    program = functools.partial(_batch, solve=level is not None)

    def run(first: int) -> Array:
        counts, background, gamma, wanted, *numbers = (a[first : first + 8 * batch] for a in flat)
        prior = jax.tree.unflatten(structure, numbers)
        edges, anchor, width = _event_edges(counts, background, gamma, fine)
        start = wanted
        if level is not None:
            score = ndtri(wanted)
            events = np.maximum(
                anchor + width * (score + 0.2 * score**2 * (width < 8)), wanted * width
            )
            spread = np.log(np.divide(*prior.chart(np.array([[0.0], [-0.5]]))[0])) * 2
            start = events / prior.chart(-score * spread / np.hypot(spread, width / anchor))[0]
        cell = (counts, background, gamma, edges, anchor)
        log_start = np.log(np.maximum(start, 1e-200))
        return devices.in_batches(program, batch, cell, prior, log_start, wanted)

    parts = devices.pipeline(run, range(0, flat[0].size, 8 * batch))
    return np.concatenate([np.zeros(0), *parts]).reshape(arrays[0].shape)


def _is_regular(efficiency: Prior) -> bool:
    """Whether the panels resolve this prior."""
    if isinstance(efficiency, Beta):
        return bool(np.all((efficiency.a >= 1) & (efficiency.b >= 1)))
    if isinstance(efficiency, Gamma | LogNormal):
        return bool(np.all(efficiency.sd <= efficiency.mean))
    if isinstance(efficiency, TruncatedNormal):
        return bool(np.all((efficiency.lower >= 0) & (efficiency.start == efficiency.loc)))
    return (
        isinstance(efficiency, Uniform)
        and efficiency.proper
        and bool(np.all(efficiency.lower >= 0))
    )


def exactly(value: Array) -> Prior:
    """A prior so narrow that it changes no limit, which lets known efficiencies share the code."""
    return LogNormal(value, 1e-7 * value)


def counting_limits(
    observed: Any,
    background: Any = 0.0,
    efficiency: Any = 1.0,
    *,
    level: Any = 0.95,
    prior: SignalPrior | str = CORRELATED,
) -> Array:
    """Upper limits for many single-channel experiments, such as Tables 2 to 4.

    Counts, backgrounds, levels and the numbers inside the priors broadcast against each other.
    A known background under the correlated prior is one compiled call; other cases are
    integrated one by one.
    """
    prior, counts = signal_prior(prior), real(observed, "observed")
    levels = checked_levels(level).reshape(np.shape(level))
    require((counts >= 0) & (counts <= 1e12), "observed counts must lie between 0 and 1e12")
    if not isinstance(background, Prior):
        background = real(background, "background")
        require((background >= 0) & (background < np.inf), "background must be finite and ≥ 0")
    if not isinstance(efficiency, Prior):
        efficiency = real(efficiency, "efficiency")
        require(
            (efficiency > 0) & (efficiency < np.inf), "there is no signal: efficiency must be > 0"
        )
    try:
        shape = np.broadcast_shapes(
            *map(np.shape, jax.tree.leaves((counts, background, efficiency, levels)))
        )
    except ValueError as error:
        raise JaxlimitsError(f"the arrays do not broadcast: {error}") from None
    plain = (
        isinstance(prior, Correlated)
        and not prior.cutoff
        and GAMMA_RANGE[0] <= prior.gamma <= GAMMA_RANGE[1]
    )
    factor = efficiency if isinstance(efficiency, Prior) else exactly(efficiency)
    if plain and not isinstance(background, Prior) and _is_regular(factor):
        assert isinstance(prior, Correlated)
        return convolve(counts, background, factor, prior.gamma, levels)[()]
    limits = np.zeros(shape)
    for index in np.ndindex(shape):
        n, b, e, alpha = (
            element(part, shape, index) for part in (counts, background, efficiency, levels)
        )
        limits[index] = upper_limit(
            counting(n, b, e), level=alpha, prior=prior, precision=1e-4
        ).value
    return limits[()]
