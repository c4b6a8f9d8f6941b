"""Mixtures of experts, from outside."""

import math

import pytest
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


def test_it_resumes_bit_for_bit_but_not_with_another_micro_batch(cinch):
    cinch.train(MOE, "output=whole")
    cinch.train(MOE, "train.stop_after=3")
    assert_mentions(cinch.refuse("train tiny.yaml", MOE, "train.micro_batch=2"), "train.micro_batch: was 1, now 2")
    cinch.train(MOE)
    assert_same_bits(cinch.weights(), cinch.weights("whole"))


def test_the_small_preset_learns(cinch):
    short = "data.sequence=8 data.split=0 train.steps=30 optimizer.schedule=null threads=1"
    cinch.run("train demo-moe data.train=tiny.yaml", short)
    losses = column("loss", "runs/demo-moe")
    assert losses[-1] < losses[0] / 2
