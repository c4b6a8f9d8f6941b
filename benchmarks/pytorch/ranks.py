"""Starts the ranks of a distributed PyTorch trainer: one thread on one core each, joined by gloo."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.pytorch.config import Config, ConfigError, load_config
from benchmarks.pytorch.mode import set_mode
from benchmarks.pytorch.trainer import Batches, add_workload_arguments, write_metrics

CPU = torch.device("cpu")

Steps = Iterator[dict[str, float]]
Trainer = Callable[[Config, argparse.Namespace], Steps]


def run_rank(rank: int, trainer: Trainer, config: Config, args: argparse.Namespace, store: Path) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    torch.set_num_threads(1)
    set_mode(args)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=args.ranks)
    steps = trainer(config, args)
    if rank == args.ranks - 1:
        write_metrics(steps, args.output)
    else:
        list(steps)
    dist.destroy_process_group()


def launch(parser: argparse.ArgumentParser, check: Callable[[Config, int], None], trainer: Trainer) -> int:
    """Runs `trainer` on each rank, and keeps the last one's metrics. `check` is given the number of ranks."""
    add_workload_arguments(parser)
    parser.add_argument("--ranks", type=int, default=2, help="processes (default: 2)")
    args = parser.parse_intermixed_args()
    try:
        config = load_config(args.config, args.overrides)
        check(config, args.ranks)
        Batches(config)  # a fault in the data is then reported once, not by every rank
    except (ConfigError, FileNotFoundError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="cinch-ranks-") as scratch:
        torch.multiprocessing.spawn(run_rank, (trainer, config, args, Path(scratch) / "store"), args.ranks)
    return 0
