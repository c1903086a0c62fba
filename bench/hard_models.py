"""Small models that trip up samplers, each with few enough nuisances for quadrature.

`pieces` splits a nuisance into many with the same joint effect, which makes the
sampling problem high-dimensional and leaves the answer known.
"""

import numpy as np
from scipy import optimize, special

import jaxlimits as jl


def heavy_tail():
    return jl.counting(3, jl.Gamma(2.0, 0.4), jl.TruncatedNormal(1.0, 0.3))


def _lognormal(name, log_width, pieces):
    """A log-normal factor as the product of `pieces` independent ones of unequal widths."""
    widths = np.linspace(1, 3, pieces)
    widths *= log_width / np.linalg.norm(widths)
    return [jl.LnN(jl.Parameter(f"{name}{i}"), np.exp(width)) for i, width in enumerate(widths)]


def _one_bin(observed, signal, background):
    return jl.Model(
        [
            jl.Channel(
                "bin", observed, [jl.Signal("s", 1.0, *signal), jl.Background("b", *background)]
            )
        ]
    )


def large_deficit(pieces=1):
    return _one_bin(10, _lognormal("e", 0.2, pieces), (60.0, *_lognormal("b", 0.15, pieces)))


def dominant_background(pieces=1):
    return _one_bin(100_000, _lognormal("e", 0.1, pieces), (1e5, *_lognormal("b", 0.1, pieces)))


def two_peaks(pieces=1):
    """Both signs of one nuisance explain the control region's excess; only one costs signal."""
    shift = jl.Parameter("one_sided")
    control = jl.Channel("control", 640, [jl.Background("b", 400.0, jl.Shape(shift, 600.0, 560.0))])
    signal = jl.Signal("s", 1.0, jl.LnN(shift, 1.3), *_lognormal("e", 0.15, pieces))
    return jl.Model([control, jl.Channel("search", 4, [signal, jl.Background("b", 3.0)])])


def mixed_prior(pieces=1):
    """A factor of 0.7 or 1.4, which the control region cannot tell from a second factor."""
    either = jl.Parameter("either", jl.Mixture([jl.Gamma(0.7, 0.04), jl.Gamma(1.4, 0.04)]))
    factors = either, *_lognormal("b", 0.4, pieces)
    search = [jl.Signal("s", 1.0, either), jl.Background("b", 4.0, *factors)]
    control = jl.Channel("control", 1000, [jl.Background("b", 1000.0, *factors)])
    return jl.Model([control, jl.Channel("search", 5, search)])


def hidden_peak(pieces=1):
    """Both signs of a nuisance tilt the control region alike, at different normalisations."""
    shift, factors = jl.Parameter("shift"), _lognormal("b", 0.5, pieces)
    tilt = jl.Shape(shift, [1200.0, 1500.0], [600.0, 760.0])
    control = jl.Channel("control", [830, 1170], [jl.Background("b", [1e3, 1e3], tilt, *factors)])
    search = [jl.Signal("s", 1.0, jl.LnN(shift, 1.3)), jl.Background("b", 3.0, *factors)]
    return jl.Model([control, jl.Channel("search", 4, search)])


def _shifts(name, nominal, size, pieces):
    """A normal shift of a template, which may take it below zero, as the sum of `pieces`."""
    return [
        jl.Shape(jl.Parameter(f"{name}{i}"), nominal + size / np.sqrt(pieces))
        for i in range(pieces)
    ]


def funnel(pieces=1):
    """A tiny sample of either sign, times 10 at 1σ. Far out, it can hide a large signal."""
    huge = jl.NormSys(jl.Parameter("huge"), 10.0, 0.1)
    tiny = jl.Background("tiny", 0.05, huge, *_shifts("shift", 0.05, 0.1, pieces))
    samples = [jl.Signal("s", 1.0), jl.Background("b", 45.0), tiny]
    return jl.Model([jl.Channel("bin", 35, samples)])


def funnel_limit():
    """Its limit, from incomplete gamma functions on a grid: it defeats our own quadrature."""
    axis = np.linspace(-6, 6, 240)
    model = funnel()
    factor = np.array([model.yields({"huge": x})["bin"]["tiny"][0] for x in axis]) / 0.05
    shift = np.sinh(np.linspace(-12, 12, 1600)) * 1e-5  # dense where the sample changes sign
    weight = np.outer(np.exp(-(axis**2) / 2), np.exp(-((shift - 0.05) ** 2) / 0.02))
    weight, background = weight * np.gradient(shift), 45 + np.outer(factor, shift)

    def above(sigma):
        return (weight * special.gammaincc(36, np.maximum(background + sigma, 0))).sum()

    tail = 0.05 * above(0)
    return optimize.brentq(lambda sigma: above(sigma) - tail, 1, 1000, xtol=1e-3)


def walls(pieces=1):
    """Empty bins whose background is as likely negative as not, where the posterior ends."""
    nominal = np.array([0.3, 0.6, 0.2])
    background = jl.Background("b", nominal, *_shifts("b", nominal, np.array([1, 1, 2]), pieces))
    signal = jl.Signal("s", [0.05, 1.0, 0.3], *_lognormal("e", 0.2, pieces))
    return jl.Model([jl.Channel("bins", [0, 1, 0], [signal, background])])


def weak_control(pieces=1):
    """A free factor that two events measure, so that zero is not excluded."""
    factor, rest = jl.Parameter("factor", jl.Free()), jl.Background("rest", 2.0)
    signal = jl.Signal("s", 1.0, *_lognormal("e", 0.2, pieces))
    return jl.Model(
        [
            jl.Channel("control", 2, [jl.Background("b", 3.0, factor), rest]),
            jl.Channel("search", 6, [signal, jl.Background("b", 4.0, factor), rest]),
        ]
    )


def truth(name):
    if name == "funnel":
        return funnel_limit()
    return jl.upper_limit(globals()[name](), method="quadrature").value
