"""Runs programs to their end, alternately, and reads what they leave."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.programs import Failure, Json, Programs, environment_of, read_steps


@dataclass(frozen=True)
class Usage:
    """Of a command, from start to exit."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident, of its largest process
    output: str


@dataclass(frozen=True)
class Run:
    steps: list[Json]  # the lines of metrics.jsonl
    usage: Usage
    files: dict[str, Json]  # plan.json and the like, by name

    def file(self, name: str) -> Json:
        if name not in self.files:
            raise Failure(f"the run left no {name}")
        return self.files[name]


Job = Callable[[], list[Run]]  # several runs if they take place at once


def execute(command: list[str], environment: dict[str, str] | None = None) -> Usage:
    """The kernel's peak memory is never below this process's own, which is why nothing here imports PyTorch."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        if process.returncode:
            log.seek(0)
            text = (output.read() + log.read()).rstrip()[-4000:]
            raise Failure(f"{shlex.join(command)} exited with status {process.returncode}:\n{text}")
        return Usage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output.read())


def run_to_end(command_for: Callable[[Path], list[str]], environment: dict[str, str]) -> Run:
    """`command_for` is given the run's folder."""
    with tempfile.TemporaryDirectory(prefix="cinch-benchmark-") as scratch:
        output = Path(scratch) / "run"
        usage = execute(command_for(output), environment)
        files = {path.name: json.loads(path.read_text()) for path in output.glob("*.json")}
        return Run(read_steps(output), usage, files)


def run_program(programs: Programs, name: str, *overrides: str, launcher: Sequence[str] = ()) -> list[Run]:
    return [run_to_end(lambda output: [*launcher, *programs.command(name, output, *overrides)], environment_of(name))]


def alternate(jobs: Mapping[str, Job], rounds: int) -> dict[str, list[Run]]:
    """Takes the jobs in turn, so that a drift in the machine's speed reaches all of them."""
    runs: dict[str, list[Run]] = {name: [] for name in jobs}
    for index in range(rounds):
        for name, job in jobs.items():
            latest = job()
            if any(len(run.steps) < 2 for run in latest):
                raise Failure("the first step is not timed, so train.steps must be at least 2")
            runs[name] += latest
            print(f"round {index + 1}/{rounds}: {name}: {median_seconds(latest):.3f} s/step", file=sys.stderr)
    return runs


def median_seconds(runs: list[Run]) -> float:
    return float(statistics.median(step["step_seconds"] for run in runs for step in run.steps[1:]))


def difference(runs: list[Run], reference: Run) -> float:
    """The largest relative one, in any step's loss or gradient norm."""
    pairs = [pair for run in runs for pair in zip(run.steps, reference.steps, strict=True)]
    return float(max(abs(step[key] / wanted[key] - 1) for step, wanted in pairs for key in ("loss", "grad_norm")))


def required(record: Json, key: str) -> Any:
    if record.get(key) is None:
        raise Failure(f"cinch reported no {key}")
    return record[key]


def largest(runs: list[Run], key: str) -> int:
    return int(max(required(step, key) for run in runs for step in run.steps))


def work_of_step(run: Run) -> tuple[int, float]:
    """Tokens and FLOPs, from a run of cinch."""
    first = run.steps[0]
    return first["tokens"], first["flops_per_second"] * first["step_seconds"]
