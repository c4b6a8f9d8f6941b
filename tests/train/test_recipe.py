"""A run's length, schedule and batch; rules for single tensors; tasks and norms in the metrics."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import (
    BATCH,
    BINARY,
    ROUNDING,
    SEQUENCE,
    assert_mentions,
    assert_same_bits,
    checkpoint,
    column,
    history,
    metrics,
    read_checkpoint,
    saved_plan,
)

STEP = BATCH * SEQUENCE
EMBEDDING = "model.embed_tokens.weight"
needs_emulator = pytest.mark.skipif(not Path(BINARY).with_name("libcinch_emulated.so").exists(), reason="no CUDA")


def write_tasks():
    questions = [{"prompt": "abc"[: 1 + i % 3], "choices": ["x", "yy", "zzz"], "answer": i % 3} for i in range(9)]
    targets = [{"prompt": "a prompt beyond the context ", "target": "é!"}, {"prompt": "b", "target": "cd"}]
    for name, records in (("choice.jsonl", questions), ("nll.jsonl", targets)):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def figures(run="run"):
    """All that depends neither on the clock nor on the machine."""
    return [
        {key: value for key, value in line.items() if "/" in key or key in ("loss", "grad_norm", "lr", "tokens")}
        for line in metrics(run)
    ]


def test_tokens_and_epochs_are_rounded_up_to_steps_and_may_grow(cinch):
    cinch.train("train.tokens=0.129k")
    assert column("tokens") == [STEP, 2 * STEP, 3 * STEP]
    assert "raise train.tokens" in cinch.run("train run").stderr
    assert_mentions(cinch.refuse("train run train.tokens=128"), "train.steps: was 3, now 2")
    # Five steps make an epoch.
    cinch.run("train run/ train.epochs=1.4")
    assert column("step")[-1] == 7
    assert_mentions(cinch.refuse("train run train.epochs=1"), "train.steps: was 7, now 5")
    cinch.run("reshard run copy")
    cinch.run("train copy train.steps=8")
    assert column("step", "copy")[-1] == 8


def test_a_run_carries_on_from_its_folder_where_it_is_now(cinch):
    cinch.train("output=whole")
    cinch.train("train.stop_after=2")
    shutil.move("run", "moved")
    cinch.run("train moved train.stop_after=null")
    assert history("moved") == history("whole")
    assert not Path("run").exists()


def test_a_sweep_knows_the_steps_that_epochs_come_to(cinch):
    Path("grid.yaml").write_text("extends: tiny.yaml\noutput: out\nsweep: {axes: {train.batch: [2, 4]}}\n")
    for _ in range(2):
        results = json.loads(cinch.run("sweep grid.yaml train.epochs=0.6 --json").stdout)
        assert [one["tokens"] for one in results["configurations"]] == [3 * STEP] * 2
    assert sorted(len(metrics(run)) for run in Path("out/runs").iterdir()) == [3, 6]


def test_shares_of_the_steps_equal_those_steps(cinch):
    cinch.train("train.steps=10 'optimizer.schedule={kind: wsd, warmup: 2, decay: 3}' output=steps")
    cinch.train("train.epochs=2 'optimizer.schedule={kind: wsd, warmup: 0.2, decay: 0.28}'")
    assert history() == history("steps")


def test_a_branch_with_a_schedule_of_its_own_counts_its_trunks_tokens(cinch):
    cinch.train("train.steps=4 output=trunk")
    branch = f"train.resume_from=trunk train.batch={2 * BATCH} train.tokens={16 * STEP}"
    schedule = "'optimizer.schedule={kind: linear, start: branch, warmup: 0.3}'"
    cinch.train(branch, schedule, "train.stop_after=7")
    shutil.rmtree("trunk")
    cinch.train(branch, schedule)
    assert column("step") == list(range(5, 11))
    assert column("tokens")[-1] == 16 * STEP
    assert column("lr") == pytest.approx([0.003 * part for part in (0, 0.5, 1, 0.75, 0.5, 0.25)])


def test_a_ramp_equals_branches_of_those_batches(cinch):
    cinch.train("'train.ramp={batch: 1, steps: 3}' train.tokens=200")
    assert np.diff(column("tokens"), prepend=0).tolist() == [SEQUENCE * size for size in (1, 2, 3, 4, 4)]
    losses = []
    for size in (1, 2, 3, 4):
        trunk = f"train.resume_from=batch-{size - 1}" if size > 1 else ""
        cinch.train(trunk, f"train.batch={size} train.steps={size + size // 4} output=batch-{size}")
        losses += column("loss", f"batch-{size}")
    assert column("loss") == pytest.approx(losses, abs=ROUNDING)


@pytest.mark.parametrize("scaling", ["standard", "mup", "sliding"])
def test_patterns_set_a_tensors_learning_rate_and_decay(cinch, scaling):
    more = "model.scaling.width_mult=2" if scaling == "mup" else ""
    recipe = f"model.scaling.kind={scaling} {more} train.steps=1 'optimizer={{kind: sgd, clip: 0}}'"
    weights = {}
    for run, words in {
        "initial": "optimizer.lr=0",
        "plain": "optimizer.lr=0.5",
        "decayed": "optimizer.lr=0.5 optimizer.weight_decay=0.2 optimizer.decay_norms=true",
        "rules": """optimizer.lr=0.5 'optimizer.lr_mults={"*.mlp.*": 3, "*.layers.1.mlp.*": 0.5}' """
        "optimizer.weight_decays.*norm*=0.2",
    }.items():
        cinch.train(recipe, words, f"output={run}")
        weights[run] = read_checkpoint(checkpoint(1, run))["weights"]
    for name, initial in weights["initial"].items():
        factor = 0.5 if ".layers.1.mlp." in name else 3 if ".mlp." in name else 1
        wanted = factor * (weights["decayed" if "norm" in name else "plain"][name] - initial)
        error = np.linalg.norm(weights["rules"][name] - initial - wanted)
        assert error <= 4 * 2**-23 * np.linalg.norm(initial) + ROUNDING * np.linalg.norm(wanted), name


def test_frozen_tensors_keep_their_bits_and_have_no_state(cinch):
    cinch.train("optimizer.lr=0 train.steps=1 output=initial")
    initial = cinch.weights("initial")
    recipe = """train.precision=bf16 optimizer.kind=muon 'optimizer.freeze=["*.layers.0.*", "*q_proj*", "*embed*"]'"""
    assert "share a matmul" in cinch.train(recipe, "train.steps=2")
    frozen = {name for name in initial if ".layers.0." in name or "q_proj" in name or name == EMBEDDING}
    cinch.run("reshard run resharded --ranks 2")
    cinch.run("inspect resharded")
    assert {name for name, values in cinch.weights("resharded").items() if (values == initial[name]).all()} == frozen
    pieces = json.loads((checkpoint(2) / "manifest.json").read_text())["pieces"]
    assert {piece["tensor"] for piece in pieces if piece["state"] != "weights"} == initial.keys() - frozen
    cinch.run("grow run grown --split 0 --tokens 0")
    assert "optimizer.freeze" in cinch.refuse("train run train.steps=3 optimizer.freeze=null")
    assert "from zero" in cinch.train("optimizer.kind=muon train.resume_from=run train.steps=3 output=thawed")
    assert (cinch.weights("thawed")[EMBEDDING] != initial[EMBEDDING]).any()


def test_the_planner_counts_what_freezing_saves(cinch):
    fixed = "200m train.batch=1 train.recompute=none data.sequence=256"
    whole = cinch.plan(fixed)
    only_embedding = cinch.plan(fixed, """'optimizer.freeze=["*", "!*embed*"]'""")
    only_end = cinch.plan(fixed, """'optimizer.freeze=["*", "!model.norm.*"]'""")
    # Of a weight's 16 bytes, and of three passes over it.
    assert whole["rank_memory_bytes"][0] - only_end["rank_memory_bytes"][0] > 12 * whole["parameters"]
    assert 0.66 < only_embedding["flops_per_token"] / whole["flops_per_token"] < 0.72
    assert only_end["flops_per_token"] < only_embedding["flops_per_token"]
    assert only_end["step_seconds"] < only_embedding["step_seconds"] < whole["step_seconds"]


def test_norms_are_those_of_the_weights_and_add_up_to_the_gradients(cinch):
    # Without branches the stream stays the embedding, of which a layer has its first coordinates.
    recipe = "model.multipliers.residual=1e-6 data.shuffle=false optimizer.lr=0"
    cinch.train(recipe, "log.norms=4")
    assert [line["step"] for line in metrics() if "weight_norm/0" in line] == [1, 4]
    first, weights = metrics()[0], cinch.weights()
    squares = dict.fromkeys(["embedding", "0", "1", "2", "3", "head"], 0.0)
    for name, values in weights.items():
        part = name.split(".")[2] if ".layers." in name else "embedding" if name == EMBEDDING else "head"
        squares[part] += float(np.sum(values.astype(float) ** 2))
    assert {part: first[f"weight_norm/{part}"] ** 2 for part in squares} == pytest.approx(squares, rel=ROUNDING)
    assert math.hypot(*(first[f"grad_norm/{part}"] for part in squares)) == pytest.approx(first["grad_norm"], ROUNDING)
    stream = weights[EMBEDDING][np.fromfile("train.txt", np.uint8)[:STEP]]
    for layer, width in enumerate([24, 16, 8, 24]):
        rms = np.sqrt(np.sum(stream[:, :width] ** 2) / STEP / width)
        assert first[f"stream_rms/{layer}"] == pytest.approx(rms, ROUNDING)


def test_tasks_score_as_in_eval_and_change_nothing(cinch):
    write_tasks()
    recipe = "model.scaling.init_std=0.3"
    cinch.train(recipe, "output=plain")
    log = cinch.train(recipe, "train.tasks=[choice.jsonl,nll.jsonl] train.tasks_every=4 log.norms=2")
    assert history() == history("plain")
    assert [line["step"] for line in metrics() if "task/choice/acc" in line] == [4, 6]
    assert "choice/acc_norm" in log
    scores = json.loads(cinch.run("eval run choice.jsonl nll.jsonl --json").stdout)["tasks"]
    wanted = {f"task/choice/{key}": scores[0][key] for key in ("acc", "acc_norm")}
    wanted |= {f"task/nll/{key}": scores[1][key] for key in ("loss", "bits_per_byte")}
    assert {key: value for key, value in metrics()[-1].items() if "task/" in key} == pytest.approx(wanted, ROUNDING)


def test_truncated_examples_are_counted(cinch):
    Path("long.jsonl").write_text(json.dumps({"prompt": "q" * 40, "choices": ["a", "b"], "answer": 0}) + "\n")
    assert "truncates 1 example of train.tasks" in cinch.train("train.tasks=long.jsonl train.steps=1")


WHOLE_RECIPE = """model.scaling.init_std=0.3 train.tokens=250 'train.ramp={batch: 2, steps: 2}' log.norms=1
    'optimizer={kind: sgd, lr: 0.02, momentum: 0.9, schedule: {kind: wsd, warmup: 0.2, decay: 0.4}}'
    'optimizer.freeze=["*embed*", "*.layers.0.*", "*k_proj*"]' optimizer.lr_mults.*.mlp.*=2
    train.tasks=[choice.jsonl,nll.jsonl] train.tasks_every=2 train.deterministic=true"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulated", marks=needs_emulator)])
def test_the_whole_recipe_resumes_exactly_and_in_another_layout(cinch, device):
    write_tasks()
    on_device = f"device={device} train.precision=fp32"
    cinch.train(WHOLE_RECIPE, on_device, "output=whole")
    cinch.train(WHOLE_RECIPE, on_device, "train.stop_after=1")
    shutil.copytree("run", "split")
    cinch.run("train run train.stop_after=null")
    assert figures() == figures("whole")
    assert_same_bits(cinch.weights(), cinch.weights("whole"))
    cinch.run("train split train.stop_after=null parallel.pipeline=2 parallel.tensor=1", ranks=4)
    assert saved_plan("split")["replicas"] == 2
    for got, wanted in zip(figures("split"), figures("whole"), strict=True):
        assert got == pytest.approx(wanted, ROUNDING)


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("train.tokens=1.2345k", ["train.tokens", "100B"]),
        ("train.tokens=1000T", ["train.tokens", "the limit"]),
        ("'train={batch: 4, steps: 3, tokens: 64}'", ["train.steps is 3", "1 step", "keep one"]),
        ("'train={batch: 4, epochs: 3, tokens: 64}'", ["train.epochs", "keep one"]),
        ("train.steps=null", ["train.steps", "train.tokens"]),
        ("'train.ramp={batch: 3, steps: 2}'", ["train.ramp.batch", "must divide"]),
        ("'train.ramp={batch: 1, steps: 2}' train.micro_batch=2", ["train.ramp.batch", "2 sequences"]),
        ("train.ramp.batch=2", ["train.ramp.steps is missing"]),
        ("optimizer.schedule.start=branch", ["optimizer.schedule.start", "train.resume_from"]),
        ("optimizer.freeze=embed_tokens", ["optimizer.freeze", "matches no tensor"]),
        ("optimizer.freeze=!*norm*", ["freezes nothing"]),
        ("optimizer.schedule.warmup=1.0", ["optimizer.schedule.warmup", "one step or all"]),
        ("optimizer.freeze=*", ["nothing to train"]),
        ("""'optimizer.lr_mults={"*mlp*": 2, "*up_*": 3}'""", ["optimizer.lr_mults", "neither is longer"]),
        ("train.tasks=gone.jsonl", ["train.tasks", "gone.jsonl"]),
        ("train.tasks=[a/x.jsonl,b/x.jsonl]", ["train.tasks", "named x"]),
        ("train.tasks=x.jsonl model.vocab=1000", ["train.tasks", "data.tokenizer"]),
        ("optimizer.ema=0.99", ["unknown setting optimizer.ema; the keys here are"]),
        ("optimizer.lr_decay=0.1", ["the keys here are"]),
        ("optimizer.epsilon=0.1", ["did you mean optimizer.eps?"]),
    ],
)
def test_a_bad_recipe_is_refused(cinch, words, causes):
    assert_mentions(cinch.refuse("train tiny.yaml", words), *causes)
