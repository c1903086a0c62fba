"""Sections 3.7 and 6. References are exact sums over SciPy quadrature."""

import numpy as np
import pytest
from conftest import SEED, thorough
from scipy import special, stats
from test_note import matching, poisson

import jaxlimits as jl
from bench import hard_models
from jaxlimits import coverage

COMMON = {"level": 0.9, "background_rate": 0.02}


@pytest.mark.parametrize(
    ("function", "arguments", "options", "truth"),
    [
        (coverage.binomial_auxiliary, (1, 0.1), {"k": 225, "luminosity": 100}, 0.9130858854),
        (coverage.binomial_auxiliary, (4.5, 0.1), {"k": 225, "luminosity": 100}, 0.8966105036),
        (
            coverage.binomial_auxiliary,
            (2, 0.3),
            {"k": 20, "luminosity": 10, "background_rate": 0.3},
            0.9310706494,
        ),
        (
            coverage.poisson_auxiliary,
            (5, 0.1),
            {"auxiliary_rate": 2.25, "luminosity": 25, "background_rate": 0.2, "gamma": 0.5},
            0.8620168702,
        ),
        (
            coverage.fixed_acceptance,
            (20, 0.05),
            {"k": 225, "m": 22.5, "luminosity": 5, "gamma": 0.5},
            0.4015802927,
        ),
        (coverage.prior_averaged, (20,), {"k": 225, "m": 22.5, "luminosity": 10}, 0.9285527654),
        (
            coverage.prior_averaged,
            (5,),
            {"k": 225, "m": 22.5, "luminosity": 10, "gamma": 0.5},
            0.8828366128,
        ),
        (coverage.prior_averaged, (2,), {"k": 225, "m": 22.5, "luminosity": 150}, 0.9041790158),
        (coverage.expected_limit, (1, 0.1), {"k": np.inf, "luminosity": 50}, 1.898183254),
        (coverage.expected_limit, (1, 0.1), {"k": 225, "m": 22.5, "luminosity": 50}, 1.984637135),
    ],
)
def test_exact_sums(function, arguments, options, truth):
    assert function(*arguments, **COMMON | options) == pytest.approx(truth, abs=1e-6)


def test_grids_broadcast_and_match_a_plain_sum():
    sigma, acceptance = np.array([0, 0.7, 3.0, 40.0])[:, None], np.array([0, 0.05, 0.5, 1])
    grid = coverage.binomial_auxiliary(sigma, acceptance, k=12, luminosity=10, **COMMON)
    m = np.arange(13)[:, None, None]
    needed = coverage.threshold(sigma, k=12, m=m, luminosity=10, **COMMON)
    plain = stats.binom.pmf(m, 12, acceptance) * stats.poisson.sf(
        needed - 1, (sigma * acceptance + 0.02) * 10
    )
    assert grid == pytest.approx(plain.sum(axis=0), abs=1e-8)
    around = jl.counting_limits(
        needed[5, 2, 0] + np.array([-1, 0]), 0.2, jl.Beta(6, 8, 10), level=0.9
    )
    assert around[0] < 3.0 <= around[1]


def test_prior_averaged_coverage_never_falls_below_the_level():
    assert (
        coverage.prior_averaged(
            20, k=225, m=22.5, luminosity=np.geomspace(0.1, 1e4, 200), **COMMON
        ).min()
        >= 0.9
    )


@pytest.mark.parametrize(("n", "m"), [(12, 22), (0, 3), (400, 40), (3, 200)])
def test_matching_prior_thresholds_agree_with_general_quadrature(n, m):
    def log_likelihood(sigma, nu):
        return poisson(nu["n"], (sigma * nu["A"] + 0.02) * 100)

    model = jl.CustomModel(
        log_likelihood, {"A": jl.Beta(m + 1, 226 - m), "n": jl.Parameter("n", start=n, fixed=True)}
    )
    limit = jl.upper_limit(model, prior=jl.JointPrior(matching), level=0.9).value
    needed = coverage.threshold(
        limit * np.array([0.9999, 1.0001]), k=225, m=m, luminosity=100, prior="matching", **COMMON
    )
    assert needed.tolist() == [n, n + 1]


def test_matching_prior_covers_closely():
    found = coverage.poisson_auxiliary(
        5, 0.1, auxiliary_rate=2.25, luminosity=100, prior="matching", **COMMON
    )
    assert found == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("ensemble", ["auxiliary", "fixed", "prior"])
def test_pseudo_experiments_agree_with_the_sums(ensemble):
    model, exact = jl.counting(0, 0.6, jl.Beta(13, 49, 30)), {"k": 60, "luminosity": 30, **COMMON}
    truth = None if ensemble == "prior" else {"efficiency": 30 * 0.17}
    sums = {
        "auxiliary": lambda: coverage.binomial_auxiliary(3, 0.17, **exact),
        "fixed": lambda: coverage.fixed_acceptance(3, 0.17, m=12, **exact),
        "prior": lambda: coverage.prior_averaged(3, m=12, **exact),
    }
    found = coverage.simulate(
        model, 3, ensemble=ensemble, truth=truth, toys=4000, level=0.9, seed=SEED
    )
    assert abs(found.coverage[0] - sums[ensemble]()) < 4.5 * found.error[0]


def test_expected_limits_for_one_bin():
    model = jl.counting(0, 2, jl.Gamma(1, 0.2))
    found = jl.expected_limit(
        model, level=0.9, prior=jl.Correlated(cutoff=7), ensemble="predictive"
    )
    assert found.mean == pytest.approx(6.029327659, abs=6e-6)
    known = jl.expected_limit(jl.counting(0, 1, 5), level=0.9, signal=1)
    assert known.mean == pytest.approx(1.898183254, abs=2e-6)
    n = stats.poisson.ppf([0.025, 0.16, 0.5, 0.84, 0.975], 6)
    assert known.bands == pytest.approx(
        (special.gammainccinv(n + 1, 0.1 * special.gammaincc(n + 1, 1)) - 1) / 5
    )
    # A gamma background makes the weights of eq. 3.33 negative binomial.
    uncertain = jl.expected_limit(jl.counting(0, jl.Gamma(4, 2), 1))
    assert uncertain.weights[:20] == pytest.approx(
        stats.nbinom.pmf(np.arange(20), 4, 0.5), rel=1e-5
    )


@thorough
def test_toy_limits_agree_with_the_exact_sum():
    exact = jl.expected_limit(hard_models.large_deficit(), signal=5)
    found = jl.expected_limit(hard_models.large_deficit(10), signal=5, toys=3000, seed=SEED)
    assert abs(found.mean - exact.mean) < 4.5 * found.mean_error
    assert np.all(np.abs(found.bands - exact.bands) < 4.5 * found.band_errors + 0.03 * exact.bands)
    assert set(found.status) <= {"ok", "retried"}


def test_toys_without_nuisances():
    found = jl.expected_limit(jl.counting([0, 0], [1, 2], [1, 2]), toys=300, seed=SEED)
    possible = jl.counting_limits(np.arange(20), 3, 3)
    assert np.abs(found.limits[:, None] / possible - 1).min(axis=1).max() < 2e-3


@pytest.mark.parametrize(
    ("by_chains", "ensemble"),
    [
        (False, "prior"),
        (True, "prior"),
        (False, "auxiliary"),
        pytest.param(True, "auxiliary", marks=thorough),
    ],
)
def test_each_toy_limit_is_right(higgs, x64, monkeypatch, by_chains, ensemble):
    from jaxlimits.inference.settings import Settings
    from jaxlimits.studies.toys.ensembles import Ensemble
    from jaxlimits.studies.toys.limits import analyse

    settings = Settings(precision=0.01, seed=SEED)
    if by_chains:
        monkeypatch.setattr("jaxlimits.studies.toys.plan._LEAST_EFFICIENCY", 3.0)
    toys = Ensemble(higgs, jl.Correlated(), ensemble, (), settings).generate(16, 0.5)
    found = analyse(toys, jl.Correlated(), 0.95, settings)
    direct = [jl.upper_limit(toys.model(i), seed=SEED) for i in range(16)]
    pulls = [
        (limit - d.value) / np.hypot(error, d.error)
        for limit, error, d in zip(found.limit, found.error, direct, strict=True)
    ]
    assert np.sum(np.square(pulls)) < stats.chi2.isf(1e-5, 16)
    assert np.mean(found.status == "ok") > 0.8
    assert np.all(found.error <= 0.0101 * found.limit)


def test_large_counts_have_poisson_fluctuations():
    found = jl.expected_limit(jl.counting([0, 0], [1e9, 1e9], 1), toys=2000, seed=SEED)
    width = np.sqrt(2e9) / 2
    truth = width * (
        np.array([-1, 0, 1]) * 0.9945
        + stats.norm.isf(0.05 * stats.norm.cdf(np.array([-1, 0, 1]) * 0.9945))
    )
    assert np.all(np.abs(found.bands[1:4] - truth) < 4.5 * found.band_errors[1:4])
