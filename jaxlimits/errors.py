"""The errors that input can cause."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class JaxlimitsError(Exception):
    """Base of every error that input can cause."""


class ImproperPosteriorError(JaxlimitsError):
    """The posterior, or a moment of it, does not exist."""


class ConvergenceError(JaxlimitsError):
    """The integration failed its checks or ran out of budget, so there is no number."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> JaxlimitsError:
    """An error for a name that does not exist, listing the nearest ones that do."""
    names = list(known)
    shown = names if len(names) <= 8 else difflib.get_close_matches(str(name), names, 5, 0.0)
    more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
    hint = f"choose from {', '.join(map(repr, shown))}{more}" if names else "there are none"
    return JaxlimitsError(f"unknown {kind} {name!r}: {hint}")


def optional_module(name: str, extra: str) -> Any:
    """Import a package that only one of the extras installs."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise JaxlimitsError(
            f'this needs {name.partition(".")[0]}, from the "{extra}" extra: in the jaxlimits '
            f'folder, run pip install ".[{extra}]"'
        ) from None
