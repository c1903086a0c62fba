"""Deterministic points for a few nuisances: adaptive boxes of Clenshaw–Curtis nodes."""

import functools
import itertools

import jax
import numpy as np

from jaxlimits.errors import ConvergenceError
from jaxlimits.inference.measure import GENERAL, Measurement
from jaxlimits.inference.points import Marginal, Points, normalised
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.settings import Clock
from jaxlimits.numerics.arrays import Array
from jaxlimits.numerics.rules import clenshaw_curtis

MAX_DIMENSION = 3
_ORDER = {0: 1, 1: 17, 2: 13, 3: 9}
_EDGES: dict[int, list[float]] = {
    1: [-40, -20, -12, -9, -7, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 7, 9, 12, 20, 40],
    2: [-24, -7, -3, 0, 3, 7, 24],
    3: [-12, -3.5, 0, 3.5, 12],
}
# The error is that of the rule with half the nodes, so the true one is far smaller.
_GOAL = {0: 0.0, 1: 1e-8, 2: 2e-6, 3: 1e-4}
MAX_POINTS = 400_000
_EASY_WORK = 40_000  # points × bins, past which only the requested precision is pursued


@functools.cache
def _box_rule(dimension: int) -> tuple[Array, Array, Array]:
    """Nodes [axis, node] in the unit box, weights, and the error weights along each axis."""
    if dimension == 0:
        return np.zeros((0, 1)), np.ones(1), np.zeros((1, 1))
    nodes, weights = clenshaw_curtis(_ORDER[dimension])
    difference = weights.copy()
    difference[::2] -= clenshaw_curtis(_ORDER[dimension] // 2 + 1)[1]
    outer = functools.partial(functools.reduce, np.kron)
    errors = [
        outer([difference if i == axis else weights for i in range(dimension)])
        for axis in range(dimension)
    ]
    grid = np.array(list(itertools.product(nodes, repeat=dimension))).T
    return grid, outer([weights] * dimension), np.array(errors)


class Quadrature(Points):
    """Boxes are halved wherever the cuts being asked for need it, and stay that way."""

    def __init__(self, problem: Problem, precision: float, clock: Clock | None = None) -> None:
        self.problem, self.precision, self.clock = problem, precision, clock
        self.units, self.normalised_proposal, self.most = 1, True, MAX_POINTS
        dimension = problem.dimension
        spans = list(itertools.pairwise(_EDGES.get(dimension, ())))
        boxes = np.array(list(itertools.product(spans, repeat=dimension)), float)
        boxes = boxes.reshape(len(boxes), dimension, 2)
        self._set_boxes(boxes[..., 0], boxes[..., 1] - boxes[..., 0])

    def _set_boxes(self, corners: Array, sides: Array) -> None:
        self.corners, self.sides = corners, sides
        self.position, log_weight = self._nodes(corners, sides)
        self.log_proposal = -log_weight - np.log(len(log_weight))

    def _nodes(self, corners: Array, sides: Array) -> tuple[Array, Array]:
        nodes, weights, _ = _box_rule(self.problem.dimension)
        log_weight = (np.log(sides).sum(axis=1)[:, None] + np.log(weights)).ravel()
        z = (corners.T[..., None] + sides.T[..., None] * nodes[:, None]).reshape(
            len(nodes), len(log_weight)
        )
        return np.vstack([np.zeros(len(log_weight)), z]), log_weight

    def measure(self, cuts: Array) -> Measurement:
        """Measure at the cuts, after refining until the CDF there has converged."""
        found = super().measure(cuts)
        size = len(_box_rule(self.problem.dimension)[1])
        while True:
            chosen, axis = self._boxes_to_split(found, cuts)
            if not chosen.any():
                return self._checked(found)
            if self.position.shape[1] > self.most:
                raise ConvergenceError(f"quadrature did not converge in {self.most:,} points")
            if self.clock:
                self.clock.tick("quadrature", self.position.shape[1] / self.most)
            half = self.sides[chosen] * np.eye(self.problem.dimension)[axis[chosen]] / 2
            corners = np.vstack([self.corners[chosen], self.corners[chosen] + half])
            sides = np.tile(self.sides[chosen] - half, (2, 1))
            new = self.problem.measure(self._nodes(corners, sides)[0], cuts)
            found = _joined(found, np.repeat(~chosen, size), new)
            self._set_boxes(
                np.vstack([self.corners[~chosen], corners]), np.vstack([self.sides[~chosen], sides])
            )

    def _box_errors(self, found: Measurement) -> tuple[Array, Array]:
        """The CDF's error [cut, box, axis], with that of the mass as a last row, and its scale."""
        _, weights, differences = _box_rule(self.problem.dimension)
        weight, masses = self.weights(found), found.masses
        above = masses.above @ weight
        tail = np.minimum(above, masses.below @ weight)
        terms = np.vstack([masses.above - above[:, None], np.ones_like(weight)]) * weight
        errors = np.abs(terms.reshape(len(terms), -1, len(weights)) @ (differences / weights).T)
        return errors, np.append(np.maximum(tail, 1e-10), 1.0)

    def _boxes_to_split(self, found: Measurement, cuts: Array) -> tuple[Array, Array]:
        dimension, boxes = self.problem.dimension, len(self.corners)
        if dimension == 0:
            return np.zeros(1, bool), np.zeros(1, int)
        log_mass = found.masses.log_mass.reshape(boxes, -1)
        if not np.isfinite(log_mass.max()):
            return np.ones(boxes, bool), self.sides.argmax(axis=1)
        errors, scale = self._box_errors(found)
        errors = (errors / scale[:, None, None]).max(axis=0)
        easy = log_mass.size * self.problem.bins_with_signal < _EASY_WORK
        goal = min(_GOAL[dimension] if easy else 1.0, self.precision / 10)
        size = errors.sum(axis=1)
        ranked = np.sort(size)
        # Leave alone the smallest errors that add up to half the goal.
        spare = np.searchsorted(np.cumsum(ranked), goal / 2)
        chosen = (
            size >= ranked[min(int(spare), boxes - 1)]
            if size.sum() > goal
            else np.zeros(boxes, bool)
        )
        # A box over which the log density varies widely could hide a narrow peak between nodes.
        top = log_mass.max(axis=1)
        bottom = np.where(np.isfinite(log_mass), log_mass, np.inf).min(axis=1)
        middle = np.median(np.maximum(log_mass, np.minimum(bottom, 1e300)[:, None]), axis=1)
        with np.errstate(invalid="ignore"):
            rise = np.nan_to_num(top - middle, posinf=0, neginf=0)
        hidden = (rise > 60) & (top + 0.15 * rise > top.max() - 8) & (self.sides.max(axis=1) > 1e-7)
        grid = np.clip(log_mass, -1e300, None).reshape(boxes, *[_ORDER[dimension]] * dimension)
        steep = [
            np.median(np.abs(np.diff(grid, axis=1 + i)).reshape(boxes, -1), axis=1)
            for i in range(dimension)
        ]
        return chosen | hidden, np.where(chosen, errors.argmax(axis=1), np.argmax(steep, axis=0))

    def _checked(self, found: Measurement) -> Measurement:
        weight = self.weights(found)
        if weight @ (np.abs(self.position[1:]).max(axis=0, initial=0) > 0.9 * self._extent) > 1e-7:
            raise ConvergenceError("the posterior reaches the edge of the quadrature grid")
        if self.problem.rule == GENERAL and weight @ found.masses.roughness > self.precision / 10:
            raise ConvergenceError("the posterior is too irregular in σ for quadrature")
        return found

    @property
    def _extent(self) -> float:
        return _EDGES.get(self.problem.dimension, [1])[-1]

    def summarise(self, found: Measurement, cuts: Array) -> Marginal:
        masses, weight = found.masses, normalised(found.masses.log_mass - self.log_proposal)
        below, above = masses.below @ weight, masses.above @ weight
        rough = weight @ masses.roughness
        inner = (rough if self.problem.rule == GENERAL else 1e-9) * np.minimum(below, above)
        error = self._box_errors(found)[0][:-1].sum(axis=(1, 2)) + inner
        return Marginal(below, above, masses.density @ weight, error)

    def error_weights(self) -> tuple[Array, Array]:
        """Each node's box, and the factor on its weight that sums to that box's error."""
        _, weights, differences = _box_rule(self.problem.dimension)
        coarse = np.prod(1 - differences / weights, axis=0)
        return np.repeat(np.arange(len(self.corners)), len(weights)), np.tile(
            1 - coarse, len(self.corners)
        )

    def first(self, count: int) -> Points:
        return self

    def resampled(self, count: int, generator: np.random.Generator) -> Array:
        """Each draw is spread over its node's cell, so that the values are continuous."""
        dimension = self.problem.dimension
        picks = self._picks(count, generator)
        box, node = np.divmod(picks, len(_box_rule(dimension)[1]))
        if not dimension:
            return self.position[:, picks]
        weights = clenshaw_curtis(_ORDER[dimension])[1]
        index = np.array(np.unravel_index(node, [len(weights)] * dimension))
        inside = np.cumsum(weights)[index] - weights[index] * generator.random(index.shape)
        return np.vstack([np.zeros(count), self.corners[box].T + self.sides[box].T * inside])

    def first_guess(self, levels: Array) -> Array:
        # Refining at an arbitrary cut would be wasted, so start from the boxes as they are.
        return Points(self.problem, self.position, self.log_proposal, 1).first_guess(levels)


def _joined(old: Measurement, kept: Array, new: Measurement) -> Measurement:

    return jax.tree.map(lambda a, b: np.concatenate([a[..., kept], b], axis=-1), old, new)
