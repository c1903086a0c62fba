import gzip

import numpy as np
import pytest
from builders import counting_card, shape_card
from conftest import SEED
from scipy import stats

import jaxlimits as jl

CARD = jl.examples.DATA / "card.txt"
TEMPLATES = {"data_obs": [5, 3], "s": [1, 1], "b": [6, 2], "b_aUp": [6, 4], "b_aDown": [5, 1]}


def background(card, **values):
    return jl.load(card).yields(values)["c"]["b"]


@pytest.mark.parametrize(
    ("rows", "values", "factor"),
    [
        (["a lnN - 0.9/1.3"], {"a": -0.25}, 0.970054315),
        (["a lnN - 0.9/1.3"], {"a": 0.5}, 1.140175425),
        (["a lnU - 2"], {"a": -1}, 0.5),
        (["a gmN 4 - 0.5"], {"a": 6}, 1.5),
        (["a gmM - 0.2"], {"a": 1.3}, 1.3),
        (["a trG - -0.1"], {"a": 2}, 0.8),
        (["a unif -1 3 - 0.1"], {"a": 3}, 1.3),
        (["7 lnN - 1.2 free text"], {"theta7": 1}, 1.2),
        (["a[nofloat] lnN - 1.2"], {"a": 1}, 1.2),
        (
            [
                "f rateParam * b* TMath::Power(@0,2)/g^2+1 a,g",
                "g rateParam c s 2*@0 x",
                "a param 3 0.1",
                "x extArg 1 [const]",
            ],
            {},
            3.25,
        ),
        (["a lnN - 1.2", "nuisance edit add b c a lnN 1.2 addq"], {"a": 1}, 1.2 ** np.sqrt(2)),
        (["a lnN 1.1 1.2", "nuisance edit drop b * a"], {"a": 1}, 1),
        (["a lnN 1.1 1.2", "nuisance edit rename b c a z"], {"a": 2, "z": 1}, 1.2),
        (["a rateParam c b 3", "nuisance edit rename a z"], {"z": 2}, 2),
        (["a lnN - 1.2", "nuisance edit changepdf a trG"], {"a": 1}, 1 + np.log(1.2)),
        (
            ["a lnN - 1.2", "z lnN - 1.2", "nuisance edit merge * * a z"],
            {"a": 1},
            1.2 ** np.sqrt(2),
        ),
        (["a lnN - 1.2", "nuisance edit split b c a y z 1.1 1.3"], {"y": 1, "z": 1}, 1.43),
        (["a lnN - 1.25", "nuisance edit flip b c a p2n"], {"a": 1}, 0.8),
    ],
)
def test_rows_scale_the_yield(tmp_path, rows, values, factor):
    assert background(counting_card(tmp_path, 3, 2, *rows), **values) == pytest.approx(
        [2 * factor], rel=1e-8
    )


@pytest.mark.parametrize(
    ("row", "bounds"),
    [
        ("a lnN - 1.2", (-7, 7)),
        ("a trG -0.5 0.25", (-4, 2)),
        ("a gmM - 0.3", (0.01, 2.5)),
        ("a param 1 -0.1/+0.2", (0.6, 1.8)),
        ("a rateParam c b 1", (0, np.inf)),
        ("a rateParam c b -1", (-np.inf, np.inf)),
        ("a extArg 1", (-np.inf, np.inf)),
    ],
)
def test_ranges(tmp_path, row, bounds):
    prior = jl.load(counting_card(tmp_path, 3, 2, row)).parameters["a"].prior
    assert (prior.lower, prior.upper) == pytest.approx(bounds)


def test_groups_freezing_and_setting(tmp_path, card):
    assert {p.name for p in card.freeze("experimental").sampled} == {
        "theory",
        "top_rate",
        "sideband",
    }
    assert card.set({"top_rate": 1}).yields()["muon"]["top"] == pytest.approx([4.6 * 1.2])
    edited = jl.load(
        counting_card(tmp_path, 3, 2, "ab lnN - 1.2", "z lnN - 1.2", "nuisance edit freeze a.*")
    )
    assert [p.name for p in edited.sampled] == ["z"]


def test_morphing(tmp_path):
    assert background(shape_card(tmp_path, TEMPLATES, "a shape - 1"), a=1) == pytest.approx([6, 4])
    assert background(shape_card(tmp_path, TEMPLATES, "a shape - 0.5"), a=-2) == pytest.approx(
        [5, 1], rel=1e-5
    )
    squared = np.array([6, 8]) / 14 * 8 * 1.25**2
    for kind in ("shapeN", "shapeN2"):
        assert background(shape_card(tmp_path, TEMPLATES, f"a {kind} - 1"), a=2) == pytest.approx(
            squared
        )
    renamed = shape_card(tmp_path, TEMPLATES, "a shapeU - 1", "nuisance edit rename a z")
    assert background(renamed, z=1) == pytest.approx([6, 4])


def test_mass_and_keywords(tmp_path):
    card = shape_card(tmp_path, {"data_obs": [5], "s125_v2": [2], "b": [6]})
    card.write_text("shapes s * shapes.root s$MASS_$TAG\n" + card.read_text())
    assert jl.load(card, mass=125.0, keywords={"TAG": "v2"}).yields()["c"]["s"] == pytest.approx(
        [2]
    )
    with pytest.raises(jl.JaxlimitsError, match="--mass"):
        jl.load(card)


def test_auto_mc_stats(tmp_path):
    histograms = {"data_obs": [90, 3], "s": ([4, 2], [1, 2.5]), "b": ([100, 4], [5, 2])}
    model = jl.load(shape_card(tmp_path, histograms, "* autoMCStats 10"))
    assert set(model.groups["autoMCStats"]) == {
        "prop_binc_bin0",
        "prop_binc_bin1_s",
        "prop_binc_bin1_b",
    }

    def oracle(r, whole, signal, count):
        means = [100 + 4 * r + whole * np.hypot(5, r), count + r * (2 + 2.5 * signal)]
        return (
            stats.poisson.logpmf([90, 3], means).sum()
            - (whole**2 + signal**2) / 2
            + stats.poisson.logpmf(4, count)
        )

    point = {"r": 3, "prop_binc_bin0": -1.5, "prop_binc_bin1_s": 0.5, "prop_binc_bin1_b": 6}
    assert model.log_density(point) - model.log_density({}) == pytest.approx(
        oracle(*point.values()) - oracle(1, 0, 0, 4)
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a lnN 1.1", "1 entries for 2 columns"),
        ("a lnN - -1.1", "negative"),
        ("a lnN - 1,1", "found '1,1'"),
        ("a lnn - 1.1", "'lnn' is not supported"),
        ("a shape - 1", "no template"),
        ("a discrete", "discrete"),
        ("a gmN 40 - 0.5", "gmN gives 20"),
        ("a rateParam c x 1", "no column matches"),
        ("a rateParam c b 9 [0,5]", "outside"),
        ("a rateParam c b @0*2 a", "itself"),
        ("a rateParam c b __import__('os').system('x') r", "only arithmetic"),
        ("a rateParam c b w.root:w", "RooWorkspace"),
        ("g group = nobody", "not a nuisance"),
        ("nuisance edit drop b c nobody", "no entry"),
    ],
)
def test_refusals_name_the_line(tmp_path, row, message):
    with pytest.raises(jl.JaxlimitsError, match=rf"card\.txt, line 7: .*{message}"):
        jl.load(counting_card(tmp_path, 3, 2, row))


def test_inconsistent_templates(tmp_path):
    with pytest.raises(
        jl.JaxlimitsError, match=r"line 7: .*rate 9, but 'b' in shapes\.root holds 8"
    ):
        jl.load(shape_card(tmp_path, TEMPLATES, rates="2 9"))
    with pytest.raises(jl.JaxlimitsError, match="no histogram 'b_zUp'"):
        jl.load(shape_card(tmp_path, TEMPLATES, "z shape - 1"))


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: (
            "My analysis, 2011\ndate 2011.11.18\n" + text.replace("observation", "Observation")
        ),
        lambda text: "\ufeff" + text.replace("\n", "  # checked\r\n").replace("  ", "\t"),
        lambda text: text.replace("electron", "1").replace("muon", "2"),
        lambda text: text.replace("fakes", "fausses_µ"),
    ],
)
def test_cards_as_people_write_them(tmp_path, card, rewrite):
    path = tmp_path / "my card.txt.gz"
    path.write_bytes(gzip.compress(rewrite(CARD.read_text()).encode()))
    assert jl.load(path).log_density({"r": 2, "jet_scale": 1}) == pytest.approx(
        card.log_density({"r": 2, "jet_scale": 1})
    )


def test_mutated_cards_load_or_are_refused(tmp_path):
    generator = np.random.default_rng(SEED)
    extra = [
        "k rateParam * b 1 [0,5]",
        "f rateParam c s @0/@1 p,k",
        "p param 1 0.1",
        "z lnN 1.1 0.9/1.2",
        "g group = z",
        "t trG 0.1 -",
    ]
    extra += [
        "nuisance edit add s c z lnN 1.2 addq",
        "nuisance edit changepdf t lnN",
        "nuisance edit rename z y",
        "* autoMCStats 5",
    ]
    originals = [
        CARD.read_text(),
        shape_card(tmp_path, TEMPLATES, "a shape - 1", *extra).read_text(),
    ]
    junk = [
        "",
        "-",
        "*",
        "0",
        "-1",
        "1e99",
        "nan",
        "inf",
        "a/b",
        "1/0",
        "/",
        "[",
        "[1,0]",
        "(",
        "$X",
        "\x00",
        "²",
        "r",
        "FAKE",
        "gmN",
        "rate",
        "@9",
        "1e-300",
    ]
    refused = 0
    for case in range(1200):
        lines = [line.split() for line in originals[case % 2].splitlines()]
        words = junk + [word for line in lines for word in line]
        for _ in range(generator.integers(1, 3)):
            line = lines[generator.integers(len(lines))]
            position = generator.integers(len(line) + 1)
            line[position : position + generator.choice([0, 1, 1, 9])] = [
                words[generator.integers(len(words))]
            ]
        (tmp_path / "mutated.txt").write_text("\n".join(map(" ".join, lines)))
        try:
            assert jl.load(tmp_path / "mutated.txt").likelihood.counts.min() >= 0
        except jl.JaxlimitsError:
            refused += 1
    assert 300 < refused < 1200
