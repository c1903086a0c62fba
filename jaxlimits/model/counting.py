"""Counting experiments: one bin for each channel."""

from typing import Any

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.model.channels import Background, Channel, Signal
from jaxlimits.model.model import Model
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import real, require
from jaxlimits.priors.base import Prior


def counting(observed: Any, background: Any = 0.0, efficiency: Any = 1.0) -> Model:
    """n ~ Poisson(σ·efficiency + background) (eq. 3.21).

    Background and efficiency are each a number or a prior. Sequences of equal length give
    independent channels (eq. 4.8), and a single number or prior is repeated in each. Pass one
    `Parameter` to share a nuisance between them.
    """
    columns = [_entries(value) for value in (observed, background, efficiency)]
    lengths = {len(column) for column in columns if column is not None}
    if len(lengths) > 1 or 0 in lengths:
        raise JaxlimitsError(
            f"observed, background and efficiency must have one length, not {sorted(lengths)}"
        )
    channels = []
    for i in range(max(lengths, default=1)):
        n, b, e = (
            whole if column is None else column[i]
            for whole, column in zip((observed, background, efficiency), columns, strict=True)
        )
        suffix = f"[{i}]" if lengths else ""
        samples = [
            Signal("signal", *_yield(e, f"efficiency{suffix}")),
            Background("background", *_yield(b, f"background{suffix}")),
        ]
        channels.append(Channel(f"channel{suffix}", n, samples))
    return Model(channels)


def _entries(value: Any) -> list[Any] | None:
    if isinstance(value, Prior):
        shape = np.broadcast_shapes(*map(np.shape, jax.tree.leaves(value)))
        return [element(value, shape, (i,)) for i in range(shape[0])] if shape else None
    return list(value) if isinstance(value, list | tuple) or np.ndim(value) else None


def element(prior: Any, shape: tuple[int, ...], index: tuple[int, ...]) -> Any:
    """One item of an array, or of a prior whose numbers are arrays."""
    return jax.tree.map(lambda leaf: (leaf + np.zeros(shape))[index], prior)


def _yield(value: Any, name: str) -> tuple[Any, ...]:
    if isinstance(value, Prior):
        value = Parameter(name, value)
    if isinstance(value, Parameter):
        return 1.0, value
    number = real(value, name)
    require(
        number.ndim == 0 and (number >= 0) & (number < np.inf),
        f"{name} must be a prior or a finite number ≥ 0, not {value}",
    )
    return (number,)
