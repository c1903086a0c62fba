"""Any likelihood written in JAX, with the correlated prior of appendix A."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxlimits.errors import JaxlimitsError
from jaxlimits.model.base import BaseModel
from jaxlimits.model.parameters import Correlation, Parameter
from jaxlimits.model.space import Space
from jaxlimits.numerics.arrays import Array, assign, pytree, static
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Free

Function = Callable[[Any, dict[str, Any]], Any]


@pytree
class Custom:
    space: Space
    log_likelihood: Function = static()
    eta: Function | None = static()
    nuisances: tuple[tuple[str, int], ...] = static()  # names and rows of x
    others: tuple[int, ...] = static()  # rows of x with the further components of θ

    def slice(self, x: Array) -> "CustomSlice":
        return CustomSlice(self, x)


@pytree
class CustomSlice:
    """A user's likelihood at many nuisance points, as a function of σ = θ[0]."""

    likelihood: Custom
    x: Array

    def _each(self, function: Function, sigma: Array) -> Any:
        def at(sigma: Array, x: Array) -> Any:
            others = [x[i] for i in self.likelihood.others]
            theta = jnp.stack([sigma, *others]) if others else sigma
            return function(theta, {name: x[i] for name, i in self.likelihood.nuisances})

        return jax.vmap(at, (0, 1))(jnp.broadcast_to(sigma, self.x.shape[1:]), self.x)

    def log_likelihood(self, sigma: Array) -> Array:
        values = self._each(self.likelihood.log_likelihood, sigma)
        if jnp.shape(values) != self.x.shape[1:]:
            raise JaxlimitsError("log_likelihood must return one number: sum over the data")
        return values

    def events(self, sigma: Array, included: Array) -> tuple[Array, Array]:
        """η[0] and |det ∂η/∂θ| (eq. A.5)."""
        eta = self.likelihood.eta

        def transform(theta: Array, nu: dict[str, Array]) -> tuple[Array, Array]:
            value = jnp.asarray(theta if eta is None else eta(theta, nu))
            if value.size != theta.size:
                raise JaxlimitsError(f"eta must have as many components as theta: {theta.size}")
            if eta is None:
                return value.ravel()[0], jnp.ones(())
            jacobian = jax.jacfwd(lambda t: jnp.asarray(eta(t, nu)))(theta).reshape(theta.size, -1)
            volume = jacobian[0, 0] if theta.size == 1 else jnp.linalg.det(jacobian)
            return value.ravel()[0], jnp.abs(volume)

        return self._each(transform, sigma)


class CustomModel(BaseModel):
    """A model given by `log_likelihood(theta, nu)`, a pure JAX function.

    `nu` is a dict with one value for each name in `nuisances`. `eta(theta, nu)` is what the
    data measure (eq. A.1), and the correlated prior is π(η)·|∂η/∂θ| (eq. A.5).

    `theta` is a number ≥ 0, unless `poi` lists several names: then it is a vector, the limit
    is on its first component, and the others are flat on [0, ∞). `typical` gives the order
    of magnitude of each component, where the search for the posterior starts.
    """

    eta: Function | None
    _function: Function
    _theta: tuple[str, ...]

    def __init__(
        self,
        log_likelihood: Function,
        nuisances: Mapping[str, Prior | Parameter] | None = None,
        *,
        eta: Function | None = None,
        poi: str | Sequence[str] = "theta",
        typical: float | Sequence[float] = 1.0,
        correlations: Sequence[Correlation] = (),
    ) -> None:
        if not callable(log_likelihood) or not (eta is None or callable(eta)):
            raise JaxlimitsError("log_likelihood and eta must be functions of (theta, nu)")
        names = (poi,) if isinstance(poi, str) else tuple(poi)
        sizes = list(typical) if isinstance(typical, Sequence) else [typical] * len(names)
        if len(sizes) != len(names) or not names or min(sizes) <= 0:
            raise JaxlimitsError("typical needs one positive number for each name in poi")
        theta = [Parameter(n, Free(typical=size)) for n, size in zip(names, sizes, strict=True)]
        given = {
            name: prior if isinstance(prior, Parameter) else Parameter(name, prior)
            for name, prior in (nuisances or {}).items()
        }
        if shared := given.keys() & set(names):
            raise JaxlimitsError(f"{shared.pop()!r} is both a nuisance and a component of theta")
        self._define([*theta[1:], *given.values()], correlations)
        assign(self, poi=theta[0], eta=eta, _function=log_likelihood, _theta=names)

    @functools.cached_property
    def likelihood(self) -> Custom:
        nuisances = tuple((n, self.rows[n]) for n in self.parameters if n not in self._theta)
        others = tuple(self.rows[name] for name in self._theta[1:])
        return Custom(self._layout[0], self._function, self.eta, nuisances, others)

    def substituted(self, change: Callable[[Parameter], Parameter]) -> Self:
        model = object.__new__(type(self))
        assign(model, poi=self.poi, eta=self.eta, _function=self._function, _theta=self._theta)
        model._define(map(change, self.parameters.values()), self._correlations_under(change))
        return self._inherited_by(model, change)
