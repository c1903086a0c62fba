import json
import os
from pathlib import Path

import jax
import pytest

import jaxlimits as jl

SHARED = Path(os.environ.get("JAXLIMITS_SHARED", Path(__file__).parents[2] / "shared"))
CORPUS = SHARED / "corpus"
# Statistical tests must hold for any seed; set this to try others.
SEED = int(os.environ.get("JAXLIMITS_SEED", "0"))

if os.environ.get("JAXLIMITS_REQUIRE_SHARED") and not CORPUS.is_dir():
    raise RuntimeError(f"the corpus is required, and {CORPUS} does not exist")

if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    # XLA's idle threads spin, so workers that share cores slow each other severalfold.
    cores = sorted(os.sched_getaffinity(0))
    number = int(os.environ["PYTEST_XDIST_WORKER"][2:])
    count = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[number % len(cores) :: count])

thorough = pytest.mark.skipif(
    not os.environ.get("JAXLIMITS_THOROUGH"), reason="slow; set JAXLIMITS_THOROUGH=1"
)
needs_corpus = pytest.mark.skipif(
    not CORPUS.is_dir(), reason="the corpus is not beside the checkout"
)


def reference(name):
    path = SHARED / "reference" / name
    return json.loads(path.read_text()) if path.exists() else []


def entry_id(entry):
    return "-".join([*Path(entry["file"]).with_suffix("").parts[-2:], entry.get("prior", "")])


def load_entry(entry):
    patch = entry.get("patch") and CORPUS / entry["patch"]
    return jl.load(
        CORPUS / entry["file"], patch=patch, point=entry.get("point"), mass=entry.get("mass")
    )


def agrees(result, truth, error=0.0, sigmas=4.5):
    return abs(result.value - truth) <= sigmas * (result.error**2 + error**2) ** 0.5 + 1e-4 * truth


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for all workers and subprocesses of this run. JAX stays in float32."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    # Each compiled program holds memory maps, of which a process may have only so many.
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def higgs():
    return jl.examples.higgs_combination()


@pytest.fixture(scope="session")
def card():
    return jl.load(jl.examples.DATA / "card.txt")


@pytest.fixture
def compilations():
    """The names of the programs that are lowered while the test runs."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
