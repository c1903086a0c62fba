"""The integral over σ at each nuisance point: the one program that every method runs."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.inference.target import Conditional, Target
from jaxlimits.inference.window import Window, concave_window, searched_window
from jaxlimits.numerics.arrays import Array, matmul
from jaxlimits.numerics.devices import program
from jaxlimits.numerics.rules import gauss_legendre, tanh_sinh


@dataclass(frozen=True)
class Rule:
    """How to integrate each side of the peak."""

    order: int
    gauss: bool  # Gauss–Legendre rather than tanh-sinh
    single: bool  # float32 for the second-order part of the log density
    variable: str  # "linear" in σ, a "root" of it that absorbs a singularity at 0, or "log"


QUICK = Rule(7, True, True, "linear")  # good to a few 1e-5 in the limit
CAREFUL = Rule(14, True, True, "root")
EXACT = Rule(49, False, False, "root")
GENERAL = Rule(193, False, False, "log")  # the only one that does not need a concave log density


class Masses(NamedTuple):
    """The conditional posterior of σ at each point, split at each cut [cut, point]."""

    log_mass: Array  # ln ∫ q(σ, θ) dσ
    below: Array  # F(θ)
    above: Array  # 1 − F(θ), without the rounding
    density: Array
    lower: Array
    upper: Array
    roughness: Array  # the relative change in the mass when half the nodes are dropped


class Measurement(NamedTuple):
    sigma: Array  # σ(u)
    log_joint: Array  # at (u, z)
    means: Array  # [bin, point] at that σ; None for a user's own likelihood
    masses: Masses


def _nodes(start: Array, stop: Array, rule: Rule, root: Array) -> tuple[Array, Array]:
    """σ and ln dσ for each panel [panel, node, point]."""
    unit, weight = (gauss_legendre if rule.gauss else tanh_sinh)(rule.order)
    if rule.variable != "linear":
        positive = start > 0, stop > 0
        start, stop = (jnp.log(jnp.where(end > 0, end, 1)) for end in (start, stop))
    if rule.variable == "root":
        start, stop = (
            jnp.where(p, jnp.exp(end / root), 0)
            for p, end in zip(positive, (start, stop), strict=True)
        )
    # An empty panel is given no mass later. A width of zero here would spoil second derivatives.
    width = jnp.where(stop > start, stop - start, 1e-30)[:, None]
    variable = start[:, None] + width * unit[:, None]
    log_weight = jnp.log(width) + np.log(weight)[:, None]
    if rule.variable == "linear":
        return variable, log_weight
    if rule.variable == "log":
        return jnp.exp(variable), log_weight + variable
    # Below the smallest float the integrand is constant in this variable, by the choice of root.
    log_sigma = jnp.maximum(root * jnp.log(jnp.maximum(variable, 1e-100)), -300.0)
    return jnp.exp(log_sigma), log_weight + jnp.log(root) + log_sigma * (1 - 1 / root)


def split(window: Window, cuts: Array, rule: Rule, root: Array) -> Masses:
    """Integrate both sides of the peak, and from each cut to the nearer end of the window."""
    lower, middle, upper = window[:3]
    inside = jnp.clip(cuts, lower, upper)
    high = inside > middle
    start = jnp.concatenate([jnp.stack([lower, middle]), jnp.where(high, inside, lower)])
    stop = jnp.concatenate([jnp.stack([middle, upper]), jnp.where(high, upper, inside)])
    sigma, log_weight = _nodes(start, stop, rule, root)
    possible = (cuts >= window.support[0]) & (cuts <= window.support[1])
    nodes = jnp.vstack([sigma.reshape(-1, len(middle)), jnp.where(possible, cuts, middle)])
    values, at_cuts = jnp.split(
        window.relative(jnp.maximum(nodes, 1e-140)), [len(nodes) - len(cuts)]
    )
    terms = jnp.exp(values.reshape(sigma.shape) + log_weight)
    panels = jnp.where(stop > start, matmul(np.ones((1, rule.order)), terms)[:, 0], 0)
    found = jnp.isfinite(window.log_peak) & (panels[0] + panels[1] != 0)
    mass = jnp.where(found, panels[0] + panels[1], 1)
    tail = jnp.where(found, panels[2:] / mass, 0)
    coarse = mass if rule.gauss else 2 * terms[:2, ::2].sum(axis=(0, 1))
    return Masses(
        jnp.where(found, window.log_peak + jnp.log(mass), -jnp.inf),
        jnp.where(high, 1 - tail, tail),
        jnp.where(high, tail, 1 - tail),
        jnp.where(found & possible, jnp.exp(jnp.minimum(at_cuts, 500)) / mass, 0),
        lower,
        upper,
        jnp.where(found, jnp.abs(coarse / mass - 1), 0),
    )


def integrate(
    conditional: Conditional, guess: Array, cuts: Array, rule: Rule, depth: Array
) -> Masses:
    weighting = conditional.weighting
    if rule.variable == "log":
        return split(searched_window(conditional, guess, depth), cuts, rule, 1.0)
    window = concave_window(conditional, guess, depth, jnp.float32 if rule.single else jnp.float64)
    # Near σ = 0 the density goes as σ^(order − 1), which is flat in σ^order.
    order = 1 + weighting.lone_events + weighting.moment - weighting.gamma
    return split(window, cuts, rule, jnp.maximum(2, 1 / order))


@functools.partial(program, static=["rule"])
def measure(
    target: Target, position: Array, cuts: Array, rule: Rule | None, depth: Array
) -> tuple[Array, Array]:
    """The posterior at position = (u, z) and its integral over σ, for `unpacked`; and the means.

    A depth of zero skips the integral, so that the search for the mode needs no second program.
    """
    conditional = target.conditional(position[1:])
    sigma, log_jacobian = target.sigma(conditional, position[0])
    log_joint = conditional.log_density(sigma) + log_jacobian
    binned = hasattr(conditional.likelihood, "means")
    skipped = jnp.vstack(Masses(log_joint, cuts, cuts, cuts, sigma, sigma, 0 * sigma))
    masses = skipped
    if rule is not None:
        masses = jax.lax.cond(
            depth > 0,
            lambda: jnp.vstack(integrate(conditional, sigma, cuts, rule, depth)),
            lambda: skipped,
        )
    # One array, since each one fetched from the device has a fixed cost.
    return jnp.vstack([sigma, log_joint, masses]), conditional.likelihood.means(
        sigma
    ) if binned else None


def unpacked(packed: Array, means: Array = None) -> Measurement:
    below, above, density = packed[3:-3].reshape(3, -1, packed.shape[1])
    return Measurement(
        packed[0], packed[1], means, Masses(packed[2], below, above, density, *packed[-3:])
    )
