"""Checkpoints can be read with h5py alone, and hold what `cinch export` writes."""

import os
import shutil

import numpy as np
import pytest
from harness import (
    assert_same_bits,
    checkpoint,
    column,
    read_checkpoint,
    saved_plan,
    write_safetensors,
)


@pytest.mark.parametrize("tied", ["false", "true"])
def test_shards_of_an_uneven_vocabulary_reassemble_into_the_export(cinch, tied):
    cinch.train(f"model.vocab=257 model.tie_embeddings={tied} parallel.pipeline=2 parallel.tensor=2", ranks=4)
    assert len(list(checkpoint(6).glob("rank-*.h5"))) == 4
    weights = cinch.weights()
    assert_same_bits(read_checkpoint(checkpoint(6))["weights"], weights)
    assert weights["model.embed_tokens.weight"].shape == (257, 16)
    assert ("lm_head.weight" in weights) == (tied == "false")
    assert sum(values.size for values in weights.values()) == saved_plan()["parameters"]


def test_tensors_have_llama_names_and_are_out_by_in(cinch):
    cinch.train("model.kv_heads=1")
    expected = {"model.embed_tokens": (256, 16), "model.norm": (24,), "lm_head": (256, 16)}
    for index, width in enumerate([24, 16, 8, 24]):
        layer = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (width // 2, width),
            "self_attn.v_proj": (width // 2, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (4 * width, width),
            "mlp.up_proj": (4 * width, width),
            "mlp.down_proj": (width, 4 * width),
        }
        expected |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {name: values.shape for name, values in cinch.weights().items()}
    assert shapes == {f"{name}.weight": shape for name, shape in expected.items()}


def test_a_single_checkpoint_exports_without_its_run_or_data(cinch):
    cinch.train("checkpoint.every=3")
    cinch.train("train.steps=3 output=short")
    assert_same_bits(cinch.weights(), cinch.weights(checkpoint(6)))
    checkpoint(3).rename("kept")
    shutil.rmtree("run")
    os.remove("train.txt")
    assert_same_bits(cinch.weights("kept"), cinch.weights("short"))


def test_a_run_started_from_an_export_has_the_same_loss(cinch):
    # Step 6 begins the second epoch, with the batch of step 1.
    cinch.train("data.shuffle=false checkpoint.every=5")
    cinch.run(f"export {checkpoint(5)} start.safetensors")
    cinch.train("data.shuffle=false model.init_from=start.safetensors output=next")
    assert column("loss", "next")[0] == column("loss")[5]


def test_half_precision_initial_weights_load_exactly(cinch):
    cinch.train("output=source")
    halves = {name: values.astype(np.float16) for name, values in cinch.weights("source").items()}
    write_safetensors("start.safetensors", halves)
    cinch.train("model.init_from=start.safetensors optimizer.lr=0")
    assert_same_bits(cinch.weights(), {name: values.astype(np.float32) for name, values in halves.items()})
