"""The binned Poisson likelihood (eq. 4.12), as a function of σ at fixed nuisances."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxlimits.model.space import Space
from jaxlimits.model.yields import Totals, Yields
from jaxlimits.numerics.arrays import Array, matmul, namespace, pytree, rows, static, total, traced
from jaxlimits.numerics.special import log1pmx


def poisson(counts: Array, means: Array) -> Array:
    """Σ n·ln(ν/n) − ν + n over bins: relative to the saturated model, so 1e8 events are safe.

    It is −∞ where a mean is negative, or is zero with events observed.
    """
    xp = namespace(counts, means)
    counts = counts.reshape(len(counts), -1)
    reference = xp.where(counts > 0, counts, 1)
    if traced(reference):
        reference = jax.lax.stop_gradient(reference)
    ratio = means / reference
    terms = counts * log1pmx(ratio - 1, ratio) + (counts - reference) * ratio
    allowed = (means > 0) | ((means == 0) & (counts == 0))
    return total(xp.where(allowed, terms, -xp.inf))


def cushioned_poisson(counts: Array, means: Array, cushion: Array) -> Array:
    """The same with a parabola in place of the wall at zero mean, which chains cannot follow.

    It takes over below `cushion`, or below zero in an empty bin, and never lies under `poisson`.
    """
    counts = counts.reshape(len(counts), -1)
    knee = jnp.where(counts > 0, cushion, 0)
    depth = jnp.minimum(means - knee, 0) / cushion
    parabola = depth * (counts - cushion - jnp.where(counts > 0, counts, 1) * depth / 2)
    return poisson(counts, jnp.maximum(means, knee)) + total(parabola)


def weigh(counts: Array, values: Array) -> Array:
    """Σ counts·values over bins. Pseudo-experiments have counts for each point."""
    return matmul(counts, values) if counts.ndim == 1 else total(counts * values)


@pytree
class LinearSlice:
    """The likelihood at many nuisance points, where bin means are σ·signal + background."""

    totals: Totals
    counts: Array
    floor: Array  # [bin, 1], or None
    signal_bins: Array
    cushion: Array = None

    @property
    def straight(self) -> bool:
        """False with autoMCStats, which bends the means slightly and floors them."""
        return self.totals.pull is None and self.floor is None

    def means(self, sigma: Array) -> Array:
        means = sigma * self.totals.signal + self.totals.background
        if self.totals.pull is not None:
            means = means + self.totals.pull * self._pooled_error(sigma)
        return means if self.floor is None else jnp.maximum(means, self.floor)

    def slopes(self, sigma: Array) -> Array:
        """∂means/∂σ."""
        if self.straight:
            return self.totals.signal
        return jax.jvp(self.means, (sigma,), (jnp.ones_like(sigma),))[1]

    def _pooled_error(self, sigma: Array) -> Array:
        variance = sigma * sigma * self.totals.signal_variance + self.totals.background_variance
        return jnp.sqrt(variance + 1e-60)

    def relative_to(self, means: Array, sigma: Array) -> "LinearSlice":
        """The same bins in units of `means`, as a function of σ in units of `sigma`."""
        signal, background, pull, signal_variance, background_variance = self.totals
        unit = 1 / jnp.where(means > 0, means, 1)
        totals = Totals(sigma * signal * unit, jnp.where(means > 0, background * unit, 1))
        if pull is not None:
            totals = Totals(
                *totals[:2], pull * unit, sigma * sigma * signal_variance, background_variance
            )
        return LinearSlice(
            totals, self.counts, None if self.floor is None else self.floor * unit, None
        )

    def columns(self) -> "LinearSlice":
        """With counts that broadcast against [bin, point]."""
        return dataclasses.replace(self, counts=self.counts.reshape(len(self.counts), -1))

    def log_likelihood(self, sigma: Array) -> Array:
        if self.cushion is not None:
            return cushioned_poisson(self.counts, self.means(sigma), self.cushion)
        return poisson(self.counts, self.means(sigma))

    def acceptance(self, included: Array) -> Array:
        """A_tot (eq. 4.13), summed over the bins where `included` is 1."""
        return matmul(included, self.totals.signal)

    def events(self, sigma: Array, included: Array) -> tuple[Array, Array]:
        """μ_S (eq. 4.4) and ∂μ_S/∂σ."""
        acceptance = self.acceptance(included)
        return sigma * acceptance, acceptance

    def where_signal(self) -> "LinearSlice":
        """Only the bins that depend on σ."""
        if len(self.signal_bins) == len(self.counts):
            return self
        totals, counts, floor = jax.tree.map(
            lambda array: rows(array, self.signal_bins), (self.totals, self.counts, self.floor)
        )
        return LinearSlice(totals, counts, floor, self.signal_bins)

    def support(self) -> tuple[Array, Array]:
        """The interval of σ ≥ 0 on which no bin's mean is negative."""
        signal, background = self.totals.signal, self.totals.background
        crossing = -background / jnp.where(signal == 0, 1, signal)
        binding = True if self.floor is None else jnp.isinf(self.floor)
        lower = jnp.where(binding & (signal > 0) & (crossing > 0), crossing, 0)
        upper = jnp.where(binding & (signal < 0), crossing, jnp.inf)
        return lower.max(axis=0), upper.min(axis=0)


@pytree
class CurvedSlice:
    """The same, where σ also acts through a shape or a formula and each σ costs a full pass."""

    likelihood: "Binned"
    x: Array

    def _at(self, sigma: Array) -> LinearSlice:
        return self.likelihood.linear_slice(jnp.asarray(self.x).at[-1].set(sigma))

    def means(self, sigma: Array) -> Array:
        return self._at(sigma).means(1.0)

    def log_likelihood(self, sigma: Array) -> Array:
        return self._at(sigma).log_likelihood(1.0)

    def acceptance(self, included: Array) -> Array:
        return self._at(1.0).acceptance(included)

    events = LinearSlice.events


@pytree
class Binned:
    """A binned model as JAX sees it. Its numbers are leaves, so new data reuse compiled code."""

    space: Space
    yields: Yields
    counts: Array
    floor: Array
    signal_bins: Array
    linear: bool = static()
    cushion: Array = None  # [bin, 1], in a draft that steers chains

    def linear_slice(self, x: Array) -> LinearSlice:
        return LinearSlice(self.yields(x), self.counts, self.floor, self.signal_bins, self.cushion)

    def slice(self, x: Array) -> LinearSlice | CurvedSlice:
        return self.linear_slice(x) if self.linear else CurvedSlice(self, x)
