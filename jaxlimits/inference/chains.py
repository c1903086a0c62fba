"""Many chains as a source of weighted points: their warm-up, their draws and their checks.

The chains move on the model's draft, tilted toward eq. 5.10. Each draw is weighted by the
exact posterior over that density, and σ is then integrated out at it.
"""

from collections import deque
from collections.abc import Iterator

import jax
import numpy as np

from jaxlimits.errors import ConvergenceError
from jaxlimits.inference.funnels import Funnels, find_funnels
from jaxlimits.inference.hamiltonian import BLOCK, Block, State, Tilt, Tuning, advance
from jaxlimits.inference.laplace import Mode
from jaxlimits.inference.measure import Measurement
from jaxlimits.inference.peaks import find_peaks
from jaxlimits.inference.points import Points, normalised, weighted_quantile
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.settings import Clock
from jaxlimits.inference.target import Target
from jaxlimits.inference.whitening import Whitening
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, joined
from jaxlimits.numerics.randomness import new_seed, normals

_WINDOWS = (1, 1, 2, 2, 4, 4, 8, 16, 32, 64, 128, 256)  # in blocks
_FUNNEL_BLOCKS = 32
_SOFTNESS = 0.4
_GROUPS = 2
_WARM = 0.35
MAX_RHAT = 1.12
_MAX_STEPS = 64


class Mixing:
    """Per-chain sums of each coordinate, from which R̂ follows."""

    def __init__(self, centre: Array) -> None:
        self.centre = centre[:, None]
        self.sums, self.squares, self.accepted, self.count = 0.0, 0.0, 0.0, 0

    def add(self, block: Block) -> None:
        offset = block.states.position - self.centre
        self.sums += offset.sum(axis=0)
        self.squares += np.einsum("ijk,ijk->j", offset, offset)
        self.accepted += block.accepted.sum(axis=0)
        self.count += BLOCK

    def between(self) -> Array:
        """The share of each coordinate's variance that lies between the chains' means."""
        means = np.asarray(self.sums) / self.count
        variance = self.squares / (self.count * means.shape[1]) - means.mean(axis=1) ** 2
        return np.where(variance > 0, means.var(axis=1) / np.maximum(variance, 1e-300), 1.0)

    @property
    def rhat(self) -> float:
        return float(np.sqrt((1 - 1 / self.count) / max(1 - self.between().max(), 1e-12)))

    @property
    def stuck(self) -> Array:
        return np.asarray(self.accepted) < 0.04 * self.count


def _count(problem: Problem) -> int:
    return 2048 if devices.accelerated() and problem.width < 5000 else 128


def _first_tuning(whitening: Whitening, levels: int) -> Tuning:
    untilted, size = Tilt(np.ones(levels), np.ones(levels), np.zeros(levels)), len(whitening.mean)
    return Tuning(whitening, untilted, np.arange(size + 1) / size, np.int64(5), np.float64(1.5))


def advance_group(
    draft: Target, tuning: Tuning, step_size: Array, group: tuple[Array, Array]
) -> Block:
    start, seed = group
    tuning = tuning._replace(whitening=tuning.whitening.single())
    noise = normals(seed, len(start), BLOCK * start.shape[1])
    moves = advance(draft, tuning, devices.spread(start), step_size, noise)
    return jax.tree.map(lambda array: np.asarray(array)[1::2], moves)


def log_proposal_of(found: Measurement, log_density: Array) -> Array:
    """What to divide the mass by, so that a draw's weight is the posterior over `log_density`."""
    alive = np.isfinite([found.log_joint, found.masses.log_mass, log_density]).all(axis=0)
    with np.errstate(invalid="ignore"):
        return np.where(alive, found.masses.log_mass - found.log_joint + log_density, np.inf)


def rehearse(problem: Problem, levels: int) -> None:
    """Compile the chains' program, by one step of no length."""
    size, local = problem.dimension + 1, len(problem.model.local_bins)
    still = Whitening(np.zeros(size), np.zeros((size, size - local)), np.zeros(local))
    group = np.zeros((size, _count(problem) // _GROUPS)), np.zeros(2, np.uint32)
    advance_group(
        problem.draft,
        _first_tuning(still, levels)._replace(steps=np.int64(0)),
        np.float64(0),
        group,
    )


class Chains:
    def __init__(
        self,
        problem: Problem,
        mode: Mode,
        levels: Array,
        generator: np.random.Generator,
        clock: Clock,
    ) -> None:
        self.problem, self.levels, self.generator, self.clock = problem, levels, generator, clock
        self.count = _count(problem)
        self.tuning = _first_tuning(mode.whitening, len(levels))
        self.step_size = np.float64(0.7 / (problem.dimension + 1) ** 0.25)
        self.funnels, self.peaks = find_funnels(problem, mode), find_peaks(problem, mode)
        self.position = self._scatter(mode)
        self.latest: deque[State] = deque(maxlen=4 if len(self.funnels.coordinates) else 0)
        self.softness = _SOFTNESS
        self._cushion(self.position, None)
        self.mixing = Mixing(mode.whitening.mean)

    def _scatter(self, mode: Mode) -> Array:
        """Draws from the Laplace approximation, pulled in where it is far too wide."""
        centre = self.peaks.seeded(np.tile(mode.whitening.mean[:, None], self.count))
        offset = mode.whitening.push(self.generator.standard_normal(centre.shape))
        shrinks = np.array([1, 0.5, 0.25, 0.1, 0.03, 0])
        trials = np.hstack([centre + shrink * offset for shrink in shrinks])
        values = self.problem.probe(trials).log_joint.reshape(len(shrinks), -1)
        return centre + offset * shrinks[np.argmax(values >= values[-1] - len(centre) - 10, axis=0)]

    def _cushion(self, position: Array, log_draft: Array) -> None:
        """Soften each wall in proportion to the bin's spread, unless that wastes many draws."""
        found, self.cushion = self.problem.probe(position), None
        alive = np.isfinite(found.log_joint)
        if log_draft is not None:
            weight = normalised(np.where(alive, found.log_joint - log_draft, -1e300))
            self.softness /= (
                1 if alive.mean() > 0.1 and weight @ weight * len(weight) < 1.7 else 2.5
            )
        if found.means is not None:
            means = found.means[:, alive] if alive.sum() > 8 else np.abs(np.nan_to_num(found.means))
            low, middle, high = np.quantile(means, [0.16, 0.5, 0.84], axis=1, keepdims=True)
            self.cushion = self.softness * np.minimum((high - low) / 2, middle) + 1e-12
        self.draft = self.problem.cushioned(self.cushion)

    def advance(self) -> Block:
        """Chains move in two groups, since two small programs use two cores better than one."""
        groups = [(start, new_seed(self.generator)) for start in np.hsplit(self.position, _GROUPS)]
        draft, tuning = self.draft, self.tuning

        def run(group: tuple[Array, Array]) -> Block:
            start, seed = group
            for move in (self.funnels, self.peaks):
                start = move.crossed(draft, tuning.tilt, start, seed)
            return advance_group(draft, tuning, self.step_size, (start, seed))

        parts = list(devices.pipeline(run, groups))
        states, accepted = joined([part[:2] for part in parts])
        block = Block(states, accepted, np.mean([part.step_size for part in parts], axis=0))
        self.position, self.step_size = block.states.position[-1], block.step_size[-1]
        self.mixing.add(block)
        self.latest.append(block.states)
        return block

    def warm_up(self) -> list[Block]:
        """Adapt until the chains have forgotten their starts; return the last draws."""
        for number, length in enumerate(_WINDOWS):
            self.mixing = Mixing(self.tuning.whitening.mean)
            blocks = []
            for i in range(length):
                self.clock.tick("warm-up", min(number / 6, 0.95), self._state() if i else "")
                block = self.advance()
                if i % max(length // 8, 1) == 0:
                    blocks.append(block)
            settled = number >= 2 and self.mixing.between().max() < _WARM and not _drifting(blocks)
            if settled and self.mixing.stuck.mean() < 0.02:
                self.step_size = np.exp(
                    np.log(np.concatenate([b.step_size for b in blocks])).mean()
                )
                self.tuning = self.tuning._replace(gain=np.float64(0))
                self._respawn(blocks[-1])
                return blocks
            self._adapt(blocks, first=number == 0)
        raise ConvergenceError(
            f"the chains did not mix in {BLOCK * sum(_WINDOWS):,} trajectories ({self._state()}). "
            "The posterior may have separate peaks, or a free parameter that no data constrain"
        )

    def open_funnel(self) -> bool:
        """Whether a funnel holds much of the latest draws' tail."""
        return bool(self._funnel_shares().max(initial=0) >= 0.15)

    def _funnel_shares(self) -> Array:
        if not len(self.funnels.coordinates):
            return np.zeros(0)
        position = np.hstack([np.hstack(states.position) for states in self.latest])
        lift = self.tuning.tilt.factor(np.ravel([states.sigma for states in self.latest]))
        return self.funnels.shares(position[:, lift >= np.quantile(lift, 0.85)])

    def fill_funnels(self) -> int:
        """Go on warming up if a funnel is open; return the least draws that it then needs."""
        kept = self._funnel_shares() > 0.03
        self.funnels = Funnels(*(column[kept] for column in self.funnels))
        if not self.open_funnel():
            return 0
        for _ in range(_FUNNEL_BLOCKS):
            self.clock.tick("warm-up", 0.95)
            self.advance()
        return 2 * _FUNNEL_BLOCKS * BLOCK * self.count

    def _state(self) -> str:
        worst = int(np.argmax(self.mixing.between()))
        name = (self.problem.model.poi, *self.problem.model.sampled)[worst].name
        return f"R̂ = {self.mixing.rhat:.2f} for {name!r}, {self.mixing.stuck.sum()} chains stuck"

    def complaint(self) -> str | None:
        """Why the draws so far cannot be trusted, if they cannot."""
        return self._state() if self.mixing.rhat > MAX_RHAT or self.mixing.stuck.any() else None

    def shorten_steps(self) -> None:
        """For a run that fails its checks. Any fixed step size leaves the posterior invariant."""
        steps = int(self.tuning.steps)
        longer = min(round(1.5 * steps), 2 * _MAX_STEPS)
        self.step_size = self.step_size * steps / longer
        self.tuning = self.tuning._replace(steps=np.int64(longer))

    def restart(self, points: Points) -> None:
        """Start from another method's points, which may reach a region that chains seldom enter.

        A chain that lingers there then shows in the error and in R̂.
        """
        position = points.resampled(16 * self.count, self.generator)
        if self.problem.rule is not None:
            levels = self.generator.random(position.shape[1])
            position = self.problem.at_sigma(
                position, self.problem.conditional_quantiles(position, levels)
            )
        found = self.problem.probe(position)
        odds = self.tuning.tilt.factor(found.sigma) * np.isfinite(found.log_joint)
        self.position = position[
            :, self.generator.choice(len(odds), self.count, p=odds / odds.sum())
        ]

    def _respawn(self, block: Block) -> Array:
        """Restart stuck or stranded chains from healthy ones; return which were healthy."""
        height = block.states.log_density[-1]
        margin = 12 + 4 * np.sqrt(len(self.position))
        healthy = (
            height > np.quantile(np.maximum(height, -1e300), 0.9) - margin
        ) & ~self.mixing.stuck
        if not healthy.any():
            return np.isfinite(height)
        donors = self.generator.choice(np.flatnonzero(healthy), self.count)
        self.position = np.where(healthy, self.position, self.position[:, donors])
        return healthy

    def _adapt(self, blocks: list[Block], first: bool) -> None:
        healthy = self._respawn(blocks[-1])
        if not healthy.any():
            raise ConvergenceError("the chains found no point where the posterior is positive")
        states = jax.tree.map(
            lambda *parts: np.concatenate(parts)[2 * first :, ..., healthy],
            *(b.states for b in blocks),
        )
        position, force = np.hstack(states.position), np.hstack(states.force).astype(float)
        untilted = states.log_density.ravel() - np.log(
            self.tuning.tilt.factor(states.sigma.ravel())
        )
        self._cushion(position[:, -512:], untilted[-512:])
        gradient = self.tuning.whitening.gradient_of(force[:, -512:])
        whitening, spread = self.tuning.whitening.refitted(position, force)
        # Only a coordinate that the data constrain can have a barrier to jump.
        odds = np.clip(gradient.var(axis=1) - 1, 0.01, 3) * (0.1 + self.mixing.between() ** 2 * 10)
        odds[0] = odds.mean()
        duration = 1.7 * min(spread, 4.0)
        self.tuning = Tuning(
            whitening,
            self._tilt(states.sigma.ravel()),
            np.concatenate([[0], np.cumsum(odds) / odds.sum()]),
            np.int64(np.clip(np.round(duration / self.step_size), 2, _MAX_STEPS)),
            np.float64(0.7),
        )

    def _tilt(self, sigma: Array) -> Tilt:
        weight = 1 / self.tuning.tilt.factor(sigma)
        upper = self.levels >= 0.5
        tail = np.maximum(np.minimum(self.levels, 1 - self.levels), 0.005)
        inner, cut = (
            weighted_quantile(sigma, weight, np.where(upper, 1 - t, t)) for t in (1.8 * tail, tail)
        )
        width = np.where(upper, 1, -1) * np.maximum(np.abs(cut - inner), 1e-12 * cut + 1e-300) * 0.6
        return Tilt(cut, width, np.maximum(0.3 / tail - 1, 0))

    def weighted(self, blocks: list[Block], cuts: Array) -> tuple[Points, Measurement]:
        position = np.hstack([np.hstack(block.states.position) for block in blocks])
        log_density = np.concatenate([block.states.log_density.ravel() for block in blocks])
        found = self.problem.measure(position, cuts)
        log_proposal = log_proposal_of(found, log_density)
        return Points(self.problem, position, log_proposal, self.count, False), found

    def draws(self, count: int, cuts: Array) -> Iterator[tuple[Points, Measurement]]:
        blocks = ([self.advance()] for _ in range(-(-count // (BLOCK * self.count))))
        return devices.pipeline(lambda block: self.weighted(block, cuts), blocks)


def _drifting(blocks: list[Block]) -> bool:
    """Whether the log density or σ's coordinate still moves from the first half to the second."""
    series = np.concatenate(
        [np.stack([b.states.log_density, b.states.position[:, 0]], axis=1) for b in blocks]
    )
    early, late = np.split(np.maximum(series, -1e30), 2)
    change = late.mean(axis=0) - early.mean(axis=0)
    return bool(
        np.any(np.abs(change.mean(axis=1)) > 3.5 * change.std(axis=1) / np.sqrt(change.shape[1]))
    )
