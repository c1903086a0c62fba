"""The models that the studies run on, by name."""

import functools
import os
from pathlib import Path

import jaxlimits as jl
from bench import hard_models
from bench.generator import combination

CORPUS = Path(os.environ.get("JAXLIMITS_SHARED", Path(__file__).parents[2] / "shared")) / "corpus"

# A folder of corpus/pyhf, its workspace, and the patch and point that add the signal.
WORKSPACES = {
    "sbottom_A": ("atlas_sbottom_A", "BkgOnly.json", "patch.sbottom_1300_205_60.json", None),
    "sbottom_C": ("atlas_sbottom_C", "BkgOnly.json", "patch.sbottom_1300_205_60.json", None),
    "3L_RJ": ("atlas_3L_RJ", "BkgOnly.json", "patchset.json", "ERJR_250_50"),
    "1Lbb": ("atlas_1Lbb", "BkgOnly.json", "patchset.json", "C1N2_Wh_hbb_700_250"),
    "ttbar": ("atlas_ttbar_ljets", "workspace.json", None, None),
    "agc": ("agc_cms_opendata_ttbar_ml", "workspace.json", None, None),
    "ewkinos": ("atlas_compressed_ewkinos", "BkgOnly.json", "patch.smodels.json", None),
    "all_modifiers": ("example_all_modifiers", "workspace.json", None, None),
}
CARDS = {
    "realistic": ("tutorials/counting/realistic-counting-experiment.txt", 125),
    "hww012j": ("lhc-hcg/cms-comb-1fb/cms-hww012j-mh140.txt", 140),
    "comb_hww": ("benchmarks/summer11/hwws.130/comb_hww.txt", 130),
    "htt_tt": ("tutorials/htt/125/htt_tt.txt", 125),
    "comb_htt": ("benchmarks/summer11/htt.125/comb_htt.txt", 125),
    "comb_hww_cnt": ("benchmarks/summer11/hwwc.170/comb_hww_cnt.txt", 170),
    "part4": ("tutorials/longexercise/part4/200/combined.txt", 200),
    "largeYields": ("ci/templ_datacard_largeYields.txt", 125),
    "abcd": ("tutorials/CAT23001/datacard-4-abcd.txt", 125),
    "signal_region": ("tutorials/rate_params/signal_region.txt", 125),
}
BUILT = {
    "example": jl.examples.higgs_combination,
    "heavy_tail": hard_models.heavy_tail,
    "large_deficit": functools.partial(hard_models.large_deficit, 10),
    "dominant_background": functools.partial(hard_models.dominant_background, 10),
    "two_peaks": functools.partial(hard_models.two_peaks, 20),
    "mixed_prior": functools.partial(hard_models.mixed_prior, 20),
    "hidden_peak": functools.partial(hard_models.hidden_peak, 20),
    "funnel": functools.partial(hard_models.funnel, 20),
    "walls": functools.partial(hard_models.walls, 10),
    "weak_control": functools.partial(hard_models.weak_control, 20),
    "generated_100": lambda: jl.load(combination(100, 40, seed=7)),
    "generated_1000": lambda: jl.load(combination(1000, 300)),
    "generated_10000": lambda: jl.load(combination(10_000, 300)),
}


def options(name):
    """The file and the keyword arguments that `load` needs."""
    if name in CARDS:
        return CORPUS / "combine" / CARDS[name][0], {"mass": CARDS[name][1]}
    folder, workspace, patch, point = WORKSPACES[name]
    chosen = {"patch": patch and CORPUS / "pyhf" / folder / patch, "point": point}
    return CORPUS / "pyhf" / folder / workspace, {
        key: value for key, value in chosen.items() if value
    }


def arguments(name):
    """The same for the command line."""
    path, chosen = options(name)
    return [str(path), *(f"--{key}={value}" for key, value in chosen.items())]


def load(name):
    if name in BUILT:
        return BUILT[name]()
    path, chosen = options(name)
    return jl.load(path, **chosen)


def prior(name):
    """Flat, as the peers' is, unless that posterior is improper."""
    return "correlated" if name == "ewkinos" else "flat"


def available(names):
    return [name for name in names if name in BUILT or CORPUS.is_dir()]
