"""The binned model that the builder and every reader produce."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.model.assembly import assemble, hard_normsys
from jaxlimits.model.base import BaseModel
from jaxlimits.model.binned import Binned
from jaxlimits.model.channels import SIGMA, Channel, Sample, is_proportional, refuse_repeats
from jaxlimits.model.modifiers import BinShift, Factor, Modifier, PerBin, parameters_of
from jaxlimits.model.parameters import Correlation, Parameter
from jaxlimits.model.space import POI
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, assign, double_precision, namespace, real, traced
from jaxlimits.priors.families import Free

MAX_BINS = 200_000
MAX_ENTRIES = 5_000_000
MAX_COUNT = 1e12

# The constant through which `Model.scaled` acts.
UNIT = Parameter("(unit)", Free(), 1.0, fixed=True)


class Model(BaseModel):
    """Poisson counts in any number of channels, bins and samples (eq. 4.12).

    Parameters are found in the samples; `parameters` adds any that none of them uses.
    """

    channels: tuple[Channel, ...]
    hard_pairs: Array = None  # the NormSys modifiers that the draft keeps exact, if prescribed
    _usage: dict[str, int | None]  # the one bin that a parameter acts on, or None for several

    def __init__(
        self,
        channels: Sequence[Channel],
        *,
        correlations: Sequence[Correlation] = (),
        groups: Mapping[str, Sequence[str]] | None = None,
        poi: str = SIGMA.name,
        parameters: Sequence[Parameter] = (),
    ) -> None:
        channels = tuple(channels)
        if not channels or not all(isinstance(channel, Channel) for channel in channels):
            raise JaxlimitsError("a model needs a list of one or more Channels")
        refuse_repeats([channel.name for channel in channels], "channel")
        refuse_size(
            sum(channel.observed.size for channel in channels),
            sum(channel.observed.size * len(channel.samples) for channel in channels),
        )
        assign(self, channels=channels)
        _refuse_huge_counts(self.observed)
        used: dict[Parameter, None] = {}
        usage: dict[str, int | None] = {}
        for parameter, position in self._uses():
            used[parameter] = None
            if usage.setdefault(parameter.name, position) != position:
                usage[parameter.name] = None
        self._define([*used, *parameters], correlations)
        if poi not in usage:
            if poi == SIGMA.name:
                raise JaxlimitsError("there is no signal: add a Signal sample to a channel")
            raise unknown_name("parameter of interest", poi, usage)
        nuisances = dict(self.parameters)
        assign(self, poi=nuisances.pop(poi), parameters=nuisances, _usage=usage)
        if any(p.name == poi for c in self.correlations for p in c.parameters):
            raise JaxlimitsError(f"the parameter of interest {poi!r} cannot be in a correlation")
        assign(self, groups={g: tuple(self.select(names)) for g, names in (groups or {}).items()})

    def _uses(self) -> Iterator[tuple[Parameter, int | None]]:
        for channel, bins in zip(self.channels, self.bins.values(), strict=True):
            alone = bins.start if channel.observed.size == 1 else None
            yield from ((p, bins.start + j) for j, p in enumerate(channel.pooled) if p)
            for modifier in (m for sample in channel.samples for m in sample.modifiers):
                if isinstance(modifier, PerBin | BinShift):
                    yield from ((p, bins.start + j) for j, p in enumerate(modifier.parameters) if p)
                else:
                    yield from ((p, alone) for p in parameters_of(modifier))

    @functools.cached_property
    def bins(self) -> dict[str, slice]:
        """Each channel's part of the list of all bins."""
        edges = np.cumsum([0] + [channel.observed.size for channel in self.channels]).tolist()
        return {c.name: slice(edges[i], edges[i + 1]) for i, c in enumerate(self.channels)}

    def in_channels(self, names: Sequence[str] | None) -> Array:
        """True for each bin of the named channels, or of all of them."""
        chosen = np.full(self.observed.size, names is None)
        for name in [names] if isinstance(names, str) else names or ():
            if name not in self.bins:
                raise unknown_name("channel", name, self.bins)
            chosen[self.bins[name]] = True
        return chosen

    def place(self, position: int) -> str:
        """A bin of the whole model, as a user would name it."""
        name, bins = next(item for item in self.bins.items() if position < item[1].stop)
        return f"channel {name!r}, bin {position - bins.start}"

    @functools.cached_property
    def observed(self) -> Array:
        counts = [channel.observed for channel in self.channels]
        return namespace(*counts).concatenate(counts)

    @functools.cached_property
    def bins_of_local(self) -> dict[str, int]:
        return {name: position for name, position in self._usage.items() if position is not None}

    @functools.cached_property
    def per_bin(self) -> frozenset[str]:
        """The names of the parameters that come one to a bin."""
        modifiers = [m for _, s in self.samples() for m in s.modifiers]
        sets = [m.parameters for m in modifiers if isinstance(m, PerBin | BinShift)]
        sets += [channel.pooled for channel in self.channels]
        return frozenset(p.name for parameters in sets for p in parameters if p)

    def _acts(self, name: str) -> bool:
        return name in self._usage

    def samples(self) -> Iterator[tuple[Channel, Sample]]:
        return ((channel, sample) for channel in self.channels for sample in channel.samples)

    @functools.cached_property
    def likelihood(self) -> Binned:
        sizes = [channel.observed.size for channel in self.channels]
        floor = np.repeat([channel.floor for channel in self.channels], sizes)
        signal = [any(s.scales_with(self.poi.name) for s in c.samples) for c in self.channels]
        return Binned(
            self._layout[0],
            assemble(self.channels, dict(self.rows), self.rows[POI] + 1, self.poi.name),
            self.observed,
            floor[:, None] if floor.max() > -math.inf else None,
            np.flatnonzero(np.repeat(signal, sizes)).astype(np.int32),
            linear=self._linear(),
        )

    @functools.cached_property
    def draft(self) -> Binned:
        size = self.rows[POI] + 1
        hard = (
            hard_normsys([s for _, s in self.samples()])
            if self.hard_pairs is None
            else self.hard_pairs
        )
        yields = assemble(self.channels, dict(self.rows), size, self.poi.name, hard)
        cushion = np.full((self.observed.size, 1), 1e-12)
        return dataclasses.replace(self.likelihood, yields=yields, cushion=cushion)

    def _linear(self) -> bool:
        """Whether σ only ever multiplies whole samples, once each."""

        def involves(modifier: Modifier) -> bool:
            return any(p.name == self.poi.name for p in parameters_of(modifier))

        uses = [[m for m in sample.modifiers if involves(m)] for _, sample in self.samples()]
        pooled = any(p and p.name == self.poi.name for c in self.channels for p in c.pooled)
        return not pooled and all(len(use) <= 1 and all(map(is_proportional, use)) for use in uses)

    @double_precision
    def yields(self, values: Mapping[str, Any] | None = None) -> dict[str, dict[str, Array]]:
        """Expected events as {channel: {sample: bins}}, at the starting values unless given."""
        entries = np.asarray(_entries(self.likelihood, self.vector(values or {})[:, None]))[:, 0]
        parts = iter(np.split(entries, np.cumsum([s.yields.size for _, s in self.samples()])))
        return {c.name: {sample.name: next(parts) for sample in c.samples} for c in self.channels}

    def rough_yields(self) -> Array:
        """Signal and background in each bin from the plain factors, with no compilation."""
        yields = self.likelihood.yields
        factors = [
            math.prod(
                m.offset + m.slope * m.parameter.start
                for m in s.modifiers
                if isinstance(m, Factor) and m.parameter.name != self.poi.name
            )
            for _, s in self.samples()
        ]
        entries = np.abs(yields.nominal * np.array(factors, float)[yields.sample])
        return np.bincount(yields.destination, entries, 2 * yields.bins).reshape(2, -1)

    def means(self, x: Array) -> Array:
        """Each bin's mean [bin, point], for arrays like `vector` side by side, σ last."""
        if traced(x, *jax.tree.leaves(self.likelihood)):
            return _means(self.likelihood, x)
        size = (
            1
            if x.shape[1] == 1
            else devices.batch_size(len(self.likelihood.yields.nominal), 64, 512)
        )
        with jax.enable_x64(True):
            return devices.in_batches(functools.partial(_means, self.likelihood), size, x)

    def asimov(self, signal: Array = 0.0) -> Self:
        """The same model, observing exactly what it expects at the starting values."""
        means = self.means(self.vector({self.poi.name: signal})[:, None])[:, 0]
        return self.with_observed(means)

    def with_observed(self, counts: Any) -> Self:
        """The same model with other counts: one array over all bins, or {channel: counts}."""
        if not isinstance(counts, Mapping):
            flat = real(counts, "observed counts").reshape(-1)
            if flat.size != self.observed.size:
                raise JaxlimitsError(f"{flat.size} counts for {self.observed.size} bins")
            counts = {name: flat[bins] for name, bins in self.bins.items()}
        self.in_channels(list(counts))
        channels = [
            dataclasses.replace(c, observed=counts[c.name]) if c.name in counts else c
            for c in self.channels
        ]
        model = copy.copy(self)
        del model.__dict__["observed"]
        assign(model, channels=tuple(channels))
        _refuse_huge_counts(model.observed)
        for name in {"likelihood", "draft"} & vars(self).keys():
            assign(model, **{name: dataclasses.replace(vars(self)[name], counts=model.observed)})
        return model

    def scaled(
        self,
        factor: Array,
        samples: Sequence[str] | None = None,
        channels: Sequence[str] | None = None,
    ) -> Self:
        """The same model with the yields of some samples and channels multiplied by a number.

        All samples means a change of luminosity. JAX can differentiate through the factor.
        """
        self.in_channels(channels)
        chosen = [samples] if isinstance(samples, str) else samples
        known = {sample.name for _, sample in self.samples()}
        for name in set(chosen or ()) - known:
            raise unknown_name("sample", name, sorted(known))
        scale = Factor(UNIT, factor)

        def changed(channel: Channel, sample: Sample) -> Sample:
            applies = self.in_channels(channels)[self.bins[channel.name].start]
            if applies and (chosen is None or sample.name in chosen):
                return dataclasses.replace(sample, modifiers=(*sample.modifiers, scale))
            return sample

        rescaled = [
            dataclasses.replace(c, samples=[changed(c, s) for s in c.samples])
            for c in self.channels
        ]
        parameters = list(self.parameters.values())
        model = type(self)(
            rescaled, correlations=self.correlations, poi=self.poi.name, parameters=parameters
        )
        return self._inherited_by(model, lambda p: p)

    def substituted(self, change: Callable[[Parameter], Parameter]) -> Self:
        change = functools.cache(change)
        model = type(self)(
            [channel.substituted(change) for channel in self.channels],
            correlations=self._correlations_under(change),
            poi=change(self.poi).name,
            parameters=[change(p) for p in self.parameters.values()],
        )
        return self._inherited_by(model, change)

    def __repr__(self) -> str:
        return (
            f"<Model: {len(self.channels)} channels, {self.observed.size} bins, "
            f"{len(self.sampled)} nuisances, parameter of interest {self.poi.name!r}>"
        )


def refuse_size(bins: int, entries: int) -> None:
    if bins > MAX_BINS or entries > MAX_ENTRIES:
        raise JaxlimitsError(
            f"the model has {bins:,} bins and {entries:,} (sample, bin) pairs; "
            f"the limits are {MAX_BINS:,} and {MAX_ENTRIES:,}"
        )


def _refuse_huge_counts(counts: Array) -> None:
    if not traced(counts) and counts.max() > MAX_COUNT:
        raise JaxlimitsError(f"a bin holds {counts.max():g} events; the limit is {MAX_COUNT:g}")


@jax.jit
def _entries(likelihood: Binned, x: Array) -> Array:
    return likelihood.yields.entries(x)[0]


@jax.jit
def _means(likelihood: Binned, x: Array) -> Array:
    return likelihood.slice(x.at[-1].set(1.0)).means(x[-1])
