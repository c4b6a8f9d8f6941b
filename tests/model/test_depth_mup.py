"""Depth-muP and CompleteP in the commands. test_tables.py has their rules by tensor."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import ROUNDING, assert_mentions, column, letters, write_safetensors

KINDS = ["depth_mup", "completep"]


def scaling(kind, width=8, layers=1):
    return f"model.scaling.kind={kind} model.scaling.base.width={width} model.scaling.base.layers={layers}"


@pytest.mark.parametrize(("kind", "residual"), [("depth_mup", 1 / 2), ("completep", 1 / 4)])
def test_the_forward_pass_has_the_tables_multipliers(cinch, kind, residual):
    """The model is twice as wide as its base and four times as deep, with heads of 4."""
    model = "model.heads=null model.head_size=4 model.scaling.init_std=0.5 optimizer.lr=0 train.steps=1"
    cinch.train(model, scaling(kind), "'model.multipliers={embedding: 3, residual: 5, attention: 7, logits: 2}'")
    write_safetensors("weights.safetensors", cinch.weights())
    by_hand = f"'model.multipliers={{embedding: 3, residual: {5 * residual}, attention: 3.5, logits: 1}}'"
    cinch.train(model, by_hand, "model.init_from=weights.safetensors output=standard")
    assert column("loss") == pytest.approx(column("loss", "standard"), abs=1e-6)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "standard"), rel=1e-6)


def coordinates(cinch, words):
    """Under CompleteP the random part of a change falls as one over the root of the depth, so that starts at 16."""
    letters(200).tofile("more.txt")
    common = "analyze tiny.yaml more.txt model.width=64 model.widths=null model.heads=4 model.mlp_ratio=2 --draws 2"
    return [
        json.loads(cinch.run(common, words, axis, "--length 16 --json").stdout)["coordinates"][0]
        for axis in ("model.layers=2 --coordinates width", "model.layers=16 --coordinates depth")
    ]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd optimizer.lr=0.03", "muon"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_coordinate_check_is_flat_over_width_and_depth(cinch, kind, optimizer):
    for check in coordinates(cinch, f"{scaling(kind, 64, 2)} optimizer.kind={optimizer}"):
        assert check["transfers"], check


def test_without_the_rules_the_coordinate_check_fails(cinch):
    for check in coordinates(cinch, ""):
        assert not check["transfers"] and check["lines"]["stream"]["exponent"] > 0.5
    mup = "'model.scaling={kind: mup, init_std: 0.02, width_mult: 1, embedding_mult: 1, residual_mult: 1}'"
    assert [check["transfers"] for check in coordinates(cinch, mup)] == [True, False]


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("depth_mup", "model.bias=true model.expand=project model.tie_embeddings=true"),
        ("completep", "'model.moe={experts: 3, top_k: 2, inner: 8}' optimizer.kind=sgd optimizer.lr=0.1"),
    ],
)
def test_a_mixed_layout_trains_as_one_rank(cinch, kind, more):
    # With an eps near the gradients' size, each tensor's factor on it shows in the loss.
    recipe = f"{scaling(kind, layers=3)} model.scaling.init_std=0.3 optimizer.lr=0.02 optimizer.eps=0.01"
    cinch.train(recipe, more)
    cinch.train(recipe, more, "parallel.tensor=[2,1] output=mixed", ranks=6)
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(key, "mixed"), column(key), rtol=ROUNDING)


def test_a_copy_of_the_settings_keeps_the_base(cinch):
    cinch.train(scaling("completep"), "model.widths=null model.mlp_inner=40 train.steps=1")
    cinch.run("train run/config.yaml model.width=32 model.mlp_inner=48 output=wider")
    for run in ("run", "wider"):
        base = yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["scaling"]["base"]
        assert base == {"width": 8, "layers": 1, "mlp_inner": 20, "attention_inner": 8}


def test_weights_are_refused_under_another_base(cinch):
    cinch.train(scaling("completep"), "train.steps=1")
    cinch.run("export run w.safetensors")
    other = "train tiny.yaml model.init_from=w.safetensors output=other"
    assert_mentions(cinch.refuse(other, scaling("completep", layers=2)), "residual_mult: was 0.25, now 0.5")
    assert_mentions(cinch.refuse(other), "was depth_mup or completep")


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ("model.scaling.kind=completep", ["model.scaling.base.width is missing"]),
        ("model.scaling.kind=depth_mup model.scaling.base.width=8", ["model.scaling.base.layers is missing"]),
        (f"{scaling('completep')} model.residual=hc", ["model.scaling.kind", "pre_ln or moda"]),
        (f"{scaling('depth_mup')} model.norm_position=after", ["model.norm_position", "depth_mup"]),
        (f"{scaling('completep')} model.scaling.width_mult=2", ["width_mult", "kind is completep"]),
        (f"{scaling('completep')} optimizer.kind=muon optimizer.muon_scale=sliding", ["muon_scale", "original"]),
    ],
)
def test_what_the_rules_do_not_cover_is_refused(cinch, arguments, fragments):
    assert_mentions(cinch.refuse("plan tiny.yaml", arguments), *fragments)
