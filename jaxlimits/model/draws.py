"""Values of a model's nuisances drawn from their priors."""

from collections.abc import Iterable

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.model.base import BaseModel
from jaxlimits.model.parameters import Correlation, Parameter
from jaxlimits.numerics.arrays import Array


def nominal(model: BaseModel, count: int) -> Array:
    """The starting values, repeated [parameter, draw]."""
    return np.repeat(model.vector({})[:, None], count, axis=1)


def require_proper(parameters: Iterable[Parameter]) -> None:
    for parameter in parameters:
        if not parameter.prior.proper:
            raise JaxlimitsError(
                f"{parameter.name!r} has an improper prior, which cannot be sampled"
            )


def from_priors(model: BaseModel, count: int, generator: np.random.Generator) -> Array:
    x = nominal(model, count)
    require_proper(model.sampled)
    for parameter in model.sampled:
        x[model.rows[parameter.name]] = parameter.prior.sample(generator, count)
    for correlation in model.correlations:
        x[[model.rows[p.name] for p in correlation.parameters]] = _correlated(
            correlation, count, generator
        )
    return x


def _correlated(correlation: Correlation, count: int, generator: np.random.Generator) -> Array:
    parameters, matrix = correlation.parameters, correlation.matrix
    held = np.array([p.fixed for p in parameters])
    scores = np.array([float(p.prior.normal_score(p.start)) for p in parameters if p.fixed])
    gain = matrix[:, held] @ np.linalg.inv(matrix[np.ix_(held, held)])
    mean, covariance = gain @ scores, matrix - gain @ matrix[held]
    kept = np.zeros((len(parameters), 0))
    for _ in range(1000):
        normals = generator.multivariate_normal(mean, covariance, count, check_valid="ignore").T
        x = np.array(
            [p.prior.from_normal_score(s) for p, s in zip(parameters, normals, strict=True)]
        )
        inside = [
            (p.prior.lower <= v) & (v <= p.prior.upper) for p, v in zip(parameters, x, strict=True)
        ]
        kept = np.hstack([kept, x[:, np.all(inside, axis=0)]])
        if kept.shape[1] >= count:
            return kept[:, :count]
    raise JaxlimitsError(
        f"almost all of the prior of {parameters[0].name!r} lies outside its bounds"
    )
