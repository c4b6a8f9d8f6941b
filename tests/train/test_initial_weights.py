"""model.init_from: weights keep their meaning, and a run keeps its start."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from harness import assert_mentions, column, history, read_safetensors, write_safetensors

MUP = "model.scaling.kind=mup"
FROM_W = "model.init_from=w.safetensors"


def export(cinch, name, *overrides):
    cinch.train(f"train.steps=1 output=of-{name}", *overrides)
    cinch.run(f"export of-{name} {name}.safetensors")


def recorded_start(run="run"):
    return Path(yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["init_from"]).name


@pytest.mark.parametrize(
    ("before", "after", "fragment"),
    [
        ("", "model.heads=4", "model.heads: was 2, now 4"),
        ("model.kv_heads=1", "model.heads=4 model.kv_heads=2", "model.kv_heads: was 1, now 2"),
        (MUP, "", "model.scaling.kind: was mup"),
        (MUP, f"{MUP} model.scaling.width_mult=4", "model.scaling.width_mult: was 8, now 4"),
        ("model.activation=relu", "model.activation=gelu", "model.activation: was relu, now gelu"),
        ("", "model.expand=zero", "model.expand: was carry, now zero"),
        ("model.rope_theta=500", "", "model.rope_theta: was 500, now 10000"),
        ("'model.moe={experts: 3, top_k: 2, inner: 8}'", "'model.moe={experts: 3, top_k: 1, inner: 8}'", "top_k"),
    ],
)
def test_weights_are_refused_by_a_model_that_computes_something_else(cinch, before, after, fragment):
    export(cinch, "w", before)
    assert_mentions(cinch.refuse("train tiny.yaml", FROM_W, after), "w.safetensors", fragment)


def test_every_command_that_opens_weights_checks_them(cinch):
    export(cinch, "w")
    for command in ("analyze tiny.yaml --measure", "sweep tiny.yaml --axis train.seed=1,2"):
        assert "model.heads: was 2, now 4" in cinch.refuse(command, FROM_W, "model.heads=4")
    cinch.run("export of-w hub")
    cinch.run("import hub back")
    config = Path("back/config.yaml")
    config.write_text(config.read_text().replace("heads: 2", "heads: 4"))
    assert "model.heads: was 2, now 4" in cinch.refuse("eval back train.txt")


def test_settings_that_only_draw_or_train_weights_may_differ(cinch):
    export(cinch, "w")
    cinch.train(FROM_W, "train.steps=1")
    cinch.train(FROM_W, "train.steps=1 model.scaling.kind=sliding model.heads=[2,2,2,2] output=other")
    assert column("loss", "other") == column("loss")


def test_a_plain_llamas_weights_have_their_multipliers_folded_in(cinch):
    cinch.train("train.steps=1 model.widths=null output=base", MUP)
    cinch.run("export base hub")
    words = "model.widths=null model.init_from=hub/model.safetensors train.steps=1"
    assert "model.scaling.embedding_mult: was 1, now 12" in cinch.refuse("train tiny.yaml", words, MUP)
    cinch.train(words)


def test_a_run_refuses_other_weights_than_it_began_with(cinch):
    export(cinch, "w", "train.seed=1")
    export(cinch, "v", "train.seed=2")
    cinch.train(FROM_W, "train.steps=2")
    other = "train tiny.yaml model.init_from=v.safetensors"
    assert_mentions(cinch.refuse(other), "v.safetensors holds other weights", "w.safetensors")
    assert "train.resume_from=null" in cinch.refuse(other, "train.resume_from=run output=branch")
    assert "its own" in cinch.refuse(other, "train.seed=1 output=of-w")
    cinch.run("reshard run copy")
    shutil.copy("v.safetensors", "w.safetensors")
    for run in ("run", "copy"):
        assert "in that file then" in cinch.refuse("train tiny.yaml", FROM_W, f"output={run}")


def test_a_run_resumes_when_its_weights_have_moved_or_are_gone(cinch):
    export(cinch, "w")
    cinch.train(FROM_W, "output=whole")
    cinch.train(FROM_W, "train.stop_after=2")
    write_safetensors("moved.safetensors", dict(reversed(read_safetensors("w.safetensors").items())))
    Path("w.safetensors").unlink()
    for stop, name, recorded in ((3, "gone.safetensors", "w"), (4, "null", "w"), (6, "moved.safetensors", "moved")):
        cinch.train(f"model.init_from={name} train.stop_after={stop}")
        assert recorded_start() == f"{recorded}.safetensors"
    assert history() == history("whole")


def test_a_run_that_drew_its_weights_never_claims_a_file(cinch):
    cinch.train("train.stop_after=2")
    cinch.train("model.init_from=gone.safetensors")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_from"] is None


def test_a_sweep_does_not_rank_runs_from_different_starts(cinch):
    export(cinch, "w", "train.seed=1")
    export(cinch, "v", "train.seed=2")
    sweep = f"sweep tiny.yaml {FROM_W} train.steps=1 output=s --axis"
    cinch.run(sweep, "optimizer.lr=0.01")
    shutil.copy("v.safetensors", "w.safetensors")
    assert "holds other weights" in cinch.refuse(sweep, "optimizer.lr=0.01,0.02")


def test_weights_in_a_hugging_face_folder_are_held_to_its_config(cinch):
    Path("hf").mkdir()
    cinch.train("output=base")
    write_safetensors("hf/model.safetensors", cinch.weights("base"))
    Path("hf/config.json").write_text('{"model_type": "llama", "num_attention_heads": 2, "rope_theta": 10000.0}')
    start = "model.init_from=hf/model.safetensors"
    message = cinch.refuse("train tiny.yaml model.heads=4 model.rope_theta=500", start)
    assert_mentions(message, "model.heads: was 2, now 4", "model.rope_theta: was 10000, now 500", "cinch import")
    cinch.train(start)
    config = {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False, "rope_scaling": None}
    Path("hf/config.json").write_text(json.dumps(config))
    cinch.train(start, "output=unwindowed")
    Path("hf/config.json").write_text(json.dumps(config | {"rope_scaling": {"rope_type": "yarn", "factor": 4}}))
    assert_mentions(cinch.refuse("train tiny.yaml output=scaled", start), "rope_scaling", "cinch import")
