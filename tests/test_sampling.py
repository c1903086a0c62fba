"""The Monte Carlo methods, against quadrature and against each other."""

import numpy as np
import pytest
from conftest import SEED, agrees, thorough
from scipy import stats

import jaxlimits as jl
from bench import calibration, hard_models, models
from bench.generator import combination
from jaxlimits.inference.proposal import Lattice, Proposal, draw
from jaxlimits.inference.tally import tail_index

HARD = [name for name in calibration.MODELS if hasattr(hard_models, name)]


@pytest.mark.parametrize("method", ["importance", "hmc"])
@pytest.mark.parametrize("name", HARD)
@thorough
def test_errors_are_calibrated(name, method):
    truth, model, pulls = hard_models.truth(name), models.load(name), []
    for seed in range(SEED, SEED + 16):
        try:
            result = jl.upper_limit(model, method=method, seed=seed, precision=0.01)
        except jl.ConvergenceError:
            assert method == "importance"
            continue
        pulls.append((result.value - truth) / result.error)
    assert len(pulls) >= 8
    assert abs(np.mean(pulls)) < 4.5 / np.sqrt(len(pulls))
    assert 1e-5 < stats.chi2.cdf(np.sum(np.square(pulls)), len(pulls)) < 1 - 1e-5


def test_methods_agree_and_meet_the_precision(higgs):
    first, *others = (
        jl.upper_limit(higgs, method=m, seed=SEED) for m in ("importance", "hmc", "joint")
    )
    assert all(agrees(other, first.value, first.error) for other in others)
    assert all(result.error <= 0.005 * result.value for result in (first, *others))
    assert {"rne", "effective_sample_size", "pareto_k", "samples"} <= first.diagnostics.keys()


def test_one_seed_gives_one_answer(higgs):
    values = [jl.upper_limit(higgs, seed=seed).value for seed in (SEED, SEED, SEED + 1)]
    assert values[0] == values[1] != values[2]


def test_new_data_cause_no_compilation(higgs, compilations):
    before = jl.upper_limit(higgs).value
    compilations.clear()
    rebuilt = jl.examples.higgs_combination().with_observed(higgs.observed + 1)
    assert jl.upper_limit(rebuilt, seed=1, prior="flat", level=0.9).value > before
    assert not compilations


def test_tuning_lowers_the_variance(higgs, monkeypatch):
    def variance():
        runs = [
            jl.upper_limit(higgs, method="joint", samples=50_000, seed=SEED + i) for i in range(3)
        ]
        return np.mean([1 / run.diagnostics["rne"] for run in runs])

    tuned = variance()
    monkeypatch.setattr(
        "jaxlimits.inference.importance.tuned", lambda proposal, *_: (proposal, np.ones(1))
    )
    assert tuned < 0.95 * variance()


def test_joint_sampling_is_efficient_and_eq_5_14_is_its_spread(higgs):
    runs = [jl.upper_limit(higgs, method="joint", seed=SEED + i) for i in range(16)]
    assert 2.5 <= np.median([run.diagnostics["rne"] for run in runs]) <= 5.26
    values, errors = np.array([(run.value, run.error) for run in runs]).T
    assert 1e-5 < stats.chi2.cdf(np.sum(((values - values.mean()) / errors) ** 2), 15) < 1 - 1e-5


def test_proposal_draws_have_the_stated_density(x64):
    generator = np.random.default_rng(SEED)
    location = generator.normal(size=(2, 3))
    factor = generator.normal(size=(2, 3, 3)) + 2 * np.eye(3)
    dof = np.array([4.0, 30.0])
    position, log_density = draw(
        Proposal.of(location, factor, dof), np.array([1, SEED], np.uint32), 40_000, None
    )
    parts = [
        stats.multivariate_t(m, f @ f.T, v) for m, f, v in zip(location, factor, dof, strict=True)
    ]
    assert np.exp(log_density) == pytest.approx(
        sum(part.pdf(position.T) for part in parts) / 2, rel=1e-6
    )
    oracle = np.concatenate([part.rvs(20_000, generator) for part in parts])
    for direction in generator.normal(size=(3, 3)):
        assert stats.ks_2samp(direction @ np.asarray(position), oracle @ direction).pvalue > 1e-5


def test_lattice_points_keep_the_density(x64):
    generator = np.random.default_rng(SEED)
    factor = generator.normal(size=(2, 6, 6)) + 3 * np.eye(6)
    proposal = Proposal.of(generator.normal(size=(2, 6)), factor, np.array([12.0, 30.0]))
    lattice = Lattice(generator, 5000).at(3)
    position, log_density = draw(proposal.aimed(), np.array([1, SEED], np.uint32), 20_000, lattice)
    position = np.asarray(position)[1:]
    assert log_density == pytest.approx(proposal.log_density(position), abs=1e-6)
    for component, dof in enumerate(proposal.dof):
        standard = proposal.standardised(position.reshape(6, 2, 2, -1)[:, 0, component], component)
        assert stats.kstest((standard**2).mean(axis=0), stats.f(6, dof).cdf).pvalue > 1e-5


def test_joint_sampling_refuses_a_funnel():
    with pytest.raises(jl.ConvergenceError, match="'huge' opens a funnel"):
        jl.upper_limit(models.load("funnel"), method="joint", seed=SEED)


def test_chains_keep_long_steps_at_walls():
    result = jl.upper_limit(models.load("walls"), method="hmc", seed=SEED)
    assert agrees(result, hard_models.truth("walls"))
    assert result.diagnostics["leapfrog_steps"] < 12


def test_draws_of_a_weakly_measured_factor():
    def mean(posterior):
        values, weights = posterior.nuisance_values()
        return weights @ values["factor"]

    exact, sampled = jl.posterior(hard_models.weak_control()), models.load("weak_control")
    found = jl.posterior(sampled, precision=0.002, seed=SEED)
    assert mean(found) == pytest.approx(mean(exact), rel=0.04)
    grid = [np.linspace(0.1, 1.5, 8)]
    assert found.nuisance_density("factor", grids=grid).posterior == pytest.approx(
        exact.nuisance_density("factor", grids=grid).posterior, abs=0.12
    )
    held = jl.upper_limit(hard_models.weak_control().freeze("factor"))
    impacts = jl.impacts(sampled, seed=SEED)
    change = impacts["factor"]
    assert agrees(impacts.limit, held.value - change.change, change.error)


@pytest.mark.parametrize("reach", [8.0, 9.5, 11.0, 14.0])
def test_window_reaches_a_bin_whose_signal_is_negative(reach):
    from scipy import integrate, optimize

    counts = np.array([3, 40])
    signal = np.array([1, -0.02])
    background = np.array([1, 0.02 * reach])

    def mass(top):
        means = lambda sigma: sigma * signal + background  # noqa: E731
        return integrate.quad(
            lambda s: np.prod((means(s) / background) ** counts) / np.e ** (0.98 * s), 0, top
        )[0]

    truth = optimize.brentq(lambda top: mass(top) - 0.999 * mass(reach), 0, reach)
    model = jl.Model(
        [jl.Channel("c", counts, [jl.Signal("s", signal), jl.Background("b", background)])]
    )
    assert jl.upper_limit(model, level=0.999).value == pytest.approx(truth, rel=1e-6)


def test_pareto_fit():
    assert tail_index(stats.genpareto(0.6).rvs(100_000, SEED)) == pytest.approx(0.6, abs=0.25)


def test_posterior_from_draws_matches_quadrature():
    exact = jl.posterior(hard_models.large_deficit())
    found = jl.posterior(hard_models.large_deficit(10), precision=0.001, seed=SEED)
    assert found.mean() == pytest.approx(exact.mean(), rel=0.01)
    assert found.density([1.0, 3.0]) == pytest.approx(exact.density([1.0, 3.0]), rel=0.02)
    assert agrees(found.limit(0.5), exact.quantile(0.5))
    assert agrees(
        found.with_prior(jl.Uncorrelated(0.5)).limit(),
        exact.with_prior(jl.Uncorrelated(0.5)).quantile(0.95),
    )
    grids, density, _ = found.nuisance_density("b9")
    assert np.trapezoid(density, grids[0]) == pytest.approx(1, abs=0.01)
    proper = jl.Correlated(cutoff=10)
    assert found.with_prior(proper).bayes_factor() == pytest.approx(
        exact.with_prior(proper).bayes_factor(), rel=0.03
    )


@pytest.mark.parametrize("kind", ["central", "shortest"])
def test_intervals_from_draws(kind):
    exact = jl.interval(hard_models.large_deficit().with_observed([130]), level=0.9, kind=kind)
    found = jl.interval(
        hard_models.large_deficit(10).with_observed([130]), level=0.9, kind=kind, seed=SEED
    )
    assert abs(found.lower - exact.lower) < 5 * found.lower_error
    assert abs(found.upper - exact.upper) < 5 * found.upper_error


def test_arviz_takes_the_draws(higgs):
    import arviz

    found = jl.posterior(higgs, seed=SEED)
    assert arviz.hdi(found.draws(1000)["sigma"][0])[1] == pytest.approx(
        found.quantile(0.94), rel=0.25
    )
    assert arviz.convert_to_dataset(found.draws(100))["top"].shape == (1, 100)


def test_local_nuisances_need_no_dense_matrix(monkeypatch):
    source = combination(60, 12, seed=1)
    dense = jl.upper_limit(jl.load(source), seed=SEED)
    monkeypatch.setattr("jaxlimits.model.base.DENSE_DIMENSION", 10)
    model = jl.load(source)
    assert len(model.local_bins) == 60
    assert agrees(jl.upper_limit(model, method="hmc", seed=SEED), dense.value, dense.error)


def test_failures_give_no_number(higgs):
    with pytest.raises(jl.ConvergenceError, match="budget"):
        jl.upper_limit(higgs, precision=1e-5, budget=0.5)
    with pytest.raises(jl.JaxlimitsError, match="up to 3"):
        jl.upper_limit(higgs, method="quadrature")


def test_a_bad_proposal_is_refused_or_replaced(higgs, monkeypatch):
    def narrowed(proposal, *_):
        return Proposal.of(proposal.location, 0.5 * proposal.factor, np.full(2, 300.0)), np.ones(1)

    truth = jl.upper_limit(higgs, seed=SEED)
    monkeypatch.setattr("jaxlimits.inference.importance.tuned", narrowed)
    with pytest.raises(jl.ConvergenceError, match="cannot be trusted"):
        jl.upper_limit(higgs, method="importance", seed=SEED)
    rescued = jl.upper_limit(higgs, seed=SEED)
    assert rescued.method == "hmc"
    assert agrees(rescued, truth.value, truth.error)
