"""Saves a preset on CPU ranks, resumes it on another count, and times `cinch reshard` against `cp -r` with a sync.

It needs room for two checkpoints on the disk of --folder, and memory to train the preset.
"""

import argparse
import math
import os
import shlex
import shutil
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.cpu_timing import Usage, execute
from benchmarks.harness.programs import DEFAULT_CINCH, ROOT, Failure

MOST_RATIO = 1.5
MOST_BYTES = 2**30
SEQUENCE = 8
COPY = "`cp -r` and `sync`"


def train(args: argparse.Namespace, run: Path) -> dict[str, Usage]:
    """One step on each count of ranks."""
    counts = [args.ranks, args.resume_ranks]
    batch = math.lcm(*counts, *args.to_ranks)
    data = run.with_name("train.txt")
    data.write_text("the quick brown fox " * SEQUENCE * batch)
    settings = [f"data.train={data}", f"data.sequence={SEQUENCE}", f"train.batch={batch}", "train.steps=3"]
    settings += [f"output={run}", "device=cpu", "checkpoint.keep=1", "checkpoint.background=false", *args.overrides]
    timings = {}
    for step, ranks in enumerate(counts, 1):
        name = f"{'Start' if step == 1 else 'Resume'}, step and save on {ranks} rank{'s' * (ranks > 1)}"
        print(name, file=sys.stderr)
        launcher = [*shlex.split(args.mpirun), "-n", str(ranks)] if ranks > 1 else []
        timings[name] = execute([*launcher, args.cinch, "train", args.preset, *settings, f"train.stop_after={step}"])
    return timings


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def settle_cache(run: Path, warm: bool) -> None:
    """Leaves nothing to be written, and the run either all out of the page cache or as far in it as fits."""
    os.sync()
    for path in files_in(run):
        with path.open("rb", buffering=0) as file:
            if warm:
                while file.read(2**24):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def to_disk(command: list[str]) -> Usage:
    """Times a command until what it wrote is on the disk."""
    usage = execute(command)
    return replace(usage, seconds=usage.seconds + execute(["sync"]).seconds)


def race(args: argparse.Namespace, run: Path) -> dict[str, list[Usage]]:
    copy = run.with_name("copy")
    rivals = {COPY: ["cp", "-r", str(run), str(copy)]}
    for ranks in args.to_ranks:
        rivals[f"`reshard --ranks {ranks}`"] = [args.cinch, "reshard", str(run), str(copy), f"--ranks={ranks}"]
    timings: dict[str, list[Usage]] = {name: [] for name in rivals}
    for round_ in range(args.rounds):
        for name in list(rivals)[:: -1 if round_ % 2 else 1]:
            settle_cache(run, args.warm)
            timings[name].append(to_disk(rivals[name]))
            shutil.rmtree(copy)
            print(f"round {round_ + 1}: {name} took {timings[name][-1].seconds:.1f} s", file=sys.stderr)
    return timings


def print_report(jobs: dict[str, Usage], copies: dict[str, list[Usage]]) -> None:
    print("\n| Job | Seconds | Peak MiB of a rank |\n|---|---|---|")
    for name, job in jobs.items():
        print(f"| {name} | {job.seconds:.1f} | {job.peak_bytes / 2**20:,.0f} |")
    target = f"At most {MOST_RATIO} times, under {MOST_BYTES // 2**30} GiB"
    print(f"\n| Command | Seconds (range over rounds) | Over the copy | Peak MiB | {target} |\n{'|---' * 5}|")
    baseline = statistics.median(timing.seconds for timing in copies[COPY])
    for name, timings in copies.items():
        seconds = [timing.seconds for timing in timings]
        median, peak = statistics.median(seconds), max(timing.peak_bytes for timing in timings)
        verdict = "met" if median <= MOST_RATIO * baseline and peak < MOST_BYTES else "missed"
        cells = ["", "", ""] if name == COPY else [f"{median / baseline:.2f}", f"{peak / 2**20:,.0f}", verdict]
        print(f"| {name} | {median:.1f} ({min(seconds):.1f} to {max(seconds):.1f}) | {' | '.join(cells)} |")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for training, such as optimizer.kind=sgd")
    parser.add_argument("--preset", default="200m", help="or a settings file (default: 200m)")
    parser.add_argument("--ranks", type=positive, default=4, help="for the first step (default: 4)")
    parser.add_argument("--resume-ranks", type=positive, default=3, help="for the second, which is copied (default: 3)")
    parser.add_argument(
        "--to-ranks", type=positive, action="append", help="to reshard for; may be repeated (default: --ranks, and 1)"
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--warm", action="store_true", help="read the run into the page cache, rather than evict it")
    parser.add_argument("--folder", type=Path, default=ROOT / "runs", help="on the disk to measure (default: runs/)")
    parser.add_argument("--cinch", default=DEFAULT_CINCH)
    parser.add_argument("--mpirun", default=os.environ.get("CINCH_MPIRUN", "mpirun"))
    args = parser.parse_intermixed_args()
    args.to_ranks = args.to_ranks or [args.ranks, 1]
    return args


def main() -> int:
    args = parse_arguments()
    # The ranks may outnumber the cores.
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=args.folder) as work:
            run = Path(work, "run").resolve()
            jobs = train(args, run)
            size = sum(path.stat().st_size for path in files_in(run))
            copies = race(args, run)
    except (Failure, OSError) as error:
        print(f"checkpoints: {error}", file=sys.stderr)
        return 1
    workload = " ".join([args.preset, *args.overrides])
    print(f"`{workload}`: {size / 1e9:.1f} GB, {'warm' if args.warm else 'cold'} page cache, {args.rounds} rounds")
    print_report(jobs, copies)
    return 0


if __name__ == "__main__":
    sys.exit(main())
