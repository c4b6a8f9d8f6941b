"""No command replaces a file that cinch did not write for that purpose, or another recipe's metrics."""

import os
import shutil
from pathlib import Path

import pytest
from harness import assert_mentions, checkpoint, column, saved_steps, write_safetensors
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_an_export_replaces_only_an_export(cinch):
    cinch.train("model.widths=null")
    write_safetensors("foreign.safetensors", cinch.weights())
    cinch.run("export run exported.safetensors --dtype bf16")
    cinch.run("export run hub")
    cinch.run("import hub imported")
    for file in ("foreign.safetensors", "hub/model.safetensors", "imported/weights.safetensors"):
        assert_mentions(cinch.refuse("export run", file), file, "something else")


def test_a_download_under_way_is_not_taken_for_a_draft(cinch):
    Path("plan.svg.partial").write_text("mine")
    cinch.run("plan tiny.yaml --svg plan.svg")
    assert Path("plan.svg.partial").read_text() == "mine"


def test_a_plan_replaces_only_its_own_picture_and_trace(cinch):
    for _ in range(2):
        cinch.run("plan tiny.yaml --svg plan.svg --trace plan.json")
    cinch.train("log.trace=2")
    Path("logo.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"></svg>')
    Path("torch.json").write_text('{"traceEvents": []}')
    for output in ("--svg logo.svg", "--trace torch.json", "--trace run/trace.json", "--trace run/plan.json"):
        assert_mentions(cinch.refuse("plan tiny.yaml", output), output, "something else")


def test_a_run_replaces_only_its_own_trace(cinch):
    cinch.train("log.trace=2 train.stop_after=3")
    cinch.train("log.trace=4 train.stop_after=5")
    Path("run/trace.json").write_text('{"traceEvents": []}')
    assert_mentions(cinch.refuse("train tiny.yaml log.trace=6"), "trace.json", "something else")


def test_checkpoints_do_not_make_another_config_the_runs(cinch):
    cinch.train("train.stop_after=3")
    shutil.copytree("run/checkpoints", "mine/checkpoints")
    shutil.copy("tiny.yaml", "mine/config.yaml")
    assert_mentions(cinch.refuse("train tiny.yaml output=mine"), "config.yaml", "move it")
    os.remove("mine/config.yaml")
    assert "resuming after step 3" in cinch.train("output=mine")


def test_force_replaces_only_an_analysis(cinch):
    command = "analyze tiny.yaml -o out --force"
    for _ in range(2):
        cinch.run(command)
    Path("out/criticality.json").write_text("{}")
    assert_mentions(cinch.refuse(command), "criticality.json", "not from cinch analyze")


def test_overwrite_spares_the_input(cinch):
    os.rename("train.txt", "text.bin")
    assert_mentions(cinch.refuse("data prepare text.bin -t bytes -o text --overwrite"), "text.bin")


@pytest.mark.parametrize("recipe", ["model.layers=2 model.widths=null", "optimizer.lr=0.01"])
def test_the_metrics_of_a_job_that_left_no_checkpoint_are_kept(cinch, recipe):
    for attempt, settings in (("run/attempt-1", recipe), ("run/attempt-2", "")):
        if not saved_steps():
            cinch.train()
        shutil.rmtree(checkpoint(6))
        before = {name: Path("run", name).read_bytes() for name in ("metrics.jsonl", "config.yaml", "plan.json")}
        assert attempt in cinch.train(settings)
        assert {name: Path(attempt, name).read_bytes() for name in before} == before
        for run in ("run", attempt):
            events = EventAccumulator(run).Reload().Scalars("loss")
            assert [event.value for event in events] == pytest.approx(column("loss", run))
