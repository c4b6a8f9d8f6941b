"""Times cinch against PyTorch's fastest mode on the same CPU cores, and compares their peak memory."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores
from benchmarks.harness.cpu_timing import Run, alternate, median_seconds, work_of_step
from benchmarks.harness.modes import Contest, add_eager_option, cpu_name, has_bf16, trainers
from benchmarks.harness.programs import CINCH, CONFIGS, Failure, Json, pytorch_version
from benchmarks.harness.shapes import draw_shape

BOWTIE = CONFIGS / "cpu-bowtie.yaml"
WORKLOADS = (BOWTIE, CONFIGS / "cpu-200m.yaml")
MEMORY_TARGET = 0.5


def speed_target(config: Path | None) -> float | None:
    """For a reference workload, or with None for a drawn shape."""
    if has_bf16():
        return 2.0 if config == BOWTIE else 1.7
    return 1.5 if config else None


def summarize(runs: dict[str, list[Run]], target: float | None) -> Json:
    # Every program is credited with cinch's count of tokens and FLOPs.
    tokens, flops = work_of_step(runs[CINCH][0])
    programs: dict[str, Json] = {}
    for name, results in runs.items():
        seconds = median_seconds(results)
        programs[name] = {
            "step_seconds": seconds,
            "round_step_seconds": [median_seconds([run]) for run in results],
            "tokens_per_second": tokens / seconds,
            "flops_per_second": flops / seconds,
            "peak_memory_bytes": statistics.median_low(run.usage.peak_bytes for run in results),
            "final_loss": results[-1].steps[-1]["loss"],
        }

    def ratio(key: str, best: Any) -> Json:
        peer = best(programs.keys() - {CINCH}, key=lambda name: programs[name][key])
        return {"ratio": programs[CINCH][key] / programs[peer][key], "against": peer}

    speed, memory = ratio("tokens_per_second", max), ratio("peak_memory_bytes", min)
    if target:
        speed |= {"target": target, "met": speed["ratio"] >= target}
        memory |= {"target": MEMORY_TARGET, "met": memory["ratio"] <= MEMORY_TARGET}
    return {"programs": programs, "speed": speed, "memory": memory}


def print_report(report: Json) -> None:
    workload = " ".join([report["config"], *report["overrides"]])
    print(f"{workload}: cores {report['cores']}, {report['rounds']} rounds, PyTorch {report['pytorch']}")
    print(f"{report['cpu']}; cinch runs in {report['precision']}\n")
    width = max(map(len, report["programs"]))
    print(f"{'':{width}}{'s/step':>8}{'by round':>16}{'tokens/s':>10}{'GFLOP/s':>9}{'peak MiB':>10}{'last loss':>11}")
    for name, row in report["programs"].items():
        spread = f"{min(row['round_step_seconds']):.3f}-{max(row['round_step_seconds']):.3f}"
        print(
            f"{name:{width}}{row['step_seconds']:8.3f}{spread:>16}{row['tokens_per_second']:10.0f}"
            f"{row['flops_per_second'] / 1e9:9.1f}{row['peak_memory_bytes'] / 2**20:10.0f}{row['final_loss']:11.4f}"
        )
    print()
    for key, bound in (("speed", "at least"), ("memory", "at most")):
        result = report[key]
        line = f"{key + ':':8}{result['ratio']:.2f} times {result['against']}"
        if "target" in result:
            line += f" (target {bound} {result['target']}: {'met' if result['met'] else 'missed'})"
        print(line)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="See also the first lines of benchmarks/run.")
    parser.add_argument("--threads", type=int, default=2, help="threads, and cores to pin to (default: 2)")
    parser.add_argument("--draw", type=int, metavar="SEED", help="draw the model's shape and batch from this seed")
    add_eager_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON value instead of the table")
    args = parse_workload(parser, *WORKLOADS)
    cores = pin_to_cores(parser, args.threads)
    if args.draw is not None:
        if args.config.resolve() != BOWTIE:
            parser.error("--draw takes no configuration")
        args.overrides = [*draw_shape(args.draw), *args.overrides]
    target = speed_target(args.config.resolve() if args.draw is None else None)
    try:
        contest = Contest(args.cinch, args.config, args.overrides, args.threads, trainers(args.eager))
        contest.fill_compile_cache()
        runs = alternate(contest.jobs(), args.rounds)
    except (Failure, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1

    report = {
        "config": args.config.name,
        "overrides": args.overrides,
        "cpu": cpu_name(),
        "precision": contest.precision,
        "cores": cores,
        "rounds": args.rounds,
        "pytorch": pytorch_version(),
    } | summarize(runs, target if args.with_targets and not args.eager else None)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


if __name__ == "__main__":
    sys.exit(main())
