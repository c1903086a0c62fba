"""Many pseudo-experiments as one target, whose counts and priors differ from point to point."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxlimits.inference.measure import Measurement, measure, unpacked
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.target import Target
from jaxlimits.model import space
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.base import Prior
from jaxlimits.studies.toys.ensembles import Toys


class Block:
    def __init__(self, problem: Problem, toys: Toys) -> None:
        self.problem, self.toys, self.count = problem, toys, toys.counts.shape[1]
        self.priors = self._priors() if toys.priors else None
        self.spoiled = np.zeros(self.count, bool)  # by a point with no finite integral
        self.batch = devices.batch_size(problem.width // 2, 128, 1024)

    def _priors(self) -> tuple[Any, Any]:
        """Every toy's priors, as `Space.with_priors` takes them."""
        model = self.problem.model

        def own(parameter: Parameter) -> Prior:
            prior = self.toys.priors.get(parameter.name, parameter.prior)
            return jax.tree.map(lambda leaf: leaf + np.zeros(self.count), prior)

        sampled = list(map(own, model.sampled))
        families = tuple(
            jax.tree.map(lambda *rows: np.stack(rows), *(sampled[i] for i in members))
            for members in space.by_family(model.sampled).values()
        )
        return families, [tuple(map(own, tie.parameters)) for tie in model.correlations]

    def surprise(self, centre: Array) -> Array:
        """n − ν on a square-root scale, on which a posterior's response stays linear for longer.

        ν is the reference's count, moved as a toy's own priors move the background at `centre`.
        """
        reference, means = self.toys.reference, self.toys.reference.observed[:, None]
        if self.priors:
            common = self.problem.model.likelihood.space
            own, z = common.with_priors(*self.priors), self.problem.coordinates(centre[:, None])
            x = np.hstack([common.unfold(z)[0], own.unfold(z.repeat(self.count, axis=1))[0]])
            x[-1] = 0
            moved = reference.means(x)
            means = np.maximum(means + moved[:, 1:] - moved[:, :1], 0)
        root = np.sqrt(means + 0.375)
        return 2 * root * (np.sqrt(self.toys.counts + 0.375) - root)

    def measure(self, toy: Array, position: Array, cut: Array) -> tuple[Measurement, Array]:
        """At a batch of positions along which these toys alternate. Also each point's cut."""
        problem, repeats = self.problem, position.shape[1] // len(toy)
        target, cuts = self.given(problem.target, toy, repeats), np.tile(cut[None, toy], repeats)
        depth = np.float64(problem.depth)
        packed = measure(target, devices.spread(position), cuts, problem.rule, depth)[0]
        packed = np.asarray(packed)
        if (undefined := ~(unpacked(packed).masses.log_mass < np.inf)).any():
            owner = np.tile(toy, repeats)[undefined]
            self.spoiled[owner[owner >= 0]] = True
            packed = np.where(undefined, 0, packed)
            unpacked(packed).masses.log_mass[undefined] = -np.inf
        return problem.completed(packed, cuts), cuts

    def given(self, target: Target, toy: Array, repeats: int) -> Target:
        """The target with the counts and priors of these toys, repeated along the points."""
        counts, priors = jax.tree.map(
            lambda array: np.tile(array[..., toy], repeats), (self.toys.counts, self.priors)
        )
        common = target.likelihood.space
        own = common.with_priors(*priors) if priors else common
        likelihood = dataclasses.replace(target.likelihood, counts=counts, space=own)
        return dataclasses.replace(target, likelihood=likelihood)


def in_rows(toy: Array, width: int) -> Array:
    """The indices in rows of equal length, padded with −1."""
    return np.pad(toy, (0, -len(toy) % width), constant_values=-1).reshape(-1, width)
