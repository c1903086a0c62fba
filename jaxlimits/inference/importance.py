"""Importance sampling as a source of weighted points (eqs. 5.7, 5.8), and its audit."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxlimits.inference.measure import Measurement
from jaxlimits.inference.points import Points
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.proposal import draw
from jaxlimits.inference.tally import Tally
from jaxlimits.inference.tuning import Training, matched, tuned
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array

MAX_PARETO_K = 0.5
_MAX_DOMINANCE = 0.15
_MAX_UNSEEN_VARIANCE = 3.0


class Sampler:
    """Draws the nuisances alone, or σ with them where the problem has no rule for it."""

    def __init__(self, problem: Problem, levels: Array, generator: np.random.Generator) -> None:
        self.problem, self.levels, self.generator = problem, levels, generator
        self.joint = problem.rule is None
        self.units = problem.batch // 4
        self.history: list[list[float]] = []

    def training(self, points: Points, found: Measurement) -> Training:
        levels = self.levels[:, None]
        return Training(
            points.position[0 if self.joint else 1 :],
            points.weights(found),
            found.masses.log_mass,
            (found.masses.below - levels) / np.sqrt(levels * (1 - levels)),
            np.arange(len(found.sigma)) % 4,
        )

    def start(self, training: Training, dense: Array) -> None:
        """Match the lobes' moments, given a matrix that roughly whitens (u, z)."""
        rows = dense[0 if self.joint else 1 :]
        self.proposal = matched(training, np.linalg.qr(rows.T, mode="r").T)

    def rematch(self, training: Training) -> None:
        self.proposal = matched(
            training, np.linalg.qr(np.hstack(self.proposal.factor).T, mode="r").T / np.sqrt(2)
        )

    def tune(self, training: Training) -> None:
        self.proposal, variances = tuned(self.proposal, training, self.generator)
        self.history.append(variances.tolist())

    def draws(self, count: int, cuts: Array) -> Iterator[tuple[Points, Measurement]]:
        problem, size = self.problem, self.problem.batch
        proposal = devices.resident(self.proposal)
        each_cut = np.repeat(cuts[:, None], size, axis=1)
        resident_cuts = devices.spread(each_cut)

        def run(seed: Array) -> tuple[Points, Measurement]:
            position, log_proposal = draw(proposal, seed, size, self.joint)
            found = problem.measure_batch(devices.spread(position), resident_cuts)
            found = problem.completed(found._replace(means=None), each_cut)
            return Points(problem, position, jax.device_get(log_proposal), self.units), found

        seeds = (
            self.generator.integers(2**32, size=2, dtype=np.uint32)
            for _ in range(-(-count // size))
        )
        return devices.pipeline(run, seeds)

    def efficiency_on(self, draws: Training) -> float:
        """The effective share of the sample that the proposal would have, judged by these draws."""
        log_ratio = (draws.log_density - self.proposal.log_density(draws.position))[
            draws.weight > 0
        ]
        weight = draws.weight[draws.weight > 0]
        return float(np.exp(-(weight @ (log_ratio - weight @ log_ratio) ** 2)))

    def complaint(self, tally: Tally, audit: Training) -> str | None:
        """Why the weights cannot be trusted, if they cannot.

        A proposal that misses part of the posterior can look fine from its own draws. The chains
        do go there, and their draws would have huge weights.
        """
        shape = max(tally.pareto_k())
        if shape > MAX_PARETO_K and tally.dominance > 0.01:
            return f"the weights have a heavy tail (Pareto k = {shape:.2f})"
        if tally.dominance > _MAX_DOMINANCE:
            return f"one point holds {tally.dominance:.0%} of the variance"
        log_ratio = audit.log_density - tally.log_mass - self.proposal.log_density(audit.position)
        variance = audit.residual**2 @ (audit.weight * np.exp(np.minimum(log_ratio, 300)))
        excess = float(
            (variance * tally.wanted * (1 - tally.wanted) / (tally.term_variance + 1e-14)).max()
        )
        if excess > _MAX_UNSEEN_VARIANCE:
            return f"the chains find {excess:.2g} times the variance that the weights show"
        return None
