"""TensorBoard's own reader finds the metrics, each step once."""

import shutil
from pathlib import Path

from event_logs import assert_shows_the_metrics, event_files
from harness import checkpoint, cut_short, metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RECIPE = "train.steps=8 data.split=0.2 train.valid_every=3 checkpoint.every=2 checkpoint.keep=all"


def test_each_step_shows_once_after_a_crash_also_to_a_reader_that_was_running(cinch):
    cinch.train(RECIPE, "train.stop_after=5", ranks=2)
    running = EventAccumulator("run")
    assert_shows_the_metrics(running)
    for step in (4, 5):
        shutil.rmtree(checkpoint(step))
    cinch.train(RECIPE)
    assert len(metrics()) == 8
    assert_shows_the_metrics(running)
    assert_shows_the_metrics(EventAccumulator("run"))


def test_events_that_are_torn_or_missing_come_back_from_the_metrics(cinch):
    cinch.train(RECIPE, "train.stop_after=6")
    cinch.run("reshard run new")
    cut_short(event_files()[0])
    for run in ("run", "new"):
        cinch.train(RECIPE, f"output={run}")
        assert_shows_the_metrics(EventAccumulator(run), run)


def test_a_run_that_starts_again_drops_its_own_events_and_no_others(cinch):
    cinch.train(RECIPE)
    shutil.rmtree("run/checkpoints")
    other = Path("run/events.out.tfevents.1.other")
    other.write_text("kept")
    cinch.train(RECIPE)
    assert other.read_text() == "kept"
    other.unlink()
    assert len(event_files()) == 1
    assert_shows_the_metrics(EventAccumulator("run"))
