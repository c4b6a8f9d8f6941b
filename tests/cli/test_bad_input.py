"""A mistake in the input exits 2, writes nothing, and gives one message with the culprit and the way out."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from harness import TINY, TOKENS, assert_mentions, column, cut_short, write_megatron, write_safetensors


def cases(table):
    """Parametrizes a test over {case: the fragments of its message}."""
    return pytest.mark.parametrize(("case", "fragments"), table.items(), ids=list(table))


OVERRIDES = {
    "train.stpes=5": ["train.stpes", "did you mean train.steps"],
    "trian.steps=5": ["trian.steps", "did you mean train.steps"],
    "train.lr=0.1": ["train.lr", "did you mean optimizer.lr"],
    "train.stpes=null": ["train.stpes", "did you mean train.steps"],
    "train.steps": ["'train.steps'", "key=value"],
    "train.steps=": ["train.steps=", "null"],
    "train.steps=null": ["train.steps is missing", "train.steps=VALUE"],
    "train.steps=0": ["train.steps = 0", "from 1"],
    "train.steps=2.5": ["train.steps = 2.5", "whole number"],
    "train.steps=25.000": ["train.steps = 25.000", "whole number"],
    "train.steps=99999999999999999999": ["train.steps", "whole number from 1 to"],
    "train.micro_batch=3": ["train.micro_batch = 3", "divide train.batch = 4"],
    "train.precision=fp16": ["train.precision = fp16", "bf16"],
    "train=5": ["train = 5", "expected a map"],
    "optimizer.lr=-1": ["optimizer.lr = -1", "at least 0"],
    "optimizer.lr=1e39": ["optimizer.lr = 1e39", "at most"],
    "optimizer.lr=nan": ["optimizer.lr = nan", "expected a number"],
    "optimizer.lr=0,001": ["optimizer.lr = 0,001", "expected a number"],
    "optimizer.kind=adam": ["optimizer.kind = adam", "adamw"],
    "optimizer.betas=[0.9]": ["optimizer.betas", "two numbers"],
    "optimizer.betas=[0.9,": ["optimizer.betas", "not valid YAML"],
    "optimizer.momentum=0.9": ["optimizer.momentum", "no effect", "remove it"],
    "optimizer.schedule.kind=power": ["optimizer.schedule.a is missing", "optimizer.schedule.a=VALUE"],
    "model.widths=[24,16,24]": ["model.widths", "model.layers is 4", "one per layer"],
    "model.widths=[24,16,6,24]": ["model.widths", "holds 6", "multiple of 4"],
    "model.kv_heads=3": ["model.kv_heads = 3", "divide model.heads = 2"],
    "model.expand=pad": ["model.expand = pad", "carry"],
    "model.vocab=100": ["train.txt", "model.vocab = 100", "model.vocab=256"],
    "model.init_from=missing.safetensors": ["model.init_from", "missing.safetensors", "No such file"],
    "model.init_from=train.txt": ["model.init_from", "train.txt", "not a safetensors file", "cinch export"],
    "data.shuffle=maybe": ["data.shuffle = maybe", "true or false"],
    "data.train=null": ["data.train is missing", "data.train=FILE"],
    "data.train=missing.txt": ["data.train", "missing.txt", "No such file"],
    "data.valid=missing.txt": ["data.valid", "missing.txt", "No such file"],
    "data.sequence=321": ["train.txt", "321 tokens", "lower data.sequence"],
    "data.split=1": ["data.split = 1", "below 1"],
    "data.split=0.99": ["data.split = 0.99", "no training sequence", "lower data.split"],
    "data.split=0.1 data.valid=train.txt": ["data.split", "data.valid", "keep one"],
    "parallel.pipeline=2": ["parallel.pipeline = 2", "mpirun -n 2"],
    "parallel.pipeline=11": ["parallel.pipeline = 11", "at most 10 stages"],
    "parallel.tensor=4": ["parallel.tensor = 4", "at most 2"],
    "parallel.pipeline=3 parallel.tensor=[1,2]": ["parallel.tensor", "each of the 3 stages"],
    "parallel.partition=[3,1]": ["parallel.partition", "must increase"],
    "parallel.partition=[1.25]": ["parallel.partition", "whole or half layers"],
    "parallel.pipeline=3 parallel.partition=[2]": ["parallel.partition", "needs 2 cuts"],
    "checkpoint.keep=0": ["checkpoint.keep = 0", "from 1"],
    "device=tpu": ["device = tpu", "cpu"],
    "threads=many": ["threads = many", "whole number", "auto"],
    "output=train.txt": ["output", "train.txt is a file", "name a folder"],
    "output=train.txt/run": ["output", "train.txt/run", "choose another"],
}


@cases(OVERRIDES)
def test_wrong_override(cinch, case, fragments):
    assert_mentions(cinch.refuse("train tiny.yaml", case), *fragments)


@pytest.mark.parametrize(
    ("old", "new", "fragments"),
    [
        pytest.param("heads:", "haeds:", ["tiny.yaml:5", "model.haeds", "mean model.heads"], id="misspelt key"),
        pytest.param(
            "optimizer:", "optimiser:", ["tiny.yaml:13", "optimiser", "mean optimizer"], id="misspelt section"
        ),
        pytest.param("optimizer:\n", "", ["tiny.yaml:13", "train.lr", "mean optimizer.lr"], id="wrong section"),
        pytest.param("0.003", "1e-4x", ["tiny.yaml:14", "optimizer.lr", "1e-4x", "a number"], id="almost a number"),
        pytest.param("batch:", "steps:", ["tiny.yaml:12", "steps", "tiny.yaml:11", "keep one"], id="repeated key"),
        pytest.param("threads:", "train.seed:", ["tiny.yaml:15", "train.seed", "nest"], id="dotted key"),
        pytest.param("  heads", "\theads", ["tiny.yaml:5", "spaces, not tabs"], id="tab"),
        pytest.param("threads: 1", "extends: 3m", ["tiny.yaml:15", "3m", "200m"], id="unknown parent"),
        pytest.param("threads: 1", "extends: tiny.yaml", ["tiny.yaml:15", "extend itself"], id="own parent"),
        pytest.param(TINY, "", ["tiny.yaml", "no settings", "model"], id="empty"),
    ],
)
def test_wrong_settings_file(cinch, old, new, fragments):
    Path("tiny.yaml").write_text(TINY.replace(old, new))
    assert_mentions(cinch.refuse("train tiny.yaml"), *fragments)


@pytest.mark.parametrize("spelling", ["1e-4", "1.0e-4", "0.0001"])
def test_every_spelling_of_a_rate_is_the_same_number(cinch, spelling):
    Path("tiny.yaml").write_text(TINY.replace("0.003", spelling))
    cinch.train("train.steps=1")
    assert column("lr") == [1e-4]


@cases(
    {
        "": ["name a command", "train"],
        "trian tiny.yaml": ["'trian'", "train"],
        "train": ["CONFIG", "cinch train --help"],
        "train missing.yaml": ["missing.yaml", "presets", "200m"],
        "train .": ["is a folder", "settings file"],
        "train train.txt": ["train.txt", "not a settings file", "model:", "cinch train demo data.train=FILE"],
        "train tiny.yaml train.txt": ["data.train=train.txt"],
        "train 200m": ["data.train=FILE"],
        "train tiny.yaml --steps 5": ["--steps", "cinch train --help"],
        "plan tiny.yaml --ranks 0": ["--ranks", "cinch plan --help"],
        "plan tiny.yaml --ranks 3 parallel.pipeline=2 parallel.tensor=1 --json": [
            "parallel.pipeline = 2",
            "has 3",
            "--ranks",
        ],
        "export run": ["FILE", "cinch export --help"],
        "export missing out.safetensors": ["missing does not exist", "name a run"],
        "export . out.safetensors": ["holds no checkpoint", "name a run"],
        "export run tiny.yaml": ["tiny.yaml", ".safetensors"],
        "export run missing/out.safetensors": ["no folder missing", "create it"],
    }
)
def test_wrong_command_line(cinch, case, fragments):
    assert_mentions(cinch.refuse(case), *fragments)


def write_bad_data():
    text = TOKENS.tobytes()
    Path("text.gz").write_bytes(gzip.compress(text))
    Path("utf16.txt").write_text(text.decode(), "utf-16")
    Path("utf16-unmarked.txt").write_text(text.decode(), "utf-16-le")
    Path("empty.txt").touch()
    os.mkfifo("pipe.txt")
    np.save("float.npy", TOKENS.astype(np.float32))
    np.save("large-id.npy", np.append(TOKENS.astype(np.int32), 256))
    np.save("negative-id.npy", np.append(-100, TOKENS.astype(np.int32)))
    np.save("truncated.npy", TOKENS)
    cut_short("truncated.npy")
    TOKENS.astype("u2").tofile("raw.npy")
    for prefix in ("no-index", "no-tokens", "truncated"):
        write_megatron(prefix, TOKENS)
    os.remove("no-index.idx")
    os.remove("no-tokens.bin")
    cut_short("truncated.bin")


@pytest.mark.parametrize("key", ["data.train", "data.valid"])
@cases(
    {
        "text.gz": ["gzip", "extract"],
        "utf16.txt": ["UTF-16", "iconv"],
        "utf16-unmarked.txt": ["UTF-16", "give UTF-8"],
        "empty.txt": ["0 tokens", "more data"],
        "pipe.txt": ["is a pipe", "save its content"],
        "float.npy": ["f4", "integers", "astype"],
        "large-id.npy": ["position 321", "id 256", "set model.vocab"],
        "negative-id.npy": ["position 0", "id -100", "tokenize"],
        "truncated.npy": ["cut short"],
        "raw.npy": ["no .npy header", "uint8 or uint16", "data.dtype="],
        "no-index.bin": ["no-index.idx", "copy both"],
        "no-tokens": ["no-tokens.bin", "No such file"],
        "truncated": ["truncated.idx", "cut short"],
    }
)
def test_wrong_data_file(cinch, key, case, fragments):
    write_bad_data()
    assert_mentions(cinch.refuse(f"train tiny.yaml {key}={case}"), key, case, *fragments)


HEAD = "lm_head.weight"


@pytest.mark.parametrize(
    ("change", "fragments"),
    [
        pytest.param(lambda w: {HEAD: w[HEAD].T}, [HEAD, "[16, 256]", "[256, 16]", "`model` settings"], id="shape"),
        pytest.param(lambda w: {HEAD: None}, [f"no tensor {HEAD}", "`model` settings"], id="missing tensor"),
        pytest.param(lambda w: {"lm_head.bias": w[HEAD][:, 0]}, ["lm_head.bias", "`model` settings"], id="extra"),
        pytest.param(lambda w: {HEAD: w[HEAD].astype("f8")}, [HEAD, "F64", "F32"], id="type"),
        pytest.param(lambda w: {HEAD: w[HEAD] * np.float32("nan")}, [HEAD, "NaN", "other weights"], id="NaN"),
    ],
)
def test_wrong_initial_weights(cinch, change, fragments):
    cinch.train("output=source")
    weights = cinch.weights("source")
    weights |= change(weights)
    write_safetensors("start.safetensors", {name: values for name, values in weights.items() if values is not None})
    message = cinch.refuse("train tiny.yaml model.init_from=start.safetensors")
    assert_mentions(message, "model.init_from", "start.safetensors", *fragments)


@pytest.mark.parametrize("size", [100, 20_000], ids=["in the header", "in the values"])
def test_truncated_initial_weights(cinch, size):
    cinch.train("output=source")
    cinch.run("export source start.safetensors")
    cut_short("start.safetensors", size)
    message = cinch.refuse("train tiny.yaml model.init_from=start.safetensors")
    assert_mentions(message, "model.init_from", "start.safetensors", "copy it again")


@pytest.mark.parametrize(
    ("ranks", "command", "fragments"),
    [
        (3, "train tiny.yaml train.stpes=5", ["train.stpes", "train.steps"]),
        (2, "train tiny.yaml data.train=large-id.npy", ["large-id.npy", "id 256", "set model.vocab"]),
        (3, "train tiny.yaml parallel.pipeline=2 parallel.tensor=1", ["parallel.pipeline = 2", "has 3", "mpirun -n 4"]),
        (3, "train tiny.yaml parallel.pipeline=1 parallel.tensor=1 train.batch=2", ["train.batch = 2", "at least 3"]),
        (2, "train tiny.yaml --steps 5", ["--steps", "--help"]),
    ],
)
def test_a_job_of_several_ranks_stops_with_one_message(cinch, ranks, command, fragments):
    write_bad_data()
    assert_mentions(cinch.refuse(command, ranks=ranks), *fragments)


def test_a_mistake_that_only_the_last_rank_sees_stops_every_rank(cinch):
    cinch.train("output=source")
    weights = cinch.weights("source")
    write_safetensors("start.safetensors", weights | {HEAD: np.full_like(weights[HEAD], np.inf)})
    message = cinch.refuse("train tiny.yaml model.init_from=start.safetensors parallel.pipeline=2", ranks=2)
    assert_mentions(message, "start.safetensors", HEAD, "other weights")


def test_tasks_that_mpi_does_not_join_are_refused(cinch):
    cinch.environment |= {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    assert_mentions(cinch.refuse("train tiny.yaml"), "4 tasks", "--mpi=pmix", "--mpi=pmi2")
