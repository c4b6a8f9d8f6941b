"""The page of `cinch report`, read as a file. test_curves.py has what its script draws."""

import json
import shlex
from pathlib import Path

import pytest
from harness import assert_mentions, column
from report_page import AWKWARD, report

SWEEP = """\
extends: tiny.yaml
sweep:
  axes:
    model.residual: [pre_ln, hc]
    optimizer.lr: [0.001, 0.01]
"""


def write_everything(cinch):
    cinch.train("data.split=0.2 parallel.pipeline=2 log.trace=2", ranks=2)
    cinch.train("data.split=0.2 model.residual=hc", shlex.quote(f"output={AWKWARD}"))
    cinch.run("analyze", shlex.quote(AWKWARD), "--windows 1")
    Path("grid.yaml").write_text(SWEEP)
    cinch.run("sweep grid.yaml output=grid train.steps=2")
    return report(cinch, "run grid", shlex.join([AWKWARD, "--title", AWKWARD]))


def test_runs_sweeps_and_analyses_share_a_page_on_which_names_stay_text(cinch):
    page = write_everything(cinch)
    assert page.tags.count("script") == 3
    assert {AWKWARD, f"{column('loss')[-1]:#.5g}", "model.residual", "hc"} <= set(page.texts)
    assert {"run: a measured step", "Causal score", "Loss by learning rate"} <= page.charts.keys()


def test_a_cell_that_merges_several_values_shows_their_mean(cinch):
    cinch.train("train.steps=1 data.split=0.2")
    cinch.run("analyze run --windows 1")
    (file,) = Path("run").rglob("analysis.json")
    found = json.loads(file.read_text())
    found["analyses"]["causal"]["matrix"] = [[1, 2] * 144]
    file.write_text(json.dumps(found))
    assert {"0, 0: 1.5", "0, 286: 1.5"} <= set(report(cinch, "run").texts)


def test_a_pipeline_without_a_trace_gets_its_simulated_step(cinch):
    cinch.train("train.steps=1 parallel.pipeline=2", ranks=2)
    page = report(cinch, "run")
    assert "run: a simulated step" in page.charts
    assert "rank 1" in page.texts


def test_each_setting_that_differs_has_one_row(cinch):
    cinch.train("train.steps=1 model.recipe=ode")
    cinch.train("train.steps=1 model.recipe=sde model.scaling.stds.lm_head.weight=0.5 output=tuned")
    texts = report(cinch, "run tuned").texts
    assert {"model.recipe", "ode", "sde", "model.scaling.stds", "[lm_head.weight: 0.5]"} <= set(texts)
    assert "model.recipe.kind" not in texts


def test_a_stray_line_of_metrics_is_passed_over_as_in_training(cinch):
    cinch.train("train.steps=2")
    whole = report(cinch, "run").texts
    metrics = Path("run/metrics.jsonl")
    metrics.write_text("not JSON\n" + metrics.read_text())
    assert report(cinch, "run").texts == whole


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ("missing", ["missing does not exist"]),
        ("run/checkpoints", ["holds no plan.json"]),
        ("run/plan.json", ["name its folder"]),
        ("train.txt", ["train.txt is not as cinch wrote it"]),
        ("run -o tiny.yaml", ["something else"]),
        ("run -o missing/page.html", ["folder that exists"]),
    ],
)
def test_refusals(cinch, arguments, fragments):
    cinch.train("train.steps=1")
    assert_mentions(cinch.refuse("report", arguments), *fragments)
