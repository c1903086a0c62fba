"""Frequentist coverage: section 6 of the note, and pseudo-experiments for any model."""

from jaxlimits.studies.coverage.exact import (
    binomial_auxiliary,
    expected_limit,
    fixed_acceptance,
    poisson_auxiliary,
    prior_averaged,
    threshold,
)
from jaxlimits.studies.coverage.result import Coverage, curve
from jaxlimits.studies.coverage.simulated import simulate

__all__ = [
    "Coverage",
    "binomial_auxiliary",
    "curve",
    "expected_limit",
    "fixed_acceptance",
    "poisson_auxiliary",
    "prior_averaged",
    "simulate",
    "threshold",
]
