"""The note's numbers and theorems. References are SciPy and mpmath quadrature."""

import csv

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import SEED, SHARED, agrees, needs_corpus, reference
from scipy import integrate, special, stats

import jaxlimits as jl
from jaxlimits import Correlated, Gamma, TruncatedNormal, Uncorrelated, counting

FLAT = Uncorrelated()
EPS = TruncatedNormal(2, 0.6, 0, 100)
FIG_1 = counting(5, 2, EPS)


def histogram():
    u, eps = jl.Parameter("u", TruncatedNormal(0, 1, -3, 3)), jl.Parameter("eps", Gamma(1, 0.2))
    signal = jl.Signal("s", [0.2, 0.5, 0.3], eps, jl.Shape(u, [0.25, 0.52, 0.26]))
    return jl.Model([jl.Channel("c", [4, 6, 1], [signal, jl.Background("b", [3, 2, 1])])])


def poisson(n, mean):
    return n * jnp.log(mean) - mean


def matching(sigma, nu):
    a, rate = nu["A"], sigma * nu["A"] + 0.02
    return jnp.log(a / (1 - a)) + 0.5 * jnp.log(
        2.25 / rate * (2.25 + a * (1 - a) * sigma**2 / rate)
    )


LIMITS = {
    "cutoff_fig1_1e1": (FIG_1, Uncorrelated(cutoff=10), 0.95, 6.200122336),
    "cutoff_fig1_1e3": (FIG_1, Uncorrelated(cutoff=1e3), 0.95, 9.226722116),
    "cutoff_fig1_1e6": (FIG_1, Uncorrelated(cutoff=1e6), 0.95, 27.81990664),
    "cutoff_fig1_1e10": (FIG_1, Uncorrelated(cutoff=1e10), 0.95, 59890.62643),
    "cutoff_fig2_rel35_1e4": (
        counting(2, 2, TruncatedNormal(2, 0.7, 0, 100)),
        Uncorrelated(cutoff=1e4),
        0.95,
        317.2161507,
    ),
    "cutoff_fig2_L1000_1e7": (
        counting(20, 20, TruncatedNormal(20, 6, 0, 1000)),
        Uncorrelated(cutoff=1e7),
        0.95,
        77.00323781,
    ),
    "mumax7_fig10": (FIG_1, Correlated(cutoff=7), 0.95, 4.263014416),
    "mumax3_gamma_half": (counting(5, 2, Gamma(1, 0.2)), Correlated(0.5, 3), 0.9, 2.85654999),
    "corr_fig6": (FIG_1, Correlated(), 0.95, 5.46558384),
    "gamma_half_exact_eps": (counting(3, 1.5, 1), Correlated(0.5), 0.9, 4.148120491),
    "uncorr_gamma_half_truncnorm": (FIG_1, Uncorrelated(0.5), 0.95, 5.2918047),
    "uncorr_gamma_one_b0": (
        counting(4, 0, TruncatedNormal(1, 0.3)),
        Uncorrelated(1),
        0.9,
        8.04548721,
    ),
    "acc_beta_m0_gamma_half": (
        counting(2, 1, jl.Beta(1, 21, 100)),
        Correlated(0.5),
        0.9,
        2.670544981,
    ),
    "acc_gamma": (counting(7, 3.2, Gamma(1, 0.3)), Correlated(), 0.95, 12.25525926),
    "acc_uniform": (counting(7, 3.2, jl.Uniform(0.5, 1.5)), Correlated(), 0.95, 12.39890437),
    "flat_gamma_n5": (counting(5, 3, Gamma(1, 0.1)), FLAT, 0.9, 6.602233219),
    "flat_gamma_rel70": (counting(4, 1, Gamma(1, 0.7)), FLAT, 0.9, 68.68357662),
    "bkg_gamma": (counting(2, Gamma(6, 2), 1), Correlated(), 0.9, 3.31773071),
    "bkg_gamma_eps_gamma": (
        counting(8, Gamma(4, 1), Gamma(1, 0.2)),
        Correlated(),
        0.95,
        11.75817755,
    ),
    "fig11_bM4": (counting(5, jl.Uniform(0, 4), 1), FLAT, 0.95, 8.938670726),
    "fig11_both_infinite": (counting(5, jl.Uniform(0, np.inf), 1), FLAT, 0.95, 8.281664971),
    "two_channel_truncnorm_corr": (
        counting([3, 1], [1.5, 2], [TruncatedNormal(1, 0.4), TruncatedNormal(0.5, 0.25)]),
        Correlated(),
        0.95,
        5.090218979,
    ),
    "two_channel_gamma_flat": (
        counting([3, 1], [1.5, 2], [Gamma(1, 0.2), Gamma(0.5, 0.15)]),
        FLAT,
        0.95,
        4.751575665,
    ),
    "histogram_shape_flat": (histogram(), FLAT, 0.95, 13.6680807),
    "hard_n10_b500": (counting(10, 500, Gamma(1, 0.2)), Correlated(), 0.95, 3.247229489),
    "hard_level_0.999999": (FIG_1, Correlated(), 0.999999, 10490.25943),
    "hard_level_0.001": (FIG_1, Correlated(), 0.001, 0.01332635755),
    "hard_rel100_gamma": (counting(3, 1, Gamma(1, 1)), Correlated(), 0.9, 28.43624944),
    "hard_n1e6": (counting(1e6, 999000, 1), Correlated(), 0.95, 2728.711663),
    "matching_prior_n12": (
        jl.CustomModel(
            lambda s, nu: poisson(12, (s * nu["A"] + 0.02) * 100), {"A": jl.Beta(23, 204)}
        ),
        jl.JointPrior(matching),
        0.9,
        1.680266779,
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limit(name):
    model, prior, level, truth = LIMITS[name]
    result = jl.upper_limit(model, prior=prior, level=level)
    assert result.method == "quadrature"
    assert result.value == pytest.approx(truth, rel=7e-7)
    assert abs(result.value - truth) <= 3 * result.error + 1e-8 * truth


@needs_corpus
def test_copied_values_are_the_reference_ones():
    values = {entry["id"]: entry["value"] for entry in reference("paper-values.json")}
    assert {name: case[-1] for name, case in LIMITS.items()} == {
        name: values[name] for name in LIMITS
    }


@needs_corpus
@pytest.mark.parametrize("family", ["none", "truncated_normal", "gamma"])
def test_tables_2_to_4(family):
    with (SHARED / "reference/paper-tables.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["prior"] == family]
    n, b, sd, printed, recomputed = np.array(
        [[row[k] for k in ("n", "b", "eps_sd", "printed", "recomputed")] for row in rows], float
    ).T
    efficiency = (
        1.0 if family == "none" else (Gamma if family == "gamma" else TruncatedNormal)(1, sd)
    )
    limits = jl.counting_limits(n, b, efficiency, level=0.9)
    assert limits == pytest.approx(recomputed, abs=1e-6)
    assert limits == pytest.approx(printed, abs=5e-4)


@pytest.mark.parametrize(
    ("centre", "width", "row"),
    [
        (1.5, 0.3, (2.0, 27.8, 1.5, 27.8)),
        (1.5, 0.05, (2.0, 27.5, 1.5, 5.0)),
        (7, 0.3, (1.4, 41.2, 4.9, 41.2)),
        (7, 0.05, (1.0, 39.06, 6.9, 5.1)),
    ],
)
def test_table_1(centre, width, row):
    found = jl.posterior(FIG_1, prior=TruncatedNormal(centre, centre * width))
    values, weights = found.nuisance_values()
    mean = weights @ values["efficiency"]
    sd = np.sqrt(weights @ (values["efficiency"] - mean) ** 2)
    assert (mean, 100 * sd / mean, found.mean(), 100 * found.sd() / found.mean()) == pytest.approx(
        row, abs=0.0501
    )


def test_intervals():
    model = counting(12, 3, TruncatedNormal(1, 0.2))
    central = jl.interval(model, level=0.6827)
    assert (central.lower, central.upper) == pytest.approx((6.233885025, 14.60120889), rel=6e-7)
    shortest = jl.interval(model, level=0.9, kind="shortest")
    assert shortest.upper == pytest.approx(17.12812117, abs=2e-5)
    assert np.ptp(shortest.posterior.density([shortest.lower, shortest.upper])) < 1e-6
    at_zero = jl.interval(counting(0, 3, TruncatedNormal(1, 0.2)), level=0.9, kind="shortest")
    assert (at_zero.lower, at_zero.upper) == pytest.approx((0, 2.4197), abs=1e-4)


def test_cutoff_study():
    study = jl.cutoff_study(FIG_1, [1e2, 1e5, 1e12])
    assert (study.c0, study.c1) == pytest.approx((0.00252897, 0.550035), rel=5e-6)
    assert study.asymptote(1.0) == pytest.approx(1.89319e-5, rel=1e-4)
    assert study.limits == pytest.approx([8.03, 15.0, study.asymptote(1e12)], rel=3e-3)
    assert jl.cutoff_study(counting(5, 2, Gamma(1, 0.2)), [100]).c0 is None


def test_acceptance_is_not_updated():
    grids, after, before = jl.posterior(FIG_1).nuisance_density("efficiency")
    assert after == pytest.approx(before, rel=1e-5)
    assert before == pytest.approx(stats.truncnorm(-10 / 3, np.inf, 2, 0.6).pdf(grids[0]), rel=1e-6)


def test_flat_prior_divides_the_acceptance_prior_by_the_acceptance():
    grids, after, _ = jl.posterior(counting(5, 2, Gamma(1, 0.2)), prior=FLAT).nuisance_density(
        "efficiency"
    )
    assert after == pytest.approx(stats.gamma(24, scale=0.04).pdf(grids[0]), rel=1e-4)


def test_two_channels_make_the_flat_prior_proper():
    eps = [TruncatedNormal(1, 0.4), TruncatedNormal(0.5, 0.25)]
    model = counting([3, 1], [1.5, 2], eps)
    limit = jl.upper_limit(model, prior=FLAT)
    assert limit.value == pytest.approx(
        jl.upper_limit(model, prior=Uncorrelated(cutoff=1e8)).value, rel=1e-4
    )
    with pytest.raises(jl.ImproperPosteriorError, match="no moment"):
        limit.posterior.mean()
    with pytest.raises(jl.ImproperPosteriorError, match="'A'"):
        jl.upper_limit(counting([3, 1], [1.5, 2], jl.Parameter("A", eps[0])), prior=FLAT)


def test_posterior_is_a_multiplicative_convolution():
    prior = stats.truncnorm(-10 / 3, np.inf, 2, 0.6)
    sigma = np.array([0.3, 2.0, 9.0])
    expected = [
        integrate.quad(lambda e, s=s: e * prior.pdf(e) * stats.gamma(6).pdf(s * e + 2), 0, 8)[0]
        / special.gammaincc(6, 2)
        for s in sigma
    ]
    assert jl.posterior(FIG_1).density(sigma) == pytest.approx(expected, rel=1e-6)


def test_moments_mode_and_draws():
    found = jl.posterior(counting(4, 0, Gamma(1, 0.2)))
    # σ = μ/ε with μ ~ Gamma(5): a scaled beta-prime variable.
    oracle = stats.betaprime(5, 25, scale=25)
    assert (found.mean(), found.sd(), found.mode()) == pytest.approx(
        (oracle.mean(), oracle.std(), 100 / 26), rel=1e-5
    )
    assert found.quantile([0.1, 0.5, 0.99]) == pytest.approx(oracle.ppf([0.1, 0.5, 0.99]), rel=1e-6)
    assert found.cdf([-1, 0, 4.0]) == pytest.approx([0, 0, oracle.cdf(4)], abs=1e-7)
    draws = found.draws(4000, SEED)
    assert stats.kstest(draws["sigma"][0], oracle.cdf).pvalue > 1e-5
    assert stats.kstest(draws["efficiency"][0], stats.gamma(25, scale=0.04).cdf).pvalue > 1e-5


def test_quantities_of_a_proper_prior():
    found = jl.posterior(FIG_1, prior=Correlated(cutoff=7))
    marginal = (special.gammaincc(6, 2) - special.gammaincc(6, 9)) / 7  # eq. 3.16
    assert np.exp(found.log_marginal_density()) == pytest.approx(marginal, rel=1e-6)
    assert found.bayes_factor() == pytest.approx(marginal / stats.poisson.pmf(5, 2), rel=1e-6)
    prior = stats.truncnorm(-10 / 3, np.inf, 2, 0.6)
    expected = [
        integrate.quad(lambda e: e * prior.pdf(e) / 7, 0, 7 / s)[0] for s in (1, 3.5, 8)
    ]  # eq. 3.15
    assert found.marginal_prior([1, 3.5, 8]) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(jl.JaxlimitsError, match="proper"):
        jl.posterior(FIG_1).bayes_factor()


@pytest.mark.parametrize(
    ("model", "prior"),
    [
        (FIG_1, FLAT),
        (FIG_1, Correlated(1)),
        (FIG_1, Uncorrelated(1.5)),
        (counting(4, 1, Gamma(1, 1)), FLAT),
        (counting(2, 1, jl.Beta(1, 21)), FLAT),
        (counting(2, 0, 1), Correlated(3)),
    ],
)
def test_improper_posteriors_are_refused(model, prior):
    with pytest.raises(jl.ImproperPosteriorError):
        jl.upper_limit(model, prior=prior)


def test_a_mean_that_does_not_exist_is_refused():
    with pytest.raises(jl.ImproperPosteriorError, match="no moment of order 1"):
        jl.posterior(FIG_1).mean()


@pytest.mark.parametrize("level", [0.001, 0.5, 0.95, 0.999999])
def test_extreme_counts_against_the_incomplete_gamma_function(level):
    n = np.array([0, 0, 0.3, 0.5, 2.5, 40, 1e4, 1e8, 1e8, 1e8])
    b = np.array([0, 300, 0, 0.01, 2.5, 200, 1.02e4, 0, 1e8, 1e8 - 3e4])
    truth = special.gammainccinv(n + 1, (1 - level) * special.gammaincc(n + 1, b)) - b
    one_by_one = [
        jl.upper_limit(counting(*pair, 1), level=level).value for pair in zip(n, b, strict=True)
    ]
    assert one_by_one == pytest.approx(truth, rel=2e-6)
    assert jl.counting_limits(n, b, level=level) == pytest.approx(truth, rel=2e-6)
    assert jl.upper_limit(counting(0, 1e8, 1), level=level).value == pytest.approx(
        -np.log1p(-level), rel=1e-6
    )


@pytest.mark.parametrize(
    "family", [Gamma, TruncatedNormal, jl.LogNormal, lambda m, s: jl.Beta.from_moments(m, s, 8)]
)
def test_batched_and_adaptive_quadrature_agree(family):
    generator = np.random.default_rng(SEED)
    for _ in range(12):
        b = generator.choice([0, 10 ** generator.uniform(-2, 8)], p=[0.2, 0.8])
        n = max(b + generator.normal(0, 3) * np.sqrt(b + 2), 0) * generator.choice([1, 1, 0.5, 1.5])
        efficiency = family(1, generator.uniform(0.01, 0.8))
        level = generator.choice([0.001, 0.3, 0.9, 0.999])
        prior = Correlated(generator.choice([0, 0.5, -0.5]))
        adaptive = jl.upper_limit(counting(n, b, efficiency), level=level, prior=prior).value
        assert jl.counting_limits(n, b, efficiency, level=level, prior=prior) == pytest.approx(
            adaptive, rel=2e-5
        )


def test_background_uncertainty_that_dwarfs_the_statistical_one():
    # The count pins σ + b, so σ is a half-normal of the background's width.
    limit = jl.upper_limit(counting(1e8, TruncatedNormal(1e8, 1e7), 1))
    assert limit.value == pytest.approx(1e7 * stats.norm.ppf(0.975), rel=1e-5)


class TestOwnLikelihood:
    """Appendix A."""

    def test_jacobian_gives_the_correlated_prior(self):
        model = jl.CustomModel(
            lambda s, nu: poisson(5, s * nu["e"] + 2), {"e": EPS}, eta=lambda s, nu: s * nu["e"]
        )
        assert jl.upper_limit(model).value == pytest.approx(5.46558384, rel=1e-6)
        assert agrees(jl.upper_limit(model, method="joint", seed=SEED), 5.46558384)
        with pytest.raises(jl.ImproperPosteriorError):
            jl.upper_limit(model, prior=FLAT)

    def test_vector_theta(self):
        def eta(theta, nu):
            return jnp.array([theta[0] * nu["e"], theta[1] * nu["e"] ** 2])

        def log_likelihood(theta, nu):
            return poisson(jnp.array([5, 9]), eta(theta, nu) + 2).sum()

        model = jl.CustomModel(log_likelihood, {"e": EPS}, eta=eta, poi=["first", "second"])
        assert agrees(jl.upper_limit(model, seed=SEED, precision=0.01), 5.46558384)

    def test_unbinned_normal_likelihood(self):
        data = np.random.default_rng(1).normal(0.4, 1, 30)
        model = jl.CustomModel(
            lambda mean, nu: -0.5 * jnp.sum((data - mean - nu["bias"]) ** 2),
            {"bias": jl.Normal(0, 0.1)},
        )
        width = np.sqrt(1 / 30 + 0.01)
        truth = stats.truncnorm(-data.mean() / width, np.inf, data.mean(), width).ppf(0.95)
        assert jl.upper_limit(model, prior=FLAT).value == pytest.approx(truth, rel=1e-6)
