"""The ids are those of `tokenizers` and `tiktoken`, and what cannot give them is refused."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import tiktoken
from harness import assert_mentions
from tiktoken_ext import openai_public
from tokenizers import Tokenizer
from vocabularies import (
    END,
    FAMILIES,
    LLAMA3,
    assert_agrees,
    documents,
    from_hub,
    ids_of,
    ranks_of,
    read_pair,
    tiktoken_ids,
    trained,
    write_ranks,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_agrees_with_tokenizers(cinch, family):
    tokenizer = trained(family)
    tokenizer.save("tokenizer.json")
    assert_agrees(cinch, ".", documents(), ids_of(tokenizer, documents()))


@pytest.mark.parametrize(
    ("name", "eos"), [("openai-community/gpt2", 50256), ("HuggingFaceTB/SmolLM2-135M-Instruct", 2)]
)
def test_published_tokenizers_agree(cinch, name, eos):
    folder = from_hub(name)
    assert_agrees(cinch, folder, documents(), ids_of(Tokenizer.from_file(f"{folder}/tokenizer.json"), documents()))
    cinch.run(f"data prepare train.txt -o ended -t {folder}")
    assert read_pair("ended")[0][-1] == eos


def published_pattern(monkeypatch, name):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    return getattr(openai_public, name)()["pat_str"]


def write_encoding(pattern):
    """A tiktoken file and its description, with a gap before the special tokens and a token that no merge reaches."""
    ranks = ranks_of(trained("llama3")) | {b" fox": 1600, b"lazy": 1601}
    arguments = {"pat_str": pattern, "special_tokens": {END: 1700, "<|fim_prefix|>": 65000}}
    write_ranks("own.tiktoken", ranks)
    Path("own.tiktoken.json").write_text(json.dumps(arguments))
    return tiktoken.Encoding("own", mergeable_ranks=ranks, **arguments)


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_each_pattern_agrees_with_tiktoken(cinch, monkeypatch, name):
    encoding = write_encoding(published_pattern(monkeypatch, name))
    assert_agrees(cinch, "own.tiktoken", documents(), tiktoken_ids(encoding, documents()))


def test_a_published_tiktoken_file_is_recognised_however_it_was_saved(cinch, monkeypatch):
    ranks = ranks_of(Tokenizer.from_file(f"{from_hub('openai-community/gpt2')}/tokenizer.json"))
    write_ranks("ranks", ranks)
    Path("ranks").write_bytes(b"\xef\xbb\xbf" + Path("ranks").read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    pattern = published_pattern(monkeypatch, "r50k_base")
    encoding = tiktoken.Encoding("r50k", pat_str=pattern, mergeable_ranks=ranks, special_tokens={END: 50256})
    assert_agrees(cinch, "ranks", documents(), tiktoken_ids(encoding, documents()))


def test_a_run_keeps_a_tiktoken_file_in_a_form_that_tokenizers_reads(cinch, monkeypatch):
    encoding = write_encoding(published_pattern(monkeypatch, "cl100k_base"))
    cinch.run("data prepare train.txt -o corpus -t own.tiktoken")
    cinch.train("data.train=corpus data.tokenizer=own.tiktoken model.vocab=65001 train.steps=1 train.batch=1")
    expected = tiktoken_ids(encoding, documents())
    assert ids_of(Tokenizer.from_file("run/tokenizer/tokenizer.json"), documents()) == expected
    assert json.loads(Path("run/tokenizer/tokenizer_config.json").read_text())["eos_token"] == END
    assert_agrees(cinch, "run/tokenizer", documents(), expected)


def test_marks_compose_as_in_tokenizers(cinch):
    changing = [c for c in map(chr, range(0x30000)) if unicodedata.combining(c) or unicodedata.decomposition(c)]
    texts = [f"{c}a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)}" for c in changing]
    trained("qwen").save("tokenizer.json")
    assert_agrees(cinch, ".", texts, ids_of(trained("qwen"), texts))


@pytest.mark.parametrize("family", ["qwen", "own pattern"])
def test_very_long_words_take_no_quadratic_time(cinch, family):
    """In quadratic time, each would outlast the harness's patience."""
    texts = ["e" * 400_000, " " * 400_000 + "x", "a" + "\u0301\u0323" * 100_000, "\n " * 200_000, "1" * 400_000]
    trained(family).save("tokenizer.json")
    assert_agrees(cinch, ".", texts, ids_of(trained(family), texts))


def edited(**changes):
    """The JSON of a good tokenizer. Keys that its model has are changed there."""
    tree = json.loads(trained("gpt2").to_str())
    for key, value in changes.items():
        (tree["model"] if key in tree["model"] else tree)[key] = value
    return json.dumps(tree).encode()


def splitting(pattern, behavior="Isolated"):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}
    return {"type": "Sequence", "pretokenizers": [step, {"type": "ByteLevel", "use_regex": False}]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"type": "WordPiece"}, "a WordPiece model is not supported"),
        ({"type": None, "vocab": [["a", 0.0]]}, "a Unigram model is not supported"),
        ({"byte_fallback": True}, "byte_fallback together with ByteLevel is not supported"),
        ({"dropout": 0.1}, "dropout is not supported"),
        ({"end_of_word_suffix": "</w>"}, "end_of_word_suffix is not supported"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}}, "normalizer NFKC is not supported"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "Metaspace with another mark than U+2581 is not supported"),
        ({"pre_tokenizer": None}, "without the pre-tokenizer ByteLevel"),
        ({"pre_tokenizer": splitting("a", "MergedWithNext")}, "MergedWithNext is not supported"),
        ({"pre_tokenizer": splitting(r"\w+")}, r"uses \w,"),
        ({"pre_tokenizer": splitting(r"\p{N}{1,3}+")}, "uses {1,3}+,"),
        ({"pre_tokenizer": splitting(r"[\p{L}&&a]")}, "uses && in a class"),
        ({"pre_tokenizer": splitting("(a")}, "is not valid"),
        ({"added_tokens": [{"content": "x", "single_word": True}]}, "single_word"),
        ({"merges": ["a nowhere"]}, '"nowhere", which is not in model.vocab'),
        ({"vocab": {"a": 2**31 - 1}}, 'the id of the token "a"'),
        ({"ignore_merges": "yes"}, '"ignore_merges" must be true or false'),
    ],
)
def test_an_unsupported_tokenizer_is_refused_by_name(cinch, changes, cause):
    Path("odd.json").write_bytes(edited(**changes))
    assert_mentions(cinch.refuse("data prepare train.txt -o out -t odd.json"), "odd.json", cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"model": {"type": "BP', "not valid JSON"),
        (b'{"a":' * 100_000, "nests deeper"),
        (b'{"the": 0}', 'no "model" section'),
        ('{"model": {}}'.encode("utf-16"), "UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18", "SentencePiece cannot read it"),
        (b"IQ== 0\n\n#version: 0.2\n", "line 3"),
        (b"IQ== 0\nIg== 2000000000\n", "the id of the token"),
        (b"IQ== 0\nIg== 1\n", "write odd.json with the arguments of its tiktoken.Encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_tokenizer_is_named(cinch, content, cause):
    Path("odd").write_bytes(content)
    assert_mentions(cinch.refuse("data prepare train.txt -o out -t odd"), "tokenizer odd", cause)


def test_a_pattern_that_would_never_end_is_stopped(cinch):
    Path("odd.json").write_bytes(edited(pre_tokenizer=splitting("([a-z]+)+[0-9]")))
    assert_mentions(cinch.refuse("data prepare train.txt -o out -t odd.json"), "backtracks too much")


def test_a_described_tiktoken_file_must_be_whole(cinch):
    write_encoding(LLAMA3)
    Path("own.tiktoken").write_bytes(b"".join(Path("own.tiktoken").read_bytes().splitlines(keepends=True)[:100]))
    assert_mentions(cinch.refuse("data prepare train.txt -o out -t own.tiktoken"), "no token for the byte")


def test_the_files_beside_a_tokenizer_name_its_end_of_document(cinch):
    folder = Path("my modèle")
    folder.mkdir()
    (folder / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + trained("qwen").to_str(pretty=True).encode())
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<tool>"}}))
    cinch.run(f"data prepare train.txt -o named -t '{folder}'")
    assert read_pair("named")[0][-1] == trained("qwen").token_to_id("<tool>")

    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<missing>"}))
    assert_mentions(cinch.refuse(f"data prepare train.txt -o out -t '{folder}'"), "tokenizer_config.json", "<missing>")
    shutil.rmtree(folder)
    Path("endless.json").write_bytes(edited(added_tokens=[]))
    assert_mentions(cinch.refuse("data prepare train.txt -o out -t endless.json"), "--eos ID, or --eos none")
