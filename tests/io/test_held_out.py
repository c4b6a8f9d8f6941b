"""Held-out data is never trained on, every set of it counts, and whatever scores a run finds the run's own data."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import ROUNDING, SEQUENCE, assert_mentions, checkpoint, history, letters, metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FROZEN = "optimizer.lr=0 model.scaling.init_std=0.5 train.steps=1"
PREPARE = "data prepare lines.txt -t bytes -o d/web --documents line"


def prepare_pair(cinch):
    Path("lines.txt").write_text("".join(f"this is line number {n * n}\n" for n in range(20)))
    cinch.run(PREPARE, "--split 0.25")


def write_shards(**sequences):
    Path("s").mkdir(exist_ok=True)
    for seed, (name, count) in enumerate(sequences.items()):
        np.save(f"s/{name}.npy", letters(count, seed))


def outcome(run):
    return history(run), metrics(run)[-1].get("valid_loss")


def score(cinch, *arguments):
    return json.loads(cinch.run("eval", *arguments, "--json").stdout)["data"]["loss"]


def test_folders_and_patterns_leave_out_the_other_half_of_a_prepared_pair(cinch):
    prepare_pair(cinch)
    Path("links").mkdir()
    for suffix in ("bin", "idx"):
        os.symlink(f"../d/web.{suffix}", f"links/1.{suffix}")
        os.symlink(f"../d/web-valid.{suffix}", f"links/2.{suffix}")
    cinch.train("data.train=d/web data.valid=d/web-valid")
    for run, (train, valid) in enumerate([("d", "d"), ("d/*.idx", "d/web*"), ("links", "links")]):
        log = cinch.train(f"data.train={train} data.valid={valid} output={run}")
        assert_mentions(log, "data.train leaves out", "data.valid leaves out")
        assert outcome(str(run)) == outcome("run")
    cinch.train("data.train=d output=alone")
    assert history("alone") == history()
    assert score(cinch, "run d") == score(cinch, "0") == score(cinch, "run")


def test_a_file_of_both_lists_belongs_to_the_narrower_name_however_it_is_spelt(cinch):
    write_shards(a=9, b=7, v1=3, v2=2)
    os.symlink("s", "alias")
    Path("hard").mkdir()
    for name in ("v1.npy", "v2.npy"):
        os.link(f"s/{name}", f"hard/{name}")
    cinch.train("data.train=s/[ab].npy data.valid=s/v*")
    forms = [("s", "alias/v*"), ("alias", "hard"), ("s/?.npy", "s/../alias"), ("s", "{path: [s/v1.npy, hard/v2.npy]}")]
    for run, (train, valid) in enumerate(forms):
        cinch.train(f"data.train={train} 'data.valid={valid}' output={run}")
        assert outcome(str(run)) == outcome("run")

    refuse = "train tiny.yaml output=no"
    assert_mentions(cinch.refuse(refuse, "data.train=hard data.valid=[s/v1.npy,s/v2.npy]"), "data.train", "in both")
    assert_mentions(cinch.refuse(refuse, "data.train=s/a.npy data.valid=alias/a*"), "data.valid", "in both")
    assert_mentions(cinch.refuse(refuse, "data.train=s/[ab].npy data.valid=s/*[b1].npy"), "both take in", "b.npy")
    assert "leaves out" not in cinch.train("data.train=s/a.npy data.valid=alias/a.npy output=on-purpose")


def test_masks_stay_with_their_files_when_one_is_left_out(cinch):
    write_shards(a=3, b=9)
    for name, count in {"a": 3, "b": 9}.items():
        np.save(f"mask-{name}.npy", letters(count) % 2)
    cinch.train("'data.train={path: s, mask: mask-*}' data.valid=s/a.npy")
    cinch.train("'data.train={path: s/b.npy, mask: mask-b.npy}' output=named")
    assert history() == history("named")


def test_split_refuses_a_file_that_another_source_trains_on(cinch):
    write_shards(a=9, b=9)
    os.symlink("s/a.npy", "again.npy")
    message = cinch.refuse("train tiny.yaml data.train=[3,s,1,again.npy] data.split=0.2")
    assert_mentions(message, "a.npy more than once", "data.split")


def test_resuming_does_not_hold_out_a_file_that_was_trained_on(cinch):
    write_shards(a=9, b=9)
    cinch.train("data.train=s train.stop_after=2")
    assert "less any files of data.valid" in cinch.refuse("train tiny.yaml data.train=s data.valid=s/b.npy")


def test_preparing_with_split_refuses_a_file_that_is_named_twice(cinch):
    os.symlink("train.txt", "latest.txt")
    message = cinch.refuse("data prepare *.txt -t bytes -o web --split 0.5")
    assert_mentions(message, "latest.txt and train.txt are one file", "--split")


def test_preparing_without_split_leaves_no_stale_held_out_pair(cinch):
    prepare_pair(cinch)
    assert_mentions(cinch.refuse(PREPARE, "--overwrite"), "d/web-valid.bin", "--split", "delete or rename")
    for path in Path("d").glob("web-valid.*"):
        path.unlink()
    assert "warning" not in cinch.run(PREPARE, "--overwrite").stderr


@pytest.mark.parametrize(("cap", "counts"), [(100, (12, 4)), (8, (6, 2)), (2, (1, 1)), (1, (1, 1))])
def test_every_validation_set_counts_and_has_its_own_loss(cinch, cap, counts):
    write_shards(a=12, b=4)
    own = {}
    for name, count in zip(("a.npy", "b.npy"), counts, strict=True):
        cinch.train(FROZEN, f"data.valid=s/{name} train.valid_sequences={count} output={name}")
        own[f"valid_loss/{name}"] = metrics(name)[0]["valid_loss"]
    cinch.train(FROZEN, f"data.valid=[s/a.npy,s/b.npy] train.valid_sequences={cap}", ranks=2 if cap == 8 else 1)
    own["valid_loss"] = np.average(list(own.values()), weights=counts)
    assert {key: value for key, value in metrics()[0].items() if "valid" in key} == pytest.approx(own, rel=ROUNDING)
    reader = EventAccumulator("run").Reload()
    assert {key: reader.Scalars(key)[0].value for key in own} == pytest.approx(own, rel=ROUNDING)


@pytest.mark.parametrize("documents", [False, True])
def test_a_cap_reaches_every_file_of_a_pattern(cinch, documents):
    Path("v").mkdir()
    losses = []
    recipe = f"{FROZEN} data.eos=0 data.valid_documents={str(documents).lower()}"
    for seed in range(2):
        ids = letters(8, seed)[:-1]
        ids[SEQUENCE - 1 :: SEQUENCE] = 0
        np.save(f"v/{seed}.npy", ids)
        cinch.train(recipe, f"data.valid=v/{seed}.npy train.valid_sequences=2 output={seed}")
        losses.append(metrics(str(seed))[0]["valid_loss"])
    cinch.train(recipe, "data.valid=v train.valid_sequences=4")
    assert metrics()[0]["valid_loss"] == pytest.approx(np.mean(losses), rel=ROUNDING)


@pytest.mark.parametrize("holding", ["data.valid=valid.txt", "data.split=0.2"])
def test_scoring_refuses_data_that_has_changed_and_takes_data_that_has_moved(cinch, holding):
    key, file = ("data.valid", "valid.txt") if "valid" in holding else ("data.train", "train.txt")
    letters(5, seed=1).tofile("valid.txt")
    cinch.train(holding)
    before = score(cinch, "run")
    shutil.copy(file, "moved.txt")
    Path(file).write_bytes(Path(file).read_bytes()[::-1])
    for command in ("eval run", "analyze run", "grow run grown --append-layers last:1"):
        assert "does not hold the tokens" in cinch.refuse(command)
    assert score(cinch, f"run {key}=moved.txt") == before
    cinch.run(f"reshard run elsewhere --ranks 1 {key}=moved.txt")
    assert score(cinch, "elsewhere") == before


def test_a_report_shows_that_runs_with_equal_settings_had_other_data(cinch):
    for seed in range(2):
        letters(5, seed).tofile("valid.txt")
        cinch.train(f"data.valid=valid.txt output=run{seed}")
    cinch.run("report run0 run1 -o page.html")
    page = Path("page.html").read_text()
    assert "checksum of the held-out data" in page and "checksum of data.train" not in page


SWEEP = "sweep tiny.yaml output=out data.valid=valid.txt --axis"


@pytest.mark.parametrize(("file", "named"), [("train.txt", "data.train"), ("valid.txt", "the held-out data")])
def test_a_sweep_ranks_no_runs_on_different_data(cinch, file, named):
    letters(5, seed=1).tofile("valid.txt")
    cinch.run(SWEEP, "optimizer.lr=[0.001,0.01]")
    first, second = sorted(Path("out/runs").iterdir())
    shutil.rmtree(checkpoint(6, first).parent)
    Path(file).write_bytes(Path(file).read_bytes()[::-1])
    assert_mentions(cinch.refuse(SWEEP, "optimizer.lr=[0.001,0.1]"), f"{named} has changed", first.name)

    # As if the file had changed while the sweep was running.
    shutil.rmtree(checkpoint(6, second).parent)
    (second / "outcome.json").unlink()
    cinch.run(f"train {second}/settings.yaml")
    results = json.loads(cinch.run("sweep out --json").stdout)
    assert [run["state"] for run in results["configurations"][0]["runs"]] == ["done", "failed"]
    assert f"{named} changed during the sweep" in "".join(results["warnings"])


def test_a_sweep_shows_each_warning_of_its_runs_once(cinch):
    command = "sweep tiny.yaml output=out optimizer.schedule.warmup=9 --axis optimizer.lr=[0.001,0.01]"
    for table in (cinch.run(command).stdout, cinch.run("sweep out").stdout):
        (line,) = [line for line in table.splitlines() if "warm-up" in line]
        assert_mentions(line, "warning: runs/lr=0.001", "1 more run")


def test_the_halves_of_a_pair_stay_apart_in_folders_of_their_own(cinch):
    for name, seed in (("all/train/web.txt", 1), ("all/valid/web-valid.txt", 2)):
        Path(name).parent.mkdir(parents=True)
        letters(20, seed).tofile(name)
    cinch.train("data.train=all/train/web.txt output=named")
    cinch.train("data.train=all/*/*.txt")
    assert outcome("run") == outcome("named")
