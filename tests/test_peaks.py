"""Posteriors with several peaks, against quadrature and a dense grid."""

import numpy as np
import pytest
from conftest import SEED, agrees
from scipy import optimize, special, stats

import jaxlimits as jl
from bench import hard_models, models

# A control region's size and counts, and the up and down ratios of two systematics in its two bins.
KINKED = {
    "three peaks": (4218, [3613, 5554], [0.85, 1.28, 0.8, 1.06], [1.18, 1.29, 1.0, 1.37]),
    "four peaks": (4964, [6079, 5817], [1.21, 1.24, 1.24, 1.29], [0.93, 0.87, 1.22, 0.71]),
    "both signs change": (630, [786, 782], [1.31, 1.28, 1.35, 0.9], [0.98, 1.23, 1.22, 1.2]),
    "plateau": (3658, [3075, 4246], [0.75, 1.35, 0.73, 0.76], [1.03, 0.96, 0.77, 1.13]),
}


@pytest.mark.parametrize("name", KINKED)
def test_peaks_of_asymmetric_templates(name, x64):
    size, counts, *ratios = KINKED[name]
    a, b = jl.Parameter("a"), jl.Parameter("b")
    shapes = [
        jl.Shape(p, *size * np.reshape(r, (2, 2))) for p, r in zip((a, b), ratios, strict=True)
    ]
    signal = jl.Signal("s", 1.0, jl.LnN(a, 1.3), jl.LnN(b, 0.8))
    model = jl.Model(
        [
            jl.Channel("control", counts, [jl.Background("b", [size, size], *shapes)]),
            jl.Channel("search", 4, [signal, jl.Background("b", 3.0)]),
        ]
    )
    x, y = np.mgrid[-5:5:640j, -5:5:640j].reshape(2, -1)
    means = model.means(np.stack([x, y, 0 * x]))[:2].clip(1e-9)
    efficiency = 1.3**x * 0.8**y
    weight = stats.poisson.pmf(counts, means.T).prod(axis=1) * np.exp(-(x**2 + y**2) / 2)
    weight, efficiency = (v[weight > 1e-12 * weight.max()] for v in (weight, efficiency))

    def above(sigma):
        return weight / efficiency @ special.gammaincc(5, 3 + efficiency * sigma)

    truth = optimize.brentq(lambda sigma: above(sigma) / above(0) - 0.05, 1, 100)
    assert agrees(jl.upper_limit(model, prior="flat", method="hmc", seed=SEED), truth)


def test_peaks_of_a_mixed_prior():
    result = jl.upper_limit(models.load("mixed_prior"), seed=SEED)
    assert agrees(result, hard_models.truth("mixed_prior"))
