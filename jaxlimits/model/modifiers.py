"""The ways in which a parameter can change a sample's yield."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from jaxlimits.model import formula
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import Array, assign


@dataclass(frozen=True, eq=False)
class Formula:
    """Multiplies the yield by a formula of parameters, written @0, @1, … or by name."""

    text: str
    arguments: Sequence["Parameter | Formula"]
    name: str = ""
    expression: formula.Expression = field(default=(), repr=False)

    def __post_init__(self) -> None:
        tree = self.expression or formula.parse(self.text, [a.name for a in self.arguments])
        assign(self, expression=tree, arguments=tuple(self.arguments))


@dataclass(frozen=True, eq=False)
class Factor:
    """Multiplies the yield by offset + slope·x. A bare parameter in a sample means Factor(x)."""

    parameter: Parameter
    slope: Array = 1.0
    offset: Array = 0.0


@dataclass(frozen=True, eq=False)
class LnN:
    """Multiplies the yield by `up` at x = +1 and `down` at x = −1, as Combine's lnN does.

    The factor is exp(x·[ln(up/down) + ln(up·down)·h(2x)]/2). Without `down` it is up^x.
    """

    parameter: Parameter
    up: Array
    down: Array = None


@dataclass(frozen=True, eq=False)
class NormSys:
    """Multiplies the yield by up^x above +1 and down^−x below −1, as pyhf's normsys does.

    A polynomial of degree six joins the two (interpolation code 4).
    """

    parameter: Parameter
    up: Array
    down: Array


@dataclass(frozen=True, eq=False)
class Shape:
    """Moves the template to `up` at x = +1 and `down` at x = −1 (eq. 4.2; pyhf's code4p).

    With D± the templates minus the nominal one and t = scale·x, the shift is
    (t/2)·[(D₊ − D₋) + (D₊ + D₋)·h(t/smoothing)]. Without `down` it is linear, t·D₊.
    """

    parameter: Parameter
    up: Array
    down: Array = None
    scale: float = 1.0
    smoothing: float = 1.0


@dataclass(frozen=True, eq=False)
class PerBin:
    """Multiplies each bin by slope·x with its own parameter x; None leaves a bin alone."""

    parameters: Sequence[Parameter | None]
    slope: Array = 1.0


@dataclass(frozen=True, eq=False)
class BinShift:
    """Adds size·x to each bin of the template, with its own parameter x or None."""

    parameters: Sequence[Parameter | None]
    size: Array


Modifier: TypeAlias = Formula | Factor | LnN | NormSys | Shape | PerBin | BinShift


def parameters_of(modifier: Modifier) -> Iterator[Parameter]:
    if isinstance(modifier, Formula):
        for argument in modifier.arguments:
            yield from parameters_of(argument) if isinstance(argument, Formula) else [argument]
    elif isinstance(modifier, PerBin | BinShift):
        yield from filter(None, modifier.parameters)
    else:
        yield modifier.parameter


def substitute(modifier: Modifier, change: Callable[[Parameter], Parameter]) -> Any:
    """The same modifier acting through change(parameter)."""
    if isinstance(modifier, Formula):
        arguments = [
            substitute(a, change) if isinstance(a, Formula) else change(a)
            for a in modifier.arguments
        ]
        return dataclasses.replace(modifier, arguments=arguments)
    if isinstance(modifier, PerBin | BinShift):
        parameters = [p and change(p) for p in modifier.parameters]
        return dataclasses.replace(modifier, parameters=parameters)
    return dataclasses.replace(modifier, parameter=change(modifier.parameter))
