"""Peaks of the posterior that no trajectory connects, and a move between them.

A second peak of one nuisance may need others to make up for it, so that changing one coordinate
cannot reach it. It is found by climbing from where such peaks start: the components of a mixed
prior, and the far side of a systematic whose two variations do not oppose each other.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jaxlimits.inference.hamiltonian import Tilt
from jaxlimits.inference.laplace import Mode, climb
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.target import Target
from jaxlimits.inference.tries import AT_ONCE, picked
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array

_APART = 3.0  # posterior widths
_BARRIER = 2.5  # in the log density
_NEGLIGIBLE, _NEGLIGIBLE_PLATEAU = 12.0, 9.0  # in the log mass
_MOST_STARTS, _PATTERNS = 64, 8
_VISIBLE = 1.5  # Poisson errors
_STEP = 1e-3
_TOGETHER = int(np.log2(AT_ONCE))

Start = dict[int, float]  # new values of some coordinates


class Peaks(NamedTuple):
    """For each peak but the mode: the step to it [coordinate, peak], and its share of the mass."""

    shifts: Array
    shares: Array

    def __bool__(self) -> bool:
        return bool(len(self.shares))

    @property
    def smallest_share(self) -> float:
        return float(self.shares.min(initial=1 - self.shares.sum()))

    def seeded(self, position: Array) -> Array:
        """Every other chain moved to a peak, so that R̂ shows if the move fails to mix them."""
        shifts = np.zeros_like(position)
        if self:
            shifts[:, ::2] = self.shifts[:, np.arange(position.shape[1] // 2) % len(self.shares)]
        return position + shifts

    def crossed(self, draft: Target, tilt: Tilt, position: Array, seed: Array) -> Array:
        """Pick among the corners of a box whose edges are a few of the shifts.

        Random signs make the old position a random corner, which leaves the density invariant.
        """
        if not self:
            return position
        generator = np.random.default_rng([*seed, 1])
        chosen = generator.permutation(len(self.shares))[:_TOGETHER]
        corners = np.arange(AT_ONCE) >> np.arange(len(chosen))[:, None] & 1
        signs = generator.choice([-1, 1], (len(chosen), 1, position.shape[1]))
        steps = np.tensordot(self.shifts[:, chosen], corners[..., None] * signs, 1)
        return picked(draft, tilt, position[:, None] + steps, 0.0, generator)


def find_peaks(problem: Problem, mode: Mode) -> Peaks:
    centre, widths = mode.whitening.mean, mode.whitening.widths
    mixed = [
        {i: z}
        for i, parameter in enumerate(problem.model.sampled, 1)
        for z in parameter.prior.peaks
        if abs(z - centre[i]) > _APART * widths[i]
    ]
    found: list[Mode] = []

    def explore(start: Start, origin: Mode = mode) -> bool:
        known = mode, *found
        # Two shifts in a row reach these already.
        sums = np.array([other.whitening.mean for other in known]) + origin.whitening.mean - centre
        for peak in _climbed(problem, origin, start, mode.log_mass):
            new = origin is mode or _distance(peak, sums) > _APART
            if new and all(_separate(problem, peak, other) for other in known):
                found.append(peak)
                return True
        return False

    reached = [explore(start) for start in mixed]
    # Two priors can make up for each other, where neither could move alone.
    pairs = (
        a | b
        for (a, has_a), (b, has_b) in itertools.combinations(zip(mixed, reached, strict=True), 2)
        if a.keys() != b.keys() and not (has_a and has_b)
    )
    sides = _mirrors(problem, mode) + _sign_patterns(problem, mode)
    for start in (*itertools.islice(pairs, _MOST_STARTS), *sides):
        explore(start)
    # `found` grows while this runs, so the search goes on from each new peak.
    onward = ((start, peak) for peak in found for start in _mirrors(problem, peak))
    for start, peak in itertools.islice(onward, _MOST_STARTS):
        explore(start, peak)
    log_mass = np.array([peak.log_mass for peak in (mode, *found)])
    mass = np.exp(log_mass - log_mass.max())
    shifts = np.reshape([peak.whitening.mean - centre for peak in found], (-1, len(centre)))
    return Peaks(shifts.T, mass[1:] / mass.sum())


def _mirrors(problem: Problem, mode: Mode) -> list[Start]:
    """The mirror images of pulled nuisances, unless their two variations oppose each other."""
    centre, model = mode.whitening.mean, problem.model
    far = 2 * np.abs(centre) > _APART * mode.whitening.widths
    pulled = problem.constrained[far[problem.constrained]]
    if len(pulled) and isinstance(model, Model):
        cosine, _ = _variations(problem, model, mode, pulled, centre[pulled])
        pulled = pulled[np.any(cosine > -0.5, axis=0)]
    return [{i: -centre[i]} for i in pulled.tolist()]


def _sign_patterns(problem: Problem, mode: Mode) -> list[Start]:
    """Starts at ±1 in the nuisances whose effect turns a corner that the data can see."""
    model = problem.model
    shared = problem.constrained[problem.constrained < mode.whitening.shared]
    if not len(shared) or not isinstance(model, Model):
        return []
    cosine, (small, large) = _variations(problem, model, mode, shared, 1.0)
    turned, one_sided = (cosine > -0.8) & (small > _VISIBLE), large > 3 * small + 2 * _VISIBLE
    order = np.argsort(-large[1])
    kinked = shared[order][np.any(turned | one_sided, axis=0)[order]].tolist()
    alone = [{i: -np.copysign(1.0, mode.whitening.mean[i])} for i in kinked[:_PATTERNS]]
    if len(kinked) < 2:
        return alone
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PATTERNS, len(kinked)))
    signs[:, :3] = np.array(list(itertools.product([-1, 1], repeat=3)))[:, : len(kinked)]
    return alone + [dict(zip(kinked, row, strict=True)) for row in np.unique(signs, axis=0)]


def _variations(
    problem: Problem, model: Model, mode: Mode, index: Array, reach: Array
) -> tuple[Array, Array]:
    """How the bins move from 0 to ±reach: the cosine of the two, and their sizes in Poisson errors.

    The first row is before the other nuisances respond, and the second after.
    """
    centre, dense = mode.whitening.mean[:, None], mode.whitening.dense
    axes = np.arange(len(centre))[:, None] == index
    steps = [axes * (side * reach - centre) for side in (0, 1, -1)]
    trials = centre + np.hstack([0 * centre, *steps, _STEP * dense])
    means = np.nan_to_num(problem.probe(trials).means)
    mean, counts = means[:, :1].clip(1e-6), model.observed[:, None]
    moved = (means[:, 1:] - means[:, :1]) * np.sqrt(np.maximum(counts, mean)) / mean
    middle, up, down, response = np.split(moved, len(index) * np.arange(1, 4), axis=1)
    sides = np.stack([up, down]) - middle
    absorbed = response.T @ sides / _STEP
    held = dense[index].T / mode.whitening.widths[index]
    absorbed -= held * (held * absorbed).sum(axis=1, keepdims=True)
    before, taken = (np.einsum("aik,bik->abk", a, a) for a in (sides, absorbed))
    products = np.stack([before, before - taken], axis=2)
    sizes = np.sqrt(np.maximum([products[0, 0], products[1, 1]], 0))
    with np.errstate(invalid="ignore", divide="ignore"):
        return products[0, 1] / sizes.prod(axis=0), np.sort(sizes, axis=0)


def _climbed(problem: Problem, origin: Mode, start: Start, log_mass: float) -> list[Mode]:
    """The peak above a start; then the start with the others settled, which may be a plateau."""
    position = origin.whitening.mean.copy()
    position[list(start)] = list(start.values())
    if not np.isfinite(problem.probe(position[:, None]).log_joint[0]):
        return []
    settled = climb(problem, position, list(start), steps=2).whitening.mean
    heights = problem.probe(np.column_stack([settled, origin.whitening.mean])).log_joint
    plateau = origin._replace(
        whitening=dataclasses.replace(origin.whitening, mean=settled),
        log_mass=origin.log_mass + heights[0] - heights[1],
    )
    peak = climb(problem, settled, floor=log_mass - _NEGLIGIBLE)
    candidates = (peak, _NEGLIGIBLE), (plateau, _NEGLIGIBLE_PLATEAU)
    return [found for found, depth in candidates if found.log_mass > log_mass - depth]


def _distance(peak: Mode, others: Array) -> float:
    """From a peak to the nearest of `others` [point, coordinate], in its widths on one axis."""
    return (np.abs(others - peak.whitening.mean) / peak.whitening.widths).max(axis=1).min()


def _separate(problem: Problem, peak: Mode, other: Mode) -> bool:
    """Whether a barrier stands between them, or a plateau that chains are slow to cross."""
    if _distance(other, peak.whitening.mean[None]) > 2 * _APART:
        return True
    line = np.linspace(peak.whitening.mean, other.whitening.mean, 17, axis=1)
    height = problem.probe(line).log_joint
    return bool(height.min() < min(height[0], height[-1]) - _BARRIER)
