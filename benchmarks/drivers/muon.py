"""Times what Muon adds to AdamW's step on two CPU cores: on one rank with both or with one, and on two replicas."""

import argparse
import os
import shlex
import sys
from functools import partial

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores
from benchmarks.harness.cpu_report import (
    SECONDS_HEADING,
    Target,
    print_ratios,
    print_table,
    print_workload,
    seconds_cell,
)
from benchmarks.harness.cpu_timing import Run, alternate, median_seconds, run_to_end
from benchmarks.harness.layouts import replicas
from benchmarks.harness.programs import CINCH, CONFIGS, Failure, Programs

WORKLOAD = CONFIGS / "cpu-bowtie.yaml"
CORES = 2
COST_TARGET, REPLICA_TARGET = Target(most=0.3), Target(most=0.15)
THREADS, ALONE, REPLICAS = "1 rank of 2 threads", "1 rank of 1 thread", "2 replicas of 1 thread"
LAYOUTS = {THREADS: (1, 2), ALONE: (1, 1), REPLICAS: (2, 1)}  # ranks and threads
KINDS = ("adamw", "muon")


def run(programs: Programs, kind: str, ranks: int, threads: int) -> list[Run]:
    """Every rank gets the workload's whole batch, so that only its shard of the update differs."""
    launcher = [*shlex.split(os.environ.get("CINCH_MPIRUN", "mpirun")), "-n", str(ranks)] if ranks > 1 else []
    batch = programs.plan["micro_batch"] * programs.plan["micro_batches"] * ranks
    keys = replicas(ranks, f"optimizer.kind={kind}", f"train.batch={batch}").settings
    return [run_to_end(lambda out: launcher + programs.command(CINCH, out, *keys, threads=threads), dict(os.environ))]


def measure(args: argparse.Namespace) -> dict[str, list[Run]]:
    programs = Programs(args.cinch, args.config, args.overrides, "cpu", CORES)
    jobs = {
        f"{layout}, {kind}": partial(run, programs, kind, *sizes) for layout, sizes in LAYOUTS.items() for kind in KINDS
    }
    return alternate(jobs, args.rounds)


def print_report(runs: dict[str, list[Run]], judged: bool) -> None:
    rows, added = [], {}
    for layout in LAYOUTS:
        adamw, muon = (runs[f"{layout}, {kind}"] for kind in KINDS)
        seconds = median_seconds(muon) - median_seconds(adamw)
        added[layout] = seconds / median_seconds(adamw)
        rows.append([layout, seconds_cell(adamw), seconds_cell(muon), f"{seconds:.3f}"])
    print(f"\n{SECONDS_HEADING}. Each replica has the whole batch.")
    print_table(["Layout", "AdamW", "Muon", "Added"], rows)
    print_ratios(
        [
            (f"Added, over AdamW's step: {layout}", fraction, REPLICA_TARGET if layout == REPLICAS else COST_TARGET)
            for layout, fraction in added.items()
        ],
        judged,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    args = parse_workload(parser, WORKLOAD, rounds=2)
    if any(word.startswith(("optimizer.kind", "parallel")) for word in args.overrides):
        parser.error("optimizer.kind and the layout are set by the benchmark")
    cores = pin_to_cores(parser, CORES)
    try:
        runs = measure(args)
    except (Failure, OSError) as error:
        print(f"muon: {error}", file=sys.stderr)
        return 1
    print_workload(args, cores)
    print_report(runs, args.with_targets)
    return 0


if __name__ == "__main__":
    sys.exit(main())
