"""What a datacard says, before any histogram is read."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from jaxlimits.errors import JaxlimitsError

SHAPE_TYPES = ("shape", "shapeN", "shapeN2", "shapeU", "shape?", "shapeN?", "shapeN2?")
# The per-column types, and how many arguments come before the columns.
ROW_TYPES = {"lnN": 0, "lnU": 0, "gmN": 1, "gmM": 0, "trG": 0, "unif": 2} | dict.fromkeys(
    SHAPE_TYPES, 0
)

# One number, or the factors (down, up).
Effect: TypeAlias = float | tuple[float, float]


@dataclass(frozen=True)
class Line:
    path: Path
    number: int
    words: list[str]

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"

    def error(self, cause: str) -> JaxlimitsError:
        return JaxlimitsError(f"{self.place}: {cause}")

    def expect(self, least: int, most: float, form: str) -> None:
        if not least <= len(self.words) <= most:
            raise self.error(f"expected `{form}`")

    def number_from(self, word: str, what: str = "a number") -> float:
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if not abs(value) < 1e100 or "_" in word:
            raise self.error(f"expected {what}, found {word!r:.40}")
        return value

    def range_from(self, word: str) -> tuple[float, float]:
        ends = word[1:-1].split(",")
        if word[0] + word[-1] != "[]" or len(ends) != 2:
            raise self.error(f"expected a range such as [0,5], found {word!r:.40}")
        lower, upper = (self.number_from(end) for end in ends)
        if not lower < upper:
            raise self.error(f"the range {word} is empty")
        return lower, upper

    def effect_from(self, word: str, kind: str) -> Effect | None:
        """An entry of a nuisance row; None if it has no effect."""
        if not word.strip("-"):
            return None
        if "/" in word:
            if kind in SHAPE_TYPES and not kind.endswith("?"):
                raise self.error(
                    f"{kind} with the value {word}: this old shape syntax is not supported; "
                    "use templates, or lnN for a down/up pair"
                )
            if kind not in ("lnN", "lnU", *SHAPE_TYPES):
                raise self.error(f"{kind} cannot take the down/up value {word}")
            down, up = (self.number_from(part) for part in word.split("/", 1))
            if min(down, up) <= 0:
                raise self.error(f"both factors in {word} must be positive")
            return down, up
        value = self.number_from(word, "a number or -")
        if value < 0 and kind != "trG":
            raise self.error(f"a {kind} value cannot be negative, but is {word}")
        return None if value == 0 or (value == 1 and kind in ("lnN", "lnU")) else value


class Column(NamedTuple):
    channel: str
    process: str

    def __str__(self) -> str:
        return f"channel {self.channel!r}, process {self.process!r}"


@dataclass
class Row:
    """One nuisance row. Renamed shapes are still found under the names in `templates`."""

    name: str
    kind: str
    arguments: list[float]
    effects: dict[Column, Effect]
    line: Line
    templates: dict[Column, str] = field(default_factory=dict)


@dataclass
class Card:
    path: Path
    observed: dict[str, float]  # −1 stands for the data histogram's integral
    observation_line: Line
    rates: dict[Column, float]
    rate_line: Line
    signals: set[str]
    shapes: dict[Column, Line]
    rows: list[Row] = field(default_factory=list)
    directives: list[Line] = field(default_factory=list)  # param, rateParam, group and the like
    renamed: dict[str, str] = field(default_factory=dict)
    frozen: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def nuisance_name(word: str) -> str:
    name = word.removesuffix("[nofloat]")
    return f"theta{name}" if name[:1].isdigit() else name
