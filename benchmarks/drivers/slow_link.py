"""Times two ranks on a 2 Gbit/s link: cinch's replicas, sharded weights and pipeline, each beside PyTorch's."""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.harness.cpu_arguments import add_only_option, parse_workload, pin_to_cores, refuse_layout
from benchmarks.harness.cpu_report import (
    SECONDS_HEADING,
    Target,
    print_ratios,
    print_table,
    print_workload,
    seconds_cell,
)
from benchmarks.harness.cpu_timing import Job, Run, alternate, difference, execute, median_seconds, run_program
from benchmarks.harness.layouts import best_plan, replicas, run_layout
from benchmarks.harness.link import FREE, SLOW, on_link, require_link
from benchmarks.harness.modes import PRECISION_KEY, Contest, Peer, add_eager_option, has_bf16
from benchmarks.harness.programs import (
    CINCH,
    COMPILING,
    CONFIGS,
    DDP,
    DDP_COMPILED,
    FSDP,
    FSDP_COMPILED,
    PIPELINED,
    PIPELINED_COMPILED,
    Failure,
    Programs,
)

WORKLOAD = CONFIGS / "cpu-link.yaml"
CORES = 2
OVERLAP_TARGET = Target(least=0.93)
PYTORCH_TARGET = Target(least=1.7 if has_bf16() else 1.4)
# The relative difference in any step's loss or gradient norm, by the lowest precision of the two runs.
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
# Pipelines always take it, to keep their bubble small. Replicas may gain by it, from the CPU's caches.
SMALLEST_MICRO_BATCH = "train.micro_batch=1"

LAYOUTS = {
    "replicas": replicas(CORES),
    "sharded-weights": replicas(CORES, shard_weights=CORES),
    "pipeline": best_plan(CORES),
}
PEERS = {  # eager and compiled
    "ddp": (DDP, DDP_COMPILED),
    "fsdp": (FSDP, FSDP_COMPILED),
    "pipelining": (PIPELINED, PIPELINED_COMPILED),
}
PIPELINES = ("pipeline", "pipelining")
ALSO_FREE = ("replicas", "sharded-weights", "ddp")
# A layout of cinch, the peers whose faster it is compared with, and the target.
RIVALS = (
    ("replicas", ("ddp", "fsdp"), PYTORCH_TARGET),
    ("sharded-weights", ("fsdp",), None),
    ("pipeline", ("pipelining",), None),
)


@dataclass(frozen=True)
class Entry:
    """A row of the report."""

    name: str  # in LAYOUTS or PEERS
    program: str
    precision: str
    link: str
    settings: tuple[str, ...]

    def __str__(self) -> str:
        return ", ".join([self.program, *self.settings, self.link])


@dataclass(frozen=True)
class Mode:
    """How PyTorch computes."""

    peer: Peer
    settings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", ".join([str(self.peer), *self.settings])

    def job(self, programs: Programs, link: str, *overrides: str) -> Job:
        words = [*self.peer.words, *self.settings, *overrides]
        return partial(run_program, programs, self.peer.program, *words, launcher=on_link(link))


def fastest_mode(contest: Contest) -> Mode:
    """Found by short runs of DistributedDataParallel on the slow link."""

    def seconds(mode: Mode) -> float:
        job = mode.job(contest.programs, SLOW, "train.steps=3")
        return median_seconds(alternate({f"trying {mode}": job}, 1).popitem()[1])

    tried = {Mode(peer): seconds(Mode(peer)) for peer in contest.peers}
    accumulating = Mode(min(tried, key=tried.__getitem__).peer, (SMALLEST_MICRO_BATCH,))
    tried[accumulating] = seconds(accumulating)
    return min(tried, key=tried.__getitem__)


def cinch_jobs(contest: Contest, name: str, cores: list[int], start: str) -> dict[Entry, Job]:
    """The cost of the link is taken in fp32, and the comparison with PyTorch in the contest's precision."""
    settings = (SMALLEST_MICRO_BATCH,) if name in PIPELINES else ()
    ways = [("fp32", FREE), ("fp32", SLOW)] if name in ALSO_FREE else []
    jobs: dict[Entry, Job] = {}
    for precision, link in [*ways, (contest.precision, SLOW)]:
        layout = replace(LAYOUTS[name], link=link)
        entry = Entry(name, f"{CINCH} {name} ({precision})", precision, link, settings)
        jobs[entry] = partial(run_layout, contest.programs, layout, cores, *settings, PRECISION_KEY + precision, start)
    return jobs


def peer_jobs(contest: Contest, name: str, fastest: Mode, start: str) -> dict[Entry, Job]:
    peer = replace(fastest.peer, program=PEERS[name][fastest.peer.program in COMPILING])
    mode = Mode(peer, (SMALLEST_MICRO_BATCH,) if name in PIPELINES else fastest.settings)
    return {
        Entry(name, str(peer), peer.matmuls.precision, link, mode.settings): mode.job(contest.programs, link, start)
        for link in ((FREE, SLOW) if name in ALSO_FREE else (SLOW,))
    }


def write_initial_weights(programs: Programs, work: Path) -> Path:
    run, weights = work / "start", work / "start.safetensors"
    execute(programs.command(CINCH, run, "train.steps=1", "train.batch=1", SMALLEST_MICRO_BATCH, "optimizer.lr=0"))
    execute([programs.cinch, "export", str(run), str(weights)])
    return weights


def measure(args: argparse.Namespace, contest: Contest, cores: list[int], work: Path) -> dict[Entry, list[Run]]:
    start = f"model.init_from={write_initial_weights(contest.programs, work)}"
    mode = fastest_mode(contest) if contest.peers else None
    jobs: dict[Entry, Job] = {}
    for name in args.only:
        jobs |= (
            peer_jobs(contest, name, mode, start) if mode and name in PEERS else cinch_jobs(contest, name, cores, start)
        )
    runs = alternate({str(entry): job for entry, job in jobs.items()}, args.rounds)
    return dict(zip(jobs, runs.values(), strict=True))


def report(args: argparse.Namespace, results: dict[Entry, list[Run]], precision: str) -> None:
    """Fails, after the tables, unless all have done the work of the first."""
    first, (reference, *_) = next(iter(results.items()))
    rows, astray = [], []
    for entry, runs in results.items():
        off = difference(runs, reference)
        rows.append([str(entry), seconds_cell(runs), f"{runs[-1].steps[-1]['loss']:.4f}", f"{off:.1e}"])
        if not off <= max(TOLERANCE[entry.precision], TOLERANCE[first.precision]):
            astray.append(str(entry))
    print_table(["Program and link", SECONDS_HEADING, "Last loss", "Loss or gradient norm differs by"], rows)
    print_ratios(ratios(results, precision, args.eager), args.with_targets and not astray)
    if astray:
        raise Failure(f"these did not train as the first row did: {'; '.join(astray)}")


def ratios(results: dict[Entry, list[Run]], precision: str, eager: bool) -> list[tuple[str, float, Target | None]]:
    seconds = {entry: median_seconds(runs) for entry, runs in results.items()}
    rows = [
        (
            f"{entry.program}: speed at {SLOW} over {FREE}",
            seconds[entry] / seconds[replace(entry, link=SLOW)],
            OVERLAP_TARGET if entry.name == "replicas" else None,
        )
        for entry in seconds
        if entry.link == FREE
    ]
    slow = [entry for entry in seconds if entry.link == SLOW]
    for name, rivals, target in RIVALS:
        ours = next((entry for entry in slow if (entry.name, entry.precision) == (name, precision)), None)
        theirs = [entry for entry in slow if entry.name in rivals]
        if ours and theirs:
            best = min(theirs, key=seconds.__getitem__)
            complete = len(theirs) == len(rivals) and not eager
            title = f"{ours.program} over {best.program}, at {SLOW}"
            rows.append((title, seconds[best] / seconds[ours], target if complete else None))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_only_option(parser, [*LAYOUTS, *PEERS])
    add_eager_option(parser)
    args = parse_workload(parser, WORKLOAD, rounds=2)
    refuse_layout(parser, args)
    require_link(parser)
    cores = pin_to_cores(parser, CORES)
    peers = [] if PEERS.keys().isdisjoint(args.only) else [DDP] if args.eager else [DDP, DDP_COMPILED]
    try:
        contest = Contest(args.cinch, args.config, args.overrides, CORES, peers)
        with tempfile.TemporaryDirectory(prefix="cinch-slow-link-") as scratch:
            results = measure(args, contest, cores, Path(scratch))
        print_workload(args, cores)
        report(args, results, contest.precision)
    except (Failure, OSError) as error:
        print(f"slow-link: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
