"""Records, which are the documents of a Megatron pair with a mask, are packed whole."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import ROUNDING, SEQUENCE, assert_mentions, column, metrics
from vocabularies import read_pair

# The weights stay, and are large enough for the loss to tell tokens apart.
STILL = "optimizer.lr=0 model.scaling.init_std=0.5"
LONG = {"prompt": "q" * 30, "completion": "a" * 9}


def prepare(cinch, name, count, extra=()):
    """Records of 3 to SEQUENCE + 1 tokens, with the end token. Returns those that fit, and their masks."""
    rng = np.random.default_rng(count)

    def text():
        return "".join(rng.choice(list("abcdefgh"), rng.integers(1, SEQUENCE // 2 + 1)))

    records = [{"prompt": text(), "completion": text()} for _ in range(count)]
    for index, record in enumerate(extra):
        records.insert(2 * index + 1, record)
    Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    cinch.run(f"data prepare {name}.jsonl --prompt-field prompt -t bytes --eos 0 -o {name}")
    ids = read_pair(name)
    masks = np.split(np.fromfile(f"{name}.mask", np.uint8), np.cumsum([len(one) for one in ids]))
    return [(one, mask) for one, mask in zip(ids, masks, strict=False) if len(one) <= SEQUENCE + 1]


def score(cinch, *arguments):
    return json.loads(cinch.run("eval run --json", *arguments).stdout)["data"]


def packed_in(log):
    records, sequences = re.search(r"(\d+) records packed whole into (\d+) sequences", log).groups()
    return int(records), int(sequences)


def test_an_epoch_has_each_record_once_and_whole_and_counts_those_too_long(cinch):
    # Over two windows of packing.
    records = prepare(cinch, "all", 300, [LONG, LONG])
    log = cinch.train(STILL, "data.train=all train.steps=1")
    assert_mentions(log, "warning: data.train leaves out 2 of 302 records", "data.sequence=39 would hold all")
    count, sequences = packed_in(log)
    assert count == 300
    # No two records of over half a sequence can share one.
    assert sequences < 1.05 * sum(2 * len(ids) > SEQUENCE + 1 for ids, _ in records)

    # Each in a sequence of its own, by code that does not pack.
    prepare(cinch, "fitting", 300)
    alone = score(cinch, "fitting data.valid_documents=true")
    assert alone["tokens"] == sum(mask.sum() for _, mask in records)
    cinch.train(STILL, f"data.train=all data.valid=all train.steps=1 train.batch={sequences} output=epoch")
    assert column("loss", "epoch") == pytest.approx([alone["loss"]], rel=ROUNDING)
    assert metrics("epoch")[0]["valid_loss"] == pytest.approx(alone["loss"], rel=ROUNDING)
    result = cinch.run("eval run all --json")
    assert "leaves out 2 of 302 records" in result.stderr
    assert json.loads(result.stdout)["data"]["loss"] == pytest.approx(alone["loss"], rel=ROUNDING)
    assert score(cinch, "fitting data.packing=stream")["loss"] != pytest.approx(alone["loss"], rel=10 * ROUNDING)


def test_text_beside_records_is_scored_as_it_is_alone(cinch):
    prepare(cinch, "records", 30)
    cinch.train(STILL, "train.steps=1 data.eos=101 data.valid=train.txt")
    cinch.train(STILL, "train.steps=1 data.eos=101 data.valid=[train.txt,records] output=beside")
    assert column("loss", "beside") == pytest.approx(column("loss"), rel=ROUNDING)


def test_packing_is_the_same_in_every_layout_and_across_a_resume(cinch):
    prepare(cinch, "records", 30, [LONG])
    mix = "'data.train=[3, records, 1, train.txt]' data.eos=0 data.split=0.2"
    recipe = f"{mix} data.documents=true model.scaling.init_std=0.5 train.steps=8 train.valid_sequences=5"
    cinch.train(recipe, "output=alone")
    cinch.train(recipe, "train.stop_after=3 parallel.pipeline=1 parallel.tensor=1 parallel.context=1", ranks=2)
    assert_mentions(cinch.refuse("train tiny.yaml", recipe, "data.packing=stream"), "data.packing")
    cinch.train(recipe, "parallel.pipeline=2", ranks=2)
    assert column("loss") == pytest.approx(column("loss", "alone"), rel=ROUNDING)
    assert metrics()[-1]["valid_loss"] == pytest.approx(metrics("alone")[-1]["valid_loss"], rel=ROUNDING)


def test_a_branch_carries_on_unless_it_packs_otherwise(cinch):
    prepare(cinch, "records", 30)
    recipe = "data.train=records model.scaling.init_std=0.5"
    cinch.train(recipe, "output=unbroken")
    cinch.train(recipe, "train.stop_after=3")
    assert "from its start" not in cinch.train(recipe, "train.resume_from=run output=same")
    assert column("loss", "same") == column("loss", "unbroken")[3:]
    assert "from its start" in cinch.train(recipe, "train.resume_from=run output=cut data.packing=stream")


def test_a_list_cuts_its_text_and_packs_its_records(cinch):
    records = prepare(cinch, "records", 20)
    cinch.train(STILL, "data.train=records train.steps=1 data.eos=0 'data.valid={path: [records, train.txt]}'")
    apart = [score(cinch, name) for name in ("records", "train.txt")]
    assert apart[0]["tokens"] == sum(mask.sum() for _, mask in records)
    mean = sum(one["loss"] * one["tokens"] for one in apart) / sum(one["tokens"] for one in apart)
    assert metrics()[0]["valid_loss"] == pytest.approx(mean, rel=ROUNDING)


def test_a_split_gives_neither_side_a_part_of_a_record(cinch):
    records = prepare(cinch, "records", 40)
    log = cinch.train(STILL, "data.train=records data.split=0.25 train.steps=1")
    ends = np.cumsum([len(ids) for ids, _ in records])
    cut = ends[-1] - round(0.25 * ends[-1] / SEQUENCE) * SEQUENCE - 1
    assert cut not in ends
    trained = int((ends < cut).sum())
    assert packed_in(log)[0] == trained
    assert score(cinch)["tokens"] == sum(mask.sum() for _, mask in records[trained + 1 :])


def test_data_with_no_record_that_fits_is_refused(cinch):
    prepare(cinch, "long", 0, [LONG])
    for key in "train", "valid":
        message = cinch.refuse(f"train tiny.yaml data.{key}=long")
        assert_mentions(message, f"data.{key}: no record of", "data.sequence=39", "data.packing=stream")
    assert "packed" not in cinch.train("data.train=long data.packing=stream train.steps=1")


def test_released_token_files_are_packed_in_a_new_run(cinch):
    for path in (Path(__file__).resolve().parents[1] / "data" / "format-1").glob("sums.*"):
        shutil.copy(path, ".")
    assert packed_in(cinch.train("data.train=sums model.vocab=257 train.steps=1"))[0] == 36
