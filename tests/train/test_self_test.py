"""The self-test of a job's GPUs, with faults planted in the emulated device."""

import socket
from pathlib import Path

import pytest
from harness import BINARY, assert_mentions, error_in, history

pytestmark = pytest.mark.skipif(
    not Path(BINARY).with_name("libcinch_emulated.so").exists(), reason="built without CUDA"
)

EXPERTS = "device=emulated train.steps=2 train.deterministic=true 'model.moe={experts: 4, top_k: 2, inner: 8}'"


def plant(cinch, fault, gpu):
    cinch.environment |= {"CINCH_SHARE_GPU": "0", "CINCH_EMULATED_DEVICES": "3"}
    cinch.environment |= {"CINCH_EMULATED_FAULT": fault, "CINCH_EMULATED_FAULTY_GPU": str(gpu)}


def test_one_bad_gpu_of_several_stops_the_job_before_it_writes(cinch):
    plant(cinch, "cublaslt", 1)
    error = error_in(cinch.train("device=emulated", ranks=3, status=1))
    gpu = f"GPU 1 of {socket.gethostname()} (rank 1), Emulated sm90"
    assert_mentions(error, gpu, "0000:02:00.0", "matmul in model.layers.0.self_attn", "passes on 2 of 3 GPUs")
    assert not Path("run").exists()


def test_it_can_be_skipped(cinch):
    plant(cinch, "cudnn", 0)
    assert "CINCH_SELF_TEST=0" in error_in(cinch.train("device=emulated", status=1))
    cinch.environment["CINCH_SELF_TEST"] = "0"
    assert "the GPUs are untested" in cinch.train("device=emulated train.steps=1")


def test_all_ranks_fall_back_from_a_grouped_matmul_that_is_wrong_on_one(cinch):
    plant(cinch, "cutlass", 1)
    log = cinch.train(EXPERTS, ranks=2)
    assert_mentions(log, "on each GPU agree with the CPU", "GPU 1 of", "grouped matmul is switched off")
    assert log.count("all ranks fall back") == 1
    cinch.environment["CINCH_EMULATED_CUTLASS"] = "0"
    assert "fall back" not in cinch.train(EXPERTS, "output=per-expert", ranks=2)
    assert history() == history("per-expert")


def test_the_doctor_names_the_gpu(cinch):
    plant(cinch, "kernel", 1)
    result = cinch.run("doctor device=emulated", ranks=2, status=1)
    assert_mentions(result.stdout, "bf16, documents and experts: the self-test failed on GPU 1 of", "embed", "FAILED")
    assert "4 checks failed" in error_in(result.stderr)
