"""Choosing each chain's next position among many that were tried at once."""

import numpy as np

from jaxlimits.inference.hamiltonian import Tilt
from jaxlimits.inference.measure import measure, unpacked
from jaxlimits.inference.target import Target
from jaxlimits.numerics import devices
from jaxlimits.numerics.arrays import Array

AT_ONCE = 8  # tries of every chain in one call


def picked(
    draft: Target, tilt: Tilt, trials: Array, log_proposal: Array, generator: np.random.Generator
) -> Array:
    """One of the trials [coordinate, try, chain] for each chain, by density over proposal."""
    parts = np.split(trials, trials.shape[1] // AT_ONCE, axis=1)
    log_odds = np.vstack([_log_density(draft, tilt, part) for part in parts]) - log_proposal
    best = np.argmax(log_odds + generator.gumbel(size=log_odds.shape), axis=0)
    return trials[:, best, np.arange(trials.shape[2])]


def _log_density(draft: Target, tilt: Tilt, trials: Array) -> Array:
    size, tries, chains = trials.shape
    position = devices.spread(trials.reshape(size, -1))
    packed = measure(draft, position, np.ones((1, tries * chains)), None, np.float64(0))[0]
    found = unpacked(np.asarray(packed))
    lift = [tilt.factor(sigma) for sigma in found.sigma.reshape(tries, chains)]
    return found.log_joint.reshape(tries, chains) + np.log(lift)
