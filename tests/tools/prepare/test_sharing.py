"""`cinch data prepare` on many readers and ranks, and after an interruption."""

import gzip
import json
import os
import random
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import BINARY, assert_mentions, error_in
from shims import preload
from vocabularies import read_pair

PREPARE = "data prepare corpus/* -t bytes --eos 256 --prompt-field q --field text --split 0.1"
HAS_ARROW = Path(BINARY).resolve().with_name("libcinch_parquet.so").exists()

# Runs ACTION before opening a file whose path holds NAME. With HURRIED, each look at the clock takes a minute.
SHIM = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))

static void wait_on_rank_0(const char* pattern) {
  const char* rank = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
  for (glob_t found; rank && !strcmp(rank, "0") && glob(pattern, 0, NULL, &found);) usleep(1000);
}

FILE* fopen(const char* path, const char* mode) {
  if (strstr(path, NAME)) ACTION;
  return REAL(fopen)(path, mode);
}

#ifdef HURRIED
int clock_gettime(clockid_t clock, struct timespec* time) {
  static _Atomic int minutes;
  const int result = REAL(clock_gettime)(clock, time);
  if (clock == CLOCK_MONOTONIC) time->tv_sec += 60 * ++minutes;
  return result;
}
#endif
"""


def records(seed, count):
    rng = random.Random(seed)
    return [{"q": f"{seed}-{i}", "text": rng.randbytes(rng.randrange(1000)).hex()} for i in range(count)]


def lines(rows, end="\n"):
    return "".join(json.dumps(row) + end for row in rows).encode()


@pytest.fixture
def corpus(cinch):
    """About nine chunks: parts of large files, and runs of others. Returns each document's text."""
    shards = [records(seed, count) for seed, count in enumerate([2500, 2200, 300, 2500, 20, 0, 30])]
    Path("corpus").mkdir()
    Path("corpus/0.jsonl").write_bytes(b"\xef\xbb\xbf" + lines(shards[0], "\r\n").rstrip())
    Path("corpus/1.jsonl.gz").write_bytes(gzip.compress(lines(shards[1]), 1))
    for number in range(2, 7):
        if number == 3 and HAS_ARROW:
            pq.write_table(pa.Table.from_pylist(shards[3]), "corpus/3.parquet", row_group_size=300, compression="none")
        else:
            Path(f"corpus/{number}.jsonl").write_bytes(lines(shards[number]))
    return [row["q"] + row["text"] for shard in shards for row in shard]


def files_of(prefix):
    return {path.name.removeprefix(prefix): path.read_bytes() for path in Path().glob(f"{prefix}*")}


def assert_as_in_one_go(cinch):
    cinch.environment.pop("LD_PRELOAD", None)
    cinch.run(PREPARE, "-o plain --threads 1")
    assert len(files_of("out")) == 6 and files_of("out") == files_of("plain")


def test_many_readers_write_the_same_bytes(cinch, corpus):
    cinch.run(PREPARE, "-o out --threads 12")
    assert [bytes(ids[:-1]).decode() for ids in read_pair("out-valid")] == corpus[9::10]
    assert [len(ids) - 1 for ids in read_pair("out")] == [len(text) for i, text in enumerate(corpus) if i % 10 != 9]
    assert_as_in_one_go(cinch)


def test_ranks_share_the_work(cinch, corpus):
    preload(cinch, f'#define NAME "corpus/0"\n#define ACTION wait_on_rank_0("out.cinch.partial/*.piece")\n{SHIM}')
    result = cinch.run(PREPARE, "-o out --json", ranks=3)
    assert json.loads(result.stdout)["valid"]["documents"] == len(corpus) // 10
    assert result.stderr.count("other processes tokenized") == 1
    assert_as_in_one_go(cinch)


def test_the_first_fault_is_reported_once_with_its_line(cinch, corpus):
    rows = records(0, 2500)
    Path("corpus/0.jsonl").write_bytes(lines(rows[:2400]) + b"words\n" + lines(rows[2400:]))
    Path("corpus/2.jsonl").write_text("more words\n")
    preload(cinch, f'#define NAME "corpus/0"\n#define ACTION wait_on_rank_0("out.cinch.partial/*/*.failed")\n{SHIM}')
    assert_mentions(error_in(cinch.run(PREPARE, "-o out", ranks=2, status=2).stderr), "corpus/0.jsonl, line 2401: ")

    del cinch.environment["LD_PRELOAD"]
    log = cinch.run(PREPARE, "-o out", status=2).stderr
    assert_mentions(log, "carrying on after", "corpus/0.jsonl, line 2401: ")
    # What came of the file before it was mended is not used.
    Path("corpus/0.jsonl").write_bytes(lines(rows[1:]))
    Path("corpus/2.jsonl").write_text("")
    assert "carrying on" not in cinch.run(PREPARE, "-o out").stderr
    assert_as_in_one_go(cinch)


def test_it_carries_on_after_a_kill(cinch, corpus):
    preload(cinch, f'#define HURRIED\n#define NAME "corpus/4"\n#define ACTION raise(SIGKILL)\n{SHIM}')
    cinch.run(PREPARE, "-o out --threads 1", status=-signal.SIGKILL)
    del cinch.environment["LD_PRELOAD"]
    assert all(path.suffix == ".partial" for path in Path().glob("out*"))
    assert_mentions(cinch.refuse(PREPARE, "-o out --bos 1"), "unfinished work", "--overwrite")

    # The first file can no longer be parsed, so it must not be read again.
    first, before = Path("corpus/0.jsonl"), os.stat("corpus/0.jsonl")
    content = first.read_bytes()
    first.write_bytes(b"?" * len(content))
    os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "carrying on after" in cinch.run(PREPARE, "-o out --threads 7").stderr
    first.write_bytes(content)
    assert_as_in_one_go(cinch)


@pytest.mark.parametrize("loses_a_file", [False, True])
def test_it_carries_on_once_a_shard_is_mended(cinch, corpus, loses_a_file):
    whole = Path("corpus/1.jsonl.gz").read_bytes()
    Path("corpus/1.jsonl.gz").write_bytes(whole[:-9])
    assert_mentions(cinch.run(PREPARE, "-o out --threads 1", status=2).stderr, "the work so far stays", "cut short")
    Path("corpus/1.jsonl.gz").write_bytes(whole)
    if loses_a_file:
        os.remove("out-valid.mask.cinch.partial")
    assert ("carrying on after" in cinch.run(PREPARE, "-o out").stderr) != loses_a_file
    assert_as_in_one_go(cinch)
