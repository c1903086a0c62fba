"""Giving the signal points of a scan one structure, so that they share compiled programs."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlimits.model.assembly import hard_normsys
from jaxlimits.model.channels import Channel, Morphing, Sample
from jaxlimits.model.model import Model
from jaxlimits.model.modifiers import BinShift, LnN, Modifier, NormSys, Shape

# Fewer nuisances than this may get quadrature, which extra ones would rule out.
_LEAST_NUISANCES = 4


def aligned(models: Sequence[Model]) -> list[Model]:
    """The same likelihoods, each with the others' samples and modifiers added at no effect."""
    first, sizes = models[0], [len(model.sampled) for model in models]
    alike = all(m.bins == first.bins and m.poi.name == first.poi.name for m in models)
    if len(models) < 2 or not alike or min(sizes) < _LEAST_NUISANCES:
        return list(models)
    donors: dict[tuple[str, Any], Sample] = {}
    variations: dict[tuple[str, Any], dict[Any, Modifier]] = {}
    for model in models:
        for channel in model.channels:
            for role, sample in _roles(channel, model).items():
                donors.setdefault((channel.name, role), sample)
                variations.setdefault((channel.name, role), {}).update(_variations(sample))
    padded = [_padded(model, donors, variations) for model in models]
    if any(len(model.sampled) > 1.3 * size + 5 for model, size in zip(padded, sizes, strict=True)):
        return list(models)
    hard = [hard_normsys([sample for _, sample in model.samples()]) for model in padded]
    if len({len(mask) for mask in hard}) > 1:
        return padded
    return [model.annotated(hard_pairs=np.any(hard, axis=0)) for model in padded]


def _roles(channel: Channel, model: Model) -> dict[Any, Sample]:
    """Backgrounds go by name. Signals go by position, since their names hold the masses."""
    signals = [sample for sample in channel.samples if sample.scales_with(model.poi.name)]
    return {s.name: s for s in channel.samples if s not in signals} | dict(enumerate(signals))


def _variations(sample: Sample) -> dict[Any, Modifier]:
    """The modifiers that can be given no effect."""
    found: dict[Any, Modifier] = {}
    seen: Counter[Any] = Counter()
    for modifier in sample.modifiers:
        if isinstance(modifier, LnN | NormSys | Shape) and not modifier.parameter.free:
            key = (type(modifier), modifier.parameter.name, modifier.down is None)
            seen[key] += 1
            found[*key, seen[key]] = modifier
    return found


def _neutral(modifier: Any, yields: Any) -> Modifier:
    if isinstance(modifier, BinShift):
        return dataclasses.replace(modifier, size=0 * yields)
    if not isinstance(modifier, LnN | NormSys | Shape):
        return modifier
    same = yields if isinstance(modifier, Shape) else 1.0
    return dataclasses.replace(modifier, up=same, down=None if modifier.down is None else same)


def _padded(
    model: Model,
    donors: dict[tuple[str, Any], Sample],
    variations: dict[tuple[str, Any], dict[Any, Modifier]],
) -> Model:
    known = {**model.parameters, model.poi.name: model.poi}
    channels = []
    for channel in model.channels:
        own, samples = _roles(channel, model), []
        for (name, role), donor in donors.items():
            if name != channel.name:
                continue
            zeros = 0 * donor.yields
            sample = own.get(role) or Sample(
                f"(absent {role})", zeros, [_neutral(m, zeros) for m in donor.modifiers], Morphing()
            )
            present = _variations(sample)
            listed = [
                present.get(k) or _neutral(m, sample.yields)
                for k, m in variations[name, role].items()
            ]
            taken = set(present.values())
            rest = [m for m in sample.modifiers if m not in taken]
            samples.append(dataclasses.replace(sample, modifiers=rest + listed))
        whole = dataclasses.replace(channel, samples=samples)
        channels.append(whole.substituted(lambda p: known.setdefault(p.name, p)))
    rebuilt = Model(
        channels,
        correlations=model.correlations,
        poi=model.poi.name,
        parameters=list(known.values()),
    )
    return rebuilt.annotated(
        notes=model.notes, sources=model.sources, coordinates=model.coordinates
    )
