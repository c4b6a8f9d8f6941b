"""Token formats, folders, patterns, lists and weighted mixes."""

import os
import re
import resource
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import (
    ROUNDING,
    SEQUENCE,
    TIMEOUT,
    TINY,
    TOKENS,
    assert_mentions,
    column,
    history,
    letters,
    metrics,
    write_megatron,
)

FROZEN = "optimizer.lr=0 model.scaling.init_std=0.5"


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    Path(path).write_bytes(header.tobytes() + ids.astype(dtype).tobytes())


def test_shards_of_every_format_read_as_the_joined_file(cinch):
    Path("[é] shards/deep").mkdir(parents=True)
    parts = np.split(TOKENS, [50, 53, 53, 120, 200, 290])
    write_llmc("[é] shards/a.bin", parts[0])
    write_llmc("[é] shards/b.bin", parts[1], 20240801, 7, "<u4")
    np.save("[é] shards/c.npy", parts[2])
    np.save("[é] shards/d.npy", parts[3].astype(">i8"))
    write_megatron("[é] shards/e", parts[4])
    parts[5].astype("<u4").tofile("[é] shards/f.npy")
    parts[6].astype("<u4").tofile("[é] shards/g.bin")
    for other in ("f.csv.gz", ".hidden.npy", "deep/h.txt"):
        Path("[é] shards", other).write_text("no tokens")
    cinch.train("train.steps=8 train.valid_every=6 data.valid=train.txt output=joined")

    # Each job resumes the last from the same tokens in another form.
    cinch.train("train.steps=8 train.stop_after=1")
    listed = "['[é] shards/[a-d].*', '[é] shards/e', {path: '[é] shards/[fg].*', dtype: uint32}]"
    forms = ["'[é] shards'", "'[é] shards/*'", "'**/?.*'", listed]
    for step, form in zip((2, 4, 6, 8), forms, strict=True):
        dtype = "" if form == listed else "data.dtype=uint32"
        valid = "train.valid_every=6 " + ("" if form == listed else f'"data.valid={form}"')
        log = cinch.train(f'train.steps=8 train.stop_after={step} "data.train={form}"', valid, dtype)
        assert_mentions(log, "resuming", "321 tokens")
    assert history() == history("joined")
    assert metrics()[5]["valid_loss"] == metrics("joined")[5]["valid_loss"]


@pytest.mark.parametrize(("vocab", "dtype"), [(50280, "uint16"), (70000, "uint32"), (256, "uint8")])
def test_a_headerless_file_that_only_one_type_suits_is_read_as_that_and_the_log_says_so(cinch, vocab, dtype):
    ids = np.random.default_rng(0).integers(0, vocab, len(TOKENS)).astype(dtype)
    ids.tofile("raw.npy")
    np.save("real.npy", ids)
    assert f"is read as {dtype}" in cinch.train(f"model.vocab={vocab} train.steps=1 data.train=raw.npy")
    cinch.train(f"model.vocab={vocab} train.steps=1 data.train=real.npy output=real")
    assert history() == history("real")


REFUSALS = {
    "data.train=wide.npy model.vocab=50280": ["wide.npy", "uint16 or uint32", "data.dtype=uint32"],
    "data.train=flags.npy model.vocab=50280": ["flags.npy", "uint8 or uint16", "data.dtype="],
    "data.train=odd.npy model.vocab=70000": ["odd.npy", "no usual type", "data.dtype="],
    "data.train=odd.npy data.dtype=uint16": ["odd.npy", "no whole number of uint16"],
    "data.train=wide.npy data.dtype=float32": ["data.dtype", "uint16"],
    "data.train=short.bin": ["short.bin", "llm.c", "321 tokens", "cut short"],
    "data.train=later.bin": ["later.bin", "version 2"],
    "data.train=none/*.npy": ["data.train", "no file matches", "none/*.npy"],
    "data.valid=bare": ["data.valid", "bare is a folder", "pattern"],
    "data.train=[]": ["data.train", "empty"],
    "data.train=[1,train.txt,2]": ["data.train", "alternate", "item 3"],
    "data.train=[train.txt,1]": ["data.train", "alternate", "item 1"],
    "data.train=[0,train.txt]": ["data.train", "above 0", "remove it"],
    "data.train=[nan,train.txt]": ["data.train", "above 0"],
    "data.train=[1,train.txt,1,missing]": ["data.train", "missing", "No such file"],
    "data.train=[1,train.txt,1,few.txt]": ["few.txt", "3 tokens", "lower data.sequence"],
    "'data.train=[{path: train.txt, weight: 1}, few.txt]'": ["only some", "weight"],
    "'data.train=[{path: train.txt, wieght: 1}]'": ["'wieght'", "path, weight"],
    "'data.train={weight: 1}'": ["needs a `path`"],
    "'data.train={path: train.txt, dtype: u2}'": ["'u2'", "uint16"],
}


def test_wrong_sources_are_refused(cinch):
    TOKENS.astype("<u4").tofile("wide.npy")
    np.ones(400, bool).tofile("flags.npy")
    Path("odd.npy").write_bytes(b"\xff" * 401)
    write_llmc("short.bin", TOKENS)
    os.truncate("short.bin", 1100)
    write_llmc("later.bin", TOKENS, version=2)
    Path("few.txt").write_text("abc")
    Path("bare").mkdir()
    for overrides, fragments in REFUSALS.items():
        assert_mentions(cinch.refuse("train tiny.yaml", overrides), *fragments)
    Path("long.yaml").write_text(TINY.replace("train.txt", str(["train.txt"] * 9000)))
    assert_mentions(cinch.refuse("train long.yaml"), "data.train", "8,192 values", "patterns")


def write_sources():
    for seed, (name, sequences) in enumerate({"a": 30, "b": 4, "c": 9}.items()):
        letters(sequences, seed).tofile(f"{name}.txt")


def test_every_batch_of_a_mix_holds_the_weights(cinch):
    # All sequences of a source are alike, so a frozen model's loss tells how many of each a batch holds.
    losses = []
    for name, sequences in {"a": 30, "b": 4}.items():
        Path(f"{name}.txt").write_text(name * (sequences * SEQUENCE + 1))
        cinch.train(FROZEN, f"data.train={name}.txt train.steps=1 output={name}")
        losses += column("loss", name)
    assert abs(losses[0] - losses[1]) > 0.1
    log = cinch.train(FROZEN, "data.train=[0.75,a.txt,0.25,b.txt] train.steps=10")
    assert column("loss") == pytest.approx(10 * [np.dot(losses, [0.75, 0.25])], rel=ROUNDING)
    assert re.search(r"75\.00% +1\.00 epochs .*a\.txt: 481 .*\n +25\.00% +2\.50 epochs .*b\.txt: 65 ", log), log


def test_a_mix_is_the_same_in_any_form_layout_and_place_and_refuses_other_weights_or_tokens(cinch):
    write_sources()
    cinch.train("data.train=[0.5,a.txt,0.3,b.txt,0.2,c.txt] output=unbroken")
    Path("job").mkdir()
    maps = "".join(f"\n    - {{path: ../{name}.txt, weight: {n}}}" for name, n in {"a": 50, "b": 30, "c": 20}.items())
    Path("job/mix.yaml").write_text(TINY.replace(" train.txt", maps))
    cinch.run("train job/mix.yaml train.stop_after=2")
    assert history() == history("unbroken")[:2]

    assert "other weights" in cinch.refuse("train tiny.yaml data.train=[5,a.txt,2,b.txt,3,c.txt]")
    assert "does not hold the tokens" in cinch.refuse("train tiny.yaml data.train=[5,a.txt,3,b.txt,2,train.txt]")
    cinch.run("train run/config.yaml train.stop_after=3")
    os.rename("b.txt", "moved.txt")
    cinch.train("data.train=[5,a.txt,3,moved.txt,2,c.txt] parallel.pipeline=1 parallel.tensor=1", ranks=2)
    assert column("loss") == pytest.approx(column("loss", "unbroken"), rel=ROUNDING)


@pytest.mark.parametrize("weights", [None, (1, 3)])
def test_split_holds_out_the_end_of_each_source(cinch, weights):
    def listed(*names):
        items = names if weights is None else [f"{weight},{name}" for weight, name in zip(weights, names, strict=True)]
        return f"[{','.join(items)}]"

    losses = []
    for seed, (name, held) in enumerate({"a": 6, "b": 2}.items()):
        ids = letters(4 * held, seed)
        ids.tofile(f"{name}.txt")
        ids[: -held * SEQUENCE - 1].tofile(f"{name}-kept.txt")
        ids[-held * SEQUENCE - 1 :].tofile(f"{name}-end.txt")
        cinch.train(FROZEN, f"data.valid={name}-end.txt train.steps=1 output={name}")
        losses += column("valid_loss", name)
    assert "8 sequences held out" in cinch.train(FROZEN, "data.split=0.25 data.train=" + listed("a.txt", "b.txt"))
    assert metrics()[-1]["valid_loss"] == pytest.approx(np.average(losses, weights=weights or (6, 2)), rel=ROUNDING)

    valid = "data.valid=" + listed("a-end.txt", "b-end.txt")
    cinch.train(FROZEN, valid, "output=apart data.train=" + listed("a-kept.txt", "b-kept.txt"))
    assert history() == history("apart")
    if weights:
        assert metrics()[-1]["valid_loss"] == metrics("apart")[-1]["valid_loss"]
        assert "3 sequences held out" in cinch.train(valid, "train.valid_sequences=4 output=capped")


STRUCTURED = {
    "web.jsonl": (b"any content at all", "cinch data prepare"),
    "dump.txt": (b'\xef\xbb\xbf\n{ "text": "records under another name"}\n', "holds JSON"),
    "array": (b'[\n  {"text": "records in an array"}]', "holds JSON"),
    "web.TSV": (b"id\ttext\n1\tsome words", "a table"),
    "web.txt.br": (b"compressed without a header", ".br file"),
    "packed": (b"BZh11AY&SY and so forth", "bzip2"),
}


def test_records_and_archives_are_not_read_as_text_or_ids(cinch):
    for name, (content, fragment) in STRUCTURED.items():
        Path(name).write_bytes(content)
        assert_mentions(cinch.refuse(f"train tiny.yaml data.train=[train.txt,{name}]"), name, fragment)
    assert_mentions(cinch.refuse("train tiny.yaml data.valid=*.jsonl data.dtype=uint8"), "data.valid", "holds JSON")
    assert_mentions(cinch.refuse("data prepare web.TSV -t bytes -o out"), "a table", "--format text")
    Path("prose.txt").write_text("[1] {Braces} may start a text, as may brackets.")
    cinch.train("data.train=prose.txt train.steps=1")


@pytest.mark.parametrize("link", ["d/2/b.npy", "d/2/b.mask", "d/2/c.idx", "d/3"])
def test_a_broken_link_among_the_data_is_not_taken_for_absent(cinch, link):
    for folder in ("d/1", "d/2"):
        Path(folder).mkdir(parents=True)
        np.save(f"{folder}/b.npy", TOKENS)
    TOKENS.tofile("d/2/c.bin")
    Path(link).unlink(missing_ok=True)
    os.symlink("unmounted", link)
    for pattern in ("[d/*/*.npy,d/*/*.bin]", "[d/**/*.npy,d/2]"):
        result = cinch.run(f"train tiny.yaml data.train={pattern} data.dtype=uint8", status=2)
        assert_mentions(result.stderr, link, "unmounted")


def test_names_that_are_not_utf8_are_found_again(cinch):
    name = os.fsdecode(b"caf\xe9 \xc3\xa9")
    Path(name).mkdir()
    for file in ("train.txt", os.fsdecode(b"\xff.txt"), os.fsdecode(b"\xfe.txt")):
        TOKENS.tofile(Path(name, file))
    Path(name, "job.yaml").write_bytes(TINY.encode().replace(b"data:", b"data:\n  valid: [\xff.txt, \xfe.txt]"))
    job = f"'{name}/job.yaml'"
    commands = [f"train {job} train.stop_after=2", "reshard run again", "train again/config.yaml", "eval again"]
    for command in [*commands, f"sweep {job} output=out --axis train.seed=[0]"]:
        with cinch.start(command) as process:
            log = process.communicate(timeout=TIMEOUT)[1]
        assert process.returncode == 0, log
    assert yaml.safe_load(Path("again/config.yaml").read_text())["train"]["steps"] == 6
    last = metrics("again")[-1]
    assert last["valid_loss/%FF.txt"] == last["valid_loss/%FE.txt"] == last["valid_loss"]
    assert history("again") == history("out/runs/lr=0.003,seed=0")


def test_a_trillion_tokens_take_no_more_memory_than_a_few(cinch):
    cinch.train("output=few")
    paths = [Path(f"{source}-{part}.npy") for source in "ab" for part in range(4)]
    mix = "data.train=[3,a-*.npy,1,b-*.npy] data.dtype=uint16 data.split=0.001 train.valid_sequences=8"
    try:
        for path in paths:
            TOKENS.astype("<u2").tofile(path)
            os.truncate(path, 1 << 38)
        assert "1,098,412," in cinch.train(mix, "train.stop_after=3")
        assert "resuming after step 3" in cinch.train(mix)
    finally:
        for path in paths:
            path.unlink(missing_ok=True)
    assert max(column("peak_memory_bytes")) < max(column("peak_memory_bytes", "few")) + (8 << 20)


def test_more_files_than_descriptors(cinch):
    ids = letters(200)
    ids.tofile("joined.txt")
    Path("parts").mkdir()
    for index, part in enumerate(np.array_split(ids, 600)):
        part.tofile(f"parts/{index:03}.txt")
    cinch.train("data.train=joined.txt train.batch=64 output=joined")
    few = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))  # noqa: E731
    assert "in 600 files" in cinch.train("data.train=parts train.batch=64", preexec_fn=few)
    assert history() == history("joined")
