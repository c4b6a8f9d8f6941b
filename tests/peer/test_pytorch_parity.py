"""cinch against the PyTorch trainer in benchmarks/, from the same weights, on what the golden cases leave out.

Run with `benchmarks/python -m pytest tests/peer`. $CINCH names the binary (default: build/cinch).
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[2]
CINCH = os.environ.get("CINCH", ROOT / "build" / "cinch")
TRAINER = ROOT / "benchmarks" / "torch_trainer.py"

LOSS_ERROR = 2e-5
NORM_ERROR = 1e-4  # relative
RATE_ERROR = 1e-6  # relative
UPDATE_ERROR = 2e-3  # relative to how far training moved the tensor

VOCAB, SEQUENCE, STEPS, BATCH = 67, 20, 6, 4

# The initial weights are large, so that attention is far from uniform and every part of the model moves the loss.
BASE = {
    "model": {
        "vocab": VOCAB,
        "width": 32,
        "layers": 4,
        "heads": 4,
        "widths": [48, 16, 24, 40],
        "scaling": {"kind": "mup", "init_std": 0.4, "width_mult": 2, "embedding_mult": 3, "residual_mult": 0.6},
    },
    "data": {"train": "tokens.npy", "sequence": SEQUENCE, "shuffle": False},
    "train": {"steps": STEPS, "batch": BATCH, "micro_batch": 2, "precision": "fp32"},
    # Adam's first update is the gradient's sign, which rounding can flip. The warm-up gives that step rate 0.
    "optimizer": {"kind": "adamw", "lr": 0.01, "schedule": {"kind": "constant", "warmup": 1}},
    "device": "cpu",
    "threads": 1,
}
STANDARD = {"kind": "standard", "init_std": 0.2}
DIAMOND = [16, 40, 24, 16]

# What each case changes in BASE, by section.
CASES = {
    "defaults": {},
    "project_all": {"model": {"expand": "project_all"}},
    "project_wide_head": {"model": {"expand": "project", "widths": DIAMOND}},
    "project_all_wide_head": {"model": {"expand": "project_all", "widths": DIAMOND}},
    "zero_diamond": {"model": {"expand": "zero", "widths": DIAMOND}},
    "zero_head_carries_embedding": {"model": {"expand": "zero", "widths": [8, 24, 8, 16]}},
    "carry_zigzag": {"model": {"layers": 6, "widths": [40, 8, 24, 16, 48, 24]}},
    "tied_embeddings": {"model": {"tie_embeddings": True}},
    "grouped_query_head_size_6": {"model": {"kv_heads": 2, "widths": [24, 40, 8, 24]}},
    "one_kv_head": {"model": {"kv_heads": 1}},
    "standard_scaling": {"model": {"scaling": STANDARD}},
    "mlp_inner_ties_to_even": {"model": {"mlp_inner": 42}},  # 31.5 and 52.5 at widths 24 and 40
    "mlp_ratio_eps_theta": {"model": {"mlp_ratio": 2.5, "norm_eps": 0.01, "rope_theta": 50}},
    "sgd_unclipped_no_warmup": {"optimizer": {"kind": "sgd", "lr": 0.05, "clip": 0, "schedule": {"kind": "constant"}}},
    "sgd_momentum": {"optimizer": {"kind": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}},
    "constant_warmup": {"optimizer": {"schedule": {"kind": "constant", "warmup": 3}}},
    "cosine_default_ratio": {"optimizer": {"schedule": {"kind": "cosine", "warmup": 1}}},
    "wsd": {"optimizer": {"schedule": {"kind": "wsd", "warmup": 2, "decay": 3}}},
    "wsd_final_ratio": {"optimizer": {"schedule": {"kind": "wsd", "warmup": 1, "decay": 4, "final_ratio": 0.25}}},
}


def run(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr


def write_config(directory, changes):
    tokens = np.random.default_rng(0).integers(VOCAB, size=STEPS * BATCH * SEQUENCE + 1, dtype=np.uint16)
    np.save(directory / "tokens.npy", tokens)
    path = directory / "config.yaml"
    path.write_text(json.dumps(BASE | {section: BASE[section] | values for section, values in changes.items()}))
    return path


def train_cinch(config, output, *overrides):
    """Returns the file of final weights."""
    weights = output.with_suffix(".safetensors")
    run(CINCH, "train", config, f"output={output}", *overrides)
    run(CINCH, "export", output, weights)
    return weights


def train_pytorch(config, output, *overrides):
    """Returns the file of final weights."""
    weights = output.with_suffix(".safetensors")
    run(sys.executable, TRAINER, config, *overrides, f"--output={output}", f"--save={weights}", "--threads=1")
    return weights


def metric(output, key):
    return [json.loads(line)[key] for line in (output / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_cinch_matches_pytorch(changes, tmp_path):
    config = write_config(tmp_path, changes)
    ours, theirs = tmp_path / "cinch", tmp_path / "pytorch"
    start = train_cinch(config, tmp_path / "start", "train.steps=1", "optimizer.lr=0", "optimizer.schedule=null")
    got = load_file(train_cinch(config, ours, f"model.init_from={start}"))
    wanted = load_file(train_pytorch(config, theirs, f"model.init_from={start}"))

    assert metric(ours, "step") == metric(theirs, "step") == list(range(1, STEPS + 1))
    assert metric(ours, "lr") == pytest.approx(metric(theirs, "lr"), rel=RATE_ERROR)
    assert metric(ours, "loss") == pytest.approx(metric(theirs, "loss"), abs=LOSS_ERROR)
    assert metric(ours, "grad_norm") == pytest.approx(metric(theirs, "grad_norm"), rel=NORM_ERROR)

    assert {name: weight.shape for name, weight in got.items()} == {name: w.shape for name, w in wanted.items()}
    for name, initial in load_file(start).items():
        error, update = np.linalg.norm(got[name] - wanted[name]), np.linalg.norm(wanted[name] - initial)
        assert error <= UPDATE_ERROR * update, f"{name} is off by {error:.3g}; training moved it by {update:.3g}"
