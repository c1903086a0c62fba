"""Expected yields as a pure function of the parameters, in matrix products.

An entry is one bin of one sample. Every array has the points on its last axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlimits.model import formula
from jaxlimits.model.table import Table
from jaxlimits.numerics.arrays import Array, pytree, rows, static
from jaxlimits.numerics.special import smooth_step


@pytree
class Features:
    """The functions of single parameters in which shifts and log factors are linear."""

    linear: Array  # x
    smooth: Array  # x·h(steepness·x)
    steepness: Array
    tails: Array  # x and |x|, where |x| ≥ 1
    bubbles: Array  # x·(1 − x²)³ and x²·(1 − x²)³, where |x| < 1
    logarithms: "Product | None"  # of single polynomials, in a draft

    def __call__(self, x: Array) -> Array:
        parts = [rows(x, self.linear)]
        if len(self.smooth):
            value = rows(x, self.smooth)
            parts.append(value * smooth_step(self.steepness[:, None] * value))
        if len(self.tails):
            value = rows(x, self.tails)
            outside = jnp.where(jnp.abs(value) >= 1, value, 0)
            parts += [outside, jnp.abs(outside)]
        if len(self.bubbles):
            value = rows(x, self.bubbles)
            odd = value * jnp.maximum(1 - value * value, 0) ** 3
            parts += [odd, odd * value]
        if self.logarithms is not None:
            factors = self.logarithms(
                jnp.where(jnp.abs(x) < 1, x, 0), jnp.ones((1, x.shape[1]), x.dtype)
            )
            parts.append(jnp.log(jnp.maximum(factors, 1e-4)))
        return jnp.concatenate(parts)


@pytree
class Product:
    """Π over slots of a polynomial in x[index], for each row. Unused slots hold the constant 1."""

    index: Array  # [slot, row]
    coefficients: Array  # [slot, power, row], highest power first

    def __call__(self, x: Array, product: Array) -> Array:
        def multiply(product: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            index, coefficients = slot
            value, polynomial = rows(x, index), coefficients[0, :, None]
            for power in range(1, len(coefficients)):
                polynomial = polynomial * value + coefficients[power, :, None]
            return product * polynomial, None

        slots = (self.index, self.coefficients)
        product = jnp.broadcast_to(product, (self.index.shape[1], x.shape[1]))
        unroll = len(self.index) if len(self.index) <= 4 else 1
        return jax.lax.scan(multiply, product, slots, unroll=unroll)[0]


@pytree
class Pooling:
    errors: Array  # [entry]
    index: Array  # [bin]


class Totals(NamedTuple):
    """A bin's mean is σ·signal + background + pull·√(σ²·signal_variance + background_variance)."""

    signal: Array
    background: Array
    pull: Array = None
    signal_variance: Array = None
    background_variance: Array = None


@pytree
class Yields:
    """Parts that a model does not use are None, and cost neither time nor compilation."""

    nominal: Array  # [entry]
    sample: Array  # [entry]: the sample it belongs to
    destination: Array  # [entry]: its bin, plus the number of bins if it is background
    features: Features
    log_factors: Table | None
    normsys: Product | None
    factors: Product | None
    shifts: Table | None
    logarithmic: Array  # [entry]
    floor: Array  # [entry]
    template_total: Array  # [sample]; NaN where the template is not rescaled
    bin_factors: Product | None
    bin_shifts: Product | None
    pooling: Pooling | None
    bins: int = static()
    samples: int = static()
    formulas: tuple[tuple[formula.Expression, tuple[int, ...]], ...] = static()

    def entries(self, x: Array) -> tuple[Array, Array]:
        """Each entry's yield, and the factor on its whole sample."""
        x = self._with_formulas(x).astype(self.nominal.dtype)
        features = self.features(x)
        factor = jnp.ones((self.samples, x.shape[1]), x.dtype)
        if self.log_factors is not None:
            factor = jnp.exp(self.log_factors @ features)
        if self.normsys is not None:
            factor = self.normsys(jnp.where(jnp.abs(x) < 1, x, 0), factor)
        if self.factors is not None:
            factor = self.factors(x, factor)
        template = self._morphed(features)
        if self.bin_factors is not None:
            template = self.bin_factors(x, template)
        if self.bin_shifts is not None:
            template = template + self.bin_shifts(x, jnp.ones_like(template))
        factor = rows(factor, self.sample)
        return template * factor, factor

    def __call__(self, x: Array) -> Totals:
        yields, factor = self.entries(x)
        signal, background = self._by_bin(yields, x.dtype)
        if self.pooling is None:
            return Totals(signal, background)
        variances = self._by_bin((factor * self.pooling.errors[:, None]) ** 2, x.dtype)
        return Totals(signal, background, rows(x, self.pooling.index), *variances)

    def _by_bin(self, values: Array, dtype: Array) -> tuple[Array, Array]:
        sums = _sum_into(values, self.destination, 2 * self.bins).astype(dtype)
        return sums[: self.bins], sums[self.bins :]

    def _with_formulas(self, x: Array) -> Array:
        results: list[Array] = []
        for expression, arguments in self.formulas:
            values = [x[i] if i < len(x) else results[i - len(x)] for i in arguments]
            results.append(jnp.broadcast_to(formula.evaluate(expression, values), x.shape[1:]))
        return jnp.concatenate([x, jnp.stack(results)]) if results else x

    def _morphed(self, features: Array) -> Array:
        nominal = self.nominal[:, None]
        template = jnp.broadcast_to(nominal, (len(nominal), features.shape[1]))
        if self.shifts is not None:
            shift = self.shifts @ features
            template = nominal + shift
            if self.logarithmic is not None:
                logarithmic = self.logarithmic[:, None]
                scaled = nominal * jnp.exp(jnp.where(logarithmic, shift, 0))
                template = jnp.where(logarithmic, scaled, template)
        if self.floor is not None:
            template = jnp.maximum(template, self.floor[:, None])
        if self.template_total is not None:
            sums = _sum_into(template, self.sample, self.samples)
            kept = jnp.isnan(self.template_total)[:, None]
            scale = jnp.where(kept, 1, self.template_total[:, None]) / jnp.where(kept, 1, sums)
            template = template * rows(scale, self.sample)
        return template


def _sum_into(values: Array, index: Array, size: int) -> Array:
    sums = jnp.zeros((size, values.shape[1]), values.dtype)
    return sums.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
