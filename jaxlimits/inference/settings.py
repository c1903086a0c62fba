"""What a caller can ask of a run, and the clock that holds it to its budget."""

import math
import numbers
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxlimits.errors import ConvergenceError, JaxlimitsError, unknown_name
from jaxlimits.model.base import BaseModel
from jaxlimits.numerics.arrays import Array, real
from jaxlimits.priors.signal import SignalPrior

METHODS = ("auto", "quadrature", "importance", "hmc", "joint")
DEFAULT_BUDGET = 900.0

# Called with the name of a stage and the fraction of it that is done.
Progress: TypeAlias = Callable[[str, float], None]


@dataclass(frozen=True)
class Settings:
    precision: float = 0.005
    seed: int = 0
    method: str = "auto"
    budget: float = DEFAULT_BUDGET
    samples: int | None = None
    progress: Progress | None = None
    enough: float = math.inf  # points, after which a run settles for the precision that it has
    keep: float = 2**16  # points that stay in memory; infinity keeps all, whatever their size

    @classmethod
    def of(cls, options: Mapping[str, Any], **defaults: Any) -> "Settings":
        for name in options.keys() - (known := cls.__dataclass_fields__.keys() - {"enough"}):
            raise unknown_name("setting", name, known)
        return cls(**(defaults | dict(options)))

    def record(self, model: BaseModel, prior: SignalPrior) -> dict[str, Any]:
        """Everything chosen by the caller that bears on a result."""
        fixed = {name: p.start for name, p in model.parameters.items() if p.fixed}
        chosen = {name: getattr(self, name) for name in ("precision", "seed", "method", "samples")}
        return chosen | {"prior": repr(prior), "poi": model.poi.name, "fixed": fixed}

    def __post_init__(self) -> None:
        if not (isinstance(self.precision, numbers.Real) and 1e-9 <= self.precision <= 0.5):
            raise JaxlimitsError(
                f"precision is a relative error between 1e-9 and 0.5, not {self.precision!r}"
            )
        check_count(self.seed, "seed", 0, 2**63 - 1)
        if self.samples is not None:
            check_count(self.samples, "samples", 1, 10**13)
        if not (isinstance(self.budget, numbers.Real) and float(self.budget) > 0):
            raise JaxlimitsError(f"budget is a positive number of seconds, not {self.budget!r}")
        if self.keep != math.inf:
            check_count(self.keep, "keep", 4096, 10**13)
        if self.method not in METHODS:
            raise unknown_name("method", self.method, METHODS)


def check_count(value: Any, name: str, least: int, most: int) -> None:
    if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        raise JaxlimitsError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r}"
        )


def checked_levels(level: Any) -> Array:
    levels = np.atleast_1d(real(level, "level"))
    for value in levels.ravel():
        if not 1e-9 <= value <= 1 - 1e-9:
            hint = f"; did you mean {value / 100:g}?" if 1 < value < 100 else ""
            raise JaxlimitsError(f"level must lie between 0 and 1, not {value:g}{hint}")
    if not levels.size:
        raise JaxlimitsError("give at least one level")
    return levels


def checked_level(level: Any) -> float:
    if np.ndim(level):
        raise JaxlimitsError("level must be one number; use posterior(...).quantile for several")
    return float(checked_levels(level)[0])


class Clock:
    """Time never changes an answer; it only decides when to give up on one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.deadline = time.monotonic() + settings.budget

    def tick(self, stage: str, fraction: float, state: str = "") -> None:
        if self.settings.progress:
            self.settings.progress(stage, min(fraction, 1.0))
        if time.monotonic() > self.deadline:
            raise ConvergenceError(
                f"the budget of {self.settings.budget:g} s ran out during {stage}"
                f"{f' ({state})' if state else ''}. Raise the budget (--budget), or ask for "
                "less precision"
            )
