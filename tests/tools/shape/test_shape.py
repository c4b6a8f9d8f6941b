"""`cinch shape`, and DepthBench's presets and suites, against the paper's table of shapes."""

import json
from pathlib import Path

import pytest
from harness import assert_mentions

# Layers, width, inner size, and Pre-LN's parameters in the layers and in all.
SUITES = {
    "400m": [
        (16, 1216, 3248, 284_252_160, 406_534_336),
        (20, 1120, 2992, 301_459_200, 414_087_520),
        (24, 1024, 2736, 302_432_256, 405_406_720),
        (28, 960, 2560, 309_711_360, 406_249_920),
        (32, 896, 2400, 309_256_192, 399_358_848),
        (42, 800, 2144, 323_702_400, 404_151_200),
        (70, 640, 1712, 344_870_400, 409_229_440),
    ],
    "backbone": [
        (16, 1248, 3328, 299_080_704, 424_580_832),
        (24, 1024, 2736, 302_432_256, 405_406_720),
        (32, 896, 2400, 309_256_192, 399_358_848),
        (42, 768, 2048, 297_335_808, 374_566_656),
        (70, 608, 1632, 311_964_800, 373_105_888),
        (84, 544, 1456, 299_126_016, 353_831_200),
    ],
    "200m": [
        (12, 896, 2400, 115_971_072, 206_073_728),
        (18, 768, 2048, 127_429_632, 204_660_480),
        (24, 672, 1792, 130_088_448, 197_665_440),
    ],
    "300m": [
        (14, 1056, 2816, 187_372_416, 293_564_832),
        (21, 896, 2400, 202_949_376, 293_052_032),
        (28, 800, 2144, 215_801_600, 296_250_400),
    ],
    "500m": [
        (17, 1344, 3584, 368_538_240, 503_692_224),
        (26, 1120, 2992, 391_896_960, 504_525_280),
        (34, 992, 2656, 402_644_864, 502_401_376),
    ],
    "1.6b": [
        (28, 2048, 6144, 1_409_400_832, 1_615_349_760),
        (40, 1728, 5184, 1_433_410_560, 1_607_179_968),
        (54, 1504, 4512, 1_465_948_800, 1_617_192_544),
    ],
}
TOKENS_PER_STEP = 512 * 2048


def shape(cinch, *arguments):
    return json.loads(cinch.run("shape", *arguments, "--json").stdout)


def dry_run(cinch, *arguments):
    # A layout that is given leaves the planner nothing to search.
    layout = "--gpu h100 train.micro_batch=512 train.recompute=none"
    return json.loads(cinch.run("sweep", *arguments, layout, "--dry-run --json").stdout)


def sizes(configurations):
    return [(c["layers"], c["width"], c["backbone_parameters"], c["parameters"]) for c in configurations]


def without_inner(rows):
    return [row[:2] + row[3:] for row in rows]


@pytest.mark.parametrize(
    ("suite", "budget"),
    [
        ("400m", "--parameters 405M"),
        ("backbone", "--backbone 302M"),
        ("200m", "--parameters 205M"),
        ("300m", "--parameters 293M"),
        ("500m", "--parameters 504M"),
        ("1.6b", "depthbench-1.6b-28 --parameters 1.615B"),
    ],
)
def test_the_solver_gives_the_papers_shapes(cinch, suite, budget):
    for row in SUITES[suite]:
        found = shape(cinch, budget, f"--aspect {row[1] / row[0]:.1f}")
        assert tuple(found[key] for key in ("layers", "width", "inner", "backbone_parameters", "parameters")) == row
    assert shape(cinch, budget, f"--layers {row[0]}") == found


@pytest.mark.parametrize(
    "model", ["", "model.tie_embeddings=true model.kv_heads=1", "'model.moe={experts: 4, top_k: 1, inner: 24}'"]
)
def test_no_other_width_is_nearer_to_the_budget(cinch, model):
    base = f"tiny.yaml model.widths=null {model}"
    found = shape(cinch, base, "--parameters 0.3M --layers 5 --quantum 4")
    assert cinch.plan(base, *found["overrides"])["parameters"] == found["parameters"]
    for width in found["width"] - 4, found["width"] + 4:
        inner = f"model.moe.inner={width * 3 // 2}" if "moe" in model else ""
        other = cinch.plan(base, f"model.layers=5 model.width={width}", inner)["parameters"]
        assert abs(other - 300_000) > abs(found["parameters"] - 300_000)


def test_all_designs_get_the_same_shape(cinch):
    text = cinch.run("shape model.residual=moda --parameters 405M --aspect 43").stdout
    assert_mentions(text, f"{405_406_720 + 48_234_496:,}", "model.layers=24 model.width=1024 model.mlp_inner=2736\n")


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ("", "--parameters"),
        ("--parameters lots", "400M"),
        ("--parameters nan", "400M"),
        ("--parameters 400", "nearest shape"),
        ("--parameters 1e15 --layers 2", "nearest shape"),
        ("--parameters 400M --backbone 300M", "excludes"),
        ("--parameters 400M --aspect 0", "aspect"),
        ("--parameters 400M --layers 0", "model.layers"),
        ("--parameters 400M --quantum 48", "multiple of 32"),
        ("depthbench-400m-suite --parameters 400M", "cinch sweep"),
    ],
)
def test_refusals(cinch, arguments, fragment):
    assert_mentions(cinch.refuse("shape", arguments), fragment)


def test_the_presets_have_the_papers_parameters(cinch):
    assert cinch.plan("depthbench")["parameters"] == 405_406_720
    for layers, width, _, _, total in SUITES["1.6b"]:
        plan = cinch.plan(f"depthbench-1.6b-{layers}")
        assert (plan["widths"], plan["parameters"]) == ([width] * layers, total)


def test_the_400m_suite(cinch):
    results = dry_run(cinch, "depthbench-400m-suite")
    cells = {(c["values"]["model.residual"], c["layers"]): c for c in results["configurations"]}
    assert len(cells) == 10 * 5 + 2 * 2
    assert sizes(c for (design, _), c in cells.items() if design == "pre_ln") == without_inner(SUITES["400m"][:5])
    for layers, width, _, _, total in SUITES["400m"]:
        assert cells["full_attnres", layers]["parameters"] == total + 4 * layers * width
    assert [cells["hc", layers]["kv_values_per_token"] for layers in (16, 70)] == [38_912, 89_600]
    for (design, _), cell in cells.items():
        assert [run["rate"] for run in cell["runs"]] == [5e-4, 1e-3, 2e-3, 5e-3] + [1e-2, 2e-2] * (design == "lns")
        assert cell["tokens"] == 7600 * TOKENS_PER_STEP


def test_the_other_suites(cinch):
    backbone = dry_run(cinch, "depthbench-backbone-suite --axis model.residual=pre_ln")["configurations"]
    assert sizes(backbone) == without_inner(SUITES["backbone"])
    scaling = dry_run(cinch, "depthbench-scaling-suite --axis model.residual=pre_ln")["configurations"]
    for size, steps in ("200m", 3800), ("300m", 5700), ("400m", 7600), ("500m", 9500):
        chosen = [c for c in scaling if c["values"]["size"] == size]
        assert sizes(chosen) == without_inner(SUITES[size][:5:2] if size == "400m" else SUITES[size])
        assert {c["tokens"] for c in chosen} == {steps * TOKENS_PER_STEP}
    assert {run["rate"] for c in backbone + scaling for run in c["runs"]} == {2e-3}


def test_the_variable_width_suite(cinch):
    results = json.loads(cinch.run("sweep variable-width-suite --dry-run --json --gpu h100").stdout)
    twins = [233_215_360, 546_446_400, 1_095_617_280, 1_959_371_200]
    bowties = [237_637_504, 553_716_704, 1_116_007_840, 1_986_834_592]
    assert [c["parameters"] for c in results["configurations"]] == twins + bowties
    assert results["fit"]["baseline"] == "widths=constant"


def test_the_aspect_is_an_axis(cinch):
    Path("depth.yaml").write_text("extends: depthbench\nshape: {parameters: 405M}\n")
    results = dry_run(cinch, "depth.yaml --axis shape.aspect=76,43,28")
    assert sizes(results["configurations"]) == without_inner(SUITES["400m"][:5:2])


def test_a_waist_keeps_its_share_of_the_depth(cinch):
    shown = cinch.run("shape 2b --parameters 4B --aspect 16").stdout
    assert_mentions(shown, "model.layers=96", "model.widths.bottleneck_layer=72")


def test_a_depth_that_meets_the_budget_comes_before_a_nearer_aspect(cinch):
    assert "model.layers=" in cinch.run("shape demo model.widths=null --parameters 1M --aspect 8").stdout


@pytest.mark.parametrize(
    ("words", "waist"),
    [
        ("--layers 20", 15),
        ("model.layers=80", 60),
        ("--layers 60 model.widths.bottleneck_layer=20", 20),
    ],
)
def test_a_waist_follows_a_depth_that_is_given(cinch, words, waist):
    assert f"model.widths.bottleneck_layer={waist}\n" in cinch.run("shape 2b --parameters 8B", words).stdout


def test_a_waist_follows_the_depth_in_a_sweep_of_shapes(cinch):
    model = "{layers: 4, widths: {bottleneck_layer: 3, bottleneck_ratio: 0.5, quantum: 4}}"
    Path("s.yaml").write_text(f"extends: tiny.yaml\nmodel: {model}\nshape: {{backbone: 130K, quantum: 4}}\noutput: s")
    cinch.run("sweep s.yaml train.steps=1 --axis model.layers=8")
    (config,) = Path("s/runs").glob("*/config.yaml")
    assert "bottleneck_layer: 6" in config.read_text()
