import dataclasses
import json
import os
import signal
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from conftest import SEED, agrees, thorough

import jaxlimits as jl
from jaxlimits.model.sharing import aligned

DATA = jl.examples.DATA


def masses():
    return {
        mass: jl.counting(3, 3, 5.3954 * np.exp((150 - mass) / 40))
        for mass in (100, 120, 140, 160, 180)
    }


@pytest.fixture(scope="module")
def points():
    return jl.load_patchset(
        DATA / "workspace.json", DATA / "patchset.json", points=["400,0", "500,0", "600,0"]
    )


def test_excluded_range_and_cross_sections():
    found = jl.scan(masses(), cross_sections=dict.fromkeys(masses(), 2.0), unit="pb")
    assert found.excluded() == [(100, pytest.approx(150, abs=0.01))]
    assert found.records()[0]["cross_section_limit"] == 2 * found.points[0].limit


def test_interrupted_scan_resumes(tmp_path):
    path, finished = tmp_path / "scan.json", []

    def stop_after_two(stage, fraction):
        if fraction >= 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jl.scan(masses(), output=path, progress=stop_after_two)
    assert len(jl.load_result(path).points) == 2
    resumed = jl.scan(masses(), output=path, progress=lambda *state: finished.append(state))
    assert len(finished) == 3
    assert resumed.to_dict() == jl.scan(masses()).to_dict() == jl.load_result(path).to_dict()
    before = path.read_bytes()
    for models, options in (
        (masses(), {"level": 0.9}),
        (masses() | {100: jl.counting(4, 3, 1)}, {}),
    ):
        with pytest.raises(jl.JaxlimitsError, match="holds a scan with other"):
            jl.scan(models, output=path, **options)
    assert path.read_bytes() == before


def test_failed_point_is_kept():
    found = jl.scan({"good": jl.counting(3, 3, 1), "empty": jl.counting(3, 3, 0)})
    assert found.points[0].limit == pytest.approx(5.3954, abs=1e-4)
    assert "no signal" in found.points[1].failure


def test_blind_scan_does_not_depend_on_the_counts(points):
    changed = {name: model.with_observed({"search": [90, 0, 40]}) for name, model in points.items()}
    first, second = (
        jl.scan(models, blind=["search"], toys=200, seed=SEED) for models in (points, changed)
    )
    assert first.to_dict() == second.to_dict()
    assert all(point.limit is None for point in first.points)
    assert any("background-only posterior" in note for note in first.notes)
    asimov = jl.asimov_limit(points["x_500_0"], blind=["search"], ensemble="posterior")
    assert agrees(
        asimov,
        first.points[1].bands[2],
        np.hypot(first.points[1].band_errors[2], 0.02 * asimov.value),
    )


def test_hepdata_submission_is_valid(tmp_path, points):
    from hepdata_validator.full_submission_validator import FullSubmissionValidator

    found = jl.scan(points, toys=100, cross_sections=dict.fromkeys(points, 3.0), unit="fb")
    jl.export_hepdata(found, tmp_path / "limits.tar.gz")
    with tarfile.open(tmp_path / "limits.tar.gz") as archive:
        archive.extractall(tmp_path / "submission", filter="data")
    validator = FullSubmissionValidator(autoload_remote_schemas=False)
    assert validator.validate(directory=str(tmp_path / "submission")), [
        str(m) for v in validator.get_messages().values() for m in v
    ]


@thorough
def test_dask_cluster_survives_a_killed_worker(points):
    from distributed import Client, LocalCluster

    alone, killed = jl.scan(points, toys=100, seed=SEED), []
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
    )
    with cluster, Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))

        def kill_once(stage, fraction):
            if not killed:
                killed.append(os.kill(victim, signal.SIGKILL))

        spread = jl.scan(points, toys=100, seed=SEED, client=client, progress=kill_once)
        toys = [
            jl.expected_limit(points["x_400_0"], toys=2600, precision=0.05, client=c).limits
            for c in (client, None)
        ]
    assert killed
    assert spread.records() == alone.records()
    assert np.array_equal(*toys)


@thorough
def test_several_devices_give_the_same_answer(card):
    code = (
        "import json, jax; jax.config.update('jax_num_cpu_devices', 4); import jaxlimits as jl;"
        "card = jl.load(jl.examples.DATA / 'card.txt');"
        "limits = [jl.upper_limit(card, method=m) for m in ('importance', 'hmc')];"
        "grid = jl.coverage.binomial_auxiliary([1, 2], 0.1, k=50, luminosity=30).tolist();"
        "print(json.dumps([limits[0].device, [limit.value for limit in limits], grid]))"
    )
    device, limits, grid = json.loads(
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    )
    assert "× 4" in device
    assert all(
        agrees(jl.upper_limit(card, method=m), limit)
        for m, limit in zip(("importance", "hmc"), limits, strict=True)
    )
    assert grid == pytest.approx(
        jl.coverage.binomial_auxiliary([1, 2], 0.1, k=50, luminosity=30), abs=1e-12
    )


@thorough
def test_points_of_different_structure_share_their_programs(card, compilations):
    def variant(*extra):
        muon = card.channels[1]
        signal = dataclasses.replace(
            muon.samples[0], modifiers=(*muon.samples[0].modifiers, *extra)
        )
        return jl.Model(
            [card.channels[0], dataclasses.replace(muon, samples=[signal, *muon.samples[1:]])],
            poi="r",
        )

    models = [
        variant(),
        variant(jl.NormSys(jl.Parameter("a"), 3.0, 0.1)),
        variant(jl.Shape(jl.Parameter("b"), 3.3, 3.0)),
    ]
    padded = aligned(models)
    for model, same in zip(models, padded, strict=True):
        point = dict.fromkeys(model.parameters, 0.7)
        assert same.log_density(point) - same.log_density({}) == pytest.approx(
            model.log_density(point) - model.log_density({})
        )
    jl.upper_limit(padded[0], method="hmc")
    compilations.clear()
    assert len({jl.upper_limit(model, method="hmc").value for model in padded[1:]}) == 2
    assert not compilations
