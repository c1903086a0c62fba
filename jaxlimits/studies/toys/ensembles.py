"""Where pseudo-experiments come from (section 3.7)."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.inference import engine, evidence
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.settings import Settings, check_count
from jaxlimits.model import draws
from jaxlimits.model.channels import Channel, Sample
from jaxlimits.model.fingerprint import fingerprint
from jaxlimits.model.model import Model
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Beta, Free, Gamma, LogNormal, TruncatedNormal
from jaxlimits.priors.signal import FLAT, SignalPrior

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
                f"{free[0]!r} is free, so the nuisances are drawn from the "
                "background-only posterior"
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
            np.asarray(generator.poisson(means), float),
            priors,
        )

    def means(self, count: int, signal: float, generator: np.random.Generator) -> Array:
        """Bin means. Nuisances that make one negative are impossible, and are redrawn."""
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
        model = _without_signal(self.model, self.blind)
        unmeasured = [
            p.name for p in self.model.sampled if p.free and p.name not in model.parameters
        ]
        note = (
            f"no unblinded background measures {', '.join(unmeasured)}: the starting value is used"
        )
        if unmeasured and note not in self.notes:
            self.notes.append(note)
        key = fingerprint(model)
        if key not in self.memory:
            samples = 2**14 if len(model.sampled) > 2 else None
            settings = Settings(
                seed=self.settings.seed, budget=self.settings.budget, samples=samples
            )
            self.memory.clear()
            self.memory[key] = engine.run(Problem(model, FLAT), np.array([0.5]), settings).points
        points = self.memory[key]
        x = points.problem.values(points.resampled(count, generator))
        return {p.name: x[points.problem.model.rows[p.name]] for p in model.sampled}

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


def _without_signal(model: Model, blind: Sequence[str]) -> Model:
    """The unblinded backgrounds alone. A channel apart gives the engine a σ to integrate."""
    poi, placeholder = model.poi.name, Parameter("(no signal)", Free())
    off = dataclasses.replace(model.poi, start=0.0, fixed=True)
    channels = [Channel(placeholder.name, 0, [Sample(placeholder.name, 1.0, [placeholder])])]
    for channel in model.channels:
        samples = [sample for sample in channel.samples if not sample.scales_with(poi)]
        if samples and channel.name not in blind:
            # Events where no background can be say nothing about it.
            observed = channel.observed * (sum(np.abs(sample.yields) for sample in samples) > 0)
            alone = dataclasses.replace(channel, observed=observed, samples=samples)
            channels.append(alone.substituted(lambda p: off if p.name == poi else p))
    return Model(channels, correlations=model.correlations, poi=placeholder.name)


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
