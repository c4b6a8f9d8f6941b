"""`cinch shape` with a budget for all profiles: the table, the picture and the sweep."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import assert_mentions, column

MODEL = "tiny.yaml model.widths=null model.width=32 model.layers=6 train.precision=fp32"
SMALL = f"{MODEL} --quantum 4"
COSTS = ("flops_per_token", "step_seconds", "kv_bytes")
RATIOS = ("0.3", "0.6")
NAMES = ["constant"] + [f"{shape}-{r}" for shape in ("bowtie", "diamond", "growing", "shrinking") for r in RATIOS]


def profiles(cinch, *arguments):
    return json.loads(cinch.run("shape", *arguments, "--json").stdout)["profiles"]


def costs_in_plan(cinch, config, profile, *words):
    plan = cinch.plan(config, shlex.join(profile["overrides"]), *words)
    # Keys and values of 16 tokens, in f32.
    return plan | {"kv_bytes": 2 * sum(plan["widths"]) * 16 * 4}


@pytest.mark.parametrize(
    ("flag", "cost", "budget"),
    [
        ("--parameters 0.5M --profiles all", "parameters", 5e5),
        ("--flops 2M", "flops_per_token", 2e6),
        ("--seconds 20ms", "step_seconds", 0.02),
        ("--kv-bytes 48.5KiB", "kv_bytes", 48.5 * 1024),
    ],
)
def test_each_profile_is_the_widest_that_costs_no_more_than_the_constant_width(cinch, flag, cost, budget):
    found = profiles(cinch, SMALL, flag)
    assert [one["name"] for one in found] == NAMES
    for one in found[::2]:
        plan = costs_in_plan(cinch, MODEL, one)
        for key in ("widths", "parameters", *COSTS):
            assert one[key] == pytest.approx(plan[key], rel=1e-6), key
        ceiling, step = (budget, 4) if one["name"] == "constant" else (found[0][cost], 1)
        assert one[cost] <= ceiling < costs_in_plan(cinch, MODEL, one, f"model.width={one['width'] + step}")[cost]
        assert one["budget_share"] == pytest.approx(one[cost] / budget)


def test_several_budgets_all_hold(cinch):
    assert all(one["kv_bytes"] > 40 * 1024 for one in profiles(cinch, SMALL, "--flops 4M"))
    assert profiles(cinch, SMALL, "--flops 4M --kv-bytes 40KiB") == profiles(cinch, SMALL, "--kv-bytes 40KiB")
    assert profiles(cinch, SMALL, "--flops 1M --kv-bytes 80KiB") == profiles(cinch, SMALL, "--flops 1M")


def test_the_frontier_is_what_nothing_dominates(cinch):
    found = profiles(cinch, SMALL, "--flops 2M --layers 4,8 --waists 0.5,0.75 --profiles bowtie,diamond")
    assert len(found) == 2 * (1 + 4 + 2) and found[1]["name"] == "bowtie-0.3-at-0.5-L4"
    points = [(-one["parameters"], *(one[key] for key in COSTS)) for one in found]
    for one, point in zip(found, points, strict=True):
        beaten = any(other != point and all(map(lambda a, b: a <= b, other, point)) for other in points)
        assert one["frontier"] != beaten
    assert {one["frontier"] for one in found} == {True, False}


def test_a_budget_in_seconds_keeps_to_the_clusters_memory(cinch):
    cluster = "--gpu h100 --ranks 2 parallel.memory=0.004 train.precision=bf16"
    (one, _) = profiles(cinch, SMALL, cluster, "--seconds 100 --profiles bowtie --ratios 0.5")
    plan = cinch.plan(MODEL, cluster, shlex.join(one["overrides"]))
    assert plan["fits"] and plan["step_seconds"] == pytest.approx(one["step_seconds"], rel=1e-6)
    assert_mentions(cinch.refuse("plan", MODEL, cluster, f"model.width={one['width'] + 4}"), "parallel.memory")


def test_a_window_shortens_the_cache(cinch):
    (one,) = profiles(cinch, SMALL, "'model.window=[4, 0]' --flops 1M --profiles constant")
    assert one["kv_bytes"] == 2 * one["width"] * (3 * 4 + 3 * 16) * 4


def test_a_profile_that_the_model_cannot_take_is_left_out(cinch):
    result = cinch.run("shape", SMALL, "model.residual=moda --flops 2M --profiles growing --ratios 0.5")
    assert "constant" in result.stdout and "growing" not in result.stdout
    assert_mentions(result.stderr, "growing-0.5 is left out", "one head size")


def test_the_sweep_trains_what_was_listed(cinch):
    Path("else where").mkdir()
    words = "model.residual=block_attnres train.steps=40 data.split=0.2 --flops 200k --profiles bowtie --ratios 0.5"
    listed = profiles(cinch, SMALL, words, "--sweep 'else where/found.yaml' --svg found.svg")
    results = json.loads(cinch.run("sweep 'else where/found.yaml' --axis train.seed=0 --json").stdout)
    for one, trained in zip(listed, results["configurations"], strict=True):
        assert trained["values"] == {"profile": one["name"]}
        assert (trained["parameters"], trained["kv_bytes"]) == (one["parameters"], one["kv_bytes"])
        assert trained["flops"] == one["flops_per_token"] * trained["tokens"]
        assert trained["planned_step_seconds"] == pytest.approx(one["step_seconds"])
        assert [rate["rate"] for rate in trained["rates"]] == [0.0015, 0.003, 0.006]
        assert trained["comparison"]["baseline"] == "profile=constant"
    texts = [element.text for element in ElementTree.parse("found.svg").iter() if element.text]
    assert {"Width by layer", "Parameters by seconds a step", "bowtie-0.5"} <= set(texts)
    cinch.run("shape", SMALL, words, "--sweep 'else where/found.yaml' --svg found.svg")


def test_profiles_that_round_alike_are_listed_once(cinch):
    result = cinch.run("shape", SMALL, "--flops 2M --profiles bowtie --ratios 0.5 --waists 0.5,0.55")
    assert "at-0.5 " in result.stdout and "at-0.55" not in result.stdout
    assert_mentions(result.stderr, "round to those of bowtie-0.5-at-0.5")


def test_the_sweep_keeps_the_seed_and_output_and_scales_a_power_schedule(cinch):
    power = "'optimizer.schedule={kind: power, a: 0.01, b: -0.5, c: 16}' train.seed=7 output=mine"
    cinch.run("shape", SMALL, power, "--flops 200k --profiles constant --sweep s.yaml")
    cinch.run("sweep s.yaml sweep.halving=false")
    last = [column("lr", run)[-1] for run in sorted(Path("mine/runs").glob("*seed=7"))]
    assert last == pytest.approx([factor * 0.01 * (5 * 16) ** -0.5 for factor in (0.5, 1, 2)])


def test_the_sweep_is_the_same_from_any_directory(cinch):
    words = SMALL.removeprefix("tiny.yaml") + " --flops 1M --sweep"
    Path("inner").mkdir()
    cinch.run("shape tiny.yaml", words, "a.yaml")
    cinch.run("shape ../tiny.yaml", words, "b.yaml", cwd="inner")
    assert Path("a.yaml").read_text() == Path("inner/b.yaml").read_text()


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ("--profiles all", "--seconds"),
        ("--seconds 0", "above 0"),
        ("--flops nan", "--flops"),
        ("--kv-bytes 3parsecs", "--kv-bytes"),
        ("--flops 10", "times the budget"),
        ("--flops 1e21", "per token"),
        ("--flops 1M model.widths.bottleneck_ratio=0.8", "--ratios"),
        ("--flops 1M --ratios 1.5", "below 1"),
        ("--flops 1M --profiles hourglass", "diamond"),
        ("--flops 1M --layers 4,0", "model.layers"),
        ("--flops 1M --layers " + ",".join(map(str, range(3, 40))), "over 256"),
        ("--flops 1M --sweep tiny.yaml", "tiny.yaml"),
        ("--flops 1M --sweep a --svg a", "give each a file"),
        ("--kv-bytes 1MB model.kind=residual_mlp model.heads=null", "KV cache"),
    ],
)
def test_refusals(cinch, arguments, fragment):
    assert_mentions(cinch.refuse("shape", SMALL, arguments), fragment)
