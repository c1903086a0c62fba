"""The work in one weighted sample, against what this machine can do."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlimits as jl
from bench import models, peers
from bench.timing import header, row, warm
from jaxlimits.inference import cost
from jaxlimits.inference.problem import Problem
from jaxlimits.numerics import devices


def machine():
    """Multiply-adds, float32 logarithms and bytes per second."""

    def rate(function, array, work):
        compiled = jax.jit(function)
        return work / warm(lambda: compiled(array).block_until_ready(), 9)[1]

    scale = 16 if devices.accelerated() else 1
    return (
        rate(lambda a: a @ a, jnp.ones((1024, 1024)), 1024**3),
        rate(
            lambda a: jnp.log(jnp.log(jnp.log(a) + 2) + 2),
            jnp.ones(scale * 2**20, jnp.float32),
            3 * scale * 2**20,
        ),
        rate(lambda a: a + 1, jnp.ones(scale * 2**24), 16 * scale * 2**24),
    )


def gaps(names):
    multiplications, logarithms, bandwidth = machine()
    print(
        f"\nCeilings: {multiplications / 1e9:.0f} G multiply-adds/s, "
        f"{logarithms / 1e9:.1f} G logarithms/s, {bandwidth / 1e9:.0f} GB/s"
    )
    header(
        "model",
        "multiply-adds",
        "logarithms",
        "bytes",
        "floor [µs]",
        "measured [µs]",
        "gap",
        "samples/s",
        "tables [MB]",
    )
    for name in models.available(names):
        model = models.load(name)
        problem = Problem(model, jl.Correlated()).for_sampling([0.95], 0.005)
        likelihood = model.likelihood
        products = cost.multiplications(likelihood)
        # A float64 logarithm or exponential costs about four float32 ones.
        logs = (3 * problem.rule.order + 4) * len(likelihood.signal_bins) + 4 * (
            2 * problem.dimension + 2 * len(likelihood.counts) + likelihood.yields.samples
        )
        moved = 16 * (
            2 * problem.dimension + len(likelihood.yields.nominal) + 2 * len(likelihood.counts)
        )
        floor = max(products / multiplications + logs / logarithms, moved / bandwidth)
        count = problem.batch * 32
        position = 0.3 * np.random.default_rng(0).standard_normal((problem.dimension + 1, count))
        spent = warm(lambda p=problem, z=position: p.measure(z, np.ones(1)))[1] / count
        size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(likelihood)) / 1e6
        row(
            name,
            f"{products:,}",
            f"{logs:,}",
            f"{moved:,}",
            1e6 * floor,
            1e6 * spent,
            spent / floor,
            1 / spent,
            size,
        )


def against_blackjax(names):
    header("model", "BlackJAX [µs a step]", "jaxlimits [µs a step]")
    for name in models.available(names):
        row(name, *peers.hmc_steps(name))
