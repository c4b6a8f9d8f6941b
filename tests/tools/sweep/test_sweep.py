"""`cinch sweep`: real runs of a tiny model, made-up results for the tables, and arrays on a stand-in for Slurm."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from statistics import median_low

import numpy as np
import pytest
from harness import (
    BINARY,
    MPIRUN,
    TIMEOUT,
    assert_mentions,
    column,
    history,
    lines_so_far,
    metrics,
    saved_plan,
    wait_for,
    write_zeros,
)
from sweeps import calls, folder, make_up, run_task, starts, states, sweep, table, write

# Under plain SGD the last rate overflows.
TUNING = """
  axes:
    train.seed: [3, 4]
    optimizer.lr: [0.001, 0.1, 1e30]
  seeds: best
"""
SGD = "optimizer.kind=sgd optimizer.clip=0"
AWKWARD = "a b 'c' $(touch ran) {{log}} * é"


def test_the_table_is_of_the_runs_and_a_run_is_as_by_hand(cinch):
    write("{axes: {model.kv_heads: [2, 1], optimizer.lr: [1e-4, 1e-2], train.seed: [0, 1]}}", "data: {split: 0.2}")
    results = sweep(cinch, "--jobs 2")
    assert results == json.loads(Path("out/results.json").read_text())
    assert results["metric"] == "valid_loss"
    for heads, row in zip((2, 1), results["configurations"], strict=True):
        runs = {rate: [folder(f"kv_heads={heads},lr={rate},seed={seed}") for seed in (0, 1)] for rate in (1e-4, 1e-2)}
        losses = {rate: [metrics(run)[-1]["valid_loss"] for run in runs[rate]] for rate in runs}
        assert np.mean(losses[1e-2]) < np.mean(losses[1e-4])
        assert (row["rate"], row["edge"], row["seeds"]) == (1e-2, "highest", 2)
        assert row["loss"] == pytest.approx(np.mean(losses[1e-2]))
        assert row["loss_std"] == pytest.approx(np.std(losses[1e-2], ddof=1))
        assert row["seconds"] == pytest.approx(np.mean([sum(column("step_seconds", run)) for run in runs[1e-2]]))
        medians = [median_low(column("step_seconds", run)) for pair in runs.values() for run in pair]
        assert row["step_seconds"] == pytest.approx(median_low(medians))
        assert row["planned_step_seconds"] == pytest.approx(row["planned_seconds"] / 6)
        assert row["peak_memory_bytes"] == max(max(column("peak_memory_bytes", run)) for run in runs[1e-2])
        assert row["kv_bytes"] == 2 * (24 + 16 + 8 + 24) * heads // 2 * 16 * 4
        assert row["flops"] == saved_plan(runs[1e-2][0])["flops_per_token"] * column("tokens", runs[1e-2][0])[-1]
    text = cinch.run("sweep out").stdout
    assert_mentions(
        text, f"{row['loss']:.4f}", "0.01!", "8 runs: 8 done", "kv_heads=1: the best learning rate, 0.01, is the high"
    )
    cinch.train("data.split=0.2 model.kv_heads=1 optimizer.lr=0.01 train.seed=1")
    assert history() == history(runs[1e-2][1])


def test_rates_are_tuned_on_one_seed_and_divergence_is_a_result(cinch):
    write(TUNING)
    assert sweep(cinch, SGD, "--dry-run")["planned"]["runs"] == 4
    expected = {"lr=0.001,seed=3": "done", "lr=0.1,seed=3": "done", "lr=0.1,seed=4": "done"}
    expected["lr=1e+30,seed=3"] = "diverged"
    for _ in range(2):
        results = sweep(cinch, SGD)
        assert states(results) == expected
    assert {path.name: starts(path.name) for path in Path("out/runs").iterdir()} == dict.fromkeys(expected, 1)
    (row,) = results["configurations"]
    assert (row["rate"], row["edge"], row["seeds"], results["warnings"]) == (0.1, None, 2, [])
    assert row["loss"] == pytest.approx(np.mean([column("loss", folder(f"lr=0.1,seed={s}"))[-1] for s in (3, 4)]))

    assert states(sweep(cinch, SGD, "--axis train.seed=3,4,5")) == expected | {"lr=0.1,seed=5": "done"}
    assert_mentions(
        sweep(cinch, SGD, "--axis optimizer.lr=1e30 --axis train.seed=3")["warnings"][0], "every learning rate"
    )
    assert_mentions(cinch.refuse("sweep grid.yaml", SGD, "train.steps=7"), "train.steps: was 6, now 7")


def test_divergence_is_read_from_the_runs_record_or_an_older_sweeps(cinch):
    write("{axes: {optimizer.lr: [1e30]}}")
    run = folder("lr=1e+30,seed=0")
    results = sweep(cinch, SGD)
    record = json.loads((run / "diverged.json").read_text())
    assert record == {"cinch_divergence_format": 1, "cause": results["configurations"][0]["runs"][0]["message"]}
    os.rename(run / "diverged.json", "diverged.json")
    assert sweep(cinch, SGD) == results
    os.rename("diverged.json", run / "diverged.json")
    (run / "outcome.json").unlink()
    (run / "train.log").unlink()
    assert sweep(cinch, SGD) == results and not (run / "train.log").exists()
    for content, fragment in ("{", "damaged"), ('{"cinch_divergence_format": 2}', "newer"):
        (run / "diverged.json").write_text(content)
        assert_mentions(cinch.refuse("sweep out"), "diverged.json", fragment)


def test_a_run_that_is_stopped_in_its_last_validation_is_unfinished(cinch):
    # The trace appears between the last step and its validation, which would take hours.
    write("{axes: {train.seed: [0]}}", "data: {valid: valid.npy}\nlog: {trace: 6}\nmonitor: {grace: 0}")
    write_zeros("valid.npy", 1 << 31)
    run = folder("lr=0.003,seed=0")
    with cinch.start("sweep grid.yaml") as process:
        wait_for((run / "trace.json").exists, process)
        process.terminate()
        assert process.wait(TIMEOUT) == 75
    assert states(table(cinch)) == {run.name: "unfinished"}
    write_zeros("valid.npy", 100)
    assert sweep(cinch)["configurations"][0]["loss"] == metrics(run)[-1]["valid_loss"]


def test_a_narrowed_grid_names_the_runs_that_it_leaves_out(cinch):
    write("{axes: {train.seed: [0, 1, 2]}}")
    whole = sweep(cinch)
    assert whole["warnings"] == []
    for command in "sweep grid.yaml --axis train.seed=1", "sweep out":
        assert_mentions(cinch.run(command).stdout, "leaves out 2 runs", "runs/lr=0.003,seed=0")
    assert sweep(cinch) == whole


def test_axes_and_overrides(cinch):
    Path("sub dir").mkdir()
    Path("sub dir/grid.yaml").write_text(
        "\ufeff"
        + """
        extends: ../tiny.yaml
        model: {widths: null}
        sweep:
          axes:
            optimizer.lr: [1e-3, 2e-3]
            size: {model.layers: [1, 2], train.steps: [3, 5]}
            kind:
              é/plain:
              bowtie: {model: {layers: 4, widths: {quantum: 4}}, data.train: ../train.txt}
            model.widths.bottleneck_ratio: [0.5, 0.75]
          overrides:
            - {when: {kind: é/plain}, axes: {model.widths.bottleneck_ratio: null, optimizer.lr: [0.5]}}
            - {when: {kind: bowtie, size: 1-3}, skip: true}
            - {when: {model.widths.bottleneck_ratio: [0.750]}, set: {train.steps: 7}}
        """.replace("\n", "\r\n")
    )
    results = json.loads(cinch.run("sweep 'sub dir/grid.yaml' --dry-run --json train.batch=2").stdout)
    rows = results["configurations"]
    assert [(*c["values"].values(), c["layers"], c["tokens"] // 32, [r["rate"] for r in c["runs"]]) for c in rows] == [
        ("1-3", "é/plain", 1, 3, [0.5]),
        ("2-5", "é/plain", 2, 5, [0.5]),
        ("2-5", "bowtie", "0.5", 4, 5, [1e-3, 2e-3]),
        ("2-5", "bowtie", "0.75", 4, 7, [1e-3, 2e-3]),
    ]
    assert all(re.fullmatch(r"[\w=,.+-]+", name, re.ASCII) for name in states(results))
    assert not Path("run").exists()


def test_a_dry_run_gives_the_planners_hours(cinch):
    arguments = "200m --axis optimizer.lr=0.01,0.02 --axis train.seed=0,1,2 --dry-run --gpu h100 --ranks 2"
    hours = 6 * 2 * 19_080 * cinch.plan("200m --gpu h100 --ranks 2")["step_seconds"] / 3600
    assert json.loads(cinch.run("sweep --json", arguments).stdout)["planned"]["rank_hours"] == pytest.approx(hours)
    printed = re.search(r"6 runs, each on 2 ranks .* ([\d.]+) GPU-hours", cinch.run("sweep", arguments).stdout)
    assert float(printed[1]) == pytest.approx(hours, rel=0.01)
    assert not Path("sweeps").exists()


def test_families_are_fitted_and_matched(cinch):
    write(
        """
  axes:
    kind: {better: {}, worse: {optimizer.eps: 1}, flat: {optimizer.eps: 2}, usual: {optimizer.eps: 3}}
    model.width: [16, 32, 64]
  fit: {along: model.width, baseline: {kind: usual}}""",
        "model: {widths: null}",
    )
    rows = sweep(cinch, "--scheduler slurm -o sweep.sh")["configurations"]
    flops = np.array([row["flops"] for row in rows[:3]])
    losses = {"better": 20 * (flops / 0.778) ** -0.1, "worse": [5.1, 4.0, 3.9], "flat": [3, 3.5, 4]}
    losses["usual"] = 20 * flops**-0.1
    for row, loss in zip(rows, np.concatenate(list(losses.values())), strict=True):
        make_up(row["runs"][0]["name"], loss)
    results = table(cinch)
    better, worse, flat, usual = results["fit"]["families"]
    assert (usual["scale"], usual["exponent"], usual["r2"]) == pytest.approx((20, -0.1, 1))
    assert better["match"]["flops_ratio"] == pytest.approx(0.778)
    for key, sizes in ("flops_ratio", flops), ("mean_width_ratio", [16, 32, 64]):
        laws = [np.polyfit(np.log(sizes), np.log(losses[name]), 1) for name in ("worse", "usual")]
        own, baselines = (np.exp((np.log(losses["usual"][-1]) - intercept) / slope) for slope, intercept in laws)
        assert worse["match"][key] == pytest.approx(own / baselines)
    assert worse["r2"] == pytest.approx(np.corrcoef(np.log(flops), np.log(losses["worse"]))[0, 1] ** 2)
    assert (better["match"]["extrapolated"], worse["match"]["extrapolated"]) == (False, True)
    assert flat["match"] is usual["match"] is None
    assert_mentions(cinch.run("sweep out").stdout, "77.8%", "kind=flat: the loss does not fall")


def test_a_rate_does_not_gain_by_a_seed_that_diverged(cinch):
    write("{axes: {optimizer.lr: [1, 2], train.seed: [0, 1]}}")
    sweep(cinch, "--scheduler slurm -o sweep.sh")
    for name, loss in {"lr=1,seed=0": 3, "lr=1,seed=1": 4, "lr=2,seed=0": 2, "lr=2,seed=1": None}.items():
        make_up(name, loss)
    (row,) = table(cinch)["configurations"]
    assert (row["rate"], row["loss"], row["edge"], row["rates"][1]["diverged"]) == (1, 3.5, "lowest", 1)


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 1), (signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_a_signal_saves_and_the_sweep_resumes(cinch, number, ranks):
    write("{axes: {train.seed: [0, 1]}}", "train: {steps: 1000000}\ncheckpoint: {every: 0}")
    first = folder("lr=0.003,seed=0")
    options = f"--ranks {ranks} --mpirun {shlex.quote(shlex.join(MPIRUN))}"
    steps = 0
    for _ in range(2):
        with cinch.start("sweep grid.yaml", options) as process:
            wait_for(lambda steps=steps: lines_so_far(first) > steps + 3, process)
            process.send_signal(number)
            assert process.wait(TIMEOUT) == (-number if number == signal.SIGKILL else 75)
        with subprocess.Popen(["sleep", str(TIMEOUT)]) as clock:
            wait_for(lambda: not (first / "claim").exists(), clock)
            clock.kill()
        assert steps == 0 or f"resuming after step {steps}\n" in (first / "train.log").read_text()
        steps = lines_so_far(first)
        assert (first / f"checkpoints/step-{steps:08}").is_dir()
    assert saved_plan(first)["ranks"] == ranks
    assert list(states(table(cinch)).values()) == ["unfinished", "pending"]


def test_a_second_sweep_on_a_folder_is_refused(cinch):
    write("{axes: {train.seed: [0]}}", "train: {steps: 1000000}")
    with cinch.start("sweep grid.yaml") as process:
        wait_for(lambda: lines_so_far(folder("lr=0.003,seed=0")) > 0, process)
        assert_mentions(cinch.run("sweep grid.yaml", status=2).stderr, "another job")


def test_a_failure_is_retried_a_few_times_and_holds_up_nothing_else(cinch):
    write("{axes: {train.seed: [0, 1]}}")
    Path("launcher").write_text('#!/bin/bash\n[[ $5 == *seed=0* && ! -f mended ]] && kill -9 $$\nexec "${@:3}"\n')
    Path("launcher").chmod(0o755)
    options = "--ranks 2 --mpirun ./launcher --restarts 2"
    results = sweep(cinch, options, status=1)
    assert list(states(results).values()) == ["failed", "done"]
    assert_mentions(results["warnings"][0], "seed=0 failed", "status 137")
    Path("mended").touch()
    assert list(states(sweep(cinch, options)).values()) == ["done", "done"]
    assert [starts(f"lr=0.003,seed={seed}") for seed in (0, 1)] == [4, 1]


SEEDS = "axes: {train.seed: [0, 1]}"
BIG = ", ".join(f"{key}: {list(range(1, 31))}" for key in ("train.steps", "train.batch", "train.seed"))


@pytest.mark.parametrize(
    ("section", "arguments", "fragment"),
    [
        ("{}", "", "--axis"),
        ("{axis: {}}", "", "its keys are axes"),
        ("{axes: [a]}", "", "must be a map"),
        ("{axes: {train.sed: [1]}}", "", "grid.yaml:4: unknown setting train.sed; did you mean train.seed"),
        ("{axes: {model.heads: [2, 5]}}", "", "in the run heads=5"),
        ("{axes: {data.train: [train.txt, missing.txt]}}", "", "missing.txt"),
        ("{axes: {model.init_from: [null, missing]}}", "", "missing"),
        ("{axes: {parallel.pipeline: [1, 2]}}", "", "pipeline=2"),
        ("{axes: {optimizer.lr: []}}", "", "empty"),
        ("{axes: {optimizer.lr: [0.001, 1e-3]}}", "", "0.001 twice"),
        ("{axes: {x: {train.steps: [1, 2], train.batch: [1]}}}", "", "equally many"),
        ("{axes: {x: {train.steps: 1}}}", "", "names that each have a map"),
        ("{axes: {x: {a: {train.seed: 2}}, train.seed: [0]}}", "", "is an axis too"),
        ("{axes: {output: [a, b]}}", "", "`output` once"),
        ("{axes: {extends: [nothing]}}", "", "no preset"),
        (f"{{axes: {{{BIG}}}}}", "", "10,000"),
        (f"{{{SEEDS}, overrides: [{{when: {{seed: 1}}}}]}}", "", "the axes are train.seed"),
        (f"{{{SEEDS}, overrides: [{{when: {{train.seed: 2}}}}]}}", "", "it has 0, 1"),
        (f"{{{SEEDS}, overrides: [{{when: {{train.seed: 1}}, axes: {{train.seed: 2}}}}]}}", "", "must come after"),
        (f"{{{SEEDS}, overrides: [{{when: {{train.seed: [0, 1]}}, skip: true}}]}}", "", "skip every run"),
        (f"{{{SEEDS}, fit: {{along: size}}}}", "", "no axis size"),
        (f"{{{SEEDS}, baseline: {{train.seed: 0}}}}", "", "leave it out of the baseline"),
        ("{axes: {train.batch: [2]}, baseline: {train.batch: 3}}", "", "sweep.baseline: no run has batch=3"),
        ("{axes: {train.batch: [2]}, fit: {along: train.batch}}", "sweep.halving=true", "sweep.fit needs the final"),
        (f"{{{SEEDS}}}", "sweep.halving=3", "true or false, or a map"),
        (f"{{{SEEDS}}}", "sweep.halving.keep=1", "sweep.halving.keep"),
        (f"{{{SEEDS}}}", "sweep.halving.rung=1", "sweep.halving.rungs"),
        (f"{{{SEEDS}}}", "sweep.halving=true optimizer.schedule.warmup=4", "no room for 3 rungs after step 4"),
        (f"{{{SEEDS}}}", "sweep.seeds=some", "all, best"),
        (f"{{{SEEDS}}}", "sweep.metric=valid_loss", "data.split"),
        (f"{{{SEEDS}}}", "train.seed=5", "--axis 'train.seed=5'"),
        (f"{{{SEEDS}}}", "--axis train.steps", "write it as"),
        (f"{{{SEEDS}}}", "output=train.txt", "is a file"),
        (f"{{{SEEDS}}}", "device=cuda", "--dry-run"),
        (f"{{{SEEDS}}}", "--gpu h100", "--dry-run"),
        (f"{{{SEEDS}}}", "--ranks 2 --mpirun nothing", "no program nothing"),
        (f"{{{SEEDS}}}", "--nodes 2", "--scheduler"),
        (f"{{{SEEDS}}}", "--scheduler pbs", "slurm"),
        (f"{{{SEEDS}}}", "--scheduler slurm --json", "-o FILE"),
        (f"{{{SEEDS}}}", "--scheduler slurm -o tiny.yaml", "something else"),
        (f"{{{SEEDS}}}", "--scheduler slurm --site missing.sh", "--site"),
    ],
)
def test_mistakes_are_refused_before_any_run(cinch, section, arguments, fragment):
    write(section)
    assert_mentions(cinch.refuse("sweep grid.yaml", arguments), fragment)


def test_files_that_are_not_a_sweeps(cinch):
    write(f"{{{SEEDS}}}")
    assert_mentions(cinch.refuse("train grid.yaml"), "cinch sweep")
    Path("out").mkdir()
    Path("out/results.json").write_text("mine")
    assert_mentions(cinch.refuse("sweep grid.yaml"), "no sweep")
    for content, fragment in ("[" * 100_000, "damaged"), ('{"cinch_sweep_format": 3}', "newer"):
        Path("out/grid.json").write_text(content)
        for command in "sweep grid.yaml", "sweep out":
            assert_mentions(cinch.refuse(command), fragment)


def test_an_array_tunes_and_then_runs_the_seeds(cinch):
    write(TUNING)
    arguments = SGD, shlex.quote(f"output={AWKWARD}"), "--scheduler slurm --jobs 2 --restarts 1 --account lab"
    cinch.run("sweep grid.yaml -o sweep.sh", *arguments)
    assert_mentions(Path("sweep.sh").read_text(), '#SBATCH --array="0-2%2"', '--account="lab"', BINARY)
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "sweep.sh"], check=True)

    assert run_task(cinch, 3) == 0
    assert not Path(AWKWARD, "runs").exists()
    assert not Path("calls").exists()
    # Every task has been requeued before it first runs.
    cinch.environment["SLURM_RESTART_COUNT"] = "1"
    assert [run_task(cinch, 1, FAIL=status) for status in ("75", "1", "1")] == [75, 1, 1]
    assert calls("scontrol") == ["scontrol requeue 7_1"] * 2
    assert [run_task(cinch, index) for index in (0, 1, 2, 2)] == [0] * 4
    assert calls("sbatch") == [f"sbatch --dependency=afterany:7 --array=3-3%2 {Path.cwd()}/sweep.sh"]
    assert_mentions(cinch.run("sweep grid.yaml", *arguments).stdout, '--array="0-0%2"', "later=''")
    assert run_task(cinch, 3) == 0
    assert len(calls("scontrol")) == 2
    results = json.loads(Path(AWKWARD, "results.json").read_text())
    assert list(states(results).values()) == ["done", "done", "done", "diverged"]
    assert cinch.run("sweep grid.yaml", *arguments).stdout == ""
    assert not Path("ran").exists()


def test_a_section_on_the_command_line_leaves_an_axis_within_it(cinch):
    cinch.run("sweep tiny.yaml output=out 'model.residual={kind: block_attnres}' --axis 'model.residual.block=[1,3]'")
    configs = sorted(path.read_text() for path in Path("out/runs").glob("*/config.yaml"))
    assert ["block: 1" in text for text in configs] == [True, False]
