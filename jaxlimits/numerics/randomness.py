"""The one compiled source of random numbers, which the chains and the proposal share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.numerics.arrays import Array
from jaxlimits.numerics.devices import program

# Rows beyond one for each coordinate, from which uniform and gamma variates are made.
SPARE_ROWS = 12


def new_seed(generator: np.random.Generator) -> Array:
    return generator.integers(2**32, size=2, dtype=np.uint32)


@functools.partial(program, static=["coordinates", "count"])
def normals(seed: Array, coordinates: int, count: int) -> Array:
    """Standard normals. float32 is over twice as fast, and cuts off only 1e-7 of the tails."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.normal(key, (coordinates + SPARE_ROWS, count), jnp.float32)


def log_uniform(first: Array, second: Array) -> Array:
    """The logarithm of a uniform variate, from two normal ones."""
    return -(first * first + second * second) / 2
