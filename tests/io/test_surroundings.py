"""Only "no such file" means absent, and a failure to read says nothing about a file."""

import os
from pathlib import Path

import pytest
from harness import assert_mentions, error_in, history, saved_steps
from shims import preload

# The call after the first $SKIPPED that look at, open or read a path with $PART in it fails, once, with $CAUSE.
ONE_FAILURE = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
long readlink(const char*, char*, size_t);
int mkdir(const char*, int);
static int fails(const char* path) {
  static _Atomic int count;
  if (!strstr(path, getenv("PART")) || count++ != atoi(getenv("SKIPPED"))) return 0;
  mkdir("struck", 0777);
  return errno = atoi(getenv("CAUSE"));
}
static int fails_on(long file) {
  char link[64], path[4096] = {0};
  sprintf(link, "/proc/self/fd/%d", (int)file);
  return readlink(link, path, 4095) > 0 && fails(path);
}
#define CALL(name, test) long name(long a, long b, long c, long d) { \
  return test ? -1 : ((long (*)(long, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d); }
CALL(stat, fails((char*)a)) CALL(stat64, fails((char*)a)) CALL(open, fails((char*)a)) CALL(open64, fails((char*)a))
CALL(read, fails_on(a)) CALL(pread, fails_on(a)) CALL(pread64, fails_on(a))
"""
EIO, EACCES = 5, 13


def under_each_failure(cinch, command, part, cause=EIO):
    """Yields the status and log of the command with its first, second, ... use of the path failing."""
    preload(cinch, ONE_FAILURE)
    for skipped in range(1000):
        cinch.environment |= {"PART": part, "SKIPPED": str(skipped), "CAUSE": str(cause)}
        with cinch.start(command) as job:
            log = job.communicate()[1].decode()
        if not Path("struck").exists():
            break
        os.rmdir("struck")
        yield job.returncode, log
    assert skipped > 0 and job.returncode == 0, log
    del cinch.environment["LD_PRELOAD"]


@pytest.mark.parametrize(("steps", "cause"), [(2, EIO), (3, EIO), (3, EACCES)])
def test_no_single_failure_to_read_marks_a_checkpoint_damaged(cinch, steps, cause):
    recipe = "model.layers=1 model.widths=null optimizer.kind=sgd checkpoint.every=1"
    cinch.train(recipe, f"train.steps={steps} output=whole")
    cinch.train(recipe, "train.steps=2")
    command = f"train tiny.yaml {recipe} train.steps={steps}"
    for status, log in under_each_failure(cinch, command, "step-00000002", cause):
        assert "warning: cannot load" not in log and "after step 1" not in log, log
        assert status == 0 or os.strerror(cause) in error_in(log)
        assert 2 in saved_steps()
    assert history() == history("whole")


def test_a_broken_link_to_the_checkpoints_does_not_start_a_run_afresh(cinch):
    cinch.train("train.steps=2")
    os.rename("run/checkpoints", "elsewhere")
    os.symlink("unmounted/checkpoints", "run/checkpoints")
    for command in ("train tiny.yaml", "eval run train.txt"):
        assert_mentions(error_in(cinch.run(command, status=2).stderr), "run/checkpoints is a link", "unmounted")
    assert len(history()) == 2


def test_a_broken_link_does_not_give_way_to_a_preset(cinch):
    os.symlink("gone.yaml", "demo")
    assert "cannot read demo" in cinch.run("plan demo", status=2).stderr
