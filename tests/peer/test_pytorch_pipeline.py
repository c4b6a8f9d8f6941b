"""The pipelined PyTorch trainer against the one-process one, which draws the same initial weights."""

import pytest
from trainers import PIPELINE, assert_same_metrics, run, train_pytorch, write_config

ZIGZAG = {"layers": 6, "widths": [40, 8, 24, 16, 48, 24]}

# The ranks, and what the case changes in trainers.BASE. Clipping is in force throughout.
CASES = {
    "two_ranks": (2, {}),
    "carry_across_stages": (4, {"model": ZIGZAG, "train": {"micro_batch": 1}}),
    "zero_head_carries_embedding": (2, {"model": {"expand": "zero", "widths": [8, 24, 8, 16]}}),
    "project_at_the_cut": (2, {"model": {"expand": "project", "widths": [40, 16, 48, 24]}}),
}


@pytest.mark.parametrize(("ranks", "changes"), CASES.values(), ids=CASES)
def test_pipeline_matches_one_process(ranks, changes, tmp_path):
    config = write_config(tmp_path, changes | {"optimizer": {"clip": 0.1}})
    run(*PIPELINE, config, f"--output={tmp_path / 'pipeline'}", f"--ranks={ranks}")
    train_pytorch(config, tmp_path / "single")
    assert_same_metrics(tmp_path / "pipeline", tmp_path / "single")
