"""Priors on the parameter of interest, σ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics.arrays import assign, real, require
from jaxlimits.priors.base import Prior


@dataclass(frozen=True)
class PowerLaw:
    """A power −γ of σ or of μ_S, up to an optional cutoff."""

    gamma: float = 0.0
    cutoff: float | None = None

    def __post_init__(self) -> None:
        gamma = real(self.gamma, "gamma")
        require(gamma.ndim == 0 and abs(gamma) <= 100, f"gamma must be within ±100, not {gamma}")
        assign(self, gamma=float(gamma))
        if self.cutoff is not None:
            cutoff = real(self.cutoff, "cutoff")
            require(cutoff.ndim == 0 and cutoff > 0, f"cutoff must be positive, not {cutoff}")
            assign(self, cutoff=float(cutoff) if cutoff < math.inf else None)

    def _details(self) -> list[str]:
        gamma = [f"gamma = {self.gamma:g}"] if self.gamma else []
        return gamma + ([f"cutoff = {self.cutoff:g}"] if self.cutoff else [])


@dataclass(frozen=True)
class Correlated(PowerLaw):
    """π(σ | θ) ∝ μ_S^−γ·A_tot with μ_S = σ·A_tot ≤ cutoff (eqs. 3.13, 4.14, 6.16).

    `channels` restricts the sum in A_tot (eq. 4.13) to the named channels.
    """

    channels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels is not None:
            names = [self.channels] if isinstance(self.channels, str) else self.channels
            assign(self, channels=tuple(names))

    def __str__(self) -> str:
        channels = [f"A_tot from {', '.join(self.channels)}"] if self.channels else []
        return ", ".join(["correlated", *self._details(), *channels])


@dataclass(frozen=True)
class Uncorrelated(PowerLaw):
    """π(σ) ∝ σ^−γ for σ ≤ cutoff, whatever the nuisances (eq. 3.2). Flat at γ = 0."""

    def __str__(self) -> str:
        return ", ".join(["uncorrelated" if self.gamma else "flat", *self._details()])


@dataclass(frozen=True)
class JointPrior:
    """A user's own prior, such as the matching prior of eq. 6.15.

    `log_density(theta, nu)` is a pure JAX function of the parameter of interest and a dict of
    nuisance values. It multiplies the nuisances' own priors.
    """

    log_density: Callable[[Any, dict[str, Any]], Any]
    name: str = "joint"

    def __str__(self) -> str:
        return self.name


# A nuisance prior used here is an informative prior on σ, as in Table 1.
SignalPrior: TypeAlias = Correlated | Uncorrelated | JointPrior | Prior

CORRELATED = Correlated()
FLAT = Uncorrelated()


def signal_prior(prior: SignalPrior | str) -> SignalPrior:
    """A prior object from one, or from the name "correlated" or "flat"."""
    if isinstance(prior, str) and prior in ("correlated", "flat"):
        return CORRELATED if prior == "correlated" else FLAT
    if isinstance(prior, Prior) and not prior.proper:
        raise JaxlimitsError("a prior on σ must be proper; use Uncorrelated() for the flat one")
    if isinstance(prior, Prior) and not prior.upper > 0:
        raise JaxlimitsError(f"{prior!r} gives no probability to σ > 0")
    if isinstance(prior, Correlated | Uncorrelated | JointPrior | Prior):
        return prior
    raise JaxlimitsError(
        f"prior must be Correlated(), Uncorrelated(), JointPrior(...) or a distribution such "
        f"as TruncatedNormal(...), not {prior!r}"
    )
