"""What a launcher and its environment do to commands: tasks with work of their own, and OpenMP's binding."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, MPIRUN, TIMEOUT, assert_mentions, error_in, lines_so_far, wait_for

PREPARE = "cinch data prepare train.txt -t bytes"


def in_each_task(cinch, script, status=0):
    """Runs a shell script in two tasks, each of which has its number in $task."""
    start = f'cinch() {{ "{BINARY}" "$@"; }}; task=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; set -e; '
    command = [*MPIRUN, "-n", "2", "sh", "-c", start + script]
    result = subprocess.run(command, env=cinch.environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == status, result.stderr
    return result


def test_each_task_does_its_own_work_and_common_work_is_done_once(cinch):
    cinch.train("train.steps=1")
    script = f"{PREPARE} -o own$task; {PREPARE} -o common; cinch export run w$task.safetensors; cinch export run hf"
    assert in_each_task(cinch, script).stderr.count("wrote the model") == 1
    assert Path("own0.bin").read_bytes() == Path("own1.bin").read_bytes() == Path("common.bin").read_bytes()
    assert Path("w0.safetensors").read_bytes() == Path("w1.safetensors").read_bytes()


def test_one_command_in_two_folders_is_two_pieces_of_work(cinch):
    in_each_task(cinch, f"mkdir $task; cp train.txt $task; cd $task; {PREPARE} -o ids")
    assert Path("0/ids.idx").exists() and Path("1/ids.idx").exists()


def test_a_task_works_though_no_other_runs_cinch(cinch):
    in_each_task(cinch, f"[ $task = 0 ] || {PREPARE} -o ids")
    assert Path("ids.idx").exists()


def test_results_are_printed_once_and_to_every_task_that_keeps_them(cinch):
    show = "cinch plan tiny.yaml --json"
    result = in_each_task(cinch, f'{show} > file$task; kept=$({show}); echo "$kept" > piped$task; {show}')
    for name in ("file0", "file1", "piped0", "piped1"):
        assert json.loads(Path(name).read_text()) == json.loads(result.stdout)


def test_a_later_launch_does_the_same_work_again(cinch):
    for task in (0, 1):
        in_each_task(cinch, f"[ $task = {task} ] || exit 0; cinch job tiny.yaml --scheduler slurm --time 1h -o job.sh")
        Path("job.sh").unlink()


def test_a_mistake_of_any_task_is_reported(cinch):
    log = in_each_task(cinch, "[ $task = 0 ] && cinch --version || cinch export", status=2).stderr
    assert "cinch export --help" in error_in(log)


def test_ranks_that_work_as_one_refuse_commands_of_their_own(cinch):
    for seed in (0, 1):
        cinch.train(f"train.steps=1 train.seed={seed} output=run{seed}")
    log = in_each_task(cinch, "cinch eval run$task train.txt", status=2).stderr
    assert_mentions(error_in(log), "arguments differ", "its own mpirun")


def cpus_of_threads(pid):
    return {frozenset(os.sched_getaffinity(int(task.name))) for task in Path(f"/proc/{pid}/task").iterdir()}


@pytest.mark.parametrize("binding", [{"OMP_PLACES": "threads"}, {"OMP_PROC_BIND": "spread"}])
def test_binding_takes_no_cpus_from_a_run(cinch, binding):
    cinch.train("threads=auto train.steps=1 output=free")
    cinch.environment |= binding
    with cinch.start("train tiny.yaml threads=auto train.steps=1000000") as job:
        wait_for(lines_so_far, job)
        assert cpus_of_threads(job.pid) == {frozenset(os.sched_getaffinity(0))}
    threads = [Path(run, "config.yaml").read_text().partition("\nthreads:")[2].split()[0] for run in ("free", "run")]
    assert threads[0] == threads[1]


def test_listed_places_bound_a_run(cinch):
    last = max(os.sched_getaffinity(0))
    cinch.environment["OMP_PLACES"] = f"{{{last}}}"
    with cinch.start("train tiny.yaml threads=auto train.steps=1000000") as job:
        wait_for(lines_so_far, job)
        assert cpus_of_threads(job.pid) == {frozenset({last})}


def test_binding_does_not_put_a_sweeps_runs_on_one_cpu(cinch):
    cinch.environment |= {"OMP_PLACES": "threads", "OMP_PROC_BIND": "true"}
    with cinch.start("sweep tiny.yaml train.steps=1000000 output=s --axis train.seed=1,2 --jobs 2") as job:
        wait_for(lambda: sum(lines_so_far(run) > 0 for run in Path().glob("s/runs/*")) == 2, job)
        runs = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        assert [cpus_of_threads(run) for run in runs] == 2 * [{frozenset(os.sched_getaffinity(0))}]
