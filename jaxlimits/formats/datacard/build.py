"""The model that a datacard means."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.formats.datacard import edits, mcstats
from jaxlimits.formats.datacard.card import SHAPE_TYPES, Card, Column, Effect, Row
from jaxlimits.formats.datacard.parameters import Definitions
from jaxlimits.formats.datacard.parse import parse
from jaxlimits.formats.datacard.templates import Histogram, MissingHistogram, Templates
from jaxlimits.formats.files import Source
from jaxlimits.model.channels import Channel, Morphing, Sample
from jaxlimits.model.model import Model
from jaxlimits.model.modifiers import Factor, LnN, Modifier, Shape
from jaxlimits.numerics.arrays import Array, real, require
from jaxlimits.priors.base import FLOOR


def read_datacard(
    source: Source, mass: float | None, poi: str | None, keywords: Mapping[str, str]
) -> Model:
    if mass is not None:
        require(abs(real(mass, "mass")) < math.inf, f"mass must be finite, not {mass}")
    card = parse(source)
    definitions = Definitions(card, mass)
    with Templates(card, mass, keywords) as templates:
        builder = _Builder(card, definitions, templates)
        channels = [builder.channel(name) for name in card.observed]
    if not any(sample.name in card.signals for c in channels for sample in c.samples):
        raise card.rate_line.error("there is no signal: every signal rate is zero")
    if poi is not None and poi not in definitions.parameters:
        raise unknown_name(f"parameter of interest in {card.path}", poi, definitions.parameters)
    parameters = [p for name, p in definitions.parameters.items() if name != "MH" or not p.fixed]
    model = Model(channels, poi=poi or "r", parameters=parameters)
    groups = {name: tuple(members) for name, members in definitions.groups().items()}
    if builder.statistics:
        groups["autoMCStats"] = tuple(name for name in model.parameters if name in model.per_bin)
    frozen = _frozen(card, model)
    if model.poi.name != "r":
        frozen.add("r")
        card.notes.append(f"r is held at 1, since {poi!r} is the parameter of interest")
    sources = {source.path.name: source.digest} | templates.digests
    if mass is not None:
        sources["mass"] = f"{mass:g}"
        model = model.annotated(coordinates={"mass": float(mass)})
    return model.annotated(groups=groups, notes=tuple(card.notes), sources=sources).freeze(*frozen)


def _frozen(card: Card, model: Model) -> set[str]:
    frozen = set()
    for line in card.frozen:
        names = edits.matching(line, line.words[3], model.parameters)
        idle = edits.matching(line, line.words[3], (row.name for row in card.rows))
        if not names and not idle and len(line.words) == 4:
            raise line.error(f"no parameter matches {line.words[3]!r}")
        frozen |= names
    return frozen


class _Builder:
    def __init__(self, card: Card, definitions: Definitions, templates: Templates) -> None:
        self.card, self.definitions, self.templates = card, definitions, templates
        self.statistics = mcstats.settings(card)
        self.rows: dict[Column, list[Row]] = defaultdict(list)
        for row in card.rows:
            for column in row.effects:
                self.rows[column].append(row)
        self.columns: dict[str, list[Column]] = defaultdict(list)
        for column, rate in card.rates.items():
            if rate != 0 or any(row.kind == "gmN" for row in self.rows[column]):
                self.columns[column.channel].append(column)

    def channel(self, name: str) -> Channel:
        samples = list(filter(None, map(self.sample, self.columns[name])))
        if not samples:
            raise self.card.rate_line.error(f"every rate in channel {name!r} is zero")
        observed = self.observed(name)
        for sample in samples:
            if sample.yields.size != observed.size:
                raise self.card.rate_line.error(
                    f"{Column(name, sample.name)} has {sample.yields.size} bins, the data "
                    f"{observed.size}"
                )
        channel = Channel(name, observed, samples)
        expected = sum(np.abs(sample.yields) for sample in samples)
        if observed.size > 1 and (stray := np.flatnonzero((expected == 0) & (observed > 0))).size:
            self.card.notes.append(
                f"channel {name!r}, bin {stray[0]}: events are observed where every template is "
                "empty; Combine's floor of 1e-9 applies"
            )
        if name in self.statistics and all(sample.errors is not None for sample in samples):
            return mcstats.add_parameters(channel, self.card.signals, self.statistics[name])
        if name in self.statistics:
            self.card.notes.append(f"autoMCStats does not act on the counting channel {name!r}")
        return channel

    def observed(self, name: str) -> Array:
        stated, line = self.card.observed[name], self.card.observation_line
        column = Column(name, "data_obs")
        counting = not any(map(self.templates.line_for, self.columns[name]))
        if counting and stated >= 0:
            return np.array([stated])
        if not self.templates.line_for(column):
            raise line.error(f"channel {name!r} needs an observed count, or a data_obs histogram")
        data = self.templates.read(column)
        if data.contents.min() < 0:
            raise line.error(f"{data.name} has negative counts in bin {data.contents.argmin()}")
        if stated >= 0 and abs(data.contents.sum() - stated) > 0.005 * stated:
            raise line.error(
                f"channel {name!r} has observation {stated:g}, but {data.name} holds "
                f"{data.contents.sum():g}"
            )
        return data.contents

    def sample(self, column: Column) -> Sample | None:
        rate, line = self.card.rates[column], self.card.rate_line
        nominal = self.templates.read(column) if self.templates.line_for(column) else None
        if nominal is None and rate == -1:
            raise line.error(f"{column} has rate -1, but no template to take it from")
        if nominal is not None:
            integral = nominal.contents.sum()
            if integral == 0 and rate == -1:
                self.card.notes.append(f"{column} is left out: {nominal.name} is empty")
                return None
            if integral <= 0 or (rate != -1 and abs(integral - rate) > 0.01 * max(1, rate)):
                raise line.error(
                    f"{column} has rate {rate:g}, but {nominal.name} holds {integral:g}"
                )
            if nominal.contents.min() < 0:
                self.card.notes.append(f"{nominal.name} has negative bins, floored as in Combine")
            if rate == -1 or column.channel in self.statistics:
                rate = integral
        modifiers: list[Any] = list(self.definitions.factors[column])
        if column.process in self.card.signals:
            modifiers.append(self.definitions.parameters["r"])
        variations = []
        for row in self.rows[column]:
            if row.kind in SHAPE_TYPES and (pair := self.variations(row, column, nominal)):
                variations.append((row, *pair))
            else:
                modifiers.append(self.factor(row, row.effects[column], rate, column))
        if nominal is None:
            return Sample(column.process, 1.0 if self.sideband(column) else rate, modifiers)
        return self.template_sample(column, nominal, rate, modifiers, variations)

    def sideband(self, column: Column) -> bool:
        """Whether a gmN row replaces the column's rate."""
        rows = [row for row in self.rows[column] if row.kind == "gmN"]
        if len(rows) > 1:
            raise rows[1].line.error(f"{column} already has a gmN in line {rows[0].line.number}")
        return bool(rows)

    def factor(self, row: Row, effect: Effect, rate: float, column: Column) -> Modifier:
        parameter = self.definitions.parameters[row.name]
        if isinstance(effect, tuple):
            return LnN(parameter, effect[1], effect[0])
        if row.kind == "gmN":
            product = effect * row.arguments[0]
            if abs(product - rate) > max(0.05 * max(rate, 1), effect):
                raise row.line.error(f"{column} has rate {rate:g}, but this gmN gives {product:g}")
            return Factor(parameter, effect)
        if row.kind == "gmM":
            return Factor(parameter)
        return (
            Factor(parameter, effect, 1.0)
            if row.kind in ("trG", "unif")
            else LnN(parameter, effect)
        )

    def variations(
        self, row: Row, column: Column, nominal: Histogram | None
    ) -> tuple[Array, Array] | None:
        """The Up and Down templates, or None where a `shape?` entry is a plain lnN."""
        may_be_absent = row.kind.endswith("?")
        if nominal is None:
            if may_be_absent:
                return None
            raise row.line.error(f"{row.name!r} is a {row.kind}, but {column} has no template")
        name = row.templates.get(column, row.name)
        try:
            up = self.templates.read(column, f"{name}Up")
        except MissingHistogram as error:
            if may_be_absent:
                return None
            raise JaxlimitsError(f"{error}, as line {row.line.number} requires") from None
        down = self.templates.read(column, f"{name}Down")
        if isinstance(row.effects[column], tuple):
            raise row.line.error(
                f"{column} has templates for {name!r}, so its value must be one number"
            )
        for side in (up, down):
            if side.contents.size != nominal.contents.size or side.contents.sum() <= 0:
                raise row.line.error(
                    f"{side.name} must have {nominal.contents.size} bins and a positive sum, "
                    f"not {side.contents.size} and {side.contents.sum():g}"
                )
        return up.contents, down.contents

    def template_sample(
        self,
        column: Column,
        nominal: Histogram,
        rate: float,
        modifiers: list[Any],
        variations: list[tuple[Row, Array, Array]],
    ) -> Sample:
        integral = nominal.contents.sum()
        statistics = self.statistics.get(column.channel)
        size = 1.0 if self.sideband(column) else rate
        # Combine floors events under autoMCStats, and fractions of the total otherwise.
        floor = FLOOR * size / (integral if statistics else 1.0)
        kinds = {"shapeN" in row.kind for row, _, _ in variations}
        if len(kinds) > 1:
            raise variations[-1][0].line.error(f"{column} mixes shape and shapeN")
        logarithmic = True in kinds
        scales: list[Any] = [row.effects[column] for row, _, _ in variations]
        for (row, up, down), scale in zip(variations, scales, strict=True):
            parameter = self.definitions.parameters[row.name]
            ratios = np.array([up.sum(), down.sum()]) / integral
            if statistics and not statistics.split_normalisation:
                ratios[:] = 1
            if np.abs(ratios - 1).max() >= 1e-3:
                if np.abs(scale * np.log(ratios)).max() > 13:
                    raise row.line.error(
                        f"{row.name!r} changes the yield of {column} by over 4e5 times"
                    )
                modifiers.append(LnN(parameter, *np.round(ratios**scale, 6)))
            up, down = (
                side * size / (integral * r) for side, r in zip((up, down), ratios, strict=True)
            )
            modifiers.append(Shape(parameter, up, down, scale, min(1.0, *scales)))
        morphing = Morphing(logarithmic, floor, None if statistics and not logarithmic else size)
        contents, errors = nominal.contents * size / integral, nominal.errors * size / integral
        return Sample(column.process, contents, modifiers, morphing, errors)
