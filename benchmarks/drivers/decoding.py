"""Compares the batched decoding throughput and the KV cache of a bowtie with those of its constant-width twin."""

import argparse
import json
import random
import statistics
import string
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.drivers.checkpoints import positive
from benchmarks.harness.cpu_arguments import pin_to_cores
from benchmarks.harness.cpu_report import print_table
from benchmarks.harness.cpu_timing import Usage, execute
from benchmarks.harness.modes import cinch_precision, cpu_name
from benchmarks.harness.programs import CONFIGS, DEFAULT_CINCH, Failure

CORES = 2


@dataclass(frozen=True)
class Decoded:
    usage: Usage
    tokens_per_second: float  # of all prompts together, after the first token of each
    cache_bytes: int


def take_tiny_step(cinch: str, preset: str, run: Path) -> None:
    """Leaves a checkpoint of the preset's full size, in a run that is not finished."""
    data = [f"data.train={CONFIGS / 'tokens.npy'}", "data.sequence=8", "train.batch=1", "train.stop_after=1"]
    execute([cinch, "train", preset, *data, "device=cpu", f"output={run}"])


def write_prompts(path: Path, prompts: list[str]) -> None:
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def decode(cinch: str, run: Path, prompts: Path, tokens: int, *words: str) -> Decoded:
    """The prompts must make one batch: the throughput is taken over the time of the one that goes on longest."""
    command = [cinch, "generate", str(run), "--prompts", str(prompts), f"--tokens={tokens}", "--greedy", "device=cpu"]
    usage = execute([*command, *words])
    records = [json.loads(line) for line in usage.output.splitlines()]
    passes = [len(record["ids"]) - (record["stop"] != "eos") for record in records]
    if not any(passes):
        raise Failure("every prompt ended with its first token, so no throughput can be taken")
    seconds = max(passes) / records[passes.index(max(passes))]["tokens_per_second"]
    return Decoded(usage, sum(passes) / seconds, sum(record["cache_bytes"] for record in records))


def measure(args: argparse.Namespace, work: Path) -> dict[str, list[Decoded]]:
    results: dict[str, list[Decoded]] = {args.preset: [], f"{args.preset}-constant": []}
    for preset in results:
        take_tiny_step(args.cinch, preset, work / preset)
    prompts, draw = work / "prompts.jsonl", random.Random(0)
    write_prompts(prompts, ["".join(draw.choices(string.ascii_letters, k=args.context)) for _ in range(args.prompts)])
    words = ["--tokenizer=bytes", f"data.sequence={args.context + args.tokens}", f"train.precision={args.precision}"]
    for index in range(args.rounds):
        for preset, runs in results.items():
            runs.append(decode(args.cinch, work / preset, prompts, args.tokens, *words, f"threads={CORES}"))
            print(f"round {index + 1}: {preset}: {runs[-1].tokens_per_second:.1f} tokens/s", file=sys.stderr)
    return results


def print_report(results: dict[str, list[Decoded]]) -> None:
    rows, figures = [], []
    for preset, runs in results.items():
        throughputs = [run.tokens_per_second for run in runs]
        throughput, cache, peak = (
            statistics.median(throughputs),
            runs[0].cache_bytes / 2**20,
            runs[0].usage.peak_bytes / 2**20,
        )
        rows.append(
            [
                f"`{preset}`",
                f"{throughput:.1f} ({min(throughputs):.1f} to {max(throughputs):.1f})",
                f"{cache:,.1f}",
                f"{peak:,.0f}",
            ]
        )
        figures.append((throughput, cache, peak))
    rows.append(["The bowtie over its twin", *(f"{ours / twin:.3f}" for ours, twin in zip(*figures, strict=True))])
    print_table(["Model", "Tokens/s (range over rounds)", "KV cache, MiB", "Peak MiB"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--preset", default="200m", help="its twin is PRESET-constant (default: %(default)s)")
    add("--prompts", type=int, choices=range(1, 33), default=16, metavar="1..32", help="default: %(default)s")
    add("--context", type=positive, default=256, help="tokens in each prompt (default: %(default)s)")
    add("--tokens", type=positive, default=32, help="to write for each (default: %(default)s)")
    add("--precision", choices=("fp32", "bf16"), default=cinch_precision(), help="default here: %(default)s")
    add("--rounds", type=positive, default=3)
    add("--cinch", default=DEFAULT_CINCH, help="default: $CINCH or build/cinch")
    args = parser.parse_args()
    cores = pin_to_cores(parser, CORES)
    try:
        with tempfile.TemporaryDirectory(prefix="cinch-decoding-") as work:
            results = measure(args, Path(work))
    except (Failure, OSError) as error:
        print(f"decoding: {error}", file=sys.stderr)
        return 1
    print(f"{args.prompts} prompts of {args.context} tokens, and {args.tokens} more for each, in {args.precision}")
    print(f"Cores {cores} of {cpu_name()}")
    print_report(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
