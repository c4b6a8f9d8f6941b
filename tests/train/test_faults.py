"""Signals, budgets of time, and ranks that die or stand still."""

import fcntl
import os
import re
import signal
import subprocess
import termios
import time
from pathlib import Path

import pytest
from event_logs import assert_shows_the_metrics
from harness import (
    MPIRUN,
    TIMEOUT,
    assert_mentions,
    assert_same_bits,
    column,
    error_in,
    history,
    lines_so_far,
    metrics,
    ranks_of,
    saved_steps,
    wait_for,
    write_zeros,
)
from shims import LOSE_AN_HOUR, TAKE_SIGTERM, TAKE_SIGUSR1, watched
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ENDLESS = "train.steps=1000000"
FOUR = "parallel.pipeline=2 parallel.tensor=1"
MOE = "'model.moe={experts: 4, top_k: 2, inner: 64}' parallel.expert=2"
# In seconds, and far more than a busy machine takes for an op of the tiny model, or keeps a thread waiting.
PATIENCE = 3


def finish(job):
    return job.communicate(timeout=TIMEOUT)[1].decode()


def on_hangup(action):
    return lambda: signal.signal(signal.SIGHUP, action)


def assert_resumes_exactly(cinch, *recipe, ranks=1):
    last = f"train.stop_after={len(metrics()) + 1}"
    cinch.train(*recipe, last, ranks=ranks)
    cinch.train(*recipe, last, "output=whole", ranks=ranks)
    assert history() == history("whole")
    assert_same_bits(cinch.weights(), cinch.weights("whole"))


@pytest.mark.parametrize(
    ("number", "ranks"),
    [
        *[(number, 1) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)],
        (signal.SIGUSR1, 4),
        (signal.SIGTERM, 4),
    ],
)
def test_a_signal_to_one_rank_makes_all_save_one_step(cinch, number, ranks):
    recipe = (ENDLESS, FOUR if ranks > 1 else "")
    with cinch.start("train tiny.yaml", *recipe, ranks=ranks, preexec_fn=on_hangup(signal.SIG_DFL)) as job:
        wait_for(lambda: lines_so_far() > 2, job)
        os.kill(ranks_of(job)[ranks // 2], number)
        log = finish(job)
    assert job.returncode == 75, log
    assert_mentions(log, f"stopping for {number.name}", "run the same command again")
    assert saved_steps()[-1] == len(metrics())
    assert_resumes_exactly(cinch, *recipe, ranks=ranks)


def test_under_nohup_a_hangup_is_ignored(cinch):
    with cinch.start("train tiny.yaml", ENDLESS, preexec_fn=on_hangup(signal.SIG_IGN)) as job:
        wait_for(lines_so_far, job)
        job.send_signal(signal.SIGHUP)
        steps = lines_so_far()
        wait_for(lambda: lines_so_far() > steps + 20, job)
        job.terminate()
        assert "stopping for SIGTERM" in finish(job)


def test_a_job_whose_terminal_closes_saves(cinch):
    window, terminal = os.openpty()

    def take_terminal():
        on_hangup(signal.SIG_DFL)()
        fcntl.ioctl(2, termios.TIOCSCTTY)

    with cinch.start(
        "train tiny.yaml", ENDLESS, stderr=terminal, start_new_session=True, preexec_fn=take_terminal
    ) as job:
        os.close(terminal)
        wait_for(lambda: lines_so_far() > 2, job)
        os.close(window)
        assert job.wait(TIMEOUT) == 75
    assert saved_steps()[-1] == len(metrics())


def test_open_mpis_sigterm_abandons_the_step_whatever_the_grace(cinch):
    if b"Open MPI" not in subprocess.run([*MPIRUN, "--version"], capture_output=True, check=True).stdout:
        pytest.skip("only Open MPI's launcher kills within a second")
    with watched(cinch, after=1, action=TAKE_SIGTERM):
        log = cinch.train("parallel.pipeline=2 monitor.grace=1000", ranks=2, status=75)
    assert "step 2 is abandoned" in log
    assert saved_steps() == column("step") == [1]


def test_signals_that_land_in_a_product_corrupt_nothing(cinch):
    # oneDNN moves its stack to the heap in products that are over 252 deep, as these weight gradients are.
    recipe = (ENDLESS, "model.widths=null model.width=128 train.batch=64 train.micro_batch=64 threads=2")
    with cinch.start("train tiny.yaml", *recipe) as job:
        wait_for(lines_so_far, job)
        deadline = time.monotonic() + TIMEOUT
        while job.poll() is None and time.monotonic() < deadline:
            job.send_signal(signal.SIGUSR1)
            time.sleep(0.0002)
        log = finish(job)
    assert job.returncode == 75, log
    assert_resumes_exactly(cinch, *recipe)


@pytest.mark.parametrize("layout", ["parallel.pipeline=2", MOE])
def test_a_step_that_would_outlast_the_grace_is_abandoned(cinch, layout):
    with watched(cinch, after=1, action=TAKE_SIGUSR1):
        log = cinch.train(layout, "monitor.grace=0", ranks=2, status=75)
    assert "step 2 is abandoned" in log
    assert saved_steps() == column("step") == [1]
    assert_resumes_exactly(cinch, layout, ranks=2)


def test_a_run_whose_last_validation_is_cut_short_is_unfinished(cinch):
    # The trace appears between the last step and its validation, which would take hours.
    write_zeros("valid.npy", 1 << 31)
    with cinch.start("train tiny.yaml data.valid=valid.npy log.trace=6 monitor.grace=0", ranks=2) as job:
        wait_for(Path("run/trace.json").exists, job)
        os.kill(ranks_of(job)[1], signal.SIGUSR1)
        log = finish(job)
    assert job.returncode == 75, log
    assert saved_steps() == [6]
    assert metrics()[-1]["valid_cut"] and "valid_loss" not in metrics()[-1]
    log = cinch.train("data.valid=valid.npy train.stop_after_minutes=1e-6", status=2)
    assert_mentions(error_in(log), "no time for the last validation")

    assert "validation loss" in cinch.train("data.valid=train.txt", ranks=2)
    cinch.train("data.valid=train.txt output=whole", ranks=2)
    assert history() == history("whole")
    assert metrics()[-1].keys() == metrics("whole")[-1].keys()
    assert metrics()[-1]["valid_loss"] == metrics("whole")[-1]["valid_loss"]
    assert_shows_the_metrics(EventAccumulator("run"))
    assert "already at step 6" in cinch.train("data.valid=train.txt")


def test_tasks_that_are_cut_short_are_scored_by_the_next_job(cinch):
    Path("long.jsonl").write_text(f'{{"prompt": "a", "target": "{"b" * 100}"}}\n' * 2000)
    with cinch.start("train tiny.yaml train.tasks=long.jsonl log.trace=6 monitor.grace=0") as job:
        wait_for(Path("run/trace.json").exists, job)
        job.send_signal(signal.SIGUSR1)
        log = finish(job)
    assert job.returncode == 75, log
    assert metrics()[-1]["valid_cut"] and "task/long/loss" not in metrics()[-1]
    assert "long/loss" in cinch.run("train run train.task_examples=1").stderr
    assert "valid_cut" not in metrics()[-1] and metrics()[-1]["task/long/loss"] > 0


def test_a_budget_of_time_saves_and_stops(cinch):
    with watched(cinch, after=2, action=LOSE_AN_HOUR):
        log = cinch.train("train.stop_after_minutes=30 parallel.pipeline=2", status=75, ranks=2)
    assert "stopping for train.stop_after_minutes" in log
    assert saved_steps() == [len(metrics())] == [2]
    log = cinch.train("train.stop_after_minutes=1e-6", status=2)
    assert_mentions(error_in(log), "no time for a step")


@pytest.mark.parametrize(
    ("number", "victim", "verdict"),
    [(signal.SIGKILL, 2, "died"), (signal.SIGSTOP, 2, "has not answered"), (signal.SIGSTOP, 0, "has not answered")],
)
def test_a_rank_that_is_killed_or_stopped_ends_the_job(cinch, number, victim, verdict):
    with watched(cinch), cinch.start("train tiny.yaml", ENDLESS, FOUR, f"monitor.timeout={PATIENCE}", ranks=4) as job:
        wait_for(lambda: lines_so_far() > 2, job)
        ranks = ranks_of(job)
        wait_for(lambda: all(Path(f"beat-{pid}").exists() for pid in ranks), job)
        os.kill(ranks[victim], number)
        log = finish(job)
    assert job.returncode not in (0, 75), log
    assert re.match(rf"rank {victim} on {os.uname().nodename} {verdict}.* in step \d+ \(", error_in(log)), log


def test_a_job_that_is_suspended_whole_carries_on(cinch):
    with watched(cinch), cinch.start("train tiny.yaml", ENDLESS, f"monitor.timeout={PATIENCE}", ranks=2) as job:
        wait_for(lambda: lines_so_far() > 2, job)
        ranks = ranks_of(job)
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(PATIENCE + 0.5)
        for pid in ranks:
            Path(f"beat-{pid}").unlink(missing_ok=True)
            os.kill(pid, signal.SIGCONT)
        steps = lines_so_far()
        wait_for(lambda: lines_so_far() > steps + 2 and all(Path(f"beat-{pid}").exists() for pid in ranks), job)
        os.kill(ranks[0], signal.SIGUSR1)
        log = finish(job)
    assert job.returncode == 75, log


def test_a_rank_that_is_stuck_in_a_call_is_named(cinch):
    # Opening a pipe that nobody reads never returns.
    Path("run").mkdir()
    os.mkfifo("run/trace.json.cinch.partial")
    log = cinch.train(f"log.trace=2 monitor.timeout={PATIENCE}", ranks=2, status=1)
    assert re.match(r"rank 0 on \S+ hangs in step 2 ", error_in(log)), log
    assert "waiting for all ranks" in log


def test_a_slow_rank_is_reported(cinch):
    with watched(cinch, after=2, action=LOSE_AN_HOUR):
        log = cinch.train("parallel.pipeline=1 parallel.tensor=1 train.steps=3", ranks=2)
    assert f"rank 1 on {os.uname().nodename} is slow: in step 3" in log
