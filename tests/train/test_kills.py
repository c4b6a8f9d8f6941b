"""Runs that are killed at random moments and damaged at random places. CINCH_KILLS sets the least number of kills."""

import contextlib
import fcntl
import os
import random
import resource
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

from harness import (
    TIMEOUT,
    assert_same_bits,
    checkpoint,
    cut_short,
    error_in,
    history,
    lines_so_far,
    ranks_of,
    saved_steps,
    wait_for,
)

KILLS = int(os.environ.get("CINCH_KILLS", "12"))
STEPS = 60
# A save is nearly always under way.
RECIPE = f"train.steps={STEPS} checkpoint.every=2 checkpoint.keep=3 model.vocab=2000 train.micro_batch=2"
LAYOUTS = [
    (1, ""),
    (3, "parallel.shard_weights=3 train.batch=8"),  # And one replica has a micro-batch more.
    (2, "parallel.pipeline=2"),
    (1, "checkpoint.background=false"),
    (2, "parallel.pipeline=1"),
    (4, "parallel.shard_weights=2 parallel.tensor=1 parallel.pipeline=2 optimizer.kind=muon"),
]


def flip_a_bit(path, chance):
    content = bytearray(path.read_bytes())
    content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
    path.write_bytes(content)


def is_locked(run):
    if not os.path.isdir(run):
        return False
    folder = os.open(run, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    except BlockingIOError:
        return True
    finally:
        os.close(folder)


def kill_once(cinch, command, ranks, run, chance):
    """Whether the job was killed before it could finish."""
    start = max(saved_steps(run), default=0)
    with cinch.start(command, ranks=ranks, stderr=subprocess.PIPE) as job:
        # One kill in five lands in start-up.
        if chance.random() < 0.8:
            target, seen = start + chance.randrange(1, 9), lines_so_far(run)
            while job.poll() is None and (lines_so_far(run) < target or lines_so_far(run) == seen):
                time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.03))
        for pid in chance.sample(found := ranks_of(job), min(1, len(found))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        log = job.communicate(timeout=TIMEOUT)[1].decode()
    # mpirun does not wait for the ranks that it kills, and one that is in a sync takes a while to die.
    wait_for(lambda: not is_locked(run))
    assert job.returncode != 2, log
    return job.returncode != 0


def fill_the_disk(cinch, command, chance):
    size = chance.randrange(1000, 300_000)
    with cinch.start(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))) as job:
        log = job.communicate(timeout=TIMEOUT)[1].decode()
    assert job.returncode == 1, log
    assert "File too large" in error_in(log)


def test_every_run_ends_as_the_unbroken_one(cinch):
    chance = random.Random(1)
    met = Counter()
    for number in range(10**6):
        ranks, layout = LAYOUTS[number % len(LAYOUTS)]
        run, whole = f"run-{number}", f"whole-{number % len(LAYOUTS)}"
        command = f"train tiny.yaml {RECIPE} {layout} output={run}"
        for _ in range(min(12, KILLS // 4)):
            if not kill_once(cinch, command, ranks, run, chance) or STEPS in saved_steps(run):
                break
            met["kills"] += 1
            met["kills within a save"] += any(Path(run, "checkpoints").glob("partial-*"))
            fault = chance.choice(["flipped bits", "truncations", "full disks", "", ""])
            if fault == "full disks" and ranks == 1:
                fill_the_disk(cinch, command, chance)
            elif fault and fault != "full disks" and len(saved_steps(run)) > 2:
                folder = checkpoint(saved_steps(run)[-1], run)
                victim = chance.choice([*sorted(folder.glob("rank-*")), folder / "manifest.json"])
                flip_a_bit(victim, chance) if fault == "flipped bits" else cut_short(victim)
            else:
                continue
            met[fault] += 1
        cinch.run(command, ranks=ranks)
        cinch.train(RECIPE, layout, f"output={whole}", ranks=ranks)
        assert history(run) == history(whole)
        assert_same_bits(cinch.weights(run), cinch.weights(whole))
        met["runs"] += 1
        if met["kills"] >= KILLS:
            break
    print(dict(met))
