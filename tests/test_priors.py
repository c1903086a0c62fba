import numpy as np
import pytest
from scipy import integrate, stats

import jaxlimits as jl

FAMILIES = [
    (jl.TruncatedNormal(1, 0.6), stats.truncnorm(-1 / 0.6, np.inf, 1, 0.6)),
    (jl.TruncatedNormal(0.02, 0.006, 0, 1), stats.truncnorm(-10 / 3, 0.98 / 0.006, 0.02, 0.006)),
    (jl.TruncatedNormal(-3, 1), stats.truncnorm(3, np.inf, -3, 1)),
    (jl.Normal(2, 3), stats.norm(2, 3)),
    (jl.Gamma(2, 0.4), stats.gamma(25, scale=0.08)),
    (jl.Gamma(1, 1.5), stats.gamma(1 / 2.25, scale=2.25)),
    (jl.LogNormal(2, 1), stats.lognorm(np.sqrt(np.log(1.25)), scale=2 / np.sqrt(1.25))),
    (jl.Beta(23.5, 203.5, 100), stats.beta(23.5, 203.5, scale=100)),
    (jl.Beta(1, 0.7), stats.beta(1, 0.7)),
    (jl.Uniform(0.5, 1.5), stats.uniform(0.5, 1)),
]


@pytest.mark.parametrize(("prior", "oracle"), FAMILIES, ids=[repr(p) for p, _ in FAMILIES])
def test_family_matches_scipy(prior, oracle):
    levels = np.array([0.001, 0.1, 0.5, 0.9, 0.999])
    x = oracle.ppf(levels)
    assert prior.log_density(x) == pytest.approx(oracle.logpdf(x), abs=1e-6)
    assert oracle.cdf(prior.quantile(levels)) == pytest.approx(levels, abs=1e-5)
    assert prior.moments() == pytest.approx((oracle.mean(), oracle.std()), rel=1e-6)
    z = np.linspace(-4, 4, 17)
    slope = (prior.chart(z + 1e-5)[0] - prior.chart(z - 1e-5)[0]) / 2e-5
    assert np.exp(prior.chart(z)[1]) == pytest.approx(slope, rel=1e-5, abs=1e-10)
    assert prior.log_density(prior.lower - 1) == -np.inf or prior.lower == -np.inf


def test_mixture_is_the_weighted_sum():
    parts = [jl.TruncatedNormal(1, 0.3), jl.Gamma(1.2, 0.2)]
    x = np.linspace(0.2, 2, 7)
    expected = 0.25 * np.exp(parts[0].log_density(x)) + 0.75 * np.exp(parts[1].log_density(x))
    assert np.exp(jl.Mixture(parts, [1, 3]).log_density(x)) == pytest.approx(expected, rel=1e-6)


def test_split_normal_is_normalised():
    prior = jl.SplitNormal(1, 0.1, 0.3)
    assert np.exp(prior.log_density(1.0)) == pytest.approx(np.sqrt(2 / np.pi) / 0.4, rel=1e-6)
    assert integrate.quad(lambda x: np.exp(prior.log_density(x)), 0, 1)[0] == pytest.approx(
        0.25, rel=1e-5
    )


def test_beta_from_moments_solves_eq_6_3():
    prior = jl.Beta.from_moments(0.10, 0.02)
    assert (prior.a + prior.b - 2, prior.a - 1) == pytest.approx((222, 21.4))


@pytest.mark.parametrize("family", ["normal", "gamma", "lognormal", "beta"])
@pytest.mark.parametrize("reading", ["mean", "median", "mode"])
def test_central_value_is_read_as_asked(family, reading):
    prior = jl.prior_from_estimate(2.0, 0.7, family, reading)
    x = np.linspace(1, 3, 20001)
    read = {
        "mean": prior.moments()[0],
        "median": prior.quantile(0.5),
        "mode": x[np.argmax(prior.log_kernel(x))],
    }
    assert read[reading] == pytest.approx(2.0, abs=2e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jl.Gamma(1, 0),
        lambda: jl.Gamma(np.nan, 1),
        lambda: jl.Uniform(2, 1),
        lambda: jl.TruncatedNormal("1", 1),
        lambda: jl.Beta.from_moments(0.5, 0.6),
        lambda: jl.Mixture([jl.Uniform(0, np.inf)]),
        lambda: jl.Correlated(cutoff=-1),
    ],
)
def test_impossible_priors_are_refused(make):
    with pytest.raises(jl.JaxlimitsError):
        make()
