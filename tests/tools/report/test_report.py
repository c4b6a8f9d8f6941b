"""The page of `cinch report`, read as a file and by a real browser."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import assert_mentions, column
from report_page import AWKWARD, Page, report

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
    assert "script" not in page.tags
    assert {AWKWARD, f"{column('loss')[-1]:#.5g}", "model.residual", "hc"} <= set(page.texts)
    wanted = {"Training loss", "Width profile", "run: a measured step", "Causal score", "Loss by learning rate"}
    assert wanted <= page.charts.keys()

    if browser := shutil.which("chromium"):
        command = [browser, "--headless", "--no-sandbox", "--disable-background-networking", "--user-data-dir=profile"]
        command += ["--screenshot=page.png", "--dump-dom", Path("report.html").resolve().as_uri()]
        shown = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
        assert shown.charts == page.charts
        assert AWKWARD in shown.texts
        assert Path("page.png").stat().st_size > 10_000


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


def test_a_long_curve_stays_small_and_keeps_its_spike_and_gap(cinch):
    cinch.train("train.steps=1")
    losses = dict.fromkeys(range(1, 50_000), 2.0) | {12_345: 9.0, 30_000: None}
    lines = [json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in losses.items()]
    Path("run/metrics.jsonl").write_text("".join(lines) + '{"step": 50')
    curve = report(cinch, "run").charts["Training loss"][0]
    assert curve.count("M") == 2
    assert len(set(re.findall(r" ([\d.]+)", curve))) == 2
    assert Path("report.html").stat().st_size < 30_000


def test_a_stray_line_of_metrics_is_passed_over_as_in_training(cinch):
    cinch.train("train.steps=2")
    whole = report(cinch, "run").charts["Training loss"]
    metrics = Path("run/metrics.jsonl")
    metrics.write_text("not JSON\n" + metrics.read_text())
    assert report(cinch, "run").charts["Training loss"] == whole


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
