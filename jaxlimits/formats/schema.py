"""A cursor into JSON that checks what it reads, and knows where it is.

pyhf's JSON Schema takes seconds on a published workspace and names no channel or sample.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics.arrays import Array


class Node:
    def __init__(self, value: Any, label: str, parent: "Node | None" = None) -> None:
        self.value, self.label, self.parent = value, label, parent

    @property
    def place(self) -> str:
        return f"{self.parent.place}, {self.label}" if self.parent else self.label

    def error(self, cause: str) -> JaxlimitsError:
        return JaxlimitsError(f"{self.place}: {cause}")

    def _expected(self, what: str) -> JaxlimitsError:
        return self.error(f"expected {what}, found {self.value!r:.60}")

    def fields(self, required: Collection[str], optional: Collection[str] | None = ()) -> "Node":
        """Check the keys of an object. With `optional=None`, any further key is allowed."""
        if not isinstance(self.value, dict):
            raise self._expected("an object")
        for key in required:
            if key not in self.value:
                raise self.error(f"{key!r} is missing")
        if optional is not None:
            for key in self.value:
                if key not in required and key not in optional:
                    raise self.error(
                        f"unknown field {key!r}; allowed: {', '.join([*required, *optional])}"
                    )
        return self

    def __contains__(self, key: str) -> bool:
        return key in self.value

    def __getitem__(self, key: str) -> "Node":
        return Node(self.value[key], key, self)

    def each(self, key: str, kind: str, allow_empty: bool = False) -> Iterator["Node"]:
        """The items of a list, labelled by their names."""
        items = self.value[key]
        if not isinstance(items, list) or not (items or allow_empty):
            raise self[key]._expected("a list" if allow_empty else "a list that is not empty")
        for i, item in enumerate(items):
            name = item.get("name") if isinstance(item, dict) else None
            yield Node(item, f"{kind} {name!r}" if isinstance(name, str) else f"{key}[{i}]", self)

    def named(self, key: str, kind: str, *fields: str) -> dict[str, "Node"]:
        """A list of objects with unique names, by name."""
        found: dict[str, Node] = {}
        for item in self.each(key, kind):
            if found.setdefault(item.fields(("name", *fields))["name"].text(), item) is not item:
                raise item.error("this name appears twice")
        return found

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self._expected("text")
        return self.value

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self._expected("true or false")
        return self.value

    def number(self) -> float:
        if not _is_number(self.value):
            raise self._expected("a finite number")
        return float(self.value)

    def numbers(self, size: int | None = None) -> Array:
        if not isinstance(self.value, list) or not self.value:
            raise self._expected("a list of numbers")
        for i, value in enumerate(self.value):
            if not _is_number(value):
                raise Node(value, f"item {i}", self)._expected("a finite number")
        if size is not None and len(self.value) != size:
            raise self.error(f"{len(self.value)} numbers where {size} are needed")
        return np.array(self.value, float)

    def intervals(self, size: int) -> list[tuple[float, float]]:
        if not isinstance(self.value, list) or len(self.value) != size:
            raise self._expected(f"{size} [lower, upper] pairs")
        for pair in self.value:
            valid = isinstance(pair, list) and len(pair) == 2
            if not (valid and all(_is_number(end) or end in (math.inf, -math.inf) for end in pair)):
                raise self._expected("[lower, upper] pairs")
            if pair[0] > pair[1]:
                raise self.error(f"the lower bound {pair[0]} is above the upper bound {pair[1]}")
        return [(float(lower), float(upper)) for lower, upper in self.value]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
