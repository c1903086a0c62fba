"""Limits for many signal points, written as they finish."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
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
from jaxlimits.results.base import from_dict, provenance
from jaxlimits.studies.cluster import completed
from jaxlimits.studies.expected import expected_limit
from jaxlimits.studies.scan_result import Scan, ScanPoint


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
