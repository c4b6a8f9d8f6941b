"""A branch carries on in each source. With frozen weights and one sequence a step, a loss tells which one was read."""

import re
import shutil
from pathlib import Path

import pytest
from harness import ROUNDING, assert_mentions, column, letters

FROZEN = "optimizer.lr=0 model.scaling.init_std=0.5 train.batch=1"
SIZES = {"a": 24, "b": 12, "c": 12}


@pytest.fixture(autouse=True)
def sources(cinch):
    for seed, (name, sequences) in enumerate(SIZES.items()):
        letters(sequences, seed + 1).tofile(name)


def read(cinch, run, data, steps, *more, trunk=None):
    cinch.train(FROZEN, f"data.train={data} train.steps={steps} output={run}", *more, branching(trunk))
    return column("loss", run)


def branching(trunk):
    return f"train.resume_from={trunk}" if trunk else ""


def test_every_source_finishes_its_epoch_through_other_weights_places_and_absences(cinch):
    seen = read(cinch, "trunk", "[1,a,1,b]", 12)
    shutil.move("b", "moved")
    seen += read(cinch, "added", "[1,c,2,a]", 24, trunk="trunk")
    seen += read(cinch, "back", "[1,moved,1,a]", 32, trunk="added")
    seen += read(cinch, "listed", "[moved,c]", 36, trunk="back")
    seen += read(cinch, "alone", "c", 42, trunk="listed")
    seen += read(cinch, "last", "a", 48, trunk="alone")
    assert len(set(seen)) == sum(SIZES.values())


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_the_sources_of_a_list_without_weights_carry_on_too(cinch, shuffle):
    order = f"data.shuffle={shuffle} data.valid=c train.valid_every=2"
    epoch = read(cinch, "epoch", "[a,b]", 36, order)
    read(cinch, "trunk", "[a,b]", 15, order)
    # Between them the two lack only a sequence that spans both files, and then they begin their next epochs.
    rest = {name: read(cinch, f"only-{name}", name, 36, order, trunk="trunk") for name in "ab"}
    unread = {name: [loss for loss in epoch[15:] if loss in losses] for name, losses in rest.items()}
    assert len(unread["a"]) + len(unread["b"]) >= 20
    for name, losses in rest.items():
        assert losses[: len(unread[name])] == unread[name]
    mixed = read(cinch, "mixed", "[1,b,1,a]", 23, order, trunk="trunk")
    assert set(mixed) == set(rest["a"][:4] + rest["b"][:4])


def test_a_branch_resumes_in_its_own_order_and_counts_its_own_tokens_and_epochs(cinch):
    cinch.train("data.train=[a,b] train.steps=3 output=trunk")
    branch = "data.train=[a,b,c] train.steps=9 train.resume_from=trunk"
    cinch.train(branch, "output=unbroken")
    logs = [cinch.train(branch, "train.stop_after=5")]
    assert_mentions(logs[0], "0.50 epochs after the trunk's 0.33 epochs", "/c or its order is new")
    Path("abc").write_bytes(b"".join(Path(name).read_bytes() for name in "abc"))
    assert "does not hold the tokens" in cinch.refuse("train tiny.yaml", branch, "data.train=abc")
    logs.append(cinch.train(branch, "parallel.pipeline=1 parallel.tensor=1", ranks=2))
    assert column("loss") == pytest.approx(column("loss", "unbroken"), rel=ROUNDING)
    for log in logs:
        assert "6 steps after the trunk's 3, 384 tokens;" in log
        assert re.findall(r"% +([\d.]+) epochs", log) == 3 * ["0.50"]


def test_unshuffled_data_carries_on_at_another_length(cinch):
    read(cinch, "trunk", "a", 6, "data.shuffle=false")
    longer = "data.shuffle=false data.sequence=32"
    assert read(cinch, "branch", "a", 9, longer, trunk="trunk") == read(cinch, "whole", "a", 6, longer)[3:]


def test_a_branch_does_not_hold_out_what_its_trunk_trained_on(cinch):
    cinch.train("data.train=a data.split=0.1")
    branch = "train tiny.yaml train.resume_from=run train.steps=7 data.split=0.3 output=branch"
    assert_mentions(cinch.refuse(branch, "data.train=[a,b]"), "data.split = 0.3", "trained on", "data.valid")
    cinch.run(branch, "data.train=b")
    # Two held-out sequences of 20 reach further back than two of 16.
    longer = "train tiny.yaml train.resume_from=run train.steps=7 data.train=a data.sequence=20 output=longer"
    assert_mentions(cinch.refuse(longer, "data.split=0.1"), "trained on", "lower it")
    cinch.run(longer, "data.split=0.07")


def test_a_run_does_not_pass_for_a_branch_of_another_trunk(cinch):
    for seed in (1, 2):
        cinch.train(f"train.seed={seed} train.steps=2 output=trunk{seed}")
    cinch.train("train.resume_from=trunk1 train.stop_after=4")
    for output in ("run", "trunk1"):
        message = cinch.refuse(
            f"train tiny.yaml train.seed={int(output != 'run')} train.resume_from=trunk2 output={output}"
        )
        assert_mentions(message, "train.resume_from", "trunk2")
    shutil.move("trunk1", "moved")
    cinch.train("train.resume_from=moved")
    assert column("step") == [3, 4, 5, 6]


def test_a_source_finishes_its_epoch_when_its_split_is_dropped(cinch):
    seen = read(cinch, "trunk", "a", 10, "data.split=0.1")
    seen += read(cinch, "branch", "a", 21, trunk="trunk")
    assert len(set(seen)) == 21


def test_a_folder_that_gains_a_file_does_not_replay_the_trunk(cinch):
    Path("folder").mkdir()
    shutil.copy("a", "folder/a.txt")
    for shuffle in ("true", "false"):
        read(cinch, f"trunk-{shuffle}", "folder", 6, f"data.shuffle={shuffle}")
    Path("folder/z.txt").write_text("z")
    again = read(cinch, "branch", "folder", 12, trunk="trunk-true")
    assert sum(a == b for a, b in zip(again, column("loss", "trunk-true"), strict=True)) <= 1
    unshuffled = "train tiny.yaml data.train=folder data.shuffle=false train.steps=9 train.resume_from=trunk-false"
    assert_mentions(cinch.refuse(unshuffled, FROZEN), "a.txt was trained on before", "data.shuffle=true")


def test_no_descendant_validates_on_a_file_that_was_trained_on(cinch):
    cinch.train("'data.train={path: [a, b]}' train.steps=2 output=trunk")
    cinch.train("data.train=c train.steps=4 train.resume_from=trunk output=child")
    for data in ("data.train=b data.split=0.5", "data.train=c 'data.valid=[a]'"):
        assert_mentions(cinch.refuse("train tiny.yaml train.resume_from=child", data), "holds out", "trained on")
