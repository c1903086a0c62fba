"""A limit and a status for every pseudo-experiment, with none dropped."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlimits.errors import ConvergenceError, JaxlimitsError
from jaxlimits.inference import engine
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.settings import Clock, Settings
from jaxlimits.model.model import Model
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, double_precision
from jaxlimits.priors.signal import SignalPrior
from jaxlimits.studies.cluster import completed
from jaxlimits.studies.toys.ensembles import Toys
from jaxlimits.studies.toys.plan import Plan, make_plan
from jaxlimits.studies.toys.solve import solve

OK, RETRIED, ROUGH, FAILED = "ok", "retried", "rough", "failed"
_REMARKS = {
    RETRIED: "needed a full run of their own",
    ROUGH: "stopped short of the precision",
    FAILED: "gave no limit; the errors allow for any value",
}
_PATIENCE = 100.0  # the most points in a full run, times the square of the precision
_BLOCK = 2500  # pseudo-experiments that share a seed, and a worker
_MAX_FAILURES = 0.02


class ToyLimits(NamedTuple):
    limit: Array
    error: Array
    status: Array


@double_precision
def _solve_block(
    plan: Plan | None,
    toys: Toys,
    prior: SignalPrior,
    level: float,
    settings: Settings,
    number: int,
    truth: float | None,
) -> ToyLimits:
    count, clock = toys.counts.shape[1], Clock(dataclasses.replace(settings, progress=None))
    limit, error = np.full((2, count), np.nan)
    if plan is not None:
        source = plan.source(plan.block(toys), np.random.default_rng([settings.seed, 2, number]))
        tick = functools.partial(clock.tick, "pseudo-experiments", 0)
        with devices.quiet_blas():
            limit, error = solve(source, plan.centre, settings.precision, truth, tick)
    status = np.where(np.isnan(limit), RETRIED, OK).astype("U7")
    for i in np.flatnonzero(np.isnan(limit)).tolist():
        limit[i], error[i] = _own_run(toys.model(i), prior, level, settings, [number, i])
        if settings.progress:
            settings.progress("pseudo-experiments, one by one", (i + 1) / count)
    if truth is None:
        status[error > 1.5 * settings.precision * limit] = ROUGH
    status[np.isnan(limit)] = FAILED
    return ToyLimits(limit, error, status)


def _own_run(
    model: Model, prior: SignalPrior, level: float, settings: Settings, key: list[int]
) -> tuple[float, float]:
    for attempt in range(2):
        seed = int(np.random.default_rng([settings.seed, 3, *key, attempt]).integers(2**63))
        enough = max(_PATIENCE / settings.precision**2, 2**15)
        own = Settings(settings.precision, seed, budget=settings.budget, enough=enough, keep=2**14)
        with contextlib.suppress(JaxlimitsError):
            found = engine.run(Problem(model, prior), np.array([level]), own).quantiles
            return found.values[0], found.errors[0]
    return np.nan, np.nan


def analyse(
    toys: Toys,
    prior: SignalPrior,
    level: float,
    settings: Settings,
    client: Any = None,
    truth: float | None = None,
) -> ToyLimits:
    """Every toy's limit. Blocks have their own seeds, so the workers' number does not matter."""
    count = toys.counts.shape[1]
    if truth == 0:
        return ToyLimits(np.full(count, np.inf), np.zeros(count), np.full(count, OK, "U7"))
    with devices.quiet_blas():
        plan = make_plan(toys, prior, level, settings)
    sent = dataclasses.replace(settings, progress=None) if client else settings
    starts = range(0, count, _BLOCK)
    jobs: Iterator[tuple[Any, ...]] = (
        (plan, toys.take(slice(start, start + _BLOCK)), prior, level, sent, number, truth)
        for number, start in enumerate(starts)
    )
    parts = {}
    for number, part in completed(_solve_block, jobs, client):
        parts[number] = part
        if settings.progress:
            settings.progress("pseudo-experiments", len(parts) / len(starts))
    found = ToyLimits(*map(np.concatenate, zip(*(parts[i] for i in sorted(parts)), strict=True)))
    if np.mean(found.status == FAILED) > _MAX_FAILURES:
        raise ConvergenceError(
            f"{(found.status == FAILED).sum()} of {count} pseudo-experiments gave no limit"
        )
    return found


def count_statuses(status: Array) -> list[str]:
    return [
        f"{count} of {len(status)} pseudo-experiments {remark}"
        for kind, remark in _REMARKS.items()
        if (count := int((status == kind).sum()))
    ]
