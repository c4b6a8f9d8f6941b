"""Scores or decodes with `transformers`, and prints the tokens per second, which leave out loading, as JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from benchmarks.pytorch.mode import add_mode_arguments, set_mode
from benchmarks.pytorch.probe import DTYPES

WARM_UP_TOKENS = 8


def score(model: Any, args: argparse.Namespace) -> float:
    tokens = torch.from_numpy(np.load(args.file).astype(np.int64))

    def loss(window: torch.Tensor) -> float:
        logits = model(window[None, :-1], use_cache=False).logits[0]
        return float(F.cross_entropy(logits.float(), window[1:]))

    loss(tokens[:WARM_UP_TOKENS])
    windows = tokens.unfold(0, args.tokens + 1, args.tokens)
    start = time.perf_counter()
    for window in windows:
        loss(window)
    return float(len(windows) * args.tokens / (time.perf_counter() - start))


def decode(model: Any, args: argparse.Namespace) -> float:
    """After the first token, as cinch counts."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [json.loads(line)["prompt"] for line in args.file.read_text().splitlines()]
    times = []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    model.generate(
        **tokenizer(prompts, padding=True, return_tensors="pt"),
        do_sample=False,
        min_new_tokens=args.tokens,
        max_new_tokens=args.tokens,
        logits_processor=[note_time],
    )
    return len(prompts) * (len(times) - 1) / (times[-1] - times[0])


TASKS = {"score": score, "decode": decode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("model", help="a Hugging Face model's folder")
    parser.add_argument("file", type=Path, help="a .npy of tokens to score, or JSON Lines of prompts")
    parser.add_argument("--tokens", type=int, required=True, help="in a scored sequence, or to write for a prompt")
    parser.add_argument("--precision", choices=DTYPES, required=True)
    parser.add_argument("--threads", type=int, required=True)
    add_mode_arguments(parser)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    set_mode(args)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.precision])
    with torch.inference_mode():
        print(json.dumps(TASKS[args.task](model, args)))


if __name__ == "__main__":
    main()
