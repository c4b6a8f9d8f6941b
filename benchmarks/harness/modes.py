"""Chooses the modes in which cinch and PyTorch meet on this CPU, so that each runs at its fastest.

A probe of PyTorch's matmuls picks a back end for each precision, and drops a precision that is far behind. What is
left takes whole runs, eager and compiled, and the reports compare with the fastest.
"""

import argparse
import json
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from benchmarks.harness.cpu_timing import Job, execute, run_program
from benchmarks.harness.programs import (
    CINCH,
    COMPILED,
    COMPILING,
    EAGER,
    Failure,
    Programs,
    environment_of,
    pytorch_version,
)

PRECISION_KEY = "train.precision="
# Of the best matmul throughput. Autocast adds casts, so fp32 can win a whole step with matmuls at half bf16's speed.
CONTENDING_FRACTION = 0.4
# oneDNN is on by default, and stays so unless it loses by more than the probe's noise.
ONEDNN_MARGIN = 1.1


@dataclass(frozen=True)
class Matmuls:
    """A way for PyTorch to multiply, with its FLOP/s in the probe."""

    precision: str
    blas: str
    onednn: bool
    throughput: float
    fp32_attention: bool = False

    def __str__(self) -> str:
        precision = self.precision + (" with fp32 attention" if self.fp32_attention else "")
        return f"{precision}, {self.blas}, oneDNN {'on' if self.onednn else 'off'}"

    @property
    def flags(self) -> list[str]:
        return ["--no-onednn"] * (not self.onednn) + ["--fp32-attention"] * self.fp32_attention


@dataclass(frozen=True)
class Peer:
    program: str
    matmuls: Matmuls

    def __str__(self) -> str:
        return f"{self.program} ({self.matmuls})"

    @property
    def words(self) -> list[str]:
        return [PRECISION_KEY + self.matmuls.precision, *self.matmuls.flags]


def cpu_field(name: str) -> str:
    found = re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def has_bf16() -> bool:
    return "avx512_bf16" in cpu_field("flags").split()


def cpu_name() -> str:
    """With the family and model, since a virtual machine's name for its CPU may leave out the generation."""
    name = cpu_field("model name")
    name = f"{name} (family {cpu_field('cpu family')}, model {cpu_field('model')})" if name else platform.machine()
    return f"{name}, {'with' if has_bf16() else 'without'} AVX-512 bf16"


def cinch_precision() -> str:
    return "bf16" if has_bf16() else "fp32"


@cache
def probe(threads: int) -> dict[str, Matmuls]:
    """PyTorch's faster back end for each precision."""
    if pytorch_version() is None:
        raise Failure("this Python has no PyTorch; use benchmarks/run")
    command = [sys.executable, "-m", "benchmarks.pytorch.probe", f"--threads={threads}"]
    ways = [Matmuls(**row) for row in json.loads(execute(command, environment_of(EAGER)).output)]
    for way in ways:
        print(f"PyTorch's matmuls in {way}: {way.throughput / 1e9:.0f} GFLOP/s", file=sys.stderr)
    ways.sort(key=lambda way: way.throughput * (ONEDNN_MARGIN if way.onednn else 1))
    return {way.precision: way for way in ways}


def contenders(threads: int) -> list[Matmuls]:
    ways = probe(threads).values()
    return [way for way in ways if way.throughput >= CONTENDING_FRACTION * max(way.throughput for way in ways)]


class Contest:
    """A workload for cinch and its peers. A `train.precision` among the overrides binds them all."""

    def __init__(self, cinch: str, config: Path, overrides: list[str], threads: int, peers: Sequence[str]) -> None:
        chosen = [word.removeprefix(PRECISION_KEY) for word in overrides if word.startswith(PRECISION_KEY)]
        self.programs = Programs(
            cinch, config, overrides if chosen else [PRECISION_KEY + cinch_precision(), *overrides], "cpu", threads
        )
        # cinch has checked the value, and whatever is not bf16 means fp32 on a CPU.
        self.precision = cinch_precision() if not chosen else "bf16" if chosen[-1] == "bf16" else "fp32"
        self.peers = [
            Peer(program, matmuls)
            for program in peers
            for matmuls in ([probe(threads)[self.precision]] if chosen else contenders(threads))
        ]

    def __str__(self) -> str:
        return f"cinch runs in {self.precision}" + (f", beside {'; '.join(map(str, self.peers))}" if self.peers else "")

    def peer_jobs(self) -> dict[str, Job]:
        return {str(peer): partial(run_program, self.programs, peer.program, *peer.words) for peer in self.peers}

    def jobs(self) -> dict[str, Job]:
        return {CINCH: partial(run_program, self.programs, CINCH)} | self.peer_jobs()

    def fill_compile_cache(self) -> None:
        """Compiling would otherwise count towards a run's peak memory."""
        for peer in self.peers:
            if peer.program in COMPILING:
                print(f"filling the compile cache of {peer} (minutes, the first time)", file=sys.stderr)
                run_program(self.programs, peer.program, *peer.words, "train.steps=1")


def add_eager_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which may be the faster")


def trainers(eager: bool) -> list[str]:
    return [EAGER] if eager else [EAGER, COMPILED]
