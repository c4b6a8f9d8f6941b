"""`cinch job --min-nodes`, on stand-ins for four hosts. scripts/cluster does the same with real launchers."""

from pathlib import Path

import pytest
from harness import TIMEOUT, assert_mentions, wait_for
from stand_ins import KINDS, Cluster


def four_hosts(cinch, kind, *words, **environment):
    cluster = Cluster(cinch)
    Path("nodes").write_text("# hosts\na slots=1\n b:1\n\nc\nc\nd # last\n")
    cluster.write(kind, "--nodes=4", "--min-nodes=2", *["--hostfile=nodes"] * (kind == "mpirun"), *words)
    cluster.environment |= environment
    return cluster


def launches():
    return Path("launches").read_text().split()


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_carry_on_and_no_restart_is_spent(cinch, kind):
    cluster = four_hosts(cinch, kind, "--restarts=0", DOWN="b")
    assert cluster.see_through("0") == 0
    assert launches() == ["a,b,c,d", "a,c,d"]
    words = " ".join(cluster.calls("srun" if kind == "slurm" else "mpirun")[-1])
    assert "--ntasks=3" in words or "-n 3" in words
    directive = {"slurm": "#SBATCH --no-kill\n", "pbs": '#PBS -W "tolerate_node_failures=all"\n'}.get(kind, "")
    assert directive in Path("job.sh").read_text()


def test_a_node_without_its_gpu_is_lost_even_if_it_runs_the_script(cinch):
    cluster = four_hosts(cinch, "slurm", "--gpus-per-node=1", NO_GPU="a")
    assert cluster.see_through("2 0") == 0
    assert launches() == ["a,b,c,d", "b,c,d"]


@pytest.mark.parametrize("kind", ["slurm", "pbs"])
def test_below_the_minimum_the_job_is_queued_again(cinch, kind):
    cluster = four_hosts(cinch, kind, "--restarts=1", DOWN="bcd")
    assert cluster.see_through("0") == 1
    assert launches() == ["a,b,c,d"] * 2
    assert_mentions(Path("run.log").read_text(), "lost b c d; that leaves 1 of the 2 nodes", "restart 1 of 1")


@pytest.mark.parametrize(("statuses", "last"), [("1", 1), ("2", 2)])
def test_a_failure_with_all_nodes_there_is_the_runs_own(cinch, statuses, last):
    assert four_hosts(cinch, "slurm", "--restarts=0").see_through(statuses + " 0") == last
    assert launches() == ["a,b,c,d"]


@pytest.mark.parametrize(("statuses", "last"), [("2 0", 0), ("2 2", 1)])
def test_a_layout_that_is_refused_is_left_to_the_planner(cinch, statuses, last):
    cluster = four_hosts(cinch, "slurm", "--restarts=0", "parallel.pipeline=2", "parallel.tensor=2", DOWN="d")
    assert cluster.see_through(statuses) == last
    fixed, opened = cluster.calls("cinch")
    assert "parallel.tensor=null" not in fixed
    assert cinch.run("plan --ranks 3", *opened[1:]).returncode == 0


def standing_by(cinch, allocation, **environment):
    standby = {"CINCH_STANDS_BY": "a", "SLURMD_NODENAME": "d", "SLURM_STEP_ID": "0", "DOWN": "a"}
    steps = "100.batch run\n100.0 cinch-standby\n100.1 cinch-ranks"
    return four_hosts(cinch, "slurm", "--restarts=0", ALLOCATION=allocation, STEPS=steps, **standby, **environment)


def test_the_standby_ends_the_old_ranks_takes_over_and_ends_the_job(cinch):
    cluster = standing_by(cinch, "b,c,d")
    assert cluster.see_through("0") == 0
    assert launches() == ["b,c,d"]
    assert cluster.calls("scancel") == [["--quiet", "--signal=KILL", "100.1"], ["--state=RUNNING", "100"]]


@pytest.mark.parametrize("allocation", ["a,b,c,d", "b,c", ""])
def test_the_standby_waits_unless_slurm_has_dropped_the_script_and_kept_it(cinch, allocation):
    cluster = standing_by(cinch, allocation)
    with cluster.start() as process:
        wait_for(lambda: len(cluster.calls("squeue")) > 2, process)
    assert process.returncode == 0
    assert not cluster.calls("srun") and not cluster.calls("scancel")


def test_the_standby_warns_itself_of_the_time_limit_and_requeues(cinch):
    cluster = standing_by(cinch, "b,c,d", END="1")
    Path("statuses").write_text("wait")
    with cluster.start() as process:
        assert process.wait(TIMEOUT) == 75
    assert Path("queued").exists()


def test_a_spare_host_takes_the_place_of_a_lost_one(cinch):
    cluster = Cluster(cinch)
    Path("nodes").write_text("a\nb\nc\n")
    cluster.write("mpirun", "--nodes=2", "--min-nodes=2", "--hostfile=nodes")
    cluster.environment["DOWN"] = "a"
    assert cluster.see_through("0") == 0
    assert launches() == ["a,b", "b,c"]


def test_counts_of_nodes_that_have_no_layout_are_passed_over(cinch):
    command = "job tiny.yaml --scheduler slurm --nodes 24"
    sizes = cinch.run(command, "--min-nodes 2").stdout.partition("sizes=(")[2].partition(")")[0]
    assert "'24'" in sizes and "'23'" not in sizes
    assert_mentions(cinch.refuse(command, "--min-nodes 23"), "--min-nodes 23")
