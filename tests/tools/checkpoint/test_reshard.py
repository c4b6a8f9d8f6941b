"""`cinch reshard` keeps every bit, writes a run that resumes in its layout, and leaves nothing half done."""

import fcntl
import json
import os
import resource
import shutil
from pathlib import Path
from subprocess import DEVNULL

import h5py
import pytest
import yaml
from harness import (
    ROUNDING,
    TIMEOUT,
    assert_mentions,
    assert_same_bits,
    checkpoint,
    column,
    error_in,
    history,
    metrics,
    read_checkpoint,
    saved_plan,
    saved_steps,
    snapshot,
    wait_for,
)

EXPERTS = "'model.moe={experts: 5, top_k: 2, inner: 8}'"
RUN_FILES = ["checkpoints", "config.yaml", "metrics.jsonl", "plan.json"]
FORMAT_1 = Path(__file__).resolve().parents[2] / "data" / "format-1" / "run"


def assert_same_state(left, right):
    left, right = read_checkpoint(left), read_checkpoint(right)
    assert left.keys() == right.keys()
    for state, tensors in left.items():
        assert_same_bits(tensors, right[state])


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def places(folder):
    return sorted(
        (piece["file"], piece["dataset"], piece["rows"], piece["cols"]) for piece in manifest(folder)["pieces"]
    )


def settings(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def layout(run):
    """The plan without its predicted times, which depend on the threads."""
    plan = saved_plan(run)
    plan["stages"] = [(stage["from"], stage["to"], stage["recompute"]) for stage in plan["stages"]]
    return {key: value for key, value in plan.items() if key not in ("step_seconds", "bubble", "group_seconds")}


# A recipe, and two layouts of it.
MOVES = {
    "fewer replicas": ("", (4, "parallel.pipeline=1 parallel.tensor=1"), (2, "parallel.pipeline=1 parallel.tensor=1")),
    "fused weights": ("model.kv_heads=1", (2, "parallel.tensor=2"), (2, "parallel.pipeline=1 parallel.tensor=1")),
    "uneven tied vocabulary": (
        "model.vocab=257 model.tie_embeddings=true",
        (2, "parallel.tensor=2"),
        (3, "parallel.tensor=[2,1] parallel.vocab=true"),
    ),
    "experts": (EXPERTS, (4, "parallel.pipeline=4"), (4, "parallel.expert=4")),
    "the planner's choice": ("optimizer.kind=sgd optimizer.momentum=0.9", (1, ""), (3, "")),
    "empty shards": ("", (1, ""), (4, "parallel.pipeline=1 parallel.tensor=1 parallel.shard_optimizer=false")),
}


@pytest.mark.parametrize(("recipe", "before", "after"), MOVES.values(), ids=MOVES)
def test_a_resharded_run_has_every_bit_and_resumes_in_its_layout(cinch, recipe, before, after):
    cinch.train(recipe, "train.stop_after=3", before[1], ranks=before[0])
    untouched = snapshot()
    result = cinch.run(f"reshard run new --ranks {after[0]}", after[1])
    assert result.stdout == ""
    assert_mentions(result.stderr, str(checkpoint(3)), str(checkpoint(3, "new")))
    assert untouched.items() <= snapshot().items()
    assert sorted(os.listdir("new")) == RUN_FILES
    assert len(list(checkpoint(3, "new").glob("rank-*.h5"))) == saved_plan("new")["ranks"] == after[0]
    assert metrics("new") == metrics()
    assert_same_state(checkpoint(3), checkpoint(3, "new"))

    planned = layout("new")
    assert "resuming after step 3" in cinch.train(recipe, "output=new", ranks=after[0])
    assert layout("new") == planned
    assert places(checkpoint(3, "new")) == places(checkpoint(6, "new"))
    cinch.train(recipe, "output=unbroken")
    for key in ("tokens", "loss", "grad_norm"):
        assert column(key, "new") == pytest.approx(column(key, "unbroken"), rel=ROUNDING)


def test_a_chain_of_layouts_ends_as_the_unbroken_run_does(cinch):
    # The embedding and the head take two blocks each on CPUs, and one on GPUs.
    recipe = "model.vocab=70001 data.sequence=2 train.steps=3"
    cinch.train(recipe, "train.stop_after=2")
    os.rename("train.txt", "hidden.txt")
    cinch.run("reshard run gpus --ranks 4 device=cuda parallel.tensor=2 parallel.pipeline=2 parallel.vocab=true")
    cinch.run("reshard gpus gpu")
    assert saved_plan("gpu")["device"] == "cuda"
    cinch.run("reshard gpu new device=cpu threads=1")
    assert manifest(checkpoint(2, "new"))["pieces"] == manifest(checkpoint(2))["pieces"]
    os.rename("hidden.txt", "train.txt")
    cinch.run("train new/config.yaml")
    cinch.train(recipe)
    assert history("new") == history()
    assert_same_state(checkpoint(3), checkpoint(3, "new"))


def test_more_shards_than_a_process_may_open(cinch):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (280, 280))

    cinch.train("train.batch=300 train.steps=1 model.layers=20 model.widths=null optimizer.kind=sgd")
    cinch.run("reshard run many --ranks 300 parallel.pipeline=1 parallel.tensor=2", preexec_fn=few_files)
    assert len({piece["file"] for piece in manifest(checkpoint(1, "many"))["pieces"]}) > 280
    cinch.run("reshard many one", preexec_fn=few_files)
    assert manifest(checkpoint(1, "one"))["pieces"] == manifest(checkpoint(1))["pieces"]


def test_a_stored_run_of_format_1_becomes_one_shard(cinch):
    cinch.run(f"reshard {FORMAT_1} new")
    assert sorted(os.listdir(checkpoint(3, "new"))) == ["manifest.json", "model.h5", "rank-00000.h5"]
    assert_same_state(checkpoint(3, FORMAT_1), checkpoint(3, "new"))


def test_a_named_checkpoint_takes_the_metrics_up_to_its_step(cinch):
    cinch.train("checkpoint.every=2")
    cinch.run(f"reshard {checkpoint(4)}/ deep/new")
    assert saved_steps("deep/new") == [4]
    assert metrics("deep/new") == metrics()[:4]
    checkpoint(2).rename("kept")
    assert "starts empty" in cinch.run("reshard kept alone").stderr
    cinch.run("train alone/config.yaml")
    assert history("alone") == history()[2:]


def test_the_saved_layout_is_forgotten_and_overrides_are_kept(cinch):
    cinch.train("train.stop_after=1 train.recompute=full train.micro_batch=1 parallel.bypass=false parallel.memory=1")
    cinch.run("reshard run new train.steps=9 checkpoint.keep=all")
    assert saved_plan("new") == cinch.plan("tiny.yaml")
    new = settings("new")
    assert (new["train"]["steps"], new["checkpoint"]["keep"], new["parallel"]["bypass"]) == (9, "all", True)
    assert "memory" not in new["parallel"]


def test_bad_requests_are_refused_and_write_nothing(cinch):
    cinch.train(EXPERTS, "train.steps=2 model.moe.balance=micro_batch")
    Path("notes").mkdir()
    Path("notes/config.yaml").write_text("mine")
    for arguments, fragments in {
        "run new optimizer.lr=1 train.seed=1": ["optimizer.lr: was 0.003, now 1", "train.seed: was 0, now 1"],
        "run new train.micro_batch=2": ["train.micro_batch: was 1, now 2"],
        "run new train.steps=1": ["may only grow"],
        "run new device=cuda train.precision=bf16": ["train.precision: was fp32, now bf16"],
        "run new output=other": ["NEW_RUN"],
        "run new paralel.tensor=2": ["did you mean parallel.tensor"],
        "run new --ranks 3 parallel.tensor=2 parallel.pipeline=1": ["3"],
        "run new --ranks 0": ["--ranks"],
        "run parallel.tensor=2 --ranks 2": ["NEW_RUN comes before"],
        "run": ["NEW_RUN"],
        "run ''": ["NEW_RUN"],
        "missing new": ["missing does not exist"],
        "run run": ["already holds a run"],
        "run notes": ["config.yaml"],
        "run train.txt": ["is a file"],
        "run train.txt/new": ["cannot write to"],
        f"run {checkpoint(2)}/new": ["being read"],
    }.items():
        assert_mentions(cinch.refuse("reshard", arguments), *fragments)


def test_a_folder_that_a_job_holds_is_refused(cinch):
    cinch.train("train.steps=1")
    Path("new").mkdir()
    folder = os.open("new", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    assert "another job" in cinch.refuse("reshard run new")
    os.close(folder)


def test_damage_names_the_checkpoint_before_and_leaves_nothing(cinch):
    cinch.train("checkpoint.every=3")
    with h5py.File(checkpoint(6) / "rank-00000.h5", "r+") as shard:
        shard["adam_variance/lm_head.weight/0_0"][0, 0] += 1
    message = error_in(cinch.run("reshard run deep/new --ranks 2", status=2).stderr)
    assert_mentions(message, str(checkpoint(6)), "adam_variance/lm_head.weight", "checksum", str(checkpoint(3)))
    assert not Path("deep").exists()
    (checkpoint(6) / "manifest.json").unlink()
    for command in ("reshard run new", "export run out.safetensors"):
        assert_mentions(cinch.refuse(command), "manifest.json", str(checkpoint(3)))


def test_a_full_disk_leaves_the_folder_as_it_was(cinch):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    cinch.train("train.steps=1")
    Path("new").mkdir()
    Path("new/job.log").touch()
    log = cinch.run("reshard run new", status=1, preexec_fn=small_files).stderr
    assert_mentions(error_in(log), "rank-00000.h5", "File too large")
    assert os.listdir("new") == ["job.log"]


def test_a_killed_reshard_leaves_no_run_and_can_be_repeated(cinch):
    cinch.train("train.steps=1")
    # A pipe that nobody writes to holds it still, once its draft has settings.
    os.rename("run/metrics.jsonl", "metrics.jsonl")
    os.mkfifo("run/metrics.jsonl")
    with cinch.start("reshard run new", stderr=DEVNULL) as process:
        wait_for(Path("new/partial-run/plan.json").exists, process)
        process.kill()
        process.wait(TIMEOUT)
    os.rename("metrics.jsonl", "run/metrics.jsonl")
    assert os.listdir("new") == ["partial-run"]
    assert "holds no checkpoint" in cinch.refuse("inspect new")
    # As if it had been killed between its last renames.
    shutil.copytree("new", "later")
    os.rename("later/partial-run/config.yaml", "later/config.yaml")
    for run in ("new", "later"):
        cinch.run("reshard run", run)
        assert sorted(os.listdir(run)) == RUN_FILES
