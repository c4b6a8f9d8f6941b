"""Mixtures of experts, from outside."""

import math
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import BATCH, ROUNDING, SEQUENCE, assert_mentions, assert_same_bits, column, metrics, saved_plan

MOE = "'model.moe={experts: 5, top_k: 2, inner: 6}'"


def test_the_metrics_describe_the_routers(cinch):
    assert_mentions(cinch.train(MOE), "5 in each layer, 2 active", "aux loss")
    for line in metrics():
        loads = line["expert_load"]
        assert [sum(layer) for layer in loads] == [2 * BATCH * SEQUENCE] * 4
        assert line["expert_imbalance"] == pytest.approx(max(map(max, loads)) / (2 * BATCH * SEQUENCE / 5))
        assert line["unused_experts"] == sum(layer.count(0) for layer in loads)
        assert 0 < line["router_entropy"] <= math.log(5)
        assert line["aux_loss"] > 0


def test_a_run_resumes_at_another_expert_degree(cinch):
    cinch.train(MOE, "output=whole")
    cinch.train(MOE, "parallel.expert=2 train.stop_after=3", ranks=2)
    assert saved_plan()["expert"] == 2
    cinch.train(MOE, "parallel.expert=4", ranks=4)
    assert column("aux_loss") == pytest.approx(column("aux_loss", "whole"), rel=ROUNDING)
    assert cinch.weights()["model.layers.0.mlp.experts.4.down_proj.weight"].shape == (24, 9)


def test_a_bias_follows_the_loads_of_whole_steps_in_any_layout(cinch):
    biased = f"{MOE} model.moe.bias_rate=0.0625 model.moe.shared=1"
    cinch.train(biased, "output=whole")
    cinch.train(biased, "parallel.expert=2 train.stop_after=3", ranks=2)
    cinch.train(biased, "train.micro_batch=2 model.moe.balance=sequence")
    loads = np.array(column("expert_load", "whole"))
    wanted = 0.0625 * np.sign(loads.mean(axis=2, keepdims=True) - loads).sum(axis=0)
    assert wanted.any()
    for run in ("whole", "run"):
        weights = cinch.weights(run)
        np.testing.assert_array_equal([weights[f"model.layers.{i}.mlp.gate.bias"] for i in range(4)], wanted)
    cinch.train(MOE, "model.moe.aux_weight=0 model.moe.shared=1 output=unbiased")
    assert column("expert_load", "unbiased")[0] == loads[0].tolist()
    assert column("expert_load", "unbiased")[1] != loads[1].tolist()


def balance(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["moe"]["balance"]


def test_it_resumes_bit_for_bit(cinch):
    cinch.train(MOE, "output=whole")
    cinch.train(MOE, "train.stop_after=3")
    cinch.train(MOE)
    assert_same_bits(cinch.weights(), cinch.weights("whole"))


def test_only_a_given_micro_batch_changes_the_loss(cinch):
    runs = {
        "one": "model.moe.balance=micro_batch",
        "planned": "",
        "three": "train.micro_batch=3",
        "free": "train.micro_batch=3 model.moe.balance=sequence",
    }
    for name, overrides in runs.items():
        cinch.train(MOE, "train.batch=6 model.moe.aux_weight=1", overrides, f"output={name}")
    assert [balance(name) for name in runs] == ["micro_batch", "sequence", "micro_batch", "sequence"]
    assert saved_plan("one")["micro_batch"] == 1
    for key in ("loss", "grad_norm", "aux_loss", "router_entropy"):
        for name in ("planned", "free"):
            assert column(key, name) == pytest.approx(column(key, "one"), rel=ROUNDING)
    assert column("aux_loss", "three")[0] != pytest.approx(column("aux_loss", "one")[0], rel=1e-3)


def test_the_micro_batch_may_change_where_the_loss_stays_the_same(cinch):
    cinch.train(MOE, "output=whole")
    cinch.train(MOE, "model.moe.balance=micro_batch train.stop_after=1")
    assert_mentions(cinch.refuse("train tiny.yaml", MOE, "train.micro_batch=2"), "train.micro_batch: was 1, now 2")
    cinch.train(MOE, "train.stop_after=2")
    assert (balance(), saved_plan()["micro_batch"]) == ("micro_batch", 1)
    cinch.train(MOE, "model.moe.balance=sequence train.stop_after=3")
    cinch.train(MOE, "train.micro_batch=2 train.stop_after=4")
    cinch.train(MOE)
    assert (balance(), saved_plan()["micro_batch"]) == ("sequence", 2)
    assert column("aux_loss") == pytest.approx(column("aux_loss", "whole"), rel=ROUNDING)


def test_a_loss_over_the_micro_batch_binds_a_resumed_run(cinch):
    cinch.train(MOE, "train.micro_batch=2 train.stop_after=1")
    for overrides in ("", "train.micro_batch=2 model.moe.balance=sequence"):
        assert_mentions(cinch.refuse("train tiny.yaml", MOE, overrides), "balance: was micro_batch, now sequence")


def test_a_sweep_takes_runs_with_an_equal_balance_as_its_own(cinch):
    Path("grid.yaml").write_text("extends: tiny.yaml\noutput: out\nsweep: {axes: {optimizer.lr: [0.01]}}\n")
    cinch.run("sweep grid.yaml", MOE, "model.moe.balance=micro_batch")
    cinch.run("sweep grid.yaml", MOE)
    assert_mentions(cinch.refuse("sweep grid.yaml", MOE, "train.micro_batch=2"), "train.micro_batch: was 1, now 2")


def test_the_small_preset_learns(cinch):
    short = "data.sequence=8 data.split=0 train.steps=30 optimizer.schedule=null threads=1"
    cinch.run("train demo-moe data.train=tiny.yaml", short)
    losses = column("loss", "runs/demo-moe")
    assert losses[-1] < losses[0] / 2
