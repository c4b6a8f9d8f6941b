#!/usr/bin/env python3
"""Tests and times cinch on this machine's GPU, and writes one report. Exits with 1 if a step failed or none ran."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from machine import describe, library_path
from runner import FAILED, PARTIAL, PASSED, SKIPPED, Outcome, adopt_orphans, run_step
from steps import all_steps


def summary_line(name: str, outcome: Outcome) -> str:
    return f"{name:16}{outcome.verdict:11}{outcome.seconds:5.0f} s  {outcome.reason}".rstrip()


def write_report(path: Path, heading: str, outcomes: dict[str, Outcome]) -> None:
    sections = [heading, "\n".join(summary_line(name, outcome) for name, outcome in outcomes.items())]
    sections += [f"==== {name}: {outcome.verdict}\n{outcome.log}" for name, outcome in outcomes.items() if outcome.log]
    draft = path.with_name(path.name + ".partial")
    draft.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    draft.replace(path)


def make_heading(args: argparse.Namespace) -> str:
    title = f"cinch's GPU check, {time.strftime('%Y-%m-%d %H:%M %Z')}, device {args.device}"
    title += ", quick" if args.quick else ""
    title += ". A REHEARSAL: nothing here ran on a GPU." if args.device == "emulated" else ""
    return "\n".join([title, "", *(f"{name:19}{value}" for name, value in describe().items())])


def parse_arguments() -> argparse.Namespace:
    names = [step.name for step in all_steps("cuda", False)]
    report = Path(os.environ.get("OUT", "")) / "gpu-report.txt"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "steps",
        nargs="*",
        metavar="STEP",
        help=f"any of {', '.join(names)} (default: all but self-test-all and layouts)",
    )
    add("--device", choices=("cuda", "emulated"), default="cuda", help="emulated is a rehearsal on the CPU")
    add("--quick", action="store_true", help="a small sample of each step, on at most two ranks for the doctor")
    add("--budget", type=float, default=560, help="seconds for everything (default: %(default)s)")
    add("--report", type=Path, default=report, help="default: gpu-report.txt in $OUT, or else here")
    args = parser.parse_intermixed_args()
    if unknown := set(args.steps) - set(names):
        parser.error(f"unknown step: {', '.join(sorted(unknown))}; the steps are {', '.join(names)}")
    if not args.report.parent.is_dir() or args.report.is_dir():
        parser.error(f"cannot write the report to {args.report}")
    return args


def main() -> int:
    args = parse_arguments()
    deadline = time.monotonic() + args.budget
    os.environ["LD_LIBRARY_PATH"] = library_path()
    adopt_orphans()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))  # unwinding ends the step in progress

    steps = all_steps(args.device, args.quick)
    steps = [step for step in steps if (step.name in args.steps if args.steps else step.by_default)]
    heading = make_heading(args)
    outcomes = {step.name: Outcome(SKIPPED, "the check was stopped before it") for step in steps}
    for step in steps:
        outcomes[step.name] = Outcome("unfinished", "it is running, or the check was stopped")
        write_report(args.report, heading, outcomes)
        outcomes[step.name] = run_step(step, deadline - time.monotonic())
        print(summary_line(step.name, outcomes[step.name]), flush=True)
    write_report(args.report, heading, outcomes)
    print(f"The report is in {args.report}")
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    return 0 if FAILED not in verdicts and verdicts & {PASSED, PARTIAL} else 1


if __name__ == "__main__":
    sys.exit(main())
