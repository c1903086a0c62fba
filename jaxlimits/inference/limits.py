"""The calls that most users need."""

import dataclasses
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.inference import engine
from jaxlimits.inference.posterior import Posterior, central_levels
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.results import Interval, Limit
from jaxlimits.inference.settings import (
    DEFAULT_BUDGET,
    Clock,
    Progress,
    Settings,
    checked_level,
    checked_levels,
)
from jaxlimits.model.base import BaseModel
from jaxlimits.numerics.arrays import double_precision
from jaxlimits.priors.signal import CORRELATED, SignalPrior, signal_prior


@double_precision
def posterior(
    model: BaseModel, *, level: Any = 0.95, prior: SignalPrior | str = CORRELATED, **settings: Any
) -> Posterior:
    """The posterior, integrated until its quantiles at one or more levels have the precision.

    The settings are those of `upper_limit`.
    """
    if not isinstance(model, BaseModel):
        raise JaxlimitsError(f"expected a model, from load, counting or Model, not {model!r:.60}")
    levels, chosen = checked_levels(level).ravel(), Settings.of(settings)
    return Posterior(
        engine.run(Problem(model, signal_prior(prior)), levels, chosen), levels, chosen
    )


def upper_limit(
    model: BaseModel,
    *,
    level: float = 0.95,
    prior: SignalPrior | str = CORRELATED,
    precision: float = 0.005,
    seed: int = 0,
    method: str = "auto",
    budget: float = DEFAULT_BUDGET,
    samples: int | None = None,
    progress: Progress | None = None,
) -> Limit:
    """The σ below which the posterior holds probability `level` (eq. 5.3).

    `precision` is the relative error to reach, unless `samples` fixes the number of points.
    `method` is "auto", "quadrature", "importance", "hmc" or "joint". After `budget` seconds,
    or if the checks fail, ConvergenceError is raised instead of a number being returned.
    """
    settings = {"precision": precision, "seed": seed, "method": method, "budget": budget}
    level = checked_level(level)
    return posterior(
        model, level=level, prior=prior, samples=samples, progress=progress, keep=2**14, **settings
    ).limit(level)


def interval(
    model: BaseModel,
    *,
    level: float = 0.6827,
    kind: str = "central",
    prior: SignalPrior | str = CORRELATED,
    **settings: Any,
) -> Interval:
    """The interval with equal tails ("central") or of least length ("shortest").

    The settings are those of `upper_limit`. For the shortest interval, both errors are
    relative to the upper end.
    """
    if kind not in ("central", "shortest"):
        raise unknown_name("kind of interval", kind, ("central", "shortest"))
    levels, chosen = central_levels(checked_level(level)), Settings.of(settings)
    if kind == "central":
        return posterior(model, level=levels, prior=prior, **settings).interval(level)
    # Its ends need the whole CDF, which only kept points give; so repeat and average.
    clock, runs = Clock(chosen), list[Interval]()
    while True:
        seed = (chosen.seed + len(runs) * 1_000_003) % 2**63
        found = posterior(model, level=levels[1], prior=prior, **settings | {"seed": seed})
        runs.append(found.interval(level, kind))
        ends = np.mean([(run.lower, run.upper) for run in runs], axis=0)
        errors = np.linalg.norm([(run.lower_error, run.upper_error) for run in runs], axis=0) / len(
            runs
        )
        goal = chosen.precision * ends[1]
        if found.exact or chosen.samples or errors.max() <= goal:
            numbers = dict(
                zip(
                    ("lower", "upper", "lower_error", "upper_error"),
                    [*ends.tolist(), *errors.tolist()],
                    strict=True,
                )
            )
            return dataclasses.replace(runs[0], **numbers)
        clock.tick("shortest interval", (goal / errors.max()) ** 2)
