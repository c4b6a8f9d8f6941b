"""Measures cinch's pipelines on two CPU cores: their speed, their balance, and how well the planner predicts them."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.harness.cpu_arguments import parse_workload, pin_to_cores, refuse_layout
from benchmarks.harness.cpu_report import (
    SECONDS_HEADING,
    Target,
    print_predicted_times,
    print_ratios,
    print_table,
    print_workload,
    schedule_of,
    seconds_cell,
)
from benchmarks.harness.cpu_timing import Job, Run, alternate, largest, median_seconds, required, work_of_step
from benchmarks.harness.layouts import (
    Layout,
    best_plan,
    equal_split,
    measure_machine,
    replicas,
    run_layout,
    run_one_per_core,
    tensor_group,
)
from benchmarks.harness.modes import Contest, add_eager_option
from benchmarks.harness.programs import CONFIGS, PIPELINED, PIPELINED_COMPILED, Failure

WORKLOAD = CONFIGS / "cpu-pipeline.yaml"
CORES, BALANCE_RANKS = 2, 4
OVER_EQUAL_TARGET, OVER_ONE_RANK_TARGET, BALANCE_TARGET = Target(least=1.15), Target(least=1.8), Target(most=1.10)
OVER_PYTORCH_TARGET = Target(least=1.55)
TIME_TARGET, MEMORY_TARGET = Target(0.85, 1.15), Target(0.97, 1.03)

BEST, EQUAL, ONE_RANK, SIDE_BY_SIDE = "Best plan", "Equal split", "One rank", "Each of two independent ranks"
PREDICTED_LAYOUTS = {
    ONE_RANK: Layout(1),
    "One rank, two threads": Layout(1, threads=2),
    "Two replicas": replicas(2),
    "Tensor group of two": tensor_group(2),
    EQUAL: equal_split(2),
    BEST: best_plan(2),
}
# What a run of this takes is the program, its libraries and MPI. The vocabulary stays, for the sake of the data.
TINY_MODEL = ["model.width=8", "model.widths=null", "model.layers=4", "model.heads=2", "model.kv_heads=2"]
TINY_RUN = [*TINY_MODEL, "data.sequence=8", "train.steps=2"]


@dataclass(frozen=True)
class Benchmark:
    contest: Contest
    cores: list[int]
    rounds: int
    judged: bool
    eager: bool

    def jobs(self, layouts: dict[str, Layout], *overrides: str) -> dict[str, Job]:
        return {
            name: partial(run_layout, self.contest.programs, layout, self.cores, *overrides)
            for name, layout in layouts.items()
        }


def speed(benchmark: Benchmark) -> None:
    jobs = benchmark.jobs({BEST: best_plan(CORES), EQUAL: equal_split(CORES), ONE_RANK: Layout(1)})
    jobs[SIDE_BY_SIDE] = partial(run_one_per_core, benchmark.contest.programs, benchmark.cores)
    peers = benchmark.contest.peer_jobs()
    runs = alternate(jobs | peers, benchmark.rounds)
    tokens, _ = work_of_step(runs[BEST][0])
    throughput = {name: tokens / median_seconds(results) for name, results in runs.items()}
    together = sum(tokens / median_seconds(runs[SIDE_BY_SIDE][core::CORES]) for core in range(CORES))
    peer = max(peers, key=throughput.__getitem__)

    print("\n## Speed on two ranks")
    rows = [
        [name, schedule_of(results), seconds_cell(results), f"{throughput[name]:,.0f}"]
        for name, results in runs.items()
    ]
    print_table(["Program", "Schedule", SECONDS_HEADING, "Tokens/s"], rows)
    ratios = [
        ("Best plan over the equal split", throughput[BEST] / throughput[EQUAL], OVER_EQUAL_TARGET),
        ("Best plan over one rank", throughput[BEST] / throughput[ONE_RANK], OVER_ONE_RANK_TARGET),
        ("Two independent ranks together over one: the machine's ceiling", together / throughput[ONE_RANK], None),
        (
            f"Best plan over {peer}",
            throughput[BEST] / throughput[peer],
            None if benchmark.eager else OVER_PYTORCH_TARGET,
        ),
    ]
    print_ratios(ratios, benchmark.judged)


def compute_seconds(run: Run, rank: int) -> float:
    """In thread CPU time, which leaves out the time that a rank spends without a core."""
    events = run.file("trace.json")["traceEvents"]
    spans = [event for event in events if (event.get("ph"), event.get("pid"), event.get("tid")) == ("X", 1, rank)]
    if not spans:
        raise Failure(f"trace.json has no measured span of rank {rank}")
    return float(sum(required(span, "tdur") for span in spans if span.get("cat") != "wait")) / 1e6


def balance(benchmark: Benchmark) -> None:
    layouts = {BEST: best_plan(BALANCE_RANKS), EQUAL: equal_split(BALANCE_RANKS)}
    ranks = range(BALANCE_RANKS)
    rows = []
    for name, runs in alternate(benchmark.jobs(layouts, "log.trace=3"), benchmark.rounds).items():
        seconds = [statistics.median(compute_seconds(run, rank) for run in runs) for rank in ranks]
        ratio = max(seconds) / statistics.mean(seconds)
        verdict = BALANCE_TARGET.verdict(ratio, benchmark.judged) if name == BEST else ""
        rows.append([name, schedule_of(runs), *(f"{value:.3f}" for value in seconds), f"{ratio:.3f}", verdict])

    print("\n## Balance on four ranks: compute, in seconds of thread CPU time")
    print_table(["Layout", "Schedule", *(f"Rank {rank}" for rank in ranks), "Busiest over mean", "Target"], rows)


def prediction(benchmark: Benchmark) -> None:
    with tempfile.TemporaryDirectory(prefix="cinch-machine-") as scratch:
        machine = Path(scratch) / "machine.json"
        measure_machine(benchmark.contest.programs, benchmark.cores, machine)
        results = alternate(benchmark.jobs(PREDICTED_LAYOUTS, f"parallel.machine={machine}"), benchmark.rounds)
    tiny = benchmark.jobs(PREDICTED_LAYOUTS, *TINY_RUN)

    memories = []
    for name, runs in results.items():
        plan = runs[0].file("plan.json")
        planned, allocated = max(required(plan, "rank_memory_bytes")), largest(runs, "tensor_memory_bytes")
        resident = largest(runs, "peak_memory_bytes") - largest(tiny[name](), "peak_memory_bytes")
        ratio = planned / allocated
        sizes = [f"{size / 2**20:,.1f}" for size in (planned, allocated, resident)]
        memories.append([name, *sizes, f"{ratio:.3f}", MEMORY_TARGET.verdict(ratio, benchmark.judged)])

    print("\n## Predicted time")
    print_predicted_times(results, TIME_TARGET, benchmark.judged)
    print("\n## Predicted memory of the largest rank, in MiB")
    headings = ["Predicted", "Allocated", "Peak resident, less a tiny model's", "Predicted over allocated"]
    print_table(["Layout", *headings, "Target"], memories)


PARTS = {"speed": speed, "balance": balance, "prediction": prediction}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="only this one; may be repeated")
    add_eager_option(parser)
    args = parse_workload(parser, WORKLOAD)
    refuse_layout(parser, args)
    cores = pin_to_cores(parser, CORES)
    parts = args.part or PARTS
    peers = [] if "speed" not in parts else [PIPELINED] if args.eager else [PIPELINED, PIPELINED_COMPILED]
    try:
        contest = Contest(args.cinch, args.config, args.overrides, CORES, peers)
        print_workload(args, cores)
        print(contest)
        for part in parts:
            PARTS[part](Benchmark(contest, cores, args.rounds, args.with_targets, args.eager))
    except (Failure, OSError) as error:
        print(f"pipeline: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
