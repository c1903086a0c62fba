"""T, the warm time to a 0.1 % limit with pilot and tuning included, beside the peers'."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxlimits as jl
from bench import models, peers
from bench.timing import header, row, timed

LARGE_WORKSPACES = ("sbottom_A", "sbottom_C", "3L_RJ", "1Lbb", "ttbar", "agc", "ewkinos")
CARDS = ("realistic", "hww012j", "comb_hww", "htt_tt", "comb_htt", "comb_hww_cnt")
# Run to this precision, with the time scaled up to 0.1 %. That overstates the warm-up.
EXTRAPOLATED = {"ewkinos": 0.0025}
CROSS_CHECKS = ("all_modifiers", "abcd", "signal_region", "largeYields", "part4")


def ours(name, seeds, seconds):
    """The median T, the method, and the spread of the limits over as many seeds as time allows."""
    model, times, found, prior = models.load(name), [], [], models.prior(name)
    jl.upper_limit(model, prior=prior)
    precision = EXTRAPOLATED.get(name, 0.001)
    for seed in range(seeds):
        spent, limit = timed(jl.upper_limit, model, prior=prior, precision=precision, seed=seed)
        times.append(spent * (precision / 0.001) ** 2)
        found.append(limit)
        if sum(times) > seconds:
            break
    values = [limit.value for limit in found]
    spread = (
        f"{np.std(values, ddof=1) / np.mean(values):.2%} of {len(values)}"
        if len(values) > 4
        else "–"
    )
    methods = [limit.method for limit in found]
    return (
        float(np.median(times)),
        max(set(methods), key=methods.count),
        spread,
        float(np.mean(values)),
        len(model.sampled),
    )


def against_nuts(names, seeds, seconds):
    header(
        "model",
        "nuisances",
        "method",
        "limit",
        "spread",
        "T [s]",
        "NUTS limit",
        "NUTS T [s]",
        "ratio",
    )
    ratios = []
    for name in models.available(names):
        spent, method, spread, limit, size = ours(name, seeds, seconds)
        chain = peers.nuts(name, seconds)[models.prior(name) == "correlated"]
        ratios.append(chain.time_to_precision / spent)
        row(
            name,
            size,
            method,
            f"{limit:.4g}",
            spread,
            spent,
            f"{chain.limit:.3g} ± {chain.error:.1g}",
            chain.time_to_precision,
            ratios[-1],
        )
    if ratios:
        print(f"\nGeometric mean of the ratios: {np.exp(np.log(ratios).mean()):,.0f}")


def every_card():
    """Each card of the corpus at default settings: its limit, or why it has none."""
    header("card", "limit", "method", "first call [s]")
    for path in sorted((models.CORPUS / "combine").rglob("*.txt")):
        name = path.relative_to(models.CORPUS / "combine")
        try:
            model = jl.load(path, mass=200 if "longexercise" in name.parts else 125)
            spent, limit = timed(jl.upper_limit, model)
            row(name, f"{limit.value:.4g} ± {limit.error:.1g}", limit.method, spent)
        except jl.JaxlimitsError as error:
            row(name, "refused", str(error).replace(str(path), ""), "–")
        jax.clear_caches()


def cross_check(names, seconds):
    """Models with no published limit, against NUTS under both priors."""
    header("model", "prior", "limit", "NUTS", "difference / error")
    for name in models.available(names):
        for prior, chain in zip(("flat", "correlated"), peers.nuts(name, seconds), strict=True):
            if chain:
                limit = jl.upper_limit(models.load(name), prior=prior, precision=0.003)
                pull = (limit.value - chain.limit) / np.hypot(limit.error, chain.error)
                row(
                    name,
                    prior,
                    f"{limit.value:.4g} ± {limit.error:.2g}",
                    f"{chain.limit:.4g} ± {chain.error:.2g}",
                    f"{pull:+.1f}",
                )


def against_roostats(seconds):
    """ROOT_PYTHON names an interpreter with ROOT, if this one has none."""
    python = os.environ.get("ROOT_PYTHON", sys.executable)
    if (
        subprocess.run([python, "-c", "import ROOT"], capture_output=True, check=False).returncode
        or not models.CORPUS.is_dir()
    ):
        print("\nRooStats was not run: it needs ROOT and the corpus.")
        return
    model = models.load("realistic")
    spent, _, _, limit, _ = ours("realistic", 20, seconds)

    def term(sample):
        factors = [
            f"pow({m.up},{m.parameter.name})"
            if isinstance(m, jl.LnN)
            else f"{m.slope}*{m.parameter.name}"
            for m in sample.modifiers
        ]
        return "*".join([str(sample.yields[0]), *factors])

    card = {
        "bins": [(c.observed[0], "+".join(map(term, c.samples))) for c in model.channels],
        "sidebands": {
            p.name: p.prior.shape - 1 if isinstance(p.prior, jl.Gamma) else None
            for p in model.sampled
        },
        "limit": limit,
        "seconds": seconds,
    }
    script = Path(__file__).with_name("roostats.py")
    output = subprocess.run(
        [python, script], input=json.dumps(card), capture_output=True, text=True, check=True
    ).stdout
    chain = peers.Chain(*json.loads(output.splitlines()[-1]))
    header("model", "limit", "T [s]", "RooStats limit", "RooStats T [s]", "ratio")
    row(
        "realistic",
        f"{limit:.4g}",
        spent,
        f"{chain.limit:.4g} ± {chain.error:.1g}",
        chain.time_to_precision,
        chain.time_to_precision / spent,
    )
