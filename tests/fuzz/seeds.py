"""Writes valid inputs for each fuzz target into FOLDER/TARGET/, and the words in them into FOLDER/TARGET.dict."""

import base64
import gzip
import json
import re
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TEXT = "the" * 20 + " The then's  12345 café e\u0301\u0323 日本 🙂\r\n\n\tend <|endoftext|> \n"


def parts(*items):
    """As take_part() splits them."""
    return b"\n=8<=\n".join(item if isinstance(item, bytes) else as_text(item).encode() for item in items)


def as_text(item):
    return item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, separators=(",", ":"))


def settings():
    document = (
        "a: {kind: one, count: 1_000, rate: 1e-3, flag: true, keep: all}\n"
        "b:\n  c:\n    counts: &list [1, 2]\n    rates: [0.9, 0.95]\nwords: [yes, no]\nout: '~/my runs'\n"
    )
    yield parts(document)
    yield parts("data: {train: &files [a, b], valid: *files}\n", "design.kind=deep", "design.depth=2")
    yield parts(document.encode("utf-16"), "a.kind=two", "b.c={counts: [3]}", 'out="\\u00e9"', "a.rate=null")
    yield parts("data: {train: [0.7, web, 0.3, [a, b]], split: 0.1, eos: 0, pad: 1}", "data.documents=true")
    yield parts(
        "data:\r\n  tokenizer: bytes\r\n  dtype: uint16\r\n  sequence: 8\r\n  shuffle: false\r\n",
        "data.valid=[{path: 'x*.npy', weight: 2, dtype: int32, mask: m}]",
        "data.train=a b#c",
    )


def manifest():
    stored = next((ROOT / "tests" / "data").glob("format-1/run/checkpoints/*/manifest.json")).read_text()
    small = json.loads(stored) | {"settings": "model: {}", "plan": {"stages": []}}
    del small["manifest_checksum"]
    for tensor in small["tensors"][:2]:
        pieces = [piece for piece in small["pieces"] if piece["tensor"] == tensor["name"]][:2]
        members = parts(small | {"tensors": [tensor], "pieces": pieces})[:-1]
        yield b"\1" + members
        yield b"\0" + members + b',"manifest_checksum":"0123456789abcdef"}\n'


def safetensors():
    for dtype, size in [("F32", 4), ("F16", 2), ("BF16", 2)]:
        header = {
            "__metadata__": {"format": "pt"},
            "matrix": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * size]},
            "gain": {"dtype": dtype, "shape": [4], "data_offsets": [6 * size, 10 * size]},
        }
        yield b"\1" + parts(header, bytes(range(10 * size)))
        yield b"\0" + struct.pack("<Q", len(parts(header))) + parts(header) + bytes(10 * size)


def npy(kind, shape, values, version=1):
    header = f"{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY" + struct.pack("<BxH" if version == 1 else "<BxI", version, len(header)) + header + values


def tokens():
    ids = struct.pack("<6H", 1, 200, 3, 40000, 5, 6)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 2, 4, 0, 4, 0, 1, 2)
    yield b"\0\1\0" + parts(npy("<u2", (2, 3), ids), b"", npy("|b1", (6,), bytes([0, 1] * 3)))
    yield b"\0\2\0" + npy(">i8", (2,), struct.pack(">2q", 7, 70000), version=2)
    yield b"\0\1\0" + ids
    yield b"\0\2\3" + struct.pack("<2I", 7, 70000)
    yield b"\1\1\0" + parts(ids, index, bytes([1] * 6))
    yield b"\1\1\0" + struct.pack("<3i1012x", 20240520, 1, 6) + ids
    yield b"\1\2\0" + struct.pack("<3i1012x2I", 20240801, 7, 2, 7, 70000)
    yield b"\2\0\0" + TEXT.encode("utf-8-sig")


def tokenizer():
    pattern = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s+(?!\S)|\s+$|\s"
    words = [*"TheĠtn12Ċ", "he", "Ġt", "Ġthe", "12", "<unk>"]
    model = {"type": "BPE", "vocab": {word: i for i, word in enumerate(words)}, "unk_token": "<unk>", "dropout": None}
    added = [{"id": 14, "content": "<|endoftext|>", "lstrip": True, "rstrip": True, "normalized": False}]
    plain = {
        "model": model | {"merges": ["h e", "Ġ t", "Ġt he"], "fuse_unk": True},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True},
        "added_tokens": added,
    }
    steps = [
        {"type": "Digits", "individual_digits": True},
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        {"type": "Split", "pattern": {"String": "."}, "behavior": "Isolated"},
        {"type": "ByteLevel", "use_regex": False},
    ]
    rich = {
        "model": model | {"merges": [["h", "e"], ["1", "2"]], "ignore_merges": True},
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "added_tokens": [*added, {"content": "é", "normalized": True}],
    }
    yield b"\0" + parts(TEXT, plain)
    yield b"\0" + parts(TEXT, rich, {"eos_token": {"content": "<|endoftext|>"}, "bos_token": "T", "chat_template": "x"})
    # Llama 3's, which has a scanner of its own.
    steps[1]["pattern"]["Regex"] = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
        r"\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    yield b"\0" + parts(TEXT, rich)
    ranks = [bytes([byte]) for byte in range(256)] + [b"he", b" t", b" the", b"12"]
    lines = b"".join(base64.b64encode(token) + b" %d\n" % rank for rank, token in enumerate(ranks))
    yield b"\1" + parts(TEXT, lines, {"pat_str": pattern, "special_tokens": {"<|endoftext|>": 260}})


def zstd(content):
    """One frame of one block that is not compressed."""
    return b"\x28\xb5\x2f\xfd\x00\x00" + (len(content) << 3 | 1).to_bytes(3, "little") + content


def corpus():
    record = {"id": [1, -2.5e3, True, False, None, {"a": {}, "a.b": "c"}], "prompt": 'Q: "\\/', "text": TEXT}
    record["messages"] = [{"role": "user", "content": TEXT}]
    lines = f"\ufeff{json.dumps(record)}\r\n\n{as_text(record)}\n".encode()
    for kind in range(6):
        content = TEXT.encode() if kind < 3 else lines
        for wrapped in (content, gzip.compress(content, mtime=0) * 2, zstd(content)):
            yield bytes([kind, kind % 2]) + wrapped


def task():
    yield parts({"prompt": "2 + 2 = ", "choices": ["4", "five", 6.5], "answer": "B"})
    yield parts(as_text({"prompt": TEXT, "target": "é"}) + "\r\n\n" + as_text({"prompt": "", "target": 1}))
    for preset in sorted((ROOT / "configs" / "tasks").glob("*.yaml")):
        fields = re.findall(r"{{([\w ]*\w)", preset.read_text())
        lists = {
            "choices": {"text": ["a", "b"], "label": ["A", "B"]},
            "endings": ["a [b]", "c"],
            "test_list": [1, 2, 3],
        }
        values = lists | {"label": 1, "answerKey": "B"}
        yield parts({field: values.get(field, " So [title] x") for field in fields}, preset.read_text())


def main(folder):
    for target in (settings, manifest, safetensors, tokens, tokenizer, corpus, task):
        own = folder / target.__name__
        own.mkdir(parents=True, exist_ok=True)
        words = {b"-1", b"1e999", b"2147483648", b"4611686018427387904", b"9223372036854775807", parts("", "")}
        for number, seed in enumerate(target()):
            (own / f"seed-{number}").write_bytes(seed)
            words |= set(re.findall(rb"[A-Za-z_]{4,32}", seed))
        lines = ['"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in sorted(words)]
        own.with_suffix(".dict").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
