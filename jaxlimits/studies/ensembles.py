"""Where pseudo-experiments come from (section 3.7)."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.inference import engine, evidence
from jaxlimits.inference.problem import Problem, rough_sigma
from jaxlimits.inference.settings import Settings, check_count
from jaxlimits.model import draws
from jaxlimits.model.model import Model
from jaxlimits.model.modifiers import parameters_of
from jaxlimits.model.parameters import Parameter
from jaxlimits.model.sharing import digest
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Beta, Gamma, LogNormal, TruncatedNormal
from jaxlimits.priors.signal import SignalPrior, Uncorrelated

ENSEMBLES = ("prior", "fixed", "posterior", "auxiliary", "predictive")
MAX_TOYS = 10**7


@dataclass(frozen=True)
class Toys:
    """Pseudo-experiments, with the last axis running over them."""

    reference: Model  # the model, observing their mean
    counts: Array
    priors: dict[str, Prior]  # those that the auxiliary measurements changed

    def take(self, index: Any) -> "Toys":
        return Toys(
            self.reference, self.counts[:, index], jax.tree.map(lambda a: a[index], self.priors)
        )

    def model(self, index: int) -> Model:
        toy = self.take(index)
        return self.reference.with_priors(toy.priors).with_observed(toy.counts)


class Ensemble:
    """Nothing that it makes depends on the observed counts of the `blind` channels.

    `memory` lets the signal points of a scan share one background-only posterior.
    """

    def __init__(
        self,
        model: Model,
        prior: SignalPrior,
        name: str | None,
        blind: Sequence[str],
        settings: Settings,
        truth: Mapping[str, float] | None = None,
        memory: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise JaxlimitsError("pseudo-experiments need a binned model")
        self.blind = [blind] if isinstance(blind, str) else list(blind)
        self.model = model.with_observed(np.where(model.in_channels(self.blind), 0, model.observed))
        self.prior, self.settings, self.truth = prior, settings, dict(truth or {})
        self.memory = {} if memory is None else memory
        self.notes = list(model.notes)
        free = [p.name for p in model.sampled if p.free]
        self.name = name or ("fixed" if truth else "posterior" if free else "prior")
        if self.name not in ENSEMBLES:
            raise unknown_name("ensemble", name, ENSEMBLES)
        if truth and self.name not in ("fixed", "auxiliary"):
            raise JaxlimitsError(f"true values do not apply to the {self.name} ensemble")
        if name is None and self.name == "posterior":
            self.notes.append(
                f"{free[0]!r} is free, so the nuisances are drawn from the background-only posterior"
            )
        if self.blind:
            self.notes.append(f"blind to the counts in {', '.join(self.blind)}")

    def generate(self, count: int, signal: float) -> Toys:
        check_count(count, "toys", 2, MAX_TOYS)
        generator = np.random.default_rng([self.settings.seed, 1])
        means = self.means(count, signal, generator)
        priors = {}
        if self.name == "auxiliary":
            priors = self._remeasured(count, generator)
        # NumPy's generator, since jax.random.poisson is wrong for means above 1e5.
        return Toys(
            self.model.with_observed(means.mean(axis=1)),
            generator.poisson(means).astype(float),
            priors,
        )

    def means(self, count: int, signal: float, generator: np.random.Generator) -> Array:
        """Bin means. Nuisances that make one negative have no prior probability, and are redrawn."""
        kept = np.zeros((self.model.observed.size, 0))
        for _ in range(50):
            x = self._nuisances(count, generator)
            x[-1] = signal
            if self.name == "predictive":
                x[-1] = evidence.prior_draws(Problem(self.model.asimov(), self.prior), x, generator)
            means = self.model.means(x)
            kept = np.hstack([kept, means[:, np.all(means >= 0, axis=0)]])
            if kept.shape[1] >= count:
                return kept[:, :count]
        raise JaxlimitsError(f"in the {self.name} ensemble, a bin's mean is almost always negative")

    def _nuisances(self, count: int, generator: np.random.Generator) -> Array:
        if self.name in ("fixed", "auxiliary"):
            return np.repeat(self.model.vector(self.truth)[:, None], count, axis=1)
        if self.name != "posterior":
            return draws.from_priors(self.model, count, generator)
        learnt = self._background_only(count, generator.spawn(1)[0])
        x = draws.nominal(self.model, count)
        for parameter in self.model.sampled:
            if parameter.name in learnt:
                x[self.model.rows[parameter.name]] = learnt[parameter.name]
            elif not parameter.free:
                x[self.model.rows[parameter.name]] = parameter.prior.sample(generator, count)
        return x

    def _background_only(self, count: int, generator: np.random.Generator) -> dict[str, Array]:
        seen = self._seen_by_background()
        unmeasured = [p.name for p in self.model.sampled if p.free and p.name not in seen]
        note = f"no unblinded background measures {', '.join(unmeasured)}, so it keeps its starting value"
        if unmeasured and note not in self.notes:
            self.notes.append(note)
        if not seen:
            return {}
        key = self._fingerprint(seen)
        if key not in self.memory:
            model = self.model.freeze(*unmeasured)
            if self.blind:
                model = model.scaled(1e-100, channels=self.blind)
            problem = Problem(model, Uncorrelated(cutoff=1e-9 * rough_sigma(self.model)[0]))
            settings = Settings(seed=self.settings.seed, budget=self.settings.budget, samples=2**14)
            if len(model.sampled) <= 2:
                settings = dataclasses.replace(settings, samples=None)
            self.memory.clear()
            self.memory[key] = engine.run(problem, np.array([0.5]), settings).points
        points = self.memory[key]
        x, rows = (
            points.problem.values(points.resampled(count, generator)),
            points.problem.model.rows,
        )
        return {name: x[rows[name]] for name in seen}

    def _backgrounds(self) -> list[tuple[Any, Any]]:
        poi = self.model.poi.name
        return [
            (c, s)
            for c, s in self.model.samples()
            if c.name not in self.blind and not s.scales_with(poi)
        ]

    def _seen_by_background(self) -> set[str]:
        """The floating nuisances that unblinded data can inform, and all correlated ones."""
        used = {
            p.name for _, s in self._backgrounds() for m in s.modifiers for p in parameters_of(m)
        }
        used |= {p.name for c, _ in self._backgrounds() for p in c.pooled if p}
        used |= {p.name for correlation in self.model.correlations for p in correlation.parameters}
        return used & {p.name for p in self.model.sampled}

    def _fingerprint(self, seen: set[str]) -> str:
        """A digest of everything that the background-only posterior depends on."""
        backgrounds = [(c.name, c.observed, c.pooled, s) for c, s in self._backgrounds()]
        return digest([backgrounds, sorted(seen), self.model.correlations])

    def _remeasured(self, count: int, generator: np.random.Generator) -> dict[str, Prior]:
        scores: dict[str, Array] = {}
        for tie in self.model.correlations:
            normals = generator.multivariate_normal(np.zeros(len(tie.matrix)), tie.matrix, count)
            scores |= {p.name: row for p, row in zip(tie.parameters, normals.T, strict=True)}
        x, priors = self.model.vector(self.truth), {}
        for parameter in self.model.sampled:
            noise = scores.get(parameter.name, generator.standard_normal(count))
            if prior := _remeasured(
                parameter, x[self.model.rows[parameter.name]], noise, generator
            ):
                priors[parameter.name] = jax.tree.map(lambda leaf: leaf + np.zeros(count), prior)
        return priors


def _remeasured(
    parameter: Parameter, truth: float, noise: Array, generator: np.random.Generator
) -> Prior | None:
    """The priors after repeats of the measurement behind this one; None for flat priors."""
    prior, count = parameter.prior, len(noise)
    if isinstance(prior, TruncatedNormal):
        return dataclasses.replace(prior, loc=truth + prior.scale * noise)
    if isinstance(prior, LogNormal):
        factor = truth * prior.chart(noise)[0] / prior.chart(0.0)[0] ** 2
        return LogNormal(prior.mean * factor, prior.sd * factor)
    if isinstance(prior, Gamma):
        rate = prior.mean / prior.sd**2
        return Gamma.from_count(
            generator.poisson(rate * truth, count), rate, lower=prior.lower, upper=prior.upper
        )
    if isinstance(prior, Beta):
        trials = max(round(prior.a + prior.b - 2), 0)
        successes = generator.binomial(trials, truth / prior.scale, count)
        return Beta(successes + 1, trials - successes + 1, prior.scale)
    if np.ptp(prior.log_kernel(prior.chart(np.array([-1.0, 0.0, 1.0]))[0])) > 0:
        raise JaxlimitsError(
            f"{parameter.name!r}: no auxiliary measurement gives a {type(prior).__name__} prior"
        )
    return None
