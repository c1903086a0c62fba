"""The posterior's mode and curvature, which give the samplers a start and a scale.

Derivatives are finite differences of the program that is compiled anyway. Nothing here sets
a weight, so nothing here needs to be exact.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlimits.errors import ConvergenceError
from jaxlimits.inference.measure import Measurement
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.whitening import Whitening
from jaxlimits.model.binned import poisson
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array

_STEP = 1e-4
_TRIALS = np.concatenate([[2.0, 1.5], 0.7 ** np.arange(8), 0.3 ** np.arange(3, 12), [0.0]])
# Empty bins get this many events, which turns the wall at zero mean into a slope.
_PSEUDO_COUNT = 0.2


class Mode(NamedTuple):
    whitening: Whitening
    log_mass: float  # the Laplace estimate of the integral, up to a constant
    sigma: float


def _objective(problem: Problem, found: Measurement) -> tuple[Array, Array]:
    """The smoothed log density, and the part of it outside the likelihood."""
    if found.means is None:
        return found.log_joint, found.log_joint
    counts = problem.model.likelihood.counts
    with np.errstate(all="ignore"):
        rest = found.log_joint - poisson(counts, found.means)
        live = found.means.max(axis=1) > 1e-6
        value = rest + poisson(
            np.where(live, np.maximum(counts, _PSEUDO_COUNT), counts), found.means
        )
    return np.nan_to_num(value, nan=-np.inf, neginf=-np.inf), rest


def _gauss_newton(
    problem: Problem, position: Array, held: Sequence[int]
) -> tuple[Array, Whitening]:
    """The gradient, and the whitening for H = prior + JᵀWJ with local nuisances eliminated."""
    bins = problem.model.local_bins
    shared = len(position) - len(bins)
    # Local nuisances of different bins can move in the same probe.
    order = np.argsort(bins, kind="stable")
    colour = np.empty_like(bins)
    colour[order] = np.arange(len(bins)) - np.searchsorted(bins[order], bins[order])
    moves = np.zeros((len(position), shared + colour.max(initial=-1) + 1))
    moves[np.arange(len(position)), np.concatenate([np.arange(shared), shared + colour])] = _STEP
    probes = position[:, None] + np.concatenate([0 * moves[:, :1], moves, -moves], axis=1)
    found = problem.probe(probes)
    rest, means = _objective(problem, found)[1], found.means
    up, down = slice(1, 1 + moves.shape[1]), slice(1 + moves.shape[1], None)
    with np.errstate(all="ignore"):
        jacobian = np.nan_to_num((means[:, up] - means[:, down]) / (2 * _STEP), posinf=0, neginf=0)
        slope = np.nan_to_num((rest[up] - rest[down]) / (2 * _STEP), posinf=0, neginf=0)
    mean, counts = np.maximum(means[:, 0], 1e-12), problem.model.likelihood.counts
    counts = np.where(mean > 1e-6, np.maximum(counts, _PSEUDO_COUNT), counts)
    residual, weight = counts / mean - 1, np.maximum(counts, mean) / mean**2

    space = problem.model.likelihood.space
    around = space.unfold(position[1:, None] + np.array([-1e-3, 0, 1e-3]))[1]
    prior_slope, prior_curvature = np.zeros(len(position)), np.full(len(position), 0.25)
    if problem.dimension:
        index = 1 + np.concatenate(space.coordinates)
        prior_slope[index] = (around[:, 2] - around[:, 0]) / 2e-3
        prior_curvature[index] = np.maximum(
            (2 * around[:, 1] - around[:, 0] - around[:, 2]) / 1e-6, 0.05
        )

    dense, local = jacobian[:, :shared], jacobian[bins, shared + colour]
    gradient = np.concatenate(
        [slope[:shared] + residual @ dense, prior_slope[shared:] + residual[bins] * local]
    )
    softness = local / prior_curvature[shared:]
    effective = 1 / (1 / weight + np.bincount(bins, local * softness, len(weight)))
    hessian = np.diag(prior_curvature[:shared]) + dense.T @ (effective[:, None] * dense)
    factor = _inverse_root(hessian, held, 0.05)
    coupling = -(softness * effective[bins])[:, None] * (dense @ factor)[bins]
    variance = (1 - local * softness * effective[bins]) / prior_curvature[shared:]
    return gradient, Whitening(
        position, np.vstack([factor, coupling]), np.sqrt(np.maximum(variance, 1e-16))
    )


def _newton(problem: Problem, position: Array, held: Sequence[int]) -> tuple[Array, Whitening]:
    """The same from second differences, for a likelihood that has no bins."""
    moves = 10 * _STEP * np.eye(len(position))
    signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    hessian, gradient = np.zeros_like(moves), np.zeros(len(position))
    for i, move in enumerate(moves):
        probes = [(position + a * move)[:, None] + b * moves for a, b in signs]
        values = _objective(problem, problem.probe(np.hstack(probes)))[0].reshape(4, -1)
        with np.errstate(invalid="ignore"):
            hessian[i] = -(signs.prod(axis=1) @ values) / (20 * _STEP) ** 2
            gradient[i] = (values[0, i] - values[3, i]) / (40 * _STEP)
    hessian, gradient = (np.nan_to_num(a, posinf=0, neginf=0) for a in (hessian, gradient))
    return gradient, Whitening(position, _inverse_root(hessian, held, 0.25), np.zeros(0))


def _inverse_root(hessian: Array, held: Sequence[int], least: float) -> Array:
    index = [i for i in held if i < len(hessian)]
    hessian[index], hessian[:, index], hessian[index, index] = 0, 0, 1e12
    values, vectors = np.linalg.eigh(hessian)
    return vectors / np.sqrt(np.maximum(np.abs(values), least))


def climb(
    problem: Problem,
    position: Array,
    held: Sequence[int] = (),
    floor: float = -np.inf,
    steps: int = 100,
) -> Mode:
    """Damped Newton steps from a position where the posterior is not zero.

    The shared coordinates in `held` stay put. It ends early if the mass must stay below `floor`.
    """
    curvature = _gauss_newton if isinstance(problem.model, Model) else _newton
    for _ in range(steps):
        gradient, whitening = curvature(problem, position, held)
        force = whitening.pull(gradient[:, None])
        step = whitening.push(force)
        step *= min(1, 5 / max(np.abs(step).max(), 1e-300))
        trials = position[:, None] + step * _TRIALS
        found = problem.probe(trials)
        values = _objective(problem, found)[0]
        best = int(np.argmax(values))
        position = trials[:, best]
        log_mass = float(values[best] + whitening.log_volume())
        if not values[best] > values[-1] + 0.03:
            break
        expected_gain = max(values[best] - values[-1], (force**2).sum() / 2)
        if log_mass + 5 * expected_gain + 5 < floor:
            break
    whitening = Whitening(position, whitening.dense, whitening.diagonal)
    return Mode(whitening, log_mass, float(found.sigma[best]))


def feasible_start(problem: Problem) -> Array:
    """The best of some positions near the priors' centres, over a wide range of σ."""
    generator = np.random.default_rng(0)
    u = 3 * (np.cbrt(np.geomspace(1e-2, 1e6, 65)) - 1)
    u = np.concatenate([u, np.linspace(-9, -2.5, 31)])
    for spread in (0.0, 0.5, 1.0, 2.0, 3.0):
        count = len(u) * (8 if spread else 1)
        nuisances = spread * generator.standard_normal((problem.dimension, count))
        trials = np.vstack([np.resize(u, count), nuisances])
        values = _objective(problem, problem.probe(trials))[0]
        if np.isfinite(values.max()):
            return trials[:, np.argmax(values)]
    raise ConvergenceError(
        "the posterior is zero everywhere near the starting values: a bin's mean is negative, "
        "a bin with events expects none, or the likelihood is NaN"
    )


def find_mode(problem: Problem) -> tuple[Problem, Mode]:
    """The mode, and the problem with the coordinate of σ centred near it."""
    position = feasible_start(problem)
    for _ in range(5):
        mode = climb(problem, position)
        position = mode.whitening.mean.copy()
        centred = np.concatenate([[0.0], position[1:]])
        ratio = mode.sigma / problem.probe(centred[:, None]).sigma[0]
        if 0.2 < ratio < 30:
            break
        problem, position = problem.changed(scale=float(problem.target.scale) * ratio), centred
    else:
        mode = climb(problem, position)
    return problem, mode


def bent(problem: Problem, mode: Mode) -> Problem:
    """The problem with its free factors' coordinates fitted to the mode, which stays in place."""
    bend, whitening = problem.chart["bend"], mode.whitening
    if not len(bend.index):
        return problem
    index = 1 + bend.index
    axes = (np.arange(len(whitening.mean))[:, None] == index).astype(float)
    conditional = 1 / np.linalg.norm(whitening.whiten(whitening.mean[:, None] + axes), axis=0)
    fitted = bend.fitted(whitening.mean[index], whitening.widths[index], conditional)
    return problem.changed(bend=fitted)
