"""What pruning spares: the last checkpoint before a blow-up, those of another rule, and those being read."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from harness import TIMEOUT, assert_same_bits, column, metrics, read_safetensors, saved_steps, wait_for
from shims import preload

# Holds up the opening of a shard, once the manifest has been read, for as long as the file `reading` is there.
SLOW_READER = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
long H5Fopen(const char* path, unsigned flags, long properties) {
  static int has_waited;
  if (strstr(path, "run/") && !has_waited++) close(creat("reading", 0666));
  while (!access("reading", F_OK)) usleep(1000);
  return ((long (*)(const char*, unsigned, long))dlsym(RTLD_NEXT, "H5Fopen"))(path, flags, properties);
}"""


def test_a_rate_that_climbs_too_high_leaves_a_good_checkpoint(cinch):
    recipe = "train.steps=100 optimizer.lr=10 optimizer.schedule.warmup=100 optimizer.weight_decay=0"
    recipe += " checkpoint.every=2 checkpoint.keep=2 train.max_skipped=100"
    cinch.train(recipe, "train.stop_after=70")
    assert "from before the loss rose" in cinch.train(recipe)
    losses, (good, *_, last) = column("loss"), saved_steps()
    assert losses[good] < 1.1 * sorted(losses)[7] + 0.3 < losses[last - 1] / 2


def noisy(step):
    return 3 + random.Random(step).uniform(-0.1, 0.1)


@pytest.mark.parametrize(
    ("loss_at", "spared"),
    [
        (noisy, []),
        (lambda step: 9 if step == 45 else 3, []),
        (lambda step: 3.6 if 25 < step < 45 else 3, []),
        (lambda step: 3.6 if step > 45 else 3, [40]),
        (lambda step: 3 + 0.03 * max(step - 22, 0), [30]),
        (lambda step: 9 if 25 < step < 45 else 3, [20]),
        (lambda step: None if step > 55 else 3, [50]),
        (lambda step: 9 if step > 40 else 3, [30, 40]),
        (lambda step: 9 if step > 3 else 3, [10]),
    ],
    ids=[
        "noise",
        "hard-batch",
        "small-rise-that-heals",
        "plateau",
        "creep",
        "spike-that-heals",
        "not-finite",
        "at-a-save",
        "before-all",
    ],
)
def test_the_last_checkpoint_before_a_blow_up_stays(cinch, loss_at, spared):
    # The history is ours, and scaled to end at the loss that the second job goes on with.
    recipe = "train.steps=1000 checkpoint.every=10 checkpoint.keep=8 optimizer.lr=1e-9"
    cinch.train(recipe, "train.stop_after=80")
    scale = column("loss")[-1] / (loss_at(80) or 9)
    lines = [line | {"loss": loss_at(line["step"]) and scale * loss_at(line["step"])} for line in metrics()]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    cinch.train(recipe, "train.stop_after=160")
    assert saved_steps() == [*spared, *range(90, 161, 10)]


@pytest.mark.parametrize(("keep", "kept"), [("all", [1, 2, 3, 4, 5, 6]), (3, [4, 5, 6])])
def test_another_keep_leaves_what_was_saved_before(cinch, keep, kept):
    cinch.train(f"checkpoint.every=1 checkpoint.keep={keep}")
    cinch.train("checkpoint.every=1 checkpoint.keep=1 train.steps=10")
    cinch.train("checkpoint.every=1 train.steps=12")
    assert saved_steps() == [*kept, 12]


@pytest.mark.parametrize(
    "command",
    [
        "export run out.safetensors",
        "eval run data.valid=train.txt",
        "inspect run",
        "reshard run new",
        "train tiny.yaml train.resume_from=run train.steps=7 output=branch",
    ],
)
def test_a_checkpoint_is_not_pruned_while_it_is_read(cinch, command):
    cinch.train("checkpoint.keep=1")
    weights = cinch.weights()
    preload(cinch, SLOW_READER)
    with cinch.start(command, stdout=subprocess.DEVNULL) as reader:
        del cinch.environment["LD_PRELOAD"]
        wait_for(Path("reading").exists, reader)
        cinch.train("train.steps=8 checkpoint.every=1")
        assert saved_steps() == [6, 8]
        os.remove("reading")
        log = reader.communicate(timeout=TIMEOUT)[1]
    assert reader.returncode == 0, log
    if command.startswith("export"):
        assert_same_bits(read_safetensors("out.safetensors"), weights)
    cinch.train("train.steps=9")
    assert saved_steps() == [9]
