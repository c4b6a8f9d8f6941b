"""Runs one step within its time, judges it, and leaves none of its processes behind."""

import contextlib
import ctypes
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from steps import Step

PASSED, PARTIAL, FAILED, SKIPPED = "passed", "partial", "FAILED", "skipped"
PR_SET_CHILD_SUBREAPER = 36
LEAST_SECONDS = 20  # no step starts with less
REPORTING_SECONDS = 8  # kept back from a step that watches its own time


@dataclass(frozen=True)
class Outcome:
    verdict: str
    reason: str = ""
    seconds: float = 0
    log: str = ""


def adopt_orphans() -> None:
    """Ranks leave their launcher's process group. As our children they can still be found once it is dead."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def end_descendants() -> None:
    """Gives up after a while, since a process that is stuck in the GPU's driver cannot be killed."""
    deadline = time.monotonic() + 5
    while (pids := children()) and time.monotonic() < deadline:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        time.sleep(0.02)


def judge(step: Step, status: int, output: str) -> tuple[str, str]:
    if step.refusal and step.refusal in output:
        return SKIPPED, f"the tool says '{step.refusal}'"
    if status == step.partial_status:
        return PARTIAL, "some figures were not measured"
    if status != 0:
        return FAILED, f"exit status {status}" if status > 0 else f"killed by signal {-status}"
    return (PASSED, "") if re.search(step.success, output) else (FAILED, "it ran no test")


def run_step(step: Step, seconds_left: float) -> Outcome:
    if step.obstacle:
        return Outcome(SKIPPED, step.obstacle)
    if seconds_left < LEAST_SECONDS:
        return Outcome(SKIPPED, "the time budget was spent")
    limit = min(step.seconds, seconds_left)
    command = [*map(str, step.command), *([f"--budget={limit - REPORTING_SECONDS:.0f}"] if step.takes_budget else [])]
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="cinch-kit-") as scratch, tempfile.TemporaryFile() as log:
        environment = dict(os.environ) | step.environment | {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1"}
        status, trouble = None, f"no end within {limit:.0f} s"
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            if limit < step.seconds:
                trouble += ", which was all that the budget had left"
        except OSError as error:
            trouble = f"it did not start: {error}"
        finally:
            end_descendants()
        log.seek(0)
        output = log.read().decode(errors="replace")
    verdict, reason = (FAILED, trouble) if status is None else judge(step, status, output)
    tail = [f"$ {shlex.join(command)}", *output.splitlines()[-step.tail_lines :]]
    return Outcome(verdict, reason, time.monotonic() - start, "\n".join(tail))
