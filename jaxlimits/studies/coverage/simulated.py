"""Coverage of any binned model, by pseudo-experiments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlimits.inference.settings import Settings, checked_level
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import double_precision, real, require
from jaxlimits.priors.signal import CORRELATED, SignalPrior, signal_prior
from jaxlimits.results.base import provenance
from jaxlimits.studies.coverage.result import Coverage
from jaxlimits.studies.toys.ensembles import Ensemble
from jaxlimits.studies.toys.limits import FAILED, analyse, count_statuses


@double_precision
def simulate(
    model: Model,
    sigma: Any,
    *,
    ensemble: str | None = None,
    toys: int = 2000,
    truth: Mapping[str, float] | None = None,
    level: float = 0.95,
    prior: SignalPrior | str = CORRELATED,
    blind: Sequence[str] = (),
    client: Any = None,
    **settings: Any,
) -> Coverage:
    """The probability that the limit is at least the true σ, for each σ given.

    The true nuisances are "fixed" at `truth` (eq. 6.18), drawn from their "prior" (eq. 6.20),
    or fixed while their "auxiliary" measurements fluctuate (eq. 6.8). A limit covers σ exactly
    when the posterior CDF at σ is at most `level`, so no limit has to be solved for.
    """
    level = checked_level(level)
    prior = signal_prior(prior)
    chosen = Settings.of(settings, precision=0.01)
    truths = np.atleast_1d(real(sigma, "sigma")).ravel()
    require((truths >= 0) & (truths < np.inf), "the true sigma must be finite and ≥ 0")
    source = Ensemble(model, prior, ensemble, blind, chosen, truth)
    covered, errors, statuses = [], [], []
    for value in truths:
        found = analyse(source.generate(toys, value), prior, level, chosen, client, truth=value)
        good = found.status != FAILED
        share = float(np.mean(found.limit[good] >= value))
        # Half an event keeps the error from vanishing; a failed one could have gone either way.
        softened = (share * good.sum() + 0.5) / (good.sum() + 1)
        covered.append(share)
        errors.append(np.hypot(np.sqrt(softened * (1 - softened) / good.sum()), np.mean(~good)))
        statuses.append(found.status)
    status = np.concatenate(statuses)
    return Coverage(
        sigma=truths,
        coverage=np.array(covered),
        error=np.array(errors),
        level=level,
        prior=str(prior),
        ensemble=source.name,
        toys=toys,
        failed=int((status == FAILED).sum()),
        notes=(*source.notes, *count_statuses(status)),
        provenance=provenance(
            model.sources, **chosen.record(model, prior), blind=blind, truth=truth
        ),
    )
