"""Reads a run's event files with TensorBoard's own code."""

from pathlib import Path

import numpy as np
from harness import metrics
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def event_files(run="run"):
    return sorted(Path(run).glob("events.out.tfevents.*"))


def assert_shows_the_metrics(reader, run="run"):
    reader.Reload()
    lines = metrics(run)
    assert set(reader.Tags()["scalars"]) == set().union(*lines) - {"step"}
    for tag in reader.Tags()["scalars"]:
        shown = [(event.step, event.value) for event in reader.Scalars(tag)]
        assert shown == [(line["step"], np.float32(line[tag])) for line in lines if tag in line], tag
    # Also for tools that read the files as they are, and heed no restart.
    events = [event for path in event_files(run) for event in LegacyEventFileLoader(str(path)).Load()]
    assert [event.step for event in events if event.HasField("summary")] == [line["step"] for line in lines]
