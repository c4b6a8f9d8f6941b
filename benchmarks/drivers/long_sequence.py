"""Times one long sequence under context and sequence parallelism, on two ranks of one thread."""

import argparse
import sys
from functools import partial

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores, refuse_layout
from benchmarks.harness.cpu_report import (
    SECONDS_HEADING,
    Target,
    print_ratios,
    print_table,
    print_workload,
    seconds_cell,
)
from benchmarks.harness.cpu_timing import alternate, median_seconds
from benchmarks.harness.layouts import Layout, run_layout
from benchmarks.harness.programs import CONFIGS, Failure, Programs, plan

WORKLOAD = CONFIGS / "cpu-long.yaml"
CORES = 2
ONE, CONTEXT, TENSOR, SEQUENCE = "One rank", "context=2", "tensor=2", "tensor=2 sequence=true"
PLAIN = ("parallel.pipeline=1", "parallel.shard_weights=1")
LAYOUTS = {
    ONE: Layout(1),
    CONTEXT: Layout(CORES, (*PLAIN, "parallel.context=2")),
    TENSOR: Layout(CORES, (*PLAIN, "parallel.tensor=2", "parallel.sequence=false")),
    SEQUENCE: Layout(CORES, (*PLAIN, "parallel.tensor=2", "parallel.sequence=true")),
}


def activation_bytes(programs: Programs, layout: Layout) -> int:
    """A rank allocates just what the plan says."""
    planned = plan(programs.cinch, *programs.workload, *layout.settings, "device=cpu", "--ranks", str(layout.ranks))
    return int(planned["memory"]["activations"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    args = parse_workload(parser, WORKLOAD, rounds=2)
    refuse_layout(parser, args)
    cores = pin_to_cores(parser, CORES)
    try:
        programs = Programs(args.cinch, args.config, args.overrides, "cpu", 1)
        kept = {name: activation_bytes(programs, layout) for name, layout in LAYOUTS.items()}
        jobs = {name: partial(run_layout, programs, layout, cores) for name, layout in LAYOUTS.items()}
        runs = alternate(dict(jobs), args.rounds)
    except (Failure, OSError) as error:
        print(f"long-sequence: {error}", file=sys.stderr)
        return 1
    print_workload(args, cores)
    rows = [
        [name, seconds_cell(own), f"{kept[name] / 2**20:,.0f}", f"{own[-1].steps[-1]['loss']:.4f}"]
        for name, own in runs.items()
    ]
    print_table(["Layout", SECONDS_HEADING, "A rank's activations, MiB", "Last loss"], rows)
    seconds = {name: median_seconds(own) for name, own in runs.items()}
    ratios: list[tuple[str, float, Target | None]] = [
        (f"Speed of {CONTEXT} over one rank", seconds[ONE] / seconds[CONTEXT], Target(least=1.8)),
        ("Its activations over that rank's", kept[CONTEXT] / kept[ONE], Target(most=0.55)),
        (f"Speed of {SEQUENCE} over {TENSOR}", seconds[TENSOR] / seconds[SEQUENCE], Target(least=1)),
        ("Its activations over that layout's", kept[SEQUENCE] / kept[TENSOR], Target(most=1)),
    ]
    print_ratios(ratios, args.with_targets)
    return 0


if __name__ == "__main__":
    sys.exit(main())
