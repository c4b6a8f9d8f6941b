"""Only rank 0 lists and scans the data. The others open a file when they first read it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import ROUNDING, assert_mentions, column, cut_short, error_in, letters, saved_steps
from shims import preload

# Each rank lists the paths that it looks up or opens in calls-RANK. Rank 1 opens those in shards/ in copy/ instead,
# if that exists.
CALLS = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int access(const char*, int);
static const char* noted(const char* path) {
  static __thread char text[4096];
  const char* rank = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
  const char* shard = strstr(path, "shards/");
  if (!rank || !(shard || strstr(path, "manifest.json"))) return path;
  sprintf(text, "calls-%s", rank);
  FILE* file = fopen(text, "a");
  fprintf(file, "%s\n", path);
  fclose(file);
  if (!shard || atoi(rank) != 1 || access("copy", 0)) return path;
  sprintf(text, "copy%s", strchr(shard, '/'));
  return text;
}
#define CALL(name) long name(const char* path, long b, long c) { \
  return ((long (*)(const char*, long, long))dlsym(RTLD_NEXT, #name))(noted(path), b, c); }
CALL(stat) CALL(stat64) CALL(lstat) CALL(lstat64) CALL(open) CALL(open64) CALL(readlink)
"""

# Rank 0 stays in its first open of two files until it has sent a new heartbeat, which it adds to the file `beats`.
SLOW_FILES = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int usleep(unsigned);
static _Atomic long sent, beats;
long send(int socket, const char* line, size_t size, int flags) {
  if (size > 5 && !memcmp(line, "beat ", 5)) {
    long count;
    sscanf(line, "beat %ld", &count);
    beats = count;
    ++sent;
  }
  return ((long (*)(int, const char*, size_t, int))dlsym(RTLD_NEXT, "send"))(socket, line, size, flags);
}
int open(const char* path, int flags, int mode) {
  static int waits;
  if (waits < 2 && strstr(path, waits ? "shards/199" : "shards/099")) {
    for (const long before = sent; sent < before + 2;) usleep(1000);
    FILE* file = fopen("beats", "a");
    fprintf(file, "%ld\n", (long)beats);
    fclose(file);
    ++waits;
  }
  return ((int (*)(const char*, int, int))dlsym(RTLD_NEXT, "open"))(path, flags, mode);
}
"""
REPLICAS = "parallel.pipeline=1 parallel.tensor=1"


def write_shards(count):
    Path("shards").mkdir()
    for index in range(count):
        np.save(f"shards/{index:03}.npy", letters(2, index)[1:])


def take_calls(rank):
    path = Path(f"calls-{rank}")
    calls = path.read_text().splitlines()
    path.unlink()
    return calls


def test_only_rank_0_makes_calls_for_every_file(cinch):
    write_shards(300)
    valid = "data.valid=shards/2*.npy data.valid_documents=true data.eos=101 train.valid_sequences=4"
    commands = [
        f"train tiny.yaml data.train=shards/0*.npy {valid} train.steps=1 output=RUN",
        f"train tiny.yaml data.train=shards/0*.npy {valid} train.steps=2 output=RUN",
        f"train tiny.yaml data.train=[shards/0*.npy,shards/1*.npy] {valid} train.steps=3 train.resume_from=RUN "
        "output=RUN-branch",
        "eval RUN --limit 4 --json",
    ]
    expected = [cinch.run(command.replace("RUN", "one")) for command in commands][-1]
    preload(cinch, CALLS)
    for command in commands:
        result = cinch.run(command.replace("RUN", "two"), REPLICAS, ranks=2)
        assert len(set(take_calls(0))) >= 100
        calls = take_calls(1)
        # Its two sequences of this batch and of the next span two files each, and two documents one each. It checks
        # and then opens those, and checks one file of each list at the start.
        assert len(calls) <= 2 * (2 * 2 * 2 + 2) + 2, calls
        assert command.startswith("eval") or not any("manifest" in call for call in calls)
    for run in ("", "-branch"):
        for key in ("loss", "valid_loss"):
            np.testing.assert_allclose(column(key, "two" + run), column(key, "one" + run), rtol=ROUNDING)
    scores, wanted = json.loads(result.stdout)["data"], json.loads(expected.stdout)["data"]
    assert scores["tokens"] == wanted["tokens"] and scores["loss"] == pytest.approx(wanted["loss"], ROUNDING)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (Path.unlink, "No such file"),
        (cut_short, "differs"),
        (lambda path: np.save(path, letters(2, 99)[1:]), "differs"),
    ],
    ids=["missing", "shorter", "other ids"],
)
def test_a_file_that_differs_on_one_rank_is_never_read(cinch, change, cause):
    write_shards(8)
    shutil.copytree("shards", "copy")
    change(Path("copy/003.npy"))
    preload(cinch, CALLS)
    # Each step takes two files, of which rank 1 reads the second.
    job = f"train tiny.yaml data.train=shards data.shuffle=false {REPLICAS}"
    for command in (job, f"eval run shards/00[1-3].npy {REPLICAS}"):
        message = error_in(cinch.run(command, ranks=2, status=2).stderr)
        assert_mentions(message, "on rank 1", "003.npy", cause, "all ranks need the same files")
    assert saved_steps() == [1]


def test_data_that_one_rank_cannot_see_is_refused_before_anything_is_written(cinch):
    write_shards(8)
    Path("copy").mkdir()
    preload(cinch, CALLS)
    log = cinch.train("data.train=shards", ranks=2, status=2)
    assert_mentions(error_in(log), "on rank 1: data.train: cannot open", "all ranks need the same files")
    assert not Path("run").exists()


def test_the_heartbeat_goes_on_while_files_are_opened(cinch):
    write_shards(200)
    preload(cinch, SLOW_FILES)
    cinch.train("data.train=shards train.steps=1", ranks=2)
    first, second = map(int, Path("beats").read_text().split())
    assert first >= 100 and second - first >= 100
