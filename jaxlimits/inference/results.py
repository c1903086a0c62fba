"""Limits and intervals as they are handed to the user."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, percent, with_error

if TYPE_CHECKING:
    from jaxlimits.inference.posterior import Posterior

_METHODS = {
    "quadrature": "quadrature",
    "importance": "tuned importance sampling",
    "joint": "tuned importance sampling of σ and the nuisances",
    "hmc": "many-chain Hamiltonian Monte Carlo",
}
_DIAGNOSTICS = {
    "samples": "{:,} points",
    "effective_sample_size": "effective size {:,.0f}",
    "rne": "RNE {:.3g}",
    "pareto_k": "Pareto k {:.2f}",
    "rhat": "R̂ {:.3f}",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Inference(Result):
    """`posterior` is not saved, so it is None in a result that was loaded."""

    level: float
    poi: str
    prior: str
    method: str
    reason: str
    diagnostics: dict[str, Any]
    seed: int
    device: str
    posterior: "Posterior | None" = field(default=None, compare=False)

    def details(self) -> list[tuple[str, str]]:
        shown = [
            f.format(self.diagnostics[k])
            for k, f in _DIAGNOSTICS.items()
            if self.diagnostics.get(k) is not None
        ]
        return [
            ("prior", self.prior),
            ("method", f"{_METHODS[self.method]}: {self.reason}"),
            ("diagnostics", ", ".join(shown)),
            ("run", f"seed {self.seed} on {self.device}"),
        ]


@dataclass(frozen=True, kw_only=True, repr=False)
class Limit(Inference):
    """An upper limit (eq. 5.3), and its numerical error as one standard deviation."""

    value: float
    error: float
    flat: "Limit | None" = None  # the command line adds the flat-prior limit, for comparison

    json_names: ClassVar[dict[str, str]] = {"value": "limit"}

    def __float__(self) -> float:
        return self.value

    def table(self) -> Table:
        title = (
            f"{self.poi} < {with_error(self.value, self.error)} at {percent(self.level)} "
            "credibility"
        )
        rows = self.details()
        if self.flat:
            rows.insert(
                1, ("flat prior", f"{self.poi} < {with_error(self.flat.value, self.flat.error)}")
            )
        return Table(title, rows)


@dataclass(frozen=True, kw_only=True, repr=False)
class Interval(Inference):
    lower: float
    upper: float
    lower_error: float
    upper_error: float
    kind: str

    json_names: ClassVar[dict[str, str]] = {"kind": "interval"}

    def table(self) -> Table:
        ends = with_error(self.lower, self.lower_error), with_error(self.upper, self.upper_error)
        title = (
            f"{ends[0]} < {self.poi} < {ends[1]}, {self.kind} interval at "
            f"{percent(self.level)} credibility"
        )
        return Table(title, self.details())
