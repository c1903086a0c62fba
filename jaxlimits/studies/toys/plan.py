"""What all pseudo-experiments share: a sampler tuned on their mean, and how to move it for each."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlimits.inference import engine
from jaxlimits.inference.importance import Sampler
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.proposal import Proposal
from jaxlimits.inference.sampling import MonteCarlo
from jaxlimits.inference.settings import Clock, Settings
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.signal import SignalPrior
from jaxlimits.studies.toys.block import Block
from jaxlimits.studies.toys.chains import Moves, ToyChains
from jaxlimits.studies.toys.ensembles import Toys
from jaxlimits.studies.toys.importance import ToyImportance, weighted_means
from jaxlimits.studies.toys.sums import UNITS, Sums

_LEAST_EFFICIENCY = 0.05  # below this effective share of the points, chains are used
_TRAINING_TOYS, _TRAINING_SHARES = 512, 3
_MOST_TRENDS = 8
_CAUTION = 0.85  # on the chains' step, since each toy's curvature differs a little


@dataclass(frozen=True)
class Response:
    """The posterior's mean position, and ln(limit) below it, as functions of `Block.surprise`."""

    linear: Array
    trends: Array  # the few combinations of bins that move the posterior most
    correction: Array  # in those and their squares

    def features(self, surprise: Array) -> Array:
        trend = self.trends @ surprise
        return np.vstack([np.ones(surprise.shape[1]), trend, np.minimum(trend * trend, 9)])

    def __call__(self, surprise: Array) -> Array:
        return self.linear @ surprise + self.correction @ self.features(surprise)


@dataclass(frozen=True)
class Plan:
    level: float
    prior: SignalPrior
    chart: dict[str, Any]
    centre: Array
    response: Response
    limit: float
    slope: float  # of the log tail probability, against ln σ
    sampler: Proposal | tuple[Moves, Array]  # or the chains' moves and positions

    def block(self, toys: Toys) -> Block:
        return Block(_problem(toys, self.prior, self.level).changed(**self.chart), toys)

    def source(self, block: Block, generator: np.random.Generator) -> ToyImportance | ToyChains:
        moved = self.response(block.surprise(self.centre))
        sums = Sums(self.limit * np.exp(np.clip(moved[-1], -1.5, 2)), self.level, self.slope)
        if isinstance(self.sampler, Proposal):
            return ToyImportance(block, self.sampler, moved[:-1], sums, generator)
        moves, positions = self.sampler
        picks = generator.integers(positions.shape[1], size=(UNITS, block.count))
        starts = positions[:, picks] + moved[:-1, None]
        return ToyChains(block, moves, starts, sums, generator)


def _problem(toys: Toys, prior: SignalPrior, level: float) -> Problem:
    return Problem(toys.reference, prior).for_sampling([level], 0.005, whole=True)


def make_plan(toys: Toys, prior: SignalPrior, level: float, settings: Settings) -> Plan | None:
    """None if the pseudo-experiments cannot share compiled calls."""
    levels = np.array([level])
    problem, mode = engine.located(_problem(toys, prior, level))
    if len(problem.model.sampled) != len(toys.reference.sampled):
        return None
    quiet = Settings(precision=0.005, seed=settings.seed, budget=settings.budget)
    pilot = MonteCarlo(problem, mode, levels, quiet, Clock(quiet))
    if pilot.chains.peaks:
        return None
    pilot.pilot.add(4096)
    problem, (limit, _, density) = pilot.problem, pilot.pilot.quantiles()
    centre, linear = _linear_response(pilot)
    response = Response(linear, linear[:0], np.zeros((len(linear), 1)))
    slope = float(limit[0] * density[0] / min(level, 1 - level))
    empty = Proposal.of(np.zeros((2, 0)), np.zeros((2, 0, 0)), np.full(2, 30.0))
    plan = Plan(level, prior, problem.chart, centre, response, float(limit[0]), slope, empty)
    if not problem.dimension and problem.rule is not None:
        return plan
    trial = pilot.tuned_trial(forced=True)
    if not isinstance(trial, str):
        block = Block(problem, toys.take(slice(_TRAINING_TOYS)))
        plan = dataclasses.replace(plan, sampler=pilot.sampler.proposal)
        for _ in range(2):
            plan, efficiency = _trained(plan, block, pilot.sampler)
        if efficiency > _LEAST_EFFICIENCY:
            return plan
    chains = pilot.chains
    if chains.open_funnel():
        return None
    tuning = chains.tuning._replace(steps=np.int64(np.round(chains.tuning.steps / _CAUTION)))
    sampler = (
        Moves(tuning, chains.step_size * _CAUTION, chains.funnels, chains.cushion),
        chains.position,
    )
    return dataclasses.replace(plan, response=response, sampler=sampler)


def _linear_response(pilot: MonteCarlo) -> tuple[Array, Array]:
    """E[position], and ∂E[position, ln σ]/∂n = cov(position, ln σ; ln ν) with the last damped."""
    points, measured = pilot.pilot.measured()
    weight, probed = points.weights(measured), pilot.problem.probe(points.position)
    # A limit moves about half as much as the mean of ln σ.
    features = np.vstack([points.position, 0.55 * np.log(probed.sigma)])
    centre = features @ weight
    log_means = np.log(np.maximum(probed.means, 1e-3 * (probed.means @ weight)[:, None] + 1e-300))
    log_means -= (log_means @ weight)[:, None]
    return centre[:-1], (features - centre[:, None]) * weight @ log_means.T


def _trained(plan: Plan, block: Block, sampler: Sampler) -> tuple[Plan, float]:
    """Fit the response and the proposal to some toys; and their median efficiency before that.

    A region that matters for only some counts is then covered for all.
    """
    source = plan.source(block, sampler.generator)
    assert isinstance(source, ToyImportance)
    sums, guess, every = source.sums, source.sums.cut.copy(), np.ones(block.count, bool)
    source.add(every.astype(int), lambda: None)
    sums.move(sums.estimate(), every)
    sums.forget(every)
    shares = _TRAINING_SHARES * max(_TRAINING_TOYS // 2 // block.count, 1)
    training, owner = source.training(np.full(block.count, shares))
    means, effective = weighted_means(training, owner, block.count)
    efficiency = float(np.median(effective / sums.count))
    if efficiency < _LEAST_EFFICIENCY / 2:
        return plan, efficiency

    miss = np.zeros((len(plan.centre) + 1, block.count))
    miss[-1 - len(means) : -1] = means - plan.centre[-len(means) :, None]
    miss[-1] = np.log(sums.cut / guess) + sums.estimate().step
    surprise, response = block.surprise(plan.centre), plan.response
    if not len(response.trends):
        response = _with_trends(response, surprise)
    features = response.features(surprise)
    weighted = features * np.minimum(effective / np.median(effective), 1)
    change = np.linalg.solve(weighted @ features.T + 3 * np.eye(len(features)), weighted @ miss.T).T
    response = dataclasses.replace(response, correction=response.correction + change)

    fitted = (change @ features)[-1 - len(means) : -1]
    training = training._replace(weight=training.weight / training.weight.sum())
    training, kept = training.thinned(sampler.generator)
    training = training._replace(position=training.position - fitted[:, owner[kept]])
    sampler.retune(training)
    return dataclasses.replace(plan, response=response, sampler=sampler.proposal), efficiency


def _with_trends(response: Response, surprise: Array) -> Response:
    axes, sizes, _ = np.linalg.svd(response.linear @ surprise, full_matrices=False)
    sizes /= np.sqrt(surprise.shape[1])
    count = min(_MOST_TRENDS, surprise.shape[1] // 20, int((sizes > 1e-3).sum()))
    trends = (axes[:, :count] / sizes[:count]).T @ response.linear
    correction = np.pad(response.correction, ((0, 0), (0, 2 * count)))
    return Response(response.linear, trends, correction)
