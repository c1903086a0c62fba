"""What every nuisance prior can do, given its density and its chart."""

import functools
import math

import jax
import jax.scipy.special as special
import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics.arrays import Array, namespace, real
from jaxlimits.numerics.special import log_sum_exp, soft_bound

# Bounds this close to zero are a tool's numerical floor, and count as zero.
FLOOR = 1e-9

# Dense where priors have their mass, and reaching the far tails of the skewed ones.
_STEPS = np.linspace(-3.0, 3.0, 8001)
_GRID, _LOG_CELL = 4 * np.sinh(_STEPS), np.log(4 * np.cosh(_STEPS) * (_STEPS[1] - _STEPS[0]))


class Prior:
    """A density on an interval, and a map onto it from an unbounded coordinate z.

    The map makes the density of z roughly a standard normal, whatever the prior's family and
    units, so samplers and quadrature rules never meet a bound or an awkward scale.
    """

    lower: Array
    upper: Array

    def log_kernel(self, x: Array) -> Array:
        """The log density up to a constant, ignoring the bounds."""
        raise NotImplementedError

    def chart(self, z: Array) -> tuple[Array, Array]:
        """x(z) and ln dx/dz."""
        raise NotImplementedError

    def _cumulative(self, x: Array) -> Array:
        """An increasing linear function of the CDF, for the copula."""
        raise JaxlimitsError(f"a {type(self).__name__} prior cannot be correlated with others")

    @property
    def start(self) -> Array:
        """The value that a parameter with this prior takes unless it is told otherwise."""
        return self.chart(np.float64(0.0))[0]

    @property
    def proper(self) -> bool:
        return True

    @property
    def peaks(self) -> list[float]:
        """The coordinates at which separate peaks may lie, if there can be several."""
        return []

    def order_at_zero(self) -> float:
        """D in P(x < ε) ~ ε^D; infinite if the prior keeps away from zero."""
        return 1.0 if self.lower <= FLOOR and self.upper > 0 else math.inf

    def unfold(self, z: Array) -> tuple[Array, Array]:
        """x(z) and the log density of z, with the constant of `log_kernel`."""
        x, log_jacobian = self.chart(z)
        return x, self.log_kernel(x) + log_jacobian

    def coordinate(self, x: Array) -> Array:
        """The z that maps to x."""
        return np.interp(x, self.chart(_GRID)[0], _GRID)

    def log_normalisation(self) -> Array:
        """ln ∫ exp(log_kernel)."""
        if not self.proper:
            raise JaxlimitsError(f"{self!r} is improper: it has no normalisation, mean or draws")
        return log_sum_exp(self.unfold(_GRID)[1] + _LOG_CELL)

    def bounded_kernel(self, x: Array) -> Array:
        """`log_kernel`, and −∞ outside the bounds."""
        xp = self._namespace(x)
        inside = (x >= self.lower) & (x <= self.upper)
        return xp.where(inside, self.log_kernel(xp.where(inside, x, self.start)), -np.inf)

    def log_density(self, x: Array) -> Array:
        """The normalised log density."""
        return self.bounded_kernel(real(x, "x")) - self.log_normalisation()

    def normal_score(self, x: Array) -> Array:
        """Φ⁻¹(CDF(x)): the variable that a Gaussian copula correlates."""
        low = self._cumulative(self.lower)
        share = (self._cumulative(x) - low) / (self._cumulative(self.upper) - low)
        return special.ndtri(jax.numpy.clip(share, 1e-15, 1 - 1e-15))

    def from_normal_score(self, score: Array) -> Array:
        """The inverse of `normal_score`."""
        from scipy.special import ndtr

        return self.quantile(ndtr(score))

    @functools.cached_property
    def nodes(self) -> tuple[Array, Array]:
        """Values and probabilities that integrate smooth functions against the prior."""
        x, log_density = self.unfold(_GRID)
        return x, np.exp(log_density + _LOG_CELL - self.log_normalisation())

    def quantile(self, probability: Array) -> Array:
        x, weights = self.nodes
        return np.interp(probability, np.cumsum(weights) - weights / 2, x)

    def sample(self, generator: np.random.Generator, size: int) -> Array:
        return self.quantile(generator.random(size))

    def moments(self) -> tuple[float, float]:
        """The mean and standard deviation, after any truncation."""
        x, weights = self.nodes
        mean = float(weights @ x)
        return mean, math.sqrt(weights @ (x - mean) ** 2)

    def _namespace(self, x: Array) -> Array:
        return namespace(x, *jax.tree.leaves(self))

    def __repr__(self) -> str:
        fields = self.__dataclass_fields__  # type: ignore[attr-defined]
        values = (getattr(self, name) for name, field in fields.items() if field.repr)
        text = (f"{v:.6g}" if isinstance(v, float) else repr(v) for v in values)
        return f"{type(self).__name__}({', '.join(text)})"


def bounded_line(
    z: Array, centre: Array, scale: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """y ≈ centre + scale·z, folded into (lower, upper), and ln dy/dz."""
    xp = namespace(z, centre, scale, lower, upper)
    lower, upper = xp.maximum(lower, -1e100), xp.minimum(upper, 1e100)
    # A density centred outside its bounds falls off faster than its scale says.
    outside = xp.maximum(xp.maximum(lower - centre, centre - upper), 0)
    width = xp.minimum(scale / (1 + outside / scale), (upper - lower) / 2.5)
    centre = xp.clip(centre, lower + width, upper - width)
    y, log_jacobian = soft_bound(centre + width * z, lower, upper, width)
    return y, log_jacobian + xp.log(width)
