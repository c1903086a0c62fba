"""Which nuisances a limit depends on."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlimits.errors import ConvergenceError, JaxlimitsError
from jaxlimits.inference import implicit
from jaxlimits.inference.limits import posterior
from jaxlimits.inference.points import Points, normalised
from jaxlimits.inference.posterior import Posterior
from jaxlimits.inference.results import Limit
from jaxlimits.inference.settings import Settings, checked_level
from jaxlimits.model.base import BaseModel
from jaxlimits.numerics.arrays import Array, double_precision
from jaxlimits.priors.signal import CORRELATED, SignalPrior
from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, with_error

_POINTS = 4096
_MAX_REWEIGHTED = 24  # nuisances fixed at once
_LEAST_EFFECTIVE = 150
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


class _Pinning:
    """Turns draws from the posterior into weighted draws with some nuisances held.

    The other coordinates move along their regression on the held ones, which preserves volume
    and keeps the control regions fitted. The held ones stay behind as dummies with a normal
    density, so the weights need nothing but the posterior at the moved points.
    """

    def __init__(self, points: Points, limit: Limit) -> None:
        self.points, self.cut, self.levels = (
            points,
            np.array([limit.value]),
            np.array([limit.level]),
        )
        found = points.measure(self.cut)
        self.weight = points.weights(found)
        self.base = points.quantiles(self.levels, self.cut, 0.01)
        self.influence = self._influence(points, self.base.values, self.base.density)
        self.centred = points.position - (points.position @ self.weight)[:, None]

    def _influence(self, points: Points, cut: Array, density: Array) -> Array:
        found = points.measure(cut)
        weight, above = points.weights(found), found.masses.above[0]
        return weight * (above - weight @ above) / density

    def change(self, index: list[int], held: Array) -> tuple[float, float] | None:
        """The change in the limit and its error, or None if too few points keep any weight."""
        position, weight = self.points.position, self.weight
        z, offset = position[index], self.centred[index]
        features, goal = np.vstack([z, z * z]), np.append(held, held * held)
        centred = features - (features @ weight)[:, None]
        covariance = centred * weight @ centred.T
        slopes = np.linalg.solve(covariance, centred * weight @ self.centred.T)
        # Slopes that are only noise would add to the weights' variance.
        size = np.einsum("fi,fg,gi->i", slopes, covariance, slopes) / (
            self.centred**2 @ weight + 1e-300
        )
        slopes *= size > 4 * len(features) * (weight @ weight)
        moved = position + slopes.T @ (goal[:, None] - features)
        moved[index] = held[:, None]
        dummy = -0.5 * (
            offset * np.linalg.solve(0.8 * covariance[: len(index), : len(index)], offset)
        ).sum(axis=0)
        dummy = dummy if len(index) > 1 else _log_split_normal(z[0], weight)
        pinned = dataclasses.replace(
            self.points, position=moved, log_proposal=self.points.log_proposal - dummy
        )
        found = pinned.measure(self.base.values)
        if not np.isfinite(found.masses.log_mass.max()):
            return None
        new = normalised(found.masses.log_mass - pinned.log_proposal)
        if 1 / (new @ new) < _LEAST_EFFECTIVE:
            return None
        marginal = pinned.summarise(found, self.base.values)
        tail, wanted, sign = (
            (marginal.above, 1 - self.levels, 1)
            if self.levels >= 0.5
            else (marginal.below, self.levels, -1)
        )
        excess = np.log(np.maximum(tail, 1e-300) / wanted)
        if abs(excess[0]) < 0.1:
            value = self.base.values + sign * excess * tail / marginal.density
            influence = new * (found.masses.above[0] - marginal.above) / marginal.density
        else:
            value, _, density = pinned.quantiles(self.levels, self.base.values, 0.03)
            influence = self._influence(pinned, value, density)
        return float(value[0] - self.base.values[0]), float(
            self.points.error(influence - self.influence)
        )


def _log_split_normal(z: Array, weight: Array) -> Array:
    """A smooth density with the skewness of the draws: a normal on each side of their peak."""
    centre = weight @ z
    skew = weight @ (z - centre) ** 3 / (weight @ (z - centre) ** 2)
    centre -= np.clip(skew / 2, -np.std(z) / 2, np.std(z) / 2)
    upper = z > centre
    widths = [
        np.average((z[side] - centre) ** 2, weights=weight[side] + 1e-300)
        for side in (upper, ~upper)
    ]
    return -0.5 * (z - centre) ** 2 / (0.97 * np.where(upper, *widths))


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
    points = found.points.first(_POINTS)
    pinning = None if found.exact else _Pinning(points, limit)
    sample = implicit.sample_of(
        dataclasses.replace(found.run, points=points), level, found.settings.precision
    )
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
    rows = []
    for name, members, is_group in subjects:
        parameters = [model.parameters[member] for member in members]
        change, method = None, "reweighted"
        if pinning and len(members) <= _MAX_REWEIGHTED:
            held = np.array([p.prior.coordinate(p.start) for p in parameters])
            change = pinning.change([1 + names.index(member) for member in members], held)
        if change is None:
            change, method = _rerun(found, limit, members)
        pull = width = None
        if not is_group:
            mean = float(weights @ values[name])
            centre, unit = (0.0, 1.0) if parameters[0].free else parameters[0].prior.moments()
            pull, width = (
                (mean - centre) / unit,
                float(np.sqrt(weights @ (values[name] - mean) ** 2) / unit),
            )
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
