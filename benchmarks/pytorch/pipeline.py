"""Trains a cinch configuration with torch.distributed.pipelining on CPU ranks, and writes OUTPUT/metrics.jsonl.

The stages hold equal layer counts, run 1F1B and pass on the whole carried stream. Each is one thread on one core.
"""

import argparse
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from benchmarks.pytorch.config import Config, ConfigError
from benchmarks.pytorch.model import cross_entropy
from benchmarks.pytorch.ranks import CPU, Steps, launch
from benchmarks.pytorch.trainer import autocast, make_model, train
from tools.convert.pytorch.cinch_designs import Stream
from tools.convert.pytorch.cinch_layers import Context
from tools.convert.pytorch.cinch_model import PROJECTING


class Stage(nn.Module):
    """Strips a whole model, whose initial weights are thus those of one process, down to one rank's part."""

    def __init__(self, run: Config, rank: int, ranks: int) -> None:
        super().__init__()
        model, config = make_model(run, CPU), run.model
        self.run = run
        start, end = (config.layers * index // ranks for index in (rank, rank + 1))
        self.model = model
        self.first, self.last = rank == 0, rank == ranks - 1
        self.live_width = [config.width, *config.widths][start]
        decoder = model.model
        decoder.layers = decoder.layers[start:end]
        if not self.first:
            del decoder.embed_tokens
        if not self.last:
            del decoder.norm, decoder.expand, model.lm_head

    def forward(self, x: Tensor) -> Tensor:
        """Takes tokens or the stream, and returns the stream or logits."""
        with autocast(self.run, CPU):
            stream = self.model.embed(x) if self.first else Stream(x)
            stream.resize(self.live_width)
            stream, _ = self.model.model.run_layers(stream, Context())
            if self.last:
                return self.model.logits(stream)
        return (
            stream.x if self.model.config.expand in PROJECTING else torch.cat((stream.x, *reversed(stream.tails)), -1)
        )


def norm_over_ranks(norm: Tensor) -> Tensor:
    square = norm.square()
    dist.all_reduce(square)
    return square.sqrt()


def train_stage(config: Config, args: argparse.Namespace) -> Steps:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    stage = Stage(config, rank, ranks)
    if args.compile:
        stage.compile(fullgraph=True, dynamic=False)
    count = config.train.batch // config.train.micro_batch
    schedule = Schedule1F1B(
        PipelineStage(stage, rank, ranks, CPU),
        count,
        loss_fn=lambda logits, targets: cross_entropy(logits.float(), targets) / count,
        scale_grads=False,
    )

    def accumulate(tokens: Tensor) -> dict[str, Tensor]:
        losses: list[Tensor] = []
        inputs = [tokens[:, :-1].contiguous()] if stage.first else []
        targets = tokens[:, 1:].contiguous() if stage.last else None
        schedule.step(*inputs, target=targets, losses=losses, return_outputs=False)
        return {"loss": torch.stack(losses).detach().double().sum()} if stage.last else {}

    return train(config, stage.model, accumulate, norm_over_ranks)


def check(config: Config, ranks: int) -> None:
    if config.model.moe or config.model.tie_embeddings or config.model.z_loss:
        raise ConfigError("unsupported in a pipeline: model.moe, model.tie_embeddings and model.z_loss")
    if config.model.residual.kind != "pre_ln":
        raise ConfigError("a pipeline supports only model.residual: pre_ln")
    most = min(config.model.layers, config.train.batch // config.train.micro_batch)
    if not 2 <= ranks <= most:
        raise ConfigError(f"--ranks must be at least 2, and at most {most}: the fewer of layers and micro-batches")


if __name__ == "__main__":
    sys.exit(launch(argparse.ArgumentParser(description=__doc__), check, train_stage))
