"""Compares a rank's peak memory under sharded weights with that of a plain replica, on four ranks."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores, refuse_layout
from benchmarks.harness.cpu_report import Target, print_ratios, print_table, print_workload
from benchmarks.harness.cpu_timing import required
from benchmarks.harness.layouts import Layout, launched, replicas
from benchmarks.harness.lockstep import ENDLESS
from benchmarks.harness.programs import CINCH, CONFIGS, Failure, Json, Programs, read_steps

WORKLOAD = CONFIGS / "cpu-500m-short.yaml"
CORES, RANKS = 2, 4
STEPS = 2  # the second is the first to start from an update
POLL_SECONDS = 0.1
TARGET = Target(most=0.6)
PLAIN, SHARDED = "Plain replicas", "Sharded weights"
LAYOUTS = {PLAIN: replicas(RANKS), SHARDED: replicas(RANKS, shard_weights=RANKS)}
PEAK, TENSORS = "peak_memory_bytes", "tensor_memory_bytes"


def first_steps(programs: Programs, layout: Layout, cores: list[int]) -> list[Json]:
    """Ends the job from outside, since one that finishes writes a checkpoint. mpirun leaves it no time for that."""
    with tempfile.TemporaryDirectory(prefix="cinch-benchmark-") as scratch:
        output, log = Path(scratch) / "run", Path(scratch) / "log"
        command = launched(programs.command(CINCH, output, *layout.settings, ENDLESS), layout, cores)
        with (
            log.open("w") as file,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file) as job,
        ):
            try:
                while len(steps := read_steps(output)) < STEPS:
                    if job.poll() is not None:
                        raise Failure(f"cinch exited with status {job.returncode}:\n{log.read_text()[-4000:]}")
                    time.sleep(POLL_SECONDS)
            finally:
                job.terminate()
        return steps


def measure(programs: Programs, layout: Layout, cores: list[int], rounds: int) -> dict[str, int]:
    steps = [step for _ in range(rounds) for step in first_steps(programs, layout, cores)]
    return {key: max(required(step, key) for step in steps) for key in (PEAK, TENSORS)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    args = parse_workload(parser, WORKLOAD, rounds=1)
    refuse_layout(parser, args)
    cores = pin_to_cores(parser, CORES)
    try:
        programs = Programs(args.cinch, args.config, args.overrides, "cpu", 1)
        sizes = {name: measure(programs, layout, cores, args.rounds) for name, layout in LAYOUTS.items()}
    except (Failure, OSError) as error:
        print(f"sharded-memory: {error}", file=sys.stderr)
        return 1
    print_workload(args, cores)
    rows = [[name, *(f"{size / 2**20:,.0f}" for size in row.values())] for name, row in sizes.items()]
    print_table(["The largest of four ranks", "Peak resident MiB", "Its tensors"], rows)
    ratio = sizes[SHARDED][PEAK] / sizes[PLAIN][PEAK]
    print_ratios([("Peak memory of sharded weights over plain replicas", ratio, TARGET)], args.with_targets)
    return 0


if __name__ == "__main__":
    sys.exit(main())
