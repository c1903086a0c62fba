"""Importance sampling as a source of weighted points (eqs. 5.7, 5.8), and its audit."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np

from jaxlimits.inference.measure import Measurement
from jaxlimits.inference.points import Points
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.proposal import Lattice, Proposal, draw
from jaxlimits.inference.stream import Draws
from jaxlimits.inference.tally import Tally
from jaxlimits.inference.tuning import Training, matched, tuned
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array, joined
from jaxlimits.numerics.randomness import new_seed
from jaxlimits.numerics.special import log_sum_exp

_CHAIN_WORTH = 0.5  # of an independent draw
_MAX_UNSEEN_VARIANCE = 3.0


def _square(wide: Array) -> Array:
    """A square matrix with the same M·Mᵀ."""
    return np.linalg.qr(wide.T).R.T


def _log_variance(proposal: Proposal, draws: Training) -> float:
    """The logarithm of eq. 5.9, up to a constant, estimated from these draws."""
    log_ratio = draws.log_density - proposal.log_density(draws.position)
    return float(log_sum_exp(log_ratio + np.log(draws.weight * draws.softened()[0] ** 2 + 1e-300)))


class Sampler:
    """Draws the nuisances alone, or σ with them where the problem has no rule for it."""

    def __init__(self, problem: Problem, levels: Array, generator: np.random.Generator) -> None:
        self.problem, self.levels, self.generator = problem, levels, generator
        self.joint = problem.rule is None
        self.units = problem.batch // 4
        self.history: list[list[float]] = []

    def training(self, points: Points, found: Measurement) -> Training:
        levels, weight = self.levels[:, None], points.weights(found)
        residual = found.masses.below - (found.masses.below @ weight)[:, None]
        return Training(
            points.position[0 if self.joint else 1 :],
            weight,
            found.masses.log_mass,
            residual / np.sqrt(levels * (1 - levels)),
            np.arange(len(found.sigma)) % 4,
        )

    def start(self, training: Training, dense: Array) -> None:
        """Match the lobes' moments, given a matrix that roughly whitens (u, z)."""
        rows = dense[0 if self.joint else 1 :]
        self.proposal = matched(training, _square(rows), min(6 + len(rows), 100))

    def pooled(self, chains: Training, draws: Training, log_mass: float) -> Training:
        """Both kinds of point, each weighted by the posterior over their combined density.

        That bounds the weights: where the proposal seldom goes, the chains stand in for it.
        """
        shares = _CHAIN_WORTH * len(chains.weight), len(draws.weight)
        both = joined([chains, draws])
        ratio = np.exp(
            np.clip(
                self.proposal.log_density(chains.position) - chains.log_density + log_mass,
                -300,
                300,
            )
        )
        ratio = np.append(ratio, 1 / np.maximum(draws.weight * len(draws.weight), 1e-100))
        weight = np.repeat([_CHAIN_WORTH, 1], [len(chains.weight), len(draws.weight)]) / (
            shares[0] + shares[1] * ratio
        )
        weight[: len(chains.weight)] *= chains.weight * len(chains.weight)
        weight *= both.weight > 0
        return both._replace(weight=weight / weight.sum()).thinned(self.generator)[0]

    def retune(self, training: Training) -> None:
        """Match and tune again, and keep the result if it is better."""
        before = self.proposal
        basis = _square(np.hstack(list(before.factor))) / np.sqrt(2)
        self.proposal = matched(training, basis, before.dof.mean())
        self.tune(training)
        # Judged on the same points, since a trial that missed a rare region looks better.
        if _log_variance(self.proposal, training) > _log_variance(before, training):
            self.proposal = before

    def tune(self, training: Training) -> None:
        self.proposal, variances = tuned(self.proposal, training, self.generator)
        self.history.append(variances.tolist())

    def source(self) -> Draws:
        """Fresh draws from the proposal as it is now."""
        problem, size = self.problem, self.problem.batch
        proposal = devices.resident(self.proposal.aimed())
        lattice, numbers = Lattice(self.generator, self.units), itertools.count()

        def draws(count: int, cuts: Array) -> Iterator[tuple[Points, Measurement]]:
            each_cut = np.repeat(cuts[:, None], size, axis=1)
            resident_cuts = devices.spread(jax.device_put(each_cut))

            def run(task: tuple[Array, int]) -> tuple[Points, Measurement]:
                even = None if self.joint else lattice.at(task[1])
                position, log_proposal = draw(proposal, task[0], size, even)
                packed = problem.measure_batch(devices.spread(position), resident_cuts)[0]
                found = problem.completed(np.asarray(packed), each_cut)
                return Points(problem, position, np.asarray(log_proposal), self.units), found

            tasks = ((new_seed(self.generator), next(numbers)) for _ in range(-(-count // size)))
            return devices.pipeline(run, tasks)

        return draws

    def efficiency_on(self, draws: Training) -> float:
        """The effective share of the sample that the proposal would have, judged by these draws."""
        log_ratio = (draws.log_density - self.proposal.log_density(draws.position))[
            draws.weight > 0
        ]
        weight = draws.weight[draws.weight > 0]
        return float(np.exp(-(weight @ (log_ratio - weight @ log_ratio) ** 2)))

    def complaint(self, tally: Tally, audit: Training, strict: bool = True) -> str | None:
        """Why the weights cannot be trusted, if they cannot.

        A proposal that misses part of the posterior can look fine from its own draws. The chains
        do go there, and their draws would have huge weights. A `strict` complaint is a reason
        to tune or draw more; any other is a reason to give up.
        """
        shape = max(tally.pareto_k())
        if shape > (0.5 if strict else 0.7) and tally.dominance > 0.04:
            return f"the weights have a heavy tail (Pareto k = {shape:.2f})"
        if tally.dominance > (0.15 if strict else 0.6):
            return f"one point holds {tally.dominance:.0%} of the variance"
        log_ratio = audit.log_density - tally.log_mass - self.proposal.log_density(audit.position)
        # A region too rare to have been drawn yet can cost at most its own mass.
        ratio = np.minimum(np.exp(np.minimum(log_ratio, 300)), audit.weight * tally.count)
        variance = audit.residual**2 @ (audit.weight * ratio) * tally.wanted * (1 - tally.wanted)
        excess = float((variance / (tally.term_variance + 1e-6 * tally.wanted**2)).max())
        if excess > _MAX_UNSEEN_VARIANCE:
            return f"the chains find {excess:.2g} times the variance that the weights show"
        return None
