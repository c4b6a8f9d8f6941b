"""Trains a cinch configuration with DistributedDataParallel or FSDP2 on CPU ranks, and writes OUTPUT/metrics.jsonl.

Both are set for speed on a slow link, at any cost in memory; benchmarks/README.md gives the reasons.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.pytorch.config import Config, ConfigError
from benchmarks.pytorch.model import Transformer
from benchmarks.pytorch.ranks import CPU, Steps, launch
from benchmarks.pytorch.trainer import accumulate_gradients, make_model, train

# Nothing hides the last bucket's all-reduce, and the default is half of the benchmark's model.
BUCKET_MIB = 2


def compile_by_layer(model: Transformer) -> None:
    """One graph would release no gradient before the end of the backward pass. The hooks stay outside the graphs."""
    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.recompile_limit = len(model.model.layers) + 1  # each has a width of its own
    for module, method in (*((layer, "forward") for layer in model.model.layers), (model, "losses")):
        setattr(module, method, torch.compile(getattr(module, method), fullgraph=True, dynamic=False))


def own_part(batch: Tensor) -> Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def mean_over_ranks(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    total = torch.stack(list(losses.values()))
    dist.all_reduce(total)
    return dict(zip(losses, total / dist.get_world_size(), strict=True))


def train_ddp(config: Config, model: Transformer) -> Steps:
    wrapped = DistributedDataParallel(
        model,
        init_sync=False,  # every rank has drawn the same weights
        forward_sync_buffers=False,
        bucket_cap_mb=BUCKET_MIB,
        gradient_as_bucket_view=True,
        batched_grad_copy=True,
    )

    def accumulate(batch: Tensor) -> dict[str, Tensor]:
        return mean_over_ranks(accumulate_gradients(config, wrapped, CPU, own_part(batch), wrapped.no_sync))

    return train(config, model, accumulate)


@contextlib.contextmanager
def no_sync(root: FSDPModule) -> Iterator[None]:
    """Keeps the whole weights and gradients for the next micro-batch."""
    root.set_requires_gradient_sync(False)
    root.set_reshard_after_backward(False)
    yield
    root.set_requires_gradient_sync(True)
    root.set_reshard_after_backward(True)


def train_fsdp(config: Config, model: Transformer) -> Steps:
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), reshard_after_forward=False)
    # The root, with the embedding, stays in f32, and so does the stream.
    gathered = torch.bfloat16 if config.train.precision == "bf16" else None
    policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layers = [shard(layer, mp_policy=policy) for layer in model.model.layers]
    root = shard(model)

    def accumulate(batch: Tensor) -> dict[str, Tensor]:
        # FSDP's own prefetching relies on streams, which a CPU lacks.
        for unit in (root, *layers):
            unit.unshard(async_op=True)
        return mean_over_ranks(accumulate_gradients(config, model, CPU, own_part(batch), partial(no_sync, root)))

    return train(config, model, accumulate, lambda norm: norm.full_tensor())


def train_replica(config: Config, args: argparse.Namespace) -> Steps:
    model = make_model(config, CPU)
    if args.compile:
        compile_by_layer(model)
    return (train_fsdp if args.fsdp else train_ddp)(config, model)


def check(config: Config, ranks: int) -> None:
    if config.model.moe or config.model.residual.kind != "pre_ln":
        raise ConfigError("replicas support only model.residual: pre_ln, without model.moe")
    if ranks < 1 or config.train.batch % (ranks * config.train.micro_batch):
        raise ConfigError("--ranks times train.micro_batch must divide train.batch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights, gradients and optimizer state")
    sys.exit(launch(parser, check, train_replica))
