"""Stand-ins for the schedulers, the launchers and cinch, on which the scripts of `cinch job` run."""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

from harness import TIMEOUT, wait_for

QUEUES = ["slurm", "pbs", "lsf"]
KINDS = [*QUEUES, "mpirun"]
COMMANDS = shlex.split("srun squeue scontrol scancel qsub bsub mpirun mpiexec sleep pgrep contain nvidia-smi")

# One script under many names. It notes each call. As cinch, it exits with the next of `statuses`, or awaits a signal.
STAND_IN = r"""#!/bin/bash
name=${0##*/}
[[ $1 == --version ]] && exec echo "$VERSION"
[[ $1 == --help ]] && exec echo "$HELP"
[[ $name == nvidia-smi ]] && exec echo "${GPUS-GPU 0: H100}"
[[ $name$2 == containsh || $1 == *=cinch-standby ]] && exit
printf '%s\0' "$@" $'\1' >>"$HOME/calls/$name"
case $name in
  srun | mpirun | mpiexec)
    [[ $SLURM_CPU_BIND == *mask_cpu* || $SLURM_MEM_PER_CPU ]] && exit 1
    until [[ $1 == "$HOME"/bin/* || $1 == sh ]]; do
      [[ $1 == --nodelist=* ]] && hosts=${1#*=}
      [[ $1 == --hostfile && -f $2 ]] && hosts=$(grep -oE '^ *[a-z]+' "$2" | uniq | xargs | tr ' ' ,)
      shift
    done
    [[ $1 == sh ]] || echo "$hosts" >>"$HOME/launches"
    [[ $DOWN && $hosts == *["$DOWN"]* ]] && exit 1
    [[ $NO_GPU && $hosts == *["$NO_GPU"]* ]] && export GPUS=
    [[ $HANG ]] || exec "$@"
    "$@"
    exec /bin/sleep 60 ;;
  sleep) exec /bin/sleep 0.01 ;;
  # A launcher that has become cinch has no ranks below it, but its forks would pass for one until they exec.
  pgrep) [[ $HANG ]] && PATH=${PATH#*:} exec pgrep "$@" ;;
  contain) shift; exec "$@" ;;
  squeue)
    [[ $* == *--steps* ]] && exec echo "$STEPS"
    [[ $* == *%N ]] && exec echo "$ALLOCATION"
    [[ $* == *%e ]] && exec echo "${END:-NONE}"
    [[ $SQUEUE_PARTITION ]] || echo "${STATE:-RUNNING 0 N/A N/A None}" ;;
  scontrol)
    [[ $1 == show ]] && exec tr , '\n' <<<"$3"
    ! rm "$HOME/busy" 2>/dev/null && [[ -z $REFUSE ]] && echo "$2" >"$HOME/queued" ;;
  qsub) [[ -z $REFUSE ]] && cmp "${!#}" "$HOME/job.sh" && echo $((PBS_JOBID + 1)) | tee "$HOME/queued" ;;
  bsub)
    [[ -z $REFUSE ]] && cmp - "$HOME/job.sh" && echo $((LSB_JOBID + 1)) >"$HOME/queued" &&
      echo "Job <$((LSB_JOBID + 1))> is submitted to queue <normal>." ;;
  cinch)
    read -r status rest <"$HOME/statuses"
    echo "$rest" >"$HOME/statuses"
    echo "cinch ran in $PWD with ${FROM_SITE:-nothing}" >&2
    # Between any two of its sleeps, the script's watcher looks for the ranks.
    for _ in ${HANG:+1 2}; do
      rm -f "$HOME/calls/sleep"
      until [[ -e $HOME/calls/sleep ]]; do /bin/sleep 0.01; done
    done
    [[ $status == wait ]] || exit "$status"
    save() { /bin/sleep 0.1; touch "$HOME/saved"; exit "${AFTER_SIGNAL:-75}"; }
    trap '[[ $DEAF ]] || save; DEAF=' USR1
    touch "$HOME/waiting"
    for _ in {1..3000}; do /bin/sleep 0.02; done ;;
esac
"""


class Cluster:
    """Writes job.sh, and plays the scheduler for it."""

    def __init__(self, cinch):
        self.cinch = cinch
        self.home = Path.cwd()
        for folder in "bin", "calls":
            Path(folder).mkdir()
        Path("bin/cinch").write_text(STAND_IN)
        Path("bin/cinch").chmod(0o755)
        for name in COMMANDS:
            Path("bin", name).symlink_to("cinch")
        self.environment = {
            "PATH": f"{self.home}/bin:{os.environ['PATH']}",
            "HOME": str(self.home),
            "VERSION": "mpirun (Open MPI) 4.1.4",
            "PBS_NODEFILE": "nodes",
            "LSB_DJOB_HOSTFILE": "nodes",
            "SLURM_JOB_NODELIST": "a,b,c,d",
            "SLURMD_NODENAME": "a",
        }

    def write(self, kind, *words):
        self.cinch.run(f"job tiny.yaml --scheduler {kind} --time 1h --binary bin/cinch -o job.sh", shlex.join(words))

    @contextlib.contextmanager
    def start(self, job="100"):
        ids = dict.fromkeys(["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"], job)
        with open("run.log", "a") as log:
            process = subprocess.Popen(
                self.home / "job.sh",
                cwd="/",
                env=self.environment | ids,
                stderr=log,
                start_new_session=True,
                # Tests that run in the background inherit an ignored SIGINT, which bash cannot trap.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        try:
            yield process
        finally:
            process.terminate()
            process.wait(TIMEOUT)

    def see_through(self, statuses, job="100"):
        """Runs the job and those that it queues, and returns the last one's status."""
        Path("statuses").write_text(statuses)
        for _ in range(20):
            with self.start(job) as process:
                status = process.wait(TIMEOUT)
            if not Path("queued").exists():
                return status
            job = Path("queued").read_text().strip()
            Path("queued").unlink()
        raise AssertionError("the job is queued without end")

    def interrupt(self, number):
        """Signals the script's process group, as a terminal would, while cinch runs."""
        Path("statuses").write_text("wait")
        with self.start() as process:
            wait_for(Path("waiting").exists, process)
            os.killpg(process.pid, number)
            status = process.wait(TIMEOUT)
        assert Path("saved").exists()
        return status

    def calls(self, name):
        path = Path("calls", name)
        return [call.split("\0")[:-1] for call in path.read_text().split("\1\0")[:-1]] if path.exists() else []
