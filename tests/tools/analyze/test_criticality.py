"""`cinch analyze` on settings and with --measure, as a command."""

import json
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from harness import BINARY, assert_mentions, column, letters, snapshot
from pytest import approx
from report_page import AWKWARD, report

DESIGNS = ["pre_ln", "sandwich", "lns", "deepnorm", "keel", "moda", "hc", "mhc", "block_attnres", "full_attnres"]
EXPERTS = "model.moe.experts=4 model.moe.top_k=2 model.moe.inner=24"
UNEVEN = "model.width=48 model.layers=3 model.widths=[64,32,56] model.mlp_ratio=2"
EVEN = "model.width=48 model.layers=3 model.widths=null model.mlp_ratio=2"
MLP = "model.kind=residual_mlp model.heads=null"
PLAIN = "model={kind:\\ plain_mlp,vocab:\\ 256,width:\\ 32,layers:\\ 40,activation:\\ relu}"


def analyze(cinch, *arguments):
    return json.loads(cinch.run("analyze", *arguments, "--json").stdout)


def means(found, key):
    return [row["measured"][key]["mean"] for row in found["rows"][1:]]


def test_a_large_preset_needs_no_data_and_writes_nothing(cinch):
    before = snapshot()
    found = analyze(cinch, "2b")
    text = cinch.run("analyze 2b").stdout
    assert snapshot() == before
    attention, mlp = found["theory"]["branches"]
    assert (attention["channels"], mlp["channels"]) == tuple(n * sum(found["model"]["widths"]) for n in (1, 4))
    assert mlp["alpha"] == 1600 / mlp["channels"]
    last = found["rows"][-1]
    assert 1 < found["theory"]["growth"][0] < found["theory"]["growth"][1]
    assert last["tau"] == approx(1) and last["predicted"]["variance"] is None
    assert 0 < last["predicted"]["least"] < last["predicted"]["most"]
    assert_mentions(text, "There is no prediction for attention", f"{mlp['channels']:,}", "lm_head.weight")


@pytest.mark.parametrize(
    ("optimizer", "rate", "eps", "factor"),
    [("adamw", 2 / 256, 1e-8 / 64, 2 / 256), ("sgd", 4 * 64 / 256, None, 1), ("muon", 2 * 64 / 256, None, 0.5)],
)
def test_the_table_of_groups(cinch, optimizer, rate, eps, factor):
    shape = "model.width=64 model.widths=null model.mlp_inner=64 model.scaling.kind=sliding model.scaling.beta=2"
    found = analyze(cinch, "tiny.yaml", shape, f"optimizer.kind={optimizer} optimizer.weight_decay=0.1")
    down = found["groups"]["model.layers.*.mlp.down_proj.weight"]
    assert (down["tensors"], down["optimizer"]) == (4, optimizer)
    assert down["std"] == approx([2 * 8 / 256] * 2)
    assert down["rate"] == approx([0.003 * rate] * 2)
    assert down["eps"] == [eps and approx(eps, rel=1e-9, abs=0)] * 2
    assert down["decay"] == approx([0.1 / factor] * 2)
    assert found["theory"]["branches"][1]["diffusion_rate"] == approx(2**2 * 64 / 256)


def test_advice_for_plain_mlps(cinch):
    for activation, nu in [("relu", 5), ("tanh", 2 / 3)]:
        model = f"tiny.yaml {PLAIN} model.vocab=10 model.activation={activation}"
        theory = analyze(cinch, model)["theory"]
        assert (theory["inverse_widths"], theory["plain"]["best_ratio"]) == approx((40 / 32, 4 / 50 / nu))
        best = analyze(cinch, model, f"model.skip={theory['plain']['best_skip']}")["theory"]["plain"]
        assert best["best_ratio"] == approx(40 / 32)
    assert analyze(cinch, "tiny.yaml", PLAIN, "model.vocab=2 model.width=4096")["theory"]["plain"]["best_skip"] == 0
    gelu = analyze(cinch, "tiny.yaml", PLAIN, "model.activation=gelu model.skip=0.5")
    assert gelu["theory"]["plain"]["best_skip"] is None and gelu["theory"]["fluctuation"] is None


RECIPES = [
    *(f"model.residual={kind} {EVEN if kind == 'moda' else UNEVEN} model.scaling.init_std=0.1" for kind in DESIGNS),
    *(f"model.expand={how} {UNEVEN} model.scaling.kind=mup" for how in ("zero", "project", "project_all")),
    f"{UNEVEN} {MLP} model.scaling.init_std=0.1",
    f"model.residual=full_attnres {EVEN}",
    f"{UNEVEN} model.mlp_ratio=null {EXPERTS} model.scaling.init_std=0.1 model.scaling.truncate=1.5",
    f"{EVEN} model.activation=gelu model.scaling.kind=sliding model.scaling.group=8",
]


@pytest.mark.parametrize("recipe", RECIPES)
def test_predictions_agree_with_measurements(cinch, recipe):
    """Besides four standard errors, the predictions leave out terms of about 2 / width."""
    found = analyze(cinch, "tiny.yaml data.train=null", recipe, "--measure --draws 24 --windows 2")
    compared = 0
    for row in found["rows"]:
        for key in ("variance", "added", "parallel", "perpendicular"):
            if (predicted := row["predicted"][key]) is not None:
                mean, error = row["measured"][key].values()
                tolerance = 4 * error + 2 / 32 * max(predicted, key == "parallel")
                # Attention makes the tokens' norms unequal, which can only raise the mean of 1 / C.
                is_bound = key == "perpendicular" and found["model"]["kind"] == "transformer"
                assert -tolerance < mean - predicted < (np.inf if is_bound else tolerance), (row["name"], key)
                compared += 1
    assert compared >= len(found["rows"])
    for row, bound in zip(found["rows"], analyze(cinch, "tiny.yaml", recipe)["rows"], strict=True):
        mean, error = row["measured"]["variance"].values()
        assert 0.97 * bound["predicted"]["least"] - 4 * error < mean < 1.03 * bound["predicted"]["most"] + 4 * error


def test_fluctuation_without_norms_and_through_a_waist(cinch):
    mlp = "tiny.yaml data.train=null model.kind=residual_mlp model.heads=null model.scaling.kind=sliding"
    for recipe in ("model.norm=false model.activation=relu model.widths=null model.width=64", UNEVEN):
        found = analyze(cinch, mlp, recipe, "model.mlp_ratio=0.5 --measure --draws 500 --windows 2")
        mean, error = found["rows"][-1]["measured"]["fluctuation"].values()
        predicted = found["theory"]["fluctuation"]
        assert error < 0.1 * abs(predicted) and mean == approx(predicted, abs=4 * error + 0.05 * abs(predicted))


@pytest.mark.parametrize("design", ["hc", "block_attnres"])
def test_fresh_streams_and_sources_measure_as_pre_ln(cinch, design):
    """The stds undo HC's smaller output matrices, and a large stream drowns the norms' eps."""
    stds = [
        f"model.scaling.stds.model.layers.{i}.{n}_proj.weight=2" for i in range(4) for n in ("self_attn.o", "mlp.down")
    ]
    common = "tiny.yaml model.scaling.init_std=2 model.heads=4 --measure --draws 2"
    stds += [f"model.scaling.stds.model.layers.{i}.self_attn.q_proj.weight=0.01" for i in range(4)]
    plain, other = (analyze(cinch, common, *stds, f"model.residual={kind}") for kind in ("pre_ln", design))
    for key in ("variance", "parallel", "perpendicular", "gradient", "cosine"):
        assert means(other, key) == approx(means(plain, key), rel=2e-3)


def test_a_checkpoint_against_numpy(cinch):
    Path("one.txt").write_text("a" * 40)
    cinch.train("model={kind:\\ plain_mlp,vocab:\\ 256,width:\\ 64,layers:\\ 2,widths:\\ [48,80],activation:\\ tanh}")
    weights = {name: values.astype(float) for name, values in cinch.weights().items()}
    found = analyze(cinch, "run one.txt --measure --draws 64")
    z = weights["model.embed_tokens.weight"][ord("a")]
    for layer, row in enumerate(found["rows"][1:]):
        w, b = (weights[f"model.layers.{layer}.linear.{name}"] for name in ("weight", "bias"))
        jacobian = w * (1 - np.tanh(z) ** 2)
        after = w @ np.tanh(z) + b
        measured = {key: value.get("mean") for key, value in row["measured"].items()}
        assert measured["variance"] == approx(np.mean(after**2), rel=1e-5)
        assert measured["parallel"] == approx(np.mean(after * (jacobian @ z)) / np.mean(z**2), rel=1e-3)
        error = row["measured"]["perpendicular"]["error"]
        assert measured["perpendicular"] == approx(np.sum(jacobian**2) / len(after), abs=4 * error)
        assert measured["cosine"] == approx(1) and measured["fluctuation"] is None
        z = after
    assert found["model"]["step"] == 6 and found["method"]["weights"] == "stored"
    assert json.loads(Path("run/analysis/step-00000006/criticality.json").read_text()) == found
    assert_mentions(cinch.refuse("analyze run one.txt --measure"), "criticality.json exists", "--force")


@pytest.mark.skipif(not Path(BINARY).with_name("libcinch_emulated.so").exists(), reason="needs the emulated device")
def test_the_emulated_device_measures_the_same(cinch):
    common = f"tiny.yaml {EXPERTS} model.layers=1 model.widths=[24] data.documents=true data.eos=97 --measure --draws 2"
    cpu, gpu = (analyze(cinch, common, f"--windows 1 device={device}") for device in ("cpu", "emulated"))
    for key in ("variance", "perpendicular", "gradient"):
        assert means(gpu, key) == approx(means(cpu, key), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (f"{PLAIN} model.scaling.weight_variance=4", ["layers.6.linear", "grow", "model.scaling.weight_variance=2 "]),
        (
            f"{PLAIN} model.scaling.kind=standard --measure",
            ["layers.0.linear", "vanish", "model.scaling.kind=critical"],
        ),
        (f"{PLAIN}", ["layers.1.linear: F reaches", "model.skip"]),
        (f"{PLAIN} --measure", ["cosine between tokens", "model.layers"]),
        (f"{PLAIN} model.scaling.weight_variance=1e4 --measure", ["not finite"]),
        ("model.norm=false", ["layers.0.mlp: swiglu has no critical point", "model.norm"]),
        ("model.scaling.kind=sliding model.scaling.beta=100 --measure", ["layers.0.mlp", "lower model.scaling.beta"]),
    ],
)
def test_warnings_name_the_layer_and_the_setting(cinch, arguments, fragments):
    warnings = analyze(cinch, "tiny.yaml", arguments)["warnings"]
    assert any(all(fragment in warning for fragment in fragments) for warning in warnings), warnings


def test_a_sound_model_gets_no_warning(cinch):
    found = analyze(cinch, "tiny.yaml model.scaling.kind=sliding --measure")
    assert found["warnings"] == []


@pytest.mark.parametrize(
    "recipe", ["", EXPERTS, "model.residual=mhc", "model.residual=deepnorm", "model.expand=project"]
)
def test_tuned_settings_train_as_they_are(cinch, recipe):
    Path("élan 1").mkdir()
    found = analyze(
        cinch, "tiny.yaml model.scaling.kind=mup", recipe, "--tune 'élan 1/tuned.yaml' --added 1 --draws 32"
    )
    for row in found["rows"]:
        if row["channels"]:
            mean, error = row["measured"]["added"].values()
            # The tuning's own draws add as much noise again.
            assert mean == approx(row["target"], abs=6 * error)
    assert sum(row["target"] or 0 for row in found["rows"]) == approx(2)
    cinch.run("train 'élan 1/tuned.yaml' optimizer.lr=1e-12")
    assert len(column("loss", "runs/tuned")) == 6
    stds = yaml.safe_load(Path("élan 1/tuned.yaml").read_text())["model"]["scaling"]["stds"]
    weights = cinch.weights("runs/tuned")
    for name, std in stds.items():
        assert np.sqrt(np.mean(weights[name] ** 2)) == approx(std, rel=4 / np.sqrt(2 * weights[name].size))


@pytest.mark.parametrize(("activation", "weight", "bias"), [("relu", 2, 0), ("gelu", 1.983, 0.173)])
def test_tuning_finds_the_critical_point(cinch, activation, weight, bias):
    model = f"{PLAIN} model.width=128 model.layers=2 model.activation={activation} model.scaling.kind=standard"
    cinch.run("analyze tiny.yaml data.train=null", model, "--tune tuned.yaml --draws 64")
    stds = yaml.safe_load(Path("tuned.yaml").read_text())["model"]["scaling"]["stds"]
    assert 128 * stds["model.layers.0.linear.weight"] ** 2 == approx(weight, rel=0.02)
    # The bias is what is left of K* = 3.56, and so takes that one's 2%.
    assert stds["model.layers.0.linear.bias"] ** 2 == approx(bias, abs=0.07)


def test_the_coordinate_check_tells_sliding_from_standard(cinch):
    letters(200).tofile("more.txt")
    common = "tiny.yaml more.txt model.width=32 model.widths=null model.layers=1 model.mlp_ratio=2 --draws 2"
    checks = analyze(cinch, common, "model.scaling.kind=sliding optimizer.lr=0.1 --coordinates width,depth,both")
    sizes = {one["axis"]: [(size["width"], size["layers"]) for size in one["sizes"]] for one in checks["coordinates"]}
    assert [sizes[axis][-1] for axis in ("width", "depth", "both")] == [(128, 1), (32, 4), (128, 4)]
    assert all(check["transfers"] for check in checks["coordinates"])
    (check,) = analyze(cinch, common, "--coordinates width")["coordinates"]
    assert not check["transfers"] and check["lines"]["stream"]["exponent"] > 0.5
    # Adam moves each coordinate of the embedding by at most the rate in each step, at any size.
    assert check["lines"]["embedding"]["flat"] and 0.003 < check["lines"]["embedding"]["changes"][0]["mean"] < 0.009
    diverged = cinch.run("analyze", common, "optimizer.lr=1e30 --coordinates depth").stdout
    assert_mentions(diverged, "does not transfer", "diverges")


def test_sgd_transfers_across_width_with_the_default_settings(cinch):
    letters(200).tofile("more.txt")
    words = "sliding-transformer more.txt model.layers=2 optimizer.kind=sgd --draws 2 --windows 2 --length 32"
    assert analyze(cinch, words, "--coordinates width")["coordinates"][0]["transfers"]


def test_tuned_scales_are_refused_on_another_shape(cinch):
    cinch.run("analyze tiny.yaml model.widths=null --tune tuned.yaml --draws 2")
    assert "warning" not in cinch.run("train tuned.yaml output=same model.layers=4").stderr
    Path("edited.yaml").write_text(Path("tuned.yaml").read_text().replace("  layers: 4", "  layers: 6"))
    for command in (
        "train tuned.yaml model.layers=6",
        "train tuned.yaml model.heads=4 model.kv_heads=4",
        "train edited.yaml",
        "train same/config.yaml model.width=32 output=wider",
        "sweep tuned.yaml --axis model.width=16,32",
        "shape tuned.yaml --parameters 1M",
    ):
        assert_mentions(cinch.refuse(command), "another shape", "model.scaling.stds=null")
    cinch.run("train edited.yaml model.scaling.stds=null")


def test_scales_that_name_no_shape_are_refused_under_a_later_change_of_it(cinch):
    Path("own.yaml").write_text("extends: tiny.yaml\nmodel: {widths: null, scaling: {stds: {lm_head.weight: 0.5}}}")
    for command in ("train own.yaml model.width=32", "sweep own.yaml --axis model.width=16,32"):
        assert_mentions(cinch.refuse(command), "model.width is changed", "model.scaling.stds=null")
    cinch.run("train own.yaml model.width=32 'model.scaling.stds={lm_head.weight: 0.5}' train.stop_after=2")
    assert "resuming after step 2" in cinch.run("train own.yaml model.width=32").stderr


def test_a_critical_model_is_not_told_to_become_critical(cinch):
    warnings = analyze(cinch, "critical-mlp model.layers=100")["warnings"]
    assert_mentions(warnings[0], "vanish", "critical already", "model.layers")


def test_a_recipe_named_by_a_word_takes_keys(cinch):
    (branch,) = analyze(cinch, "sliding-ode model.recipe=sde model.recipe.alpha=2")["theory"]["branches"]
    assert branch["alpha"] == 2


def test_a_deeper_model_repeats_listed_head_sizes(cinch):
    found = analyze(
        cinch, "tiny.yaml model.layers=2 model.widths=null model.head_size=[4,8] --draws 2 --coordinates depth"
    )
    assert [size["layers"] for size in found["coordinates"][0]["sizes"]] == [2, 4, 8]


def test_pictures_and_the_report(cinch):
    cinch.train("data.split=0.2")
    cinch.run("analyze run --measure --draws 2")
    cinch.run("analyze run --only lens --windows 1")
    shutil.copy("tiny.yaml", AWKWARD)
    cinch.run("analyze", shlex.quote(AWKWARD), "--measure --coordinates depth --draws 3 -o initial")
    names = {"variance", "gradient", "susceptibilities", "fluctuation", "cosine", "depth"}
    assert {path.name for path in Path("initial").glob("*.svg")} == {f"criticality-{name}.svg" for name in names}
    for path in Path("initial").glob("*.svg"):
        ElementTree.parse(path)
    page = report(cinch, "initial run")
    assert page.tags.count("script") == 3
    assert {f"Criticality of {AWKWARD}", "Criticality of run, step 6"} <= set(page.texts)
    assert {"Variance of the stream", "Gradient by depth", "Fluctuation", "Logit lens"} <= page.charts.keys()
    assert any(title.startswith("Coordinate check: depth") for title in page.charts)

    cinch.run("analyze tiny.yaml -o initial --force")
    assert not Path("initial/criticality-depth.svg").exists()
    Path("initial/criticality.json").write_text('{"format": "cinch-criticality", "version": 1, "rows": []}')
    assert "not as cinch wrote it" in cinch.refuse("report initial")


def test_mistakes_are_refused(cinch):
    cinch.train()
    cinch.run("analyze tiny.yaml --tune tuned.yaml --draws 1")
    np.save("high.npy", np.full(400, 300, np.uint16))
    for arguments, *fragments in [
        ("missing.yaml", "no settings file"),
        ("tiny.yaml model.widht=8", "did you mean model.width"),
        ("tiny.yaml train.txt", "--measure"),
        ("tiny.yaml --draws 4", "--draws goes with"),
        ("tiny.yaml --only lens", "name its run"),
        ("tiny.yaml --measure --draws 0", "--draws"),
        ("tiny.yaml --measure --windows lens=2", "one whole number"),
        ("tiny.yaml --measure --windows 65536", "65,536 tokens"),
        ("tiny.yaml --measure missing.txt", "missing.txt"),
        ("tiny.yaml --measure high.npy", "high.npy", "300"),
        ("tiny.yaml --measure -o run/checkpoints/new", "checkpoints"),
        ("tiny.yaml --tune tiny.yaml --force", "holds something else"),
        ("tiny.yaml --tune tuned.yaml", "--force"),
        ("tiny.yaml --tune missing/new.yaml", "folder that exists"),
        ("tiny.yaml --tune new.yaml --added nan", "--added"),
        ("tiny.yaml --tune new.yaml model.init_from=w.safetensors", "model.init_from=null"),
        ("tiny.yaml --tune new.yaml model.scaling.stds.model.embed_tokens.weight=0", "model.embed_tokens.weight"),
        ("tiny.yaml --coordinates height", "height"),
        ("tiny.yaml --coordinates width data.train=null", "needs data"),
        ("tiny.yaml --coordinates depth model.widths=null model.layers=300", "model.layers=1200"),
        ("tiny.yaml --coordinates width model.widths=null model.width=32768 model.layers=64", "smaller model.width"),
        ("tuned.yaml --coordinates width", "model.scaling.stds=null"),
        ("run --tune new.yaml", "config.yaml"),
        ("run --draws 4", "--measure"),
        ("run train.txt --measure --dry-run", "--dry-run"),
        ("run train.txt --measure --length 400", "--length 400"),
    ]:
        assert_mentions(cinch.refuse("analyze", arguments), *fragments)
    assert "one rank" in cinch.refuse("analyze tiny.yaml", ranks=2)
