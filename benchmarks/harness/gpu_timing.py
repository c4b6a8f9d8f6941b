"""Times one training run against a deadline, and ends it as soon as it has taken its steps."""

import contextlib
import json
import math
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.programs import CINCH, Json, Programs, environment_of, read_steps

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Timing:
    step_seconds: list[float]
    loss: float  # of the last timed step
    gpu: str = ""
    notes: list[str] = field(default_factory=list)
    ops: list[Json] = field(default_factory=list)  # of one further step

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds)


@dataclass(frozen=True)
class NotMeasured:
    reason: str
    failed: bool = False


def run_until(command: list[str], name: str, output: Path, log: Path, steps: int, seconds: float) -> int | None:
    """Returns the exit status, or None if it was ended here: cinch would go on to save tens of gigabytes."""
    deadline = time.monotonic() + seconds
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment_of(name),
            start_new_session=True,
        )
    try:
        while process.poll() is None and len(read_steps(output)) < steps and time.monotonic() < deadline:
            time.sleep(0.05)
        return process.returncode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group includes PyTorch's compile workers
        process.wait()


def time_run(programs: Programs, name: str, timed_steps: int, seconds: float) -> Timing | NotMeasured:
    # cinch profiles one more step, which is slowed by that and not timed.
    end = WARM_UP_STEPS + timed_steps
    steps, extra = (end + 1, ["log.profile=true"]) if name == CINCH else (end, [])
    with tempfile.TemporaryDirectory(prefix="cinch-gpu-") as scratch:
        output, log_path = Path(scratch) / "run", Path(scratch) / "log"
        command = programs.command(name, output, f"train.steps={steps}", *extra)
        status = run_until(command, name, output, log_path, steps, seconds)
        rows, log = read_steps(output), log_path.read_text(errors="replace")
        if len(rows) < steps and status is None:
            return NotMeasured(f"{len(rows)} of {steps} steps were done in its {seconds:.0f} s")
        if len(rows) < steps:
            return NotMeasured("\n    ".join([f"it exited with status {status}:", *log.splitlines()[-15:]]), True)
        if not all(math.isfinite(float(row[key] or "nan")) for row in rows for key in ("loss", "grad_norm")):
            return NotMeasured("a loss or gradient was not finite", True)
        times, loss = [row["step_seconds"] for row in rows[WARM_UP_STEPS:end]], rows[end - 1]["loss"]
        if name != CINCH:
            return Timing(times, loss)
        gpu = re.search(r"^device +\w+: (.*), \w+$", log, re.MULTILINE)
        notes = re.findall(r"^note: (.*)", log, re.MULTILINE)
        ops = json.loads((output / "profile.json").read_text())["ops"]
        return Timing(times, loss, gpu[1] if gpu else "", notes, ops)
