"""The limit as a differentiable function of whatever builds the model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.errors import ConvergenceError, JaxlimitsError
from jaxlimits.inference import engine, implicit
from jaxlimits.inference.implicit import Sample
from jaxlimits.inference.posterior import Posterior
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.settings import Settings, checked_level
from jaxlimits.model.base import BaseModel
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array, double_precision, real, require_double, traced
from jaxlimits.priors.signal import CORRELATED, SignalPrior, signal_prior

_GROUPS = 8


class Status(NamedTuple):
    value: Array
    error: Array
    trusted: Array  # false once the points no longer suit the parameters


class DifferentiableLimit:
    """`limit(params)` is a pure function, for jit, grad, jacfwd, hessian and vmap.

    It reweights the points that were drawn where it was tuned. Too far from there it raises
    ConvergenceError, or returns NaN under a transformation; `retuned` then gives a new one.
    To keep a compiled function across retuning, pass `limit.sample` as its second argument.
    """

    @double_precision
    def __init__(
        self,
        build: Callable[[Any], BaseModel],
        params: Any,
        expected: bool,
        level: float,
        prior: SignalPrior,
        settings: Settings,
        size: int = 0,
    ) -> None:
        if traced(*jax.tree.leaves(params)):
            raise JaxlimitsError(
                "tune outside jit and grad, then transform the function that results"
            )
        self.build = build
        self.expected = expected
        self.level = level
        self.prior = prior
        self.settings = settings
        original, levels = self._model(_doubled(params)), np.array([level])
        run = engine.run(
            Problem(original, prior), levels, dataclasses.replace(settings, keep=np.inf)
        )
        self.result = Posterior(run, levels, settings).limit(level)
        problem = run.points.problem
        self._changes = {
            name: problem.model.parameters[name] for name in problem.artificially_bounded
        }
        self._names = [p.name for p in problem.model.sampled]
        self._target, self._rule = jax.device_get(problem.target), implicit.rule_for(run.points)
        self.sample = implicit.sample_of(run, level, settings.precision, size)

    def _model(self, params: Any) -> BaseModel:
        model = self.build(params)
        if not isinstance(model, BaseModel) or (self.expected and not isinstance(model, Model)):
            raise JaxlimitsError(
                "build(params) must return a model, and a binned one if expected=True"
            )
        return model.asimov() if self.expected and isinstance(model, Model) else model

    def _solve(self, params: Any, sample: Sample) -> Status:
        model = self._model(params)
        if self._changes:
            model = model.substituted(lambda p: self._changes.get(p.name, p))
        if [p.name for p in model.sampled] != self._names:
            raise JaxlimitsError("build(params) must give the same nuisances for all params")
        target = dataclasses.replace(self._target, likelihood=model.likelihood)
        return Status(*implicit.limit(target, sample, self._rule))

    def status(self, params: Any, sample: Sample | None = None) -> Status:
        """The limit, its Monte Carlo error, and whether it can be trusted."""
        sample = self.sample if sample is None else sample
        if traced(*jax.tree.leaves((params, sample))):
            require_double()
            return self._solve(_doubled(params), sample)
        with jax.enable_x64(True), jax.core.eval_context():
            return Status(*(np.asarray(a)[()] for a in self._solve(_doubled(params), sample)))

    def __call__(self, params: Any, sample: Sample | None = None) -> Array:
        value, _, trusted = self.status(params, sample)
        if traced(value):
            # A factor rather than a choice, so that the gradient is NaN too.
            return value * jnp.where(trusted, 1.0, jnp.nan)
        if not trusted:
            raise ConvergenceError(
                "the parameters are too far from where this limit was tuned; use "
                "limit.retuned(params)"
            )
        return value

    def retuned(self, params: Any) -> "DifferentiableLimit":
        """The same function with points drawn at `params`. Compiled programs are reused."""
        size = self.sample.log_weight.size
        return DifferentiableLimit(
            self.build, params, self.expected, self.level, self.prior, self.settings, size
        )

    @functools.cached_property
    def _gradient(self) -> Callable[..., Any]:
        return jax.jit(jax.grad(lambda params, sample: self._solve(params, sample).value))

    @double_precision
    def gradient(self, params: Any) -> tuple[Any, Any]:
        """The gradient and its numerical error, both shaped like `params`.

        The error is the jackknife over eight groups of points, or for quadrature the change
        from a rule with half the nodes.
        """
        self(params)
        params, sample = _doubled(params), self.sample
        gradient = jax.device_get(self._gradient(params, sample))
        if sample.error_weight is not None:
            coarse = jax.device_get(self._gradient(params, implicit.coarsened(sample)))
            return gradient, jax.tree.map(lambda a, b: np.abs(a - b), gradient, coarse)
        group = np.arange(sample.log_weight.shape[-1]) % _GROUPS
        without = (
            sample._replace(log_weight=np.where(group == i, -np.inf, sample.log_weight))
            for i in range(_GROUPS)
        )
        parts = [jax.device_get(self._gradient(params, part)) for part in without]
        return gradient, jax.tree.map(lambda *g: np.sqrt((_GROUPS - 1) * np.var(g, axis=0)), *parts)


def _doubled(params: Any) -> Any:
    return jax.tree.map(lambda leaf: real(leaf, "params"), params)


def differentiable_limit(
    build: Callable[[Any], BaseModel],
    params: Any,
    *,
    expected: bool = False,
    level: float = 0.95,
    prior: SignalPrior | str = CORRELATED,
    **settings: Any,
) -> DifferentiableLimit:
    """Tune at `params`, and return the limit of `build(params)` as a pure function of them.

    With `expected`, the counts are the background at the nuisances' starting values, and move
    with the parameters. The settings are those of `upper_limit`.
    """
    return DifferentiableLimit(
        build, params, expected, checked_level(level), signal_prior(prior), Settings.of(settings)
    )
