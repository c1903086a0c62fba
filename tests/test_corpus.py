"""Published models, against pyhf, Combine and independent chains."""

import numpy as np
import pytest
from conftest import CORPUS, SEED, agrees, entry_id, load_entry, needs_corpus, reference, thorough

import jaxlimits as jl
from bench import models

pytestmark = needs_corpus
LIMITS = reference("limits.json")
REFUSED = {
    "simple-10bins.txt": "old shape syntax",
    "datacard-3-parametric-analysis.txt": "RooWorkspace",
    "simple_sm_datacard.txt": "RooWorkspace",
}
TUNED = ("sbottom", "3L_RJ", "displaced", "2L0J", "2bin", "histfactory")
# From NumPyro, by `python -m bench cross-check`.
NUTS = [
    ("all_modifiers", "flat", 1.626, 0.0097),
    ("abcd", "flat", 4.891, 0.0099),
    ("abcd", "correlated", 4.890, 0.0099),
    ("signal_region", "flat", 4.266, 0.024),
    ("signal_region", "correlated", 4.115, 0.022),
    ("largeYields", "flat", 1.172, 0.0021),
    ("largeYields", "correlated", 1.164, 0.0020),
    ("part4", "flat", 0.8889, 0.012),
    ("part4", "correlated", 0.8822, 0.013),
]


@pytest.mark.parametrize("entry", reference("log-densities.json"), ids=entry_id)
def test_log_density(entry):
    model = load_entry(entry)
    start = model.log_density(entry["start"])
    assert start == model.log_density({})
    for point in entry["points"]:
        truth = point["delta_log_density"]
        tolerance = (
            1e-8 * abs(truth) if entry["source"].startswith("pyhf") else 2e-3 + 1e-4 * abs(truth)
        )
        assert model.log_density(point["parameters"]) - start == pytest.approx(truth, abs=tolerance)


def check(result, entry):
    slack = 0.005 * entry["limit"] if entry["source"] == "combine-mcmc" else 0
    assert (
        abs(result.value - entry["limit"]) <= 3.5 * np.hypot(result.error, entry["error"]) + slack
    )


@pytest.mark.parametrize("entry", LIMITS, ids=entry_id)
def test_limit(entry):
    check(jl.upper_limit(load_entry(entry), prior=entry["prior"], seed=SEED), entry)


@pytest.mark.parametrize(
    "entry", [e for e in LIMITS if any(name in e["file"] for name in TUNED)], ids=entry_id
)
def test_limit_on_the_tuned_path(entry):
    result = jl.upper_limit(load_entry(entry), prior=entry["prior"], method="importance", seed=SEED)
    assert result.method == "importance"
    check(result, entry)


def test_every_card_loads_or_is_refused_for_its_reason():
    cards = sorted((CORPUS / "combine").rglob("*.txt"))
    assert len(cards) == 79
    for path in cards:
        mass = 200 if "longexercise" in str(path) else 125
        if path.name in REFUSED:
            with pytest.raises(jl.JaxlimitsError, match=rf"line \d+.*{REFUSED[path.name]}"):
                jl.load(path, mass=mass)
        else:
            assert jl.load(path, mass=mass).observed.size


def test_patchset_for_another_workspace_is_refused():
    folder = CORPUS / "pyhf/atlas_2L0J_simplified"
    with pytest.raises(jl.JaxlimitsError, match="another workspace"):
        jl.load(folder / "BkgOnly.json", patch=folder / "patchset.json")


def test_scan_points_agree_with_single_limits():
    folder = CORPUS / "pyhf/atlas_3L_RJ"
    points = jl.load_patchset(
        folder / "BkgOnly.json", folder / "patchset.json", points=["250,50", "ERJR_500p0_0p0"]
    )
    for point in jl.scan(points, seed=SEED).points:
        assert agrees(jl.upper_limit(points[point.name], seed=SEED + 1), point.limit, point.error)


@pytest.mark.parametrize(("name", "prior", "truth", "error"), NUTS)
def test_models_without_a_published_limit(name, prior, truth, error):
    assert agrees(jl.upper_limit(models.load(name), prior=prior, seed=SEED), truth, error)


@pytest.mark.parametrize("method", ["auto", "hmc"])
def test_limit_that_a_funnel_sets(method):
    # From 400,000 importance-sampled points. Chains that miss MUON_ID's funnel give 0.43.
    model = models.load("3L_RJ").with_observed([381, 416, 32, 42])
    assert agrees(jl.upper_limit(model, method=method, precision=0.02, seed=SEED), 0.506, 0.003)


@thorough
def test_largest_impacts_on_1lbb_agree_with_new_runs():
    model = models.load("1Lbb")
    found = jl.impacts(model, seed=SEED)
    for impact in found.nuisances[:5]:
        fixed = jl.upper_limit(model.freeze(impact.name), seed=SEED + 1)
        error = np.hypot(impact.error, found.limit.error)
        assert agrees(fixed, found.limit.value + impact.change, error)
