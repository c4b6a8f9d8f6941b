"""Lets running programs take one step each in turn, so that even a drift within seconds reaches them all alike."""

import contextlib
import math
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks.harness.programs import Failure, read_steps

ENDLESS = "train.steps=1000000"
POLL_SECONDS = 0.004


class Paused:
    """A trainer that is suspended between its steps, which are therefore timed from outside."""

    def __init__(self, process: subprocess.Popen[bytes], output: Path, log: Path) -> None:
        self.process, self.output, self.log = process, output, log

    def written(self) -> int:
        metrics = self.output / "metrics.jsonl"
        return metrics.stat().st_size if metrics.exists() else 0

    def step(self) -> float:
        before, start = self.written(), time.perf_counter()
        os.killpg(self.process.pid, signal.SIGCONT)
        while self.written() == before:
            if self.process.poll() is not None:
                raise Failure(f"a trainer exited with status {self.process.returncode}:\n{self.log.read_text()}")
            time.sleep(POLL_SECONDS)
        os.killpg(self.process.pid, signal.SIGSTOP)
        seconds = time.perf_counter() - start
        losses = [row["loss"] for row in read_steps(self.output) if "loss" in row]
        if not all(loss is not None and math.isfinite(loss) for loss in losses):
            raise Failure("a trainer diverged; lower optimizer.lr")
        return seconds


@contextlib.contextmanager
def paused(command_for: Callable[[Path], list[str]], environment: dict[str, str]) -> Iterator[Paused]:
    """Starts a trainer of one process, and takes its first step. `command_for` is given the run's folder."""
    with tempfile.TemporaryDirectory(prefix="cinch-benchmark-") as scratch:
        output, log = Path(scratch) / "run", Path(scratch) / "log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command_for(output),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=environment,
                process_group=0,
            )
        try:
            trainer = Paused(process, output, log)
            trainer.step()
            yield trainer
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group includes PyTorch's compile workers
            process.wait()


def step_in_lockstep(trainers: Mapping[str, Paused], rounds: int) -> dict[str, list[float]]:
    """Seconds per step. Every other round goes backwards."""
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for index in range(rounds):
        for name in reversed(seconds) if index % 2 else seconds:
            seconds[name].append(trainers[name].step())
    return seconds


def ratio_of(above: list[float], below: list[float]) -> tuple[float, str]:
    """The median of the rounds' ratios, and a cell that also gives their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    median = statistics.median(ratios)
    return median, f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
