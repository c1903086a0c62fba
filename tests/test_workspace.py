import copy
import gzip
import json

import numpy as np
import pyhf
import pytest
from builders import MU, modifier, one_bin, sample, workspace
from conftest import SEED

import jaxlimits as jl

DATA = jl.examples.DATA


def random_workspace(generator):
    channels = {}
    for c in range(generator.integers(1, 4)):
        bins, samples = generator.integers(1, 5), []
        for s in range(generator.integers(2, 4)):
            nominal = generator.uniform(2, 50, bins)
            up, down = (nominal * generator.uniform(0.9, 1.1, bins) for _ in range(2))
            options = [
                modifier("lumi", "lumi"),
                modifier(f"k{generator.integers(2)}", "normfactor"),
                modifier(f"free{c}", "shapefactor"),
                modifier(
                    f"a{generator.integers(3)}",
                    "normsys",
                    dict(zip(("hi", "lo"), generator.uniform(0.5, 2, 2), strict=True)),
                ),
                modifier(
                    f"a{generator.integers(3)}",
                    "histosys",
                    {"hi_data": up.tolist(), "lo_data": down.tolist()},
                ),
                modifier(f"stat{c}", "staterror", generator.uniform(0.1, 2, bins).tolist()),
                modifier(f"sys{c}{s}", "shapesys", generator.uniform(0.1, 2, bins).tolist()),
            ]
            chosen = [option for option in options if generator.random() < 0.6] + [MU] * (s == 0)
            samples.append(sample(f"s{generator.integers(100)}_{s}", nominal, *chosen))
        channels[f"c{generator.integers(100)}_{c}"] = (generator.poisson(40, bins), *samples)
    lumi = {
        "name": "lumi",
        "auxdata": [1.1],
        "sigmas": [0.05],
        "bounds": [[0.5, 1.5]],
        "inits": [1.0],
    }
    return workspace(channels, [lumi, {"name": "a0", "auxdata": [0.3]}])


@pytest.mark.parametrize("case", range(12))
def test_random_workspaces_match_pyhf(case):
    generator = np.random.default_rng([SEED, case])
    theirs = pyhf.Workspace(random_workspace(generator))
    oracle, ours = theirs.model(), jl.load(theirs)
    names = oracle.config.par_names
    start = np.array(oracle.config.suggested_init())
    data = theirs.data(oracle)
    for _ in range(4):
        point = np.where(
            start == 0,
            generator.uniform(-2.5, 2.5, len(start)),
            generator.uniform(0.8, 1.2, len(start)),
        )
        truth = oracle.logpdf(point, data)[0] - oracle.logpdf(start, data)[0]
        found = ours.log_density(dict(zip(names, point, strict=True))) - ours.log_density({})
        assert found == pytest.approx(truth, rel=1e-9, abs=1e-8)


def test_patchset_matches_pyhf():
    background, patchset = (
        json.loads((DATA / name).read_text()) for name in ("workspace.json", "patchset.json")
    )
    theirs = pyhf.PatchSet(patchset).apply(background, "x_500_100")
    for point in ("x_500_100", "500,100", (500, 100)):
        ours = jl.load(DATA / "workspace.json", patch=DATA / "patchset.json", point=point)
        assert ours.log_density({"mu": 2}) == jl.load(theirs).log_density({"mu": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "background-only"),
        ({"patch": DATA / "patchset.json"}, "15 points"),
        ({"patch": DATA / "patchset.json", "point": "x_1_2"}, "unknown point"),
        (
            {"patch": DATA / "patchset.json", "point": "x_300_0", "poi": "nu"},
            "unknown parameter of interest",
        ),
        (
            {"patch": DATA / "patchset.json", "point": "x_300_0", "poi": "stat_search"},
            "3 components",
        ),
        ({"measurement": "other"}, "unknown measurement"),
        ({"patch": [{"op": "remove", "path": "/channels/7"}]}, "operation 0"),
        (
            {"patch": [{"op": "copy", "from": "/channels", "path": "/channels/-"}] * 40},
            "copies over",
        ),
        ({"patch": DATA / "missing.json"}, "missing.json"),
        ({"mass": 125}, "only to datacards"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(jl.JaxlimitsError, match=message):
        jl.load(DATA / "workspace.json", **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"channels": [', "line 1, column 15"),
        (b"[" * 100_000, "nested too deeply"),
        (b" \n", "empty"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b"[]", "is a patch"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "w.json").write_bytes(content)
    with pytest.raises(jl.JaxlimitsError, match=message):
        jl.load(tmp_path / "w.json")


def test_files_as_people_save_them(tmp_path):
    source = one_bin(3, 2, on_background=[modifier("échelle μ", "normsys", {"hi": 1.2, "lo": 0.9})])
    text = json.dumps(source, indent=2, ensure_ascii=False)
    forms = {
        "mit BOM.json": text.encode("utf-8-sig"),
        "crlf": text.replace("\n", "\r\n").encode(),
        "é.json.gz": gzip.compress(text.encode()),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        assert jl.load(tmp_path / name).log_density({"échelle μ": 1}) == jl.load(
            source
        ).log_density({"échelle μ": 1})


def test_mutated_workspaces_load_or_are_refused():
    generator = np.random.default_rng(SEED)
    junk = [
        None,
        -1,
        0,
        1e308,
        float("nan"),
        "",
        "mu",
        [],
        [[]],
        {},
        True,
        [0],
        [[1, 1]],
        "shapesys",
    ]
    refused = 0
    for _ in range(600):
        mutated = node = copy.deepcopy(random_workspace(generator))
        while True:
            keys = list(node) if isinstance(node, dict) else range(len(node))
            key = keys[generator.integers(len(keys))]
            if not isinstance(node[key], dict | list) or not node[key] or generator.random() < 0.15:
                break
            node = node[key]
        node[key] = junk[generator.integers(len(junk))]
        try:
            assert jl.load(mutated).likelihood.counts.min() >= 0
        except jl.JaxlimitsError:
            refused += 1
    assert refused > 300
