"""The command line that the CPU benchmarks share."""

import argparse
import os
from collections.abc import Collection
from pathlib import Path

from benchmarks.harness.programs import DEFAULT_CINCH


def parse_workload(parser: argparse.ArgumentParser, *references: Path, rounds: int = 3) -> argparse.Namespace:
    """Adds the shared arguments and parses. The result also holds `config`, `overrides` and `with_targets`."""
    parser.add_argument(
        "workload",
        nargs="*",
        metavar="CONFIG|key=value",
        help=f"a configuration (default: {references[0].name}) and overrides, which reach every program",
    )
    parser.add_argument("--rounds", type=int, default=rounds, help=f"runs of each program (default: {rounds})")
    parser.add_argument("--cinch", default=DEFAULT_CINCH, help="default: $CINCH or build/cinch")
    args = parser.parse_intermixed_args()

    args.overrides = [word for word in args.workload if "=" in word]
    configs = [Path(word) for word in args.workload if "=" not in word] or [references[0]]
    if len(configs) > 1:
        parser.error(f"expected one configuration, got {len(configs)}")
    args.config = configs[0]
    if any(word.startswith(("threads=", "device=", "output=")) for word in args.overrides):
        parser.error("threads, device and output are set by the benchmark; see --help")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    # The targets are stated for the references; only their length may change.
    args.with_targets = args.config.resolve() in references and all(
        o.startswith("train.steps=") for o in args.overrides
    )
    return args


def add_only_option(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    """`only` is then a list of the chosen names, or of all."""

    def chosen(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(names):
            raise argparse.ArgumentTypeError(f"no {min(unknown)!r}; choose from {', '.join(names)}")
        return [name for name in names if name in text.split(",")]

    parser.add_argument("--only", type=chosen, default=list(names), metavar="NAME,...", help=f"of {', '.join(names)}")


def refuse_layout(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if any(word.startswith("parallel") for word in args.overrides):
        parser.error("parallel is set by the benchmark")


def pin_to_cores(parser: argparse.ArgumentParser, count: int) -> list[int]:
    """Confines this process, and so every program, to the first cores that it may use."""
    available = sorted(os.sched_getaffinity(0))
    if not 1 <= count <= len(available):
        parser.error(f"cannot run on {count} cores: from 1 to {len(available)} are available")
    os.sched_setaffinity(0, available[:count])
    return available[:count]
