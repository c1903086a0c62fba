"""What a posterior says about its nuisances."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.inference.points import Points, weighted_quantile
from jaxlimits.inference.quadrature import Quadrature
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.families import Free


class Densities(NamedTuple):
    """Posterior and prior densities on the product of the grids. An improper prior is None."""

    grids: tuple[Array, ...]
    posterior: Array
    prior: Array


def densities(
    points: Points,
    position: Array,
    weight: Array,
    names: Sequence[str],
    grids: Sequence[Array] | None,
) -> Densities:
    sampled = points.problem.model.sampled
    known = [p.name for p in sampled]
    for name in set(names) - set(known):
        raise unknown_name("floating nuisance", name, known)
    if len(set(names)) != len(names) or len(names) not in (1, 2):
        raise JaxlimitsError("give one nuisance, or two different ones")
    index = [known.index(name) for name in names]
    priors, z = [sampled[i].prior for i in index], points.problem.coordinates(position)[index]
    if grids is None:
        grids = []
        for prior, row in zip(priors, z, strict=True):
            low, high = weighted_quantile(row, weight, [3e-4, 1 - 3e-4])
            low, high = (low, high) if isinstance(prior, Free) else (min(low, -3.2), max(high, 3.2))
            first, last = prior.chart(np.array([low, high]))[0]
            grids.append(np.linspace(first, last, 201 if len(names) == 1 else 61))
    grids = [np.asarray(grid, float) for grid in grids]
    at = [prior.coordinate(grid) for prior, grid in zip(priors, grids, strict=True)]
    density = (
        _exact(points, index, at) if isinstance(points, Quadrature) else _smoothed(z, weight, at)
    )
    stretch = [
        np.where(
            (grid > prior.lower) & (grid < prior.upper),
            np.exp(-np.maximum(prior.chart(a)[1], -600)),
            0,
        )
        for prior, grid, a in zip(priors, grids, at, strict=True)
    ]
    if not all(prior.proper for prior in priors):
        return Densities(tuple(grids), density * _outer(stretch), None)
    before = _outer(
        [np.exp(prior.log_density(grid)) for prior, grid in zip(priors, grids, strict=True)]
    )
    return Densities(
        tuple(grids), density * _outer(stretch), before * _copula(points, names, grids)
    )


def _outer(factors: Sequence[Array]) -> Array:
    return factors[0] if len(factors) == 1 else np.outer(*factors)


def _copula(points: Points, names: Sequence[str], grids: Sequence[Array]) -> Array:
    for correlation in points.problem.model.correlations:
        members = [p.name for p in correlation.parameters]
        if len(names) == 2 and set(names) <= set(members):
            i, j = map(members.index, names)
            rho = correlation.matrix[i, j]
            a, b = np.ix_(
                *(
                    np.asarray(correlation.parameters[k].prior.normal_score(g))
                    for k, g in zip((i, j), grids, strict=True)
                )
            )
            return np.exp(
                (2 * rho * a * b - rho**2 * (a * a + b * b)) / (2 - 2 * rho**2)
            ) / np.sqrt(1 - rho**2)
    return 1.0


def _exact(points: Quadrature, index: list[int], at: list[Array]) -> Array:
    """Integrate the other coordinates on a fine grid over the range that holds their mass."""
    log_total = points.log_mass()
    weight = points.weights(points.measure(np.ones(1)))
    others = [i for i in range(points.problem.dimension) if i not in index]
    spans = [weighted_quantile(points.position[1 + i], weight, [1e-7, 1 - 1e-7]) for i in others]
    rest = [np.linspace(low, high, 121 if len(others) == 1 else 41) for low, high in spans]
    mesh = np.meshgrid(*at, *rest, indexing="ij")
    position = np.zeros((1 + len(mesh), mesh[0].size))
    position[1 + np.array(index + others)] = [axis.ravel() for axis in mesh]
    density = np.exp(points.problem.measure(position, np.ones(1)).masses.log_mass - log_total)
    cell = np.prod([axis[1] - axis[0] for axis in rest])
    return density.reshape(*map(len, at), -1).sum(axis=-1) * cell


def _smoothed(z: Array, weight: Array, at: list[Array]) -> Array:
    """A kernel estimate in the unbounded coordinates, shrunk to keep the variance."""
    kernels, share = [], (weight @ weight) ** (1 / (4 + len(z)))
    for row, grid in zip(z, at, strict=True):
        mean = weight @ row
        width = share * np.sqrt(weight @ (row - mean) ** 2)
        centres = mean + (row - mean) * np.sqrt(1 - share**2)
        kernels.append(
            np.exp(-0.5 * ((grid[:, None] - centres) / width) ** 2) / (width * np.sqrt(2 * np.pi))
        )
    return kernels[0] @ weight if len(z) == 1 else (kernels[0] * weight) @ kernels[1].T


def piled_up(points: Points, cuts: Array) -> list[str]:
    """A note for each free factor whose posterior is cut off by a range other than zero."""
    notes, weight = [], points.weights(points.measure(cuts))
    coordinates = points.problem.coordinates(points.position)
    for parameter, z in zip(points.problem.model.sampled, coordinates, strict=True):
        if parameter.free and parameter.name not in points.problem.artificially_bounded:
            x = parameter.prior.chart(z)[0]
            reach = 0.25 * np.sqrt(weight @ (x - weight @ x) ** 2)
            notes += [
                f"the posterior of {parameter.name!r} piles up against its bound of {bound:g}, "
                "so the result depends on that range"
                for bound in (parameter.prior.lower, parameter.prior.upper)
                if bound != 0 and weight @ (np.abs(x - bound) < reach) > 0.015
            ]
    return notes
