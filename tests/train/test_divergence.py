"""A non-finite gradient never reaches the weights, and a run that has diverged does not pass for a good one."""

from pathlib import Path

import numpy as np
import pytest
from harness import assert_mentions, checkpoint, error_in, metrics, read_checkpoint, saved_steps

# The first update leaves weights that are finite, but overflow in every later forward pass.
DIVERGING = "optimizer.kind=sgd optimizer.clip=0 optimizer.lr=1e30"


def assert_checkpoints_are_finite():
    for step in saved_steps():
        for tensors in read_checkpoint(checkpoint(step)).values():
            assert all(np.isfinite(values).all() for values in tensors.values())


@pytest.mark.parametrize(("layout", "ranks"), [("", 1), ("parallel.pipeline=2", 4)])
def test_skipped_steps_are_named_and_endless_skipping_is_an_error(cinch, layout, ranks):
    log = cinch.train(DIVERGING, layout, "train.steps=50 checkpoint.every=1", ranks=ranks, status=1)
    first, *skipped = metrics()
    assert "skipped" not in first
    assert 1 < len(skipped) < 49
    assert all(line["skipped"] for line in skipped)
    for line in skipped[:-1]:
        assert log.count(f"step {line['step']} is skipped") == 1
    assert_mentions(error_in(log), f"step {skipped[-1]['step']}", "diverged", "lower optimizer.lr")
    assert saved_steps() == [1]
    assert_checkpoints_are_finite()


def test_a_run_that_ends_while_skipping_fails_and_keeps_valid_metrics(cinch):
    assert "diverged" in error_in(cinch.train(DIVERGING, "train.steps=3 data.valid=train.txt", status=1))
    assert [line["loss"] is None for line in metrics()] == [False, True, True]


def test_running_again_does_not_hide_a_divergence(cinch):
    for _ in range(2):
        assert "diverged" in error_in(cinch.train(DIVERGING, "checkpoint.every=1", status=1))


def test_a_run_whose_last_validation_is_not_finite_fails(cinch):
    log = cinch.train(DIVERGING, "train.steps=1 data.valid=train.txt", status=1)
    assert "lower optimizer.lr" in error_in(log)


def test_an_update_that_overflows_is_not_saved(cinch):
    log = cinch.train(DIVERGING, "optimizer.weight_decay=1e20 checkpoint.every=1", status=1)
    assert_mentions(error_in(log), "step 1", "lower optimizer.lr")
    assert saved_steps() == []
    assert "overflowed" in Path("run/diverged.json").read_text()
    cinch.train()
    assert not Path("run/diverged.json").exists()
