"""`cinch plan`, the presets, and the settings that a run records."""

import json
import os
from pathlib import Path

import pytest
import yaml
from harness import TINY, assert_mentions, assert_same_bits, history, saved_plan, snapshot


def test_plan_needs_only_a_model_and_writes_no_file(cinch):
    Path("model.json").write_text(json.dumps({"model": yaml.safe_load(TINY)["model"]}))
    before = snapshot()
    result = cinch.run("plan model.json")
    assert_mentions(result.stdout, "24 16 8 24", f"{cinch.plan('model.json')['parameters']:,} parameters")
    assert result.stderr == ""
    assert snapshot() == before


def test_json_describes_the_layout(cinch):
    plan = cinch.plan("tiny.yaml --ranks 6 parallel.partition=[0.5,3] parallel.schedule=1f1b data.train=missing.txt")
    assert plan["widths"] == [24, 16, 8, 24]
    assert (plan["ranks"], plan["pipeline"], plan["device"], plan["schedule"]) == (6, 3, "cpu", "1f1b")
    assert [(stage["from"], stage["to"]) for stage in plan["stages"]] == [(0, 0.5), (0.5, 3), (3, 4)]
    assert len(plan["rank_parameters"]) == 6
    assert sum(plan["rank_parameters"]) == 2 * plan["parameters"]


def test_a_constant_model_sends_its_width_across_each_cut(cinch):
    assert cinch.plan("tiny.yaml model.widths=null parallel.partition=[1,3]")["stream_values_per_token"] == 2 * 16


def test_plan_under_mpirun_prints_once(cinch):
    assert json.loads(cinch.run("plan tiny.yaml --ranks 2 --json", ranks=2).stdout)["ranks"] == 2


@pytest.mark.parametrize(
    ("preset", "width", "ends", "waist", "parameters", "twin_parameters"),
    [
        ("200m", 640, 1152, 192, 237_637_504, 233_215_360),
        ("500m", 960, 1760, 288, 553_716_704, 546_446_400),
        ("1b", 1280, 2400, 384, 1_116_007_840, 1_095_617_280),
        ("2b", 1600, 3040, 480, 1_986_834_592, 1_959_371_200),
    ],
)
def test_presets_are_the_papers_models(cinch, preset, width, ends, waist, parameters, twin_parameters):
    bowtie, twin = cinch.plan(preset), cinch.plan(f"{preset}-constant")
    widths = bowtie["widths"]
    assert (widths[0], min(widths), widths[-1]) == (ends, waist, ends)
    assert twin["widths"] == [width] * len(widths)
    assert (bowtie["parameters"], twin["parameters"]) == (parameters, twin_parameters)
    assert cinch.plan(preset, "model.widths=null") == twin


def test_a_file_extends_a_preset_key_by_key(cinch):
    Path("bytes.yaml").write_text("extends: 200m\nmodel: {vocab: 256}\n")
    assert cinch.plan("bytes.yaml") == cinch.plan("200m model.vocab=256") != cinch.plan("200m")


def test_an_inherited_path_stays_relative_to_its_own_file(cinch):
    Path("trials").mkdir()
    Path("trials/short.yaml").write_text("extends: ../tiny.yaml\ntrain: {steps: 2}\noutput: short\n")
    cinch.run("train trials/short.yaml")
    cinch.train()
    assert history("short") == history()[:2]


def test_a_run_records_the_plan_that_plan_prints(cinch):
    cinch.train(ranks=2)
    assert saved_plan() == cinch.plan("tiny.yaml --ranks 2") == cinch.plan("run/config.yaml --ranks 2")


@pytest.mark.parametrize(
    "recipe",
    [
        "optimizer.lr=1e-5 train.seed=7 data.split=0.2 'optimizer.schedule={kind: cosine, warmup: 2}'",
        "'model.widths={shape: bowtie, bottleneck_ratio: 0.5, quantum: 4}' model.expand=project",
        "model.scaling.kind=mup model.mlp_inner=40 optimizer.kind=sgd optimizer.momentum=0.9",
    ],
)
def test_the_recorded_settings_reproduce_the_run_from_anywhere(cinch, recipe):
    os.rename("train.txt", 'my "text": #1 é.txt')
    cinch.train(recipe, """'data.train=my "text": #1 é.txt'""")
    Path("elsewhere").mkdir()
    cinch.run("train ../run/config.yaml output=again", cwd="elsewhere")
    assert history("elsewhere/again") == history()
    assert_same_bits(cinch.weights("elsewhere/again"), cinch.weights())

    # Also for a YAML 1.1 parser, which takes 1e-05 for a string.
    settings = yaml.safe_load(Path("run/config.yaml").read_bytes())
    assert isinstance(settings["optimizer"]["lr"], float)
    assert Path(settings["data"]["train"]).is_file()
