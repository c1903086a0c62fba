"""How a flat-prior limit depends on its cutoff when the posterior is improper (section 3.2)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.inference.limits import posterior
from jaxlimits.inference.problem import rough_sigma
from jaxlimits.inference.settings import checked_level
from jaxlimits.model.base import BaseModel
from jaxlimits.numerics.arrays import Array, real, require
from jaxlimits.priors.signal import Uncorrelated
from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, percent, with_error


@dataclass(frozen=True, kw_only=True, repr=False)
class CutoffStudy(Result):
    """R(σ) → c0·ln σ + c1 (eq. 3.6). Both are None unless R is found to grow in that way."""

    cutoffs: Array
    limits: Array
    errors: Array
    level: float
    c0: float | None
    c1: float | None

    arrays: ClassVar[tuple[str, ...]] = ("cutoffs", "limits", "errors")

    def asymptote(self, cutoff: Any) -> Array:
        """σ_ul = exp(−(1 − α)·c1/c0)·σ_max^α (eq. 3.7)."""
        if self.c0 is None or self.c1 is None:
            raise JaxlimitsError("this posterior has no logarithmic divergence, so no asymptote")
        return (
            math.exp(-(1 - self.level) * self.c1 / self.c0) * real(cutoff, "cutoff") ** self.level
        )

    def records(self) -> list[dict[str, Any]]:
        rows = zip(self.cutoffs, self.limits, self.errors, strict=True)
        return [{"cutoff": cutoff, "limit": limit, "error": error} for cutoff, limit, error in rows]

    def table(self) -> Table:
        title = f"Flat-prior limit at {percent(self.level)} credibility against the cutoff"
        if self.c0 is not None:
            title += (
                f"\nc0 = {self.c0:.6g}, c1 = {self.c1:.6g}; asymptote {self.asymptote(1):.6g} "
                f"× cutoff^{self.level:g}"
            )
        rows = [(f"{r['cutoff']:g}", with_error(r["limit"], r["error"])) for r in self.records()]
        return Table(title, rows, ("cutoff", "limit"))


def cutoff_study(
    model: BaseModel, cutoffs: Any, *, level: float = 0.95, **settings: Any
) -> CutoffStudy:
    """Solve R(σ_ul) = α·R(σ_max) (eqs. 3.4, 3.5) for each cutoff, and find the asymptote."""
    level, values = checked_level(level), np.atleast_1d(real(cutoffs, "cutoffs")).ravel()
    require(
        values.size > 0 and (values > 0) & (values < 1e30), "cutoffs must lie between 0 and 1e30"
    )

    def under(cutoff: float) -> Any:
        return posterior(model, level=level, prior=Uncorrelated(cutoff=cutoff), **settings)

    limits = [under(cutoff).limit(level) for cutoff in values.tolist()]
    c0 = c1 = None
    if (
        limits[0].method == "quadrature"
        and all(p.prior.proper for p in model.sampled)
        and model.constraint is None
    ):
        # Far enough out that the o(1) of eq. 3.6 is gone, since the bulk is at order 1/A.
        far = rough_sigma(model)[0] * np.array([1e10, 1e15, 1e20])
        mass = far * np.exp([under(cutoff).log_marginal_density() for cutoff in far.tolist()])
        slopes = np.diff(mass) / np.log(1e5)
        if slopes[0] > 1e-8 * mass[0] and abs(slopes[1] / slopes[0] - 1) < 0.01:
            c0 = float(slopes.mean())
            c1 = float(mass[1] - c0 * np.log(far[1]))
    return CutoffStudy(
        cutoffs=values,
        limits=np.array([limit.value for limit in limits]),
        errors=np.array([limit.error for limit in limits]),
        level=level,
        c0=c0,
        c1=c1,
        notes=model.notes,
        provenance=limits[0].provenance,
    )
