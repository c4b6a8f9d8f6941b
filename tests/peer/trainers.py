"""A small configuration, the trainers that run it, and how closely they must agree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import BINARY
from safetensors.numpy import load_file, save_file

from benchmarks.pytorch import trainer

ROOT = Path(__file__).resolve().parents[2]
PIPELINE = (sys.executable, "-m", "benchmarks.pytorch.pipeline")
REPLICAS = (sys.executable, "-m", "benchmarks.pytorch.replicas")

LOSS_ERROR = 2e-5
NORM_ERROR = 1e-4  # relative
LR_ERROR = 1e-6  # relative
UPDATE_ERROR = 2e-3  # relative to how far training moved the tensor

VOCAB, SEQUENCE, STEPS, BATCH = 67, 20, 6, 4
DESIGNS = ["sandwich", "lns", "deepnorm", "keel", "moda", "hc", "mhc", "block_attnres", "full_attnres"]
STAND_STILL = ("train.steps=1", "optimizer.lr=0", "optimizer.schedule=null")  # leaves the initial weights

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
    # Adam's first update is the gradient's sign, which rounding can flip. So that step's learning rate is 0.
    "optimizer": {"kind": "adamw", "lr": 0.01, "schedule": {"kind": "constant", "warmup": 1}},
    "device": "cpu",
    "threads": 1,
}


def run(*command):
    words, environment = [str(word) for word in command], os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300, check=False)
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
    run(BINARY, "train", config, f"output={output}", *overrides)
    run(BINARY, "export", output, weights)
    return weights


def train_pytorch(config, output, *overrides):
    """Returns the file of final weights."""
    weights = output.with_suffix(".safetensors")
    # In this process, since importing PyTorch takes far longer than the training.
    assert trainer.main([str(config), *overrides, f"--output={output}", f"--save={weights}", "--threads=1"]) == 0
    return weights


def randomise_routing(file):
    """At their symmetric start, routes hide a transposed mix and get no gradient. Norm weights of 1 hide a swap."""
    weights, random = load_file(file), np.random.default_rng(0)
    for name, weight in sorted(weights.items()):
        if any(part in name for part in (".hc.", ".mhc.", ".depth.", "norm.")):
            kept = 0.1 if name.endswith("mhc.bias") else 1  # a bias of 8 saturates its sigmoid
            weights[name] = kept * weight + random.normal(0, 0.25, weight.shape).astype(np.float32)
    save_file(weights, file)


def metric(output, key):
    return [json.loads(line)[key] for line in (output / "metrics.jsonl").read_text().splitlines()]


def assert_same_metrics(ours, theirs):
    assert metric(ours, "step") == metric(theirs, "step") == list(range(1, STEPS + 1))
    assert metric(ours, "lr") == pytest.approx(metric(theirs, "lr"), rel=LR_ERROR)
    assert metric(ours, "loss") == pytest.approx(metric(theirs, "loss"), abs=LOSS_ERROR)
    assert metric(ours, "grad_norm") == pytest.approx(metric(theirs, "grad_norm"), rel=NORM_ERROR)


def assert_same_updates(start, ours, theirs):
    """Takes three files of weights."""
    got, wanted = load_file(ours), load_file(theirs)
    assert {name: weight.shape for name, weight in got.items()} == {name: w.shape for name, w in wanted.items()}
    for name, initial in load_file(start).items():
        error, update = np.linalg.norm(got[name] - wanted[name]), np.linalg.norm(wanted[name] - initial)
        assert error <= UPDATE_ERROR * update, f"{name} is off by {error:.3g}; training moved it by {update:.3g}"
