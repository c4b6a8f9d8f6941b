"""Times the 2B, 200M and 3B MoE presets and their constant twins on one GPU, beside compiled PyTorch in bf16.

Exits with 0 if all was measured, 3 if only PyTorch's figures are incomplete, and 1 if a run failed or cinch's are.
A missed target is reported, and is no failure.
"""

import argparse
import array
import os
import random
import signal
import struct
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.data_sheets import find_ceilings
from benchmarks.harness.gpu_report import TARGET_GPU, TWIN, Result, print_report
from benchmarks.harness.gpu_timing import WARM_UP_STEPS, NotMeasured, Timing, time_run
from benchmarks.harness.programs import (
    CINCH,
    COMPILED,
    DEFAULT_CINCH,
    EAGER,
    ROOT,
    Failure,
    Programs,
    plan,
    pytorch_version,
)

# Sequences per pass. With one, the small model would wait for launches; with more, PyTorch's large ones may not fit.
MICRO_BATCH = {"2b": 1, "200m": 4, "3b": 1}
MOE_PRESET = "3b"
SEQUENCE, VOCAB, BATCH = 4096, 100_263, 8
TINY_SEQUENCE, TINY_VOCAB, TINY_WIDTHS = 16, 128, [48, 24, 20, 48]
TINY_MODEL = [f"model.vocab={TINY_VOCAB}", "model.width=32", "model.layers=4", "model.heads=2"]
TINY_EXPERTS = ["model.moe.experts=4", "model.moe.inner=12"]
MEANINGLESS = "REHEARSAL on the CPU, with tiny shapes: every figure is meaningless."

LEAST_SECONDS = 10  # no run starts with less
# Compiling forty widths is unlikely to end sooner, so with less left PyTorch starts on the small presets.
LARGE_COMPILE_SECONDS = 300
INCOMPLETE = 3


def write_tokens(path: Path, count: int, vocab: int) -> None:
    """Seeded random tokens as a .npy file."""
    header = f"{{'descr': '<i4', 'fortran_order': False, 'shape': ({count},), }}".ljust(117) + "\n"
    tokens = array.array("i", random.Random(0).choices(range(vocab), k=count))
    path.write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + tokens.tobytes())


class Benchmark:
    def __init__(self, args: argparse.Namespace, tokens: Path) -> None:
        self.args = args
        self.deadline: float = time.monotonic() + args.budget
        self.peer = EAGER if args.rehearse else COMPILED
        self.programs: dict[str, Programs] = {}
        self.results: dict[str, Result] = {}
        sequence, vocab = (TINY_SEQUENCE, TINY_VOCAB) if args.rehearse else (SEQUENCE, VOCAB)
        write_tokens(tokens, (WARM_UP_STEPS + args.steps + 1) * args.batch * sequence + 1, vocab)
        shared = [f"data.train={tokens}", f"data.sequence={sequence}", "data.shuffle=false"]
        shared += [f"train.batch={args.batch}", "train.precision=bf16"]
        device, threads = ("emulated", 1) if args.rehearse else ("cuda", len(os.sched_getaffinity(0)))
        for size in args.presets:
            micro_batch = MICRO_BATCH[size] if args.batch % MICRO_BATCH[size] == 0 else 1
            for preset in (size, size + TWIN):
                config = ROOT / "configs" / f"{preset}.yaml"
                overrides = [*shared, f"train.micro_batch={micro_batch}"]
                if args.rehearse:
                    overrides += TINY_MODEL + ([f"model.widths={TINY_WIDTHS}"] if preset == size else [])
                    overrides += TINY_EXPERTS if size == MOE_PRESET else []
                programs = Programs(args.cinch, config, overrides + args.overrides, device, threads)
                real_batch = plan(args.cinch, str(config), "train.micro_batch=1", "device=cpu")["micro_batches"]
                self.programs[preset] = programs
                self.results[preset] = Result(args.batch, real_batch, sequence, programs.plan["flops_per_token"])

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def time_part(self, preset: str, name: str, limit: float) -> Timing | NotMeasured:
        if name != CINCH and self.args.no_pytorch:
            return NotMeasured("left out by --no-pytorch")
        if name != CINCH and pytorch_version() is None:
            return NotMeasured(f"{sys.executable} has no PyTorch")
        if self.seconds_left() < LEAST_SECONDS:
            return NotMeasured("the time budget was spent")
        return time_run(self.programs[preset], name, self.args.steps, min(limit, self.seconds_left()))

    def measure(self, presets: list[str], name: str, limit: float) -> None:
        for preset in presets:
            start = time.monotonic()
            run = self.results[preset].runs[name] = self.time_part(preset, name, limit)
            outcome = f"{run.seconds:.3f} s/step" if isinstance(run, Timing) else "not measured"
            print(f"{preset}, {name}: {outcome}, after {time.monotonic() - start:.0f} s", file=sys.stderr)

    def run(self) -> None:
        presets = list(self.results)
        self.measure(presets, CINCH, self.args.cinch_seconds)
        if self.seconds_left() < LARGE_COMPILE_SECONDS:
            presets.sort(key=lambda preset: len(self.programs[preset].plan["widths"]))
        self.measure(presets, self.peer, self.args.pytorch_seconds)

    def report(self) -> None:
        args = self.args
        runs = [result.runs[CINCH] for result in self.results.values()]
        gpu = next((run.gpu for run in runs if isinstance(run, Timing)), "") or "an unknown GPU"
        ceilings = find_ceilings(TARGET_GPU if args.rehearse else gpu, args.peak_tflops, args.peak_gbps)
        sequence = next(iter(self.results.values())).sequence
        if args.rehearse:
            print(MEANINGLESS)
        print(f"{gpu}; PyTorch {pytorch_version() or 'absent'}")
        workload = " ".join([f"bf16, {args.batch} sequences of {sequence} random tokens", *args.overrides])
        print(f"{workload}; the median of {args.steps} steps after {WARM_UP_STEPS}.")
        same_model = all(word.startswith("train.") for word in args.overrides)
        print_report(self.results, self.peer, ceilings, TARGET_GPU in gpu and same_model and not args.rehearse)
        if args.rehearse:
            print(f"\n{MEANINGLESS}")

    def exit_status(self) -> int:
        runs = [item for result in self.results.values() for item in result.runs.items()]
        fatal = [name == CINCH or run.failed for name, run in runs if isinstance(run, NotMeasured)]
        return 1 if any(fatal) else INCOMPLETE if fatal else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="for both programs, such as train.micro_batch=2")
    add("--preset", action="append", dest="presets", choices=MICRO_BATCH, help="only this one and its twin")
    add("--batch", type=int, default=BATCH, help="sequences per step (default: %(default)s)")
    add("--steps", type=int, default=5, help="timed steps (default: %(default)s)")
    add("--budget", type=float, default=3600, help="seconds for everything (default: %(default)s)")
    add("--cinch-seconds", type=float, default=180, help="for each run of cinch (default: %(default)s)")
    add("--pytorch-seconds", type=float, default=900, help="for each run of PyTorch (default: %(default)s)")
    add("--no-pytorch", action="store_true", help="time cinch alone")
    add("--peak-tflops", type=float, help="the GPU's dense bf16 TFLOP/s (default: its data sheet's)")
    add("--peak-gbps", type=float, help="its memory bandwidth in GB/s (likewise)")
    add("--rehearse", action="store_true", help="tiny shapes on the emulated device, and eager PyTorch on the CPU")
    add("--cinch", default=DEFAULT_CINCH, help="default: $CINCH or build/cinch")
    args = parser.parse_intermixed_args()

    args.presets = args.presets or list(MICRO_BATCH)
    if min(args.batch, args.steps) < 1:
        parser.error("--batch and --steps must be at least 1")
    for word in args.overrides:
        if "=" not in word:
            parser.error(f"expected key=value, got '{word}'")
        if word.startswith(
            ("data.", "device=", "output=", "threads=", "train.batch=", "train.steps=", "train.precision=")
        ):
            parser.error(f"{word.partition('=')[0]} is set by the benchmark; see --help")
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinding ends the run in progress
    try:
        with tempfile.TemporaryDirectory(prefix="cinch-gpu-") as scratch:
            benchmark = Benchmark(args, Path(scratch) / "tokens.npy")
            benchmark.run()
    except (Failure, OSError) as error:
        print(f"gpu: {error}", file=sys.stderr)
        return 1
    benchmark.report()
    return benchmark.exit_status()


if __name__ == "__main__":
    sys.exit(main())
