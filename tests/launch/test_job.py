"""`cinch job`, and its scripts run against stand-ins for the schedulers, the launchers and cinch."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, MPIRUN, TIMEOUT, assert_mentions, history
from stand_ins import KINDS, QUEUES, Cluster

AWKWARD = "a b 'c' \"d\" $(touch ran) `touch ran` $HOME {{log}} * #é;"


@pytest.fixture
def cluster(cinch):
    return Cluster(cinch)


def script(cinch, *arguments):
    return cinch.run("job tiny.yaml", *arguments).stdout


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
@pytest.mark.parametrize("kind", KINDS)
def test_scripts_pass_shellcheck(cinch, kind):
    Path(AWKWARD).touch()
    awkward = ["--site", AWKWARD, f"output=~{AWKWARD}\n\\", "--container", "run '~/$x' “y” 'z\\'", "--restarts", "0"]
    cinch.run(f"job tiny.yaml --scheduler {kind} -o least.sh", "--time 1h" * (kind == "pbs"))
    cinch.run(f"job tiny.yaml --scheduler {kind} -o most.sh --time 2d --gpus-per-node 2", shlex.join(awkward))
    hosts = "--hostfile train.txt" * (kind == "mpirun")
    cinch.run(f"job tiny.yaml --scheduler {kind} -o nodes.sh --time 1h --nodes 2 --min-nodes 1", hosts)
    result = subprocess.run(["shellcheck", "least.sh", "most.sh", "nodes.sh"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("kind", "directive", "lines"),
    [
        (
            "slurm",
            "--mem=64G",
            '--job-name="run"|--account="lab"|--partition="big"|--nodes=2|--ntasks-per-node=2|--cpus-per-task=6|'
            '--gres=gpu:2|--time="36:30:00"|--signal=B:USR1@90|--requeue|--open-mode=append|--mem="64G"',
        ),
        (
            "pbs",
            "-l filesystems=home",
            '-N "run"|-A "lab"|-q "big"|-l "select=2:ncpus=12:mpiprocs=2:ompthreads=6:ngpus=2"|'
            '-l walltime="36:30:00"|-l "filesystems=home"',
        ),
        (
            "lsf",
            '-R "select[a100] rusage[mem=4]"',
            '-J "run"|-P "lab"|-q "big"|-n 24|-R "span[ptile=12]"|-gpu "num=2"|-W 2190|-wa URG|-wt 2|'
            '-R "select[a100] rusage[mem=4]"',
        ),
    ],
)
def test_flags_become_directives(cinch, kind, directive, lines):
    text = script(
        cinch,
        f"--scheduler {kind} --directive {shlex.quote(directive)} threads=auto --nodes 2 --gpus-per-node 2",
        "--cores-per-task 6 --time 1-12:30:00 --account lab --partition big --warning 90",
    )
    # Schedulers read no further than the first command.
    head = text.partition("\n\n")[0].splitlines()
    assert all(line.startswith("#") for line in head)
    assert set(lines.split("|")) <= {line.partition(" ")[2] for line in head}
    assert_mentions(text, "'device=cuda'", "'threads=6'", "'monitor.grace=90'")


def test_what_is_not_given_has_no_directive(cinch):
    text = script(cinch, "--scheduler slurm")
    assert not [word for word in ("--account", "--partition", "--gres", "--time") if word in text]
    assert "'device=cpu'" in text


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("slurm", ['#SBATCH --mem="0"']),
        ("slurm --mem 64", ['#SBATCH --mem="64G"']),
        ("slurm --directive=--mem-per-cpu=2G", ['#SBATCH --mem-per-cpu="2G"']),
        ("pbs --time 1h --mem 64", ['#PBS -l "select=1:ncpus=1:mpiprocs=1:ompthreads=1:mem=64gb"']),
        ("lsf --mem 64", ['#BSUB -R "rusage[mem=64GB/host]"']),
        ("lsf", []),
    ],
)
def test_memory_is_asked_for_once(cinch, arguments, lines):
    head = script(cinch, "--scheduler", arguments).partition("\n\n")[0]
    assert re.findall(r"^#.*\bmem\b.*", head, re.M) == lines


@pytest.mark.parametrize("kind", KINDS)
def test_the_settings_come_first_and_the_log_describes_the_site(cluster, kind):
    cluster.cinch.run(f"job tiny.yaml train.seed=7 --scheduler {kind} --time 1h -o job.sh")
    top = Path("job.sh").read_text().partition("say()")[0].splitlines()
    assert "    'train.seed=7'" in top and len(top) < 40
    cluster.environment |= {"LOADEDMODULES": "cuda/12.8", "GPUS": "0, H100"}
    Path("job.sh").write_text(Path("job.sh").read_text().replace("\nlog_site\n", "\nlog_site; exit\n"))
    cluster.see_through("0")
    assert_mentions(Path("run.log").read_text(), "modules cuda/12.8", "GPU 0, H100", "libmpi", "libhdf5")


def test_slurm_directives_are_escaped(cinch):
    text = script(cinch, "--scheduler slurm --log 100%j.log", shlex.join(["--name", 'a "b" \\ #c']))
    assert_mentions(text, r'--job-name="a \"b\" \\ #c"', f'--output="{Path.cwd()}/100%%j.log"')


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_values_stay_text(cluster, kind):
    value = AWKWARD + "\n#BSUB -q other\\"
    Path(value).write_text("export FROM_SITE=modules; set -eu; cd /")
    container = shlex.join([f"{Path.cwd()}/bin/contain", value])
    settings = f"output={value}.run", f"data.train={value}"
    cluster.write(kind, *settings, "--site", value, "--container", container, "--log=run.log")
    assert "\n#BSUB -q other" not in Path("job.sh").read_text()
    assert cluster.see_through("1 0") == 0
    assert not Path("ran").exists()
    assert cluster.calls("contain")[0][0] == value
    words = cluster.calls("cinch")[0]
    assert words[:2] == ["train", f"{Path.cwd()}/tiny.yaml"]
    assert {f"output={Path.cwd()}/{value}.run", f"data.train={Path.cwd()}/{value}"} <= set(words)
    assert f"cinch ran in {Path.cwd()} with modules" in Path("run.log").read_text()


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ("", "--scheduler"),
        ("--scheduler sge", "sge"),
        ("--scheduler slurm train.stepz=3", "train.steps"),
        ("--scheduler slurm data.train=null", "data.train"),
        ("--scheduler slurm --nodes 3 parallel.pipeline=2 parallel.tensor=2", "the job has 3"),
        ("--scheduler slurm --nodes 0", "--nodes"),
        ("--scheduler slurm --nodes 2 --min-nodes 2", "no node to lose"),
        ("--scheduler slurm --mem 64 --directive=--mem-per-gpu=8G", "not both"),
        ("--scheduler slurm --gpu a100", "--gpus-per-node"),
        ("--scheduler slurm --gpus-per-node 1 --gpu z80", "h100"),
        ("--scheduler mpirun --mem 64", "--mem"),
        ("--scheduler mpirun --min-nodes 1", "--hostfile"),
        ("--scheduler slurm --gpus-per-node 2 --tasks-per-node 2", "excludes"),
        ("--scheduler slurm --gpus-per-node 2 device=cpu", "idle"),
        ("--scheduler slurm device=cuda", "--gpus-per-node"),
        ("--scheduler slurm threads=4 --cores-per-task 2", "each thread a core"),
        ("--scheduler slurm --time 12:30", "12:00:00"),
        ("--scheduler slurm --time 99999999999999999999999h", "a year"),
        ("--scheduler slurm --time 3m", "--warning"),
        ("--scheduler slurm --time 1h monitor.grace=900", "--warning 900"),
        ("--scheduler slurm --name 'a\nb'", "newline"),
        ("--scheduler slurm --directive '--mem=1\nreboot'", "newline"),
        ("--scheduler slurm --directive '#SBATCH --mem=1'", "without #SBATCH"),
        ("--scheduler slurm --log 'a\\b'", "backslash"),
        ("--scheduler slurm --log missing/run.log", "--log"),
        ("--scheduler slurm --site missing.sh", "--site"),
        ("--scheduler slurm --hostfile train.txt", "--hostfile"),
        ("--scheduler slurm --container 'run \"image'", "not closed"),
        ("--scheduler slurm --template missing.in", "missing.in"),
        ("--scheduler slurm -o tiny.yaml", "something else"),
        ("--scheduler slurm -o missing/job.sh", "folder"),
        ("--scheduler pbs", "--time"),
        ("--scheduler pbs --time 1h --name 'a b'", "--name"),
        ("--scheduler pbs --time 1h --account '$(id)'", "--account"),
        ("--scheduler lsf --partition 'a\"b'", "--partition"),
        ("--scheduler lsf --name 'a[1-9]'", "array"),
        ("--scheduler lsf --mpi pmix", "srun"),
        ("--scheduler mpirun --nodes 2", "--hostfile"),
        ("--scheduler mpirun --account lab", "--account"),
    ],
)
def test_refusals(cinch, arguments, fragment):
    assert_mentions(cinch.refuse("job tiny.yaml", arguments), fragment)


def test_a_script_replaces_only_a_script(cinch):
    for nodes in 1, 2:
        assert script(cinch, f"--scheduler slurm --nodes {nodes} -o job.sh") == ""
    assert Path("job.sh").read_text() == script(cinch, "--scheduler slurm --nodes 2")
    assert os.access("job.sh", os.X_OK)
    Path("job.sh").write_text("#!/bin/bash\necho mine\n")
    assert_mentions(cinch.refuse("job tiny.yaml --scheduler slurm -o job.sh"), "something else")


def test_a_template_of_the_users_own(cinch):
    Path("mine.in").write_text("#!/bin/sh\n#SBATCH -J {{name}}\n#SBATCH -A {{account}}\necho {{name}} {{ranks}}\n")
    lines = script(cinch, "--scheduler slurm --template mine.in --nodes 2").splitlines()
    assert lines[2:] == ['#SBATCH -J "run"', "echo 'run' 2"]
    assert_mentions(cinch.refuse("job tiny.yaml --scheduler slurm --template mine.in --directive=-x"), "{{directives}}")
    shutil.copy(Path(BINARY).parent / "templates/slurm.in", "mine.in")
    assert script(cinch, "--scheduler slurm --template mine.in") == script(cinch, "--scheduler slurm")


def test_a_template_from_windows_reads_like_a_clean_one(cinch):
    Path("clean.in").write_text("#!/bin/sh\n{{directives}}\necho {{nodes}}\n")
    Path("windows.in").write_text(Path("clean.in").read_text(), "utf-8-sig", newline="\r\n")
    clean = script(cinch, "--scheduler slurm --template clean.in")
    assert script(cinch, "--scheduler slurm --template windows.in") == clean


@pytest.mark.parametrize(
    ("template", "fragment"),
    [
        ("#!/bin/sh\n{{nodez}}", "mine.in:2: there is no placeholder 'nodez'"),
        ("#!/bin/sh\n{{nodes}", "not closed"),
        ("#!/bin/sh\n{{include common.in if nodez}}", "no placeholder 'nodez'"),
        ("#!/bin/sh\n{{include mine.in}}", "deep"),
        ("#!/bin/sh\n\0", "mine.in, line 2: the byte 0x00 is not UTF-8"),
        ("", "#!"),
    ],
)
def test_bad_templates(cinch, template, fragment):
    Path("mine.in").write_text(template)
    assert_mentions(cinch.refuse("job tiny.yaml --scheduler slurm --template mine.in"), fragment)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("statuses", "last"), [("0", 0), ("2", 2), ("1 2", 2), ("137 1 0", 0), ("1 1 137", 137)])
def test_failures_restart_a_bounded_number_of_times(cluster, kind, statuses, last):
    cluster.write(kind, "--restarts=2")
    assert cluster.see_through(statuses + " 0") == last
    assert Path("run.log").read_text().count("cinch ran") == len(statuses.split())


@pytest.mark.parametrize("kind", QUEUES)
def test_requeues_are_free_and_keep_the_count_of_failures(cluster, kind):
    cluster.write(kind, "--restarts=1")
    assert cluster.see_through("75 75 1 75 75 1 0") == 1
    assert len(cluster.calls("cinch")) == 6
    assert cluster.see_through("1 0", job="200") == 0


@pytest.mark.parametrize("kind", QUEUES)
def test_a_refused_requeue_is_reported(cluster, kind):
    cluster.write(kind)
    cluster.environment["REFUSE"] = "yes"
    assert cluster.see_through("75 0") == 75
    assert "submit this script again" in Path("run.log").read_text()


def test_a_busy_slurm_is_asked_again(cluster):
    cluster.write("slurm")
    Path("busy").touch()
    assert cluster.see_through("75 0") == 0
    assert len(cluster.calls("scontrol")) == 2


def test_slurm_variables_from_the_submitting_shell_do_no_harm(cluster):
    cluster.write("slurm")
    cluster.environment |= {"SLURM_CPU_BIND": "quiet,mask_cpu:0x4", "SLURM_CPU_BIND_LIST": "0x4"}
    cluster.environment |= {"SLURM_MEM_PER_CPU": "2048", "SLURM_MEM_PER_NODE": "0"}
    cluster.environment |= {"SQUEUE_PARTITION": "other", "STATE": "COMPLETING 0 N/A 12:00:00 None"}
    assert cluster.see_through("75 0") == 75


def test_a_launcher_that_outlives_its_ranks_is_killed(cluster):
    cluster.write("mpirun", "--restarts=0")
    cluster.environment["HANG"] = "yes"
    assert cluster.see_through("1") == 128 + signal.SIGKILL


def test_plain_mpirun_stops_when_the_run_has_saved(cluster):
    cluster.write("mpirun")
    assert cluster.see_through("75 0") == 75


@pytest.mark.parametrize(
    ("kind", "number"), [("slurm", signal.SIGUSR1), ("pbs", signal.SIGUSR1), ("lsf", signal.SIGURG)]
)
def test_a_warning_reaches_the_ranks_and_the_job_is_queued_again(cluster, kind, number):
    cluster.write(kind)
    assert cluster.interrupt(number) == 75
    assert Path("queued").exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_cancel_saves_and_is_not_restarted(cluster, kind, number):
    cluster.write(kind)
    assert cluster.interrupt(number) == 75
    assert not Path("queued").exists()
    assert len(cluster.calls("cinch")) == 1


@pytest.mark.parametrize(
    ("state", "status", "requeued"),
    [
        pytest.param("RUNNING 0 12:00:00 12:01:00 None", 143, True, id="preempted in start-up"),
        pytest.param("COMPLETING 0 12:00:00 12:00:00 None", 75, True, id="preempted by cancelling"),
        pytest.param("SIGNALING 0 N/A N/A None", 75, True, id="the warning is still on its way"),
        pytest.param("COMPLETING 1 N/A N/A None", 75, False, id="requeued by Slurm"),
        pytest.param("COMPLETING 0 N/A 12:00:00 TimeLimit", 75, True, id="no warning came"),
        pytest.param("COMPLETING 0 N/A 12:00:00 None", 75, False, id="cancelled"),
        pytest.param("COMPLETING 0 12:00:00 12:00:05 None", 75, False, id="cancelled while preempted"),
    ],
)
def test_slurm_is_asked_why_the_ranks_stopped(cluster, state, status, requeued):
    cluster.write("slurm", "--restarts=0")
    cluster.environment["STATE"] = state
    assert cluster.see_through(f"{status} 0") == (0 if requeued else status)


@pytest.mark.parametrize("kind", ["slurm", "mpirun"])
def test_a_signal_that_is_dropped_in_start_up_is_sent_again(cluster, kind):
    cluster.write(kind)
    cluster.environment["DEAF"] = "yes"
    assert cluster.interrupt(signal.SIGTERM) == 75


def test_success_after_a_signal_is_not_believed(cluster):
    cluster.write("lsf")
    cluster.environment["AFTER_SIGNAL"] = "0"
    assert cluster.interrupt(signal.SIGURG) == 75
    assert Path("queued").exists()


def test_a_failing_site_file_ends_the_job(cluster):
    Path("site.sh").write_text("false")
    cluster.write("slurm", "--site=site.sh")
    assert cluster.see_through("0") == 2
    assert not cluster.calls("cinch")


@pytest.mark.parametrize("kind", ["pbs", "mpirun"])
@pytest.mark.parametrize(("own", "minutes"), [("null", 50), (600, 50), (7, 7)])
def test_without_a_warning_the_time_is_a_budget(cluster, kind, own, minutes):
    cluster.write(kind, "--warning=600", f"train.stop_after_minutes={own}")
    cluster.see_through("0")
    settings = dict(word.split("=") for word in cluster.calls("cinch")[0][2:])
    assert minutes - 1 < float(settings["train.stop_after_minutes"]) <= minutes


@pytest.mark.parametrize(
    ("kind", "version", "options"),
    [
        ("slurm", "", "--ntasks=4 --cpus-per-task=3 --export=ALL --kill-on-bad-exit=0 --wait=30"),
        ("pbs", "mpirun (Open MPI) 5.0.3", "-n 4 --map-by ppr:2:node --bind-to none --hostfile nodes"),
        ("lsf", "HYDRA build details:", "-n 4 -ppn 2 -f nodes"),
        ("pbs", "mpiexec version 1.7.1", "-n 4 --ppn 2 --cpu-bind none --no-transfer --hostfile nodes"),
    ],
)
def test_each_rank_gets_a_core_per_thread(cluster, kind, version, options):
    cluster.write(kind, "threads=3", "--nodes=2", "--tasks-per-node=2")
    cluster.environment |= {"VERSION": version, "HELP": "--no-transfer"}
    cluster.see_through("0")
    assert options in " ".join(cluster.calls("srun" if kind == "slurm" else "mpirun")[0])


def test_intels_wrapper_is_passed_over(cluster):
    cluster.write("pbs")
    cluster.environment["VERSION"] = "Intel(R) MPI Library for Linux* OS, Version 2021.19"
    assert cluster.see_through("0") == 0
    assert (len(cluster.calls("mpirun")), len(cluster.calls("mpiexec"))) == (0, 1)


def test_a_script_trains_as_the_command_does(cinch):
    cinch.train("output=direct", ranks=2)
    script(cinch, "--scheduler mpirun --tasks-per-node 2 -o job.sh --mpirun", shlex.quote(shlex.join(MPIRUN)))
    # The second time, the run is already done.
    for _ in range(2):
        subprocess.run(Path("job.sh").absolute(), cwd="/", env=cinch.environment, check=True, timeout=TIMEOUT)
    assert history() == history("direct")


def test_a_run_that_could_not_resume_is_named_before_the_queue(cinch):
    cinch.train()
    command = "job tiny.yaml --scheduler slurm --tasks-per-node 2"
    assert "warning" not in cinch.run(command, "train.steps=9").stderr
    assert_mentions(cinch.run(command, "optimizer.lr=0.1").stderr, "warning: cannot resume", "was 0.003, now 0.1")


def test_the_layout_and_duration_are_those_of_the_plan(cinch):
    command = "job tiny.yaml train.steps=100000000 --scheduler slurm --gpus-per-node 2"
    forecast = cinch.run(command, "--gpu a100").stderr
    plan = cinch.run("plan tiny.yaml train.steps=100000000 --ranks 2 --gpu a100").stdout
    assert_mentions(plan, re.search("layout +(.*)", forecast)[1])
    assert "a100" in forecast.lower() and "--gpu" not in forecast
    assert_mentions(cinch.run(command).stderr.lower(), "h100", "--gpu")


WIDE = "job tiny.yaml model.widths=null model.width=16384 model.heads=16 --scheduler slurm"


@pytest.mark.parametrize(
    ("arguments", "way_out"),
    [
        ("--gpus-per-node 2 --gpu a100", "--nodes 2"),
        ("--gpus-per-node 4 parallel.pipeline=1 parallel.tensor=1 parallel.shard_weights=1", "parallel.tensor=null"),
        ("--mem 200", "--nodes 2"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_way_out_that_works(cinch, arguments, way_out):
    message = cinch.refuse(WIDE, arguments, "-o job.sh")
    assert_mentions(message, "GiB on a rank", way_out)
    cinch.run(WIDE, arguments, message.partition("It would fit with ")[2].partition(". ")[0])


def test_the_smallest_job_must_fit_too(cinch):
    assert_mentions(cinch.refuse(WIDE, "--gpus-per-node 2 --nodes 4 --min-nodes 1"), "--min-nodes 1: ", "raise it")
