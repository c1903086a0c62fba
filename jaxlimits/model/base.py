"""What binned models and users' own likelihoods have in common."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.model import space
from jaxlimits.model.parameters import Correlation, Parameter
from jaxlimits.numerics.arrays import Array, assign, namespace, real, require_double, traced
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Free

MAX_PARAMETERS = 200_000
MAX_SHARED_PARAMETERS = 5_000
# Up to this many nuisances, all are treated as correlated with each other.
DENSE_DIMENSION = 400


class BaseModel:
    """An immutable likelihood with named parameters and their priors."""

    poi: Parameter
    parameters: Mapping[str, Parameter]  # the nuisances, fixed ones included
    correlations: tuple[Correlation, ...] = ()
    groups: Mapping[str, tuple[str, ...]] = {}
    notes: tuple[str, ...] = ()
    sources: Mapping[str, str] = {}  # the SHA-256 digest of each input
    coordinates: Mapping[str, float | str] = {}  # of the signal point, such as its mass

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a model cannot be changed; its methods return new ones")

    @property
    def likelihood(self) -> Any:
        """The pytree of pure JAX functions that inference runs on."""
        raise NotImplementedError

    @property
    def draft(self) -> Any:
        """A cheaper likelihood that is good enough to steer a sampler."""
        return self.likelihood

    @property
    def bins_of_local(self) -> Mapping[str, int]:
        """The bin of each parameter that acts on just one."""
        return {}

    def _acts(self, name: str) -> bool:
        return True

    def substituted(self, change: Callable[[Parameter], Parameter]) -> Self:
        """The same model with change(parameter) in place of each nuisance."""
        raise NotImplementedError

    def _define(self, used: Iterable[Parameter], correlations: Sequence[Correlation]) -> None:
        """Collect one definition for each name."""
        tied = [p for correlation in correlations for p in correlation.parameters]
        if len({p.name for p in tied}) < len(tied):
            raise JaxlimitsError("a parameter can appear in only one correlation, and only once")
        known: dict[str, Parameter] = {}
        for parameter in (*used, *tied):
            first = known.setdefault(parameter.name, parameter)
            if first is not parameter and not first.same_as(parameter):
                raise JaxlimitsError(
                    f"parameter {parameter.name!r} is defined in two ways: "
                    f"{_definition(first)} and {_definition(parameter)}"
                )
        if len(known) > MAX_PARAMETERS:
            raise JaxlimitsError(f"{len(known):,} parameters; the limit is {MAX_PARAMETERS:,}")
        assign(self, parameters=known, correlations=tuple(correlations))

    @functools.cached_property
    def sampled(self) -> tuple[Parameter, ...]:
        """The nuisances to integrate over: shared ones first, then those local to one bin."""
        tied = {p.name for correlation in self.correlations for p in correlation.parameters}
        live = [
            p
            for p in self.parameters.values()
            if not p.fixed and (self._acts(p.name) or p.name in tied)
        ]
        shared = sum(p.name not in self.bins_of_local for p in live)
        if shared > MAX_SHARED_PARAMETERS:
            raise JaxlimitsError(
                f"{shared:,} nuisances act on several bins; the limit is {MAX_SHARED_PARAMETERS:,}"
            )
        return tuple(sorted(live, key=lambda p: (p.name in self.bins_of_local, p.name)))

    @functools.cached_property
    def local_bins(self) -> Array:
        """The bins of the last sampled nuisances, which need no dense matrix among them."""
        local = self.bins_of_local if len(self.sampled) > DENSE_DIMENSION else {}
        return np.array([local[p.name] for p in self.sampled if p.name in local], int)

    @functools.cached_property
    def _layout(self) -> tuple[space.Space, dict[str, int]]:
        moving = {p.name for p in self.sampled}
        held = [p for name, p in self.parameters.items() if name not in moving]
        arranged, row = space.arrange(self.sampled, held, self.correlations)
        return arranged, row | {self.poi.name: row[space.POI]}

    @property
    def rows(self) -> Mapping[str, int]:
        """Where each parameter sits in the array of values that `likelihood` takes."""
        return self._layout[1]

    @property
    def constraint(self) -> Prior | None:
        """The file's own constraint on the parameter of interest, if it has one."""
        return None if isinstance(self.poi.prior, Free) else self.poi.prior

    def log_density(self, values: Mapping[str, Any] | None = None) -> Array:
        """ln(likelihood × nuisance constraints) up to a constant, at {name: value}.

        Names left out take their starting values. `name` may hold an array for `name[0]`,
        `name[1]` and so on. It works under jit and grad in float64.
        """
        x = self.vector(values or {})
        arguments = (self.likelihood, self._constraints, self.constraint, x[:, None])
        if traced(*jax.tree.leaves(arguments)):
            require_double()
            return _log_density(*arguments)[0]
        with jax.enable_x64(True), jax.core.eval_context():
            return float(np.asarray(_log_density(*arguments))[0])

    def vector(self, values: Mapping[str, Any]) -> Array:
        """The array of all values, from the named ones and the starting values of the rest."""
        given = self._components(values)
        x: list[Array] = [0.0] * (self.rows[space.POI] + 1)
        for name, parameter in (*self.parameters.items(), (self.poi.name, self.poi)):
            x[self.rows[name]] = given.get(name, parameter.start)
        return namespace(*x).array(x)

    def _components(self, values: Mapping[str, Any]) -> dict[str, Array]:
        components: dict[str, Array] = {}
        for name, given in values.items():
            value = real(given, f"the value of {name!r}")
            if value.ndim > 1 or not (traced(value) or np.isfinite(value).all()):
                raise JaxlimitsError(f"{name!r} needs a finite number, not {given!r:.60}")
            if value.ndim:
                components |= {f"{name}[{i}]": value[i] for i in range(len(value))}
            else:
                components[name] = value
        for name in components:
            if name not in self.parameters and name != self.poi.name:
                raise unknown_name("parameter", name, [self.poi.name, *self.parameters])
        return components

    @functools.cached_property
    def _constraints(self) -> list[tuple[Prior, Array]]:
        floating = [p for p in self.parameters.values() if not p.fixed]
        held = [p for p in self.parameters.values() if p.fixed and _within_bounds(p)]
        parameters = floating + held
        return [
            (
                space.stack([parameters[i].prior for i in members]),
                np.array([self.rows[parameters[i].name] for i in members]),
            )
            for members in space.by_family(parameters).values()
        ]

    def select(self, names: str | Iterable[str]) -> list[str]:
        """The nuisances that some names stand for: parameters, per-bin sets or groups."""
        found: list[str] = []
        for name in [names] if isinstance(names, str) else names:
            if name == self.poi.name:
                raise JaxlimitsError(f"{name!r} is the parameter of interest, not a nuisance")
            if name in self.parameters:
                found.append(name)
            elif name in self.groups:
                found += [member for member in self.groups[name] if member in self.parameters]
            elif components := [p for p in self.parameters if set_name(p) == name]:
                found += components
            else:
                raise unknown_name("parameter or group", name, [*self.parameters, *self.groups])
        return list(dict.fromkeys(found))

    def freeze(self, *names: str) -> Self:
        """Hold parameters or groups at their starting values."""
        return self._changed({name: {"fixed": True} for name in self.select(names)})

    def set(self, values: Mapping[str, float]) -> Self:
        """Hold parameters or groups at the given values."""
        return self._changed(
            {
                member: {"fixed": True, "start": value}
                for name, value in values.items()
                for member in self.select(name)
            }
        )

    def with_priors(self, priors: Mapping[str, Prior]) -> Self:
        """Give parameters or groups other priors."""
        return self._changed(
            {
                member: {"prior": prior, "start": None, "fixed": False}
                for name, prior in priors.items()
                for member in self.select(name)
            }
        )

    def _changed(self, changes: Mapping[str, dict[str, Any]]) -> Self:
        new = {n: dataclasses.replace(self.parameters[n], **c) for n, c in changes.items()}
        return self.substituted(lambda p: new.get(p.name, p)) if new else self

    def annotated(self, **annotations: Any) -> Self:
        """A copy with other notes, groups or sources."""
        model = copy.copy(self)
        assign(model, **annotations)
        return model

    def _inherited_by(self, model: Any, change: Callable[[Parameter], Parameter]) -> Any:
        names = {name: change(p).name for name, p in self.parameters.items()}
        groups = {g: tuple(names.get(m, m) for m in members) for g, members in self.groups.items()}
        return model.annotated(
            notes=self.notes, sources=self.sources, coordinates=self.coordinates, groups=groups
        )

    def _correlations_under(self, change: Callable[[Parameter], Parameter]) -> list[Correlation]:
        return [Correlation([change(p) for p in c.parameters], c.matrix) for c in self.correlations]


def set_name(name: str) -> str:
    """`stat` for the component `stat[3]`."""
    return re.sub(r"\[\d+\]$", "", name)


def _within_bounds(parameter: Parameter) -> bool:
    inside = (parameter.prior.lower <= parameter.start) & (parameter.start <= parameter.prior.upper)
    return traced(inside) or bool(inside)


def _definition(parameter: Parameter) -> str:
    return f"{parameter.prior!r} {'fixed' if parameter.fixed else 'starting'} at {parameter.start}"


@jax.jit
def _log_density(
    likelihood: Any, constraints: list[tuple[Prior, Array]], constraint: Prior | None, x: Array
) -> Array:
    sigma = x[-1]
    value = likelihood.slice(x.at[-1].set(1.0)).log_likelihood(sigma) + likelihood.space.log_copula(
        x
    )
    for family, index in constraints:
        value += family.bounded_kernel(x[index]).sum(axis=0)
    if constraint is not None:
        value += constraint.log_kernel(sigma)
    return jnp.where(jnp.isnan(value), -jnp.inf, value)
