"""Named parameters, and correlations between their priors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics.arrays import Array, assign, namespace, real, require, traced
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Free, Normal, TruncatedNormal, Uniform


@dataclass(frozen=True, eq=False)
class Parameter:
    """A nuisance parameter. One name is one parameter, wherever it is used.

    The prior is a standard normal unless given. A fixed parameter stays at `start`.
    """

    name: str
    prior: Prior = field(default_factory=Normal)
    start: Array = None
    fixed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise JaxlimitsError(f"a parameter's name must be text, not {self.name!r}")
        prior = self.prior
        if not isinstance(prior, Prior):
            raise JaxlimitsError(f"parameter {self.name!r}: {prior!r} is not a prior")
        if any(np.ndim(leaf) for leaf in jax.tree.leaves(prior)):
            raise JaxlimitsError(f"parameter {self.name!r}: its prior must hold single numbers")
        if isinstance(prior, Uniform) and not prior.proper:
            prior = Free(prior.lower, prior.upper, np.clip(1.0, prior.lower + 1, prior.upper - 1))
        what = f"parameter {self.name!r}: start"
        start = prior.start if self.start is None else real(self.start, what)
        require(np.ndim(start) == 0 and abs(start) < np.inf, f"{what} must be one finite number")
        assign(self, prior=prior, start=start)

    @property
    def free(self) -> bool:
        """Whether nothing but the data constrains it."""
        return isinstance(self.prior, Free) and not self.fixed

    def same_as(self, other: "Parameter") -> bool:
        """Whether two definitions agree, as far as tracing lets their numbers be seen."""
        mine, my_structure = jax.tree.flatten((self.prior, self.start))
        theirs, their_structure = jax.tree.flatten((other.prior, other.start))
        if my_structure != their_structure or self.fixed != other.fixed:  # type: ignore[operator]
            return False
        return traced(*mine, *theirs) or bool(np.allclose(mine, theirs, rtol=1e-9, atol=0))


@dataclass(frozen=True, eq=False)
class Correlation:
    """Ties the priors of some parameters together through a Gaussian copula.

    `matrix` is their correlation matrix, or a covariance matrix whose diagonal agrees with
    the priors' widths. Normal priors then form exactly a (truncated) multivariate normal.
    """

    parameters: Sequence[Parameter]
    matrix: Array

    def __post_init__(self) -> None:
        parameters = tuple(self.parameters)
        where = f"correlation of {', '.join(p.name for p in parameters)}"
        matrix = real(self.matrix, where)
        size = len(parameters)
        if np.shape(matrix) != (size, size):
            raise JaxlimitsError(f"{where}: the matrix must be {size} by {size}")
        if not all(p.prior.proper for p in parameters):
            raise JaxlimitsError(f"{where}: every prior must be proper")
        if not traced(matrix):
            _check_covariance(matrix, parameters, where)
        widths = namespace(matrix).sqrt(matrix.diagonal())
        assign(self, parameters=parameters, matrix=matrix / widths[:, None] / widths[None, :])


def _check_covariance(matrix: Array, parameters: Sequence[Parameter], where: str) -> None:
    symmetric = np.isfinite(matrix).all() and np.allclose(matrix, matrix.T, atol=0)
    if not symmetric or np.linalg.eigvalsh(matrix)[0] <= 0:
        raise JaxlimitsError(f"{where}: the matrix must be symmetric and positive definite")
    if np.allclose(matrix.diagonal(), 1):
        return
    for parameter, variance in zip(parameters, matrix.diagonal(), strict=True):
        prior = parameter.prior
        if not traced(*jax.tree.leaves(prior)):
            width = prior.scale if isinstance(prior, TruncatedNormal) else prior.moments()[1]
            require(
                abs(variance**0.5 / width - 1) < 1e-3,
                f"{where}: the matrix gives {parameter.name!r} a width of {variance**0.5:g}, "
                f"but its prior has {width:g}",
            )
