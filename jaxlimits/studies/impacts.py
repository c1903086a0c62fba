"""Which nuisances a limit depends on."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlimits.errors import ConvergenceError, JaxlimitsError
from jaxlimits.inference import implicit
from jaxlimits.inference.limits import posterior
from jaxlimits.inference.posterior import Posterior
from jaxlimits.inference.results import Limit
from jaxlimits.inference.settings import Settings, checked_level
from jaxlimits.model.base import BaseModel
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import double_precision
from jaxlimits.priors.signal import CORRELATED, SignalPrior
from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, with_error
from jaxlimits.studies.pinning import Change, Pinning

_POINTS = (1024, 4096, 16384)
_MAX_REWEIGHTED = 24  # nuisances fixed at once
_SHOWN = 20


@dataclass(frozen=True, kw_only=True, repr=False)
class Impact(Result):
    """`change` is the limit with this nuisance or group at its starting value, less the limit.

    `derivative` is ∂limit/∂ln(uncertainty). `pull` and `width` are the posterior's mean shift
    and standard deviation in units of the prior's, or in its own for a free factor.
    """

    name: str
    group: bool
    change: float | None
    error: float | None
    derivative: float | None
    pull: float | None
    width: float | None
    method: str

    def cells(self) -> tuple[str, ...]:
        numbers = [(self.derivative, "+.3g"), (self.pull, "+.2f"), (self.width, ".2f")]
        shown = ("–" if value is None else format(value, form) for value, form in numbers)
        return (
            self.name + " (group)" * self.group,
            with_error(self.change, self.error, signed=True),
            *shown,
        )

    def table(self) -> Table:
        return Table("Impact", [self.cells()], _HEADER)


_HEADER = ("nuisance", "change if fixed", "d limit / d ln width", "pull", "width")


@dataclass(frozen=True, kw_only=True, repr=False)
class Impacts(Result):
    """Nuisances and groups, each ranked by the size of the change."""

    limit: Limit
    nuisances: tuple[Impact, ...]
    groups: tuple[Impact, ...]

    def __getitem__(self, name: str) -> Impact:
        return {impact.name: impact for impact in (*self.groups, *self.nuisances)}[name]

    def records(self) -> list[dict[str, Any]]:
        return [record for impact in (*self.nuisances, *self.groups) for record in impact.records()]

    def table(self) -> Table:
        rows = [impact.cells() for impact in (*self.nuisances[:_SHOWN], *self.groups)]
        more = (
            f"; the largest {_SHOWN} of {len(self.nuisances)}"
            if len(self.nuisances) > _SHOWN
            else ""
        )
        return Table(f"Impacts on {self.limit.table().title}{more}", rows, _HEADER)


@double_precision
def impacts(
    model: BaseModel, *, level: float = 0.95, prior: SignalPrior | str = CORRELATED, **settings: Any
) -> Impacts:
    """For each nuisance and group: the limit's change if it is fixed, and its pull and width.

    All come from one sample where the weights allow, and from a new run where they do not.
    The settings are those of `upper_limit`.
    """
    level, progress = checked_level(level), Settings.of(settings).progress
    found = posterior(model, level=level, prior=prior, **settings)
    limit, model = found.limit(level), found.model
    names = [p.name for p in model.sampled]
    if not names:
        raise JaxlimitsError("the model has no floating nuisances")
    points = found.points.first(_POINTS[1])
    # The derivatives are those of these points' own limit.
    own = points.quantiles(np.array([level]), np.array([limit.value]), 1e-3)
    run = dataclasses.replace(found.run, points=points, quantiles=own)
    sample = implicit.sample_of(run, level, found.settings.precision)
    slopes = np.asarray(
        implicit.width_derivatives(
            found.problem.target, sample, implicit.rule_for(points), model.vector({})
        )
    )
    values, weights = found.nuisance_values()
    groups = {g: [m for m in members if m in values] for g, members in model.groups.items()}
    subjects = [(name, [name], False) for name in names] + [
        (g, members, True) for g, members in groups.items() if members
    ]
    rows, changes = [], _changes(found, limit, [members for _, members, _ in subjects])
    for (name, members, is_group), change in zip(subjects, changes, strict=True):
        parameters, method = [model.parameters[member] for member in members], "reweighted"
        if change is None:
            change, method = _rerun(found, limit, members)
        pull = width = None
        if not is_group:
            mean = float(weights @ values[name])
            centre, unit = (0.0, 1.0) if parameters[0].free else parameters[0].prior.moments()
            pull = (mean - centre) / unit
            width = float(np.sqrt(weights @ (values[name] - mean) ** 2) / unit)
        constrained = [model.rows[p.name] for p in parameters if not p.free]
        derivative = float(slopes[constrained].sum()) if constrained else None
        rows.append(
            Impact(
                name=name,
                group=is_group,
                change=change[0],
                error=change[1],
                derivative=derivative,
                pull=pull,
                width=width,
                method=method,
            )
        )
        if progress:
            progress("impacts", len(rows) / len(subjects))
    rows.sort(key=lambda row: -abs(row.change or 0))
    return Impacts(
        limit=limit,
        nuisances=tuple(row for row in rows if not row.group),
        groups=tuple(row for row in rows if row.group),
        notes=limit.notes,
        provenance=limit.provenance,
    )


def _changes(found: Posterior, limit: Limit, subjects: list[list[str]]) -> list[Change | None]:
    """By reweighting. Most nuisances matter little, and few points show that."""
    changes: list[Change | None] = [None] * len(subjects)
    sampled, bend = found.model.sampled, found.problem.chart["bend"]
    held = bend.inverse(np.array([p.prior.coordinate(p.start) for p in sampled]))
    position = {p.name: i for i, p in enumerate(sampled)}
    indices = [np.array([position[name] for name in members]) for members in subjects]
    waiting = [i for i, index in enumerate(indices) if len(index) <= _MAX_REWEIGHTED]
    size = 0
    for count in () if found.exact else _POINTS:
        points = found.points.first(count)
        if not waiting or (count == _POINTS[-1] and len(points.log_proposal) == size):
            break
        pinning, size = Pinning(points, limit, shear=size > 0), len(points.log_proposal)
        tasks = [(1 + indices[i], held[indices[i]]) for i in waiting]
        with devices.quiet_blas():
            for i, change in zip(waiting, devices.pipeline(pinning.change, tasks), strict=True):
                options = filter(None, (change, changes[i]))
                changes[i] = min(options, key=lambda option: option.error, default=None)
        waiting = [i for i in waiting if not _settled(changes[i], limit, pinning.shear)]
    return changes


def _settled(change: Change | None, limit: Limit, refined: bool) -> bool:
    if change is None or change.error > limit.error:
        return False
    return refined or change.error < limit.error / 3 or abs(change.value) < 2.5 * limit.error


def _rerun(found: Posterior, limit: Limit, members: list[str]) -> tuple[Any, str]:
    settings = found.settings
    try:
        fixed = posterior(
            found.model.freeze(*members),
            level=limit.level,
            prior=found.prior,
            precision=settings.precision,
            seed=settings.seed,
            budget=settings.budget,
        ).limit(limit.level)
    except ConvergenceError as error:
        return (None, None), f"failed: {error}"
    return (fixed.value - limit.value, float(np.hypot(fixed.error, limit.error))), "new run"
