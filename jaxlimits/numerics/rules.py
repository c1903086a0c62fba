"""Quadrature rules on [0, 1], as nodes and weights."""

import functools

import numpy as np

from jaxlimits.numerics.arrays import Array


@functools.cache
def gauss_legendre(order: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


@functools.cache
def tanh_sinh(order: int) -> tuple[Array, Array]:
    """Converges quickly even with a singularity at an end. Every second node is a rule too."""
    steps, spacing = np.linspace(-2.9, 2.9, order, retstep=True)
    nodes = 1 / (1 + np.exp(-np.pi * np.sinh(steps)))
    return nodes, spacing * np.pi * np.cosh(steps) * nodes * nodes[::-1]


@functools.cache
def clenshaw_curtis(order: int) -> tuple[Array, Array]:
    """Includes both ends, so no step can hide there. Every second node is a rule too."""
    nodes = -np.cos(np.linspace(0, np.pi, order))
    integrals = [0 if degree % 2 else 1 / (1 - degree**2) for degree in range(order)]
    basis = np.polynomial.chebyshev.chebvander(nodes, order - 1)
    return (nodes + 1) / 2, np.linalg.solve(basis.T, integrals)


@functools.cache
def partial_integrals(order: int) -> Array:
    """The matrix that takes values at Gauss–Legendre nodes to integrals from 0 to each node."""
    legendre = np.polynomial.legendre
    nodes = legendre.leggauss(order)[0]
    coefficients = np.linalg.inv(legendre.legvander(nodes, order - 1))
    return legendre.legval(nodes, legendre.legint(coefficients, lbnd=-1)).T / 2
