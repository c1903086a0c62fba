"""A card's parameters: their priors, and the free factors and formulas on each column."""

import dataclasses
import math
from collections import defaultdict
from fnmatch import fnmatchcase

from jaxlimits.errors import JaxlimitsError
from jaxlimits.formats.datacard.card import Card, Column, Line, Row, nuisance_name
from jaxlimits.model.modifiers import Formula
from jaxlimits.model.parameters import Parameter
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Free, Gamma, SplitNormal, TruncatedNormal, Uniform

MAX_FORMULA_NESTING = 20
MAX_FORMULA_SIZE = 10_000

STANDARD = TruncatedNormal(0.0, 1.0, -7.0, 7.0)
_SHAPE = TruncatedNormal(0.0, 1.0, -4.0, 4.0)


class Definitions:
    """Every named parameter and formula of a card."""

    def __init__(self, card: Card, mass: float | None) -> None:
        self.card = card
        self.parameters: dict[str, Parameter] = {"r": Parameter("r", Free())}
        self.factors: dict[Column, list[Parameter | Formula]] = defaultdict(list)
        self._origins: dict[str, Line] = {}
        self._formula_lines: dict[str, Line] = {}
        self._formulas: dict[str, tuple[Formula, int]] = {}
        by_kind = defaultdict(list)
        for line in card.directives:
            by_kind[line.words[1]].append(line)
        for row in card.rows:
            if row.effects:
                self._define(row.name, _row_prior(row), row.line)
        for line in by_kind["param"]:
            self._define(self.name(line.words[0]), _param_prior(line), line)
        for line in by_kind["extArg"] + by_kind["rateParam"]:
            self._define_free(line)
        if mass is not None:
            self.parameters.setdefault("MH", Parameter("MH", Free(), mass, fixed=True))
        for line in by_kind["rateParam"]:
            factor = self._resolve(line.words[0], line, ())[0]
            for column in self._columns(line):
                if factor not in self.factors[column]:
                    self.factors[column].append(factor)
        for line in by_kind["flatParam"]:
            if self.name(line.words[0]) not in self.parameters:
                card.notes.append(f"{line.place}: flatParam {line.words[0]!r} names no parameter")

    def name(self, word: str) -> str:
        return self.card.renamed.get(word, nuisance_name(word))

    def _define(self, name: str, prior: Prior, line: Line) -> None:
        if name in ("r", ""):
            raise line.error("a nuisance needs a name other than r, the parameter of interest")
        first = self._origins.setdefault(name, line)
        new = Parameter(name, prior)
        if not self.parameters.setdefault(name, new).same_as(new):
            raise line.error(f"{name!r} has another type or range in line {first.number}")

    def _define_free(self, line: Line) -> None:
        name, external = self.name(line.words[0]), line.words[1] == "extArg"
        if external:
            line.expect(3, 4, "NAME extArg VALUE [LOW,HIGH]")
        else:
            line.expect(
                5,
                6,
                "NAME rateParam CHANNEL PROCESS VALUE [LOW,HIGH], without spaces in a "
                "formula or range",
            )
        value, bracket = (*line.words[2 if external else 4 :], "")[:2]
        if ".root" in value and ":" in value:
            raise line.error(f"{value} imports from a RooWorkspace, which is not supported")
        if name in self.parameters or name in self._formula_lines:
            return
        if bracket and not bracket.startswith("[") and not external:
            self._formula_lines[name] = line
            return
        start = line.number_from(value, "a starting value, or a formula and its arguments")
        constant = bracket == "[const]"
        bounds = (-math.inf if external or start < 0 else 0.0), math.inf
        if bracket and not constant:
            bounds = line.range_from(bracket)
            if not bounds[0] <= start <= bounds[1]:
                raise line.error(f"the starting value {value} is outside {bracket}")
        self.parameters[name] = Parameter(name, Free(*bounds, typical=start), start, constant)

    def _resolve(
        self, word: str, user: Line, open_: tuple[str, ...]
    ) -> tuple[Parameter | Formula, int]:
        """The parameter or formula of this name, and how many names it expands to."""
        name = self.name(word)
        if name in self.parameters:
            return self.parameters[name], 1
        if name not in self._formula_lines:
            raise user.error(f"the formula uses {word!r}, which is not defined")
        if name in open_ or len(open_) >= MAX_FORMULA_NESTING:
            raise user.error(
                f"{word!r} depends on itself, or on over {MAX_FORMULA_NESTING} formulas in turn"
            )
        if name not in self._formulas:
            line = self._formula_lines[name]
            parts = [self._resolve(a, line, (*open_, name)) for a in line.words[5].split(",")]
            size = 1 + sum(size for _, size in parts)
            if size > MAX_FORMULA_SIZE:
                raise line.error(f"the formula expands to more than {MAX_FORMULA_SIZE:,} terms")
            try:
                self._formulas[name] = Formula(line.words[4], [p for p, _ in parts], name), size
            except JaxlimitsError as error:
                raise line.error(str(error)) from None
        return self._formulas[name]

    def _columns(self, line: Line) -> list[Column]:
        channel, process = line.words[2:4]
        same = fnmatchcase if "*" in channel + process else str.__eq__
        columns = [
            c for c in self.card.rates if same(c.channel, channel) and same(c.process, process)
        ]
        if not columns:
            raise line.error(f"no column matches channel {channel!r}, process {process!r}")
        return columns

    def groups(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        idle = {row.name for row in self.card.rows} | self._formula_lines.keys()
        for line in (line for line in self.card.directives if line.words[1] == "group"):
            name, _, operator, *members = (*line.words, "")[: max(3, len(line.words))]
            if operator not in ("=", "+=") or not members:
                raise line.error("expected `NAME group = MEMBERS` or `NAME group += MEMBERS`")
            if (operator == "=") == (name in groups):
                raise line.error(f"group {name!r} must be defined once with =, before any +=")
            for member in map(self.name, members):
                if member == "r" or (member not in self.parameters and member not in idle):
                    raise line.error(f"{member!r} in group {name!r} is not a nuisance")
            known = [m for m in map(self.name, members) if m in self.parameters]
            groups[name] = groups.get(name, []) + known
        return groups


def _row_prior(row: Row) -> Prior:
    values = [value for value in row.effects.values() if isinstance(value, float)]
    if row.kind in ("lnU", "shapeU"):
        return Uniform(-1.0, 1.0)
    if row.kind == "unif":
        if not row.arguments[0] < row.arguments[1]:
            raise row.line.error("the range of a unif row is empty")
        return Uniform(*row.arguments)
    if row.kind == "gmN":
        if row.arguments[0] < 0 or row.arguments[0] % 1:
            raise row.line.error(f"gmN needs a whole number of events, not {row.arguments[0]:g}")
        return Gamma.from_count(row.arguments[0])
    if row.kind == "gmM":
        if len(set(values)) > 1:
            raise row.line.error("all values in a gmM row must be equal")
        return Gamma(1.0, values[0], max(0.01, 1 - 5 * values[0]), 1 + 5 * values[0])
    if row.kind == "trG":
        lower = max([-7.0, *(-1 / value for value in values if value > 0)])
        upper = min([7.0, *(-1 / value for value in values if value < 0)])
        return dataclasses.replace(STANDARD, lower=lower, upper=upper)
    return _SHAPE if row.kind == "shape" else STANDARD


def _param_prior(line: Line) -> Prior:
    line.expect(4, 5, "NAME param MEAN WIDTH [LOW,HIGH], without spaces in the range")
    mean, width = line.number_from(line.words[2]), line.words[3]
    if "/" in width:
        below, above = (line.number_from(part) for part in width.split("/", 1))
        below = -below
    else:
        below = above = line.number_from(width)
    if min(below, above) <= 0:
        raise line.error(f"the width must be positive, or of the form -0.1/+0.2, not {width}")
    default = mean - 4 * below, mean + 4 * above
    bounds = line.range_from(line.words[4]) if len(line.words) == 5 else default
    if below == above:
        return TruncatedNormal(mean, above, *bounds)
    return SplitNormal(mean, below, above, *bounds)
