"""A move that takes chains into and out of the funnel that a very large factor opens.

A systematic that multiplies a sample by ten at 1σ does so by a thousand at 3σ. The other
nuisances are then tightly bound, and σ may be far larger. Trajectories seldom get there.
"""

from typing import NamedTuple

import numpy as np

from jaxlimits.inference.hamiltonian import Tilt
from jaxlimits.inference.laplace import Mode
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.target import Target
from jaxlimits.inference.tries import picked
from jaxlimits.numerics.arrays import Array

_MOUTH, _FAR = 1.5, 3.5
_TRIES = 32
_OUTWARD, _WIDTH, _SIGMA_WIDTH = 1.0, 1.5, 1.8


class Funnels(NamedTuple):
    """For each, the mean and width [funnel, 2] with which u and its coordinate are redrawn."""

    coordinates: Array
    means: Array
    widths: Array

    def shares(self, position: Array) -> Array:
        """The share of these positions that lies in each funnel."""
        return np.mean(position[self.coordinates] * self.means[:, 1:] > _MOUTH * _OUTWARD, axis=1)

    def crossed(self, draft: Target, tilt: Tilt, position: Array, seed: Array) -> Array:
        """Draw many values of u and of one such coordinate, and pick among them and the old."""
        if not len(self.coordinates):
            return position
        generator, chains = np.random.default_rng(seed), position.shape[1]
        which = generator.integers(len(self.coordinates), size=chains)
        moving = np.stack([0 * which, self.coordinates[which]])[:, None], np.arange(chains)
        mean, width = self.means[which].T[:, None], self.widths[which].T[:, None]
        scores = generator.standard_normal((2, _TRIES, chains))
        scores[:, :1] = (position[moving] - mean) / width
        # σ grows as fast as the factor, so u needs far heavier tails than a normal's.
        scores[0, 0] = np.arcsinh(scores[0, 0])
        log_proposal = -(scores**2).sum(axis=0) / 2 - np.log(np.cosh(scores[0]))
        scores[0] = np.sinh(scores[0])
        trials = np.repeat(position[:, None], _TRIES, axis=1)
        trials[moving[0], np.arange(_TRIES)[:, None], moving[1]] = mean + width * scores
        return picked(draft, tilt, trials, log_proposal, generator)


def find_funnels(problem: Problem, mode: Mode) -> Funnels:
    """The constrained coordinates along which a bin's mean grows faster than a parabola."""
    whitening = mode.whitening
    index = problem.constrained[problem.constrained < whitening.shared]
    moves = np.zeros((len(whitening.mean), 4, len(index)))
    moves[index, :, np.arange(len(index))] = np.array([0.5, -0.5, 1, -1]) * _FAR
    positions = np.hstack([0 * whitening.mean[:, None], *moves.swapaxes(0, 1)])
    means = problem.probe(whitening.mean[:, None] + positions).means
    explosive = np.zeros((2, len(index)), bool)
    if means is not None:
        change = np.abs(means[:, 1:] - means[:, :1]) / np.sqrt(np.abs(means[:, :1]) + 1)
        near, far = np.nan_to_num(change, nan=np.inf).max(axis=0).reshape(2, 2, -1)
        explosive = (far > 6 * near.max(axis=0)) & (far > 5)
    side, found = np.nonzero(explosive)
    spread = _SIGMA_WIDTH * whitening.widths[0]
    return Funnels(
        index[found],
        np.column_stack([0 * side + whitening.mean[0] + spread / 2, _OUTWARD * (1 - 2 * side)]),
        np.tile([spread, _WIDTH], (len(found), 1)),
    )
