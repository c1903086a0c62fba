"""Bundled models. Their numbers are invented and describe no experiment."""

from pathlib import Path

from jaxlimits.examples.higgs import higgs_combination

__all__ = ["DATA", "higgs_combination"]

# Holds a small workspace, a patchset for it, and a datacard.
DATA = Path(__file__).parent / "data"
