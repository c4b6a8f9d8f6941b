"""Compares the step time that the planner predicts with the real one, for two ranks on a 2 Gbit/s link."""

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness.cpu_arguments import add_only_option, parse_workload, pin_to_cores, refuse_layout
from benchmarks.harness.cpu_report import Target, print_predicted_times, print_workload
from benchmarks.harness.cpu_timing import Run, alternate
from benchmarks.harness.layouts import Layout, measure_machine, replicas, run_layout, tensor_group
from benchmarks.harness.link import SLOW, require_link
from benchmarks.harness.programs import CONFIGS, Failure, Programs

WORKLOAD = CONFIGS / "cpu-link.yaml"
CORES = 2
TARGET = Target(0.9, 1.1)
LAYOUTS = {
    "replicas": replicas(CORES),
    "unsharded-optimizer": replicas(CORES, "parallel.shard_optimizer=false"),
    "sharded-weights": replicas(CORES, shard_weights=CORES),
    "1f1b": Layout(CORES, (f"parallel.pipeline={CORES}", "parallel.schedule=1f1b", "parallel.vocab=false")),
    "spread-vocab": Layout(
        CORES, (f"parallel.pipeline={CORES}", "parallel.schedule=zero_bubble", "parallel.vocab=true")
    ),
    "tensor": tensor_group(CORES),
}


def measure(args: argparse.Namespace, cores: list[int], machine: Path) -> dict[str, list[Run]]:
    programs = Programs(args.cinch, args.config, args.overrides, "cpu", 1)
    if not machine.exists():
        measure_machine(programs, cores, machine, SLOW)
    jobs = {
        name: partial(run_layout, programs, replace(LAYOUTS[name], link=SLOW), cores, f"parallel.machine={machine}")
        for name in args.only
    }
    return alternate(jobs, args.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_only_option(parser, LAYOUTS)
    parser.add_argument(
        "--machine", type=Path, metavar="FILE.json", help="used if it exists, or else measured and kept"
    )
    args = parse_workload(parser, WORKLOAD, rounds=2)
    refuse_layout(parser, args)
    require_link(parser)
    cores = pin_to_cores(parser, CORES)
    try:
        with tempfile.TemporaryDirectory(prefix="cinch-machine-") as scratch:
            results = measure(args, cores, args.machine or Path(scratch) / "machine.json")
        print_workload(args, cores)
        print_predicted_times(results, TARGET, args.with_targets)
    except (Failure, OSError) as error:
        print(f"forecast: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
