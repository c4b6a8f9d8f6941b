"""Saves beside training, what is kept, claims on a run, and branches."""

import contextlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import (
    TIMEOUT,
    TOKENS,
    assert_mentions,
    assert_same_bits,
    checkpoint,
    column,
    cut_short,
    error_in,
    history,
    lines_so_far,
    read_checkpoint,
    saved_steps,
    snapshot,
    wait_for,
)
from shims import LOSE_AN_HOUR, preload, watched

SLOW_DISK = "#include <unistd.h>\nint fsync(int file) { return usleep(40000); }"
FULL_FOR_RANK_1 = r"""#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int fsync(int file) {
  char link[64], path[4096] = {0};
  sprintf(link, "/proc/self/fd/%d", file);
  errno = ENOSPC;
  return readlink(link, path, 4095) > 0 && strstr(path, "rank-00001") ? -1 : 0;
}"""
NO_DELETING = """#include <errno.h>
int unlinkat() { errno = EBUSY; return -1; }
int remove() { errno = EBUSY; return -1; }"""
NO_LOCKS = "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
# CALL fails with the errno CAUSE on a file whose path holds PART, if WHEN holds too.
FAILING_CALL = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
long readlink(const char*, char*, size_t);
int access(const char*, int);
long CALL(int file, long second, long third, long fourth) {
  char link[64], path[4096] = {0};
  sprintf(link, "/proc/self/fd/%d", file);
  if (readlink(link, path, 4095) > 0 && strstr(path, PART) && WHEN) return errno = CAUSE, -1;
  return ((long (*)(int, long, long, long))dlsym(RTLD_NEXT, NAME))(file, second, third, fourth);
}
long LARGE_CALL(int file, long second, long third, long fourth) { return CALL(file, second, third, fourth); }"""


@contextlib.contextmanager
def failing(cinch, call, part, cause, when="1"):
    macros = {"CALL": call, "NAME": f'"{call}"', "PART": f'"{part}"', "CAUSE": cause, "WHEN": when}
    macros["LARGE_CALL"] = f"{call}64"  # As some builds of HDF5 name it.
    preload(cinch, "".join(f"#define {name} {text}\n" for name, text in macros.items()) + FAILING_CALL)
    yield
    del cinch.environment["LD_PRELOAD"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_background_save_to_a_slow_disk_holds_its_own_step(cinch, ranks):
    recipe = "train.steps=25 checkpoint.every=10 checkpoint.keep=all"
    assert "training waited" not in cinch.train(recipe, "checkpoint.background=false output=blocking", ranks=ranks)
    preload(cinch, SLOW_DISK)
    log = cinch.train(recipe, "log.every=1", ranks=ranks)
    assert log.index("step 11/25") < log.index("step-00000010 (training waited")
    assert saved_steps() == [10, 20, 25]
    for step in saved_steps():
        behind, blocking = read_checkpoint(checkpoint(step)), read_checkpoint(checkpoint(step, "blocking"))
        for state in blocking:
            assert_same_bits(behind[state], blocking[state])


@pytest.mark.parametrize(("setting", "saved"), [("", [3, 6]), ("checkpoint.minutes=0", [6])])
def test_a_run_saves_by_the_clock_unless_told_not_to(cinch, setting, saved):
    with watched(cinch, after=2, action=LOSE_AN_HOUR):
        cinch.train("parallel.pipeline=2", setting, ranks=2)
    assert saved_steps() == saved


def test_saves_by_the_clock(cinch):
    cinch.train("checkpoint.minutes=1e-9 checkpoint.keep=all", ranks=2)
    assert saved_steps() == [1, 2, 3, 4, 5, 6]
    cinch.train("checkpoint.minutes=100 train.steps=9")
    assert saved_steps() == [1, 2, 3, 4, 5, 6, 9]


def test_every_mth_is_kept_also_by_a_job_that_forgets_to_say_so(cinch):
    cinch.train("train.steps=11 checkpoint.every=2 checkpoint.keep=1 checkpoint.keep_every=5")
    assert saved_steps() == [5, 10, 11]
    cinch.train("train.steps=17")
    assert saved_steps() == [5, 10, 15, 17]


def test_another_keep_every_leaves_what_was_saved_before(cinch):
    cinch.train("train.steps=8 checkpoint.keep=1 checkpoint.keep_every=3")
    cinch.train("train.steps=17 checkpoint.keep_every=5")
    assert saved_steps() == [3, 6, 8, 10, 15, 17]


def test_a_checkpoint_that_cannot_be_read_is_not_pruned(cinch):
    cinch.train("train.steps=7 checkpoint.every=2 checkpoint.keep=4")
    os.rename(checkpoint(2) / "manifest.json", "away.json")
    cut_short(checkpoint(4) / "manifest.json")
    cinch.train("train.steps=14 checkpoint.every=2")
    assert saved_steps() == [2, 4, 8, 10, 12, 14]


def test_a_run_whose_last_checkpoint_is_damaged_is_not_done(cinch):
    cinch.train("checkpoint.every=3")
    wanted = cinch.weights()
    os.remove(checkpoint(6) / "rank-00000.h5")
    assert_mentions(cinch.train("checkpoint.every=3"), "damaged-step-00000006", "resuming after step 3")
    assert_same_bits(cinch.weights(), wanted)
    os.remove(checkpoint(6) / "rank-00000.h5")
    log = cinch.run("export run/checkpoints/damaged-step-00000006 out.safetensors", status=2).stderr
    assert_mentions(log, "the one before it, run/checkpoints/step-00000003")


def test_a_moved_run_carries_on_where_it_is_and_without_the_last_jobs_budget(cinch):
    cinch.train("train.stop_after_minutes=5")
    os.rename("run", "moved")
    cinch.run("train moved/config.yaml train.steps=7")
    assert saved_steps("moved") == [6, 7]
    assert not Path("run").exists()
    assert "stop_after_minutes" not in Path("moved/config.yaml").read_text()


def test_a_run_does_not_go_back_within_itself(cinch):
    cinch.train("checkpoint.every=3")
    assert_mentions(cinch.refuse(f"train tiny.yaml train.steps=8 train.resume_from={checkpoint(3)}"), "new `output`")


def test_a_disk_that_is_full_for_one_rank_ends_all_and_loses_nothing(cinch):
    cinch.train("train.stop_after=3", ranks=2)
    preload(cinch, FULL_FOR_RANK_1)
    assert_mentions(error_in(cinch.train(status=1, ranks=2)), "rank-00001.h5", "No space left")
    assert saved_steps() == [3]
    del cinch.environment["LD_PRELOAD"]
    assert "resuming after step 3" in cinch.train(ranks=2)


def test_metrics_that_cannot_be_read_are_not_cut_off(cinch):
    cinch.train("train.stop_after=3")
    with failing(cinch, "read", "metrics.jsonl", "EIO"):
        assert_mentions(error_in(cinch.train(status=1)), "metrics.jsonl", "Input/output error")
    assert column("step") == [1, 2, 3]


@pytest.mark.parametrize("steps", [4, 6])
def test_a_transient_error_is_not_taken_for_damage(cinch, steps):
    cinch.train("train.steps=4 checkpoint.every=2")
    with failing(cinch, "pread", "step-00000004/rank", "ESTALE"):
        assert_mentions(error_in(cinch.train(f"train.steps={steps}", status=1)), "rank-00000.h5", "Stale file handle")
    assert saved_steps() == [2, 4]


def test_data_that_fails_to_read_saves_and_allows_a_restart(cinch):
    with failing(
        cinch, "pread", "train.txt", "EIO", when='!access("run/metrics.jsonl", 0) && ({ static int n; ++n > 8; })'
    ):
        assert_mentions(error_in(cinch.train(status=1)), "train.txt", "Input/output error", "Step 2 is saved")
    assert "resuming after step 2" in cinch.train()


def test_a_checkpoint_that_cannot_be_deleted_does_not_end_the_run(cinch):
    recipe = "checkpoint.every=2 checkpoint.keep=1"
    preload(cinch, NO_DELETING)
    assert_mentions(cinch.train(recipe), "warning: cannot remove", "partial-step-00000002")
    cinch.train(recipe, "train.steps=8")
    assert saved_steps() == [8]
    del cinch.environment["LD_PRELOAD"]
    cinch.train(recipe, "train.steps=9")
    assert os.listdir("run/checkpoints") == [checkpoint(9).name]


def test_a_file_system_without_locks_saves_loads_and_still_has_one_writer(cinch):
    preload(cinch, NO_LOCKS)
    cinch.train("train.stop_after=3")
    with cinch.start("train tiny.yaml train.steps=1000000", stderr=subprocess.DEVNULL) as job:
        wait_for(lambda: lines_so_far() > 4, job)
        assert_mentions(error_in(cinch.train("train.steps=1000000", status=2)), "another job", os.uname().nodename)


def claim_from_node7(lease, renewals=0):
    Path("claim").write_text(f"1 {lease} node7 other-boot token {renewals}\n")
    os.replace("claim", "run/claim")


def keep_claiming(job):
    """Until the job ends, and under a lease that no pause of ours outlasts. Returns its log."""
    renewals = itertools.count(1)
    wait_for(lambda: job.poll() is not None or claim_from_node7(600, next(renewals)))
    return job.communicate(timeout=TIMEOUT)[1].decode()


def test_a_claim_from_another_machine_holds_while_it_is_renewed(cinch):
    cinch.train("train.stop_after=3")
    claim_from_node7(600)
    with cinch.start("train tiny.yaml") as job:
        log = keep_claiming(job)
    assert job.returncode == 2, log
    assert_mentions(error_in(log), "another job", "node7")
    claim_from_node7(1)
    assert "resuming after step 3" in cinch.train()
    assert not Path("run/claim").exists()


def test_a_job_whose_run_was_taken_over_writes_no_more(cinch):
    with cinch.start("train tiny.yaml train.steps=1000000 train.batch=64 checkpoint.every=0") as job:
        wait_for(lines_so_far, job)
        claim_from_node7(20)
        log = job.communicate(timeout=TIMEOUT)[1].decode()
    assert job.returncode == 2
    assert_mentions(error_in(log), "node7", "taken over")
    assert saved_steps() == []
    assert "node7" in Path("run/claim").read_text()


def test_a_branch_with_the_same_recipe_is_the_run_itself(cinch):
    cinch.train("checkpoint.every=3")
    before = {path: value for path, value in snapshot().items() if path.parts[0] == "run"}
    branch = f"train.resume_from={checkpoint(3)} output=branch"
    cinch.train(branch, "train.stop_after=4")
    assert before.items() <= snapshot().items()
    os.rename("run", "moved")
    cinch.train(branch)
    assert history("branch") == history("moved")[3:]
    assert_same_bits(cinch.weights("branch"), cinch.weights("moved"))


def test_a_branch_may_change_the_recipe_the_optimizer_and_the_data(cinch):
    cinch.train()
    branch = "train.resume_from=run train.steps=8"
    log = cinch.train(branch, "output=a optimizer.lr=0.1 train.batch=2", ranks=2)
    assert_mentions(log, "branching from", "optimizer.lr: was 0.003, now 0.1")
    assert (column("step", "a"), column("lr", "a"), column("tokens", "a")) == ([7, 8], [0.1, 0.1], [416, 448])
    for state, tensors in read_checkpoint(checkpoint(6)).items():
        assert_same_bits(read_checkpoint(checkpoint(6, "a"))[state], tensors)

    TOKENS[::-1].tofile("other.txt")
    log = cinch.train(branch, "output=b optimizer.kind=sgd optimizer.momentum=0.9 data.train=other.txt")
    assert_mentions(log, "starts it from zero", "read from its start")
    assert not any(values.any() for values in read_checkpoint(checkpoint(6, "b"))["sgd_velocity"].values())


@pytest.mark.parametrize(
    ("change", "fragments"),
    [
        ("train.steps=8 model.heads=4", ["another model", "model.heads: was 2, now 4"]),
        ("", ["at step 6", "train.steps"]),
        ("train.resume_from=nowhere", ["train.resume_from", "nowhere"]),
    ],
)
def test_a_branch_that_cannot_work_is_refused(cinch, change, fragments):
    cinch.train()
    assert_mentions(cinch.refuse("train tiny.yaml train.resume_from=run output=branch", change), *fragments)


def test_a_checkpoint_under_another_steps_name_is_passed_over(cinch):
    cinch.train("checkpoint.every=2")
    shutil.copytree(checkpoint(2), checkpoint(9))
    assert_mentions(cinch.train("train.steps=10"), "step-00000009 holds step 2", "resuming after step 6")
