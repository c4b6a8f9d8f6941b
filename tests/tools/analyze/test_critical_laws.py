"""The laws of criticality, T10 to T17: `cinch analyze` predicts them in f64, and measures them on real networks in f32.

Rounding moves a mean square by about 1e-6, and a difference quotient over 4% by 1e-5, so the tolerances are
statistical: four of the standard errors that the command reports. Each test also bounds that error, so that it can
fail. Networks are fewer than the 1e5 of the reference figures, and take many tokens each to make up for it.
"""

import json
from pathlib import Path

import pytest
from pytest import approx

BASE = "model: {vocab: 4096, width: 64, layers: 1}\nthreads: 1\n"
SLIDING = "model.kind=residual_mlp model.activation=relu model.scaling.kind=sliding"


@pytest.fixture
def analyze(cinch):
    Path("base.yaml").write_text(BASE)
    return lambda *arguments: json.loads(cinch.run("analyze base.yaml", *arguments, "--json").stdout)


def plain(activation, widths, more=""):
    """At the critical point, from z1 ~ N(0, 1) of the first width."""
    rest = ",".join(map(str, widths[1:]))
    shape = f"model.width={widths[0]} model.layers={len(widths) - 1} model.widths=[{rest}]"
    return f"model.kind=plain_mlp model.activation={activation} model.scaling.init_std=1 {shape} {more}"


def measuring(draws, tokens):
    return f"--measure --draws {draws} --windows 1 --length {tokens}"


def assert_measured(row, key, expected, largest_error, slack=0.0):
    mean, error = row["measured"][key].values()
    assert 0 < error < largest_error
    assert mean == approx(expected, abs=4 * error + slack)


def test_t10_critical_points_and_the_decay_under_tanh(analyze):
    for activation, bias, weight, kernel, nu in [
        ("gelu", 0.17292239, 1.98305826, (3 + 17**0.5) / 2, 4.904),
        ("silu", 0.55514317, 1.98800468, 14.3201736, 4.923),
    ]:
        advice = analyze(plain(activation, [8, 8], "model.bias=true"))["theory"]["plain"]
        wanted = {"weight_variance": weight, "bias_variance": bias, "kernel": kernel}
        assert advice["critical"] == approx(wanted, rel=1e-6)
        assert advice["nu"] == approx(nu, abs=5e-4)
    rows = analyze(plain("tanh", [8] * 100))["rows"]
    assert [rows[i]["predicted"]["variance"] for i in (9, 99)] == approx([0.05801185, 0.00512072], rel=1e-6)


def test_t11_relu_through_unequal_widths(analyze):
    last = analyze(plain("relu", [128, 32, 64, 256, 64]), measuring(1000, 32))["rows"][-1]
    assert last["predicted"]["variance"] == approx(1)
    assert last["predicted"]["fluctuation"] == approx(0.3206, abs=5e-5)
    assert_measured(last, "variance", 1, 0.015)
    assert_measured(last, "fluctuation", 0.3206, 0.015)


# The recursion for tanh is of first order, and the next is about F^2 = 0.002.
@pytest.mark.parametrize(
    ("activation", "widths", "draws", "expected", "error", "slack"),
    [("linear", [64] * 9, 600, 0.2791, 0.012, 0), ("tanh", [128] * 10, 200, 0.0432, 0.002, 0.002)],
)
def test_t12_linear_and_tanh(analyze, activation, widths, draws, expected, error, slack):
    last = analyze(plain(activation, widths), measuring(draws, 32))["rows"][-1]
    assert last["predicted"]["fluctuation"] == approx(expected, abs=5e-5)
    assert_measured(last, "fluctuation", expected, error, slack)


# The predictions are of first order, which is worth 8% here. ReLU is measured at an eighth of the reference's width,
# where F is 8 times as large, and so is the next order, exp(F) - 1 - F. Uncorrected, it would be 8 * 0.0176 = 0.14.
@pytest.mark.parametrize(
    ("activation", "width", "expected", "error", "slack"),
    [
        ("linear", 128, 0.09375, 0.005, 0.0075),
        ("tanh", 128, 0.0261, 0.0015, 0.002),
        ("relu", 1024, 0.0327, 0.025, 0.04),
    ],
)
def test_t13_residual_steps(analyze, activation, width, expected, error, slack):
    skip = f"model.skip={0.5**0.5}"
    predicted = analyze(plain(activation, [width] * 9, skip))["rows"][-1]["predicted"]
    assert predicted["fluctuation"] == approx(expected, abs=5e-5)
    last = analyze(plain(activation, [128] * 9, skip), measuring(200, 32))["rows"][-1]
    assert_measured(last, "fluctuation", expected * width / 128, error, slack)


def test_t14_fluctuation_behind_norms(analyze):
    shape = "model.width=32 model.layers=3 model.mlp_inner=[4,12,16] model.scaling.beta=2"
    last = analyze(SLIDING, shape, measuring(2000, 32))["rows"][-1]
    # The norm's eps of 1e-5 lowers what a block adds by as much.
    assert last["predicted"]["variance"] == approx(3, rel=2e-5)
    assert last["predicted"]["fluctuation"] == approx(0.0694, abs=5e-5)
    assert_measured(last, "variance", 3, 0.012)
    assert_measured(last, "fluctuation", 0.0694, 0.003)


def test_t15_the_gradient_grows_as_the_variance(analyze):
    found = analyze(SLIDING, "model.width=128 model.layers=16 model.mlp_inner=8", measuring(300, 16))
    assert found["theory"]["branches"] == [{"kind": "mlp", "channels": 128, "alpha": 1, "diffusion_rate": approx(1)}]
    assert found["rows"][-1]["predicted"]["product"] == approx(1.5, rel=2e-5)
    # At finite width the norm drops 1/D of the gain, and the mean of 1/ms(h) exceeds 1/C by 2/D: 0.005 in all.
    assert_measured(found["rows"][0], "gradient", 1.5, 0.006, 0.005)


def test_t16_both_susceptibilities_of_critical_gelu(analyze):
    at_kernel = f"model.bias=true model.scaling.init_std={((3 + 17**0.5) / 2) ** 0.5}"
    layer = analyze(plain("gelu", [128, 64], at_kernel), measuring(400, 16))["rows"][1]
    for key in ("parallel", "perpendicular"):
        assert layer["predicted"][key] == approx(1, rel=1e-6)
        assert_measured(layer, key, 1, 0.005)


def test_t17_tuning_a_transformer(cinch, analyze):
    shape = "model.layers=4 model.heads=4 model.widths=[64,96,48,64] model.expand=project_all"
    tuned = analyze(shape, "--tune tuned.yaml --windows 4 --length 32")
    fresh = cinch.run("analyze tuned.yaml --measure --draws 64 --seed 1 --windows 4 --length 32 --json").stdout
    target = 1
    for row, before in zip(json.loads(fresh)["rows"], tuned["rows"], strict=True):
        if row["channels"]:
            assert before["target"] == approx(0.5 * row["width"] / (64 + 96 + 48 + 64))
            target += before["target"]
        assert row["measured"]["variance"]["mean"] == approx(target, rel=0.06)
        for name, square in row["measured"]["outputs"].items():
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")):
                assert square["mean"] == approx(1, rel=0.06)
    assert target == approx(2)
