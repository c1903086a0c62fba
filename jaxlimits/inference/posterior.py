"""The posterior that every method returns, and everything that is read off it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlimits.errors import ConvergenceError, JaxlimitsError, unknown_name
from jaxlimits.inference import engine, evidence, nuisances, shortest
from jaxlimits.inference.points import Points, Quantiles
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.quadrature import Quadrature
from jaxlimits.inference.results import Interval, Limit
from jaxlimits.inference.sampling import Run
from jaxlimits.inference.settings import Settings, check_count, checked_level, checked_levels
from jaxlimits.inference.tally import Tally, tail_index
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, double_precision, real, require
from jaxlimits.priors.signal import SignalPrior, signal_prior
from jaxlimits.results.base import provenance


class Posterior:
    """Weighted nuisance points, with σ integrated out at each.

    A long Monte Carlo run keeps only its first points, so that memory stays bounded. The
    quantiles that it was run for use every point; anything else uses the kept ones.
    """

    def __init__(self, run: Run, levels: Array, settings: Settings) -> None:
        self.run = run
        self.levels = levels
        self.settings = dataclasses.replace(settings, progress=None)
        self.points, self.problem = run.points, run.points.problem
        self.model, self.prior = self.problem.model, self.problem.prior

    def __repr__(self) -> str:
        return f"<Posterior of {self.model.poi.name!r}: {self.prior} prior, by {self.run.method}>"

    def _marginal(self, sigma: Any, field: str) -> Array:
        values = real(sigma, "sigma")
        require(np.isfinite(values), "sigma must be finite")
        table = self.points.at(np.maximum(values.ravel(), 1e-15 * self.run.quantiles.values[0]))
        present = values >= 0 if field == "density" else values > 0
        return (getattr(table, field).reshape(values.shape) * present)[()]

    @double_precision
    def density(self, sigma: Any) -> Array:
        """p(σ | n) (eqs. 3.19, 5.1)."""
        return self._marginal(sigma, "density")

    @double_precision
    def cdf(self, sigma: Any) -> Array:
        """P(σ | n) (eq. 3.23)."""
        return self._marginal(sigma, "below")

    def _quantiles(self, levels: Array) -> Quantiles:
        known = np.isclose(levels[:, None], self.levels, rtol=0, atol=1e-12)
        found = [column[known.argmax(axis=1)] for column in self.run.quantiles]
        missing = ~known.any(axis=1)
        if missing.any():
            solved = self.points.quantiles(levels[missing], tolerance=1e-6 if self.exact else 1e-3)
            tail = np.minimum(levels, 1 - levels)[missing]
            if np.any(solved.errors * solved.density > 0.3 * tail):
                raise ConvergenceError("too few points reach this quantile; run again at its level")
            for column, values in zip(found, solved, strict=True):
                column[missing] = values
        return Quantiles(*found)

    @property
    def exact(self) -> bool:
        return isinstance(self.points, Quadrature)

    @double_precision
    def quantile(self, level: Any) -> Array:
        """The σ below which each probability lies (eq. 5.3)."""
        return self._quantiles(checked_levels(level).ravel()).values.reshape(np.shape(level))[()]

    @double_precision
    def limit(self, level: float = 0.95) -> Limit:
        """One quantile, with its error and diagnostics."""
        found = self._quantiles(np.array([checked_level(level)]))
        return Limit(
            value=float(found.values[0]), error=float(found.errors[0]), **self._about(level)
        )

    @double_precision
    def interval(self, level: float = 0.6827, kind: str = "central") -> Interval:
        level = checked_level(level)
        if kind == "central":
            ends, errors, _ = self._quantiles(central_levels(level))
        elif kind == "shortest":
            ends, errors = shortest.shortest_interval(self.points, level)
        else:
            raise unknown_name("kind of interval", kind, ("central", "shortest"))
        names = ("lower", "upper", "lower_error", "upper_error")
        numbers: dict[str, Any] = dict(zip(names, map(float, (*ends, *errors)), strict=True))
        return Interval(kind=kind, **numbers, **self._about(level))

    def _about(self, level: float) -> dict[str, Any]:
        model, settings = self.model, self.settings
        notes = [*model.notes]
        if model.constraint is not None:
            notes.append(f"the file's constraint on {model.poi.name!r} stays in the likelihood")
        if any(p.free and np.isfinite(p.prior.upper) | (p.prior.lower != 0) for p in model.sampled):
            notes += nuisances.piled_up(self.points.first(4096), self.run.quantiles.values)
        return {
            "level": float(level),
            "poi": model.poi.name,
            "prior": str(self.prior),
            "method": self.run.method,
            "reason": self.run.reason,
            "diagnostics": self.run.diagnostics,
            "seed": int(settings.seed),
            "device": devices.description(),
            "notes": tuple(notes),
            "provenance": self.provenance(level=level),
            "posterior": self,
        }

    def provenance(self, **more: Any) -> dict[str, Any]:
        return provenance(
            self.model.sources, **self.settings.record(self.model, self.prior), **more
        )

    @double_precision
    def mode(self) -> float:
        return shortest.mode(self.points)

    @double_precision
    def moment(self, order: float) -> float:
        """E[σ^order]. Raises ImproperPosteriorError if it does not exist."""
        require(0 < real(order, "order") <= 20, f"order must lie in (0, 20], not {order}")
        points = self._points_for(engine.checked(Problem(self.model, self.prior, order)))
        weights = points.weights(points.measure(np.ones(1)))
        if not self.exact and tail_index(weights) > 0.7 and weights.max() > 0.005:
            raise ConvergenceError(
                f"the moment of order {order:g} rests on a few far points; use quantiles"
            )
        return float(np.exp(points.log_mass() - self.points.log_mass()))

    def mean(self) -> float:
        return self.moment(1)

    def sd(self) -> float:
        return max(self.moment(2) - self.moment(1) ** 2, 0.0) ** 0.5

    def _points_for(self, problem: Problem) -> Points:
        """These points, measured for another signal prior."""
        if self.exact:
            return Quadrature(problem.for_quadrature(), self.settings.precision)
        if self.problem.rule is not None:
            problem = problem.for_sampling(self.levels, self.settings.precision)
            if problem.rule is None:
                raise ConvergenceError("these points hold no draws of σ")
        problem = problem.changed(**self.problem.chart)
        if self.problem.rule is None and np.any(
            problem.weighting.included != self.problem.weighting.included
        ):
            raise ConvergenceError("these points follow another A_tot")
        return dataclasses.replace(self.points, problem=problem)

    @double_precision
    def with_prior(self, prior: SignalPrior | str) -> "Posterior":
        """The posterior under another signal prior: reweighted if that is safe, else run again."""
        problem = engine.checked(Problem(self.model, signal_prior(prior)))
        if (
            not self.exact
            and not getattr(self.prior, "cutoff", None)
            and self.problem.weighting.is_power_law
        ):
            try:
                if found := self.reweighted(self._points_for(problem)):
                    return found
            except ConvergenceError:
                pass
        return Posterior(
            engine.run(problem, self.levels, self.settings), self.levels, self.settings
        )

    def reweighted(self, points: Points) -> "Posterior | None":
        """The posterior of these points under new weights, unless the weights are too uneven."""
        found = points.quantiles(self.levels, self.run.quantiles.values, 0.01)
        tally, measured = Tally(self.levels, found, points.units), points.measure(found.values)
        tally.add(measured.masses.log_mass - points.log_proposal, measured.masses)
        precise = np.all(found.errors <= 1.5 * self.settings.precision * found.values)
        if (
            not precise
            or tally.dominance > 0.05
            or (max(tally.pareto_k()) > 0.6 and tally.dominance > 0.01)
        ):
            return None
        run = Run(
            points,
            found,
            self.run.method,
            "reweighted from another run's points",
            tally.diagnostics(),
        )
        return Posterior(run, self.levels, self.settings)

    @functools.cached_property
    @double_precision
    def _weighted(self) -> tuple[Array, Array]:
        """Positions and their probabilities, taken together since quadrature may refine later."""
        weights = self.points.weights(self.points.measure(self.run.quantiles.values))
        return self.points.position, weights

    def nuisance_values(self) -> tuple[dict[str, Array], Array]:
        """Each floating nuisance's value at the points, and the points' probabilities."""
        position, weights = self._weighted
        x = self.problem.values(position)
        return {p.name: x[self.model.rows[p.name]] for p in self.model.sampled}, weights

    @double_precision
    def nuisance_density(
        self, *names: str, grids: Sequence[Array] | None = None
    ) -> nuisances.Densities:
        """The marginal density of one nuisance, or the joint one of two, beside the prior."""
        return nuisances.densities(self.points, *self._weighted, names, grids)

    @double_precision
    def sample(self, count: int, seed: int = 0) -> Array:
        """Equally weighted draws of all parameters, as columns like `model.vector`."""
        check_count(count, "count", 1, 10**7)
        generator = np.random.default_rng(seed)
        return self._completed(self.points.resampled(count, generator), generator)

    def _completed(self, position: Array, generator: np.random.Generator) -> Array:
        x = self.problem.values(position)
        x[-1] = self.problem.conditional_quantiles(position, generator.random(position.shape[1]))
        return x

    def _named(self, x: Array) -> dict[str, Array]:
        return {p.name: x[self.model.rows[p.name]] for p in (self.model.poi, *self.model.sampled)}

    def draws(self, count: int = 4000, seed: int = 0) -> dict[str, Array]:
        """{name: array of shape (1, count)}, the layout of one chain that ArviZ takes."""
        return {
            name: values[None] for name, values in self._named(self.sample(count, seed)).items()
        }

    @double_precision
    def weighted_draws(self, seed: int = 0) -> tuple[dict[str, Array], Array]:
        """Every kept point with a draw of σ, and the weights."""
        position, weights = self._weighted
        return self._named(self._completed(position, np.random.default_rng(seed))), weights

    @double_precision
    def marginal_prior(self, sigma: Any) -> Array:
        """π(σ), with the nuisances integrated out (eq. 3.15). The prior must be proper."""
        return evidence.marginal_prior(self.problem, real(sigma, "sigma"))

    @double_precision
    def log_marginal_density(self) -> float:
        """ln m(n) (eqs. 3.16, 5.5). Every prior must be proper."""
        return evidence.log_marginal_density(Problem(self.model, self.prior), self.settings)

    @double_precision
    def bayes_factor(self) -> float:
        """m(n) with a signal over m(n) at σ = 0. The signal prior must be proper."""
        typical = float(self.run.quantiles.values[-1])
        return evidence.bayes_factor(Problem(self.model, self.prior), self.settings, typical)


def central_levels(level: float) -> Array:
    if level > 1 - 2e-9:
        raise JaxlimitsError(f"level {level} is too close to 1 for an interval")
    return np.array([1 - level, 1 + level]) / 2
