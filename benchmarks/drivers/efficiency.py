"""Compares a bowtie's FLOP/s on two CPU cores with its constant-width twin's, and with the machine's sgemm."""

import argparse
import os
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import sgemm
from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores
from benchmarks.harness.cpu_report import Target, print_table, print_workload
from benchmarks.harness.lockstep import ENDLESS, paused, ratio_of, step_in_lockstep
from benchmarks.harness.programs import CINCH, CONFIGS, Failure, Programs, read_steps

WORKLOAD = CONFIGS / "cpu-bowtie.yaml"
CORES = 2
SGEMM_TARGET, TWIN_TARGET = Target(least=0.8), Target(least=0.98)
BOWTIE, TWIN = "The bowtie", "Its twin"


def measure(args: argparse.Namespace) -> dict[str, list[float]]:
    """FLOP/s in each round."""
    programs = Programs(args.cinch, args.config, args.overrides, "cpu", CORES)
    environment = dict(os.environ, OMP_NUM_THREADS=str(CORES))

    def train(keys: list[str], output: Path) -> list[str]:
        return programs.command(CINCH, output, ENDLESS, *keys)

    def multiply(library: str, output: Path) -> list[str]:
        return [sys.executable, "-m", sgemm.__name__, library, str(output)]

    commands = {TWIN: partial(train, ["model.widths=null"]), BOWTIE: partial(train, [])}
    commands |= {library: partial(multiply, library) for library in sgemm.LIBRARIES}
    with ExitStack() as stack:
        running = {name: stack.enter_context(paused(command, environment)) for name, command in commands.items()}
        flops = dict.fromkeys(sgemm.LIBRARIES, sgemm.FLOPS)
        for name in (TWIN, BOWTIE):
            first = read_steps(running[name].output)[0]
            flops[name] = first["flops_per_second"] * first["step_seconds"]
        return {
            name: [flops[name] / step for step in steps]
            for name, steps in step_in_lockstep(running, args.rounds).items()
        }


def print_report(throughputs: dict[str, list[float]], judged: bool) -> None:
    medians = {name: statistics.median(values) for name, values in throughputs.items()}
    print_table(["Program", "GFLOP/s"], [[name, f"{throughput / 1e9:.1f}"] for name, throughput in medians.items()])
    rows = []
    for name, target in ((max(sgemm.LIBRARIES, key=medians.__getitem__), SGEMM_TARGET), (TWIN, TWIN_TARGET)):
        ratio, cell = ratio_of(throughputs[BOWTIE], throughputs[name])
        rows.append([name, cell, target.verdict(ratio, judged)])
    print_table(["The bowtie's FLOP/s over", "Ratio (range over rounds)", "Target"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    args = parse_workload(parser, WORKLOAD, rounds=11)
    cores = pin_to_cores(parser, CORES)
    try:
        throughputs = measure(args)
    except (Failure, OSError) as error:
        print(f"efficiency: {error}", file=sys.stderr)
        return 1
    print_workload(args, cores)
    print_report(throughputs, args.with_targets)
    return 0


if __name__ == "__main__":
    sys.exit(main())
