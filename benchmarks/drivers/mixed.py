"""Times three ranks, of which one has a core and two share the other: a plan that knows this, and one that does not."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores, refuse_layout
from benchmarks.harness.cpu_report import (
    SECONDS_HEADING,
    Target,
    print_ratios,
    print_table,
    print_workload,
    seconds_cell,
)
from benchmarks.harness.cpu_timing import Run, alternate, difference, execute, median_seconds, run_to_end
from benchmarks.harness.programs import CINCH, CONFIGS, Failure, Programs, environment_of

WORKLOAD = CONFIGS / "cpu-mixed.yaml"
TARGET = Target(least=1.2)
TOLERANCE = 1e-3  # in any step's loss or gradient norm
AWARE, UNAWARE = "knows each rank's speed", "takes the ranks to be alike"


def on_unequal_ranks(command: list[str], cores: list[int]) -> list[str]:
    alone, shared = (["taskset", "--cpu-list", str(core), *command] for core in cores)
    mpirun = ["mpirun", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    return [*mpirun, "-n", "1", *alone, ":", "-n", "2", *shared]


def train(programs: Programs, cores: list[int], machine: Path) -> list[Run]:
    def command_for(output: Path) -> list[str]:
        return on_unequal_ranks(programs.command(CINCH, output, f"parallel.machine={machine}"), cores)

    return [run_to_end(command_for, environment_of(CINCH))]


def measure(args: argparse.Namespace, cores: list[int], work: Path) -> dict[str, list[Run]]:
    """Both plans are made from one measurement, the second without its `kinds`."""
    programs = Programs(args.cinch, args.config, args.overrides, "cpu", 1)
    aware, unaware = args.machine or work / "aware.json", work / "unaware.json"
    if not aware.exists():
        command = [args.cinch, "plan", "device=cpu", "--measure", str(aware)]
        execute(on_unequal_ranks(command, cores), environment_of(CINCH))
    unaware.write_text(json.dumps(json.loads(aware.read_text()) | {"kinds": []}))
    jobs = {AWARE: partial(train, programs, cores, aware), UNAWARE: partial(train, programs, cores, unaware)}
    return alternate(jobs, args.rounds)


def row_of(name: str, runs: list[Run]) -> list[str]:
    plan = runs[0].file("plan.json")
    layout = f"tensor {plan['tensor']}, micro-batches {plan['replica_micro_batches']} of {plan['micro_batch']}"
    return [name, layout, f"{plan['step_seconds']:.3f}", seconds_cell(runs)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--machine", type=Path, metavar="FILE.json", help="keeps the measurement, or takes it from there"
    )
    args = parse_workload(parser, WORKLOAD)
    refuse_layout(parser, args)
    cores = pin_to_cores(parser, 2)
    try:
        with tempfile.TemporaryDirectory(prefix="cinch-mixed-") as scratch:
            runs = measure(args, cores, Path(scratch))
        print_workload(args, cores)
        print_table(["The plan that", "Layout", "Predicted", SECONDS_HEADING], [row_of(*pair) for pair in runs.items()])
        off = difference(runs[AWARE], runs[UNAWARE][0])
        print(f"\nLosses and gradient norms differ by at most {off:.1e}.")
        if not off <= TOLERANCE:
            raise Failure("the two plans did not train alike")
    except (Failure, OSError) as error:
        print(f"mixed: {error}", file=sys.stderr)
        return 1
    ratio = median_seconds(runs[UNAWARE]) / median_seconds(runs[AWARE])
    print_ratios(
        [("Speed of the plan that knows, over the other (the ideal is 1.33)", ratio, TARGET)], args.with_targets
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
