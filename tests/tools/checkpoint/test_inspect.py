"""`cinch inspect` says what a checkpoint holds and what is wrong with it, and model.h5 shows its tensors whole."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
from harness import (
    assert_mentions,
    assert_same_bits,
    checkpoint,
    cut_short,
    error_in,
    read_checkpoint,
    saved_plan,
    snapshot,
)
from manifests import edit_manifest

STATES = ["weights", "adam_mean", "adam_variance"]
FORMAT_1 = Path(__file__).resolve().parents[2] / "data" / "format-1" / "run"


def inspect(cinch, *arguments, status=0):
    return json.loads(cinch.run("inspect --json", *arguments, status=status).stdout)


def split_run(cinch):
    """Makes `run`, with matrices that are split by rows and by columns over four shards."""
    cinch.train("model.vocab=257 output=whole")
    cinch.run("reshard whole run --ranks 4 parallel.pipeline=2 parallel.tensor=2")


def test_it_lists_the_step_layout_states_tensors_and_other_checkpoints(cinch):
    cinch.train("checkpoint.every=2 parallel.tensor=2", ranks=2)
    before = snapshot()
    found = inspect(cinch, "run")
    assert (found["checkpoint"], found["step"], found["states"]) == (str(checkpoint(6)), 6, STATES)
    assert found["other_checkpoints"] == [str(checkpoint(2)), str(checkpoint(4))]
    assert (found["verified"], found["damage"]) == (True, [])
    assert found["layout"].items() <= saved_plan().items()
    assert found["bytes"] == 3 * 4 * found["parameters"] == 3 * 4 * saved_plan()["parameters"]
    shapes = {name: list(values.shape) for name, values in read_checkpoint(checkpoint(6))["weights"].items()}
    assert {tensor["name"]: tensor["shape"] for tensor in found["tensors"]} == shapes
    assert sum(tensor["pieces"] for tensor in found["tensors"]) == found["pieces"]

    result = cinch.run("inspect", str(checkpoint(4)))
    assert result.stderr == ""
    assert_mentions(result.stdout, *shapes, *STATES, "ranks 2", "tensor [2]", "step-00000006", "every checksum holds")
    assert snapshot() == before


def test_the_experts_of_a_layer_share_their_lines(cinch):
    cinch.train("train.steps=1 'model.moe={experts: 22, top_k: 2, inner: 8}'")
    text = cinch.run("inspect run").stdout
    assert "model.layers.3.mlp.experts.*.down_proj.weight (22)" in text
    assert text.count("experts.") == 4 * 3
    assert sum("experts." in tensor["name"] for tensor in inspect(cinch, "run")["tensors"]) == 4 * 3 * 22


def test_a_stored_checkpoint_without_virtual_datasets_is_sound(cinch):
    found = inspect(cinch, str(FORMAT_1))
    assert (found["step"], found["layout"]["ranks"], found["damage"]) == (3, 4, [])


def test_all_damage_is_named(cinch):
    split_run(cinch)
    shutil.copytree(checkpoint(6), checkpoint(5))
    os.remove(checkpoint(6) / "rank-00000.h5")
    cut_short(checkpoint(6) / "rank-00001.h5")
    with h5py.File(checkpoint(6) / "rank-00002.h5", "r+") as shard:
        changed = [next(iter(shard[f"{state}/lm_head.weight"].values())) for state in STATES[1:]]
        for dataset in changed:
            dataset[0, 0] += 1
        culprits = ["rank-00000.h5", "rank-00001.h5", *(dataset.name for dataset in changed)]
    damage = inspect(cinch, "run", status=2)["damage"]
    assert len(damage) == len(culprits)
    result = cinch.run("inspect run", status=2)
    assert_mentions(result.stdout, *damage, *culprits)
    assert_mentions(error_in(result.stderr), str(checkpoint(6)), "3 more", str(checkpoint(5)))
    assert inspect(cinch, "run --no-verify")["verified"] is False

    cut_short(checkpoint(6) / "manifest.json")
    found = inspect(cinch, "run --no-verify", status=2)
    assert "manifest.json" in found["damage"][0]
    assert found["other_checkpoints"] == [str(checkpoint(5))]


def test_gaps_and_overlaps_are_damage(cinch):
    def edit(manifest):
        pieces = manifest["pieces"]
        pieces[:] = [piece for piece in pieces if (piece["state"], piece["tensor"]) != ("adam_mean", "lm_head.weight")]
        pieces.append(next(piece for piece in pieces if piece["tensor"] == "model.norm.weight"))

    cinch.train("train.steps=1")
    edit_manifest(checkpoint(1), edit)
    overlap, gap = inspect(cinch, "run", status=2)["damage"]
    assert_mentions(overlap, "weights of model.norm.weight", "two pieces")
    assert_mentions(gap, "adam_mean of lm_head.weight", "4,096")
    cinch.run("reshard run new", status=2)


def test_h5py_sees_each_tensor_whole_after_a_move(cinch):
    cinch.train("model.vocab=257 parallel.pipeline=2 parallel.tensor=2 parallel.vocab=true", ranks=4)
    expected = read_checkpoint(checkpoint(6))
    checkpoint(6).rename("moved")
    with h5py.File("moved/model.h5") as file:
        assert dict(file.attrs) == {"format": 1, "step": 6}
        assert sorted(file) == sorted(STATES)
        for state in STATES:
            assert_same_bits({name: dataset[...] for name, dataset in file[state].items()}, expected[state])


def test_a_missing_shard_reads_as_nan(cinch):
    split_run(cinch)
    os.remove(checkpoint(6) / "rank-00001.h5")
    with h5py.File(checkpoint(6) / "model.h5") as file:
        missing = np.isnan(file["weights/model.layers.0.mlp.down_proj.weight"][...])
    assert (missing == (np.arange(96) >= 48)).all()


def test_cinch_never_reads_the_virtual_file(cinch):
    cinch.train("train.stop_after=3")
    (checkpoint(3) / "model.h5").write_text("rubbish")
    cinch.run("inspect run")
    cinch.run("reshard run new")
    assert "resuming after step 3" in cinch.train()


@pytest.mark.skipif(shutil.which("h5dump") is None, reason="h5dump is not installed")
def test_h5dump_sees_a_tensor_whole(cinch):
    split_run(cinch)
    name = "model.layers.0.self_attn.o_proj.weight"
    command = ["h5dump", "-d", f"/adam_mean/{name}", "-b", "LE", "-o", "dump.bin", checkpoint(6) / "model.h5"]
    subprocess.run(command, check=True, capture_output=True)
    assert Path("dump.bin").read_bytes() == read_checkpoint(checkpoint(6, "whole"))["adam_mean"][name].tobytes()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda manifest: manifest.update(tokens=1e30), "not a 64-bit integer"),
        (lambda manifest: manifest["tensors"][0].update(shape=[2**63, 1]), "not a 64-bit integer"),
        (lambda manifest: manifest.update(step=-1), "out of range"),
        (lambda manifest: manifest.update(ranks=0), "out of range"),
    ],
)
def test_a_sealed_manifest_with_impossible_numbers_is_damaged(cinch, edit, cause):
    cinch.train("train.steps=1")
    edit_manifest(checkpoint(1), edit)
    assert cause in inspect(cinch, "run", status=2)["damage"][0]
