"""The families of nuisance priors. Parameters may be arrays, or traced by JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics.arrays import (
    Array,
    assign,
    namespace,
    pytree,
    real,
    require,
    static,
    traced,
)
from jaxlimits.numerics.special import log, log1pmx, log_sum_exp
from jaxlimits.priors.base import FLOOR, Prior, bounded_line


def _check(prior: Prior, *positive: str) -> None:
    """Store every field as float64, and refuse values that define no density."""
    family = type(prior).__name__
    for field in dataclasses.fields(prior):  # type: ignore[arg-type]
        if field.metadata.get("static"):
            continue
        what = f"{family}: {field.name}"
        value = real(getattr(prior, field.name), what)
        assign(prior, **{field.name: value})
        if field.name in positive:
            require((value > 0) & (value < np.inf), f"{what} must be positive, not {value}")
        elif field.name not in ("lower", "upper"):
            require(abs(value) < np.inf, f"{what} must be finite, not {value}")
    require(
        prior.lower < prior.upper,
        f"{family}: lower must be below upper, not {prior.lower} and {prior.upper}",
    )


@pytree
class TruncatedNormal(Prior):
    """exp(−(x − loc)²/2·scale²) on [lower, upper] (eqs. 3.2, 3.25).

    Location and scale are those before truncation.
    """

    loc: Array
    scale: Array
    lower: Array = 0.0
    upper: Array = math.inf

    def __post_init__(self) -> None:
        _check(self, "scale")

    @property
    def start(self) -> Array:
        return self._namespace(0.0).clip(self.loc, self.lower, self.upper)

    def log_kernel(self, x: Array) -> Array:
        return -0.5 * self.normal_score(x) ** 2

    def chart(self, z: Array) -> tuple[Array, Array]:
        return bounded_line(z, self.loc, self.scale, self.lower, self.upper)

    def normal_score(self, x: Array) -> Array:
        # Before truncation, so that correlated normals are a truncated multivariate normal.
        return (x - self.loc) / self.scale

    def from_normal_score(self, score: Array) -> Array:
        return self.loc + self.scale * score


def Normal(loc: Array = 0.0, scale: Array = 1.0) -> TruncatedNormal:
    """A normal prior on the whole real line."""
    return TruncatedNormal(loc, scale, -math.inf, math.inf)


@pytree
class SplitNormal(Prior):
    """A normal of width `below` under loc and `above` over it, continuous at loc."""

    loc: Array
    below: Array
    above: Array
    lower: Array = -math.inf
    upper: Array = math.inf

    def __post_init__(self) -> None:
        _check(self, "below", "above")

    @property
    def start(self) -> Array:
        return self._namespace(0.0).clip(self.loc, self.lower, self.upper)

    def log_kernel(self, x: Array) -> Array:
        width = self._namespace(x).where(x < self.loc, self.below, self.above)
        return -0.5 * ((x - self.loc) / width) ** 2

    def chart(self, z: Array) -> tuple[Array, Array]:
        return bounded_line(z, self.loc, (self.below + self.above) / 2, self.lower, self.upper)


@pytree
class Gamma(Prior):
    """x^(u−1)·exp(−x/v) with u = (mean/sd)² and v = sd²/mean (eq. 3.26).

    Mean and sd are those before any truncation.
    """

    mean: Array
    sd: Array
    lower: Array = 0.0
    upper: Array = math.inf

    def __post_init__(self) -> None:
        _check(self, "mean", "sd")
        require(self.lower >= 0, f"Gamma: lower cannot be negative, but is {self.lower}")

    @classmethod
    def from_count(cls, count: Array, rate: Array = 1.0, **bounds: Array) -> "Gamma":
        """The x for which `count` was drawn from Poisson(rate·x), under a flat initial prior."""
        return cls((count + 1) / rate, (count + 1) ** 0.5 / rate, **bounds)

    @property
    def shape(self) -> Array:
        return (self.mean / self.sd) ** 2

    @property
    def start(self) -> Array:
        return self._namespace(0.0).clip(self.mean, self.lower, self.upper)

    def order_at_zero(self) -> float:
        return float(self.shape) if self.lower <= FLOOR else math.inf

    def log_kernel(self, x: Array) -> Array:
        xp = self._namespace(x)
        ratio = xp.maximum(x / self.mean, 1e-300)
        return self.shape * log1pmx(ratio - 1, ratio) - log(ratio)

    def chart(self, z: Array) -> tuple[Array, Array]:
        # The cube root of a gamma variable is nearly normal (Wilson and Hilferty).
        xp = self._namespace(z)
        centre = xp.cbrt(self.mean)
        bounds = (_cube_root(xp, self.lower), _cube_root(xp, self.upper))
        y, log_jacobian = bounded_line(z, centre, centre * self.sd / (3 * self.mean), *bounds)
        return y * y * y, log_jacobian + log(3 * y * y)

    def _cumulative(self, x: Array) -> Array:
        return special.gammainc(self.shape, jnp.clip(x, 1e-300, 1e100) * self.mean / self.sd**2)


def _cube_root(xp: Any, bound: Array) -> Array:
    # Clipped so that the derivative is finite at 0 and at infinity.
    return xp.where(bound > 0, xp.cbrt(xp.clip(bound, 1e-100, 1e200)), 0.0)


@pytree
class LogNormal(Prior):
    """ln x is normal; mean and sd are those of x itself."""

    mean: Array
    sd: Array
    lower = 0.0
    upper = math.inf

    def __post_init__(self) -> None:
        _check(self, "mean", "sd")

    def _underlying(self) -> tuple[Array, Array]:
        xp = self._namespace(0.0)
        variance = xp.log1p((self.sd / self.mean) ** 2)
        return xp.log(self.mean) - variance / 2, xp.sqrt(variance)

    @property
    def start(self) -> Array:
        return self.mean

    def order_at_zero(self) -> float:
        return math.inf

    def normal_score(self, x: Array) -> Array:
        xp = self._namespace(x)
        loc, scale = self._underlying()
        return (log(xp.maximum(x, 1e-300)) - loc) / scale

    def from_normal_score(self, score: Array) -> Array:
        return self.chart(score)[0]

    def log_kernel(self, x: Array) -> Array:
        loc, scale = self._underlying()
        score = self.normal_score(x)
        return -0.5 * score**2 - (loc + scale * score)

    def chart(self, z: Array) -> tuple[Array, Array]:
        xp = self._namespace(z)
        loc, scale = self._underlying()
        return xp.exp(loc + scale * z), loc + scale * z + xp.log(scale)


@pytree
class Beta(Prior):
    """(x/scale)^(a−1)·(1 − x/scale)^(b−1). Eq. 6.17 has a = m + 1 and b = k − m + 1."""

    a: Array
    b: Array
    scale: Array = 1.0
    lower = 0.0

    def __post_init__(self) -> None:
        _check(self, "a", "b", "scale")

    @classmethod
    def from_moments(cls, mean: Array, sd: Array, scale: Array = 1.0) -> "Beta":
        """The beta prior whose variable has this mean and sd: eq. 6.3, solved for k and m."""
        share, spread = real(mean, "mean") / scale, real(sd, "sd") / scale
        require(
            (spread > 0) & (spread**2 < share * (1 - share)),
            f"no beta prior on [0, {scale}] has mean {mean} and sd {sd}",
        )
        size = share * (1 - share) / spread**2 - 1
        return cls(share * size, (1 - share) * size, scale)

    @property
    def upper(self) -> Array:
        return self.scale

    @property
    def start(self) -> Array:
        return self.scale * self.a / (self.a + self.b)

    def order_at_zero(self) -> float:
        return float(self.a)

    def log_kernel(self, x: Array) -> Array:
        xp = self._namespace(x)
        share = xp.clip(x / self.scale, 1e-300, 1 - 1e-16)
        return (self.a - 1) * log(share) + (self.b - 1) * log(1 - share)

    def _logs(self, z: Array) -> tuple[Array, Array, Array]:
        """ln p, ln(1 − p) and ln(scale·d logit/dz), for p = x/scale."""
        xp = self._namespace(z)
        width = xp.sqrt(1 / self.a + 1 / self.b + 1 / self.a**2 + 1 / self.b**2)
        logit = xp.log(self.a / self.b) + width * z
        return -xp.logaddexp(0, -logit), -xp.logaddexp(0, logit), xp.log(self.scale * width)

    def chart(self, z: Array) -> tuple[Array, Array]:
        log_p, log_q, log_slope = self._logs(z)
        return self.scale * self._namespace(z).exp(log_p), log_p + log_q + log_slope

    def unfold(self, z: Array) -> tuple[Array, Array]:
        # From the logit, because x rounds to `scale` while b < 1 still has mass there.
        log_p, log_q, log_slope = self._logs(z)
        return self.chart(z)[0], self.a * log_p + self.b * log_q + log_slope

    def _cumulative(self, x: Array) -> Array:
        return special.betainc(self.a, self.b, x / self.scale)


class _Flat(Prior):
    @property
    def proper(self) -> bool:
        return traced(self.lower, self.upper) or bool(np.all(self.upper - self.lower < np.inf))

    def log_kernel(self, x: Array) -> Array:
        return 0.0 * x


@pytree
class Uniform(_Flat):
    """Flat on [lower, upper]. Uniform(0, inf) is the improper background prior of section 3.6."""

    lower: Array
    upper: Array

    def __post_init__(self) -> None:
        _check(self)

    def chart(self, z: Array) -> tuple[Array, Array]:
        span = self.upper - self.lower
        return bounded_line(z, self.lower + span / 2, span / 3, self.lower, self.upper)

    def _cumulative(self, x: Array) -> Array:
        return x


@pytree
class Free(_Flat):
    """A factor that only the data constrain: flat on [lower, upper], expected near `typical`.

    `typical` is where the search for the posterior starts. It does not change the answer.
    """

    lower: Array = 0.0
    upper: Array = math.inf
    typical: Array = 1.0
    logarithmic: bool = static(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        _check(self)
        assign(self, logarithmic=not traced(self.lower) and bool(np.all(self.lower >= 0)))

    @property
    def start(self) -> Array:
        return self._namespace(0.0).clip(self.typical, self.lower, self.upper)

    def chart(self, z: Array) -> tuple[Array, Array]:
        xp = self._namespace(z)
        size = xp.where(self.start == 0, xp.minimum(self.upper - self.lower, 1), abs(self.start))
        if not self.logarithmic:
            return bounded_line(z, self.start, size / 2, self.lower, self.upper)
        # Control regions fix a product of factors, which is a straight ridge in logarithms.
        lower = xp.log(xp.maximum(self.lower, 1e-200))
        upper = xp.log(xp.minimum(self.upper, 1e200))
        y, log_jacobian = bounded_line(2 * z, xp.log(size), 0.5, lower, upper)
        return xp.exp(y), log_jacobian + y + math.log(2)


@pytree
class Mixture(Prior):
    """Σ weightᵢ·πᵢ(x), for proper priors πᵢ. Weights are equal unless given."""

    components: Sequence[Prior]
    weights: Array = None
    _log_factors: Array = dataclasses.field(default=None, init=False, repr=False)
    _line: Array = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        parts = tuple(self.components)
        if not parts or not all(isinstance(part, Prior) and part.proper for part in parts):
            raise JaxlimitsError("Mixture: the components must be one or more proper priors")
        given = np.ones(len(parts)) if self.weights is None else self.weights
        weights = real(given, "Mixture: weights")
        require(
            np.shape(weights) == (len(parts),) and (weights > 0) & (weights < np.inf),
            "Mixture: give one positive weight for each component",
        )
        weights = weights / weights.sum()
        log_norms = [part.log_normalisation() for part in parts]
        xp = namespace(weights, *log_norms)
        low, middle, high = xp.stack([part.chart(np.array([-1.0, 0, 1]))[0] for part in parts]).T
        centre = weights @ middle
        spread = xp.sqrt(weights @ ((middle - centre) ** 2 + (high - low) ** 2 / 4))
        lower = xp.min(xp.stack([part.lower for part in parts]))
        upper = xp.max(xp.stack([part.upper for part in parts]))
        assign(
            self,
            components=parts,
            weights=tuple(weights),
            _log_factors=tuple(xp.log(weights) - xp.stack(log_norms)),
            _line=(centre, spread, lower, upper),
        )

    @property
    def lower(self) -> Array:
        return self._line[2]

    @property
    def upper(self) -> Array:
        return self._line[3]

    @property
    def peaks(self) -> list[float]:
        centres = (part.chart(np.array(part.peaks or [0.0]))[0] for part in self.components)
        return self.coordinate(np.concatenate(list(centres))).tolist()

    def order_at_zero(self) -> float:
        return min(part.order_at_zero() for part in self.components)

    def log_kernel(self, x: Array) -> Array:
        pairs = zip(self.components, self._log_factors, strict=True)
        terms = [part.bounded_kernel(x) + factor for part, factor in pairs]
        return log_sum_exp(self._namespace(x).stack(terms))

    def chart(self, z: Array) -> tuple[Array, Array]:
        return bounded_line(z, *self._line)


@pytree
class Exponent(Prior):
    """The prior on x in [lower, upper] under which the factor exp(slope·x) follows `factor`."""

    factor: Prior
    slope: Array
    lower: Array
    upper: Array

    @property
    def start(self) -> Array:
        return 0.0 * self.slope

    def log_kernel(self, x: Array) -> Array:
        return self.factor.bounded_kernel(self._namespace(x).exp(self.slope * x)) + self.slope * x

    def chart(self, z: Array) -> tuple[Array, Array]:
        return bounded_line(z, 0.0, 1.0, self.lower, self.upper)
