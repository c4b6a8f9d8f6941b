"""Width profiles, and heads that follow the width in groups."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
from harness import ROUNDING, assert_mentions, column

SIZES = ["200m", "500m", "1b", "2b", "3b"]
# A layout that is given leaves the planner nothing to search.
BRIEF = "train.batch=1 train.recompute=none"
WHOLE_HEADS = "model.heads=null model.head_size=4 model.kv_group=2"


@pytest.mark.parametrize("size", SIZES)
def test_every_profile_has_about_its_twins_parameters(cinch, size):
    twin = cinch.plan(f"{size}-constant", BRIEF)
    for shape in "bowtie", "diamond", "growing", "shrinking":
        plan = cinch.plan(size, BRIEF, f"model.widths.shape={shape}")
        assert plan["parameters"] == pytest.approx(twin["parameters"], rel=0.03), shape


@pytest.mark.parametrize(("size", "width"), list(zip(SIZES, [640, 1024, 1280, 1664, 1664], strict=True)))
def test_a_bowtie_of_whole_heads_has_about_its_twins_parameters(cinch, size, width):
    heads = f"model.width={width} model.heads=null model.head_size=64 model.kv_group=2 model.widths.quantum=null"
    bowtie, twin = cinch.plan(size, BRIEF, heads), cinch.plan(size, BRIEF, heads, "model.widths=null")
    assert bowtie["parameters"] == pytest.approx(twin["parameters"], rel=0.03)
    assert all(width % 128 == 0 for width in bowtie["widths"])


@pytest.mark.parametrize("size", ["2b", "3b"])
def test_the_presets_of_whole_heads_are_as_large_as_the_papers(cinch, size):
    parameters = cinch.plan(f"{size}-heads", BRIEF)["parameters"]
    for other in f"{size}-heads model.widths=null", size:
        assert parameters == pytest.approx(cinch.plan(other, BRIEF)["parameters"], rel=0.03)


@pytest.mark.parametrize("seed", range(12))
def test_a_profile_is_geometric_and_spends_the_budget(cinch, seed):
    draw = random.Random(seed)
    shape = ["diamond", "growing", "shrinking"][seed % 3]
    layers, width, ratio = draw.randint(3, 24), 4 * draw.randint(200, 500), draw.uniform(0.2, 0.9)
    turn = {"diamond": draw.randint(2, layers - 1), "growing": layers, "shrinking": 1}[shape]
    profile = {"shape": shape, "bottleneck_ratio": ratio, "quantum": 4}
    profile |= {"peak_layer": turn} if shape == "diamond" else {}
    sizes = f"model.layers={layers} model.width={width} 'model.widths={json.dumps(profile)}'"
    widths = cinch.plan("tiny.yaml", BRIEF, sizes)["widths"]
    assert widths[turn - 1] == max(widths)
    for side in widths[:turn], widths[turn - 1 :][::-1]:
        if len(side) > 1:
            np.testing.assert_allclose(side, np.geomspace(ratio * width, max(widths), len(side)), atol=4)
            assert all(narrower <= wider for narrower, wider in pairwise(side))
    unused = sum(count * max(end - width, 0) * end for count, end in ((3, widths[0]), (4, widths[-1])))
    assert 16 * sum(np.square(widths)) - unused == pytest.approx(16 * layers * width**2, rel=0.003)


@pytest.mark.parametrize(
    ("shape", "heads"), [("diamond", ""), ("growing", ""), ("shrinking", ""), ("bowtie", WHOLE_HEADS)]
)
def test_a_profile_trains_in_a_mixed_layout_as_on_one_rank(cinch, shape, heads):
    model = f"model.width=32 'model.widths={{shape: {shape}, bottleneck_ratio: 0.5, quantum: 8}}' {heads}"
    # Adam would blow up the rounding of a gradient that is near zero.
    model += " optimizer.kind=sgd optimizer.lr=0.3"
    cinch.train(model)
    cinch.train(model, "output=mixed parallel.pipeline=2 'parallel.tensor=[2, 1]'", ranks=3)
    np.testing.assert_allclose(column("loss", "mixed"), column("loss"), rtol=ROUNDING)
    alone, mixed = cinch.weights(), cinch.weights("mixed")
    for name, values in alone.items():
        np.testing.assert_allclose(mixed[name], values, atol=ROUNDING, err_msg=name)


def test_groups_give_the_model_that_lists_of_heads_give(cinch):
    cinch.train(WHOLE_HEADS, "train.stop_after=3")
    cinch.run("train run/config.yaml train.stop_after=null")
    cinch.train("output=listed model.head_size=4 'model.heads=[6, 4, 2, 6]' 'model.kv_heads=[3, 2, 1, 3]'")
    assert list(column("loss", "listed")) == list(column("loss"))
    assert cinch.plan("tiny.yaml model.kv_group=2") == cinch.plan("tiny.yaml model.kv_heads=1")


def test_a_model_of_groups_is_grown_and_exported(cinch):
    cinch.train(WHOLE_HEADS)
    cinch.run("grow run grown --append-layers last:1 train.steps=8")
    cinch.run("export run hub")
    cinch.run("import hub back")
    scores = [json.loads(cinch.run("eval", run, "train.txt --json").stdout) for run in ("run", "grown", "back")]
    losses = [score["data"]["loss"] for score in scores]
    assert losses == pytest.approx([losses[0]] * 3, rel=ROUNDING)


@pytest.mark.parametrize(
    ("words", "fragment"),
    [
        ("model.kv_group=2 model.kv_heads=1", "keep one of them"),
        ("model.kv_group=3", "must divide model.heads = 2"),
        (f"{WHOLE_HEADS} 'model.widths=[24, 16, 12, 24]'", "need a multiple of 8"),
        ("model.heads=null model.head_size=4 model.kv_heads=1 model.widths={quantum:\\ 4}", "model.kv_group"),
        ("'model.widths={shape: growing, bottleneck_layer: 2, quantum: 4}'", "no effect"),
        ("'model.widths={shape: diamond, peak_layer: 4}'", "peak_layer"),
        ("'model.widths={shape: growing, quantum: 64}'", "narrowest layer to 0"),
    ],
)
def test_refusals(cinch, words, fragment):
    assert_mentions(cinch.refuse("plan tiny.yaml", words), fragment)
