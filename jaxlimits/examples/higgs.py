"""An invented Higgs-style combination, of the size of the one in Demortier's 2005 talk."""

import numpy as np

from jaxlimits.model.channels import Background, Channel, Signal
from jaxlimits.model.model import Model
from jaxlimits.model.modifiers import Shape
from jaxlimits.model.parameters import Correlation, Parameter
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.families import Gamma, LogNormal, TruncatedNormal

_EDGES = np.linspace(50.0, 200.0, 11)  # dijet mass in GeV

# Signal, V + jets, top and fake yields; the mass resolution; the observed counts.
_CHANNELS = {
    "lvbb_1tag": (5.6, 92.0, 24.0, 20.0, 17.0, [34, 18, 18, 8, 9, 4, 9, 9, 10, 2]),
    "lvbb_2tag": (3.4, 13.0, 8.0, 2.0, 15.0, [6, 3, 1, 3, 3, 4, 3, 0, 0, 1]),
    "vvbb_1tag": (4.2, 58.0, 12.0, 34.0, 19.0, [25, 22, 15, 10, 6, 12, 7, 9, 6, 6]),
    "vvbb_2tag": (2.4, 8.0, 4.0, 4.0, 17.0, [2, 3, 1, 0, 0, 2, 0, 1, 0, 1]),
    "llbb_1tag": (1.5, 24.0, 3.0, 2.5, 14.0, [7, 10, 1, 5, 5, 2, 1, 0, 2, 3]),
    "llbb_2tag": (0.9, 3.5, 1.2, 0.4, 13.0, [1, 1, 1, 1, 0, 0, 1, 0, 0, 1]),
    "qqbb": (7.5, 40.0, 30.0, 420.0, 21.0, [148, 94, 72, 54, 41, 37, 20, 18, 13, 15]),
}


def _template(total: float, density: Array) -> Array:
    return total * density / density.sum()


def higgs_combination() -> Model:
    """Seven channels of ten bins, with 22 nuisances of 5 to 30 %. All numbers are invented."""
    mass = (_EDGES[1:] + _EDGES[:-1]) / 2
    luminosity = Parameter("luminosity", LogNormal(1.0, 0.06))
    theory = Parameter("signal_theory", LogNormal(1.0, 0.22))
    radiation = Parameter("radiation", Gamma(1.0, 0.14))
    lepton = Parameter("lepton_id", TruncatedNormal(1.0, 0.05, 0.5, 1.5))
    trigger = Parameter("jet_trigger", TruncatedNormal(1.0, 0.10, 0.4, 1.6))
    tags = {
        "1": Parameter("single_tag", LogNormal(1.0, 0.08)),
        "2": Parameter("double_tag", LogNormal(1.0, 0.16)),
    }
    w_jets, z_jets = (Parameter(name, LogNormal(1.0, 0.25)) for name in ("w_jets", "z_jets"))
    top = Parameter("top", LogNormal(1.0, 0.12))
    fakes = {
        "l": Parameter("fake_leptons", Gamma(1.0, 0.30)),
        "v": Parameter("fake_met", Gamma(1.0, 0.25)),
        "q": Parameter("multijet", Gamma(1.0, 0.10)),
    }
    scale, slope = (
        Parameter(n, TruncatedNormal(0.0, 1.0, -4.0, 4.0)) for n in ("jet_scale", "v_jets_shape")
    )

    channels = []
    for name, (signal, v_jets, tt, fake, resolution, observed) in _CHANNELS.items():
        common = (
            luminosity,
            tags["1" if "1tag" in name else "2"],
            lepton if name[0] == "l" else trigger,
        )
        acceptance = Parameter(f"acceptance_{name}", TruncatedNormal(1.0, 0.15))
        peak, high, low = (
            _template(signal * size, np.exp(-0.5 * ((mass - 115 * shift) / resolution) ** 2))
            for shift, size in ((1.0, 1.0), (1.05, 1.06), (0.95, 0.92))
        )
        falling, harder, softer = (
            _template(v_jets, np.exp(-mass / length)) for length in (55, 63, 48)
        )
        hump = _template(tt, mass**3 * np.exp(-mass / 38))
        samples = [
            Signal("higgs", peak, theory, radiation, acceptance, Shape(scale, high, low), *common),
            Background(
                "v_jets",
                falling,
                w_jets if name[:2] in ("lv", "qq") else z_jets,
                Shape(slope, harder, softer),
                *common,
            ),
            Background("top", hump, top, *common),
            Background("fakes", _template(fake, np.exp(-mass / 45)), fakes[name[0]]),
        ]
        channels.append(Channel(name, observed, samples))
    groups = {
        "theory": ["signal_theory", "radiation", "w_jets", "z_jets", "top", "v_jets_shape"],
        "tagging": ["single_tag", "double_tag"],
    }
    correlations = [
        Correlation(list(tags.values()), [[1.0, 0.7], [0.7, 1.0]]),
        Correlation([w_jets, z_jets], [[1.0, 0.5], [0.5, 1.0]]),
    ]
    model = Model(channels, correlations=correlations, groups=groups)
    return model.annotated(
        notes=("this example is invented; it describes no experiment",),
        sources={"example": "higgs"},
    )
