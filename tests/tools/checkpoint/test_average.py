"""`cinch average`"""

import json
import shutil

import numpy as np
import pytest
from harness import ROUNDING, assert_mentions, assert_same_bits, checkpoint, column, read_checkpoint


def test_an_average_is_the_mean_and_serves_as_a_model(cinch):
    cinch.train("checkpoint.every=1 data.split=0.2 parallel.tensor=2", ranks=2)
    saved = [read_checkpoint(checkpoint(step))["weights"] for step in (4, 5, 6)]
    cinch.run("average run --last 2 -o mean")
    cinch.run(f"average {checkpoint(4)} --weights 1,0,3 {checkpoint(5)} run -o weighted")
    cinch.run("average run run -o same")
    loss = json.loads(cinch.run("eval run --json").stdout)["data"]["loss"]
    text = cinch.run("generate run --prompt ab --tokens 8 --temperature 0").stdout
    shutil.rmtree("run")
    for folder, shares in (("mean", (0, 0.5, 0.5)), ("weighted", (0.25, 0, 0.75))):
        parts = list(zip(shares, saved, strict=True))
        wanted = {name: sum(share * one[name].astype(float) for share, one in parts) for name in saved[0]}
        assert_same_bits(cinch.weights(folder), {name: values.astype(np.float32) for name, values in wanted.items()})
    assert json.loads(cinch.run("eval same --json").stdout)["data"]["loss"] == pytest.approx(loss, ROUNDING)
    assert cinch.run("generate same --prompt ab --tokens 8 --temperature 0").stdout == text
    cinch.run("export mean exported")
    cinch.run("train same train.steps=1 train.batch=1 optimizer.lr=0 output=more")
    assert column("valid_loss", "more") == pytest.approx([loss], ROUNDING)


def test_other_models_and_bad_counts_are_refused(cinch):
    for run, words in {"run": "", "wider": "model.widths=[24,16,16,24]", "turned": "model.rope_theta=50"}.items():
        cinch.train(f"train.steps=1 output={run}", words)
    for words, causes in {
        "run": ["--last"],
        "run --last 2": ["only 1 checkpoint", "checkpoint.keep"],
        "run wider": ["differ in their tensors", "model.layers.2"],
        "run turned": ["model.rope_theta"],
        "run gone": ["gone"],
        "run run --weights 1": ["--weights", "2 models"],
        "run run --weights 1,-1": ["--weights", "at least 0"],
    }.items():
        assert_mentions(cinch.refuse("average -o mean", words), *causes)
    assert "run" in cinch.refuse("average run run -o run")
