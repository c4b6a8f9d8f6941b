"""Trains a cinch configuration in PyTorch, in one process, and writes OUTPUT/metrics.jsonl."""

import argparse
import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from benchmarks.pytorch.config import Config, ConfigError, Optimizer, load_config
from benchmarks.pytorch.mode import add_mode_arguments, set_mode
from benchmarks.pytorch.model import HubModel, Transformer, role_of


def learning_rate(config: Optimizer, finished: int, steps: int) -> float:
    """The base learning rate of the step that follows `finished` steps."""
    schedule = config.schedule
    t = max(finished, schedule.warmup)
    lr = config.lr
    if schedule.kind == "power" and t > 0:
        lr = min(lr, schedule.a * (t * schedule.c) ** schedule.b)
    elif schedule.kind == "cosine":
        progress = (t - schedule.warmup) / max(steps - schedule.warmup, 1)
        lr *= schedule.final_ratio + (1 - schedule.final_ratio) * (1 + math.cos(math.pi * progress)) / 2
    elif schedule.kind == "wsd" and t > steps - schedule.decay:
        lr *= schedule.final_ratio + (1 - schedule.final_ratio) * (steps - t) / max(schedule.decay, 1)
    return lr * finished / schedule.warmup if finished < schedule.warmup else lr


def make_optimizer(model: nn.Module, config: Optimizer) -> torch.optim.Optimizer:
    """Each group's `lr_mult` is its multiple of the base learning rate."""
    grouped = defaultdict(list)
    for name, parameter in model.named_parameters():
        role = role_of(name)
        lr_mult = 1 / model.config.scaling.width_mult if role == "hidden" else 1.0
        decay = 0.0 if role == "undecayed" or (role == "on_request" and not config.decay_norms) else config.weight_decay
        grouped[lr_mult, decay].append(parameter)
    groups = [{"params": group, "lr_mult": mult, "weight_decay": decay} for (mult, decay), group in grouped.items()]
    if config.kind == "sgd":
        return torch.optim.SGD(groups, config.lr, momentum=config.momentum, nesterov=config.nesterov, fused=True)
    return torch.optim.AdamW(groups, config.lr, betas=tuple(config.betas), eps=config.eps, fused=True)


def load_weights(model: Transformer, path: str) -> None:
    stored, wanted = load_file(path), model.named_weights()
    if stored.keys() != wanted.keys():
        raise ConfigError(f"{path} has missing or extra tensors: {', '.join(sorted(stored.keys() ^ wanted.keys()))}")
    for name, weight in wanted.items():
        if stored[name].shape != weight.shape:
            raise ConfigError(f"{path}: {name} is {list(stored[name].shape)}, expected {list(weight.shape)}")
        weight.copy_(stored[name])


def save_weights(model: Transformer, path: Path) -> None:
    # safetensors refuses views that share a fused matrix.
    save_file({name: weight.to("cpu", copy=True) for name, weight in model.named_weights().items()}, path)


class Batches:
    """Unshuffled sequences from a token file; each shares its last token with the next."""

    def __init__(self, config: Config) -> None:
        self.tokens = np.load(config.data.train, mmap_mode="r")
        self.length = config.data.sequence
        self.batch = config.train.batch
        self.sequences = (len(self.tokens) - 1) // self.length
        if self.sequences < 1:
            raise ConfigError(f"{config.data.train} is shorter than one sequence")

    def after(self, finished: int) -> Tensor:
        """[batch, length + 1] tokens for the step that follows `finished` steps."""
        starts = (finished * self.batch + np.arange(self.batch)) % self.sequences * self.length
        return torch.from_numpy(self.tokens[starts[:, None] + np.arange(self.length + 1)].astype(np.int64))


def make_model(config: Config, device: torch.device) -> Transformer:
    torch.manual_seed(config.train.seed)
    with device:  # drawing billions of weights on the CPU would take longer than the benchmark
        model = Transformer(config.model, config.data.sequence)
    if config.model.init_from:
        load_weights(model, config.model.init_from)
    return model


def autocast(config: Config, device: torch.device) -> torch.autocast:
    bf16 = config.train.precision == "bf16" or (config.train.precision == "auto" and device.type == "cuda")
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)


def accumulate_gradients(
    config: Config,
    model: nn.Module,
    device: torch.device,
    batch: Tensor,
    no_sync: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> dict[str, Tensor]:
    """Runs the micro-batches forward and backward, all but the last under `no_sync`. Returns their mean losses."""
    micro_batches = batch.to(device).split(config.train.micro_batch)
    fraction = 1 / len(micro_batches)
    means: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=device))
    for tokens in micro_batches:
        with nullcontext() if tokens is micro_batches[-1] else no_sync():
            with autocast(config, device):
                losses = model(tokens)
            objective = losses["loss"]
            if config.model.moe:
                objective = objective + config.model.moe.aux_weight * losses["aux_loss"]
            if config.model.z_loss:
                objective = objective + config.model.z_loss * losses["z_loss"]
            (objective * fraction).backward()
        for name, loss in losses.items():
            means[name].add_(loss.detach(), alpha=fraction)
    return means


def train(
    config: Config,
    model: Transformer | HubModel,
    accumulate: Callable[[Tensor], dict[str, Tensor]],
    global_norm: Callable[[Tensor], Tensor] = lambda norm: norm,
) -> Iterator[dict[str, float]]:
    """Yields each step's metrics. `accumulate` takes a batch, leaves its gradients and returns its losses."""
    batches = Batches(config)
    parameters = list(model.parameters())
    optimizer = make_optimizer(model, config.optimizer)
    for finished in range(config.train.steps):
        start = time.perf_counter()
        lr = learning_rate(config.optimizer, finished, config.train.steps)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_mult"]
        losses = accumulate(batches.after(finished))
        norm = global_norm(torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters], foreach=True))
        if config.optimizer.clip:
            torch.nn.utils.clip_grads_with_norm_(parameters, config.optimizer.clip, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        model.balance_experts()
        # item() waits for the device, so the clock is read after it.
        figures = {name: value.item() for name, value in (losses | {"grad_norm": norm}).items()}
        yield {"step": finished + 1, **figures, "lr": lr, "step_seconds": time.perf_counter() - start}


def write_metrics(steps: Iterator[dict[str, float]], output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    with (output / "metrics.jsonl").open("w") as metrics:
        for row in steps:
            print(json.dumps(row), file=metrics, flush=True)


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a cinch configuration; model.widths must be a list or absent")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--output", type=Path, required=True, help="directory for metrics.jsonl")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    add_mode_arguments(parser)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_arguments(parser)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--transformers", metavar="FOLDER", help="train this Hugging Face model in its place")
    weights.add_argument("--save", type=Path, metavar="FILE.safetensors", help="write the final weights")
    parser.add_argument("--threads", type=int, help="CPU threads (default: PyTorch's choice)")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_intermixed_args(arguments)

    set_mode(args)
    if args.threads:
        torch.set_num_threads(args.threads)
    try:
        config, device = load_config(args.config, args.overrides), torch.device(args.device)
        model = (
            HubModel(config.model, args.transformers).to(device) if args.transformers else make_model(config, device)
        )
        if args.compile:
            model.compile(fullgraph=not args.transformers, dynamic=False)
        write_metrics(train(config, model, partial(accumulate_gradients, config, model, device)), args.output)
    except (ConfigError, FileNotFoundError) as error:
        print(f"torch_trainer: {error}", file=sys.stderr)
        return 2
    if args.save and isinstance(model, Transformer):
        save_weights(model, args.save)
    return 0


if __name__ == "__main__":
    sys.exit(main())
