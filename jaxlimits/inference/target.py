"""The unnormalised posterior q(σ, θ) of eq. 5.4, as pure JAX functions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlimits.inference.bend import Bend
from jaxlimits.model.base import BaseModel
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array, pytree, static, total
from jaxlimits.numerics.special import soft_bound
from jaxlimits.priors.base import Prior
from jaxlimits.priors.signal import Correlated, JointPrior, PowerLaw, SignalPrior


@pytree
class Weighting:
    """A signal prior. Its numbers are leaves, so correlated and flat priors share programs."""

    correlated: Array
    gamma: Array
    cutoff: Array
    included: Array  # [bin]: 1 where the bin counts in A_tot
    lone_events: Array  # N₀, the events in bins without background
    moment: Array  # the posterior is multiplied by σ^moment
    informative: Prior | None
    constraint: Prior | None
    joint: Callable[..., Array] | None = static()
    nuisances: tuple[tuple[str, int], ...] = static()

    @staticmethod
    def of(model: BaseModel, prior: SignalPrior, lone_events: float = 0.0) -> "Weighting":
        power_law = prior if isinstance(prior, PowerLaw) else PowerLaw()
        channels = prior.channels if isinstance(prior, Correlated) else None
        joint = prior.log_density if isinstance(prior, JointPrior) else None
        return Weighting(
            np.bool_(isinstance(prior, Correlated)),
            np.float64(power_law.gamma),
            np.float64(power_law.cutoff or math.inf),
            model.in_channels(channels).astype(float) if isinstance(model, Model) else None,
            np.float64(lone_events),
            np.float64(0.0),
            prior if isinstance(prior, Prior) else None,
            model.constraint,
            joint,
            tuple((name, model.rows[name]) for name in model.parameters) if joint else (),
        )

    @property
    def is_power_law(self) -> bool:
        return self.informative is None and self.constraint is None and self.joint is None

    def log_density(self, likelihood: Any, x: Array, sigma: Array) -> Array:
        """ln π(σ | θ): eqs. 3.2, 4.14 and A.5, without their constants."""
        events, slope = likelihood.events(sigma, self.included)
        variable = jnp.where(self.correlated, events, sigma)
        slope = jnp.where(self.correlated, slope, 1.0)
        allowed = (slope > 0) & (variable <= self.cutoff) & ((variable > 0) | (self.gamma == 0))
        value = jnp.log(jnp.where(allowed, slope, 1.0)) + self.moment * jnp.log(sigma)
        value -= self.gamma * jnp.log(jnp.where(variable > 0, variable, 1.0))
        if self.informative is not None:
            value += self.informative.bounded_kernel(sigma)
        if self.constraint is not None:
            value += self.constraint.log_kernel(sigma)
        if self.joint is not None:
            value += jnp.vectorize(self._joint, signature="(),(n)->()")(sigma, x.T)
        return jnp.where(allowed, value, -jnp.inf)

    def _joint(self, sigma: Array, x: Array) -> Array:
        assert self.joint is not None
        return self.joint(sigma, {name: x[row] for name, row in self.nuisances})


class Conditional(NamedTuple):
    """The posterior as a function of σ, at each of many nuisance points."""

    likelihood: Any
    weighting: Weighting
    x: Array
    log_prior: Array  # of the nuisances' coordinates

    def log_density(self, sigma: Array) -> Array:
        value = self.log_prior + self.likelihood.log_likelihood(sigma)
        value += self.weighting.log_density(self.likelihood, self.x, sigma)
        return jnp.where(jnp.isnan(value), -jnp.inf, value)


@pytree
class Target:
    """A likelihood and a signal prior, with an unbounded coordinate u for σ.

    u follows the cube root of μ_S rather than σ: that is nearly normal, and nearly independent
    of the acceptance, even where σ has a power-law tail.
    """

    likelihood: Any
    weighting: Weighting
    scale: Array  # μ_S at u = 0; σ there, if `follows` is false
    follows: Array
    ceiling: Array  # of the same quantity, so that a cutoff is not a wall in u
    typical: Array  # the σ at which ∂μ_S/∂σ is taken
    bend: Bend

    def conditional(self, z: Array, stretch: tuple[Array, Array] | None = None) -> Conditional:
        """`stretch` is (centres, factors): it scales each parameter's effect about its centre."""
        space = self.likelihood.space
        z, log_jacobian = self.bend(z)
        x, log_prior = space.unfold(z)
        log_prior = total(log_prior) + space.log_copula(x) + log_jacobian
        if stretch is not None:
            centres, factors = (column[:-1, None] for column in stretch)
            x = x.at[:-1].set(centres + factors * (x[:-1] - centres))
        return Conditional(self.likelihood.slice(x), self.weighting, x, log_prior)

    def sigma(self, conditional: Conditional, u: Array) -> tuple[Array, Array]:
        """σ(u) and ln dσ/du."""
        slope = conditional.likelihood.events(self.typical, self.weighting.included)[1]
        unit = self.scale / jnp.where(self.follows & (slope != 0), jnp.abs(slope), 1.0)
        root, log_jacobian = soft_bound(1 + u / 3, 0.0, jnp.cbrt(self.ceiling / self.scale), 1 / 3)
        return unit * root**3, log_jacobian + jnp.log(unit * root * root)

    def log_joint(self, position: Array) -> tuple[Array, Array]:
        """The log density of position = (u, z), and σ there."""
        conditional = self.conditional(position[1:])
        sigma, log_jacobian = self.sigma(conditional, position[0])
        return conditional.log_density(sigma) + log_jacobian, sigma
