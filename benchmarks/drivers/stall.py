"""Times how long a background save holds up training, against a `memcpy` of the same bytes into touched memory."""

import argparse
import ctypes
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.programs import DEFAULT_CINCH, ROOT, Failure

MOST_RATIO = 2
# A master weight and AdamW's two moments.
BYTES_PER_PARAMETER = 12
SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6}


def run(command: list[str]) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Failure(result.stderr[-2000:])
    return result


def stalls(args: argparse.Namespace, work: Path) -> list[float]:
    (work / "train.txt").write_text("the quick brown fox " * args.sequence)
    settings = [f"data.train={work / 'train.txt'}", f"data.sequence={args.sequence}", "train.batch=1", "device=cpu"]
    # The last step's save blocks, since nothing is left to overlap it with.
    settings += [f"train.steps={args.saves + 1}", "checkpoint={every: 1, keep: 1}", f"output={work / 'run'}"]
    log = run([args.cinch, "train", args.preset, *settings]).stderr
    waits = [float(value) * SECONDS_IN[unit] for value, unit in re.findall(r"training waited ([\d.]+) (\w+)", log)]
    if not waits:
        raise Failure(f"no save ran in the background; is there memory for a copy of the state?\n{log[-2000:]}")
    return waits


def copies(size: int, rounds: int) -> list[float]:
    source, target = ctypes.create_string_buffer(size), ctypes.create_string_buffer(size)
    for buffer in source, target:
        ctypes.memset(buffer, 1, size)
    seconds = []
    for _ in range(rounds):
        start = time.monotonic()
        ctypes.memmove(target, source, size)
        seconds.append(time.monotonic() - start)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="500m", help="or a settings file (default: 500m)")
    parser.add_argument("--sequence", type=int, default=1024, help="a step must outlast a save (default: 1024)")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=ROOT / "runs", help="for the checkpoints (default: runs/)")
    parser.add_argument("--cinch", default=DEFAULT_CINCH)
    args = parser.parse_args()
    try:
        size = BYTES_PER_PARAMETER * json.loads(run([args.cinch, "plan", args.preset, "--json"]).stdout)["parameters"]
        args.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="stall-", dir=args.folder) as work:
            timings = {"Training waits": stalls(args, Path(work).resolve()), "`memcpy`": copies(size, args.saves)}
    except (Failure, OSError) as error:
        print(f"stall: {error}", file=sys.stderr)
        return 1
    print(f"`{args.preset}`: {size / 1e9:.1f} GB of state\n\n| | Seconds (range) |\n|---|---|")
    for name, seconds in timings.items():
        print(f"| {name} | {statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f}) |")
    waits, copy = map(statistics.median, timings.values())
    print(f"\nThe stall is {waits / copy:.2f} times the copy; the target is at most {MOST_RATIO}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
