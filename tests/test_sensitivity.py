import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import CORPUS, SEED, agrees, needs_corpus, thorough

import jaxlimits as jl
from bench import hard_models


def counting(params, family=jl.TruncatedNormal):
    return jl.counting(5, params[0], family(1, params[1]))


def test_derivatives_match_thirty_digit_differences(x64):
    at = jnp.array([3.0, 0.2])
    limit = jl.differentiable_limit(counting, at, level=0.9)
    assert jax.grad(limit)(at) == pytest.approx([-0.8926072596, 4.654018391], rel=1e-6)
    with_gamma = jl.differentiable_limit(lambda p: counting(p, jl.Gamma), at, level=0.9)
    assert jax.jacfwd(with_gamma)(at)[1] == pytest.approx(4.118277701, rel=1e-6)


@thorough
def test_transformations_compose(x64):
    at = jnp.array([3.0, 0.2])
    limit = jl.differentiable_limit(counting, at)
    steps = 1e-3 * jnp.eye(2)
    near = jnp.vstack([at + steps, at - steps])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(limit)))(near)
    assert values == pytest.approx(
        [jl.upper_limit(counting(np.array(p))).value for p in near], rel=1e-6
    )
    assert jax.jit(jax.hessian(limit))(at) == pytest.approx(
        np.asarray(gradients[:2] - gradients[2:]) / 2e-3, rel=1e-3
    )


def test_float32_callers_get_the_answer_or_an_error():
    limit = jl.differentiable_limit(counting, np.array([3.0, 0.2]), level=0.9)
    assert limit(jnp.array([3.0, 0.2])) == pytest.approx(6.8634, abs=1e-4)
    assert limit.gradient(np.array([3.0, 0.2]))[0][0] == pytest.approx(-0.8926072596, rel=1e-6)
    for transformed in (jax.jit(limit), jax.grad(limit)):
        with pytest.raises(jl.JaxlimitsError, match="float64"):
            transformed(jnp.array([3.0, 0.2]))


@pytest.mark.parametrize("expected", [False, True])
def test_gradients_are_finite_in_empty_bins(x64, expected):
    def build(p):
        return jl.Model(
            [jl.Channel("c", p["n"], [jl.Signal("s", p["s"]), jl.Background("b", p["b"])])]
        )

    at = {
        "n": jnp.array([0.0, 0, 0, 3]),
        "s": jnp.array([1.0, 0, 0, 2]),
        "b": jnp.array([0.0, 0, 2, 1]),
    }
    gradient = jax.grad(jl.differentiable_limit(build, at, expected=expected))(at)
    assert all(np.isfinite(part).all() for part in gradient.values())
    assert gradient["s"][0] < 0


def compare_with_differences(model, samples, expected):
    def build(factor):
        return model.scaled(factor, samples)

    def direct(factor, seed):
        return (jl.asimov_limit if expected else jl.upper_limit)(
            build(factor), precision=0.001, seed=seed
        )

    gradient, error = jl.differentiable_limit(build, 1.0, expected=expected, seed=SEED).gradient(
        1.0
    )
    up, down = direct(1.1, SEED + 1), direct(0.9, SEED + 2)
    difference = (up.value - down.value) / 0.2
    # The third derivative biases a difference over ±10 % by about one per cent.
    assert abs(gradient - difference) < 4.5 * np.hypot(
        error, np.hypot(up.error, down.error) / 0.2
    ) + 0.015 * abs(difference)


@pytest.mark.parametrize("expected", [False, True])
@thorough
def test_gradient_of_the_bundled_example(higgs, expected):
    compare_with_differences(higgs, None if expected else ["top", "fakes"], expected)


@needs_corpus
@pytest.mark.parametrize("expected", [False, True])
def test_gradient_of_a_published_model(expected):
    folder = CORPUS / "pyhf/atlas_sbottom_A"
    compare_with_differences(
        jl.load(folder / "BkgOnly.json", patch=folder / "patch.sbottom_1300_205_60.json"),
        None,
        expected,
    )


@thorough
def test_moving_too_far_is_detected(x64, compilations):
    def build(factor):
        return hard_models.large_deficit(10).with_observed([60]).scaled(factor, ["b"])

    limit = jl.differentiable_limit(build, 1.0, seed=SEED)
    compiled = jax.jit(jax.value_and_grad(limit))
    assert np.isnan(compiled(4.0, limit.sample)).all()
    with pytest.raises(jl.ConvergenceError, match="retuned"):
        limit(4.0)
    compilations.clear()
    again = limit.retuned(4.0)
    assert agrees(again.result, float(compiled(4.0, again.sample)[0]))
    assert not compilations


@thorough
def test_impacts_agree_with_new_runs(higgs):
    found = jl.impacts(higgs, seed=SEED)
    assert found.nuisances[0].name == "signal_theory"
    for impact in (*found.nuisances[:2], found["tagging"]):
        fixed = jl.upper_limit(higgs.freeze(impact.name), seed=SEED, precision=0.002)
        assert agrees(
            fixed, found.limit.value + impact.change, np.hypot(impact.error, found.limit.error)
        )
    # Under the correlated prior, the data say nothing about a factor on all of the signal.
    assert (found["signal_theory"].pull, found["signal_theory"].width) == pytest.approx(
        (0, 1), abs=0.08
    )


def test_impact_of_a_width_is_its_derivative():
    impact = jl.impacts(counting([3.0, 0.2], jl.LogNormal), level=0.9).nuisances[0]
    assert impact.change < 0 < impact.derivative
    normal = jl.impacts(jl.counting(5, 3, jl.TruncatedNormal(1, 0.1)), level=0.9).nuisances[0]
    limits = jl.counting_limits(5, 3, jl.TruncatedNormal(1, [0.1 * 1.001, 0.1 / 1.001]), level=0.9)
    assert normal.derivative == pytest.approx(
        (limits[0] - limits[1]) / (2 * np.log(1.001)), rel=1e-4
    )
    assert normal.change == pytest.approx(6.4371 - 6.5367, abs=2e-4)


def test_robustness_of_the_notes_model():
    rows = {row.choice: row for row in jl.robustness(counting([3.0, 0.2]), level=0.9).variations}
    assert (rows["normal"].limit, rows["gamma"].limit) == pytest.approx((6.8634, 6.8377), abs=2e-4)
    assert rows["flat"].status == "improper"


def test_robustness_rows_agree_with_direct_runs(card):
    found = jl.robustness(card, seed=SEED)
    rows = {row.choice: row for row in found.variations}
    assert any(row.status == "reweighted" for row in found.variations)
    direct = {
        "normal": jl.upper_limit(card.with_priors(jl.alternative_priors(card, "normal", "mode"))),
        "mode of gamma": jl.upper_limit(
            card.with_priors(jl.alternative_priors(card, "gamma", "mode"))
        ),
        "flat": jl.upper_limit(card, prior="flat"),
        "correlated, gamma = 0.5": jl.upper_limit(card, prior=jl.Correlated(0.5)),
    }
    assert all(
        agrees(result, rows[choice].limit, rows[choice].error) for choice, result in direct.items()
    )
    assert "gamma = 0.5" in found.most_important


def test_check_remarks_on_an_excess_and_on_a_bad_fit():
    def remarks(counts):
        return " ".join(jl.check(jl.counting(counts, [20, 20], [1, 0])).remarks())

    assert remarks([22, 19]) == ""
    assert "prefer a signal" in remarks([60, 19])
    assert "'channel[1]'" in remarks([20, 60])
    found = jl.check(jl.counting([60, 19], [20, 20], [1, 0]))
    assert (*found.total, found.signal[0]) == pytest.approx((61, 20, 41), abs=1.2)


def test_projection():
    model = jl.counting(0, jl.Gamma(10, 2), 1)
    fixed, scaled, none = (
        jl.projection(model, [1, 100], systematics=kind).limits
        for kind in ("fixed", "scaled", "none")
    )
    assert none == pytest.approx(jl.counting_limits([10, 1000], [10, 1000], [1, 100]), rel=1e-6)
    assert scaled[1] == pytest.approx(
        jl.upper_limit(jl.counting(1000, jl.Gamma(1000, 20), 100)).value, rel=1e-6
    )
    assert fixed[1] > 4 * scaled[1]
