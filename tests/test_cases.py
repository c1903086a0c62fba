"""Small inputs that have tripped up other tools. Answers are closed forms or SciPy quadrature."""

import numpy as np
import pytest
from builders import MU, counting_card, modifier, one_bin, sample, shape_card, workspace

import jaxlimits as jl


def limit(source, **options):
    model = source if isinstance(source, jl.Model) else jl.load(source)
    return jl.upper_limit(model, **options).value


def close(value, digits=5e-5):
    return pytest.approx(value, rel=digits)


@pytest.mark.parametrize(
    ("n", "b", "signal", "level", "truth"),
    [
        (3, 3, 0.1, 0.95, 53.954),
        (3, 3, 1, 0.68, 2.4527),
        (3, 3, 1, 0.90, 4.3624),
        (3, 3, 1e-4, 0.95, 53954.5),
        (3, 3, 1e6, 0.95, 5.3954e-6),
        (0, 0, 1, 0.95, 2.9957),
        (0, 3, 1, 0.95, 2.9957),
        (3, 0, 1, 0.95, 7.7537),
        (2.5, 2.5, 1, 0.95, 5.1219),
    ],
)
def test_every_entry_point_agrees(tmp_path, n, b, signal, level, truth):
    bounded = one_bin(n, b, signal, parameters=[{"name": "mu", "bounds": [[0, 10]]}])
    for source in (
        jl.counting(n, b, signal),
        bounded,
        counting_card(tmp_path, n, b, signal=signal),
    ):
        assert limit(source, level=level) == close(truth)


def test_refusals(tmp_path):
    with pytest.raises(jl.JaxlimitsError, match=r"0\.95"):
        limit(jl.counting(3, 3, 1), level=95)
    for source in (jl.counting(3, 3, 0), one_bin(3, 3, 0), counting_card(tmp_path, 3, 3, signal=0)):
        with pytest.raises(jl.JaxlimitsError, match="no signal"):
            limit(source)
    for count in (-1, np.nan, "3"):
        with pytest.raises(jl.JaxlimitsError, match="channel"):
            jl.counting(count, 3, 1)
    with pytest.raises(jl.JaxlimitsError, match="'sr', bin 1: 2 events"):
        limit(workspace({"sr": ([1, 2], sample("s", [1, 0], MU), sample("b", [1, 0]))}))


def test_lognormal_signal(tmp_path):
    model = jl.load(counting_card(tmp_path, 3, 2, "eff lnN 1.3 -"))
    assert (limit(model), limit(model, prior="flat"), limit(model.freeze("eff"))) == close(
        (6.5427, 7.0089, 5.9835)
    )
    with pytest.raises(jl.JaxlimitsError, match="'eff'"):
        model.freeze("efff")


def test_combine_manual(tmp_path):
    card = counting_card(tmp_path, 0, 1.47, "dS lnN 1.20 -", "dB lnN - 1.50", signal=4.76)
    assert (limit(card, prior="flat"), limit(card)) == close((0.6722923, 0.6503119), 1e-6)


def test_negative_yield_has_no_probability():
    shape = modifier("a", "histosys", {"hi_data": [3.5], "lo_data": [0.5]})
    assert limit(one_bin(2, 2, on_background=[shape])) == close(5.6436)
    assert jl.load(one_bin(0, 2, on_background=[shape])).log_density({"a": -3, "mu": 1}) == -np.inf


def test_factor_of_zero(tmp_path):
    with pytest.raises(jl.JaxlimitsError, match="'sr', sample 'b', modifier 'a'"):
        jl.load(one_bin(2, 2, on_background=[modifier("a", "normsys", {"hi": 1.8, "lo": 0})]))
    with pytest.raises(jl.JaxlimitsError, match=r"line 7.*'a', channel 'c', process 'b'"):
        jl.load(counting_card(tmp_path, 2, 2, "a lnN - 0/1.8"))


def test_bad_templates(tmp_path):
    model = jl.load(shape_card(tmp_path, {"data_obs": [2, 0, 2], "s": [1, 1, 1], "b": [3, -1, 2]}))
    assert model.yields()["c"]["b"] == pytest.approx([2.4, 0, 1.6], abs=1e-7)
    assert "negative bins" in model.notes[0]
    with pytest.raises(jl.JaxlimitsError, match="observation 7"):
        jl.load(shape_card(tmp_path, {"data_obs": [0, 0], "s": [1, 1], "b": [3, 2]}, observation=7))


def test_optional_shape(tmp_path):
    plain = {"data_obs": [2, 2], "s": [1, 1], "b": [3, 1]}
    without = jl.load(shape_card(tmp_path, plain, "a shape? - 1.15"))
    assert without.yields({"a": 1})["c"]["b"] == pytest.approx([3.45, 1.15])
    morphed = jl.load(
        shape_card(
            tmp_path, plain | {"b_aUp": [2.5, 1.5], "b_aDown": [3.5, 0.5]}, "a shape? - 1.15"
        )
    )
    assert morphed.yields({"a": 1})["c"]["b"] == pytest.approx([3 - 0.575, 1 + 0.575])


@pytest.mark.parametrize(("top", "truth", "piles"), [(2, 6.9124, True), (60, 6.2338, False)])
def test_free_background(tmp_path, top, truth, piles):
    result = jl.upper_limit(jl.load(counting_card(tmp_path, 3, 1, f"k rateParam c b 1 [0,{top}]")))
    assert result.value == close(truth)
    assert any("piles up" in note for note in result.notes) == piles


def test_divergent_flat_prior():
    model = jl.counting(3, 2, jl.TruncatedNormal(1, 0.3))
    cut = [limit(model, prior=jl.Uncorrelated(cutoff=top)) for top in (20, 1e2, 1e4, 1e6)]
    assert cut == pytest.approx([9.00, 10.41, 14.12, 31.81], abs=0.005)
    hidden = one_bin(3, 2, on_signal=[modifier("stat", "staterror", [0.3])])
    for source in (model, hidden):
        assert limit(source) == close(7.3645)
        with pytest.raises(jl.ImproperPosteriorError, match="correlated"):
            limit(source, prior="flat")


def test_divergence_through_a_shape_is_found_numerically():
    def with_shape(size):
        return one_bin(
            3,
            2,
            on_signal=[modifier("a", "histosys", {"hi_data": [1 + size], "lo_data": [1 - size]})],
        )

    with pytest.raises(jl.ImproperPosteriorError, match="cutoff"):
        limit(with_shape(0.3), prior="flat")
    assert limit(with_shape(0.1), prior="flat") > limit(with_shape(0.1))


def test_free_factor_has_no_default_range():
    k = modifier("k", "normfactor")
    source = workspace(
        {"cr": (200, sample("b", 10, k)), "sr": (20, sample("s", 1, MU), sample("b", 1, k))}
    )
    assert limit(source) == pytest.approx(10.9, abs=0.05)


@pytest.mark.parametrize("prior", ["correlated", "flat"])
def test_free_factor_on_the_signal(tmp_path, prior):
    sources = (
        one_bin(3, 3, on_signal=[modifier("k", "normfactor")]),
        counting_card(tmp_path, 3, 3, "k rateParam c s 1 [0,5]"),
    )
    for source in sources:
        with pytest.raises(jl.ImproperPosteriorError, match=r"'k'.*--freeze k"):
            limit(source, prior=prior)
    assert limit(jl.load(sources[0]).freeze("k"), prior=prior) == close(5.3954)


def test_only_the_product_of_two_free_factors_matters():
    def source(*names):
        factors = [modifier(name, "normfactor") for name in names]
        return workspace(
            {
                "cr": (20, sample("b", 10, *factors)),
                "sr": (5, sample("s", 1, MU), sample("b", 1, *factors)),
            }
        )

    assert limit(source("j", "k")) == close(limit(source("k")), 1e-6)


def test_empty_sideband(tmp_path):
    # An exponential background of mean 0.5 gives weights 1/3 : 1 to seeing 0 and 1 signal events.
    value = limit(counting_card(tmp_path, 1, 0, "n gmN 0 - 0.5"))
    assert np.exp(-value) * (1 + 3 * (1 + value)) / 4 == close(0.05, 1e-6)


def test_zero_size_errors_and_overridden_settings():
    errors = [modifier("stat", "staterror", [0]), modifier("sys", "shapesys", [0])]
    assert limit(one_bin(3, 3, on_background=errors)) == close(5.3954)
    norm = modifier("a", "normsys", {"hi": 1.5, "lo": 0.5})
    held = one_bin(
        3, 2, on_background=[norm], parameters=[{"name": "a", "fixed": True, "inits": [1]}]
    )
    assert limit(held) == close(5.3954)
    lumi = {"name": "lumi", "auxdata": [2.0], "sigmas": [0.6], "bounds": [[0, 100]], "inits": [2.0]}
    assert limit(one_bin(5, 2, on_signal=[modifier("lumi", "lumi")], parameters=[lumi])) == close(
        5.46558384, 1e-6
    )
