"""How much work to give the devices at once, and how to spread it over them."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlimits.numerics.arrays import Array, double_precision, joined

T = TypeVar("T")
R = TypeVar("R")


def description() -> str:
    devices = jax.local_devices()
    return devices[0].device_kind + (f" × {len(devices)}" if len(devices) > 1 else "")


def accelerated() -> bool:
    return jax.default_backend() != "cpu"


def program(function: Callable[..., R], static: Sequence[str] = ()) -> Callable[..., R]:
    """jax.jit for a hot function that only the host calls.

    By default XLA leaves AVX-512 unused, and splits each loop over the cores that `pipeline` fills.
    """
    options = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    }
    return jax.jit(function, static_argnames=static, compiler_options=options)


def batch_size(numbers_each: int, smallest: int = 256, largest: int = 2048) -> int:
    """A power of two of items that suits a CPU's caches, or a share of an accelerator's memory.

    It does not depend on how many devices or cores there are, so neither do the answers.
    """
    budget = 2**19
    if accelerated():
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**32)
        budget, largest = memory // 512, largest * 32
    return int(np.clip(2 ** int(np.log2(max(budget / numbers_each, 1))), smallest, largest))


@functools.cache
def _mesh() -> Any:
    devices = jax.local_devices()
    usable = 2 ** int(np.log2(len(devices)))
    return jax.sharding.Mesh(devices[:usable], ("points",)) if usable > 1 else None


def spread(array: Array) -> Array:
    """Shard the last axis over the local devices, if there are several and it divides evenly."""
    mesh = _mesh()
    if mesh is None or np.ndim(array) == 0 or array.shape[-1] % mesh.size:
        return array
    layout = jax.sharding.PartitionSpec(*[None] * (array.ndim - 1), "points")
    return jax.device_put(array, jax.sharding.NamedSharding(mesh, layout))


def resident(tree: T) -> T:
    """Copy a pytree to every device once, instead of at each call that takes it."""
    mesh = _mesh()
    everywhere = mesh and jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.device_put(tree, everywhere)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_workers(), "jaxlimits")


@functools.cache
def _workers() -> int:
    # Concurrent launches of sharded programs could wait on each other's collectives.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 1 if _mesh() else 2 if accelerated() else min(cores or 1, 8)


def pipeline(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """map(work, items), a few items at a time, so that the host's share overlaps the device's."""
    if _workers() == 1 or threading.current_thread().name.startswith("jaxlimits"):
        yield from map(double_precision(work), items)
        return
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(_pool(os.getpid()).submit(double_precision(work), item))
        if len(pending) > _workers():
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def quiet_blas() -> Any:
    """A context in which NumPy uses one thread. Its idle ones spin, and take cores from XLA."""
    return _libraries().limit(limits=1, user_api="blas")


def in_batches(work: Callable[..., R], size: int, *arrays: Array) -> R:
    """Apply a compiled function along the last axis, padded so that it sees only one shape."""
    count = jax.tree.leaves(arrays)[0].shape[-1]

    def run(start: int) -> R:
        index = np.minimum(np.arange(start, start + size), count - 1)
        part = slice(start, start + size) if start + size <= count else index
        batch = jax.tree.map(lambda array: spread(array[..., part]), arrays)
        return jax.tree.map(np.asarray, work(*batch))

    parts = list(pipeline(run, range(0, count, size))) if count > size else [run(0)]
    return jax.tree.map(lambda whole: whole[..., :count], joined(parts) if parts[1:] else parts[0])
