"""`cinch data prepare` and `cinch data inspect`."""

import gzip
import json
import lzma
import os
import random
import resource
import shlex
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zstandard
from harness import assert_mentions, column, error_in, wait_for, write_megatron
from tokenizers import Tokenizer
from vocabularies import LLAMA3, SAMPLES, documents, ids_of, json_lines, read_pair, trained, write_ranks

TEXTS = ["first line\nsecond line", "déjà 我能 👍🏽", 'a "quoted" back\\slash/\t\b\f\r\n']


def prepare(cinch, arguments, **options):
    """Returns the documents of `out`, as text."""
    cinch.run("data prepare -t bytes -o out --overwrite", arguments, **options)
    return [bytes(ids).decode() for ids in read_pair("out")]


def refuse(cinch, arguments):
    return cinch.refuse("data prepare -t bytes -o out", arguments)


def inspect(cinch, arguments):
    return json.loads(cinch.run("data inspect --json", arguments).stdout)


def in_two(compress, content):
    return compress(content[:20]) + compress(content[20:])


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("escaped.jsonl", json_lines(TEXTS)),
        ("mon été.JSONL", json_lines(TEXTS, ensure_ascii=False).rstrip()),
        ("windows.ndjson", b"\xef\xbb\xbf" + json_lines(TEXTS).replace(b"\n", b"\r\n \r\n\xef\xbb\xbf")),
        ("joined.json.gz", in_two(gzip.compress, json_lines(TEXTS)) + bytes(9)),
        ("joined.jsonl.zst", in_two(zstandard.compress, json_lines(TEXTS))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_read_alike_however_they_were_saved(cinch, name, saved):
    Path(name).write_bytes(saved)
    assert prepare(cinch, f"'{name}'") == TEXTS


def test_other_fields_and_empty_records_are_passed_over(cinch):
    rest = {"text": "no", "meta": {"body": "no", "x": [1, -2.5e-30, float("nan"), None, True, {}, [], '}"\ud83d']}}
    rest |= {"hash": 2**100, "score": float("-inf"), "deep": json.loads("[" * 127 + "]" * 127)}
    records = [rest | {"body": "one"}, {"body": ""}, {"body": "two"} | rest]
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    result = cinch.run("data prepare a.jsonl -t bytes -o out --field body --eos 256")
    assert read_pair("out") == [[*b"one", 256], [*b"two", 256]]
    assert "left out 1 record" in result.stderr
    assert_mentions(result.stdout, "8 tokens of uint16 in 2 documents", "at least 257", "data.eos=256")


def test_plain_text_is_divided_as_asked(cinch):
    Path("a.txt").write_bytes(b"\xef\xbb\xbfone\r\n  two\r\n \t\r\n\r\nthree\rfour\r\rfive")
    assert prepare(cinch, "a.txt") == ["one\n  two\n \t\n\nthree\nfour\n\nfive"]
    assert prepare(cinch, "a.txt --documents line") == ["one", "  two", "three", "four", "five"]
    assert prepare(cinch, "a.txt --documents paragraph") == ["one\n  two", "three\nfour", "five"]


def test_nothing_is_lost_where_blocks_meet(cinch):
    """Each unit's length is odd, so every byte of it comes to lie at the edge of a block."""
    Path("a.txt").write_bytes("é👍\r\nx".encode() * 70_000)
    assert prepare(cinch, "a.txt") == ["é👍\nx" * 70_000]
    Path("a.jsonl").write_bytes(json_lines(["👍\nx" * 70_000]))
    assert prepare(cinch, "a.jsonl") == ["👍\nx" * 70_000]


def test_files_come_in_the_order_given_and_patterns_are_sorted(cinch):
    for name in "d/b.txt", "d/a.txt", "d/e/c.txt", "z.txt":
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    assert prepare(cinch, "z.txt 'd/**/*.txt'") == ["z.txt", "d/a.txt", "d/b.txt", "d/e/c.txt"]
    with subprocess.Popen(["gzip", "-c", "z.txt"], stdout=subprocess.PIPE) as source:
        assert prepare(cinch, "/dev/stdin", stdin=source.stdout) == ["z.txt"]


@pytest.mark.parametrize("family", ["neox", "llama3", "roberta"])
def test_long_documents_keep_their_ids_on_any_number_of_threads(cinch, family):
    rng = random.Random(1)
    chinese = "".join(rng.choices(["我能吞下", "玻璃而不伤身体", "，", "。\n", "1234567", " "], k=90_000))
    texts = ["".join(documents()) * 2, *SAMPLES, chinese]
    tokenizer = trained(family)
    tokenizer.save("tokenizer.json")
    Path("a.jsonl").write_bytes(json_lines(texts))
    assert min(len(texts[0].encode()), len(texts[-1].encode())) > 2**19
    expected = ids_of(tokenizer, texts)
    for threads in 1, 5:
        assert (
            "warning" not in cinch.run(f"data prepare a.jsonl -t . -o {threads} --eos none --threads {threads}").stderr
        )
        assert read_pair(threads) == expected


@pytest.mark.parametrize("family", ["qwen", "roberta"])
def test_special_tokens_can_stay_text(cinch, family):
    texts = ["a<|endoftext|>b <tool> <mask>", "<|endoftext|>"]
    trained(family).save("tokenizer.json")
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.encode_special_tokens = True
    expected = ids_of(tokenizer, texts)
    assert 0 not in expected[0] and tokenizer.token_to_id("<tool>") in expected[0]
    Path("a.jsonl").write_bytes(json_lines(texts))
    cinch.run("data prepare a.jsonl -t . -o out --special-as-text")
    assert read_pair("out") == [[*ids, 0] for ids in expected]


def test_an_endless_word_is_cut_with_a_warning(cinch):
    trained("gpt2").save("tokenizer.json")
    Path("a.txt").write_text("é" * 700_000)
    assert "1 MiB without a break" in cinch.run("data prepare a.txt -t . -o out --eos none").stderr
    assert cinch.run("data inspect out -t . --decode").stdout == "é" * 700_000


def test_memory_follows_the_longest_record(cinch):
    trained("gpt2").save("tokenizer.json")
    words = b"The quick brown fox " * 50_000
    Path("a.jsonl.zst").write_bytes(b"".join(map(zstandard.compress, [b'{"text": "', *[words] * 10, b'"}'])))

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20))

    cinch.run("data prepare a.jsonl.zst -t . -o out --eos none --threads 1", preexec_fn=limit_memory)
    found = inspect(cinch, "out --no-scan")
    once, twice = map(len, ids_of(trained("gpt2"), ["The quick brown fox " * count for count in (1, 2)]))
    assert (found["documents"], found["tokens"]) == (1, once + (twice - once) * (500_000 - 1))


def test_a_record_has_a_limit(cinch):
    words = zstandard.compress(b"a" * 2**20)
    Path("a.jsonl.zst").write_bytes(zstandard.compress(b'{"text": "a"}\n{"text": "') + words * 1024)
    # It may take long enough for a line of progress to come first.
    refusal = cinch.run("data prepare -t bytes -o out a.jsonl.zst", status=2).stderr.splitlines()[-1]
    assert_mentions(refusal, "a.jsonl.zst, line 2", "limit of 1 GiB")
    assert not list(Path().glob("out*"))


def test_short_and_long_records_and_plain_files_keep_their_order(cinch):
    texts = [*map(str, range(50_000)), "long " * 500_000, "", "last"]
    Path("a.jsonl").write_bytes(json_lines(texts))
    Path("a.txt").write_text("plain")
    assert prepare(cinch, "a.txt a.jsonl a.txt --threads 3") == ["plain", *filter(None, texts), "plain"]


def test_the_printed_settings_train_on_both_parts(cinch):
    trained("gpt2").save("my tokenizer.json")
    texts = documents()[:100]
    Path("a.jsonl").write_bytes(json_lines(texts))
    result = cinch.run("data prepare a.jsonl -t 'my tokenizer.json' -o 'new/é x.bin' --split 0.1")
    expected = [[*ids, 0] for ids in ids_of(trained("gpt2"), texts)]
    assert read_pair("new/é x-valid") == expected[9::10]
    assert read_pair("new/é x") == [ids for i, ids in enumerate(expected) if i % 10 != 9]
    settings = result.stdout.partition("Train with: ")[2]
    vocab = result.stdout.partition("at least ")[2].split()[0]
    words = subprocess.run(["bash", "-c", f"printf '%s\\n' {settings}"], capture_output=True, text=True, check=True)
    cinch.train(shlex.join(words.stdout.splitlines()), f"model.vocab={vocab} train.steps=1")
    assert column("valid_loss")[0] == pytest.approx(np.log(1500), rel=0.1)


def test_prompts_are_masked(cinch):
    Path("a.jsonl").write_text(
        '{"q": "ab", "completion": "c"}\n{"completion": "fg", "q": "e"}\n{"q":"h","completion":""}'
    )
    result = json.loads(cinch.run("data prepare a.jsonl -t bytes -o out --prompt-field q --eos 0 --json").stdout)
    assert Path("out.bin").read_bytes()[::2] == b"abc\0efg\0h\0"
    assert list(Path("out.mask").read_bytes()) == [0, 0, 1, 1, 0, 1, 1, 1, 0, 1]
    assert result["train"] == {"path": "out.bin", "tokens": 10, "documents": 3, "targets": 6, "longest": 4}
    assert inspect(cinch, "out")["targets"] == 6

    assert_mentions(refuse(cinch, "train.txt"), "out.idx exists", "--overwrite")
    prepare(cinch, "train.txt")
    assert not Path("out.mask").exists()


def test_a_large_id_never_goes_in_16_bits(cinch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"#%d" % i: i for i in range(256, 100_000)}
    write_ranks("big", {token.replace(b"#70000", b"hi"): rank for token, rank in ranks.items()})
    Path("big.json").write_text(json.dumps({"pat_str": LLAMA3, "special_tokens": {}}))
    Path("a.txt").write_text("hi!")
    assert_mentions(cinch.refuse("data prepare a.txt -t big -o out --eos none --dtype uint16"), "70000", "16 bits")
    cinch.run("data prepare a.txt -t big -o out --eos none")
    assert read_pair("out") == [[70_000, ord("!")]]
    assert inspect(cinch, "out")["sample"]["ids"] == [70_000, ord("!")]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b'{"text": "cut', "may be cut short"),
        (b'{"text": "a", "b": {"c": 1}', "not one whole JSON object"),
        (b'{"text": "a",}', """'{"text": "a",}' is not one whole JSON object"""),
        (b'{"text": "a"} {"text": "b"}', "not one whole JSON object"),
        (b'{"text": "a\\x41"}', "parsing a string"),
        (b'{"text": "a", "b": ["\\x41"]}', "parsing a string"),
        (b'{"text": "a\tb"}', "must be escaped"),
        (b'{"text": null}', 'the field "text" holds null, not a string'),
        (b'{"text": "a", "n": [None]}', "`None` is not a JSON value"),
        (b'{"text": "a", "n":}', "`}` is not a JSON value"),
        (b'{"content": "a", "id": 1}', 'no field "text", but has "content", "id"; name the right one with --field'),
        (b'{"prompt": "a", "completion": "b"}', "--prompt-field"),
        (b'{"text": "a", "text": "b"}', "twice"),
        (b'{"text": "\\ud83d!"}', "\\ud83d is half of a character"),
        (b'{"text": "\\ud83d\\u0041"}', "\\ud83d is half of a character"),
        (b'{"text": "\\\\ud83d\\udc4d"}', "\\udc4d is half of a character"),
        (b'{"text": "caf\xe9"}', "0xe9 is not UTF-8"),
        (b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nests deeper"),
        (b'[{"text": "a"}]', "JSON array"),
        (b"words", "not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_file_and_line(cinch, record, cause):
    Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "good"}\r\n\n' * 5000 + record + b'\n{"text": "a"}\n', 1))
    assert_mentions(refuse(cinch, "train.txt a.jsonl.gz"), "a.jsonl.gz, line 10001: ", cause)


def test_invalid_characters_can_be_replaced(cinch):
    Path("a.jsonl").write_bytes(b'{"text": "caf\xe9\x80 \\ud83d\\ud83d\\udc4d\\udc4d\\ud83d\\n\\ud83d"}')
    assert prepare(cinch, "a.jsonl --replace-invalid") == ["caf\ufffd\ufffd \ufffd👍\ufffd\ufffd\n\ufffd"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"some words")[:-3], "cut short"),
        (gzip.compress(b"some words")[:-8] + bytes(8), "is damaged (gzip"),
        (zstandard.compress(b"some words")[:-3], "cut short"),
        (b"\x28\xb5\x2f\xfd\x00\xa8" + bytes(9), "zstd -dc --long=31"),
        (lzma.compress(b"some words", preset=0), "xz"),
        (b"PAR1\x15\x04", "Parquet"),
        (gzip.compress("words".encode("utf-16")), "UTF-16"),
        ("words".encode("utf-16-le"), "UTF-16"),
        (b'{"text": "a"}\n', "--format jsonl or --format text"),
        (b"", "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(cinch, content, cause):
    Path("corpus").write_bytes(content)
    assert_mentions(refuse(cinch, "corpus"), "corpus", cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train.txt missing.txt", "cannot open missing.txt"),
        ("'*.gz'", "no file matches *.gz"),
        (". --format jsonl", "is a folder with no file"),
        ("train.txt --split 0.1", "holds out none of 1 document"),
        ("train.txt --split 0.1 --documents line", "data.split=0.1"),
        ("train.txt --split nan", "from 0 to 0.5"),
        ("train.txt --eos 300", "from 0 to 256"),
        ("train.txt --prompt-field q", "plain text"),
        ("train.txt --bogus", "cinch data prepare --help"),
    ],
)
def test_a_bad_argument_is_named(cinch, arguments, cause):
    assert_mentions(refuse(cinch, arguments), cause)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_the_old_files_and_nothing_that_looks_finished(cinch, number):
    old = prepare(cinch, "train.txt")
    before = set(os.listdir())
    with cinch.start("data prepare /dev/stdin -t bytes -o out --overwrite --threads 1", stdin=subprocess.PIPE) as job:
        job.stdin.write(b"words " * 1_000_000)
        wait_for(lambda: os.path.getsize("out.bin.cinch.partial") > 0, job)
        rival = cinch.run("data prepare train.txt -t bytes -o out --overwrite", status=2)
        assert_mentions(error_in(rival.stderr), "another process is writing out.bin")
        job.send_signal(number)
        assert job.wait() == -number
    left = set(os.listdir()) - before
    assert all(name.endswith(".partial") for name in left) and bool(left) == (number == signal.SIGKILL)
    assert [bytes(ids).decode() for ids in read_pair("out")] == old
    assert prepare(cinch, "train.txt") == old and set(os.listdir()) == before


def test_a_full_disk_leaves_nothing(cinch):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    result = cinch.run("data prepare train.txt -t bytes -o out", status=1, preexec_fn=limit_files)
    assert_mentions(error_in(result.stderr), "cannot write out.bin")
    assert not list(Path().glob("out*"))


def test_inspect_counts_and_decodes_every_format(cinch):
    tokenizer = trained("gpt2")
    tokenizer.save("tokenizer.json")
    text = "<|endoftext|>".join(SAMPLES[:3])
    ids = np.array(ids_of(tokenizer, [text])[0])
    write_megatron("a", ids)
    np.save("b.npy", ids.astype(">i8"))
    Path("c.bin").write_bytes(struct.pack("<3i1012x", 20240520, 1, len(ids)) + ids.astype("<u2").tobytes())
    ids.astype("<u4").tofile("d.npy")

    files = "a b.npy c.bin 'd*.npy' --dtype uint32"
    found = inspect(cinch, f"{files} -t . --from {len(ids) - 2} --count 5")
    assert [file["type"] for file in found["files"]] == ["uint16", "int64", "uint16", "uint32"]
    assert [found[key] for key in ("tokens", "documents", "largest_id")] == [4 * len(ids), 12, ids.max()]
    assert found["sample"]["ids"] == [*ids[-2:], *ids[:3]]
    assert cinch.run(f"data inspect {files} -t . --decode").stdout == 4 * text
    assert [file["documents"] for file in inspect(cinch, files)["files"]] == [3, None, None, None]
    assert_mentions(cinch.run("data inspect a -t .").stdout, f" {len(ids)} ", "uint16", "a.bin", '"The quick brown')
    assert cinch.run("data inspect train.txt --decode --from 3").stdout == Path("train.txt").read_text()[3:]

    assert_mentions(cinch.refuse("data inspect d.npy"), "d.npy", "--dtype")
    assert_mentions(cinch.refuse("data inspect a --decode"), "--tokenizer")
    assert_mentions(cinch.refuse("data inspect a -t bytes"), f"the id {ids.max()}", "only 256")
    assert_mentions(cinch.refuse("data inspect a --from 9999"), "past the end")


def test_it_says_how_to_train(cinch):
    result = cinch.run("data prepare train.txt -t bytes -o web/all")
    assert "model.vocab must be at least 256\nTrain with: data.train=" in result.stdout
