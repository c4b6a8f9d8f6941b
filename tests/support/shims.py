"""Libraries that are preloaded into a job, so that a fault strikes at a known place on a machine of any speed."""

import contextlib
import os
import subprocess

# Syncs take no time, since a busy disk would pass for a hang. A rank that has sent a heartbeat from within a step
# creates the file beat-PID. Once AFTER steps are recorded, rank 1 runs ACTION in an op of the next.
WATCHER = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) static __typeof__(name)* _Atomic real; if (!real) real = dlsym(RTLD_NEXT, #name)

static __thread time_t seconds_lost;
static _Atomic int has_sent_stop;

int fsync(int file) { return 0; }

int clock_gettime(clockid_t clock, struct timespec* time) {
  REAL(clock_gettime);
  const int result = real(clock, time);
  if (clock == CLOCK_MONOTONIC) time->tv_sec += seconds_lost;
  return result;
}

ssize_t send(int socket, const void* line, size_t size, int flags) {
  REAL(send);
  const ssize_t result = real(socket, line, size, flags);
  if (result > 5 && !memcmp(line, "stop ", 5)) has_sent_stop = 1;
  if (result > 5 && !memcmp(line, "beat ", 5) && memmem(line, size, "in step", 7)) {
    char name[32];
    sprintf(name, "beat-%d", getpid());
    close(creat(name, 0666));
  }
  return result;
}

static int steps_recorded(void) {
  int count = 0;
  FILE* file = fopen("run/metrics.jsonl", "r");
  for (int letter; file && (letter = getc(file)) != EOF;) count += letter == '\n';
  if (file) fclose(file);
  return count;
}

static _Atomic int is_in_step;

// Only a step's passes send so; its update does not.
int MPI_Isend(const void* data, int count, void* type, int peer, int tag, void* group, void* request) {
  REAL(MPI_Isend);
  const char* rank = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
  if (AFTER > 0 && !is_in_step && atoi(rank) == 1) is_in_step = steps_recorded() >= AFTER;
  return real(data, count, type, peer, tag, group, request);
}

// Attention begins with this.
_Bool GOMP_loop_nonmonotonic_dynamic_start(long begin, long end, long step, long chunk, long* first, long* last) {
  REAL(GOMP_loop_nonmonotonic_dynamic_start);
  static int has_acted;
  if (is_in_step && gettid() == getpid() && !has_acted) {
    has_acted = 1;
    ACTION;
  }
  return real(begin, end, step, chunk, first, last);
}
"""
TAKE_SIGTERM = "kill(getpid(), SIGTERM); while (!has_sent_stop) usleep(1000)"
TAKE_SIGUSR1 = TAKE_SIGTERM.replace("SIGTERM", "SIGUSR1")
LOSE_AN_HOUR = "seconds_lost = 3600"


def preload(cinch, source):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", "shim.so", "-", "-ldl"]
    subprocess.run(command, input=source.encode(), check=True)
    cinch.environment["LD_PRELOAD"] = os.path.abspath("shim.so")


@contextlib.contextmanager
def watched(cinch, after=0, action=""):
    preload(cinch, f"#define AFTER {after}\n#define ACTION {action}\n{WATCHER}")
    yield
    del cinch.environment["LD_PRELOAD"]
