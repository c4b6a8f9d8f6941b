"""`train.precision=bf16` on the CPU. Its kernels are tested in tests/gpu, against those in f32."""

from pathlib import Path

import numpy as np
import pytest
from harness import column, history, metrics, saved_plan

BF16 = "train.precision=bf16"
MOE = "'model.moe={experts: 4, top_k: 2, inner: 16}' train.micro_batch=1"
# The rounding of one logit to bf16, which the mean over a batch stays well within.
ONE_ROUNDING = 2**-9 * np.log(256)


@pytest.mark.parametrize(
    ("recipe", "ranks", "layout"),
    [
        ("model.tie_embeddings=true train.stream_precision=fp32", 6, "parallel.tensor=[2,1]"),
        ("model.residual=keel optimizer.kind=muon", 4, "parallel.pipeline=2 parallel.tensor=1 parallel.vocab=true"),
        (
            "model.residual=moda model.widths=null model.layers=17 data.documents=true data.eos=122",
            4,
            "parallel.pipeline=2 parallel.tensor=2",
        ),
        ("model.residual=mhc train.stream_precision=bf16", 2, "parallel.pipeline=2"),
        (MOE, 4, "parallel.tensor=2 parallel.expert=2"),
    ],
)
def test_layouts_follow_one_rank_in_fp32(cinch, recipe, ranks, layout):
    cinch.train(recipe, "output=exact")
    cinch.train(recipe, BF16, layout, ranks=ranks)
    assert saved_plan()["precision"] == "bf16"
    assert column("loss") != column("loss", "exact")
    assert column("loss") == pytest.approx(column("loss", "exact"), abs=ONE_ROUNDING)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "exact"), rel=5e-2)


def test_a_run_resumes_bit_for_bit_and_stays_bf16(cinch):
    cinch.train(BF16, "model.residual=deepnorm output=whole", ranks=2)
    cinch.train(BF16, "model.residual=deepnorm train.stop_after=3", ranks=2)
    cinch.train("model.residual=deepnorm", ranks=2)
    assert history() == history("whole")
    assert "train.precision: was bf16" in cinch.refuse("train tiny.yaml model.residual=deepnorm train.precision=fp32")


@pytest.mark.parametrize(
    "recipe",
    [
        "sliding-ode model.layers=768 model.width=4 optimizer.schedule.warmup=0 optimizer.schedule.decay=4",
        "evidence model.heads=2 model.layers=70 model.width=8 model.residual=keel optimizer.schedule=null"
        " model.scaling.init_std=0.1",
    ],
)
def test_a_deep_model_keeps_its_updates(cinch, recipe):
    Path("text.txt").write_text("the cat sat on the mat, and the dog ran under it\n" * 200)
    short = "data.train=text.txt data.sequence=16 train.batch=4 train.steps=20 train.valid_sequences=8 threads=1"
    losses = {}
    for name, precision in [("exact", ""), ("default", BF16), ("rounded", BF16 + " train.stream_precision=bf16")]:
        cinch.run("train", recipe, short, precision, f"output={name}")
        losses[name] = metrics(name)[-1]["valid_loss"]
    assert abs(losses["default"] - losses["exact"]) < 0.01 < abs(losses["rounded"] - losses["exact"])


def test_the_log_names_the_faster_precision(cinch):
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    cinch.environment["DNNL_MAX_CPU_ISA"] = "ALL"
    assert ("train.precision=bf16 would be faster" in cinch.train("output=auto")) == has_bf16
    assert saved_plan("auto")["precision"] == "fp32"
    cinch.environment["DNNL_MAX_CPU_ISA"] = "AVX2"
    assert "train.precision=fp32 would be faster" in cinch.train(BF16)
