"""Telling whether two models are the same."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from jaxlimits.model.model import Model


def digest(value: Any) -> str:
    """A SHA-256 of numbers, text, and lists and dataclasses of them."""
    known: dict[int, bytes] = {}

    def of(value: Any) -> bytes:
        if isinstance(value, list | tuple):
            return hashlib.sha256(b"".join(map(of, value))).digest()
        if not dataclasses.is_dataclass(value):
            numeric = isinstance(value, np.ndarray | np.number | float)
            return np.asarray(value, float).tobytes() if numeric else repr(value).encode()
        if id(value) not in known:
            known[id(value)] = of(
                [type(value).__name__, *(getattr(value, f.name) for f in dataclasses.fields(value))]
            )
        return known[id(value)]

    return of([value]).hex()


def fingerprint(model: Model) -> str:
    return digest([model.channels, model.correlations, model.poi])
