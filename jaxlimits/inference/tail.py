"""A numerical test of propriety, for models whose structure does not settle it."""

import numpy as np

from jaxlimits.errors import ImproperPosteriorError
from jaxlimits.inference.laplace import Mode, climb
from jaxlimits.inference.problem import Problem

_STEPS_PER_DECADE = 3
_DECADES = 5
# A plateau this far below the peak moves a 95 % limit by 0.1 % when the cutoff grows 1e9-fold.
_NEGLIGIBLE = np.log(1e-5)


def refuse_divergence(problem: Problem, mode: Mode) -> None:
    """Follow the mass per decade of σ away from the mode, and raise if it levels off."""
    for direction in (1, -1) if problem.weighting.gamma > 0.5 else (1,):
        masses = _masses(problem, mode, direction)
        last_decade = masses[-1] - masses[max(len(masses) - 1 - _STEPS_PER_DECADE, 0)]
        if masses[-1] > max(masses) + _NEGLIGIBLE and last_decade > np.log(0.7):
            moment = float(problem.weighting.moment)
            subject = f"has no moment of order {moment:g}" if moment else "is improper"
            raise ImproperPosteriorError(
                f"the posterior {subject} under the {problem.prior} prior: its mass per decade of "
                f"σ does not fall as σ → {'∞' if direction > 0 else '0'}, so a result would move "
                "with the cutoff. Use the correlated prior, an explicit cutoff, or nuisance "
                "priors that keep the signal away from zero"
            )


def _masses(problem: Problem, mode: Mode, direction: int) -> list[float]:
    """Laplace estimates of ln σ·p(σ) at growing σ, until it is negligible."""
    position = np.concatenate([[0.0], mode.whitening.mean[1:]])
    previous, masses = position, list[float]()
    for distance in _distances(problem, mode):
        held = problem.changed(
            scale=mode.sigma * np.exp(direction * distance), follows=False, ceiling=np.inf
        )
        trials = position[:, None] + (position - previous)[:, None] * np.linspace(0, 2.5, 51)
        values = held.probe(trials).log_joint
        if not np.isfinite(values.max()):
            return [*masses, -np.inf] if masses else [0.0, -np.inf]
        floor = max(masses, default=-np.inf) + 1.5 * _NEGLIGIBLE
        found = climb(held, trials[:, np.argmax(values)], held=[0], floor=floor)
        previous, position = position, found.whitening.mean
        masses.append(found.log_mass)
        if masses[-1] < floor:
            break
    return masses


def _distances(problem: Problem, mode: Mode) -> list[float]:
    """Offsets in ln σ. For a narrow peak they start small, which keeps each climb short."""
    centre, longest = mode.whitening.mean[:, None], np.log(10) / _STEPS_PER_DECADE
    nearby = problem.probe(centre + 1e-3 * mode.whitening.dense).sigma
    step = np.fmax(7e3 * np.linalg.norm(nearby / mode.sigma - 1), 1e-6)
    distances = [0.0]
    while distances[-1] < _DECADES * np.log(10):
        distances.append(distances[-1] + min(step, longest))
        step *= 2
    return distances
