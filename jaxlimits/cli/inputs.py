"""Models and priors from what was typed."""

import csv
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import jaxlimits as jl
from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.formats import files, patches
from jaxlimits.formats.load import is_json

Options = dict[str, Any]

_MAX_STEPS = 1_000_000
_FAMILIES = {
    "normal": "TruncatedNormal",
    "gamma": "Gamma",
    "lognormal": "LogNormal",
    "beta": "Beta",
    "uniform": "Uniform",
}


def number(text: str, option: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise JaxlimitsError(f"{option}: {text!r} is not a number") from None


def numbers(texts: Iterable[str], option: str) -> list[float]:
    """Numbers, lists with commas, and ranges FIRST:LAST:STEP."""
    values: list[float] = []
    for text in filter(None, ",".join(texts).split(",")):
        if ":" not in text:
            values.append(number(text, option))
            continue
        first, last, step = (*(number(part, option) for part in text.split(":", 2)), math.nan)[:3]
        if not (step > 0 and 0 <= (last - first) / step <= _MAX_STEPS):
            raise JaxlimitsError(
                f"{option}: {text!r} is not FIRST:LAST:STEP with at most {_MAX_STEPS:,} steps"
            )
        values += np.round(
            first + step * np.arange(int((last - first) / step + 1e-9) + 1), 12
        ).tolist()
    return values


def pairs(texts: Iterable[str], option: str) -> dict[str, str]:
    found = {}
    for text in texts:
        name, sign, value = text.rpartition("=")
        if not (name and sign):
            raise JaxlimitsError(f"{option}: expected NAME=VALUE, not {text!r}")
        found[name] = value
    return found


def _quantity(text: str, option: str) -> Any:
    if len(parts := re.split(r"\+/?-|±", text)) == 2:
        value, error = (number(part.strip().removesuffix("%"), option) for part in parts)
        error *= value / 100 if text.strip().endswith("%") else 1
        return jl.TruncatedNormal(value, error) if error else value
    family, colon, arguments = text.partition(":")
    if not colon:
        return number(text, option)
    if family.lower() not in _FAMILIES:
        raise unknown_name(f"prior in {option}", family, _FAMILIES)
    try:
        return getattr(jl, _FAMILIES[family.lower()])(
            *(number(a, option) for a in arguments.split(","))
        )
    except TypeError:
        raise JaxlimitsError(f"{option}: {text!r} has the wrong number of parameters") from None


def _counting(options: Options) -> Any:
    columns = [list(options["observed"])]
    columns += [
        [_quantity(t, f"--{name}") for t in options[name]] or [default]
        for name, default in (("background", 0.0), ("efficiency", 1.0))
    ]
    return jl.counting(*(column[0] if len(column) == 1 else column for column in columns))


def _adjusted(model: Any, options: Options) -> Any:
    values = {
        name: number(value, "--set") for name, value in pairs(options["set_"], "--set").items()
    }
    return model.freeze(*options["freeze"]).set(values)


def _one(values: Any, option: str) -> Any:
    if len(values) > 1:
        raise JaxlimitsError(f"give one {option}; the scan command takes several")
    return values[0] if values else None


def _from_files(paths: list[str], options: Options, mass: float | None) -> Any:
    keywords = pairs(options["keyword"], "--keyword")
    if len(paths) == 1:
        if options["rename"]:
            raise JaxlimitsError("--rename applies to a combination of several files")
        chosen = {key: _one(options[key], f"--{key}") for key in ("patch", "point")}
        return jl.load(
            paths[0],
            **chosen,
            poi=options["poi"],
            measurement=options["measurement"],
            mass=mass,
            keywords=keywords,
        )
    if len({Path(path).resolve() for path in paths}) < len(paths) and not options["patch"]:
        raise JaxlimitsError("a file is listed twice, which would count its data twice")
    workspaces = [i for i, path in enumerate(paths) if is_json(files.read(path))]
    chosen = {}
    for key in ("patch", "point"):
        if len(options[key]) not in (0, len(workspaces)):
            raise JaxlimitsError(
                f"give one --{key} for each of the {len(workspaces)} workspaces, in "
                "order; - stands for none"
            )
        chosen[key] = {
            i: value for i, value in zip(workspaces, options[key], strict=False) if value != "-"
        }
    stems = [Path(path).stem for path in paths]
    labels = [stem if stems.count(stem) == 1 else f"{stem}{i + 1}" for i, stem in enumerate(stems)]
    models = [
        jl.load(
            path,
            patch=chosen["patch"].get(i),
            point=chosen["point"].get(i),
            poi=options["poi"],
            measurement=options["measurement"],
        )
        if i in workspaces
        else jl.load(path, poi=options["poi"], mass=mass, keywords=keywords)
        for i, path in enumerate(paths)
    ]
    renames: list[dict[str, str]] = [{} for _ in paths]
    for key, new in pairs(options["rename"], "--rename").items():
        position, _, old = key.partition(":")
        if position not in [str(i + 1) for i in range(len(paths))] or not old:
            raise JaxlimitsError(
                f"--rename: expected N:OLD=NEW with N from 1 to {len(paths)}, not {key}={new}"
            )
        renames[int(position) - 1][old] = new
    return jl.combine(dict(zip(labels, models, strict=True)), rename=renames)


def model(options: Options) -> Any:
    counted = bool(options["observed"] or options["background"] or options["efficiency"])
    if bool(options["files"]) + counted + options["example"] != 1 or (
        counted and not options["observed"]
    ):
        raise JaxlimitsError(
            "give one model: files, or --observed with its background, or --example"
        )
    if options["files"]:
        mass = _one(numbers(options["mass"], "--mass"), "--mass")
        return _adjusted(_from_files(list(options["files"]), options, mass), options)
    for key in ("patch", "point", "poi", "measurement", "mass", "keyword", "rename"):
        if options[key]:
            raise JaxlimitsError(f"--{key} applies only to a model file")
    return _adjusted(
        jl.examples.higgs_combination() if options["example"] else _counting(options), options
    )


def scan_models(options: Options) -> dict[Any, Any]:
    """One model for each point of a patchset, each patch, each mass or each file."""
    paths, masses = list(options["files"]), numbers(options["mass"], "--mass")
    if not paths or options["observed"] or options["example"]:
        raise JaxlimitsError(
            "a scan needs a workspace with a patchset, a list of cards, or a card with masses"
        )
    patch = options["patch"]
    if patch and (len(paths) > 1 or masses):
        raise JaxlimitsError("a scan over patches takes one workspace, and no masses")
    models: list[tuple[Any, Any]]
    if len(patch) == 1 and isinstance(files.read(patch[0]).json(), dict):
        loaded = jl.load_patchset(
            paths[0],
            patch[0],
            points=options["point"] or None,
            poi=options["poi"],
            measurement=options["measurement"],
        )
        models = list(loaded.items())
    elif patch:
        models = [(Path(p).stem, _from_files(paths, options | {"patch": [p]}, None)) for p in patch]
    elif (
        len(masses) > 1 and len(paths) == len(masses) and not any("$MASS" in path for path in paths)
    ):
        models = [
            (mass, _from_files([path], options, mass))
            for path, mass in zip(paths, masses, strict=True)
        ]
    elif len(masses) > 1 and (len(paths) == 1 or all("$MASS" in path for path in paths)):
        models = [
            (m, _from_files([p.replace("$MASS", f"{m:.12g}") for p in paths], options, m))
            for m in masses
        ]
    elif len(masses) > 1:
        raise JaxlimitsError(
            f"{len(paths)} cards for {len(masses)} masses: give one card, or one for each mass"
        )
    else:
        models = [(path, _from_files([path], options, _one(masses, "--mass"))) for path in paths]
    if len(dict(models)) < len(models):
        raise JaxlimitsError("a point is listed twice")
    return {name: _adjusted(found, options) for name, found in models}


def cross_sections(path: str, names: Iterable[Any]) -> dict[Any, float]:
    """A CSV table of a point's name or mass and its cross section, with an optional header."""
    source = files.read(path)
    table: dict[Any, float] = {}
    rows = csv.reader(io.StringIO(source.text, newline=None), skipinitialspace=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row if cell.strip()]
            if not cells or cells[0].startswith("#"):
                continue
            place = f"{path}, line {rows.line_num}"
            separated = re.search(r"[;\t]\s*[\d.]", ",".join(cells))
            if (
                not table
                and not separated
                and not any(re.match(r"[-+]?\.?\d", c) for c in cells[1:])
            ):
                continue  # a title or a header
            if len(cells) != 2 or separated:
                raise JaxlimitsError(
                    f"{place}: expected POINT,CROSS_SECTION, with a comma between and a "
                    "decimal point"
                )
            key = patches.number_or_text(cells[0])
            if key in table:
                raise JaxlimitsError(f"{place}: {cells[0]} appears twice")
            table[key] = number(cells[1], place)
    except csv.Error as error:
        raise JaxlimitsError(f"{path}, line {rows.line_num}: {error}") from None
    for name in names:
        if patches.number_or_text(name) not in table:
            raise JaxlimitsError(f"{path} has no cross section for the point {name}")
    return {name: table[patches.number_or_text(name)] for name in names}


def prior(options: Options) -> Any:
    channels = options["acceptance_from"] or None
    if options["prior"] == "correlated":
        return jl.Correlated(options["gamma"], options["cutoff"], channels)
    if channels:
        raise JaxlimitsError("--acceptance-from applies only to the correlated prior")
    return jl.Uncorrelated(options["gamma"], options["cutoff"])
