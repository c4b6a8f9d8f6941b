"""Runs cinch and `transformers` side by side."""

import json
import os
import subprocess

import numpy as np
import torch
from harness import BINARY
from trainers import ROOT
from transformers import AutoModelForCausalLM

LOGIT_ERROR = 1e-4
SEQUENCE, SEQUENCES = 48, 3
NEW_TOKENS = 16


def cinch(*words, ranks=1):
    command = [str(BINARY), *map(str, words)]
    if ranks > 1:
        launch = 'source "$0" && exec mpirun -n "$@"'
        command = ["bash", "-c", launch, str(ROOT / "scripts" / "mpi-environment"), str(ranks), *command]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMPI_MCA_mpi_yield_when_idle": "1"}
    result = subprocess.run(command, capture_output=True, timeout=900, check=False, env=environment)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def load(folder, remote=False):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=remote, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def sequences_of(ids, length=SEQUENCE):
    """As cinch cuts them, each with the token after it."""
    return torch.tensor(np.asarray(ids, np.int64)).unfold(0, length + 1, length)


@torch.no_grad()
def assert_same_logits(stored, model, directory):
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=SEQUENCES * SEQUENCE + 1, dtype=np.uint16)
    np.save(directory / "ids.npy", ids)
    cinch("eval", stored, directory / "ids.npy", f"data.sequence={SEQUENCE}", "--logits", directory / "logits.npy")
    theirs = model(sequences_of(ids)[:, :-1]).logits.numpy()
    ours = np.load(directory / "logits.npy").reshape(theirs.shape)
    print(f"largest difference {np.abs(ours - theirs).max():.1e}, among logits up to {np.abs(ours).max():.1f}")
    assert ours.std() > 0.3
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=LOGIT_ERROR)


def greedy(stored, prompt):
    output = cinch("generate", stored, "--prompt", prompt, "--temperature=0", f"--tokens={NEW_TOKENS}", "--json")
    return json.loads(output)["ids"]
