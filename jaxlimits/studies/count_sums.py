"""The exact distribution of the limit for one bin (eqs. 3.31 to 3.33)."""

import itertools
from typing import Any

import numpy as np

from jaxlimits.inference import evidence
from jaxlimits.inference.limits import upper_limit
from jaxlimits.inference.single_channel import counting_limits
from jaxlimits.model import draws
from jaxlimits.model.channels import is_proportional
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.signal import Correlated, SignalPrior
from jaxlimits.studies.toys.ensembles import Ensemble
from jaxlimits.studies.toys.limits import OK, ToyLimits

_MAX_COUNTS = 3000
_ANCHORS = 40
_TAIL = 1e-10


def exact_limits(source: Ensemble, signal: float, level: float) -> tuple[ToyLimits, Array] | None:
    """The limit for each count and its weight wₙ, or None if the model is too large for that."""
    model, prior = source.model, source.prior
    small = model.observed.size == 1 and len(model.sampled) <= 2 and not model.correlations
    if not small or source.name not in ("prior", "fixed", "predictive"):
        return None
    predictive = source.name == "predictive"
    if predictive and not (isinstance(prior, Correlated) and prior.gamma == 0):
        return None
    means, probability = _means(model, signal, source.name != "fixed")
    cutoff = evidence.proper_cutoff(prior) if predictive else 0.0
    from scipy.special import gammaincc, gammaln, xlogy

    ends = means[
        np.searchsorted(np.cumsum(probability), [_TAIL, 1 - _TAIL]).clip(0, len(means) - 1)
    ]
    low = ends[0] - 7 * np.sqrt(ends[0])
    high = ends[1] + cutoff + 7 * np.sqrt(ends[1] + cutoff) + 12
    if (
        high - low > _MAX_COUNTS
        or np.diff(means[probability > 1e-5]).max(initial=0) > np.sqrt(ends.mean()) + 0.5
    ):
        return None
    counts = np.arange(max(np.floor(low), 0), high)
    if predictive:
        weights = [
            (gammaincc(n + 1, means) - gammaincc(n + 1, means + cutoff)) @ probability
            for n in counts
        ]
    else:
        weights = [np.exp(xlogy(n, means) - means - gammaln(n + 1)) @ probability for n in counts]
    share = np.array(weights) / np.sum(weights)
    counts, share = counts[share > _TAIL / 10], share[share > _TAIL / 10]
    limits, errors = _limits(model, prior, level, counts)
    return ToyLimits(limits, errors, np.full(len(counts), OK)), share / share.sum()


def _means(model: Model, signal: float, averaged: bool) -> tuple[Array, Array]:
    """The bin's distinct means over a grid of the nuisances, in order, and their probabilities."""
    parameters = model.sampled if averaged else ()
    draws.require_proper(parameters)
    step = 4 if len(parameters) < 2 else 25
    nodes = [(p.prior.nodes[0][::step], p.prior.nodes[1][::step]) for p in parameters]
    values = np.array(list(itertools.product(*(x for x, _ in nodes)))).T
    weights = np.prod(list(itertools.product(*(w for _, w in nodes))), axis=1)
    x = draws.nominal(model, len(weights))
    x[[model.rows[p.name] for p in parameters]], x[-1] = values, signal
    means = model.means(x)[0]
    kept = (means >= 0) & (weights > 1e-16)
    distinct, rank = np.unique(means[kept], return_inverse=True)
    return distinct, np.bincount(rank, weights[kept]) / weights[kept].sum()


def _as_counting(model: Model) -> tuple[float, float, Any] | None:
    """Signal, background and the efficiency's prior, if a plain efficiency is all that floats."""
    uses = [(s, m) for _, s in model.samples() for m in s.modifiers]
    plain = all(is_proportional(m) for _, m in uses) and model.likelihood.linear
    signals = [s for _, s in model.samples() if s.scales_with(model.poi.name)]
    if not plain or model.constraint is not None or len(model.sampled) > 1:
        return None
    names = [p.name for p in model.sampled]
    if names and [s for s, m in uses if m.parameter.name == names[0]] != signals:
        return None
    unit = dict.fromkeys(names, 1.0)
    background, both = (
        float(model.means(model.vector(unit | {model.poi.name: s})[:, None])[0, 0])
        for s in (0.0, 1.0)
    )
    return (
        (both - background, background, model.sampled[0].prior if names else 1.0)
        if both > background >= 0
        else None
    )


def _limits(model: Model, prior: SignalPrior, level: float, counts: Array) -> tuple[Array, Array]:
    simple = _as_counting(model)
    if simple and isinstance(prior, Correlated) and not prior.cutoff:
        limits = counting_limits(counts, simple[1], simple[2], level=level, prior=prior) / simple[0]
        return limits, 1e-7 * limits
    # The limit is smooth in n, so a long list of counts needs it only at some of them.
    steps = np.linspace(np.sqrt(counts[0] + 1), np.sqrt(counts[-1] + 1), _ANCHORS) ** 2 - 1
    anchors = counts if len(counts) <= _ANCHORS else np.unique(np.round(steps))
    found = [
        upper_limit(model.with_observed([n]), level=level, prior=prior, precision=1e-3)
        for n in anchors
    ]
    limits, errors = np.array([(limit.value, limit.error) for limit in found]).T
    if anchors is counts:
        return limits, errors
    from scipy.interpolate import make_interp_spline

    fine, coarse = (make_interp_spline(anchors, limits, k)(counts) for k in (5, 3))
    return fine, np.interp(counts, anchors, errors) + np.abs(fine - coarse)
