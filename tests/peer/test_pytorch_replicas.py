"""DistributedDataParallel and FSDP2 against the one-process PyTorch trainer, which draws the same initial weights."""

import pytest
from trainers import REPLICAS, assert_same_metrics, run, train_pytorch, write_config

# What each case changes in trainers.BASE. Clipping is in force throughout.
CASES = {
    "one_micro_batch_each": {},
    "accumulation_and_tied_embeddings": {"train": {"micro_batch": 1}, "model": {"tie_embeddings": True}},
}


@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_replicas_match_one_process(changes, flags, tmp_path):
    config = write_config(tmp_path, changes | {"optimizer": {"clip": 0.1}})
    run(*REPLICAS, config, f"--output={tmp_path / 'replicas'}", *flags)
    train_pytorch(config, tmp_path / "single")
    assert_same_metrics(tmp_path / "replicas", tmp_path / "single")
