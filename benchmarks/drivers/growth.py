"""Makes the sequence, the layers, the vocabulary and the ranks each ten times as large, and sees what else grows."""

import argparse
import sys
from functools import partial

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores
from benchmarks.harness.cpu_report import print_table, print_workload
from benchmarks.harness.cpu_timing import Run, alternate, execute, median_seconds, work_of_step
from benchmarks.harness.layouts import Layout, replicas, run_layout
from benchmarks.harness.programs import CINCH, CONFIGS, Failure, Programs, environment_of
from benchmarks.pytorch.config import load_config

WORKLOAD = CONFIGS / "cpu-growth.yaml"
CORES, FACTOR, PLANNED_RANKS = 2, 10, 96
ONE_RANK, TWO_RANKS, MANY_RANKS = "One rank", "Two ranks", "Replicas, on the same cores"


def measures(runs: list[Run]) -> list[float]:
    """FLOPs and seconds of a step, and the largest rank's tensors and resident memory."""
    last = runs[0].steps[-1]
    return [work_of_step(runs[0])[1], median_seconds(runs), last["tensor_memory_bytes"], last["peak_memory_bytes"]]


def training(args: argparse.Namespace, cores: list[int]) -> None:
    programs = Programs(args.cinch, args.config, args.overrides, "cpu", CORES)
    config = load_config(args.config, args.overrides)
    sizes = {
        "data.sequence": config.data.sequence,
        "model.layers": config.model.layers,
        "model.vocab": config.model.vocab,
    }
    layouts = {
        ONE_RANK: Layout(1, threads=CORES),
        TWO_RANKS: replicas(CORES, f"train.batch={CORES * config.train.batch}"),
    }
    layouts |= {f"`{key}`": Layout(1, (f"{key}={FACTOR * size}",), CORES) for key, size in sizes.items()}
    layouts[MANY_RANKS] = replicas(FACTOR * CORES, f"train.batch={FACTOR * CORES * config.train.batch}")
    jobs = {name: partial(run_layout, programs, layout, cores) for name, layout in layouts.items()}
    results = {name: measures(runs) for name, runs in alternate(jobs, args.rounds).items()}
    alone, pair = results.pop(ONE_RANK), results.pop(TWO_RANKS)
    rows = [
        [
            name,
            *(
                f"{large / small:.2f}"
                for large, small in zip(values, pair if name == MANY_RANKS else alone, strict=True)
            ),
        ]
        for name, values in results.items()
    ]
    print_table(["Ten times the", "FLOPs", "Time", "A rank's tensors", "A rank's resident memory"], rows)


def planning(cinch: str) -> None:
    rows = []
    for ranks in (PLANNED_RANKS, FACTOR * PLANNED_RANKS):
        usage = execute([cinch, "plan", "2b", "--gpu", "h100", "--ranks", str(ranks)], environment_of(CINCH))
        rows.append([str(ranks), f"{usage.seconds:.2f}", f"{usage.peak_bytes / 2**20:.0f}"])
    print_table(["Planning `2b` for so many GPUs", "Seconds", "Peak MiB"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    args = parse_workload(parser, WORKLOAD, rounds=2)
    cores = pin_to_cores(parser, CORES)
    try:
        print_workload(args, cores)
        training(args, cores)
        planning(args.cinch)
    except (Failure, OSError) as error:
        print(f"growth: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
