import subprocess
import sys

import hist
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import counting_card, modifier, one_bin
from scipy import stats

import jaxlimits as jl
from bench.generator import combination
from jaxlimits.model import draws
from jaxlimits.model.table import Table


def test_import_and_use_change_no_jax_setting():
    code = (
        "import jax; before = dict(jax.config.values); import jaxlimits as jl;"
        "limit = jl.upper_limit(jl.counting(1e6, 999000, 1)).value;"
        "assert dict(jax.config.values) == before and not jax.config.jax_enable_x64;"
        "assert abs(limit - 2728.711663) < 3e-3"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_covariance_gives_a_multivariate_normal():
    covariance = np.array([[0.04, 0.03], [0.03, 0.09]])
    a, b = jl.Parameter("a", jl.Normal(1, 0.2)), jl.Parameter("b", jl.Normal(2, 0.3))
    channel = jl.Channel("c", 4, [jl.Signal("s", 1, a), jl.Background("b", 1, b)])
    model = jl.Model([channel], correlations=[jl.Correlation([a, b], covariance)])
    oracle = stats.multivariate_normal([1, 2], covariance).logpdf
    truth = (
        oracle([1.3, 1.8])
        - oracle([1, 2])
        + stats.poisson.logpmf(4, 3.1)
        - stats.poisson.logpmf(4, 3)
    )
    assert model.log_density({"a": 1.3, "b": 1.8}) - model.log_density({}) == pytest.approx(truth)
    x = draws.from_priors(model, 40_000, np.random.default_rng(0))
    assert np.cov(x[[model.rows["a"], model.rows["b"]]]) == pytest.approx(covariance, rel=0.05)
    with pytest.raises(jl.JaxlimitsError, match="width"):
        jl.Correlation([a, b], 4 * covariance)


def test_copula_keeps_the_marginal_priors():
    a, b = jl.Parameter("a", jl.Gamma(1, 0.3)), jl.Parameter("b", jl.Beta(4, 2))
    channel = jl.Channel("c", 0, [jl.Signal("s", 1, a, b)])
    found = jl.posterior(
        jl.Model([channel], correlations=[jl.Correlation([a, b], [[1, 0.6], [0.6, 1]])])
    )
    values, weights = found.nuisance_values()
    assert (weights @ values["a"], weights @ values["b"]) == pytest.approx((1, 2 / 3), rel=1e-4)
    assert weights @ (values["a"] * values["b"]) > 2 / 3 + 0.02


def test_builder_takes_arrays_and_histograms():
    histogram = hist.Hist.new.Reg(2, 0, 1).Weight().fill([0.2, 0.7, 0.7, 5.0])
    for yields in (histogram, jnp.array([1, 2]), np.array([1.0, 2.0], np.float32), (1, 2)):
        model = jl.Model([jl.Channel("c", yields, [jl.Signal("s", yields)])])
        assert model.observed.tolist() == model.yields()["c"]["s"].tolist() == [1, 2]


def test_builder_refusals():
    signal = jl.Signal("s", [1, 2])
    twice = [
        jl.Signal("s", 1, jl.Parameter("a")),
        jl.Background("b", 1, jl.Parameter("a", jl.Gamma(1, 1))),
    ]
    cases = {
        "2 bins": lambda: jl.Channel("c", [1], [signal]),
        "no signal": lambda: jl.Model([jl.Channel("c", 1, [jl.Background("b", 1)])]),
        "two ways": lambda: jl.Model([jl.Channel("c", 1, twice)]),
        "twice": lambda: jl.Model([jl.Channel("c", [1, 1], [signal])] * 2),
        "limits are": lambda: jl.Model(
            [jl.Channel("c", np.ones(300_000), [jl.Signal("s", np.ones(300_000))])]
        ),
        "one length": lambda: jl.counting([1, 2], [1, 2, 3], 1),
        "unknown parameter": lambda: jl.counting(1, 1, 1).log_density({"nobody": 1}),
    }
    for message, make in cases.items():
        with pytest.raises(jl.JaxlimitsError, match=message):
            make()


def test_log_density_under_transformations(card):
    def density(r):
        return card.log_density({"r": r})

    with pytest.raises(jl.JaxlimitsError, match="float64"):
        jax.grad(density)(1.0)
    with jax.enable_x64(True):
        assert jax.jit(jax.grad(density))(1.0) == pytest.approx(
            (density(1.0001) - density(0.9999)) / 2e-4, rel=1e-6
        )


def test_combining_ties_nuisances_by_name(tmp_path):
    card = jl.load(counting_card(tmp_path, 3, 2, "a lnN 1.2 -"))
    space = jl.load(
        one_bin(
            1,
            2,
            on_signal=[modifier("a", "normsys", {"hi": 1.1, "lo": 0.9})],
            on_background=[modifier("stat", "staterror", [0.2])],
        )
    )
    tied = jl.combine([card, space, space])
    assert [p.name for p in tied.sampled] == ["a", "model2/stat[0]", "model3/stat[0]"]
    change = sum(
        m.log_density({"a": 1, m.poi.name: 2}) - m.log_density({}) for m in (card, space, space)
    )
    assert tied.log_density({"a": 1, "r": 2}) - tied.log_density({}) == pytest.approx(change + 1.0)
    apart = jl.combine({"x": card, "y": card}, rename={"y": {"a": "b"}})
    assert (list(apart.parameters), list(apart.bins)) == (["a", "b"], ["x/c", "y/c"])
    with pytest.raises(jl.JaxlimitsError, match="rename"):
        jl.combine([card, jl.load(counting_card(tmp_path, 3, 2, "a gmM 0.2 -"))])


def test_tiled_table_is_the_sparse_matrix():
    generator = np.random.default_rng(0)
    row = generator.integers(1000, size=5000)
    column, values = row // 20 * 6 + generator.integers(6, size=5000), generator.normal(size=5000)
    dense, operand = np.zeros((1000, 300)), generator.normal(size=(300, 3))
    np.add.at(dense, (row, column), values)
    table = Table.from_entries(1000, row, column, values)
    assert table @ operand == pytest.approx(dense @ operand)
    assert table.tiles.size < dense.size / 10


def test_storage_grows_with_the_entries():
    sizes = [
        sum(np.size(leaf) for leaf in jax.tree.leaves(jl.load(combination(bins, 60)).likelihood))
        for bins in (100, 1000)
    ]
    assert sizes[1] < 12 * sizes[0]


def test_the_bundled_example_is_as_described(higgs):
    assert (len(higgs.channels), higgs.observed.size, len(higgs.sampled)) == (7, 70, 22)
    assert (
        jl.upper_limit(higgs).value > 1.15 * jl.upper_limit(higgs.freeze(*higgs.parameters)).value
    )
