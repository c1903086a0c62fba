"""pyhf workspaces (HistFactory JSON, schema 1.0.0), with pyhf's default interpolation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.formats.schema import Node
from jaxlimits.model.channels import Channel, Sample
from jaxlimits.model.model import Model, refuse_size
from jaxlimits.model.modifiers import Factor, Modifier, NormSys, PerBin, Shape
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Free, Gamma, TruncatedNormal

_TYPES = ("histosys", "lumi", "normfactor", "normsys", "shapefactor", "shapesys", "staterror")
_PER_BIN = ("shapefactor", "shapesys", "staterror")
_SETTINGS = {
    "alpha": ("auxdata",),
    "lumi": ("auxdata", "sigmas"),
    "staterror": ("auxdata", "sigmas"),
    "shapesys": ("auxdata", "factors"),
}


@dataclass
class _ParameterSet:
    """What the modifiers of one name say about the parameters behind it."""

    kind: str
    first_use: Node
    size: int = 0
    offsets: dict[str, int] = field(default_factory=dict)  # of each channel, for staterror
    uses: list[tuple[int, Array, Array]] = field(default_factory=list)  # offset, nominal, errors

    def relative_errors(self) -> Array:
        """√Σσ² ÷ Σ nominal for each component, and 0 where that is undefined."""
        nominal, variance = np.zeros((2, self.size))
        for offset, yields, errors in self.uses:
            nominal[offset : offset + len(yields)] += yields
            usable = errors if self.kind == "staterror" else np.maximum(errors, 0)
            variance[offset : offset + len(yields)] += usable**2
        return np.sqrt(variance) / np.where(nominal > 0, nominal, np.inf)


@dataclass
class _RawSample:
    name: str
    yields: Array
    modifiers: list[tuple[str, str, Any]]  # name, type, checked data


def read_workspace(root: Node, poi: str | None = None, measurement: str | None = None) -> Model:
    if isinstance(root.value, list) or (isinstance(root.value, dict) and "patches" in root):
        raise root.error("this is a patch, not a workspace; give it with --patch")
    root.fields(("channels", "observations", "measurements", "version"))
    if root["version"].text() != "1.0.0":
        raise root["version"].error(f"only schema 1.0.0 is supported, not {root.value['version']}")
    notes: list[str] = []
    config = _measurement(root, measurement, notes)
    observations = root.named("observations", "observation", "data")
    sets: dict[str, _ParameterSet] = {}
    raw: dict[str, tuple[Array, list[_RawSample]]] = {}
    bins = entries = 0
    for name, channel in sorted(root.named("channels", "channel", "samples").items()):
        if name not in observations:
            raise channel.error("there is no observation of this name")
        counts = observations[name]["data"].numbers()
        if counts.min() < 0:
            raise observations[name].error(f"bin {counts.argmin()} has {counts.min():g} events")
        samples = sorted(channel.named("samples", "sample", "data", "modifiers").items())
        bins, entries = bins + len(counts), entries + len(counts) * len(samples)
        refuse_size(bins, entries)
        raw[name] = counts, [_read_sample(node, name, len(counts), sets) for _, node in samples]

    settings: dict[str, Node] = {}
    for entry in config.each("parameters", "parameter", allow_empty=True):
        entry.fields(("name",), ("inits", "bounds", "auxdata", "factors", "sigmas", "fixed"))
        if settings.setdefault(entry["name"].text(), entry) is not entry:
            raise entry.error("this parameter has two entries")
    poi = _parameter_of_interest(root, config, poi, sets)
    parameters = {
        name: _parameters(name, found, settings.get(name), name == poi, notes)
        for name, found in sets.items()
    }
    channels = [
        Channel(name, counts, [_sample(sample, name, sets, parameters) for sample in samples])
        for name, (counts, samples) in raw.items()
    ]
    everything = [parameter for components in parameters.values() for parameter in components]
    model = Model(channels, poi=parameters[poi][0].name, parameters=everything)
    return model.annotated(notes=tuple(notes))


def _measurement(root: Node, name: str | None, notes: list[str]) -> Node:
    measurements = root.named("measurements", "measurement", "config")
    if name is None:
        name = next(iter(measurements))
        if len(measurements) > 1:
            notes.append(f"using the first of {len(measurements)} measurements, {name!r}")
    if name not in measurements:
        raise unknown_name(f"measurement in {root.place}", name, measurements)
    return measurements[name]["config"].fields(("poi", "parameters"))


def _parameter_of_interest(
    root: Node, config: Node, poi: str | None, sets: dict[str, _ParameterSet]
) -> str:
    if poi is None:
        poi = config["poi"].text()
        if not poi:
            raise config.error("it names no parameter of interest; choose one with --poi")
        if poi not in sets:
            raise config.error(
                f"no sample uses the parameter of interest {poi!r}, so there is no signal. "
                "If this is a background-only file, add a signal with --patch"
            )
    if poi not in sets:
        raise unknown_name(f"parameter of interest in {root.place}", poi, sets)
    if sets[poi].size != 1:
        raise root.error(f"the parameter of interest {poi!r} has {sets[poi].size} components")
    return poi


def _read_sample(node: Node, channel: str, bins: int, sets: dict[str, _ParameterSet]) -> _RawSample:
    yields = node["data"].numbers()
    if len(yields) != bins:
        raise node.error(f"{len(yields)} bins, but the channel's observation has {bins}")
    modifiers: dict[tuple[str, str], Any] = {}
    for modifier in node.each("modifiers", "modifier", allow_empty=True):
        modifier.fields(("name", "type", "data"))
        name, kind = modifier["name"].text(), modifier["type"].text()
        if kind not in _TYPES:
            raise modifier.error(f"unknown type {kind!r}; supported: {', '.join(_TYPES)}")
        if (name, kind) in modifiers:
            raise modifier.error(f"this {kind} appears twice on the sample")
        if not name or (kind == "lumi" and name != "lumi"):
            raise modifier.error("a modifier needs a name, and a lumi modifier the name 'lumi'")
        data = modifiers[name, kind] = _modifier_data(modifier, kind, bins)
        family = "alpha" if kind in ("normsys", "histosys") else kind
        found = sets.get(name) or sets.setdefault(name, _ParameterSet(family, modifier))
        _register(found, modifier, family, channel, yields, data)
    return _RawSample(node.value["name"], yields, [(*key, data) for key, data in modifiers.items()])


def _modifier_data(modifier: Node, kind: str, bins: int) -> Any:
    data = modifier["data"]
    if kind == "normsys":
        factors = data.fields(("hi", "lo"))["hi"].number(), data["lo"].number()
        if min(factors) <= 0:
            raise modifier.error(f"normsys factors must be positive, not hi, lo = {factors}")
        return factors
    if kind == "histosys":
        data.fields(("hi_data", "lo_data"))
        return data["hi_data"].numbers(bins), data["lo_data"].numbers(bins)
    if kind in ("shapesys", "staterror"):
        return data.numbers(bins)
    if data.value is not None:
        raise data.error(f"must be null for a {kind}")
    return None


def _register(
    found: _ParameterSet, modifier: Node, kind: str, channel: str, yields: Array, data: Any
) -> None:
    if found.kind != kind or (kind == "shapesys" and found.size):
        cause = "a shapesys cannot be shared" if found.kind == kind else "their types cannot share"
        raise modifier.error(f"the name is also used at {found.first_use.place}, and {cause}")
    if kind == "staterror":
        if channel not in found.offsets:
            found.offsets[channel] = found.size
            found.size += len(yields)
    elif kind == "shapefactor" and found.size not in (0, len(yields)):
        raise modifier.error(f"{len(yields)} bins here, {found.size} at {found.first_use.place}")
    else:
        found.size = len(yields) if kind in _PER_BIN else 1
    if kind in ("shapesys", "staterror"):
        found.uses.append((found.offsets.get(channel, 0), yields, data))


def _parameters(
    name: str, found: _ParameterSet, entry: Node | None, is_poi: bool, notes: list[str]
) -> list[Parameter]:
    kind, size = found.kind, found.size
    given = entry or Node({}, "settings", found.first_use)
    for key in ("auxdata", "sigmas", "factors"):
        if key in given and key not in _SETTINGS.get(kind, ()):
            raise given.error(f"{key!r} does not apply to this type of modifier")
    if kind == "lumi" and not all(key in given for key in ("auxdata", "sigmas")):
        raise given.error("lumi needs auxdata and sigmas in the measurement's parameters")

    def setting(key: str, default: Any) -> Array:
        return given[key].numbers(size) if key in given else default * np.ones(size)

    relative = found.relative_errors() if found.uses else np.ones(size)
    unconstrained = relative == 0
    relative[unconstrained] = 1.0
    rates = setting("factors", relative**-2)
    centres = setting("auxdata", {"alpha": 0.0, "shapesys": relative**-2}.get(kind, 1.0))
    widths = setting("sigmas", relative)
    starts = setting("inits", {"alpha": 0.0, "lumi": centres}.get(kind, 1.0))
    fixed = np.full(size, given["fixed"].flag()) if "fixed" in given else unconstrained
    if is_poi and fixed.any():
        notes.append(f"the measurement fixes {name!r}; as the parameter of interest it is freed")
    ranges = given["bounds"].intervals(size) if "bounds" in given and not is_poi else None
    parameters = []
    for i in range(size):
        bounds = ranges[i] if ranges else _default_bounds(kind, starts[i], is_poi)
        held = bool(fixed[i] and not is_poi)
        if not held and ranges and not bounds[0] <= starts[i] <= bounds[1] and "inits" in given:
            raise given.error(f"the initial value {starts[i]:g} is outside the bounds {bounds}")
        if bounds[0] == bounds[1]:
            held, starts[i], bounds = True, bounds[0], _default_bounds(kind, bounds[0], False)
        try:
            prior = _prior(kind, bounds, starts[i], centres[i], widths[i], rates[i], held)
        except JaxlimitsError as error:
            raise given.error(str(error)) from None
        start = starts[i] if held or is_poi else np.clip(starts[i], *bounds)
        parameters.append(
            Parameter(f"{name}[{i}]" if kind in _PER_BIN else name, prior, start, held)
        )
    return parameters


def _default_bounds(kind: str, start: float, is_poi: bool) -> tuple[float, float]:
    if kind == "alpha":
        return -5.0, 5.0
    if kind in ("shapesys", "staterror"):
        return 1e-10, 10.0
    return (-math.inf if start < 0 and not is_poi else 0.0), math.inf


def _prior(
    kind: str,
    bounds: Sequence[float],
    start: float,
    centre: float,
    width: float,
    rate: float,
    fixed: bool,
) -> Prior:
    if kind in ("normfactor", "shapefactor"):
        return Free(bounds[0], bounds[1], start)
    if kind == "shapesys":
        return Gamma.from_count(centre, rate, lower=max(bounds[0], 0.0), upper=bounds[1])
    return TruncatedNormal(centre, 1.0 if fixed and width == 0 else width, *bounds)


def _sample(
    raw: _RawSample,
    channel: str,
    sets: dict[str, _ParameterSet],
    parameters: dict[str, list[Parameter]],
) -> Sample:
    modifiers: list[Modifier] = []
    for name, kind, data in raw.modifiers:
        components = parameters[name]
        if kind in _PER_BIN:
            offset = sets[name].offsets.get(channel, 0)
            modifiers.append(PerBin(components[offset : offset + len(raw.yields)]))
        elif kind == "normsys":
            if data != (1.0, 1.0):
                modifiers.append(NormSys(components[0], *data))
        elif kind == "histosys":
            if (data[0] != raw.yields).any() or (data[1] != raw.yields).any():
                modifiers.append(Shape(components[0], *data))
        else:
            modifiers.append(Factor(components[0]))
    return Sample(raw.name, raw.yields, modifiers)
