"""The base of all results, and their versioned JSON form."""

import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics import devices
from jaxlimits.results import atomic
from jaxlimits.results.display import Table, as_csv, escaped, printable
from jaxlimits.version import VERSION

FORMAT = 1


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """`provenance` holds the versions, device, settings and input digests that repeat it."""

    notes: tuple[str, ...] = ()
    provenance: dict[str, Any] = field(default_factory=dict)

    kinds: ClassVar[dict[str, type["Result"]]] = {}
    # Fields whose names in JSON differ, and fields that hold arrays.
    json_names: ClassVar[dict[str, str]] = {}
    arrays: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        Result.kinds[cls.__name__] = cls

    def table(self) -> Table:
        raise NotImplementedError

    def tables(self) -> list[Table]:
        return [self.table()]

    def records(self) -> list[dict[str, Any]]:
        """The result as flat rows, for CSV or a data frame."""
        stored = self.to_dict()
        simple = (key for key, value in stored.items() if not isinstance(value, dict | list))
        return [{key: stored[key] for key in simple if key not in ("format", "kind")}]

    def to_dict(self) -> dict[str, Any]:
        fields = sorted(dataclasses.fields(self), key=lambda f: f.name in ("notes", "provenance"))
        stored = {
            self.json_names.get(f.name, f.name): getattr(self, f.name) for f in fields if f.compare
        }
        return {"format": FORMAT, "kind": type(self).__name__} | _plain(stored)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        return as_csv(_plain(self.records()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, or CSV if the name ends in .csv. Only JSON can be loaded again."""
        is_table = os.fspath(path).lower().endswith(".csv")
        # The byte-order mark makes spreadsheets read non-ASCII names as UTF-8.
        atomic.write(path, self.to_csv().encode("utf-8-sig") if is_table else self.to_json())

    def __repr__(self) -> str:
        notes = (printable(f"Note: {note}") for note in self.notes)
        return "\n".join(["\n\n".join(table.text() for table in self.tables()), *notes])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>Note: {escaped(note)}</p>" for note in self.notes)
        return "".join(table.html() for table in self.tables()) + notes


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def from_dict(stored: Any, where: str) -> Result:
    if not isinstance(stored, dict) or str(stored.get("kind")) not in Result.kinds:
        raise JaxlimitsError(f"{where}: not a result saved by jaxlimits")
    if stored.get("format") != FORMAT:
        raise JaxlimitsError(
            f"{where}: saved in format {stored.get('format')!r}, and this version reads {FORMAT}; "
            "upgrade jaxlimits"
        )
    cls = Result.kinds[stored["kind"]]
    names = {
        cls.json_names.get(f.name, f.name): f.name for f in dataclasses.fields(cls) if f.compare
    }

    def restored(name: str, value: Any) -> Any:
        if name in cls.arrays:
            return np.array(value, float)
        if isinstance(value, list):
            return tuple(restored("", item) for item in value)
        nested = isinstance(value, dict) and {"format", "kind"} <= value.keys()
        return from_dict(value, where) if nested else value

    try:
        result = cls(**{name: restored(name, stored[key]) for key, name in names.items()})
        result.table()
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise JaxlimitsError(f"{where}: a damaged {cls.__name__} ({error!r:.80})") from None
    return result


@functools.cache
def _versions() -> dict[str, str]:
    import jax

    versions = {"jaxlimits": VERSION, "jax": jax.__version__, "numpy": np.__version__}
    return versions | {
        "optax": importlib.metadata.version("optax"),
        "python": platform.python_version(),
    }


def provenance(inputs: Mapping[str, str], **settings: Any) -> dict[str, Any]:
    return {
        "versions": _versions(),
        "device": devices.description(),
        "settings": _plain(settings),
        "inputs": dict(inputs),
    }
