"""Channels and samples: the description of a binned model (eq. 4.12)."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.model.modifiers import (
    BinShift,
    Factor,
    LnN,
    Modifier,
    NormSys,
    PerBin,
    Shape,
    substitute,
)
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import Array, assign, real, require, traced
from jaxlimits.priors.families import Free

# The parameter of interest of a model built in Python.
SIGMA = Parameter("sigma", Free())


def bin_contents(values: Any, what: str) -> Array:
    """A flat float64 array from a number, an array or a histogram with the UHI `values()`."""
    if hasattr(values, "axes") and callable(getattr(values, "values", None)):
        values = values.values()
    contents = real(values, what).reshape(-1)
    require(contents.size > 0, f"{what} must have at least one bin")
    if not traced(contents) and not np.isfinite(contents).all():
        position = int(np.argmin(np.isfinite(contents)))
        raise JaxlimitsError(f"{what}: bin {position} is {contents[position]}")
    return contents


@dataclass(frozen=True)
class Morphing:
    """What Combine does to a template around its shape shifts, in this order."""

    logarithmic: bool = False  # shifts act on the logarithm of each bin
    floor: float = -math.inf
    total: float | None = None  # the template is then scaled to this sum


@dataclass(frozen=True, eq=False)
class Sample:
    """One process in one channel: its nominal yield in each bin, and what modifies it.

    `errors` are the template's statistical errors, which a channel's `pooled` terms use.
    """

    name: str
    yields: Array
    modifiers: Sequence[Any] = ()
    morphing: Morphing = Morphing()
    errors: Array = None

    def __post_init__(self) -> None:
        where = f"sample {self.name!r}"
        yields = bin_contents(self.yields, f"{where}: yields")
        modifiers = tuple(_checked(modifier, yields.size, where) for modifier in self.modifiers)
        assign(self, yields=yields, modifiers=modifiers)

    def scales_with(self, name: str) -> bool:
        """Whether the yield is proportional to the named parameter."""
        return any(is_proportional(m) and m.parameter.name == name for m in self.modifiers)


def is_proportional(modifier: Modifier) -> bool:
    return isinstance(modifier, Factor) and not traced(modifier.offset) and modifier.offset == 0


def Signal(name: str, yields: Array, *modifiers: Modifier | Parameter) -> Sample:
    """A sample whose yields, given at unit signal strength, are multiplied by σ."""
    return Sample(name, yields, (SIGMA, *modifiers))


def Background(name: str, yields: Array, *modifiers: Modifier | Parameter) -> Sample:
    """A sample that does not depend on σ."""
    return Sample(name, yields, modifiers)


def _checked(modifier: Any, bins: int, where: str) -> Modifier:
    if isinstance(modifier, Parameter):
        return Factor(modifier)
    if not isinstance(modifier, Modifier):
        raise JaxlimitsError(f"{where}: {modifier!r:.60} is neither a parameter nor a modifier")
    if isinstance(modifier, PerBin | BinShift):
        if len(modifier.parameters) != bins:
            raise JaxlimitsError(f"{where}: {len(modifier.parameters)} parameters for {bins} bins")
    elif isinstance(modifier, Factor | LnN | NormSys | Shape):
        if not isinstance(modifier.parameter, Parameter):
            raise JaxlimitsError(f"{where}: {modifier.parameter!r:.60} is not a Parameter")
        return _with_numbers(modifier, bins, f"{where}, modifier {modifier.parameter.name!r}")
    return modifier


def _with_numbers(modifier: Factor | LnN | NormSys | Shape, bins: int, where: str) -> Modifier:
    numbers = {}
    for key in ("slope", "offset") if isinstance(modifier, Factor) else ("up", "down"):
        value, what = getattr(modifier, key), f"{where}: {key}"
        if value is None and key == "down" and not isinstance(modifier, NormSys):
            continue
        if isinstance(modifier, Shape):
            value = bin_contents(value, what)
            if value.size != bins:
                raise JaxlimitsError(f"{what} has {value.size} bins, the sample {bins}")
        else:
            value = real(value, what)
            least = -math.inf if isinstance(modifier, Factor) else 0
            if value.ndim or not (traced(value) or least < value < math.inf):
                kind = "a positive factor" if least == 0 else "one finite number"
                raise JaxlimitsError(f"{what} must be {kind}, not {value}")
        numbers[key] = value
    return type(modifier)(**(vars(modifier) | numbers))


@dataclass(frozen=True, eq=False)
class Channel:
    """Observed counts in some bins, and the samples expected there.

    `pooled` and `floor` express Combine's autoMCStats: bin j gains pooled[j]·√Σ(Cₚ·errorₚ)²,
    with Cₚ the factor on sample p, and its total is then raised to at least `floor`.
    """

    name: str
    observed: Array
    samples: Sequence[Sample]
    pooled: Sequence[Parameter | None] = ()
    floor: float = -math.inf

    def __post_init__(self) -> None:
        where = f"channel {self.name!r}"
        observed = bin_contents(self.observed, f"{where}: observed counts")
        if not traced(observed) and observed.min() < 0:
            position = int(np.argmin(observed))
            raise JaxlimitsError(f"{where}: bin {position} has {observed[position]:g} events")
        samples = tuple(self.samples)
        if not samples or not all(isinstance(sample, Sample) for sample in samples):
            raise JaxlimitsError(f"{where} needs a list of Signal and Background samples")
        refuse_repeats([sample.name for sample in samples], f"{where}: sample")
        for sample in samples:
            if sample.yields.size != observed.size:
                raise JaxlimitsError(
                    f"{where}, sample {sample.name!r}: {sample.yields.size} bins, "
                    f"but {observed.size} observed counts"
                )
        assign(self, observed=observed, samples=samples)

    def substituted(self, change: Callable[[Parameter], Parameter]) -> "Channel":
        """The same channel with change(parameter) in place of each parameter."""
        samples = [copy.copy(sample) for sample in self.samples]
        for sample in samples:
            assign(sample, modifiers=tuple(substitute(m, change) for m in sample.modifiers))
        return dataclasses.replace(
            self, samples=samples, pooled=[p and change(p) for p in self.pooled]
        )


def refuse_repeats(names: Sequence[str], kind: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise JaxlimitsError(f"{kind} {name!r} appears twice")
        seen.add(name)
