"""`cinch generate`. That cached logits equal a whole pass's is tested in tests/model/cache_test.cpp."""

import json
import os
import pty
import shlex
import struct
import tty
from pathlib import Path

import numpy as np
import pytest
from harness import SEQUENCE, assert_mentions

VOCAB = 300


def generate(cinch, *arguments, **options):
    return json.loads(cinch.run("generate run --json threads=1", *arguments, **options).stdout)


def train_bigrams(cinch, logits, *overrides):
    """A run whose logits after the id i are logits[i]: the layers add nothing, and the embedding is the identity."""
    shape = f"model.vocab={VOCAB} model.width={VOCAB} model.layers=1 model.widths=null model.mlp_ratio=0.1"
    steps = "train.steps=1 train.batch=1 optimizer.lr=0"
    cinch.train(shape, steps, "output=first")
    weights = {name: np.zeros_like(values) for name, values in cinch.weights("first").items()}
    weights["model.embed_tokens.weight"] = np.eye(VOCAB) * VOCAB**0.5
    weights["model.norm.weight"] += 1
    weights["lm_head.weight"] = logits.T / VOCAB**0.5
    header, body = {}, b""
    for name, values in weights.items():
        data = values.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    Path("bigrams.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)
    cinch.train(shape, steps, "model.init_from=bigrams.safetensors data.tokenizer=bytes", *overrides)


def test_sampling_follows_the_probabilities_and_keeps_to_the_tokenizer(cinch):
    chances = np.array([0.5, 0.25, 0.15, 0.1])
    logits = np.full((VOCAB, VOCAB), -40.0)
    logits[:, 97:101] = np.log(chances)
    logits[:, 280] = 10
    train_bigrams(cinch, logits)
    count = 1500
    for flags, weights in [
        ("", chances),
        ("--temperature 0.5", chances**2),
        ("--top-k 3", chances * [1, 1, 1, 0]),
        ("--top-p 0.7", chances * [1, 1, 0, 0]),
        ("--top-k 2 --top-p 0.6", chances * [1, 0, 0, 0]),
        ("--greedy", chances * [1, 0, 0, 0]),
    ]:
        ids = generate(cinch, f"-p a -n {count}", flags)["ids"]
        wanted = weights / weights.sum()
        seen = np.array([ids.count(letter) for letter in range(97, 101)])
        assert seen.sum() == count
        assert (abs(seen / count - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / count)).all(), flags
    first, again, other = (generate(cinch, "-n 50 --seed", seed)["ids"] for seed in "112")
    assert first == again != other


def test_text_is_whole_and_harmless_and_ends_with_the_document(cinch):
    chain = [*"aé\x1b€\x9b\r".encode(), 0xFF, 0xF0, 299]
    logits = np.zeros((VOCAB, VOCAB))
    logits[chain[:-1], chain[1:]] = logits[299, ord("a")] = 40
    train_bigrams(cinch, logits, "data.eos=299")
    sample = generate(cinch, "-p a")
    assert (sample["ids"], sample["stop"], sample["text"]) == (chain[1:-1], "eos", "é\x1b€\x9b\r\ufffd\ufffd")
    assert cinch.run("generate run -p a").stdout == "a" + sample["text"] + "\n"
    sample = generate(cinch, "-n 2")
    assert (sample["prompt_ids"], sample["stop"], sample["text"]) == ([299], "tokens", "a\ufffd")

    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    with cinch.start("generate run -p a", stdout=terminal) as process:
        assert process.wait(60) == 0
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert shown.decode() == "aé\\x1b€\\x9b\\x0d\ufffd\ufffd\n"


@pytest.mark.parametrize("model", ["", "'model.moe={experts: 4, top_k: 2, inner: 16}'"])
def test_the_cache_follows_the_widths_and_starts_again_when_full(cinch, model):
    cinch.train("model.scaling.init_std=0.5", model)
    prompt = "abcdefghij"
    sample = generate(cinch, "--greedy -n 12 -p", prompt)
    assert sample["cache_tokens"] == SEQUENCE
    assert sample["cache_bytes"] == SEQUENCE * 2 * (24 + 16 + 8 + 24) * 4
    assert sample["twin_cache_bytes"] == SEQUENCE * 2 * (4 * 16) * 4
    assert generate(cinch, "--greedy -n 3 -p", prompt)["cache_tokens"] == 12

    # The seventh new token overflows it, and only the latest eight are kept.
    kept = bytes((sample["prompt_ids"] + sample["ids"][:7])[-8:])
    assert generate(cinch, "--greedy -n 5", shlex.quote("--prompt=" + os.fsdecode(kept)))["ids"] == sample["ids"][7:]

    long = cinch.run("generate run --json --greedy -n 3 -p", 3 * prompt)
    assert_mentions(long.stderr, "30 tokens", "last 16", "constant-width twin", "tokens/s")
    assert json.loads(long.stdout)["ids"] == generate(cinch, "--greedy -n 3 -p", (3 * prompt)[-SEQUENCE:])["ids"]


def test_a_model_of_documents_sees_only_the_latest(cinch):
    cinch.train("model.scaling.init_std=0.5 data.documents=true data.eos=122")
    alone, after, joined = (generate(cinch, "--greedy -n 5 -p", text)["ids"] for text in ["ab", "cdzab", "cdyab"])
    assert alone == after != joined


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("", "--greedy"),
        ("'model.moe={experts: 4, top_k: 2, inner: 16}'", "--seed 3 train.precision=bf16"),
        ("model.residual=mhc data.documents=true", "--top-p 0.9 train.precision=bf16"),
    ],
)
def test_a_batch_gives_what_each_prompt_gives_alone(cinch, model, flags):
    cinch.train("model.scaling.init_std=0.5 data.eos=122 data.sequence=80 train.steps=2", model)
    # More than one pass takes; empty, long enough for a prefill, and too long for the cache.
    lengths = [3, 0, 70, 200, *range(1, 40)]
    prompts = ["".join(chr(97 + i * i * length % 26) for i in range(length)) for length in lengths]
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": text, "id": 1}) + "\n" for text in prompts))
    result = cinch.run("generate run --prompts prompts.jsonl -n 40", flags)
    assert_mentions(result.stderr, "Prompt 4 has 200 tokens", "43 prompts, 32 at once")
    samples = [json.loads(line) for line in result.stdout.splitlines()]
    assert [sample["prompt"] for sample in samples] == prompts
    for sample in samples[:5] + samples[-3:]:
        alone = generate(cinch, "-n 40", flags, "--prompt", shlex.quote(sample["prompt"]))
        assert alone.keys() == sample.keys()
        assert {key for key in alone if alone[key] != sample[key]} <= {"prompt_seconds", "tokens_per_second"}


def test_prompts_and_mistakes(cinch):
    cinch.train()
    Path("my prómpt.txt").write_bytes("\ufeffé\r\nb\r\n".encode())
    wanted = list("é\nb".encode())
    assert generate(cinch, "-n 1 --prompt-file 'my prómpt.txt'")["prompt_ids"] == wanted
    for flags, ids in [("", wanted), ("--prompt-file -", wanted), ("--prompt ''", [10])]:
        with open("my prómpt.txt") as file:
            assert generate(cinch, "-n 1", flags, stdin=file)["prompt_ids"] == ids

    Path("wide.txt").write_text("text", encoding="utf-16")
    Path("texts.jsonl").write_text('{"prompt": "a"}\n\n{"text": "b"}\n')
    Path("none.jsonl").write_text("\n")
    for arguments, *fragments in [
        ("run --prompts texts.jsonl", "texts.jsonl, line 3", '"prompt"'),
        ("run --prompts none.jsonl", "none.jsonl holds no records"),
        ("run --prompts texts.jsonl -p a", "--prompts"),
        ("run --prompt-file wide.txt", "wide.txt", "UTF-16"),
        ("run --prompt-file missing.txt", "missing.txt", "No such file"),
        ("run --prompt-file run", "directory"),
        ("run --prompt-file wide.txt -p a", "--prompt"),
        ("run Once upon", "'Once'", "--prompt"),
        ("run parallel.tensor=2", "parallel.tensor"),
        ("run -n 0", "--tokens"),
        ("run --temperature nan", "--temperature"),
        ("run --top-p 0", "--top-p"),
        ("run --seed -1", "--seed"),
        ("run --greedy --top-k 3", "--greedy"),
        ("run --tokenizer missing.json", "missing.json"),
        ("nowhere", "nowhere"),
    ]:
        assert_mentions(cinch.refuse("generate", arguments), *fragments)
