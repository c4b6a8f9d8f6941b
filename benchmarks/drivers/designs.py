"""Times each residual design on two CPU cores: cinch against PyTorch, and against its own Pre-LN."""

import argparse
import statistics
import sys
from contextlib import AbstractContextManager, ExitStack

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores
from benchmarks.harness.cpu_report import Target, print_table, print_workload
from benchmarks.harness.lockstep import ENDLESS, Paused, paused, ratio_of, step_in_lockstep
from benchmarks.harness.modes import Contest, add_eager_option, trainers
from benchmarks.harness.programs import CINCH, CONFIGS, Failure, environment_of
from benchmarks.pytorch.config import DESIGN_NAMES

WORKLOAD = CONFIGS / "cpu-designs.yaml"
CORES = 2
SPEED_TARGET, COST_TARGET = Target(least=1.3), Target(most=1.2)
EXEMPT_FROM_COST = ("moda", "full_attnres")
PRE_LN = "pre_ln"

Results = dict[str, dict[str, list[float]]]  # seconds by design, and then by program or PRE_LN


def measure(args: argparse.Namespace, contest: Contest) -> Results:
    """A design's step in cinch lies between the two that it is compared with."""

    def start(name: str, design: str, *words: str) -> AbstractContextManager[Paused]:
        keys = (f"model.residual={design}", ENDLESS, *words)
        return paused(lambda output: contest.programs.command(name, output, *keys), environment_of(name))

    results: Results = {}
    with start(CINCH, PRE_LN) as plain:
        for design in args.designs:
            with ExitStack() as stack:
                own = {PRE_LN: plain, CINCH: stack.enter_context(start(CINCH, design))} if design != PRE_LN else {}
                others = {
                    str(peer): stack.enter_context(start(peer.program, design, *peer.words)) for peer in contest.peers
                }
                results[design] = step_in_lockstep((own or {CINCH: plain}) | others, args.rounds)
            medians = (f"{name} {statistics.median(steps):.3f} s" for name, steps in results[design].items())
            print(f"{design}: {', '.join(medians)}", file=sys.stderr)
    return results


def print_speeds(results: Results, peers: list[str], judged: bool) -> None:
    rows = []
    for design, seconds in results.items():
        ratio, cell = min(ratio_of(seconds[name], seconds[CINCH]) for name in peers)
        medians = [f"{statistics.median(seconds[name]):.2f}" for name in (CINCH, *peers)]
        rows.append([f"`{design}`", *medians, cell, SPEED_TARGET.verdict(ratio, judged)])
    print_table(["Design", CINCH, *peers, "Times as fast", "Target"], rows)


def print_costs(results: Results, judged: bool) -> None:
    rows = []
    for design, seconds in results.items():
        if design != PRE_LN:
            ratio, cell = ratio_of(seconds[CINCH], seconds[PRE_LN])
            verdict = "exempt" if design in EXEMPT_FROM_COST else COST_TARGET.verdict(ratio, judged)
            rows.append([f"`{design}`", cell, verdict])
    if rows:
        print_table(["Design", "Times as long as cinch's Pre-LN", "Target"], rows)


def design_list(text: str) -> list[str]:
    unknown = [name for name in text.split(",") if name not in DESIGN_NAMES]
    if unknown:
        raise argparse.ArgumentTypeError(f"no design is called '{unknown[0]}'; choose from {', '.join(DESIGN_NAMES)}")
    return text.split(",")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", type=design_list, default=DESIGN_NAMES, metavar="A,B", help="default: all ten")
    choice = parser.add_mutually_exclusive_group()
    add_eager_option(choice)
    choice.add_argument("--no-torch", action="store_true", help="compare only with cinch's Pre-LN")
    args = parse_workload(parser, WORKLOAD, rounds=7)
    if any(word.startswith("model.residual") for word in args.overrides):
        parser.error("model.residual is set by the benchmark; use --designs")
    cores = pin_to_cores(parser, CORES)
    try:
        contest = Contest(args.cinch, args.config, args.overrides, CORES, [] if args.no_torch else trainers(args.eager))
        results = measure(args, contest)
    except (Failure, OSError) as error:
        print(f"designs: {error}", file=sys.stderr)
        return 1
    print_workload(args, cores)
    print(contest)
    print("\nSeconds per step, and ratios with their range: medians over rounds of one step each.")
    if contest.peers:
        print_speeds(results, [str(peer) for peer in contest.peers], args.with_targets and not args.eager)
    print_costs(results, args.with_targets)
    return 0


if __name__ == "__main__":
    sys.exit(main())
