"""Bayesian upper limits on Poisson processes, after L. Demortier, CDF note 5928."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxlimits.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from jaxlimits.api import *  # noqa: F403
else:
    # Importing JAX takes a second, which `jaxlimits --help` should not pay.
    def __getattr__(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        api = importlib.import_module("jaxlimits.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
        raise AttributeError(f"module 'jaxlimits' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
