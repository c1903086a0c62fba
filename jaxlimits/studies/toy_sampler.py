"""Importance sampling of many pseudo-experiments at once.

One proposal is tuned on their mean. For each pseudo-experiment it is moved by the posterior's
linear response to the counts, and a small sample is drawn; many share each compiled call.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlimits.inference import engine
from jaxlimits.inference.measure import measure
from jaxlimits.inference.points import BANDWIDTH, smoothed_density
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.proposal import Proposal, draw
from jaxlimits.inference.sampling import MonteCarlo
from jaxlimits.inference.settings import Clock, Settings
from jaxlimits.model import space
from jaxlimits.model.base import DENSE_DIMENSION
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.signal import SignalPrior
from jaxlimits.studies.ensembles import Toys

_SHARE = 64  # points that one pseudo-experiment gets at a time
_LEAST_EFFECTIVE = 60
_POOR, _PILOT = 0.2, 2048  # an effective share of the points, and until how many to act on it
_MOST_SHARES = 1024


@dataclass(frozen=True)
class Plan:
    """What was learnt from the reference counts. Without a proposal, each toy gets a full run."""

    proposal: Proposal | None
    chart: dict[str, Any]
    centre: Array
    response: Array  # ∂E[position, ln σ]/∂n
    limit: float
    slope: float  # of the log tail probability, against ln σ


def _stabilised(counts: Array, means: Array) -> Array:
    """n − ν on a square-root scale, on which a posterior's response stays linear for longer."""
    return 2 * np.sqrt(means + 0.375) * (np.sqrt(counts + 0.375) - np.sqrt(means + 0.375))


def make_plan(toys: Toys, prior: SignalPrior, level: float, settings: Settings) -> Plan:
    levels = np.array([level])
    problem, mode = engine.located(Problem(toys.reference, prior).for_sampling(levels, 0.005))
    chart = problem.chart
    if problem.dimension > DENSE_DIMENSION or len(problem.model.sampled) != len(
        toys.reference.sampled
    ):
        return Plan(None, chart, None, None, mode.sigma, 1.0)
    quiet = Settings(precision=0.003, seed=settings.seed, budget=settings.budget)
    pilot = MonteCarlo(problem, mode, levels, quiet, Clock(quiet))
    pilot.pilot.add(6144)
    found = pilot.pilot.quantiles()
    points, measured = pilot.pilot.measured()
    # The chains' σ is tilted, so their joint weights are needed here rather than the marginal ones.
    weight, probed = points.weights(measured), problem.probe(points.position)
    features = np.vstack([points.position, np.log(probed.sigma)])
    centre = features @ weight
    log_means = np.log(np.maximum(probed.means, 1e-3 * (probed.means @ weight)[:, None] + 1e-300))
    log_means -= (log_means @ weight)[:, None]
    response = (features - centre[:, None]) * weight @ log_means.T
    proposal = None
    if problem.dimension or problem.rule is None:
        trial = pilot.tuned_trial(forced=True)
        if isinstance(trial, str) or trial.tally.effective_size < 0.02 * trial.tally.count:
            return Plan(None, chart, None, None, mode.sigma, 1.0)
        proposal = pilot.sampler.proposal
    else:
        proposal = Proposal.of(np.zeros((2, 0)), np.zeros((2, 0, 0)), np.full(2, 30.0))
    slope = float(found.values[0] * found.density[0] / min(level, 1 - level))
    return Plan(proposal, chart, centre[:-1], response, float(found.values[0]), slope)


class Batch:
    """Importance sampling of a block of pseudo-experiments, each with its own running sums."""

    def __init__(
        self, plan: Plan, toys: Toys, prior: SignalPrior, level: float, seed: list[int]
    ) -> None:
        self.plan, self.toys = plan, toys
        self.problem = (
            Problem(toys.reference, prior).for_sampling([level], 0.005).changed(**plan.chart)
        )
        self.generator = np.random.default_rng(seed)
        self.sign, self.wanted = (1, 1 - level) if level >= 0.5 else (-1, level)
        self.size = devices.batch_size(self.problem.width // 2, 512, 2048)
        self.count = toys.counts.shape[1]
        self.joint = self.problem.rule is None
        self.families = self._families() if toys.priors else None
        means = toys.reference.observed[:, None] if self.families is None else self._own_means()
        moved = plan.response @ _stabilised(toys.counts, means)
        self.shift = moved[:-1] * np.append(self.joint, np.ones(self.problem.dimension))[:, None]
        self.cut = plan.limit * np.exp(np.clip(0.55 * moved[-1], -1, 2))
        self.sums, self.log_unit = np.zeros((8, self.count)), np.full(self.count, np.nan)

        self.moments = np.zeros_like(self.shift)

    def _families(self) -> tuple[Any, ...]:
        sampled = self.problem.model.sampled
        priors = [
            self.toys.priors.get(p.name)
            or jax.tree.map(lambda a: a + np.zeros(self.count), p.prior)
            for p in sampled
        ]
        members = space.by_family(sampled).values()
        return tuple(
            jax.tree.map(lambda *rows: np.stack(rows), *(priors[i] for i in group))
            for group in members
        )

    def _own_means(self) -> Array:
        """What each toy would expect if its data followed its own, shifted, priors."""
        model, z = self.problem.model, np.repeat(self.plan.centre[1:, None], self.count, axis=1)
        own = dataclasses.replace(model.likelihood.space, families=self.families)
        x = np.hstack([model.likelihood.space.unfold(z[:, :1])[0], own.unfold(z)[0]])
        x[-1] = 0
        means = self.toys.reference.means(x)
        return np.maximum(self.toys.reference.observed[:, None] + means[:, 1:] - means[:, :1], 0)

    def _measure(self, work: tuple[Array, Array]) -> tuple[Array, ...]:
        toy, seed = work
        assert self.plan.proposal is not None
        size, problem, target = self.size, self.problem, self.problem.target
        # The four quarters of a batch are one antithetic set, so a toy takes a strip of each.
        owner = np.tile(np.repeat(np.resize(toy, size // _SHARE), _SHARE // 4), 4)
        position, log_proposal = jax.device_get(draw(self.plan.proposal, seed, size, self.joint))
        position, cuts = position + self.shift[:, owner], self.cut[None, owner]
        likelihood = dataclasses.replace(
            target.likelihood, counts=devices.spread(self.toys.counts[:, owner])
        )
        if self.families is not None:
            families = jax.tree.map(lambda leaf: leaf[:, owner], self.families)
            likelihood = dataclasses.replace(
                likelihood, space=dataclasses.replace(likelihood.space, families=families)
            )
        target = dataclasses.replace(target, likelihood=likelihood)
        packed = measure(
            target, devices.spread(position), cuts, problem.rule, np.float64(problem.depth)
        )[0]
        masses = problem.completed(np.asarray(packed), cuts).masses
        density = smoothed_density(masses, cuts, BANDWIDTH * cuts / self.plan.slope)
        log_weight = masses.log_mass - (log_proposal if len(position) > 1 or self.joint else 0)
        tail = masses.above if self.sign > 0 else masses.below
        parts = (log_weight, tail[0], density[0], position)
        return tuple(
            a.reshape(*a.shape[:-1], 4, -1, _SHARE // 4)[..., : len(toy), :] for a in parts
        )

    def add(self, shares: Array, tick: Any) -> None:
        """Give each toy this many more shares of points."""
        toy, step = np.repeat(np.arange(self.count), shares), self.size // _SHARE
        parts = [toy[i : i + step] for i in range(0, len(toy), step)]
        seeds = self.generator.integers(2**32, size=(len(parts), 2), dtype=np.uint32)
        for part, (log_weight, tail, density, position) in zip(
            parts, devices.pipeline(self._measure, zip(parts, seeds, strict=True)), strict=True
        ):
            top = log_weight.max(axis=(0, 2))
            fresh = np.isnan(self.log_unit[part]) & np.isfinite(top)
            self.log_unit[part[fresh]] = top[fresh]
            weight = np.exp(
                np.minimum(log_weight - np.nan_to_num(self.log_unit[part])[:, None], 100)
            )
            mass, lost, slope = ((weight * values).sum(axis=0) for values in (1, tail, density))
            terms = np.stack(
                [
                    mass,
                    lost,
                    slope,
                    mass * mass,
                    mass * lost,
                    lost * lost,
                    (weight * weight).sum(axis=0),
                    4 + 0 * mass,
                ]
            )
            np.add.at(self.sums.T, part, terms.sum(axis=2).T)
            np.add.at(self.moments.T, part, np.einsum("dqtp,qtp->td", position, weight))
            tick()

    def estimate(self) -> tuple[Array, Array, Array]:
        """The step in ln σ to each limit, its error, and the effective sample size."""
        mass, lost, density, mass2, cross, lost2, square, _ = np.maximum(self.sums, 1e-150)
        share, slope = lost / mass, np.clip(self.cut * density / lost, 0.02, 1e6)
        variance = np.maximum(lost2 - 2 * share * cross + share * share * mass2, 0)
        step = self.sign * np.log(share / self.wanted) / slope
        # An exponential tail extrapolates in σ, not in its logarithm.
        step = np.where(self.sign > 0, np.log1p(np.clip(step, -0.6, 3)), np.clip(step, -2, 2))
        blind = (density < 1e-100) | (share < 1e-100)
        step = np.where(blind, self.sign * np.sign(share - self.wanted) / self.plan.slope, step)
        self.distance = np.where(blind, np.inf, np.abs(np.log(share / self.wanted)))
        return (
            step,
            np.sqrt(variance) / lost / slope,
            np.where(mass > 1e-140, mass * mass / square, 0),
        )

    def move(self, step: Array, active: Array) -> None:
        """Recentre the cuts. Sums follow along the tail, unless the move is too long for that."""
        ratio = np.where(active, self.wanted * self.sums[0] / np.maximum(self.sums[1], 1e-150), 1)
        self.sums[[1, 2, 4]] *= ratio
        self.sums[5] *= ratio * ratio
        # Later on, a long move means a rare, large term, and discarding those would bias the limit.
        longest = np.where(self.sums[7] <= 4 * _SHARE, 0.3, 1.5)
        self.sums[:, active & (self.distance > longest)] = 0
        self.cut = np.where(active, self.cut * np.exp(step), self.cut)

    def relocate(self, effective: Array, active: Array) -> None:
        """Move poor proposals toward their weighted means, and discard the points they gave."""
        poor = (
            active & (effective < _POOR * self.sums[7]) & (self.sums[7] <= _PILOT) & (effective > 0)
        )
        mean = self.moments / np.maximum(self.sums[0], 1e-150)
        trust = effective / (effective + 0.5 * len(mean))
        step = trust * (mean - self.plan.centre[:, None] - self.shift)
        self.shift[int(not self.joint) :, poor] += step[int(not self.joint) :, poor]
        self.sums[:, poor], self.log_unit[poor] = 0, np.nan

    def solve(self, precision: float, truth: float | None, tick: Any) -> tuple[Array, Array]:
        """Limits and errors; NaN where the weights were not good enough.

        Given a `truth`, a toy stops as soon as it is clear on which side of it the limit lies.
        """
        if truth is not None:
            self.cut[:] = truth
        shares, limit, error = np.ones(self.count, int), *np.full((2, self.count), np.nan)
        for round_ in range(40):
            active = shares > 0
            if not active.any():
                break
            self.add(shares, tick)
            step, spread, effective = self.estimate()
            drawn = self.sums[7] / _SHARE
            trusted = effective >= _LEAST_EFFECTIVE
            done = (
                trusted
                & (spread <= precision)
                & (self.distance < 0.15)
                & (drawn >= 2 + 2 * (spread > precision / 3))
            )
            if truth is not None:
                clear = np.abs(np.log(self.cut / truth) + step) > 4 * spread + 0.3 * np.abs(step)
                done |= (
                    trusted & (drawn >= 2) & (clear | np.isinf(self.distance) & (self.cut == truth))
                )
            needed = np.maximum(1.15 * drawn * (spread / precision) ** 2, 4)
            needed = np.maximum(needed, 1.2 * drawn * _LEAST_EFFECTIVE / np.maximum(effective, 1))
            if truth is not None:
                needed = np.minimum(needed, 2 * drawn)
            self.move(step, active)
            done &= active
            if round_ < 6:
                self.relocate(effective, active & ~done)
            self.moments[:, self.sums[7] == 0] = 0
            limit[done], error[done] = self.cut[done], (spread * self.cut)[done]
            more = np.where(
                self.sums[7] > 0,
                np.clip(np.ceil(needed - drawn), 1, 8 * drawn),
                np.clip(drawn, 1, 4),
            )
            shares = np.where(active & ~done & (drawn < _MOST_SHARES), more, 0).astype(int)
        return limit, error
