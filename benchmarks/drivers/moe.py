"""Times a mixture of experts on two CPU cores: cinch against PyTorch, and against its FLOP/s on a dense model."""

import argparse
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
from benchmarks.harness.cpu_timing import Run, alternate, median_seconds, run_program, work_of_step
from benchmarks.harness.modes import Contest, add_eager_option, has_bf16, trainers
from benchmarks.harness.programs import CINCH, CONFIGS, Failure
from benchmarks.pytorch.config import ConfigError, load_config

WORKLOAD = CONFIGS / "cpu-moe.yaml"
CORES = 2
SPEED_TARGET, DENSE_TARGET = Target(least=1.7 if has_bf16() else 1.5), Target(least=0.8)
MEMORY_TARGET = Target(most=0.5) if has_bf16() else None
DENSE = "cinch, dense"


def measure(args: argparse.Namespace, contest: Contest) -> dict[str, list[Run]]:
    programs = contest.programs
    widths = f"model.widths={programs.plan['widths']}"
    moe = load_config(args.config, [*args.overrides, widths]).model.moe
    if moe is None:
        raise Failure(f"{args.config} has no model.moe")
    dense = partial(run_program, programs, CINCH, widths, "model.moe=null", f"model.mlp_inner={moe.top_k * moe.inner}")
    contest.fill_compile_cache()
    return alternate({DENSE: dense} | contest.jobs(), args.rounds)


def print_report(runs: dict[str, list[Run]], judged: bool) -> None:
    rows, flop_rate, peak_mib = [], {}, {}
    for name, results in runs.items():
        # PyTorch is credited with cinch's count of tokens and FLOPs.
        tokens, flops = work_of_step(runs[DENSE if name == DENSE else CINCH][0])
        seconds = median_seconds(results)
        flop_rate[name] = flops / seconds
        peak_mib[name] = max(run.usage.peak_bytes for run in results) / 2**20
        figures = [f"{value:,.0f}" for value in (tokens / seconds, flop_rate[name] / 1e9, peak_mib[name])]
        rows.append([name, seconds_cell(results), *figures])
    print_table(["Program", SECONDS_HEADING, "Tokens/s", "GFLOP/s", "Peak MiB"], rows)

    peers = runs.keys() - {CINCH, DENSE}
    peer, leanest = max(peers, key=flop_rate.__getitem__), min(peers, key=peak_mib.__getitem__)
    print_ratios(
        [
            (f"cinch over {peer}", flop_rate[CINCH] / flop_rate[peer], SPEED_TARGET),
            (f"cinch's memory over that of {leanest}", peak_mib[CINCH] / peak_mib[leanest], MEMORY_TARGET),
            ("cinch's FLOP/s over its FLOP/s on the dense model", flop_rate[CINCH] / flop_rate[DENSE], DENSE_TARGET),
        ],
        judged,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_eager_option(parser)
    args = parse_workload(parser, WORKLOAD)
    cores = pin_to_cores(parser, CORES)
    try:
        contest = Contest(args.cinch, args.config, args.overrides, CORES, trainers(args.eager))
        runs = measure(args, contest)
    except (ConfigError, Failure, OSError) as error:
        print(f"moe: {error}", file=sys.stderr)
        return 1
    print_workload(args, cores)
    print(contest)
    print_report(runs, args.with_targets and not args.eager)
    return 0


if __name__ == "__main__":
    sys.exit(main())
