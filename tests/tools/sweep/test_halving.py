"""`sweep.halving`: real runs of a tiny model, and made-up losses for the decisions."""

import json
import re
import shlex
import signal
from pathlib import Path

import pytest
from harness import MPIRUN, TIMEOUT, assert_mentions, history, lines_so_far, metrics, saved_plan, wait_for
from sweeps import calls, folder, make_up, run_task, starts, states, sweep, table, write

# The larger Adam's epsilon, the less a run learns.
LEARNERS = """
  axes:
    optimizer.eps: [1, 0.01, 1e-8, 100]
    optimizer.lr: [0.001, 0.01]
    train.seed: [0, 1]
  seeds: best
  baseline: {optimizer.eps: 100}
  halving: {rungs: 2}
"""
SHORT = "train: {steps: 10}\noptimizer: {schedule: {kind: linear, warmup: 2}}\ndata: {split: 0.2}"
PLAN = "--scheduler slurm -o sweep.sh"


def stops(results):
    return {row["name"]: row["stopped"]["step"] for row in results["configurations"] if row["stopped"]}


def tasks():
    return shlex.split(re.search(r"^tasks=\((.*)\)$", Path("sweep.sh").read_text(), re.MULTILINE)[1])


def test_survivors_are_unbroken_runs_and_the_full_grid_trains_nothing_twice(cinch):
    write(LEARNERS, SHORT)
    planned = sweep(cinch, "--dry-run")["planned"]
    results = sweep(cinch, "-j 2")
    assert stops(results) == {"eps=1": 4, "eps=0.01": 6}
    assert results["planned"]["runs"] == planned["runs"] == 10
    assert results["planned"]["rank_hours"] == pytest.approx(planned["rank_hours"])
    before = {path.name: metrics(path) for path in Path("out/runs").iterdir()}
    assert results["halving"]["share_spent"] == pytest.approx(sum(map(len, before.values())) / (4 * 3 * 10))
    there = {
        "step": 4,
        "rate": 0.01,
        "loss": before["eps=1,lr=0.01,seed=0"][3]["valid_loss"],
        "baseline_loss": min(before[f"eps=100,lr={rate},seed=0"][3]["valid_loss"] for rate in (0.001, 0.01)),
    }
    first = results["configurations"][0]
    assert (first["stopped"], first["loss"], {run["state"] for run in first["runs"]}) == (there, None, {"stopped"})
    text = cinch.run("sweep grid.yaml").stdout
    assert re.search(rf"^1 .* step 4 +0.01 +{there['loss']:.4f} +{there['baseline_loss']:.4f}", text, re.MULTILINE)
    assert_mentions(text, "10 runs: 6 done, 0 diverged, 4 stopped, 0 left", "66.7% of the full grid's compute")
    assert starts("eps=1,lr=0.01,seed=0") == 1
    assert json.loads(Path("out/grid.json").read_text())["cinch_sweep_format"] == 2

    full = sweep(cinch, "-j 2 sweep.halving=false")
    assert list(states(full).values()) == ["done"] * 12
    assert json.loads(Path("out/grid.json").read_text())["cinch_sweep_format"] == 1
    for name, lines in before.items():
        assert metrics(folder(name))[: len(lines)] == lines  # With their times.
    for eps in "1e-08", "1":
        cinch.run(
            f"train tiny.yaml train.steps=10 data.split=0.2 optimizer.eps={eps} optimizer.lr=0.01 output={eps}",
            "optimizer.schedule.kind=linear optimizer.schedule.warmup=2",
        )
        run = folder(f"eps={eps},lr=0.01,seed=0")
        assert (history(eps), metrics(eps)[-1]["valid_loss"]) == (history(run), metrics(run)[-1]["valid_loss"])
    again = sweep(cinch)
    assert (stops(again), states(again)) == ({}, states(full))


@pytest.mark.parametrize(("seeds", "runs", "others"), [("best", 5, 2), ("all", 9, 6)])
def test_a_dry_run_gives_the_hours_with_halving(cinch, seeds, runs, others):
    axes = f"optimizer.eps: {list(range(1, 9))}, optimizer.lr: [1, 2, 3], train.seed: [0, 1, 2]"
    write(f"{{axes: {{{axes}}}, baseline: {{optimizer.eps: 1}}, seeds: {seeds}, halving: true}}")
    arguments = "--dry-run train.steps=900 optimizer.schedule.warmup=100"
    results = sweep(cinch, arguments)
    share = (3 * (3 * 200 + 2 * 300 + 500) / 900 + 2 * runs) / (8 * runs)
    assert results["halving"]["share_planned"] == pytest.approx(share) and share < 0.4
    full = sweep(cinch, arguments, "sweep.halving=false")["planned"]["rank_hours"]
    assert results["planned"]["rank_hours"] == pytest.approx(share * full)
    assert results["planned"]["runs"] == 8 * 3 + 2 * others
    assert_mentions(cinch.run("sweep grid.yaml", arguments).stdout, "[200, 300, 500]", f"{share:.1%} of the full grid")


def test_rungs_follow_the_longest_warm_up_and_keep_to_the_validations(cinch):
    write("{axes: {optimizer.schedule.warmup: [0, 200]}, halving: true}", "train: {steps: 1000}\ndata: {split: 0.2}")
    for every, steps in (0, "[300, 400, 600]"), (70, "[280, 420, 630]"), (500, "[300, 400, 600]"):
        assert steps in cinch.run(f"sweep grid.yaml --dry-run train.valid_every={every}").stdout


def reach(step, **losses):
    """Of the configurations a, b and so on, at the learning rates 1 and 2."""
    for kind, pair in losses.items():
        for rate, loss in enumerate(pair, 1):
            make_up(f"kind={kind},lr={rate},seed=0", loss, step)


def write_kinds(kinds, more=""):
    values = ", ".join(f"{kind}: {{optimizer.eps: {ord(kind)}}}" for kind in kinds)
    axes = f"kind: {{{values}}}, optimizer.lr: [1, 2], train.seed: [0, 1]"
    write(f"{{axes: {{{axes}}}, halving: {{rungs: 2}}, {more}}}", "train: {steps: 8}")


def test_a_rung_waits_for_all_and_ranks_each_at_its_best_learning_rate(cinch):
    write_kinds("abcde", "baseline: {kind: a}")
    sweep(cinch, PLAN)
    reach(2, a=(9, 9), b=(3, 8), c=(5, 4), d=(4.5, 4.5))
    assert stops(table(cinch)) == {}
    reach(2, e=(None, 6))
    # As if it had been killed before it had saved.
    saved = folder("kind=e,lr=2,seed=0") / "checkpoints"
    saved.rename("aside")
    assert stops(table(cinch)) == {}
    Path("aside").rename(saved)
    assert stops(sweep(cinch, PLAN)) == {"kind=d": 2, "kind=e": 2}
    assert {"kind=b,lr=2,seed=0@4", "kind=a,lr=1,seed=0@4"} <= set(tasks())
    assert not any(task.startswith("kind=d") or task.endswith("@2") for task in tasks())
    reach(4, b=(3, 7), c=(4, 2))
    assert stops(table(cinch)) == {"kind=b": 4, "kind=d": 2, "kind=e": 2}

    # Newcomers meet the stored losses. They push out none that has been trained on, and may make room for another.
    for newcomers, stopped in (
        ({"f": (1, 1), "g": (2, 2)}, {"kind=d": 2, "kind=e": 2}),
        ({"h": (7, 7), "i": (7, 7), "j": (7, 7)}, {"kind=e": 2, "kind=h": 2, "kind=i": 2, "kind=j": 2}),
    ):
        write_kinds("abcdefghij".partition(max(newcomers))[0] + max(newcomers), "baseline: {kind: a}")
        sweep(cinch, PLAN)
        reach(2, **newcomers)
        assert stops(table(cinch)) == stopped


def test_two_finish_without_a_baseline_and_none_is_stopped_unmeasured(cinch):
    write_kinds("abcd")
    sweep(cinch, PLAN)
    reach(2, a=(1, 1), b=(2, 2), c=(3, 3))
    reach(8, d=(9, 9))
    assert stops(table(cinch)) == {"kind=c": 2}
    reach(4, a=(1, 1), b=(2, 2))
    assert stops(table(cinch)) == {"kind=c": 2}


def test_each_baseline_has_a_race_of_its_own(cinch):
    axes = "train.batch: [2, 4], optimizer.eps: [1, 2, 3]"
    write(f"{{axes: {{{axes}}}, baseline: {{optimizer.eps: 1}}, halving: {{rungs: 1}}}}")
    for name, loss in zip(states(sweep(cinch, PLAN)), (9, 7, 8, 3, 2, 1), strict=True):
        make_up(name, loss, 3)
    assert stops(table(cinch)) == {"batch=2,eps=3": 3, "batch=4,eps=2": 3}


def test_failed_and_diverged_runs_hold_up_nothing(cinch):
    rates = {"best": 0.3, "good": 0.1, "slow": 0.03, "slower": 1e-4, "wild": 1e30}
    axes = {"kind": {kind: {"optimizer.lr": rate} for kind, rate in rates.items()}}
    write(
        json.dumps({"axes": axes, "halving": {"rungs": 1}}), "optimizer: {kind: sgd, clip: 0}\ntrain: {max_skipped: 0}"
    )
    Path("launcher").write_text('#!/bin/bash\n[[ $5 == *best* && ! -f mended ]] && exit 1\nexec "${@:3}"\n')
    Path("launcher").chmod(0o755)
    options = "--ranks 2 --mpirun ./launcher --restarts 1"
    results = sweep(cinch, options, status=1)
    assert list(states(results).values()) == ["failed", "done", "done", "stopped", "diverged"]
    assert_mentions("".join(results["warnings"]), "kind=wild: it diverged at every learning rate")
    Path("mended").touch()
    assert list(states(sweep(cinch, options)).values()) == ["done", "done", "done", "stopped", "diverged"]


def test_an_interrupted_sweep_on_two_ranks_resumes_and_pauses_at_the_rung(cinch):
    write("{axes: {optimizer.eps: [1, 1e-8]}, halving: {rungs: 1}}", SHORT)
    options = f"--ranks 2 --mpirun {shlex.quote(shlex.join(MPIRUN))}"
    run = folder("eps=1,lr=0.003,seed=0")
    with cinch.start("sweep grid.yaml", options) as process:
        wait_for(lambda: lines_so_far(run) > 0, process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(TIMEOUT) == 75
    first, _ = sweep(cinch, options)["configurations"]
    assert first["rungs"] == [{"step": 6, "rate": 0.003, "loss": metrics(run)[5]["valid_loss"]}]
    assert (lines_so_far(run), saved_plan(run)["ranks"]) == (10, 2)


def test_the_rungs_of_a_branch_come_after_its_trunk(cinch):
    cinch.train("train.steps=10 train.stop_after=6")
    write("{axes: {optimizer.eps: [1, 2]}, halving: {rungs: 1}}", "train: {steps: 10, resume_from: run}")
    row, _ = sweep(cinch)["configurations"]
    assert ([rung["step"] for rung in row["rungs"]], row["runs"][0]["state"]) == ([8], "done")


def test_paused_runs_are_not_ranked_on_other_held_out_data(cinch):
    Path("valid.txt").write_text("held out " * 20)
    write("{axes: {optimizer.eps: [1, 2]}, halving: {rungs: 1}}", "data: {valid: valid.txt}")
    sweep(cinch, PLAN)
    assert run_task(cinch, 0) == 0
    Path("valid.txt").write_text("other one " * 20)
    assert_mentions(cinch.refuse("sweep grid.yaml"), "the held-out data has changed")


def test_an_array_chains_a_round_for_each_rung(cinch):
    axes = "optimizer.eps: [1, 1e-8, 100], optimizer.lr: [0.001, 0.01], train.seed: [0, 1]"
    write(f"{{axes: {{{axes}}}, seeds: best, baseline: {{optimizer.eps: 100}}, halving: {{rungs: 1}}}}", SHORT)
    sweep(cinch, PLAN)
    assert '#SBATCH --array="0-5%8"' in Path("sweep.sh").read_text()
    assert run_task(cinch, 14) == 0 and not Path("out/runs").exists()
    for job, indices in enumerate((range(6), range(6, 12), range(12, 15))):
        assert [run_task(cinch, index, job) for index in indices] == [0] * len(indices)
    assert [line.split()[1:3] for line in calls("sbatch")] == [
        ["--dependency=afterany:0", "--array=6-11%8"],
        ["--dependency=afterany:1", "--array=12-14%8"],
    ]
    results = json.loads(Path("out/results.json").read_text())
    assert (stops(results), results["planned"]["runs_left"], calls("scontrol")) == ({"eps=1": 6}, 0, [])
    # A task that is requeued after its rung trains no further.
    assert run_task(cinch, 0, 0) == 0
    assert [starts(f"eps={eps},lr=0.001,seed=0") for eps in ("1", "1e-08")] == [1, 2]
