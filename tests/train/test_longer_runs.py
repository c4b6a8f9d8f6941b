"""Raising train.steps moves a schedule that is laid out over it."""

import pytest
from harness import column


@pytest.mark.parametrize("branch", ["", "train.resume_from=run output=branch"])
def test_the_log_gives_both_learning_rates_of_a_jump(cinch, branch):
    cosine = "optimizer.schedule.kind=cosine"
    cinch.train(cosine, "train.steps=3")
    log = cinch.train(cosine, "train.steps=30 train.stop_after=4", branch)
    before, after = column("lr")[2], column("lr", "branch" if branch else "run")[-1]
    assert f"the learning rate goes from {before:.3g} in step 3 to {after:.3g} in step 4" in log


def test_a_schedule_that_stays_is_not_mentioned(cinch):
    cinch.train("train.steps=3")
    assert "learning rate goes" not in cinch.train("train.steps=4")


def test_resharding_gives_them_too(cinch):
    cinch.train("optimizer.schedule.kind=cosine train.steps=3")
    log = cinch.run("reshard run longer train.steps=30").stderr
    cinch.run("train longer/config.yaml train.stop_after=4")
    before, after = column("lr", "longer")[2:]
    assert f"the learning rate goes from {before:.3g} in step 3 to {after:.3g} in step 4" in log
