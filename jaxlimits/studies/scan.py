"""Limits for many signal points, written as they finish."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.formats import files
from jaxlimits.inference.limits import upper_limit
from jaxlimits.inference.results import Limit
from jaxlimits.inference.settings import Settings, check_count, checked_level
from jaxlimits.model.channels import refuse_repeats
from jaxlimits.model.fingerprint import fingerprint
from jaxlimits.model.model import Model
from jaxlimits.model.sharing import aligned
from jaxlimits.numerics.arrays import real, require
from jaxlimits.priors.signal import CORRELATED, SignalPrior, signal_prior
from jaxlimits.results import atomic
from jaxlimits.results.base import Result, from_dict, provenance
from jaxlimits.results.display import Table, percent, with_error
from jaxlimits.studies.cluster import completed
from jaxlimits.studies.expected import BANDS, expected_limit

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


def _point(name: str, model: Model, options: dict[str, Any], memory: dict[str, Any]) -> ScanPoint:
    level, prior, settings = options["level"], options["prior"], options["settings"]
    numbers: dict[str, Any] = {}
    notes = list(model.notes)
    try:
        if not options["blind"]:
            found: Limit = upper_limit(model, level=level, prior=prior, **settings)
            numbers = {
                "limit": found.value,
                "error": found.error,
                "method": found.method,
                "diagnostics": found.diagnostics,
            }
            notes += found.notes
        if options["toys"]:
            shared = {key: options[key] for key in ("level", "prior", "toys", "ensemble", "blind")}
            bands = expected_limit(
                model, **shared, memory=memory, seed=settings["seed"], budget=settings["budget"]
            )
            numbers |= {
                "bands": tuple(bands.bands.tolist()),
                "band_errors": tuple(bands.band_errors.tolist()),
            }
            notes += bands.notes
    except JaxlimitsError as error:
        numbers["failure"] = str(error)
    return ScanPoint(
        name=name,
        values=dict(model.coordinates),
        level=level,
        prior=str(prior),
        notes=tuple(dict.fromkeys(notes)),
        provenance={"inputs": dict(model.sources)},
        **numbers,
    )


def scan(
    models: Mapping[Any, Model] | Iterable[tuple[Any, Model]],
    *,
    level: float = 0.95,
    prior: SignalPrior | str = CORRELATED,
    toys: int = 0,
    ensemble: str | None = None,
    blind: Sequence[str] = (),
    cross_sections: Mapping[Any, float] | None = None,
    unit: str = "",
    output: str | os.PathLike[str] | None = None,
    client: Any = None,
    **settings: Any,
) -> Scan:
    """The observed limit for each model, and expected bands from `toys` pseudo-experiments.

    `models` maps names, or numbers such as masses, to models; `load_patchset` gives one. With
    `blind` channels there are no observed limits. `output` is rewritten after every point,
    and a scan with the same inputs and settings resumes from it. `client` is a Dask client.
    """
    level, prior, chosen = checked_level(level), signal_prior(prior), Settings.of(settings)
    check_count(toys, "toys", 0, 10**7)
    named = _named(models)
    blind = [blind] if isinstance(blind, str) else list(blind)
    if blind and not toys:
        raise JaxlimitsError(
            "a blind scan has only expected limits: give a number of toys (--toys)"
        )
    named = {
        n: m.with_observed(np.where(m.in_channels(blind), 0, m.observed)) if blind else m
        for n, m in named.items()
    }
    sections = _cross_sections(cross_sections, list(named))
    options = {"level": level, "prior": prior, "toys": toys, "ensemble": ensemble, "blind": blind}
    passed = {
        key: getattr(chosen, key) for key in ("precision", "seed", "method", "budget", "samples")
    }
    recorded = options | {"prior": repr(prior)} | {k: v for k, v in passed.items() if k != "budget"}
    about = provenance({name: fingerprint(model) for name, model in named.items()}, **recorded)
    done = _resumed(Path(output).expanduser(), about) if output else {}

    def result() -> Scan:
        points = [
            dataclasses.replace(done[n], cross_section=sections.get(n)) for n in named if n in done
        ]
        common = tuple(
            note
            for note in (points[0].notes if points else ())
            if all(note in p.notes for p in points)
        )
        return Scan(
            points=tuple(points),
            planned=len(named),
            level=level,
            prior=str(prior),
            unit=unit,
            notes=common,
            provenance=about,
        )

    waiting = [
        (name, model)
        for name, model in zip(named, aligned(list(named.values())), strict=True)
        if name not in done
    ]
    work = functools.partial(_point, options=options | {"settings": passed}, memory={})
    for _, point in completed(work, waiting, client):
        done[point.name] = point
        if output:
            atomic.write(output, result().to_json())
        if chosen.progress:
            chosen.progress("scan", len(done) / len(named))
    if output:
        atomic.write(output, result().to_json())
    return result()


def _label(key: Any) -> str:
    return (
        key
        if isinstance(key, str)
        else f"{key:.12g}"
        if isinstance(key, int | float | np.number)
        else str(key)
    )


def _named(models: Mapping[Any, Model] | Iterable[tuple[Any, Model]]) -> dict[str, Model]:
    pairs = list(models.items() if isinstance(models, Mapping) else models)
    if not pairs or not all(
        isinstance(p, tuple) and len(p) == 2 and isinstance(p[1], Model) for p in pairs
    ):
        raise JaxlimitsError("a scan needs a dict of one or more binned models")
    refuse_repeats([_label(key) for key, _ in pairs], "point")
    return {
        _label(key): model
        if model.coordinates or not isinstance(key, int | float | np.number)
        else model.annotated(coordinates={"mass": float(key)})
        for key, model in pairs
    }


def _cross_sections(given: Mapping[Any, float] | None, names: list[str]) -> dict[str, float]:
    sections = {
        _label(key): float(real(value, f"the cross section of {key}"))
        for key, value in (given or {}).items()
    }
    for name in names if given is not None else ():
        if name not in sections:
            raise unknown_name("point among the cross sections", name, sections)
        require(0 < sections[name] < np.inf, f"the cross section of {name} must be positive")
    return sections


def _resumed(path: Path, about: dict[str, Any]) -> dict[str, ScanPoint]:
    """The finished points of an earlier run of the same scan. Failed ones are tried again."""
    atomic.check_writable(path)
    if path.suffix.lower() == ".csv":
        raise JaxlimitsError(f"{path}: a scan resumes from JSON; write CSV from the result (--csv)")
    if not path.is_file() or not path.stat().st_size:
        return {}
    earlier = from_dict(files.read(path).json(), str(path))
    if not isinstance(earlier, Scan):
        raise JaxlimitsError(f"{path} holds another kind of result; choose another output file")
    for part in ("settings", "inputs"):
        old, new = earlier.provenance.get(part, {}), about[part]
        if differing := [
            key for key in {**new, **old} if _listed(old.get(key)) != _listed(new.get(key))
        ]:
            raise JaxlimitsError(
                f"{path} holds a scan with other {part} ({', '.join(differing[:5])}); "
                "choose another output file, or delete it to start again"
            )
    return {point.name: point for point in earlier.points if not point.failure}


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
