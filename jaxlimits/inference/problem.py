"""A model and a signal prior, made ready to integrate."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxlimits.errors import ConvergenceError
from jaxlimits.inference import measure as rules
from jaxlimits.inference.bend import Bend
from jaxlimits.inference.measure import Masses, Measurement, Rule, measure, unpacked
from jaxlimits.inference.target import Target, Weighting
from jaxlimits.model.base import DENSE_DIMENSION, BaseModel
from jaxlimits.model.custom import CustomModel
from jaxlimits.model.model import Model
from jaxlimits.model.propriety import examine
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.base import Prior
from jaxlimits.priors.signal import SignalPrior


class Problem:
    """A position is (u, z): the coordinate of σ, then one for each sampled nuisance.

    `rule` integrates σ out at each z. Where it is None, σ is sampled with the nuisances.
    """

    def __init__(self, model: BaseModel, prior: SignalPrior, moment: float = 0.0) -> None:
        verdict = examine(model, prior, moment)
        self.model, self.prior, self.undecided = verdict.model, prior, verdict.undecided
        self.artificially_bounded = verdict.artificially_bounded
        self.dimension = len(self.model.sampled)
        weighting = Weighting.of(self.model, prior, verdict.events_without_background)
        self.weighting = dataclasses.replace(weighting, moment=np.float64(moment))
        self.concave = (
            isinstance(self.model, Model)
            and self.model.likelihood.linear
            and weighting.is_power_law
        )
        self.rule: Rule | None = None
        self.depth = 36.0
        scale, follows, typical = self._first_scale()
        ceiling = weighting.cutoff if weighting.correlated == follows else np.inf
        numbers = np.float64(scale), np.bool_(follows), np.float64(ceiling), np.float64(typical)
        self.target = devices.resident(
            Target(self.model.likelihood, self.weighting, *numbers, Bend.straight(self.model))
        )

    def _first_scale(self) -> tuple[float, bool, float]:
        """A rough μ_S, or a rough σ where μ_S is not a useful coordinate; and a typical σ."""
        prior, weighting = self.prior, self.weighting
        sigma, acceptance = rough_sigma(self.model, weighting.included)
        if isinstance(prior, Prior):
            return max(float(prior.quantile(0.7)), 1e-3 * prior.moments()[1]), False, sigma
        if isinstance(self.model, CustomModel) and self.model.eta is not None:
            return min(sigma, weighting.cutoff / 2), True, sigma
        close_cutoff = not weighting.correlated and weighting.cutoff < 10 * sigma
        if close_cutoff or not (self.concave and acceptance > 0):
            return min(sigma, weighting.cutoff / 2), False, sigma
        cutoff = weighting.cutoff * (1 if weighting.correlated else acceptance)
        return min(sigma * acceptance, cutoff / 2), True, sigma

    def changed(self, rule: Rule | None = None, **numbers: float | bool | Bend) -> "Problem":
        """A copy with another rule, or other numbers in the target."""
        problem = copy.copy(self)
        problem.__dict__.pop("draft", None)
        problem.rule = rule or self.rule
        leaves: dict[str, Any] = devices.resident(jax.tree.map(np.asarray, numbers))
        problem.target = dataclasses.replace(self.target, **leaves)
        return problem

    def for_sampling(self, levels: Array, precision: float, whole: bool = False) -> "Problem":
        """With the cheapest rule whose error is far below the Monte Carlo error.

        `whole` promises that the counts will be replaced by whole numbers.
        """
        if not self.concave:
            return self
        assert isinstance(self.model, Model)
        weighting, tail = self.weighting, min(min(levels), 1 - max(levels))
        counts = self.model.observed[self.model.likelihood.signal_bins]
        # σ^n has a branch point just below zero when n is small and not whole.
        branched = not whole and np.any((counts < 2) & (counts % 1 > 0))
        regular = weighting.gamma == weighting.moment == 0 and not branched
        if (
            weighting.gamma - weighting.lone_events > 0.67
            or weighting.gamma >= 1
            or precision < 5e-5
        ):
            return self.changed(rules.EXACT)
        quick = regular and tail >= 0.004 and precision >= 3e-4
        problem = self.changed(rules.QUICK if quick else rules.CAREFUL)
        problem.depth = (8.0 if quick else 11.0) - np.log(tail)
        return problem

    def for_quadrature(self) -> "Problem":
        problem = self.changed(rules.EXACT if self.concave else rules.GENERAL)
        problem.depth = 36.0
        return problem

    @property
    def chart(self) -> dict[str, Any]:
        """The numbers that define a position, for `changed`."""
        names = ("scale", "follows", "ceiling", "typical", "bend")
        return jax.device_get({name: getattr(self.target, name) for name in names})

    @property
    def few_nuisances(self) -> bool:
        """Whether quadrature is quicker than sampling."""
        return self.dimension <= (2 if self.concave else 1)

    @functools.cached_property
    def constrained(self) -> Array:
        """The coordinates of the nuisances that are not free factors, shared ones first."""
        return 1 + np.flatnonzero([not p.free for p in self.model.sampled])

    @functools.cached_property
    def draft(self) -> Target:
        return dataclasses.replace(self.target, likelihood=devices.resident(self.model.draft))

    def cushioned(self, cushion: Array) -> Target:
        """The draft with its walls softened over this many events in each bin."""
        if cushion is None:
            return self.draft
        likelihood = dataclasses.replace(self.draft.likelihood, cushion=devices.resident(cushion))
        return dataclasses.replace(self.draft, likelihood=likelihood)

    @functools.cached_property
    def width(self) -> int:
        """How many numbers one point needs at once."""
        likelihood = self.model.likelihood
        return max(
            self.dimension, len(likelihood.yields.nominal) if isinstance(self.model, Model) else 256
        )

    @property
    def bins_with_signal(self) -> int:
        """What one value of σ costs, in bins; a guess for a user's own likelihood."""
        return len(self.model.likelihood.signal_bins) if self.concave else 8

    @property
    def batch(self) -> int:
        if self.rule in (rules.EXACT, rules.GENERAL):
            return devices.batch_size(self.width * 16, 64, 256)
        # Importance sampling takes its error from within a batch, so that must stay large.
        smallest = 32 if self.dimension > DENSE_DIMENSION else 128
        return devices.batch_size(self.width, smallest, 1024 if self.width < 100 else 512)

    def measure_batch(self, position: Array, cuts: Array) -> tuple[Array, Array]:
        """Run the compiled program on exactly `batch` points."""
        return measure(self.target, position, cuts, self.rule, np.float64(self.depth))

    def probe(self, position: Array) -> Measurement:
        """The posterior and the bin means at any number of positions, with no integral."""

        def run(position: Array, cuts: Array) -> tuple[Array, Array]:
            return measure(self.target, position, cuts, self.rule, np.float64(0))

        return unpacked(
            *devices.in_batches(run, self.batch, position, np.ones((1, position.shape[1])))
        )

    def measure(self, position: Array, cuts: Array) -> Measurement:
        """The integral at any number of positions. Cuts are [cut] or [cut, point]."""
        cuts = np.asarray(cuts, float)
        cuts = np.broadcast_to(cuts.reshape(len(cuts), -1), (len(cuts), position.shape[1]))
        packed = devices.in_batches(
            lambda *part: self.measure_batch(*part)[0], self.batch, position, cuts
        )
        return self.completed(packed, cuts)

    def completed(self, packed: Array, cuts: Array) -> Measurement:
        """Unpack a measurement, and fill in F(θ) as a step where σ is sampled."""
        found = unpacked(packed)
        if not np.all(found.masses.log_mass < np.inf):
            raise ConvergenceError(
                "the integral over σ is infinite or undefined at some values of the nuisances: "
                "the signal may vanish there, or the likelihood overflow"
            )
        if self.rule is not None:
            return found
        below = (found.sigma <= cuts).astype(float)
        masses: Masses = found.masses._replace(below=below, above=1 - below, density=0 * below)
        return found._replace(masses=masses)

    def conditional_quantiles(self, position: Array, level: Array) -> Array:
        """At each position, the σ below which its conditional posterior holds `level`."""
        found = self.measure(position, np.ones(1))
        if self.rule is None:
            return found.sigma
        low, high = found.masses.lower, np.maximum(found.masses.upper, found.masses.lower)
        sigma = low + (high - low) / 4
        for _ in range(60):
            masses = self.measure(position, sigma[None]).masses
            miss = np.where(np.isfinite(masses.log_mass), level - masses.below[0], 0)
            if np.abs(miss).max() < 1e-3:
                break
            low, high = np.where(miss > 0, sigma, low), np.where(miss > 0, high, sigma)
            newton = sigma + miss / np.maximum(masses.density[0], 1e-300)
            sigma = np.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        return sigma

    def at_sigma(self, position: Array, sigma: Array) -> Array:
        """The positions moved to about these values of σ: closely, unless near 0 or a cutoff."""
        centred = np.vstack([0 * sigma, position[1:]])
        return np.vstack([3 * (np.cbrt(sigma / self.probe(centred).sigma) - 1), position[1:]])

    def means_at(self, position: Array, sigma: Array) -> Array:
        """The bin means at the nuisances of some positions, and at the given σ for each."""
        fixed = self.changed(scale=float(sigma.min()), follows=False, ceiling=np.inf)
        u = 3 * (np.cbrt(sigma / sigma.min()) - 1)
        return fixed.probe(np.vstack([u, position[1:]])).means

    def coordinates(self, position: Array) -> Array:
        """The nuisances' coordinates in their priors' own charts."""
        return self.chart["bend"](position[1:])[0]

    def values(self, position: Array) -> Array:
        """The parameters' values at some positions, in the order of `model.rows`."""
        return self.model.likelihood.space.unfold(self.coordinates(position))[0]


def rough_sigma(model: BaseModel, included: Array = None) -> tuple[float, float]:
    """The order of magnitude of the limit, and A_tot, from the yields at the starting values."""
    typical = abs(float(model.poi.start)) or 1.0
    if not isinstance(model, Model) or not model.likelihood.linear:
        return typical, 0.0
    signal, background = model.rough_yields()
    weight = signal / (model.observed + 1 + (0.1 * background) ** 2)
    if not weight @ signal > 0:
        return typical, 0.0
    excess = max(weight @ (model.observed - background), 0)
    acceptance = signal.sum() if included is None else signal @ included
    return float((excess + np.sqrt(weight @ signal)) / (weight @ signal)), float(acceptance)
