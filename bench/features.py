"""Every feature through Python and the command line, cold and warm, with peak memory."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxlimits as jl
from bench import models
from bench.generator import combination
from bench.timing import header, process, row, warm

DATA = jl.examples.DATA


def from_python():
    example, unseen = models.load("example"), models.load("generated_100")
    points = jl.load_patchset(DATA / "workspace.json", DATA / "patchset.json")
    source = combination(100, 40, seed=7)
    calls = {
        "load, generated 100 bins": lambda: jl.load(source).likelihood,
        "limit, one channel": lambda: jl.upper_limit(jl.counting(5, 2, jl.TruncatedNormal(2, 0.6))),
        "limit, example": lambda: jl.upper_limit(example),
        "limit, generated 100 bins": lambda: jl.upper_limit(unseen),
        "interval, example": lambda: jl.interval(example),
        "10,000 expected limits to 1 %, example": lambda: jl.expected_limit(
            example, toys=10_000, precision=0.01
        ),
        "coverage from 2,000 toys, example": lambda: jl.coverage.simulate(example, 3.0),
        "scan, 15 points": lambda: jl.scan(points),
        "impacts, example": lambda: jl.impacts(example),
        "robustness, example": lambda: jl.robustness(example),
    }
    if models.available(["1Lbb"]):
        published = models.load("1Lbb")
        calls |= {
            "limit, 1Lbb": lambda: jl.upper_limit(published),
            "impacts, 1Lbb": lambda: jl.impacts(published),
            "200 expected limits, 1Lbb": lambda: jl.expected_limit(published, toys=200),
        }
    header("from Python", "first call [s]", "warm [s]")
    for name, call in calls.items():
        row(name, *warm(call, 3 if name.startswith(("l", "i")) else 1))
    limit, yields = _hundred_bins()
    row("differentiable limit, 100 bins", *warm(lambda: jax.block_until_ready(limit[0](yields))))
    row("its gradient in 200 yields", *warm(lambda: jax.block_until_ready(limit[1](yields))))


def _hundred_bins():
    mass, slope = np.linspace(0, 1, 100), jl.Parameter("slope")
    yields = {"s": np.exp(-0.5 * ((mass - 0.6) / 0.1) ** 2), "b": 30 * np.exp(-3 * mass)}
    counts = np.random.default_rng(0).poisson(yields["b"])
    factors = [jl.LnN(jl.Parameter(f"n{i}"), 1.05) for i in range(10)]

    def build(y):
        background = jl.Background(
            "b", y["b"], jl.Shape(slope, y["b"] * (1 + 0.1 * mass)), *factors[4:]
        )
        return jl.Model(
            [jl.Channel("c", counts, [jl.Signal("s", y["s"], *factors[:6]), background])]
        )

    limit = jl.differentiable_limit(build, yields)
    return (jax.jit(limit), jax.jit(jax.grad(limit))), yields


def from_the_command_line():
    commands = {
        "--help": ["--help"],
        "limit, one channel": ["limit", "--observed=5", "--background=2", "--efficiency=2+-0.6"],
        "limit, example": ["limit", "--example"],
        "interval, example": ["interval", "--example"],
        "expected, example": ["expected", "--example"],
        "coverage, eq. 6.8": [
            "coverage",
            "--sigma=0.01:10:0.01",
            "--acceptance=0.1",
            "--k=225",
            "--luminosity=100",
        ],
        "impacts, example": ["impacts", "--example"],
        "robustness, card": ["robustness", DATA / "card.txt"],
    }
    commands |= {
        f"limit, {name}": ["limit", *models.arguments(name)]
        for name in models.available(["sbottom_A", "comb_hww", "1Lbb", "ewkinos"])
    }
    header("command", "empty cache [s]", "filled cache [s]", "peak [GB]")
    for name, arguments in commands.items():
        with tempfile.TemporaryDirectory() as cache:
            (cold, peak), (again, _) = (
                process("-m", "jaxlimits", *arguments, cache=cache) for _ in range(2)
            )
        row(name, cold, again, peak)


def large_jobs():
    header("whole process", "time [s]", "peak [GB]")
    for samples in (2_000_000, 20_000_000):
        code = (
            "import jaxlimits as jl; jl.upper_limit(jl.examples.higgs_combination(), "
            f"samples={samples})"
        )
        row(f"{samples:,} samples of the example", *process("-c", code))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "combination.json"
        path.write_text(json.dumps(combination(1000, 300)))
        row(
            "limit, generated: 1,000 bins, 1,300 nuisances",
            *process("-m", "jaxlimits", "limit", path),
        )
    for name in models.available(["3L_RJ"]):
        scan = ["-m", "jaxlimits", "scan", *models.arguments(name)[:2]]
        row("scan, 64 points of 3L RJ", *process(*scan))
        row("the same with 500 toys each", *process(*scan, "--toys=500"))
