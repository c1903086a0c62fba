"""Quantities that need a proper signal prior: eqs. 3.15, 3.16 and 5.5, and the Bayes factor."""

import dataclasses
import math

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.inference import engine
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.settings import Settings
from jaxlimits.model import draws
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.base import Prior
from jaxlimits.priors.signal import Correlated, PowerLaw, SignalPrior, Uncorrelated

_PRIOR_DRAWS = 100_000


def _log_norm(prior: SignalPrior) -> float:
    if isinstance(prior, Prior):
        values, weights = prior.nodes
        return float(prior.log_normalisation() + np.log(weights[values >= 0].sum()))
    if isinstance(prior, PowerLaw) and prior.cutoff and prior.gamma < 1:
        return (1 - prior.gamma) * math.log(prior.cutoff) - math.log(1 - prior.gamma)
    raise JaxlimitsError(
        f"this needs a proper prior on the signal, and the {prior} prior is not known to be one: "
        "give it a cutoff, with gamma < 1"
    )


def proper_cutoff(prior: SignalPrior) -> float:
    _log_norm(prior)
    assert isinstance(prior, PowerLaw)
    assert prior.cutoff
    return prior.cutoff


def prior_draws(problem: Problem, x: Array, generator: np.random.Generator) -> Array:
    """σ from its proper prior, given the other parameters' values."""
    prior, share = problem.prior, generator.random(x.shape[1])
    if isinstance(prior, Prior):
        values, weights = prior.nodes
        negative = weights[values < 0].sum()
        return prior.quantile(negative + (1 - negative) * share)
    drawn = proper_cutoff(prior) * share ** (1 / (1 - problem.weighting.gamma))
    if not isinstance(prior, Correlated):
        return drawn
    at_unit_signal = np.vstack([x[:-1], np.ones_like(share)])
    return drawn / np.asarray(
        _acceptance(problem.model.likelihood, at_unit_signal, problem.weighting.included)
    )


def marginal_prior(problem: Problem, sigma: Array) -> Array:
    """π(σ) = ∫ π(σ | θ)·π(θ) dθ (eq. 3.15)."""
    model, prior = problem.model, problem.prior
    norm, positive = math.exp(_log_norm(prior)), np.maximum(sigma, 1e-300)
    if isinstance(prior, Prior):
        return np.exp(prior.bounded_kernel(sigma)) / norm * (sigma >= 0)
    assert isinstance(prior, PowerLaw)
    assert prior.cutoff
    if not isinstance(prior, Correlated):
        return positive**-prior.gamma / norm * (sigma >= 0) * (sigma <= prior.cutoff)
    if not isinstance(model, Model):
        raise JaxlimitsError("the marginal prior is available for binned models only")
    if len(model.sampled) == 1:
        values, weights = model.sampled[0].prior.nodes
        x = draws.nominal(model, len(values))
        x[model.rows[model.sampled[0].name]] = values
    else:
        x = draws.from_priors(model, _PRIOR_DRAWS, np.random.default_rng(0))
        weights = np.full(_PRIOR_DRAWS, 1 / _PRIOR_DRAWS)
    x[-1] = 1.0
    acceptance = np.asarray(_acceptance(model.likelihood, x, problem.weighting.included))
    order = np.argsort(acceptance)
    terms = (weights * np.maximum(acceptance, 0) ** (1 - prior.gamma))[order]
    allowed = np.interp(
        prior.cutoff / positive, acceptance[order], np.cumsum(terms) - terms / 2, 0, terms.sum()
    )
    return allowed * positive**-prior.gamma / norm * (sigma >= 0)


@jax.jit
def _acceptance(likelihood: Array, x: Array, included: Array) -> Array:
    return likelihood.slice(x).acceptance(included)


def _log_integral(problem: Problem, settings: Settings) -> float:
    """ln ∫ q with a normalised signal prior. Chains cannot give it, so they are not used."""
    norm = _log_norm(problem.prior)
    few = problem.few_nuisances
    settings = dataclasses.replace(
        settings, method="auto" if few else "importance", samples=None if few else 2**16
    )
    points = engine.run(problem, np.array([0.5]), settings).points
    if not points.normalised_proposal:
        raise JaxlimitsError("neither quadrature nor importance sampling can integrate this model")
    return points.log_mass() - norm


def log_marginal_density(problem: Problem, settings: Settings) -> float:
    """ln m(n) = ln ∫ L·π dσ dθ (eqs. 3.16, 5.5), with every prior normalised."""
    model = problem.model
    if model.constraint is not None or model.correlations:
        raise JaxlimitsError(
            "the marginal density is unavailable with correlated nuisances or a constrained σ"
        )
    constant = -sum(float(p.prior.log_normalisation()) for p in model.sampled)
    if isinstance(model, Model):
        constant += sum(n * math.log(n) - n - math.lgamma(n + 1) for n in model.observed if n > 0)
    return _log_integral(problem, settings) + constant


def bayes_factor(problem: Problem, settings: Settings, typical: float) -> float:
    """m(n) ÷ m(n | σ = 0). The nuisances' normalisations cancel, so free factors are allowed."""
    if problem.model.constraint is not None:
        raise JaxlimitsError("the Bayes factor is unavailable when the file constrains σ")
    with_signal = _log_integral(problem, settings)
    if problem.weighting.lone_events > 0:
        return math.inf
    without = _log_integral(Problem(problem.model, Uncorrelated(cutoff=1e-12 * typical)), settings)
    return math.exp(min(with_signal - without, 700))
