"""Choosing a device, and runs on the emulated GPU."""

import json
import shutil
from pathlib import Path

import harness
import numpy as np
import pytest
from harness import BINARY, assert_mentions, column, history, saved_plan

BUILD = Path(BINARY).parent
STUB, OLD_DRIVER, NO_DEVICE, DRIVER_MISMATCH = 34, 35, 100, 803

needs_modules = pytest.mark.skipif(not (BUILD / "libcinch_emulated.so").exists(), reason="built without CUDA")


def use_fake_driver(cinch, status):
    del cinch.environment["CUDA_VISIBLE_DEVICES"]
    folders = [str(BUILD / "tests" / "gpu"), *filter(None, [cinch.environment.get("LD_LIBRARY_PATH")])]
    cinch.environment |= {"LD_LIBRARY_PATH": ":".join(folders), "FAKE_CUDA_STATUS": str(status)}


def test_auto_says_why_it_takes_the_cpu(cinch):
    assert_mentions(cinch.train(), "device   cpu (auto, as CUDA_VISIBLE_DEVICES hides all GPUs)")
    assert saved_plan()["device"] == "cpu"


def test_cuda_without_a_gpu_is_refused(cinch):
    assert_mentions(cinch.refuse("train tiny.yaml device=cuda", ranks=2), "device = cuda", "device=cpu")


def test_a_gpu_job_is_planned_without_a_gpu(cinch):
    plan = cinch.plan("2b device=cuda train.batch=8")
    assert (plan["device"], plan["precision"]) == ("cuda", "bf16")
    # Two bytes of weight, and four each of gradient, master weight and both moments.
    assert plan["rank_memory_bytes"][0] > 18 * plan["parameters"]


def test_doctor_on_cpus(cinch):
    report = cinch.run("doctor", ranks=2).stdout
    assert_mentions(report, "HDF5", "oneDNN", "rank 1 to 0", "sum over all ranks", "training   fp32, documents and")
    assert report.count("all checks passed") == 1


@needs_modules
class TestWithADriver:
    @pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="this machine has a GPU")
    def test_no_gpu_means_the_cpu(self, cinch):
        use_fake_driver(cinch, NO_DEVICE)
        assert "the NVIDIA driver finds no GPU" in cinch.train()

    def test_a_job_that_was_given_a_gpu_never_takes_the_cpu(self, cinch):
        for status in NO_DEVICE, STUB:
            use_fake_driver(cinch, status)
            cinch.environment["CUDA_VISIBLE_DEVICES"] = "0"
            assert "CUDA_VISIBLE_DEVICES" in cinch.refuse("train tiny.yaml")

    def test_a_broken_driver_never_means_the_cpu(self, cinch):
        use_fake_driver(cinch, DRIVER_MISMATCH)
        assert_mentions(cinch.refuse("train tiny.yaml"), "device = auto", "a fault of the fake driver", "803")
        cinch.train("device=cpu")

    @pytest.mark.skipif(not (BUILD / "libcinch_cuda.so").exists(), reason="built without the real module")
    def test_the_real_module_loads_and_says_why_it_cannot_run(self, cinch):
        use_fake_driver(cinch, 0)
        assert_mentions(cinch.refuse("train tiny.yaml"), "cannot use a GPU", "on a driver for")

    def test_a_build_without_the_module_does_not_ignore_a_gpu(self, cinch, tmp_path_factory, monkeypatch):
        monkeypatch.setattr(harness, "BINARY", shutil.copy(BINARY, tmp_path_factory.mktemp("bare")))
        use_fake_driver(cinch, 0)
        assert_mentions(cinch.refuse("train tiny.yaml"), "no libcinch_cuda.so", "CUDA toolkit")


@needs_modules
class TestEmulated:
    @pytest.mark.parametrize(
        ("variable", "value", "cause"),
        [
            ("CINCH_EMULATED_SM", 75, "needs sm80"),
            ("CINCH_EMULATED_ERROR", OLD_DRIVER, "update the driver"),
            ("CINCH_EMULATED_DEVICES", 0, "no GPU"),
            ("CINCH_EMULATED_MEMORY", 100 << 20, "the plan needs"),
        ],
    )
    def test_an_unusable_gpu_is_refused(self, cinch, variable, value, cause):
        cinch.environment[variable] = str(value)
        assert cause in cinch.refuse("train tiny.yaml device=emulated")

    def test_each_rank_takes_its_own_gpu(self, cinch):
        cinch.environment |= {"CINCH_SHARE_GPU": "0", "CINCH_EMULATED_DEVICES": "2"}
        assert "ranks 0 and 2 would share" in cinch.refuse("train tiny.yaml device=emulated", ranks=4)
        cinch.train("device=emulated train.steps=1", ranks=2)

    def test_ranks_that_each_see_one_gpu_take_it_unless_they_are_confined(self, cinch):
        use_fake_driver(cinch, 0)
        cinch.environment |= {"CINCH_SHARE_GPU": "0", "CINCH_EMULATED_OWN_GPU": "1"}
        assert "saved" in cinch.train("device=emulated train.steps=1 output=free", ranks=2)
        cinch.environment["CINCH_EMULATED_CONFINED"] = "1"
        refusal = cinch.refuse("train tiny.yaml device=emulated", ranks=2)
        assert_mentions(refusal, "ranks 0 and 1", "--gres-flags=allow-task-sharing", "--gpu-bind=none")
        cinch.environment["NCCL_P2P_DISABLE"] = "1"
        assert "saved" in cinch.train("device=emulated train.steps=1", ranks=2)

    def test_an_error_on_one_rank_is_reported_while_its_transfers_wait(self, cinch):
        cinch.environment |= {"CINCH_EMULATED_FAILING_CALL": "100", "CINCH_EMULATED_TIMEOUT": "20"}
        log = cinch.train("device=emulated train.steps=100 parallel.pipeline=2", ranks=4, status=1)
        assert harness.error_in(log).startswith("on rank 1: NCCL failed in")
        assert "emulated device:" not in log

    def test_the_memory_that_nccl_takes_is_measured_and_the_rest_is_what_plan_says(self, cinch):
        recipe = "device=emulated parallel.pipeline=1 parallel.tensor=1"
        allowance = cinch.plan("tiny.yaml --ranks 2", recipe)["allowance_bytes"]
        cinch.environment |= {"CINCH_EMULATED_OWN_GPU": "1", "CINCH_EMULATED_MEMORY": str(allowance)}
        assert f"libraries' part is {allowance / 2**30:.2f} GiB" in cinch.refuse("train tiny.yaml", recipe, ranks=2)
        # Two communicators of 1.5 GiB, and 0.5 for the other libraries.
        cinch.environment |= {"CINCH_EMULATED_MEMORY": str(13 << 28), "CINCH_EMULATED_CHANNELS": "128"}
        assert "libraries' part is 3.50 GiB" in cinch.refuse("train tiny.yaml", recipe, ranks=2)

    def test_passing_over_a_damaged_checkpoint_leaves_no_memory_behind(self, cinch):
        recipe = "device=emulated checkpoint.every=1 train.steps=2"
        cinch.train(recipe, ranks=2)
        peak = column("peak_memory_bytes")[-1]
        shard = Path("run/checkpoints/step-00000002/rank-00001.h5")
        shard.write_bytes(bytes(shard.stat().st_size))
        assert "passed over" in cinch.train(recipe, "train.steps=3", ranks=2)
        assert column("peak_memory_bytes")[-1] == pytest.approx(peak, abs=1024)

    def test_bf16_resumes_bit_for_bit_from_its_master_weights(self, cinch):
        recipe = "device=emulated train.deterministic=true train.steps=20 parallel.pipeline=2"
        recipe += " optimizer.lr=3e-4 optimizer.schedule.kind=cosine"
        cinch.train(recipe, "output=whole", ranks=2)
        cinch.train(recipe, "train.stop_after=14", ranks=2)
        cinch.train(recipe, ranks=2)
        assert saved_plan()["precision"] == "bf16"
        assert history() == history("whole")
        resumed, whole = cinch.weights(), cinch.weights("whole")
        assert all(np.array_equal(resumed[name], whole[name]) for name in whole)

    @pytest.mark.parametrize(
        ("devices", "precisions"), [("cpu emulated cpu", "fp32 fp32 fp32"), ("emulated cpu emulated", "bf16 fp32 bf16")]
    )
    def test_a_run_keeps_its_precision_between_devices(self, cinch, devices, precisions):
        cinch.train("output=whole")
        for leg, (device, precision) in enumerate(zip(devices.split(), precisions.split(), strict=True), 1):
            cinch.train(f"device={device} train.stop_after={2 * leg}")
            assert saved_plan()["precision"] == precision
        assert column("loss") == pytest.approx(column("loss", "whole"), abs=3e-2)
        other = "bf16" if precision == "fp32" else "fp32"
        assert "train.precision: was" in cinch.refuse(f"train tiny.yaml device=emulated train.precision={other}")

    def test_a_broken_link_ends_the_job(self, cinch):
        cinch.environment["CINCH_EMULATED_BROKEN_LINK"] = "1"
        assert "an NCCL collective among 2 ranks failed" in cinch.train(
            "device=emulated train.steps=100000", ranks=2, status=1
        )

    @pytest.mark.parametrize("nccl", [22809, 22105])
    def test_bf16_layouts_agree(self, cinch, nccl):
        cinch.environment["CINCH_EMULATED_NCCL"] = str(nccl)
        recipe = "device=emulated data.valid=train.txt model.tie_embeddings=true"
        cinch.train(recipe, "output=one")
        cinch.train(recipe, "parallel.tensor=[2,1]", ranks=6)
        assert column("grad_norm") == pytest.approx(column("grad_norm", "one"), rel=5e-2)
        assert harness.metrics()[-1]["valid_loss"] == pytest.approx(harness.metrics("one")[-1]["valid_loss"], abs=3e-2)

    def test_shards_of_any_size_are_padded_without_changing_the_step(self, cinch):
        # Each rank has one head of 6, and an inner size of 9.
        recipe = "model.layers=2 model.width=18 model.widths=null model.heads=3 model.mlp_ratio=1.5 model.bias=true"
        cinch.train(recipe, "output=cpu")
        cinch.train(recipe, "device=emulated parallel.tensor=3", ranks=3)
        assert saved_plan()["flops_per_token"] == saved_plan("cpu")["flops_per_token"]
        assert column("grad_norm") == pytest.approx(column("grad_norm", "cpu"), rel=5e-2)
        assert column("loss") == pytest.approx(column("loss", "cpu"), abs=3e-2)

    def test_a_diverged_run_stops(self, cinch):
        log = cinch.train("device=emulated optimizer.kind=sgd optimizer.clip=0 optimizer.lr=1e30", ranks=2, status=1)
        assert_mentions(log, "step 2 is skipped", "diverged")

    def test_the_slower_attention_path_is_announced(self, cinch):
        cinch.environment["CINCH_EMULATED_CUDNN"] = "0"
        assert "tiled path; this build has no cuDNN" in cinch.train("device=emulated train.steps=1")

    def test_the_profile_counts_the_plans_products(self, cinch):
        cinch.train("device=emulated log.profile=true train.steps=2")
        ops = json.loads(Path("run/profile.json").read_text())["ops"]
        products = sum(op["flops"] for op in ops if op["op"].startswith("product"))
        # The plan also counts attention, and the embedding's scaling.
        per_token = saved_plan()["flops_per_token"] - 3 * (2 * harness.SEQUENCE * sum(saved_plan()["widths"]) + 16)
        assert products == per_token * harness.SEQUENCE * harness.BATCH

    def test_mfu_is_logged_where_the_gpus_peak_is_known(self, cinch):
        assert "MFU" not in cinch.train("device=emulated train.steps=1 output=unknown").split("running step")[1]
        assert "mfu" not in harness.metrics("unknown")[0]
        cinch.environment["CINCH_EMULATED_NAME"] = "NVIDIA H100 PCIe"
        assert "FLOP/s  0.0% MFU" in cinch.train("device=emulated train.steps=1", ranks=2)
        assert column("flops_per_second") == pytest.approx([column("mfu")[0] * 2 * 756e12])

    def test_doctor(self, cinch):
        report = cinch.run("doctor device=emulated", ranks=2).stdout
        assert_mentions(report, "NCCL", "cuBLASLt", "rank 0 to 1", "all checks passed")
        for check in "self-test  bf16", "training   bf16":
            assert_mentions(report, f"{check}, dense", f"{check}, documents and experts")
