"""How a limit changes under other reasonable priors."""

import dataclasses
import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlimits.errors import ImproperPosteriorError, JaxlimitsError
from jaxlimits.inference import engine
from jaxlimits.inference.limits import posterior
from jaxlimits.inference.posterior import Posterior
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.results import Limit
from jaxlimits.inference.settings import checked_level
from jaxlimits.model.base import BaseModel
from jaxlimits.model.model import Model
from jaxlimits.model.modifiers import LnN, NormSys
from jaxlimits.numerics.arrays import double_precision
from jaxlimits.priors.base import FLOOR, Prior
from jaxlimits.priors.families import Exponent, Gamma, Mixture, TruncatedNormal, Uniform
from jaxlimits.priors.readings import FAMILIES, READINGS, prior_from_estimate
from jaxlimits.priors.signal import CORRELATED, FLAT, Correlated, SignalPrior, Uncorrelated
from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, with_error

_CUTOFF = 10  # times the limit
_NEGLIGIBLE_WIDTH = 0.005  # below it, all families agree to parts in 1e5


@dataclass(frozen=True, kw_only=True, repr=False)
class Variation(Result):
    """`status` is "reweighted", "new run", "improper", or "unavailable" with a note."""

    aspect: str
    choice: str
    limit: float | None
    error: float | None
    status: str

    def cells(self, nominal: float = math.nan) -> tuple[str, ...]:
        if self.limit is None:
            return self.aspect, self.choice, self.status, ""
        return (
            self.aspect,
            self.choice,
            with_error(self.limit, self.error),
            f"{self.limit / nominal - 1:+.1%}",
        )

    def table(self) -> Table:
        return Table("Variation", [self.cells()[:3]])


@dataclass(frozen=True, kw_only=True, repr=False)
class Robustness(Result):
    """`spread` is the range of the limits over the nominal one."""

    limit: Limit
    variations: tuple[Variation, ...]
    spread: float
    most_important: str

    def records(self) -> list[dict[str, Any]]:
        return [record for variation in self.variations for record in variation.records()]

    def table(self) -> Table:
        title = (
            f"Robustness of {self.limit.table().title}\n"
            f"The limits span {self.spread:.1%} of it; the largest change is from "
            f"{self.most_important}"
        )
        return Table(
            title,
            [v.cells(self.limit.value) for v in self.variations],
            ("aspect", "choice", "limit", "change"),
        )


def alternative_priors(model: BaseModel, family: str, reading: str = "mean") -> dict[str, Prior]:
    """Priors of another family for every nuisance that scales a yield, for `with_priors`.

    A positive quantity keeps its starting value and width. A standard normal that acts through
    κ^θ gets the prior under which its largest such factor has the new family.
    """
    log_kappa: dict[str, float] = defaultdict(float)
    for _, sample in model.samples() if isinstance(model, Model) else ():
        for modifier in sample.modifiers:
            if isinstance(modifier, LnN | NormSys):
                size = math.log(modifier.up / (modifier.down or 1 / modifier.up)) / 2
                name = modifier.parameter.name
                log_kappa[name] = max(log_kappa[name], size, key=abs)
    make = functools.cache(lambda value, width: prior_from_estimate(value, width, family, reading))
    priors: dict[str, Prior] = {}
    for parameter in model.sampled:
        prior = parameter.prior
        start = float(parameter.start)
        slope = log_kappa.get(parameter.name, 0.0)
        if parameter.free or isinstance(prior, Uniform | Mixture):
            continue
        try:
            if (
                isinstance(prior, TruncatedNormal)
                and prior.lower < 0
                and prior.loc == 0
                and prior.scale == 1
            ):
                if abs(slope) > _NEGLIGIBLE_WIDTH:
                    factor = make(1.0, round(abs(slope), 4))
                    priors[parameter.name] = Exponent(
                        factor, slope, max(prior.lower, -8), min(prior.upper, 8)
                    )
            elif prior.lower >= 0 and start > FLOOR:
                width = float(
                    prior.scale if isinstance(prior, TruncatedNormal) else prior.moments()[1]
                )
                limited = isinstance(prior, Gamma) and prior.mean > prior.upper
                if width > _NEGLIGIBLE_WIDTH * start and not limited:
                    priors[parameter.name] = make(start, width)
        except JaxlimitsError:
            continue  # too wide for this family or reading, so it keeps its own prior
    return priors


def _with_nuisance_priors(found: Posterior, priors: dict[str, Prior]) -> Posterior:
    model = found.model.with_priors(priors)
    problem = engine.checked(Problem(model, found.prior))
    tied = {p.name for correlation in model.correlations for p in correlation.parameters}
    if not found.exact and not tied & priors.keys():
        x, log_ratio, unseen = found.problem.values(found.points.position), 0.0, 0.0
        for name, new in priors.items():
            old, (nodes, weights) = found.model.parameters[name].prior, new.nodes
            log_ratio += new.bounded_kernel(x[found.model.rows[name]]) - old.bounded_kernel(
                x[found.model.rows[name]]
            )
            # The points cannot show mass that the new prior puts where the old one had none.
            unseen += weights[new.log_density(nodes) - old.log_density(nodes) > 3.5].sum()
        if unseen < 2 * found.settings.precision * np.min(1 - found.levels):
            points = dataclasses.replace(
                found.points, log_proposal=found.points.log_proposal - log_ratio
            )
            if reweighted := found.reweighted(points):
                return reweighted
    return Posterior(
        engine.run(problem, found.levels, found.settings), found.levels, found.settings
    )


@double_precision
def robustness(
    model: BaseModel, *, level: float = 0.95, prior: SignalPrior | str = CORRELATED, **settings: Any
) -> Robustness:
    """The limit under other nuisance families, readings of the central values and signal priors.

    The readings are those of gamma priors. The settings are those of `upper_limit`.
    """
    level = checked_level(level)
    found = posterior(model, level=level, prior=prior, **settings)
    nominal = found.limit(level)
    choices: list[tuple[str, str, Any]] = []
    for family, reading in [(f, "mean") for f in FAMILIES] + [("gamma", r) for r in READINGS[1:]]:
        if priors := alternative_priors(
            found.model, family, "mode" if family == "normal" else reading
        ):
            name = (
                ("nuisance family", family)
                if reading == "mean"
                else ("central value", f"{reading} of gamma")
            )
            choices.append((*name, functools.partial(_with_nuisance_priors, found, priors)))
    signal_priors: list[SignalPrior] = [
        CORRELATED,
        FLAT,
        Correlated(0.5),
        Uncorrelated(0.5),
        Uncorrelated(cutoff=float(f"{_CUTOFF * nominal.value:.2g}")),
    ]
    if isinstance(model, Model):
        yields = model.yields({model.poi.name: nominal.value})
        events = sum(
            yields[c.name][s.name].sum()
            for c, s in model.samples()
            if s.scales_with(model.poi.name)
        )
        signal_priors += [Correlated(cutoff=float(f"{_CUTOFF * events:.2g}"))] if events > 0 else []
    choices += [
        ("signal prior", str(p), functools.partial(found.with_prior, p))
        for p in signal_priors
        if p != found.prior
    ]
    rows = []
    for aspect, choice, compute in choices:
        numbers: dict[str, Any] = {"limit": None, "error": None}
        try:
            other = compute().limit(level)
            numbers = {
                "limit": other.value,
                "error": other.error,
                "status": "reweighted" if "reweighted" in other.reason else "new run",
            }
        except JaxlimitsError as error:
            status = "improper" if isinstance(error, ImproperPosteriorError) else "unavailable"
            numbers |= {"status": status, "notes": (str(error),)}
        rows.append(Variation(aspect=aspect, choice=choice, **numbers))
        if settings.get("progress"):
            settings["progress"]("robustness", len(rows) / len(choices))
    limits = {f"{row.aspect}: {row.choice}": row.limit for row in rows if row.limit is not None}
    unavailable = (f"{row.choice}: {row.notes[0]}" for row in rows if row.status == "unavailable")
    return Robustness(
        limit=nominal,
        variations=tuple(rows),
        spread=float(np.ptp([nominal.value, *limits.values()]) / nominal.value),
        most_important=max(
            limits, key=lambda name: abs(limits[name] - nominal.value), default="nothing"
        ),
        notes=(*nominal.notes, *unavailable),
        provenance=nominal.provenance,
    )
