"""autoMCStats: parameters for the statistical errors of the templates (Barlow–Beeston lite)."""

import dataclasses
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from jaxlimits.formats.datacard.card import Card
from jaxlimits.formats.datacard.parameters import STANDARD
from jaxlimits.model import formula
from jaxlimits.model.channels import Channel, Sample
from jaxlimits.model.modifiers import BinShift, Factor, Formula, PerBin
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import double_precision
from jaxlimits.priors.base import FLOOR
from jaxlimits.priors.families import Gamma


class Settings(NamedTuple):
    threshold: float
    include_signal: bool
    split_normalisation: bool


def settings(card: Card) -> dict[str, Settings]:
    chosen: dict[str, Settings] = {}
    for line in (line for line in card.directives if line.words[1] == "autoMCStats"):
        line.expect(3, 5, "CHANNEL autoMCStats THRESHOLD [INCLUDE_SIGNAL] [HIST_MODE]")
        given = [line.number_from(word) for word in line.words[2:]]
        threshold, signal, mode = given + [0, 0, 1][len(given) :]
        if signal not in (0, 1) or mode not in (1, 2):
            raise line.error("include-signal must be 0 or 1, and hist-mode 1 or 2")
        pattern = line.words[0]
        channels = [c for c in card.observed if c == pattern or fnmatchcase(c, pattern)]
        if not channels:
            raise line.error(f"no channel matches {pattern!r}")
        chosen |= dict.fromkeys(channels, Settings(threshold, signal == 1, mode == 1))
    return chosen


@double_precision
def _at_start(part: Parameter | Formula) -> float:
    if isinstance(part, Parameter):
        return float(part.start)
    return float(formula.evaluate(part.expression, [_at_start(a) for a in part.arguments]))


def _starting_factor(sample: Sample) -> float:
    factors = [
        m.offset + m.slope * m.parameter.start for m in sample.modifiers if isinstance(m, Factor)
    ]
    return float(
        np.prod(factors + [_at_start(m) for m in sample.modifiers if isinstance(m, Formula)])
    )


def add_parameters(channel: Channel, signals: set[str], options: Settings) -> Channel:
    """One normal for each well-filled bin, and one parameter for each process in the others."""
    if options.threshold < 0:
        return dataclasses.replace(channel, floor=FLOOR)
    content, variance = np.zeros((2, channel.observed.size))
    for sample in channel.samples:
        if options.include_signal or sample.name not in signals:
            factor = _starting_factor(sample)
            content += factor * np.maximum(sample.yields, FLOOR)
            variance += (factor * sample.errors) ** 2
    uncertain = variance > 0
    filled = np.floor(content**2 / np.where(uncertain, variance, 1) + 0.5) > options.threshold
    names = [f"prop_bin{channel.name}_bin{j}" for j in range(len(content))]
    pooled = [
        Parameter(n, STANDARD) if use else None
        for n, use in zip(names, uncertain & filled, strict=True)
    ]
    sparse = np.flatnonzero(uncertain & ~filled).tolist()
    samples = [_per_process(s, names, sparse, options.threshold) for s in channel.samples]
    return dataclasses.replace(channel, samples=samples, pooled=pooled, floor=FLOOR)


def _per_process(sample: Sample, names: list[str], bins: list[int], threshold: float) -> Sample:
    poisson: list[Parameter | None] = [None] * len(names)
    normal: list[Parameter | None] = [None] * len(names)
    slope = np.ones(len(names))
    for j in bins:
        content, error, name = sample.yields[j], sample.errors[j], f"{names[j]}_{sample.name}"
        if error == 0 or content < 0:
            continue
        events = np.floor((content / error) ** 2 + 0.5)
        if content >= 0.999 * error and events <= threshold:
            poisson[j], slope[j] = Parameter(name, Gamma.from_count(events), events), 1 / events
        else:
            normal[j] = Parameter(name, STANDARD)
    added = [
        m for m in (PerBin(poisson, slope), BinShift(normal, sample.errors)) if any(m.parameters)
    ]
    return dataclasses.replace(sample, modifiers=(*sample.modifiers, *added)) if added else sample
