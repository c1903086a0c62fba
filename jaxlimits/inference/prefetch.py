"""Compiling a run's later programs on other threads, while its first one compiles."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlimits.inference import chains, tuning
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.proposal import Lattice, Proposal, draw
from jaxlimits.numerics.arrays import double_precision

_started: deque[object] = deque(maxlen=256)


def prefetch(problem: Problem, levels: int, with_proposal: bool) -> None:
    """Call each program once on placeholders. A real call then finds it, or waits for it."""
    leaves, structure = jax.tree.flatten(problem.draft)
    key = (structure, [leaf.shape for leaf in leaves], levels, problem.rule)
    if key in _started:
        return
    _started.append(key)
    _in_background(chains.rehearse, problem, levels)
    if with_proposal:
        _in_background(_rehearse_proposal, problem)


def _rehearse_proposal(problem: Problem) -> None:
    size = problem.dimension + (problem.rule is None)
    unit = Proposal.of(np.zeros((2, size)), np.stack([np.eye(size)] * 2), np.full(2, 9.0))
    lattice = Lattice(np.random.default_rng(0), problem.batch // 4).at(0)
    even = None if problem.rule is None else lattice
    draw(jax.device_put(unit), np.zeros(2, np.uint32), problem.batch, even)
    tuning.rehearse(size)


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    # Any error here recurs in the real call, which is the place to report it.
    def quietly() -> None:
        with contextlib.suppress(Exception):
            double_precision(work)(*arguments)

    threading.Thread(target=quietly).start()
