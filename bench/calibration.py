"""Whether quoted errors are honest: (limit − truth) ÷ error over many seeds."""

import numpy as np

import jaxlimits as jl
from bench import hard_models, models
from bench.timing import header, row

MODELS = (
    "heavy_tail",
    "large_deficit",
    "dominant_background",
    "two_peaks",
    "mixed_prior",
    "hidden_peak",
    "funnel",
    "walls",
    "weak_control",
    "example",
    "sbottom_A",
    "3L_RJ",
    "hww012j",
    "1Lbb",
)
METHODS = ("auto", "importance", "hmc", "joint")


def truth(name, typical_error):
    """Quadrature on the model with its nuisances merged, or a run with a sixth of the error."""
    if hasattr(hard_models, name):
        return hard_models.truth(name)
    return jl.upper_limit(
        models.load(name), precision=typical_error / 6, seed=10**6, budget=3600
    ).value


def calibrate(names, methods, seeds):
    header("model", "nuisances", "method", "refused", "mean", "width", "largest")
    for name in models.available(names):
        model, results = models.load(name), {method: [] for method in methods}
        for method, found in results.items():
            for seed in range(seeds):
                try:
                    limit = jl.upper_limit(model, method=method, seed=seed)
                    found.append((limit.value, limit.error))
                except jl.ConvergenceError:
                    if seed == 4 and not found:
                        break
        errors = [
            np.median([error / value for value, error in found])
            for found in results.values()
            if found
        ]
        exact = truth(name, min(errors))
        for method, found in results.items():
            if found and len(set(found)) == 1 < len(found):
                row(name, len(model.sampled), method, "quadrature", "–", "–", "–")
                continue
            pulls = np.array([(value - exact) / error for value, error in found])
            numbers = (
                (f"{pulls.mean():+.2f}", f"{pulls.std(ddof=1):.2f}", f"{np.abs(pulls).max():.1f}")
                if len(pulls) > 1
                else "–––"
            )
            row(
                name,
                len(model.sampled),
                method,
                f"{seeds - len(found)} of {seeds}" if found else "first 5",
                *numbers,
            )
