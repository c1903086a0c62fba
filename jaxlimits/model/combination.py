"""Several analyses as one model."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.model.base import set_name
from jaxlimits.model.model import Model
from jaxlimits.model.parameters import Correlation, Parameter


def combine(
    models: Sequence[Model] | Mapping[str, Model],
    *,
    rename: Sequence[Mapping[str, str]] | Mapping[str, Mapping[str, str]] | None = None,
) -> Model:
    """One model with all the channels. Nuisances of one name become one nuisance.

    `models` is a list, or a dict from labels. `rename` has one {old: new} for each model, by
    position or label, to tie or separate nuisances. All parameters of interest become the
    first one. A channel name used twice gains its model's label, and so do constrained
    per-bin parameters, which describe one analysis's own simulated samples.
    """
    if not isinstance(models, Mapping):
        models = {f"model{i + 1}": model for i, model in enumerate(models)}
    if not models or not all(isinstance(model, Model) for model in models.values()):
        raise JaxlimitsError("combine needs one or more binned models")
    renames = _renames(list(models), rename)
    poi = next(iter(models.values())).poi
    channel_names = [channel.name for model in models.values() for channel in model.channels]
    all_names = [name for model in models.values() for name in model.parameters]
    repeated_channels, repeated_names = _repeated(channel_names), _repeated(all_names)
    definitions: dict[str, tuple[str, Parameter]] = {}
    names: dict[str, dict[str, str]] = {}
    for label, model in models.items():
        names[label] = _new_names(label, model, renames[label], repeated_names)
        if (
            model.constraint is not None or not model.likelihood.linear
        ) and model.poi.name != poi.name:
            raise JaxlimitsError(f"{label}: {model.poi.name!r} is not a plain signal strength")
        for old, new in names[label].items():
            if new == poi.name:
                raise JaxlimitsError(
                    f"{label}: nuisance {old!r} has the name of the POI; rename it"
                )
            parameter = dataclasses.replace(model.parameters[old], name=new)
            if new in definitions:
                parameter = _merged(*definitions[new], label, parameter)
            definitions[new] = (label, parameter)

    channels, groups, notes, sources = [], {}, [], {}  # type: ignore[var-annotated]
    correlations: dict[tuple[str, ...], Correlation] = {}
    for label, model in models.items():
        part = _redefined(
            model, {old: definitions[new][1] for old, new in names[label].items()}, poi
        )
        for channel in part.channels:
            name = f"{label}/{channel.name}" if channel.name in repeated_channels else channel.name
            channels.append(dataclasses.replace(channel, name=name))
        for group, members in part.groups.items():
            groups[group] = [*groups.get(group, ()), *members]
        for correlation in part.correlations:
            key = tuple(p.name for p in correlation.parameters)
            if not np.allclose(
                correlations.setdefault(key, correlation).matrix, correlation.matrix
            ):
                raise JaxlimitsError(f"{label} correlates {', '.join(key)} in a different way")
        notes += [f"{label}: {note}" for note in model.notes]
        sources |= {f"{label}: {name}": digest for name, digest in model.sources.items()}
    shared = sorted(_repeated([new for part in names.values() for new in set(part.values())]))
    if len(models) > 1:
        listed = ", ".join(shared[:8]) + (", …" if len(shared) > 8 else "")
        notes.append(
            f"{len(shared)} nuisances are shared by name" + (f": {listed}" if shared else "")
        )
    combined = Model(
        channels,
        correlations=list(correlations.values()),
        groups=groups,
        poi=poi.name,
        parameters=[parameter for _, parameter in definitions.values()],
    )
    return combined.annotated(notes=tuple(notes), sources=sources)


def _redefined(model: Model, nuisances: dict[str, Parameter], poi: Parameter) -> Model:
    return model.substituted(lambda parameter: nuisances.get(parameter.name, poi))


def _repeated(names: list[str]) -> set[str]:
    values, counts = np.unique(names, return_counts=True)
    return set(values[counts > 1].tolist())


def _renames(
    labels: list[str], rename: Sequence[Mapping[str, str]] | Mapping[str, Mapping[str, str]] | None
) -> dict[str, Mapping[str, str]]:
    if rename is None or isinstance(rename, Mapping):
        for label in rename or ():
            if label not in labels:
                raise unknown_name("model label", label, labels)
        return {label: (rename or {}).get(label, {}) for label in labels}
    if len(rename) != len(labels):
        raise JaxlimitsError(f"rename has {len(rename)} entries for {len(labels)} models")
    return dict(zip(labels, rename, strict=True))


def _new_names(
    label: str, model: Model, rename: Mapping[str, str], repeated: set[str]
) -> dict[str, str]:
    names = {name: name for name in model.parameters}
    for name in model.per_bin & repeated:
        if not model.parameters[name].free:
            names[name] = f"{label}/{name}"
    for old, new in rename.items():
        members = [name for name in names if old in (name, set_name(name))]
        if not members:
            raise unknown_name(f"parameter in {label}", old, names)
        names |= {name: new + name[len(old) :] for name in members}
    return names


def _merged(first_label: str, first: Parameter, label: str, second: Parameter) -> Parameter:
    """One definition from two that differ at most in range; the narrower range holds."""
    if first.same_as(second):
        return first
    a, b = first.prior, second.prior
    if type(a) is type(b) and "lower" in vars(a) and first.fixed == second.fixed:
        bounds = {"lower": max(a.lower, b.lower), "upper": min(a.upper, b.upper)}
        if bounds["lower"] < bounds["upper"]:
            a, b = (dataclasses.replace(prior, **bounds) for prior in (a, b))  # type: ignore[type-var]
            if first.free:
                return Parameter(first.name, a)
            same_start = first.start == second.start or not first.fixed
            if same_start and np.allclose(jax.tree.leaves(a), jax.tree.leaves(b), 1e-9, 0):
                return dataclasses.replace(first, prior=a)
    states = [f"{p.prior!r}{f' fixed at {p.start:g}' if p.fixed else ''}" for p in (first, second)]
    raise JaxlimitsError(
        f"parameter {first.name!r} is {states[0]} in {first_label} but {states[1]} in {label}; "
        "rename it in one of them, or give both the same prior"
    )
