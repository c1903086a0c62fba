"""Small models that trip up samplers, each with few enough nuisances for quadrature.

`pieces` splits a nuisance into many with the same joint effect, which makes the
sampling problem high-dimensional and leaves the answer known.
"""

import numpy as np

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
