"""The work that one point takes, in rough CPU nanoseconds.

Counting operations rather than timing them keeps the choice of method, and so the answer,
the same from one run to the next.
"""

from typing import Any

from jaxlimits.inference.problem import Problem
from jaxlimits.model.binned import Binned


def multiplications(likelihood: Binned) -> int:
    yields = likelihood.yields
    tables = sum(table.tiles.size for table in (yields.log_factors, yields.shifts) if table)
    products = (yields.normsys, yields.factors, yields.bin_factors, yields.bin_shifts)
    return tables + sum(product.coefficients.size for product in products if product)


def _evaluation(problem: Problem, likelihood: Any) -> float:
    if not isinstance(likelihood, Binned):
        return 1000.0
    elements = 2 * len(likelihood.yields.nominal) + 6 * (problem.dimension + len(likelihood.counts))
    return 0.035 * multiplications(likelihood) + elements


def _measurement(problem: Problem) -> float:
    likelihood = problem.model.likelihood
    nodes = 3 * problem.rule.order + 12 if problem.rule else 0
    return _evaluation(problem, likelihood) + nodes * (8 + problem.bins_with_signal)


def importance_draw(problem: Problem) -> float:
    return _measurement(problem) + 6 * problem.dimension + 0.04 * problem.dimension**2


def chain_draw(problem: Problem, steps: int) -> float:
    gradient = 2.5 * _evaluation(problem, problem.model.draft) + 0.1 * problem.dimension**2 + 200
    return _measurement(problem) + (1.25 * steps + 1) * gradient
