"""The tokenizer travels with the run."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import TOKENS, assert_mentions, history

RECIPE = "model.vocab=260 data.train=ids.npy data.tokenizer=words"


def write_tokenizer(folder, merge):
    """Bytes, one merge, and id 257 to end a document."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in shown] + [chr(256 + n) for n in range(256 - len(shown))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "added_tokens": [{"id": 257, "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate([*alphabet, merge])},
            "merges": [" ".join(merge)],
        },
    }
    Path(folder).mkdir(parents=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))


@pytest.fixture(autouse=True)
def words(cinch):
    write_tokenizer("words", "th")
    np.save("ids.npy", np.where(ord("e") == TOKENS, 257, TOKENS.astype(int)))


def test_resuming_resharding_and_branching_need_only_the_runs_copy(cinch):
    recipe = f"{RECIPE} data.documents=true"
    cinch.train(recipe, "data.tokenizer=bytes data.eos=257 output=unbroken")
    cinch.train(recipe, "train.stop_after=2")
    shutil.move("words", "moved")
    cinch.train(recipe, "train.stop_after=3 data.tokenizer=moved/tokenizer.json")
    shutil.rmtree("moved")
    cinch.run("reshard run new")
    cinch.train(recipe, "train.resume_from=run output=branch")
    for run in ("new", "branch"):
        assert Path(run, "tokenizer/tokenizer.json").read_text() == Path("run/tokenizer/tokenizer.json").read_text()
    assert history("branch") == history("unbroken")[3:]
    for run in ("run", "new"):
        assert f"{run}/tokenizer: 258 ids" in cinch.train(recipe, f"output={run}")
        assert history(run) == history("unbroken")


def test_a_wrong_tokenizer_is_refused(cinch):
    write_tokenizer("others", "he")
    write_tokenizer("taken/tokenizer", "he")
    cinch.train(RECIPE, "train.stop_after=2")
    for overrides, fragments in {
        "data.tokenizer=others": ["data.tokenizer", "others differs", "run/tokenizer"],
        "data.tokenizer=bytes": ["data.tokenizer: was", "now bytes"],
        "output=taken": ["words differs", "taken/tokenizer"],
        "output=new model.vocab=257": ["data.tokenizer", "258 ids", "model.vocab=258"],
        "output=new data.tokenizer=missing": ["data.tokenizer", "missing"],
    }.items():
        assert_mentions(cinch.refuse("train tiny.yaml", RECIPE, overrides), *fragments)


def test_text_gets_the_command_that_tokenizes_it(cinch):
    message = cinch.refuse("train tiny.yaml", RECIPE, "data.train=train.txt")
    command = next(line.strip() for line in message.splitlines() if "cinch data prepare" in line)
    cinch.run(command.removeprefix("cinch "))
    cinch.train(RECIPE, f"data.train={shlex.split(command)[-1]}")


def test_ids_that_the_tokenizer_lacks_are_refused_unless_they_end_or_pad(cinch):
    ids = np.resize(np.load("ids.npy"), 40_000)
    ids[-1] = 259
    np.save("other.npy", ids)
    for key in ("data.train", "data.valid"):
        message = cinch.refuse("train tiny.yaml", RECIPE, f"{key}=other.npy")
        assert_mentions(message, "other.npy", "id 259", "258 ids", "data.tokenizer")
    cinch.train(RECIPE, "data.train=other.npy data.eos=259 train.steps=1 output=ends")
    cinch.train(RECIPE, "data.train=other.npy data.pad=259 train.steps=1 output=pads")
    cinch.run("eval ends other.npy --limit 1")
    cinch.run("eval pads other.npy --limit 1")
    assert_mentions(cinch.refuse("eval pads other.npy data.pad=null"), "other.npy", "id 259", "--tokenizer")
    assert_mentions(cinch.refuse("eval pads ids.npy --tokenizer bytes"), "id 257", "256 ids")


def test_a_forgotten_tokenizer_is_not_taken_for_bytes_and_a_branch_adds_it(cinch):
    cinch.train(RECIPE, "model.vocab=600 data.tokenizer=bytes train.stop_after=2")
    for text in ("train.txt", "data.valid=train.txt"):
        assert_mentions(cinch.refuse("eval run", text), "cinch data prepare", "--tokenizer bytes")
    cinch.run("eval run train.txt --tokenizer bytes")
    assert "keeps no tokenizer" in cinch.refuse("data inspect ids.npy -t run")
    assert_mentions(cinch.refuse("train tiny.yaml", RECIPE, "model.vocab=600"), "train.resume_from", "--tokenizer")
    cinch.train(RECIPE, "model.vocab=600 train.resume_from=run output=branch")
    decoded = [cinch.run("data inspect ids.npy --json -t", name).stdout for name in ("branch", "words")]
    assert decoded[0] == decoded[1] != ""


def test_an_export_comes_back_with_its_documents_and_padding(cinch):
    cinch.train(RECIPE, "data.documents=true data.pad=97 train.steps=1")
    cinch.run("export run hub")
    assert "cinch_data" not in cinch.run("import hub back").stderr
    before, after = (json.loads(cinch.run("eval", run, "ids.npy --json").stdout)["data"] for run in ("run", "back"))
    assert after == before


def test_a_job_warns_of_a_tokenizer_that_does_not_fit(cinch):
    command = "job tiny.yaml --scheduler slurm", RECIPE
    assert "warning" not in cinch.run(*command).stderr
    assert_mentions(cinch.run(*command, "model.vocab=256").stderr, "warning", "set model.vocab=258")
    assert "warning" not in cinch.run(*command, "data.tokenizer=later").stderr
