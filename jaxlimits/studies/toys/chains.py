"""A few chains for each of many pseudo-experiments, where no proposal fits the posterior."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlimits.inference.chains import advance_group, log_proposal_of
from jaxlimits.inference.funnels import Funnels
from jaxlimits.inference.hamiltonian import BLOCK, Tilt, Tuning
from jaxlimits.inference.tries import AT_ONCE
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array
from jaxlimits.numerics.randomness import new_seed
from jaxlimits.studies.toys.block import Block, in_rows
from jaxlimits.studies.toys.sums import UNITS, Shares, Sums

_MOST_WARM_UP = 12  # shares
_LEAST_ACCEPTANCE = 0.45


class Moves(NamedTuple):
    tuning: Tuning
    step_size: Array
    funnels: Funnels
    cushion: Array


class ToyChains:
    """They take the mass matrix and the step size that the reference's chains settled on."""

    share = BLOCK * UNITS
    patience = 5.0  # the most points, times the square of the precision

    def __init__(
        self,
        block: Block,
        moves: Moves,
        starts: Array,
        sums: Sums,
        generator: np.random.Generator,
    ) -> None:
        self.block, (self.tuning, self.step_size, self.funnels, cushion) = block, moves
        self.draft = block.problem.cushioned(cushion)
        self.position = starts  # [coordinate, unit, toy]
        self.sums, self.generator = sums, generator
        self.lots = min(block.batch // self.share, 128 if devices.accelerated() else 4)
        self.tilted_at = sums.cut.copy()
        self.height, self.acceptance = np.zeros((2, UNITS, block.count))

    def _advance(self, task: tuple[Array, Array]) -> Shares:
        (toy, seed), tilt = task, self.tuning.tilt
        owner, size = np.tile(toy, UNITS), len(self.position)
        cut = self.tilted_at[None, owner]
        tilt = Tilt(cut, cut * tilt.width / tilt.cut, tilt.boost)
        given = functools.partial(self.block.given, self.draft, toy)
        start = self.position[..., toy].reshape(size, -1)
        start = self.funnels.crossed(given(UNITS * AT_ONCE), tilt, start, seed)
        tuning = self.tuning._replace(tilt=tilt)
        moved = advance_group(given(UNITS), tuning, self.step_size, (start, seed))
        states, real = moved.states, toy >= 0
        for kept, new in (
            (self.position, states.position[-1]),
            (self.height, np.maximum(states.log_density, -1e30).mean(axis=0)),
            (self.acceptance, moved.accepted.mean(axis=0)),
        ):
            kept[..., toy[real]] = new.reshape(*kept.shape[:-1], -1)[..., real]
        found, cuts = self.block.measure(toy, np.hstack(states.position), self.sums.cut)
        log_weight = found.masses.log_mass - log_proposal_of(found, states.log_density.ravel())
        return self.sums.shares(toy[None], log_weight, found.masses, cuts)

    def add(self, shares: Array, tick: Callable[[], None]) -> None:
        """Give each pseudo-experiment this many more shares of draws."""
        for turn in range(shares.max()):
            rows = in_rows(np.flatnonzero(shares > turn), self.lots)
            tasks = [(toy, new_seed(self.generator)) for toy in rows]
            for summed in devices.pipeline(self._advance, tasks):
                self.sums.add(summed)
                tick()

    def warm_up(self, tick: Callable[[], None]) -> Array:
        """Run until each toy's log density and cut stop moving; return the toys that settled."""
        waiting = np.ones(self.block.count, bool)
        for turn in range(_MOST_WARM_UP):
            before = self.height.copy()
            self.add(waiting.astype(int), tick)
            found, rise = self.sums.estimate(), self.height - before
            self.sums.move(found, waiting)
            self.sums.forget(waiting)
            self.tilted_at = np.where(waiting, self.sums.cut, self.tilted_at)
            steady = np.abs(rise.mean(axis=0)) < 3 * rise.std(axis=0, ddof=1) / np.sqrt(UNITS)
            moving = (self.acceptance.min(axis=0) > 0) & (
                self.acceptance.mean(axis=0) > _LEAST_ACCEPTANCE
            )
            together = np.ptp(self.height, axis=0) < 12 + 4 * np.sqrt(len(self.position))
            waiting &= ~(steady & moving & together & (found.distance < 1.5) & (turn > 0))
            # A chain that is stuck or far below the others restarts from the highest one.
            lost = waiting & (
                (self.acceptance == 0)
                | (~together & (self.height < np.median(self.height, axis=0)))
            )
            best = self.position[:, self.height.argmax(axis=0), np.arange(len(waiting))]
            self.position = np.where(lost, best[:, None], self.position)
            if turn >= 3 and np.all(self.acceptance.mean(axis=0)[waiting] < 0.1):
                break
        self.block.spoiled[:] = False
        return ~waiting
