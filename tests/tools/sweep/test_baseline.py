"""What a sweep claims of the differences between its configurations, on made-up losses."""

import json

import numpy as np
import pytest
from harness import assert_mentions
from sweeps import folder, make_up, sweep, table, write

# Student's two-sided 95% points, by degrees of freedom.
T = {2: 4.302653, 4: 2.776445}


def make_up_all(cinch, losses, more=""):
    seeds = list(range(max(map(len, losses))))
    write(f"{{axes: {{optimizer.eps: {list(range(1, len(losses) + 1))}, train.seed: {seeds}}}, {more}}}")
    sweep(cinch, "--scheduler slurm -o sweep.sh")
    for eps, row in enumerate(losses, 1):
        for seed, loss in enumerate(row):
            make_up(f"eps={eps},lr=0.003,seed={seed}", loss)
    return table(cinch)


def test_a_verdict_needs_a_difference_beyond_welchs_interval(cinch):
    base = np.array([2.9, 3, 3.1])
    losses = [base - 0.23, base - 0.22, base, base + 0.23, [2.76] * 3, [1, 1.1], [1, 1.1, None]]
    results = make_up_all(cinch, losses, "baseline: {optimizer.eps: 3}")
    found = [row["comparison"] for row in results["configurations"]]
    within = "within the spread"
    assert [one["verdict"] for one in found] == ["better", within, None, "worse", within, None, None]
    assert found[0]["margin"] == pytest.approx(T[4] * 0.1 * np.sqrt(2 / 3))
    assert found[4]["margin"] == pytest.approx(T[2] * 0.1 / np.sqrt(3))
    assert (found[0]["baseline"], found[0]["difference"], results["lead"]) == ("eps=3", pytest.approx(-0.23), None)
    assert_mentions(cinch.run("sweep out").stdout, "-0.2300", "better", "baseline", "Welch")


def test_many_seeds_do_not_make_a_claim_of_less_than_the_spread(cinch):
    base = np.array([2.9, 3.1] * 10)
    lead = make_up_all(cinch, [base, base - 0.09])["lead"]
    assert (lead["margin"], lead["verdict"]) == (pytest.approx(np.std(base, ddof=1)), "within the spread")


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ([[5, 5.1, 5.2], [3, 3.1, 3.2], [4, 4.1, 4.2]], "eps=2, is 1.0000 below the runner-up, eps=3, which clears"),
        ([[3, 3, 3], [3, 3, 3]], "which is within the spread"),
        ([[3, 3.1], [4, 4.1]], "a verdict needs 3 seeds"),
    ],
)
def test_without_a_baseline_the_best_meets_the_runner_up(cinch, losses, words):
    make_up_all(cinch, losses)
    assert_mentions(cinch.run("sweep out").stdout, words)


def test_a_fit_takes_the_sweeps_baseline_and_each_size_is_compared_apart(cinch):
    write(
        "{axes: {train.steps: [2, 4], optimizer.eps: [1, 2]}, fit: {along: train.steps}, baseline: {optimizer.eps: 2}}"
    )
    results = sweep(cinch, "--dry-run")
    assert results["fit"]["baseline"] == "eps=2"
    baselines = [row["comparison"]["baseline"] for row in results["configurations"]]
    assert baselines == ["steps=2,eps=2"] * 2 + ["steps=4,eps=2"] * 2
    assert sweep(cinch, "--dry-run 'sweep.fit.baseline={optimizer.eps: 1}'")["fit"]["baseline"] == "eps=1"


def test_slow_first_steps_leave_the_measured_step_time_alone_also_in_an_older_sweep(cinch):
    write("{axes: {train.seed: [0]}}")
    (name,) = [run["name"] for run in sweep(cinch, "--scheduler slurm -o sweep.sh")["configurations"][0]["runs"]]
    for step, seconds in enumerate([60, 2, 2, 50, 2, 2], 1):
        make_up(name, 1, step, seconds)
    assert table(cinch)["configurations"][0]["step_seconds"] == 2
    (folder(name) / "outcome.json").write_text(json.dumps({"cinch_sweep_format": 1, "state": "done", "step": 6}))
    assert table(cinch)["configurations"][0]["step_seconds"] == 2
