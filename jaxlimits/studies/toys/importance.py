"""Importance sampling of many pseudo-experiments, from one proposal that is moved for each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlimits.inference.measure import Measurement
from jaxlimits.inference.proposal import Lattice, Proposal, draw
from jaxlimits.inference.tuning import Training
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, joined
from jaxlimits.numerics.randomness import new_seed
from jaxlimits.studies.toys.block import Block, in_rows
from jaxlimits.studies.toys.sums import UNITS, Estimate, Shares, Sums

_CALLS = 4  # that are summed together
_POOR, _PILOT = 0.15, 2048  # an effective share of the points, and until how many to act on it


class _Task(NamedTuple):
    """Some calls: each lot's toy and the number of that toy's share, and the seeds."""

    toy: Array
    number: Array
    seeds: list[Array]


class ToyImportance:
    share = 4 * UNITS  # points that one pseudo-experiment gets at a time
    patience = 50.0  # the most points, times the square of the precision

    def __init__(
        self,
        block: Block,
        proposal: Proposal,
        shift: Array,
        sums: Sums,
        generator: np.random.Generator,
    ) -> None:
        self.block, self.sums, self.generator = block, sums, generator
        self.proposal, self.joint = devices.resident(proposal.aimed()), block.problem.rule is None
        self.lattice = Lattice(generator, UNITS, block.count)
        self.drawn = np.zeros(block.count, int)
        self.shift = shift * np.append(self.joint, np.ones(len(shift) - 1))[:, None]

    def _tasks(self, shares: Array) -> list[_Task]:
        toy = np.repeat(np.arange(len(shares)), shares)
        number = self.drawn[toy] + np.arange(len(toy)) - np.searchsorted(toy, toy)
        self.drawn += shares
        toy, number = (in_rows(a, self.block.batch // self.share) for a in (toy, number))
        calls = (slice(start, start + _CALLS) for start in range(0, len(toy), _CALLS))
        return [_Task(toy[c], number[c], [new_seed(self.generator) for _ in toy[c]]) for c in calls]

    def _draw(self, task: _Task) -> tuple[Shares, list[Array], Array, Measurement]:
        positions, parts = [], []
        for lots, number, seed in zip(*task, strict=True):
            even = None if self.joint else self.lattice.at(number, lots)
            position, log_proposal = map(
                np.asarray, draw(self.proposal, seed, self.block.batch, even)
            )
            moved = position + np.tile(self.shift[:, lots], self.share)
            positions.append(position)
            parts.append((*self.block.measure(lots, moved, self.sums.cut), log_proposal))
        found, cuts, log_proposal = joined(parts)
        drawn = self.joint or self.block.problem.dimension
        log_weight = found.masses.log_mass - (log_proposal if drawn else 0)
        return (
            self.sums.shares(task.toy, log_weight, found.masses, cuts),
            positions,
            log_weight,
            found,
        )

    def add(self, shares: Array, tick: Callable[[], None]) -> None:
        """Give each pseudo-experiment this many more shares of points."""
        for summed, *_ in devices.pipeline(self._draw, self._tasks(shares)):
            self.sums.add(summed)
            tick()

    def training(self, shares: Array) -> tuple[Training, Array]:
        """The same, keeping the points before their shifts; and which toy has each.

        The weights of each toy add up to one.
        """
        tasks, parts = self._tasks(shares), []
        for task, (summed, positions, log_weight, found) in zip(
            tasks, devices.pipeline(self._draw, tasks), strict=True
        ):
            self.sums.add(summed)
            owner, tail = np.tile(task.toy, self.share).ravel(), self.sums.tail(found.masses)
            parts.append((owner, joined(positions), log_weight, found.masses.log_mass, tail))
        whole = joined(parts)
        owner, position, log_weight, log_mass, tail = (a[..., whole[0] >= 0] for a in whole)
        sums, log_total = self.sums, self.sums.log_mass[owner]
        weight = np.exp(log_weight - log_total)
        weight /= np.maximum(np.bincount(owner, weight), 1e-300)[owner]
        residual = sums.sign * (np.bincount(owner, weight * tail)[owner] - tail)
        residual /= np.sqrt(sums.wanted * (1 - sums.wanted))
        position = position[0 if self.joint else 1 :]
        return Training(position, weight, log_mass - log_total, residual[None], owner % 4), owner

    def repair(self, found: Estimate, chosen: Array, centre: Array) -> None:
        """Move poor proposals toward their weighted means, and discard the points they gave."""
        count = self.sums.count
        poor = chosen & (found.effective < _POOR * count) & (count <= _PILOT)
        if not poor.any():
            return
        means, effective = weighted_means(*self.training(4 * poor), len(poor))
        trust = effective / (effective + 0.5 * len(means))
        self.shift[-len(means) :, poor] += (trust * (means - centre[-len(means) :, None]))[:, poor]
        self.sums.forget(poor)


def weighted_means(training: Training, owner: Array, count: int) -> tuple[Array, Array]:
    """Each pseudo-experiment's mean position before its shift, and its effective sample size."""
    weight = training.weight
    means = np.array([np.bincount(owner, weight * row, count) for row in training.position])
    square = np.bincount(owner, weight * weight, count)
    return means, (square > 0) / np.maximum(square, 1e-300)
