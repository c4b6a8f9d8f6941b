"""The programs that the benchmarks time: how to start each on a workload, and how to read its steps."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "benchmarks" / "configs"
DEFAULT_CINCH = os.environ.get("CINCH", str(ROOT / "build" / "cinch"))

CINCH, EAGER, COMPILED = "cinch", "PyTorch eager", "PyTorch compiled"
PIPELINED, PIPELINED_COMPILED = "torch.distributed.pipelining eager", "torch.distributed.pipelining compiled"
DDP, DDP_COMPILED = "DistributedDataParallel eager", "DistributedDataParallel compiled"
FSDP, FSDP_COMPILED = "FSDP2 eager", "FSDP2 compiled"
COMPILING = (COMPILED, PIPELINED_COMPILED, DDP_COMPILED, FSDP_COMPILED)
# The module and flags of each program that starts ranks of its own.
DISTRIBUTED = {
    **dict.fromkeys((PIPELINED, PIPELINED_COMPILED), ("benchmarks.pytorch.pipeline",)),
    **dict.fromkeys((DDP, DDP_COMPILED), ("benchmarks.pytorch.replicas",)),
    **dict.fromkeys((FSDP, FSDP_COMPILED), ("benchmarks.pytorch.replicas", "--fsdp")),
}

Json = dict[str, Any]


class Failure(Exception):
    """A program under test failed, or left nothing to measure."""


def plan(cinch: str, *workload: str) -> Json:
    result = subprocess.run([cinch, "plan", *workload, "--json"], capture_output=True, text=True, check=False)
    if result.returncode:
        raise Failure(result.stderr.rstrip())
    return dict(json.loads(result.stdout))


def pytorch_version() -> str | None:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None


def environment_of(name: str) -> dict[str, str]:
    """Adds defaults that favour PyTorch; the caller's own variables take precedence."""
    if name == CINCH:
        return dict(os.environ)
    defaults = {"TORCHINDUCTOR_CACHE_DIR": str(ROOT / ".cache" / "inductor")}
    # Under glibc's allocator PyTorch takes more page faults and peaks higher.
    tcmalloc = Path(sys.prefix) / "lib" / "libtcmalloc_minimal.so"
    if tcmalloc.exists():
        defaults["LD_PRELOAD"] = str(tcmalloc)
    return defaults | dict(os.environ)


def read_steps(output: Path) -> list[Json]:
    """The whole lines of metrics.jsonl, which may still be growing."""
    path = output / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Programs:
    """The programs, set up for one workload. `device` is in cinch's terms."""

    def __init__(self, cinch: str, config: Path, overrides: list[str], device: str, threads: int) -> None:
        self.cinch = cinch
        self.workload = [str(config), *overrides]
        self.device = device
        self.threads = threads
        self.plan = plan(cinch, *self.workload, f"device={device}")

    def command(self, name: str, output: Path, *overrides: str, threads: int | None = None) -> list[str]:
        """A distributed PyTorch program takes its threads as one rank each."""
        threads = threads or self.threads
        if name == CINCH:
            settings = [f"output={output}", f"threads={threads}", f"device={self.device}"]
            return [self.cinch, "train", *self.workload, *overrides, *settings]
        arguments = [*self.workload, *overrides, f"model.widths={self.plan['widths']}", f"--output={output}"]
        arguments += ["--compile"] if name in COMPILING else []
        if name in DISTRIBUTED:
            return [sys.executable, "-m", *DISTRIBUTED[name], *arguments, f"--ranks={threads}"]
        command = [sys.executable, "-m", "benchmarks.pytorch.trainer", *arguments, f"--threads={threads}"]
        return command + (["--device=cuda"] if self.device == "cuda" else [])
