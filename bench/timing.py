"""Clocks, and the table rows that the studies print."""

import os
import subprocess
import sys
import tempfile
import time


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def warm(function, repeats=3):
    """The time of a first call, and the median time of the later ones."""
    first, *later = (timed(function)[0] for _ in range(repeats + 1))
    return first, sorted(later)[len(later) // 2]


def process(*arguments, cache=None):
    """Seconds and peak GB of a new Python process, with an empty cache unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
        environment["XDG_CACHE_HOME"] = cache or empty
        start = time.perf_counter()
        with tempfile.TemporaryFile() as log:
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)], env=environment, stdout=log, stderr=log
            )
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = status
            if status:
                log.seek(0)
                raise RuntimeError(log.read().decode()[-2000:])
    return time.perf_counter() - start, usage.ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )


def row(*cells):
    text = (
        f"{cell:,.0f}"
        if isinstance(cell, float) and cell >= 1000
        else f"{cell:.3g}"
        if isinstance(cell, float)
        else str(cell)
        for cell in cells
    )
    print("| " + " | ".join(text) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
