"""Muon through the command: its step, its checkpoints, its settings and its plan."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import assert_mentions, assert_same_bits, checkpoint, column, history, read_checkpoint
from manifests import edit_manifest

MUON = "optimizer.kind=muon optimizer.lr=0.02"
EXPERTS = "'model.moe={experts: 3, top_k: 2, inner: 10}'"
MODA = "model.residual=moda model.widths=null model.kv_heads=1"


def orthogonalized(x):
    if x.shape[0] > x.shape[1]:
        return orthogonalized(x.T).T
    x = x / max(np.linalg.norm(x), 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


@pytest.mark.parametrize("model", [EXPERTS, MODA])
def test_a_step_follows_from_the_stored_momentum(cinch, model):
    cinch.train(MUON, model, "optimizer.nesterov=false train.steps=2 checkpoint.every=1")
    before, after = read_checkpoint(checkpoint(1)), read_checkpoint(checkpoint(2))
    hidden = {name for name in after["weights"] if name.endswith(("_proj.weight", "depth_kv.weight"))}
    assert after["muon_momentum"].keys() == hidden
    assert after["adam_mean"].keys() == after["adam_variance"].keys() == after["weights"].keys() - hidden
    assert any("depth_kv" in name for name in hidden) == (model == MODA)
    for name, momentum in after["muon_momentum"].items():
        matrices = np.split(momentum.astype(float), 2 if "depth_kv" in name else 1)
        rows, cols = matrices[0].shape
        wanted = 0.02 * max(1, rows / cols) ** 0.5 * np.concatenate([orthogonalized(matrix) for matrix in matrices])
        change = (1 - 0.02 * 0.1) * before["weights"][name].astype(float) - after["weights"][name]
        # Four f32 roundings, stretched by up to 3.4445^5.
        assert np.linalg.norm(change - wanted) < 4 * 485 * 2**-24 * np.linalg.norm(wanted), name


def test_a_run_resumes_exactly_and_reshards_every_bit(cinch):
    cinch.train(MUON, MODA, "output=whole")
    cinch.train(MUON, MODA, "train.stop_after=3")
    cinch.run("reshard run wide --ranks 4 parallel.tensor=2 parallel.pipeline=1")
    saved, moved = read_checkpoint(checkpoint(3)), read_checkpoint(checkpoint(3, "wide"))
    assert saved.keys() == moved.keys()
    for state, tensors in saved.items():
        assert_same_bits(tensors, moved[state])
    cinch.train(MUON, MODA)
    assert history() == history("whole")
    assert_same_bits(cinch.weights(), cinch.weights("whole"))
    cinch.train(MUON, MODA, "output=wide", ranks=4)
    # The iteration's error is 1e-4 of an update at most, and an update changes the loss by under a tenth.
    np.testing.assert_allclose(column("loss", "wide"), column("loss", "whole"), rtol=2e-5)


def test_inspect_wants_each_tensors_own_states(cinch):
    cinch.train(MUON, "train.steps=1")
    found = json.loads(cinch.run("inspect run --json").stdout)
    assert (found["states"], found["damage"]) == (["weights", "adam_mean", "adam_variance", "muon_momentum"], [])
    name = "model.layers.1.mlp.up_proj.weight"

    def edit(manifest):
        manifest["pieces"] = [p for p in manifest["pieces"] if (p["state"], p["tensor"]) != ("muon_momentum", name)]

    edit_manifest(checkpoint(1), edit)
    (gap,) = json.loads(cinch.run("inspect run --json", status=2).stdout)["damage"]
    assert_mentions(gap, f"muon_momentum of {name}")


def test_a_branch_keeps_the_state_only_under_the_same_optimizer(cinch):
    cinch.train(MUON, "train.stop_after=2")
    assert_mentions(cinch.refuse("train tiny.yaml optimizer.lr=0.02"), "optimizer.kind: was muon, now adamw")
    for source, output, keys in [("run", "adamw", ""), ("adamw", "back", MUON + " train.steps=7")]:
        assert "starts it from zero" in cinch.train(f"train.resume_from={source} output={output}", keys)
    assert "muon_momentum" not in read_checkpoint(checkpoint(6, "adamw"))
    assert not any(values.any() for values in read_checkpoint(checkpoint(6, "back"))["muon_momentum"].values())
    cinch.train(MUON, "optimizer.muon_scale=match_rms_adamw train.resume_from=run output=scaled")
    assert_same_bits(*(read_checkpoint(checkpoint(2, run))["muon_momentum"] for run in ("run", "scaled")))


def test_settings(cinch):
    for keys, fragments in [
        (MUON + " optimizer.muon_scale=sliding", ["muon_scale", "model.scaling.kind"]),
        (MUON + " optimizer.muon_scale=rms", ["original, match_rms_adamw, sliding"]),
        (MUON + " optimizer.dampening=0.5", ["optimizer.dampening"]),
        ("optimizer.kind=muon optimizer.lr=0 optimizer.adamw_lr=0.1", ["adamw_lr", "optimizer.lr above 0"]),
        ("optimizer.adamw_lr=0.1", ["optimizer.adamw_lr"]),
    ]:
        assert_mentions(cinch.refuse("train tiny.yaml", keys), *fragments)
    cinch.train(MUON, "model.scaling.kind=sliding optimizer.adamw_lr=0 train.steps=2 checkpoint.every=1")
    assert "muon_scale: sliding" in Path("run/config.yaml").read_text()
    before, after = read_checkpoint(checkpoint(1)), read_checkpoint(checkpoint(2))
    moved = {name for name, values in after["weights"].items() if (values != before["weights"][name]).any()}
    assert moved == after["muon_momentum"].keys()


@pytest.mark.parametrize(("ranks", "tensor"), [(2, 1), (2, 2), (6, 2)])
def test_the_plan_spreads_and_counts_the_iteration(cinch, ranks, tensor):
    model = "tiny.yaml model.layers=8 model.widths=[512,384,256,192,128,96,256,512] train.batch=6 train.micro_batch=1"
    layout = f"--ranks {ranks} parallel.tensor={tensor} parallel.pipeline=1"
    alone, plan, adamw = cinch.plan(model, MUON), cinch.plan(model, MUON, layout), cinch.plan(model, layout)
    flops, (seconds,) = plan["muon"]["rank_flops"], plan["muon"]["group_seconds"]
    assert plan["muon"]["matrices"] == 7 * 8
    assert sum(flops) == alone["muon"]["rank_flops"][0]
    assert max(flops) < 1.02 * sum(flops) / ranks
    assert seconds == pytest.approx(alone["muon"]["group_seconds"][0] / ranks, rel=0.2)
    # Its matrices also have buckets of their own, each with a few latencies.
    assert seconds <= plan["step_seconds"] - adamw["step_seconds"] < seconds + 1e-4
    assert any(link["kind"] == "muon" for link in plan["links"])
    assert "muon" not in adamw
    assert "56 matrices" in cinch.run("plan", model, MUON, layout).stdout
