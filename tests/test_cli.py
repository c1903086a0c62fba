import json
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
from builders import counting_card, one_bin
from click.testing import CliRunner

import jaxlimits as jl
from jaxlimits.cli import cache
from jaxlimits.cli.main import commands

DATA = jl.examples.DATA
COMMAND = [sys.executable, "-m", "jaxlimits"]
COUNTING = ["--observed", "5", "--background", "2", "--efficiency", "2+-0.6"]


def run(*arguments):
    result = CliRunner().invoke(
        commands, [*map(str, arguments), "--no-cache"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result


def test_limit_as_json():
    found = run("limit", *COUNTING, "--json")
    assert {"limit", "error", "level", "prior", "method", "diagnostics"} <= found.keys()
    assert found["limit"] == pytest.approx(5.46558384, rel=1e-6)
    assert "improper" in found["notes"][0]


def test_limit_as_text_gives_both_priors(tmp_path):
    text = run("limit", counting_card(tmp_path, 3, 2, "eff lnN 1.3 -")).stdout
    assert all(part in text for part in ("r < 6.5427", "correlated", "r < 7.0089"))


def test_options_reach_the_model(tmp_path):
    card = counting_card(tmp_path, 3, 2, "bkg lnN - 1.5")
    assert run("limit", card, "--set", "bkg=1", "--level", 0.9, "--prior", "flat", "--json")[
        "limit"
    ] == pytest.approx(4.3624, abs=1e-4)
    (tmp_path / "w.json").write_text(json.dumps(one_bin(3, 2)))
    both = run(
        "limit", card, tmp_path / "w.json", "--rename", "1:bkg=other", "--freeze", "other", "--json"
    )
    assert both["limit"] == pytest.approx(jl.counting_limits(6, 4, 2), rel=1e-6)


def test_inspect():
    found = run("inspect", DATA / "card.txt", "--json")
    assert [channel["share"] for channel in found["channels"]] == pytest.approx(
        [2.4 / 5.5, 3.1 / 5.5]
    )
    assert "Gamma(11" in run("inspect", DATA / "card.txt").stdout


def test_studies(tmp_path):
    assert run("interval", *COUNTING, "--kind", "shortest", "--json")["lower"] > 0
    assert run("expected", "--observed", 0, "--background", 3, "--json")["median"] == pytest.approx(
        5.3954, abs=1e-4
    )
    assert run("expected", "--observed", 0, "--background", 2.5, "--asimov", "--json")[
        "limit"
    ] == pytest.approx(5.1219, abs=1e-4)
    exact = [
        "--acceptance",
        0.1,
        "--k",
        225,
        "--luminosity",
        100,
        "--background-rate",
        0.02,
        "--level",
        0.9,
    ]
    assert run("coverage", "--sigma", "1:4.5:3.5", *exact, "--json")["coverage"] == pytest.approx(
        [0.9130858854, 0.8966105036]
    )
    assert run("impacts", *COUNTING, "--csv").stdout.startswith("name,")
    assert (
        run("check", *COUNTING, "--plot", tmp_path / "a.pdf", "-o", tmp_path / "a.json", "--json")
        == jl.load_result(tmp_path / "a.json").to_dict()
    )
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_scan_over_masses(tmp_path):
    for mass, events in ((120, 10), (130, 1)):
        counting_card(tmp_path, 3, 3, signal=events).rename(tmp_path / f"{mass}.txt")
    (tmp_path / "theory.csv").write_text("mass,pb\n120.0,4\n130,2\n")
    found = run(
        "scan",
        tmp_path / "$MASS.txt",
        "--mass",
        "120,130",
        "--cross-sections",
        tmp_path / "theory.csv",
        "--json",
    )
    assert [(p["name"], round(p["limit"], 3), p["cross_section"]) for p in found["points"]] == [
        ("120", 0.540, 4),
        ("130", 5.395, 2),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["limit", "missing.json"], "missing.json: No such file"),
        (["limit", *COUNTING, "--prior", "flat"], "improper"),
        (["limit", *COUNTING, "--level", "95"], "0.95"),
        (["limit", *COUNTING, "-o", "no/such/folder.json"], "does not exist"),
        (["limit", DATA / "card.txt", "-o", DATA / "card.txt"], "also an input"),
    ],
)
def test_a_refusal_is_one_line(arguments, message):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_help_does_not_import_jax():
    code = "import sys, jaxlimits.cli.main; assert not {'jax', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_interrupt_keeps_the_output(tmp_path):
    path = tmp_path / "limit.json"
    path.write_text("old")
    arguments = ["limit", "--example", "--precision", "1e-5", "-o", path]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        time.sleep(6)
        process.send_signal(signal.SIGINT)
        message = process.communicate()[1]
    assert (process.returncode, message.strip(), path.read_text()) == (
        130,
        "Interrupted; existing files are intact.",
        "old",
    )


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [
        (["limit", "--observed=3", "--background=1", "--efficiency=1"], "-o", "limit.json"),
        (["limit", "--observed=3", "--background=1", "--efficiency=1"], "--plot", "limit.png"),
    ],
)
def test_full_disk_keeps_the_output(tmp_path, command, option, name):
    path = tmp_path / name
    path.write_text("old")
    result = subprocess.run(
        [*COMMAND, *command, option, path],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert (result.returncode, result.stderr.count("\n"), path.read_text()) == (1, 1, "old")
    assert f"cannot write {path}" in result.stderr
    assert "sigma < " in result.stdout
    assert list(tmp_path.iterdir()) == [path]


def test_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory().parent.stat().st_mode & 0o077 == 0
    os.chmod(tmp_path / "jaxlimits", 0o777)
    assert cache.directory() is None
