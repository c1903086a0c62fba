"""Coverage against the true signal, as a result that can be shown and saved."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics.arrays import Array, real, require
from jaxlimits.results.base import Result, provenance
from jaxlimits.results.display import Table, percent, with_error
from jaxlimits.studies.coverage import exact

_SUMS: dict[frozenset[str], tuple[Any, str]] = {
    frozenset(("acceptance", "k")): (exact.binomial_auxiliary, "eq. 6.8"),
    frozenset(("acceptance", "auxiliary_rate")): (exact.poisson_auxiliary, "eq. 6.13"),
    frozenset(("acceptance", "k", "m")): (exact.fixed_acceptance, "eq. 6.18"),
    frozenset(("k", "m")): (exact.prior_averaged, "eq. 6.20"),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Coverage(Result):
    """The share of limits at or above each true σ. Errors are binomial, and zero for exact sums."""

    sigma: Array
    coverage: Array
    error: Array
    level: float
    prior: str
    ensemble: str
    toys: int = 0
    failed: int = 0

    arrays: ClassVar[tuple[str, ...]] = ("sigma", "coverage", "error")

    def records(self) -> list[dict[str, Any]]:
        rows = zip(self.sigma, self.coverage, self.error, strict=True)
        return [{"sigma": s, "coverage": c, "error": e} for s, c, e in rows]

    def table(self) -> Table:
        rows = [
            (f"{r['sigma']:.6g}", with_error(r["coverage"], r["error"])) for r in self.records()
        ]
        title = (
            f"Coverage of {percent(self.level)} limits, {self.prior} prior, {self.ensemble} "
            "ensemble"
        )
        return Table(title, rows, ("true sigma", "coverage"))


def curve(
    sigma: Any, *, level: float = 0.95, prior: str = "correlated", **arguments: float
) -> Coverage:
    """The exact coverage against σ, from whichever of the four sums takes these arguments."""
    key = frozenset(arguments.keys() & {"acceptance", "k", "m", "auxiliary_rate"})
    if key not in _SUMS:
        choices = "; ".join(" and ".join(sorted(names)) for names in _SUMS)
        raise JaxlimitsError(f"an exact sum needs one of: {choices}")
    require(
        [np.ndim(value) == 0 for value in arguments.values()], "only sigma may be an array here"
    )
    function, name = _SUMS[key]
    truths = np.atleast_1d(real(sigma, "sigma")).ravel()
    return Coverage(
        sigma=truths,
        coverage=function(truths, level=level, prior=prior, **arguments),
        error=np.zeros(len(truths)),
        level=level,
        prior=prior,
        ensemble=name,
        provenance=provenance({}, **arguments),
    )
