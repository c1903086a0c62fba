"""Eq. 5.6 on fixed points, inside JAX, with derivatives by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.inference import measure as rules
from jaxlimits.inference.measure import Rule, integrate
from jaxlimits.inference.points import BANDWIDTH, Points, smoothed_density
from jaxlimits.inference.quadrature import Quadrature
from jaxlimits.inference.sampling import Run
from jaxlimits.inference.target import Target
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array

frozen = jax.lax.stop_gradient
_SMOOTH, _SMOOTH_CAREFUL = Rule(7, True, False, "linear"), Rule(14, True, False, "root")


class Sample(NamedTuple):
    """Points in batches [batch, …, point], and what they gave where they were drawn."""

    position: Array
    log_weight: Array  # ln(1/g), scaled so that the masses are of order one
    error_weight: Array  # for quadrature: weight ratios whose sum in each box is its error
    unit: Array  # the chain, antithetic set or box of each point
    level: Array
    limit: Array
    bandwidth: Array
    depth: Array
    tolerance: Array  # the largest relative error that is still trusted
    least_effective: Array


def rule_for(points: Points) -> Rule:
    """The run's rule in float64, since finite differences and Hessians would see float32."""
    rule = points.problem.rule or (_SMOOTH_CAREFUL if points.problem.concave else rules.GENERAL)
    return {rules.QUICK: _SMOOTH, rules.CAREFUL: _SMOOTH_CAREFUL}.get(rule, rule)


def sample_of(run: Run, level: float, precision: float, size: int = 0) -> Sample:
    """The run's points in a round number of batches: `size` points, if that is about right."""
    points, (limit, error, density) = run.points, run.quantiles
    exact = isinstance(points, Quadrature)
    if isinstance(points, Quadrature):
        # Refining on either side of the limit keeps the grid good as the limit moves.
        points.measure(limit[0] * np.geomspace(0.7, 1.4, 16))
    elif points.problem.rule is None:
        points = points.first(4096)
    found = points.measure(limit)
    weight, count = points.weights(found), len(points.log_proposal)
    batch = devices.batch_size(points.problem.width * (8 if exact else 1), 64, 512)
    total = (
        size
        if count <= size <= 4 * count
        else batch * -(-count * (3 if size else 2) // (2 * batch))
    )
    if not exact and size and count / 2 <= size < count:
        total = count = size
    index = np.minimum(np.arange(total), count - 1)
    log_weight = -points.log_proposal - np.max(found.masses.log_mass - points.log_proposal)
    log_weight = np.where(np.arange(total) < count, log_weight[index], -np.inf)
    # Points with no weight at all may hold values whose higher derivatives overflow.
    idle = weight[index] < 1e-40
    log_weight[idle], source = -np.inf, np.where(idle, weight.argmax(), index)
    if points.problem.rule is None:
        # These weights are for (σ, θ); dividing by the mass lets σ be integrated at θ instead.
        integrated = points.problem.for_quadrature().measure(points.position, limit).masses.log_mass
        log_weight += np.nan_to_num(
            found.masses.log_mass - integrated, nan=-np.inf, posinf=-np.inf
        )[index]
    unit, error_weight = np.arange(count) % min(points.units, 128), None
    if isinstance(points, Quadrature):
        unit, error_weight = points.error_weights()

    def batched(array: Array) -> Array:
        return np.moveaxis(array.reshape(*array.shape[:-1], -1, batch), -2, 0)

    numbers = (
        level,
        limit[0],
        0.0 if exact else BANDWIDTH * min(level, 1 - level) / density[0],
        points.problem.depth,
        precision / 5 if exact else 3 * max(precision, error[0] / limit[0]),
        0.0 if exact else 0.1 / (weight @ weight),
    )
    return Sample(
        batched(points.position[:, source]),
        batched(log_weight),
        None if error_weight is None else batched(error_weight[index]),
        batched(unit[index].astype(np.int32)),
        *map(np.float64, numbers),
    )


def coarsened(sample: Sample) -> Sample:
    with np.errstate(divide="ignore"):
        return sample._replace(
            log_weight=sample.log_weight + np.log(np.maximum(1 - sample.error_weight, 0))
        )


def _terms(
    target: Target, sample: Sample, rule: Rule, cut: Array, stretch: Array = None
) -> tuple[Array, Array, Array]:
    """For one batch: each point's log weight, F(θ) − α, and density at the cut.

    `stretch` is (centres, factors), which widens each parameter about its centre.
    """
    conditional = target.conditional(sample.position[1:], stretch)
    cuts = jnp.broadcast_to(cut, (1, len(sample.log_weight)))
    masses = integrate(conditional, frozen(cuts[0]) / 2, cuts, rule, sample.depth)
    density = smoothed_density(masses, cuts, jnp.maximum(sample.bandwidth[None], 1e-300))[0]
    residual = jnp.where(
        sample.level < 0.5, masses.below[0] - sample.level, 1 - sample.level - masses.above[0]
    )
    return masses.log_mass + sample.log_weight, residual, density


def _miss(*arguments: Any) -> Array:
    """Σ w·(F − α) over one batch. The limit is where the batches' sum is zero (eq. 5.6)."""
    log_weight, residual, _ = _terms(*arguments)
    return jnp.exp(log_weight) @ residual


def _each_batch(work: Callable[[Sample], Any], sample: Sample) -> Any:
    return jax.lax.map(
        lambda part: work(sample._replace(position=part[0], log_weight=part[1])),
        (sample.position, sample.log_weight),
    )


def _implicit_gradient(
    miss: Callable[[Any, Sample, Array], Array], inputs: Any, sample: Sample, cut: Array
) -> Any:
    """∂cut/∂inputs along Σ miss = 0, in one pass that keeps nothing between batches.

    The slope in the cut is that of the same sum, so the noise of narrow conditionals cancels.
    """

    def add(sums: Any, part: tuple[Array, Array]) -> tuple[Any, None]:
        batch = sample._replace(position=part[0], log_weight=part[1])
        return jax.tree.map(jnp.add, sums, jax.grad(miss, (0, 2))(inputs, batch, cut)), None

    zeros = jax.tree.map(jnp.zeros_like, (inputs, cut))
    change, slope = jax.lax.scan(add, zeros, (sample.position, sample.log_weight))[0]
    return jax.tree.map(lambda leaf: -leaf / slope, change)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root(rule: Rule, target: Target, sample: Sample, cut: Array) -> Array:
    """A cut that solves eq. 5.6 already, as a function of the target."""
    return cut


@functools.partial(_root.defjvp, symbolic_zeros=True)
def _root_tangent(rule: Rule, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    leaves, structure = jax.tree.flatten(primals[0])
    moving = {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }

    def miss(inputs: dict[int, Array], batch: Sample, cut: Array) -> Array:
        target = jax.tree.unflatten(
            structure, [inputs.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return _miss(target, batch, rule, cut)

    root = _root(rule, *primals)
    gradient = _implicit_gradient(miss, {i: leaves[i] for i in moving}, primals[1], root)
    return root, sum(((gradient[i] * moving[i]).sum() for i in moving), jnp.zeros(()))


@functools.partial(jax.jit, static_argnames="rule")
def limit(target: Target, sample: Sample, rule: Rule) -> tuple[Array, Array, Array]:
    """The limit, its error, and whether the points still suit this target."""
    sign = jnp.where(sample.level < 0.5, -1.0, 1.0)
    wanted = jnp.minimum(sample.level, 1 - sample.level)
    fixed, sample = frozen((target, sample))

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        cut, low, high, *_, iteration = state
        log_weight, residual, density = _each_batch(lambda b: _terms(fixed, b, rule, cut), sample)
        log_total = jax.nn.logsumexp(log_weight)
        weight = jnp.exp(log_weight - log_total)
        miss, slope = (weight * residual).sum(), jnp.maximum((weight * density).sum(), 1e-300)
        tail = jnp.maximum(wanted - sign * miss, 1e-300)
        excess = sign * jnp.log(tail / wanted)
        low, high = jnp.where(excess > 0, cut, low), jnp.where(excess > 0, high, cut)
        moved = cut * jnp.exp(jnp.clip(excess * tail / (cut * slope), -1.5, 1.5))
        moved = jnp.where((moved >= low) & (moved <= high), moved, jnp.sqrt(low * high))
        parts = (
            weight * (residual - miss) * (1 if sample.error_weight is None else sample.error_weight)
        )
        sums = jnp.zeros(parts.size // 8 + 128).at[sample.unit].add(parts)
        error = jnp.sqrt(sums @ sums) if sample.error_weight is None else jnp.abs(sums).sum()
        return (
            moved,
            low,
            high,
            error / slope,
            1 / (weight * weight).sum(),
            log_total,
            jnp.abs(excess),
            iteration + 1,
        )

    start = (sample.limit, 0.0, jnp.inf, 0.0, 0.0, 0.0, jnp.inf, 0)
    close = jnp.where(sample.error_weight is None, 1e-4, 1e-5)
    cut, _, _, error, effective, log_total, excess, _ = jax.lax.while_loop(
        lambda s: (s[-2] > close) & (s[-1] < 40), improve, start
    )
    trusted = (
        (excess <= 100 * close)
        & (error <= sample.tolerance * cut)
        & (effective >= sample.least_effective)
    )
    normalised = sample._replace(log_weight=sample.log_weight - log_total)
    return _root(rule, target, normalised, cut), error, trusted


@functools.partial(devices.program, static=["rule"])
def width_derivatives(target: Target, sample: Sample, rule: Rule, centres: Array) -> Array:
    """∂limit/∂ln(width) for every parameter, when its effect is scaled about its centre."""

    def miss(factors: Array, batch: Sample, cut: Array) -> Array:
        return _miss(target, batch, rule, cut, (centres, factors))

    return _implicit_gradient(miss, jnp.ones_like(centres), sample, sample.limit)
