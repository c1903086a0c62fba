"""From a model and a prior to weighted points, by whichever method suits them."""

import numpy as np

from jaxlimits.errors import ConvergenceError, JaxlimitsError
from jaxlimits.inference import quadrature
from jaxlimits.inference.laplace import Mode, find_mode
from jaxlimits.inference.prefetch import prefetch
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.sampling import MonteCarlo, Run
from jaxlimits.inference.settings import Clock, Settings
from jaxlimits.inference.tail import refuse_divergence
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array


def run(problem: Problem, levels: Array, settings: Settings) -> Run:
    """Integrate until the quantiles at these levels have the requested precision."""
    clock, method = Clock(settings), settings.method
    if method == "quadrature" and problem.dimension > quadrature.MAX_DIMENSION:
        raise JaxlimitsError(
            f"quadrature handles up to {quadrature.MAX_DIMENSION} nuisances, not "
            f"{problem.dimension}"
        )
    # With nothing to sample, importance sampling is the σ integral itself.
    nothing_to_sample = method == "importance" and problem.concave and not problem.dimension
    preface = ""
    if (
        method == "quadrature"
        or nothing_to_sample
        or (method == "auto" and problem.few_nuisances and not settings.samples)
    ):
        try:
            return _by_quadrature(problem.for_quadrature(), levels, settings, clock)
        except ConvergenceError as error:
            if method != "auto" or (problem.concave and not problem.dimension):
                raise
            preface = f"{error}; "
    if method != "joint":
        problem = problem.for_sampling(levels, settings.precision)
    prefetch(problem, len(levels), method != "hmc" and problem.dimension <= 100)
    with devices.quiet_blas():
        outcome = MonteCarlo(*located(problem), levels, settings, clock).run()
    outcome.reason = preface + outcome.reason
    return outcome


def located(problem: Problem) -> tuple[Problem, Mode]:
    """Find the mode, and test the tail if the model's structure left propriety open."""
    problem, mode = find_mode(problem)
    if problem.undecided:
        refuse_divergence(problem, mode)
        problem.undecided = False
    return problem, mode


def checked(problem: Problem) -> Problem:
    """The problem, once its posterior is known to exist."""
    if problem.undecided:
        located(problem.for_sampling([0.95], 0.005))
        problem.undecided = False
    return problem


def _by_quadrature(problem: Problem, levels: Array, settings: Settings, clock: Clock) -> Run:
    if problem.undecided or not problem.concave:
        problem = located(problem)[0]
    points = quadrature.Quadrature(problem, settings.precision, clock)
    if settings.method == "auto":
        # Past this much work, sampling is quicker.
        points.most = min(points.most, max(1_000_000 // problem.bins_with_signal, 2000))
    found = points.quantiles(levels, tolerance=1e-6)
    if np.any(found.errors > settings.precision * found.values):
        raise ConvergenceError("quadrature did not reach the precision")
    points.clock, points.most = None, quadrature.MAX_POINTS
    count = problem.dimension
    reason = f"the model has {count} nuisance{'' if count == 1 else 's'}"
    return Run(points, found, "quadrature", reason, {"samples": points.position.shape[1]})
