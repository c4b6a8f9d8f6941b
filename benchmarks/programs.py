"""The programs that the benchmarks time: how to start each on a workload, and how to read its steps."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
DEFAULT_CINCH = os.environ.get("CINCH", str(ROOT / "build" / "cinch"))

CINCH, EAGER, COMPILED = "cinch", "PyTorch eager", "PyTorch compiled"

Json = dict[str, Any]


class Failure(Exception):
    """A program under test failed, or left nothing to measure."""


def plan(cinch: str, *workload: str) -> Json:
    result = subprocess.run([cinch, "plan", *workload, "--json"], capture_output=True, text=True, check=False)
    if result.returncode:
        raise Failure(result.stderr.rstrip())
    return dict(json.loads(result.stdout))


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
    """The three programs, set up for one workload. `device` is in cinch's terms."""

    def __init__(self, cinch: str, config: Path, overrides: list[str], device: str, threads: int) -> None:
        self.cinch = cinch
        self.workload = [str(config), *overrides]
        self.device = device
        self.threads = threads
        self.plan = plan(cinch, *self.workload, f"device={device}")

    def command(self, name: str, output: Path, *overrides: str) -> list[str]:
        if name == CINCH:
            settings = [f"output={output}", f"threads={self.threads}", f"device={self.device}"]
            return [self.cinch, "train", *self.workload, *overrides, *settings]
        command = [sys.executable, str(HERE / "torch_trainer.py"), *self.workload, *overrides]
        command += [f"model.widths={self.plan['widths']}", f"--output={output}", f"--threads={self.threads}"]
        command += ["--device=cuda"] if self.device == "cuda" else []
        return command + (["--compile"] if name == COMPILED else [])
