"""A small configuration, the trainers that run it, and how closely they must agree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
CINCH = os.environ.get("CINCH", ROOT / "build" / "cinch")
TRAINER = ROOT / "benchmarks" / "torch_trainer.py"
PIPELINE = ROOT / "benchmarks" / "torch_pipeline.py"

LOSS_ERROR = 2e-5
NORM_ERROR = 1e-4  # relative
RATE_ERROR = 1e-6  # relative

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


def assert_same_metrics(ours, theirs):
    assert metric(ours, "step") == metric(theirs, "step") == list(range(1, STEPS + 1))
    assert metric(ours, "lr") == pytest.approx(metric(theirs, "lr"), rel=RATE_ERROR)
    assert metric(ours, "loss") == pytest.approx(metric(theirs, "loss"), abs=LOSS_ERROR)
    assert metric(ours, "grad_norm") == pytest.approx(metric(theirs, "grad_norm"), rel=NORM_ERROR)
