"""Independent jobs, run here or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from jaxlimits.errors import optional_module

R = TypeVar("R")


def completed(
    work: Callable[..., R], jobs: Iterable[tuple[Any, ...]], client: Any = None
) -> Iterator[tuple[int, R]]:
    """Each job's position and result as it finishes. Dask repeats the jobs of a lost worker."""
    if client is None:
        yield from ((number, work(*job)) for number, job in enumerate(jobs))
        return
    distributed = optional_module("distributed", "dask")
    # Wrapped, or Dask would take the models' dataclasses apart looking for its own collections.
    futures = {
        client.submit(_Job(work, job), pure=False): number for number, job in enumerate(jobs)
    }
    try:
        for future in distributed.as_completed(futures):
            yield futures[future], future.result()
    finally:
        client.cancel(list(futures))


class _Job:
    def __init__(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.work, self.arguments = work, arguments

    def __call__(self) -> Any:
        return self.work(*self.arguments)
