"""Writes the tokens, initial weights and expected steps of tests/data/golden with the PyTorch trainer alone.

benchmarks/python --only-pytorch -m tests.peer.write_golden
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.pytorch.config import load_config
from benchmarks.pytorch.trainer import accumulate_gradients, make_model, save_weights, train

GOLDEN = Path(__file__).resolve().parents[1] / "data" / "golden"
CPU = torch.device("cpu")


def write_tokens():
    """Each is a small step from the last, so that there is something to learn."""
    config = load_config(GOLDEN / "bowtie.yaml")
    count = config.train.steps * config.train.batch * config.data.sequence + 1
    steps = np.random.default_rng(0).integers(1, 5, count)
    np.save(config.data.train, (steps.cumsum() % config.model.vocab).astype(np.uint8))


def write_case(path):
    config = load_config(path, ["model.init_from=null"])
    model = make_model(config, CPU)
    # Norm weights and a design's own parameters start symmetric, which would hide a swap or a transposition.
    for name, weight in model.named_weights().items():
        if weight.ndim == 1 or "hc." in name or ".depth" in name:
            kept = 0.1 if name.endswith("mhc.bias") else 1  # A bias of 8 saturates its sigmoid.
            weight.detach().mul_(kept).add_(torch.randn_like(weight), alpha=0.25)
    save_weights(model, path.with_suffix(".safetensors"))
    with path.with_suffix(".jsonl").open("w") as file:
        for step in train(config, model, partial(accumulate_gradients, config, model, CPU)):
            del step["step_seconds"]
            print(json.dumps(step), file=file)


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_tokens()
    for case in sorted(GOLDEN.glob("*.yaml")):
        write_case(case)
