import json
import os
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

import jaxlimits as jl
from jaxlimits.results.display import with_error

matplotlib.use("agg")
HOSTILE = "=cmd|<script>$\\frac{$\x1b[2J"


@pytest.fixture(scope="module")
def results():
    efficiency = jl.Parameter(HOSTILE, jl.Gamma(1, 0.2))
    model = jl.Model(
        [jl.Channel(HOSTILE, 5, [jl.Signal("s", 1, efficiency), jl.Background("b", 2)])]
    )
    grid = {
        f"{HOSTILE}{i}": jl.counting(3, 3, 2.0 + i).annotated(coordinates={"x": i % 3, "y": i // 3})
        for i in range(9)
    }
    return [
        jl.upper_limit(model),
        jl.interval(model),
        jl.inspect(model),
        jl.check(model),
        jl.expected_limit(model),
        jl.impacts(model),
        jl.projection(model, [1, 2]),
        jl.cutoff_study(model, [10, 100]),
        jl.coverage.curve([1, 2], k=20, m=4),
        jl.robustness(jl.counting(3, 3, 1)),
        jl.scan({mass: jl.counting(3, 3, 900 / mass) for mass in (100, 200)}),
        jl.scan(grid),
    ]


def test_results_survive_saving(tmp_path, results):
    for result in results:
        result.save(tmp_path / "result.json")
        loaded = jl.load_result(tmp_path / "result.json")
        assert (loaded.to_dict(), repr(loaded)) == (result.to_dict(), repr(result))
        assert loaded.provenance["versions"]["jaxlimits"] == jl.__version__


def test_names_stay_text(results):
    for result in results:
        assert "<script>" not in result._repr_html_()
        assert "\x1b" not in repr(result) + result.to_csv()
        assert not any(
            cell.startswith("=")
            for line in result.to_csv().splitlines()
            for cell in line.split(",")
        )


def test_every_plot_renders(tmp_path, results):
    import matplotlib.pyplot as plt
    import mplhep

    with plt.style.context(mplhep.style.ATLAS):
        for result in results:
            jl.plot.save(result, tmp_path / "plot.png")
            assert plt.imread(tmp_path / "plot.png").std() > 0.02
    ax = plt.subplots()[1]
    assert jl.plot.nuisance(results[0], HOSTILE, ax=ax) is ax
    assert np.allclose(*(line.get_ydata() for line in ax.lines), rtol=1e-4)
    plt.close("all")


def test_newer_and_damaged_files_are_refused(tmp_path, results):
    path = tmp_path / "result.json"
    for old, new, message in (
        ('"format": 1', '"format": 2', "upgrade"),
        ('"limit"', '"other"', "damaged"),
        ('"Limit"', "3", "not a result"),
    ):
        path.write_text(results[0].to_json().replace(old, new))
        with pytest.raises(jl.JaxlimitsError, match=message):
            jl.load_result(path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_keeps_the_old_file(tmp_path, results, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    path = tmp_path / "result.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((jl.JaxlimitsError, KeyboardInterrupt)):
        results[0].save(path)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("result.json", "old")]


def test_a_missing_extra_is_named(monkeypatch, results):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(jl.JaxlimitsError, match=r"\[plot\]"):
        jl.plot.show(results[0])


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.98634, 0.0054, "1.9863 ± 0.0054"),
        (11438.2, 210, "11440 ± 210"),
        (5.39545e-9, 2.1e-11, "(5.395 ± 0.021)e-9"),
        (5.46558384, 1e-9, "5.465584"),
    ],
)
def test_values_are_rounded_to_their_errors(value, error, text):
    assert with_error(value, error) == text


@pytest.mark.parametrize("name", ["limit", "scan"])
def test_format_1_opens_whole(name):
    path = Path(__file__).parent / "stored" / f"{name}.1.json"
    assert jl.load_result(path).to_dict() == json.loads(path.read_text())
