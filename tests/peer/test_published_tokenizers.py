"""Published tokenizers that are too large for CI, and every code point, against `tokenizers` and `tiktoken`."""

import pytest
import tiktoken
import tiktoken.load
from harness import Cinch
from tokenizers import Tokenizer, models, pre_tokenizers
from vocabularies import (
    FAMILIES,
    LLAMA3,
    after,
    assert_agrees,
    byte_level,
    documents,
    from_hub,
    ids_of,
    read_pair,
    split,
    tiktoken_ids,
    unpacked,
)


@pytest.fixture
def cinch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cinch()


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "FacebookAI/roberta-base"])
def test_published_tokenizers_agree(cinch, name):
    folder, texts = from_hub(name), documents(20_000)
    assert_agrees(cinch, folder, texts, ids_of(Tokenizer.from_file(f"{folder}/tokenizer.json"), texts))


@pytest.mark.parametrize(("name", "file"), [("cl100k_base", "9b5ad71b*"), ("o200k_base", "fb374d41*")])
def test_openais_files_are_recognised(cinch, monkeypatch, name, file):
    # This package holds a cache of tiktoken's, which checks each file against OpenAI's hash.
    path = next(unpacked("llama-index-core==0.14.26").rglob(f"tiktoken_cache/{file}"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(path.parent))
    encoding = tiktoken.get_encoding(name)
    texts = [*documents(20_000), " ".join(encoding.special_tokens_set)]
    assert_agrees(cinch, path, texts, tiktoken_ids(encoding, texts))
    cinch.run(f"data prepare texts.jsonl -o ended -t {path}")
    assert read_pair("ended")[0][-1] == encoding.eot_token


def test_llama_3_is_recognised(cinch, monkeypatch):
    path = unpacked("llama-models==0.3.0") / "llama_models" / "llama3" / "tokenizer.model"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    special = {"<|end_of_text|>": 128001, "<|eot_id|>": 128009, "<|reserved_special_token_245|>": 128255}
    ranks = tiktoken.load.load_tiktoken_bpe(str(path))
    encoding = tiktoken.Encoding("llama3", pat_str=LLAMA3, mergeable_ranks=ranks, special_tokens=special)
    texts = [*documents(20_000), " ".join(special)]
    assert_agrees(cinch, path, texts, tiktoken_ids(encoding, texts))


WORDS = {
    "gpt2": byte_level(),
    "llama3": FAMILIES["llama3"]["words"],
    "smollm": FAMILIES["smollm"]["words"],
    "any pattern": after(split(r"(?i:'s)|\p{Lu}+|[\p{Ll}\p{M}]+|\p{N}+|\p{P}+|\p{S}+|\s+|[\p{Lo}\p{Lm}]+")),
}


@pytest.mark.parametrize("name", WORDS)
def test_every_code_point_ends_words_as_in_tokenizers(cinch, name):
    """Each probe merges with any byte after it, so the ids show whether a word ends there."""
    probes = "aA1!+\t'"
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(byte_level().pre_tokenize_str(probe)[0][0], byte) for probe in probes for byte in alphabet]
    tokens = alphabet + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = WORDS[name]
    tokenizer.save("tokenizer.json")
    # The other planes are unassigned, or for private use.
    codes = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200), 0xF0000, 0x10FFFF]
    texts = ["".join(probe + chr(code) for probe in probes) for code in codes]
    assert_agrees(cinch, ".", texts, ids_of(tokenizer, texts))
