"""Writes sweeps into `out`, makes up their results, and runs their arrays on a stand-in for Slurm."""

import json
import os
import subprocess
from pathlib import Path

from harness import TIMEOUT


def write(section, more="", name="grid.yaml"):
    Path(name).write_text(f"extends: tiny.yaml\noutput: out\n{more}\nsweep: {section}\n")


def sweep(cinch, *arguments, **options):
    return json.loads(cinch.run("sweep grid.yaml --json", *arguments, **options).stdout)


def states(results):
    return {run["name"]: run["state"] for c in results["configurations"] for run in c["runs"]}


def folder(name):
    return Path("out/runs", name)


def starts(name):
    return (folder(name) / "train.log").read_text().count("cinch sweep: starting")


def make_up(name, loss, steps=6, seconds=1):
    """Takes the run on to a checkpoint after `steps`."""
    (folder(name) / f"checkpoints/step-{steps:08}").mkdir(parents=True)
    line = {"step": steps, "loss": loss, "step_seconds": seconds, "peak_memory_bytes": 1}
    with (folder(name) / "metrics.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


def table(cinch):
    return json.loads(cinch.run("sweep out --json").stdout)


SLURM = r"""#!/bin/bash
name=${0##*/}
[[ $name == srun ]] || echo "$name $*" >>"$HOME/calls"
case $name in
  srun)
    while [[ $1 == --* ]]; do shift; done
    [[ -z $FAIL ]] || exit "$FAIL"
    exec "$@" ;;
  squeue) echo RUNNING 0 N/A N/A None ;;
esac
"""


def run_task(cinch, index, job=7, **variables):
    if not Path("bin").exists():
        Path("bin").mkdir()
        for name in "srun", "squeue", "scontrol", "sbatch":
            Path("bin", name).write_text(SLURM)
            Path("bin", name).chmod(0o755)
    variables |= {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", "HOME": os.getcwd()}
    variables |= {"SLURM_ARRAY_JOB_ID": str(job), "SLURM_ARRAY_TASK_ID": str(index)}
    script = Path("sweep.sh").resolve()
    return subprocess.run(script, cwd="/", env=cinch.environment | variables, timeout=TIMEOUT).returncode


def calls(name):
    return [line for line in Path("calls").read_text().splitlines() if line.startswith(name)]
