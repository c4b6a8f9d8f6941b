"""Parquet, folders of shards and nested fields in `cinch data prepare`."""

import json
import random
import resource
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import BINARY, assert_mentions, error_in
from vocabularies import json_lines, read_pair

TEXTS = ["first line\r\nsecond line", "déjà 我能 👍🏽", 'a "quoted" back\\slash\0', "first line\r\nsecond line"]
needs_arrow = pytest.mark.skipif(
    not Path(BINARY).resolve().with_name("libcinch_parquet.so").exists(), reason="built without Arrow"
)


def write_table(name, columns, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name, **options)


def prepare(cinch, arguments, **options):
    cinch.run("data prepare -t bytes -o out --overwrite", arguments, **options)
    return [bytes(ids).decode() for ids in read_pair("out")]


def refuse(cinch, arguments):
    return cinch.refuse("data prepare -t bytes -o out", arguments)


@needs_arrow
def test_rows_read_alike_however_they_were_saved(cinch):
    types = [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]
    options = [{"compression": codec} for codec in ("none", "snappy", "gzip", "zstd", "lz4", "brotli")]
    options += [{"row_group_size": 3}, {"data_page_version": "2.0"}, {"store_schema": False, "version": "1.0"}]
    options += [{"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}]
    for number, kind in enumerate(types):
        write_table(f"type-{number}.PARQUET", {"text": pa.array(TEXTS).cast(kind)})
    for number, chosen in enumerate(options):
        write_table(f"option-{number}.parquet.gzip", {"id": range(4), "text": TEXTS}, **chosen)
    write_table("empty.pq", {"text": pa.array([], pa.string())})
    assert prepare(cinch, "'type-*' empty.pq 'option-*'") == TEXTS * (len(types) + len(options))


@needs_arrow
def test_a_row_with_a_null_is_left_out_and_counted(cinch):
    write_table("a", {"q": ["a", None, "c", "d"], "completion": ["1", "2", None, "4"]})
    result = cinch.run("data prepare a --format parquet --prompt-field q -t bytes -o out --json")
    assert read_pair("out") == [[*b"a1"], [*b"d4"]] and list(Path("out.mask").read_bytes()) == [0, 1, 0, 1]
    assert json.loads(result.stdout)["empty_records"] == 2


@pytest.mark.parametrize("name", ["a.jsonl", pytest.param("a.parquet", marks=needs_arrow)])
def test_dots_lead_into_a_field(cinch, name):
    records = [
        {"m": {"id": i, "x.y": {"body": f"b{i}"}}, "m.id": f"own{i}", "turns": [{"say": "q"}, {"say": f"a{i}"}]}
        for i in range(2)
    ]
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    assert prepare(cinch, f"{name} --field m.x.y.body") == ["b0", "b1"]
    assert prepare(cinch, f"{name} --field m.id") == ["own0", "own1"]
    assert prepare(cinch, f"{name} --prompt-field turns.0.say --field turns.1.say") == ["qa0", "qa1"]
    assert_mentions(refuse(cinch, f"{name} --overwrite --field m.body"), " 1: ", 'but has "m.id", "m.x.y"')
    assert_mentions(refuse(cinch, f"{name} --overwrite --field turns.2.say"), 'but has "turns.0", "turns.1"')
    assert_mentions(refuse(cinch, f"{name} --overwrite --field turns"), '[{"say":"q"}', "dots lead into")


@needs_arrow
def test_a_bad_table_is_named(cinch):
    write_table("a.parquet", {"body": [b"good"] * 5 + [b"caf\xe9"], "id": range(6)}, row_group_size=4)
    assert_mentions(refuse(cinch, "a.parquet"), "a.parquet, row 1: ", 'no field "text", but has "body", "id"')
    assert_mentions(refuse(cinch, "a.parquet --field id"), "holds 0, not a string")
    assert_mentions(refuse(cinch, "a.parquet --field body"), "a.parquet, row 6: ", "--replace-invalid")
    assert_mentions(refuse(cinch, "/dev/stdin --format parquet"), "not a regular file")

    write_table("b.parquet", {"text": ["some words"]}, compression="none", write_page_checksum=True)
    whole = Path("b.parquet").read_bytes()
    for content, cause in [
        (whole[:-1], "cut short"),
        (whole.replace(b"some words", b"same words"), "damaged"),
        (whole[:-8] + b"\xff\xff\xff\x7fPAR1", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "not a Parquet file"),
    ]:
        Path("b.parquet").write_bytes(content)
        assert_mentions(refuse(cinch, "train.txt b.parquet"), "b.parquet", cause)
    assert prepare(cinch, "a.parquet --field body --replace-invalid")[4:] == ["good", "caf\ufffd"]


@needs_arrow
def test_memory_does_not_follow_a_row_group(cinch):
    words = random.Random(1).randbytes(1 << 12).hex()
    # Only the short field is tokenized, but both are read.
    rows = pa.array([{"short": "a", "long": words}] * 1024)
    table = {"rows": pa.chunked_array([pa.ListArray.from_arrays(range(1025), rows)] * 32)}
    write_table("a.parquet", table, use_dictionary=False, compression="zstd", write_batch_size=64)
    stored = pq.read_metadata("a.parquet")
    assert stored.num_row_groups == 1 and stored.row_group(0).total_byte_size > 256 << 20

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))

    assert prepare(cinch, "a.parquet --field rows.0.short --threads 1", preexec_fn=limit_memory) == ["a"] * 32768


def test_without_arrow_only_parquet_is_refused(cinch):
    Path("bare/bin").mkdir(parents=True)
    command = [shutil.copy(BINARY, "bare/bin"), "data", "prepare", "-t", "bytes", "-o", "out"]
    write_table("a.parquet", {"text": TEXTS})
    result = subprocess.run([*command, "a.parquet"], capture_output=True, text=True)
    assert result.returncode == 2
    assert_mentions(error_in(result.stderr), "Apache Arrow", "scripts/fetch-arrow")
    subprocess.run([*command, "train.txt"], check=True)


@needs_arrow
def test_a_folder_stands_for_its_shards(cinch):
    for name in "b/0", "a/1", "a/0", "_temporary/0", ".cache/0":
        write_table(f"set/{name}.parquet", {"text": [name]})
    for name in "dataset_info.json", "LICENSE.txt", "README.md":
        Path("set", name).write_text("{}")
    assert prepare(cinch, "set") == prepare(cinch, "set/") == ["a/0", "a/1", "b/0"]

    Path("set/c.jsonl").write_bytes(json_lines(["c"]))
    assert_mentions(refuse(cinch, "set --overwrite"), "set/c.jsonl", "--format")
    assert prepare(cinch, "set --format jsonl") == ["c"]
    write_table("set/b/test-0.parquet", {"text": ["held out"]})
    assert_mentions(refuse(cinch, "set --overwrite --format parquet"), "set/b/test-0.parquet looks held out")
