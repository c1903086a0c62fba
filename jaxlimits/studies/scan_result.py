"""The limits of a scan, and the range that they exclude."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, percent, with_error
from jaxlimits.studies.expected import BANDS

_BAND_NAMES = ("minus_2_sigma", "minus_1_sigma", "median", "plus_1_sigma", "plus_2_sigma")


@dataclass(frozen=True, kw_only=True, repr=False)
class ScanPoint(Result):
    """One signal point. `limit` is None if the scan is blind, and all numbers if it failed."""

    name: str
    values: dict[str, Any]
    level: float
    prior: str
    limit: float | None = None
    error: float | None = None
    method: str | None = None
    diagnostics: dict[str, Any] = dataclasses.field(default_factory=dict)
    bands: tuple[float, ...] | None = None
    band_errors: tuple[float, ...] | None = None
    cross_section: float | None = None
    failure: str | None = None

    def records(self) -> list[dict[str, Any]]:
        own: dict[str, Any] = {"limit": self.limit, "error": self.error}
        own |= {
            f"expected_{n}": band for n, band in zip(_BAND_NAMES, self.bands or (), strict=False)
        }
        if self.cross_section is not None:
            own["cross_section"] = self.cross_section
            own["cross_section_limit"] = self.limit and self.limit * self.cross_section
        if self.failure:
            own["failure"] = self.failure
        labels = {
            f"{key}_value" if key in own or key == "name" else key: v
            for key, v in self.values.items()
        }
        return [{"name": self.name} | labels | own]

    def cells(self) -> tuple[str, str, str]:
        bands = "  ".join(f"{band:.3g}" for band in self.bands or ())
        return (
            self.name,
            f"failed: {self.failure}" if self.failure else with_error(self.limit, self.error),
            bands,
        )

    def table(self) -> Table:
        return Table("Scan point", [self.cells()])


@dataclass(frozen=True, kw_only=True, repr=False)
class Scan(Result):
    """Limits are on the signal strength; times a point's `cross_section`, they are in `unit`."""

    points: tuple[ScanPoint, ...]
    planned: int
    level: float
    prior: str
    unit: str = ""

    def records(self) -> list[dict[str, Any]]:
        return [record for point in self.points for record in point.records()]

    @property
    def labels(self) -> list[str]:
        """The numeric values, such as masses, that every point has and that vary."""
        common = self.points[0].values if self.points else ()
        numeric = [
            k for k in common if all(isinstance(p.values.get(k), int | float) for p in self.points)
        ]
        return [key for key in numeric if len({p.values[key] for p in self.points}) > 1]

    def strengths(self, expected: bool = False) -> np.ndarray:
        """Each point's observed or median expected limit; NaN where there is none."""
        return np.array(
            [(p.bands and p.bands[2]) if expected else p.limit for p in self.points], float
        )

    def excluded(self, expected: bool = False) -> list[tuple[float, float]]:
        """The ranges of the one scanned value where the limit is below a signal strength of 1.

        The logarithm of the limit is interpolated linearly, and never across a failed point.
        """
        if len(self.labels) != 1:
            raise JaxlimitsError("an excluded range needs a scan over exactly one numeric value")
        curve = sorted(
            zip(
                (p.values[self.labels[0]] for p in self.points),
                np.log(self.strengths(expected)),
                strict=True,
            )
        )
        ranges = []
        for inside, run in itertools.groupby(range(len(curve)), key=lambda i: curve[i][1] < 0):
            members = list(run)
            if inside:
                ranges.append((_crossing(curve, members[0], -1), _crossing(curve, members[-1], 1)))
        return ranges

    def table(self) -> Table:
        header = (
            "point",
            "observed",
            "expected " + ", ".join(f"{100 * b:g}" for b in BANDS) + " %",
        )
        shown = 3 if any(point.bands for point in self.points) else 2
        title = (
            f"Limits on the signal strength at {percent(self.level)} credibility, "
            f"{self.prior} prior"
        )
        rows = [point.cells()[:shown] for point in self.points]
        for kind in ("observed", "expected"):
            strengths = self.strengths(kind == "expected")
            if np.isfinite(strengths).any():
                text = f"{(strengths < 1).sum()} of {len(strengths)} points"
                if len(self.labels) == 1:
                    ranges = (
                        f"{a:.4g} ≤ {self.labels[0]} ≤ {b:.4g}"
                        for a, b in self.excluded(kind == "expected")
                    )
                    text = "; ".join(ranges) or "nothing"
                title += f"\nExcluded ({kind}): {text}"
        if len(self.points) < self.planned:
            title += f"\nUnfinished: {len(self.points)} of {self.planned} points"
        return Table(title, rows, header[:shown])


def _crossing(curve: list[tuple[float, float]], index: int, direction: int) -> float:
    (x, y), neighbour = curve[index], index + direction
    if not 0 <= neighbour < len(curve) or np.isnan(curve[neighbour][1]):
        return float(x)
    return float(x + (curve[neighbour][0] - x) * y / (y - curve[neighbour][1]))
