"""The expected limit at other luminosities."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.model.model import Model
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import Array, real, require
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Beta, Gamma, LogNormal, SplitNormal, TruncatedNormal, Uniform
from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, percent, with_error
from jaxlimits.studies.expected import asimov_limit


@dataclass(frozen=True, kw_only=True, repr=False)
class Projection(Result):
    luminosity: Array  # as a multiple of the model's
    limits: Array
    errors: Array
    systematics: str
    level: float

    arrays: ClassVar[tuple[str, ...]] = ("luminosity", "limits", "errors")

    def records(self) -> list[dict[str, Any]]:
        rows = zip(self.luminosity, self.limits, self.errors, strict=True)
        return [
            {"luminosity": factor, "limit": limit, "error": error} for factor, limit, error in rows
        ]

    def table(self) -> Table:
        rows = [
            (f"× {r['luminosity']:g}", with_error(r["limit"], r["error"])) for r in self.records()
        ]
        title = (
            f"Asimov limit at {percent(self.level)} credibility, with {self.systematics} "
            "systematics"
        )
        return Table(title, rows, ("luminosity", "limit"))


def _narrowed(parameter: Parameter, factor: float) -> Prior:
    """The prior with its width multiplied by `factor`, about the starting value."""
    prior, start = parameter.prior, parameter.start

    def closer(value: Array) -> Array:
        return start + factor * (value - start)

    if isinstance(prior, TruncatedNormal):
        return dataclasses.replace(prior, loc=closer(prior.loc), scale=factor * prior.scale)
    if isinstance(prior, SplitNormal):
        return dataclasses.replace(prior, below=factor * prior.below, above=factor * prior.above)
    if isinstance(prior, Gamma | LogNormal):
        return dataclasses.replace(prior, mean=closer(prior.mean), sd=factor * prior.sd)
    if isinstance(prior, Beta):
        mean, sd = prior.moments()
        return Beta.from_moments(mean, factor * sd, prior.scale)
    if isinstance(prior, Uniform):
        return Uniform(closer(prior.lower), closer(prior.upper))
    raise JaxlimitsError(f"the {type(prior).__name__} prior of {parameter.name!r} cannot be scaled")


def projection(
    model: Model, luminosity: Any, *, systematics: str = "fixed", **options: Any
) -> Projection:
    """Asimov limits with all yields multiplied by each factor in `luminosity`.

    Relative uncertainties stay "fixed", are "scaled" by 1/√luminosity, or are "none". The
    other options are those of `asimov_limit`.
    """
    factors = np.atleast_1d(real(luminosity, "luminosity")).ravel()
    require(
        factors.size > 0 and (factors > 0) & (factors < np.inf),
        "luminosity factors must be positive",
    )
    if systematics not in ("fixed", "scaled", "none"):
        raise unknown_name("treatment of systematics", systematics, ("fixed", "scaled", "none"))
    if not isinstance(model, Model):
        raise JaxlimitsError("only a binned model can be projected")
    if options.get("ensemble", "fixed") != "fixed":
        raise JaxlimitsError(
            "a projection starts from the starting values; set others with model.set"
        )
    constrained = [p for p in model.sampled if not p.free]
    if systematics == "none":
        model = model.freeze(*(p.name for p in constrained))
    limits = []
    for factor in factors.tolist():
        priors = (
            {p.name: _narrowed(p, factor**-0.5) for p in constrained}
            if systematics == "scaled"
            else {}
        )
        changed = {
            name: dataclasses.replace(model.parameters[name], prior=prior)
            for name, prior in priors.items()
        }
        scaled = model.substituted(lambda p, changed=changed: changed.get(p.name, p)).scaled(factor)  # type: ignore[misc]
        limits.append(asimov_limit(scaled, **options))
    return Projection(
        luminosity=factors,
        limits=np.array([limit.value for limit in limits]),
        errors=np.array([limit.error for limit in limits]),
        systematics=systematics,
        level=limits[0].level,
        notes=model.notes,
        provenance=limits[0].provenance,
    )
