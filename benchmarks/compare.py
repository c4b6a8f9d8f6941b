"""Times cinch against eager and compiled PyTorch on the same CPU cores, and compares their peak memory."""

import argparse
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from programs import CINCH, COMPILED, DEFAULT_CINCH, EAGER, HERE, Failure, Json, Programs, environment_of, read_steps

YARDSTICK = HERE / "cpu-bowtie.yaml"
SPEED_TARGET = 1.3
MEMORY_TARGET = 0.5


@dataclass(frozen=True)
class Run:
    steps: list[Json]  # the lines of metrics.jsonl
    peak_bytes: int


def execute(command: list[str], environment: dict[str, str]) -> int:
    """Runs a command to its end and returns its peak resident bytes.

    The kernel's figure is never below this process's own, which is why nothing here imports PyTorch.
    """
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise Failure(f"{' '.join(command)} exited with status {process.returncode}:\n{log.read().rstrip()}")
    return usage.ru_maxrss * 1024


def run_to_end(programs: Programs, name: str, *overrides: str) -> Run:
    with tempfile.TemporaryDirectory(prefix="cinch-compare-") as scratch:
        output = Path(scratch) / "run"
        peak_bytes = execute(programs.command(name, output, *overrides), environment_of(name))
        return Run(read_steps(output), peak_bytes)


def measure(programs: Programs, rounds: int) -> dict[str, list[Run]]:
    """Alternates the programs, so that a drift in the machine's speed reaches all of them."""
    print("filling PyTorch's compile cache (minutes, the first time)", file=sys.stderr)
    run_to_end(programs, COMPILED, "train.steps=1")
    runs: dict[str, list[Run]] = {CINCH: [], EAGER: [], COMPILED: []}
    for index in range(rounds):
        for name, results in runs.items():
            run = run_to_end(programs, name)
            if len(run.steps) < 2:
                raise Failure("the first step is not timed, so train.steps must be at least 2")
            results.append(run)
            print(f"round {index + 1}/{rounds}: {name}: {median_seconds([run]):.3f} s/step", file=sys.stderr)
    return runs


def median_seconds(runs: list[Run]) -> float:
    return float(statistics.median(step["step_seconds"] for run in runs for step in run.steps[1:]))


def summarize(runs: dict[str, list[Run]], with_targets: bool) -> Json:
    # Every program is credited with cinch's count of tokens and FLOPs.
    first = runs[CINCH][0].steps[0]
    tokens, flops = first["tokens"], first["flops_per_second"] * first["step_seconds"]
    programs: dict[str, Json] = {}
    for name, results in runs.items():
        seconds = median_seconds(results)
        programs[name] = {
            "step_seconds": seconds,
            "round_step_seconds": [median_seconds([run]) for run in results],
            "tokens_per_second": tokens / seconds,
            "flops_per_second": flops / seconds,
            "peak_memory_bytes": statistics.median_low(run.peak_bytes for run in results),
            "final_loss": results[-1].steps[-1]["loss"],
        }

    def ratio(key: str, best: Any) -> Json:
        peer = best((EAGER, COMPILED), key=lambda name: programs[name][key])
        return {"ratio": programs[CINCH][key] / programs[peer][key], "against": peer}

    speed, memory = ratio("tokens_per_second", max), ratio("peak_memory_bytes", min)
    if with_targets:
        speed |= {"target": SPEED_TARGET, "met": speed["ratio"] >= SPEED_TARGET}
        memory |= {"target": MEMORY_TARGET, "met": memory["ratio"] <= MEMORY_TARGET}
    return {"programs": programs, "speed": speed, "memory": memory}


def print_report(report: Json) -> None:
    workload = " ".join([report["config"], *report["overrides"]])
    print(f"{workload}: cores {report['cores']}, {report['rounds']} rounds, PyTorch {report['pytorch']}\n")
    print(f"{'':18}{'s/step':>8}{'by round':>16}{'tokens/s':>10}{'GFLOP/s':>9}{'peak MiB':>10}{'last loss':>11}")
    for name, row in report["programs"].items():
        spread = f"{min(row['round_step_seconds']):.3f}-{max(row['round_step_seconds']):.3f}"
        print(
            f"{name:18}{row['step_seconds']:8.3f}{spread:>16}{row['tokens_per_second']:10.0f}"
            f"{row['flops_per_second'] / 1e9:9.1f}{row['peak_memory_bytes'] / 2**20:10.0f}{row['final_loss']:11.4f}"
        )
    print()
    for key, bound in (("speed", "at least"), ("memory", "at most")):
        result = report[key]
        line = f"{key + ':':8}{result['ratio']:.2f} times {result['against']}"
        if "target" in result:
            line += f" (target {bound} {result['target']}: {'met' if result['met'] else 'missed'})"
        print(line)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workload",
        nargs="*",
        metavar="CONFIG|key=value",
        help=f"a configuration (default: {YARDSTICK.name}) and overrides, which reach both programs",
    )
    parser.add_argument("--threads", type=int, default=2, help="threads, and cores to pin to (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each program (default: 3)")
    parser.add_argument("--cinch", default=DEFAULT_CINCH, help="default: $CINCH or build/cinch")
    parser.add_argument("--json", action="store_true", help="print one JSON value instead of the table")
    args = parser.parse_intermixed_args()

    args.overrides = [word for word in args.workload if "=" in word]
    configs = [Path(word) for word in args.workload if "=" not in word] or [YARDSTICK]
    if len(configs) > 1:
        parser.error(f"expected one configuration, got {len(configs)}")
    args.config = configs[0]
    if any(word.startswith(("threads=", "device=", "output=")) for word in args.overrides):
        parser.error("threads, device and output are set by the benchmark; see --threads")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    available = sorted(os.sched_getaffinity(0))
    if not 1 <= args.threads <= len(available):
        parser.error(f"--threads must be from 1 to {len(available)}, the cores available")
    args.cores = available[: args.threads]
    return args


def main() -> int:
    args = parse_arguments()
    os.sched_setaffinity(0, args.cores)  # inherited by every program
    try:
        pytorch = importlib.metadata.version("torch")
        runs = measure(Programs(args.cinch, args.config, args.overrides, "cpu", args.threads), args.rounds)
    except importlib.metadata.PackageNotFoundError:
        print("compare: this Python has no PyTorch; use benchmarks/run", file=sys.stderr)
        return 1
    except (Failure, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1

    # The targets are stated for one workload; only its length may change.
    with_targets = args.config.resolve() == YARDSTICK and all(o.startswith("train.steps=") for o in args.overrides)
    report = {
        "config": args.config.name,
        "overrides": args.overrides,
        "cores": args.cores,
        "rounds": args.rounds,
        "pytorch": pytorch,
    } | summarize(runs, with_targets)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


if __name__ == "__main__":
    sys.exit(main())
