"""Peaks of the posterior that no trajectory connects, and a move between them.

A second peak of one nuisance may need others to make up for it, so that changing one coordinate
cannot reach it. It is found by climbing from where such peaks start: the components of a mixed
prior, and the far side of a systematic whose two variations do not oppose each other.
"""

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
_BARRIER, _NEGLIGIBLE = 2.5, 12.0  # in the log density; in the log mass
_MOST_PAIRS = 64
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

    def explore(start: Start) -> bool:
        peak = _climbed(problem, mode, start)
        if peak and all(_separate(problem, peak, other) for other in (mode, *found)):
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
    for start in (*itertools.islice(pairs, _MOST_PAIRS), *_mirrors(problem, mode)):
        explore(start)
    log_mass = np.array([peak.log_mass for peak in (mode, *found)])
    mass = np.exp(log_mass - log_mass.max())
    shifts = np.reshape([peak.whitening.mean - centre for peak in found], (-1, len(centre)))
    return Peaks(shifts.T, mass[1:] / mass.sum())


def _mirrors(problem: Problem, mode: Mode) -> list[Start]:
    """The mirror images of pulled nuisances, unless their two variations oppose each other."""
    centre = mode.whitening.mean
    constrained = np.array([False, *(not p.free for p in problem.model.sampled)])
    pulled = np.flatnonzero(constrained & (2 * np.abs(centre) > _APART * mode.whitening.widths))
    if len(pulled) and isinstance(problem.model, Model):
        pulled = pulled[~_opposed(problem, mode, pulled)]
    return [{i: -centre[i]} for i in pulled.tolist()]


def _opposed(problem: Problem, mode: Mode, index: Array) -> Array:
    """Whether the two sides move the bins apart, both before and after the others respond."""
    centre, dense = mode.whitening.mean[:, None], mode.whitening.dense
    own = centre * (np.arange(len(centre))[:, None] == index)
    trials = centre + np.hstack([0 * centre, -own, -2 * own, _STEP * dense])
    means = np.nan_to_num(problem.probe(trials).means)
    mean, counts = means[:, :1].clip(1e-6), problem.model.observed[:, None]
    moved = (means[:, 1:] - means[:, :1]) * np.sqrt(np.maximum(counts, mean)) / mean
    middle, far, response = np.split(moved, [len(index), 2 * len(index)], axis=1)
    sides = np.stack([-middle, far - middle])
    absorbed = response.T @ sides / _STEP
    held = dense[index].T / mode.whitening.widths[index]
    absorbed -= held * (held * absorbed).sum(axis=1, keepdims=True)
    before, taken = (np.einsum("aik,bik->abk", a, a) for a in (sides, absorbed))
    products = np.stack([before, before - taken], axis=2)
    sizes = np.sqrt(np.maximum(products[0, 0] * products[1, 1], 0))
    return np.all(products[0, 1] <= -0.5 * sizes, axis=0)


def _climbed(problem: Problem, mode: Mode, start: Start) -> Mode | None:
    position, floor = mode.whitening.mean.copy(), mode.log_mass - _NEGLIGIBLE
    position[list(start)] = list(start.values())
    if not np.isfinite(problem.probe(position[:, None]).log_joint[0]):
        return None
    peak = climb(problem, position, floor=floor)
    return peak if peak.log_mass > floor else None


def _separate(problem: Problem, first: Mode, second: Mode) -> bool:
    line = np.linspace(first.whitening.mean, second.whitening.mean, 17, axis=1)
    height = problem.probe(line).log_joint
    return bool(height.min() < min(height[0], height[-1]) - _BARRIER)
