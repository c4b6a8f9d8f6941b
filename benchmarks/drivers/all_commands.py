"""Times every command of cinch on two CPU cores, beside its peer or its bound, and lists the worst gap first.

A missed target is reported, and is no failure. A case that fails is named after the table, with exit status 1.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.drivers.cases import CASES, Result
from benchmarks.drivers.inputs import CORES, Inputs
from benchmarks.harness.cpu_arguments import add_only_option, pin_to_cores
from benchmarks.harness.cpu_report import describe_machine, print_table
from benchmarks.harness.modes import add_eager_option
from benchmarks.harness.programs import DEFAULT_CINCH, ROOT, Failure

COMMANDS = list(dict.fromkeys(case.command for case in CASES))
SIZES = ("small", "large")
HEADINGS = ["Gap", "Command", "Input", "Seconds to exit", "CPU seconds", "Throughput", "Beside", "Target"]


def row_of(name: str, result: Result) -> list[str]:
    gap = f"**{result.gap:.2f}**" if result.gap > 1 else f"{result.gap:.2f}"
    seconds = f"{result.usage.seconds:.2f}", f"{result.usage.cpu_seconds:.2f}"
    return [gap, name, result.input, *seconds, result.throughput, result.beside, result.target]


def measure(args: argparse.Namespace, inputs: Inputs) -> tuple[list[tuple[str, Result]], list[str]]:
    """The results by name, and the failures."""
    results, failures = [], []
    for case in (case for case in CASES if case.command in args.only):
        for size in [args.size] if args.size else SIZES:
            name, start = f"`{case.command}`, {size}", time.perf_counter()
            try:
                results.append((name, case.measure(inputs, *getattr(case, size))))
                outcome = f"gap {results[-1][1].gap:.2f}"
            except (Failure, OSError) as error:
                failures.append(f"{name}: {error}")
                outcome = "failed"
            print(f"{name}: {outcome}, after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return results, failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_only_option(parser, COMMANDS)
    add("--size", choices=SIZES, help="default: both")
    add("--seed", type=int, default=0, help="draws the large model to train (default: 0)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="to import, score and decode (default: %(default)s)")
    add("--folder", type=Path, default=ROOT / "runs", help="on the disk to measure, with 12 GB free (default: runs/)")
    add("--cinch", default=DEFAULT_CINCH, help="default: $CINCH or build/cinch")
    add_eager_option(parser)
    args = parser.parse_args()
    cores = pin_to_cores(parser, CORES)
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="all-", dir=args.folder) as work:
        results, failures = measure(args, Inputs(args.cinch, Path(work).resolve(), args.seed, args.model, args.eager))

    print(f"On {describe_machine(cores)}.")
    print("The gap is cinch's time over what the target allows, so over 1 is a miss.")
    print_table(HEADINGS, [row_of(*pair) for pair in sorted(results, key=lambda pair: -pair[1].gap)])
    for failure in failures:
        print(f"all: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
