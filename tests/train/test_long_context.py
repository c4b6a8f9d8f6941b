"""Sequence and context parallelism from the command line, and the manual's way to extend a run."""

import re
from pathlib import Path

import pytest
from harness import ROUNDING, assert_mentions, column, saved_plan

MANUAL = Path(__file__).parents[2] / "docs" / "long-context.md"


def test_the_manuals_branch_gives_the_same_losses_on_split_sequences(cinch):
    Path("web.yaml").write_text("extends: tiny.yaml\ndata: {eos: 101}\noutput: runs/web\n")
    Path("long.yaml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    cinch.run("train web.yaml")
    small = "train long.yaml data.sequence=67 train.steps=9 train.batch=1"
    cinch.run(small, "output=alone")
    cinch.run(small, "parallel.context=3 train.stop_after=7", ranks=3)
    assert (saved_plan("runs/long")["context"], saved_plan("runs/long")["replicas"]) == (3, 1)
    cinch.run(small, "parallel.tensor=2 parallel.sequence=true", ranks=2)
    assert column("step", "runs/long") == [7, 8, 9]
    assert column("loss", "runs/long") == pytest.approx(column("loss", "alone"), rel=ROUNDING)


def test_the_manuals_branch_suits_the_manuals_trunk(cinch):
    for name, page in ("web", MANUAL.with_name("pretrain.md")), ("long", MANUAL):
        Path(f"{name}.yaml").write_text(re.search(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)[1])
    assert cinch.plan("long.yaml --gpu h100 --ranks 64")["context"] > 1


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("--ranks 4 parallel.context=3", ["parallel.context", "takes 3", "the job has 4"]),
        ("parallel.context=9", ["parallel.context", "two tokens", "at most 8"]),
        ("parallel.tensor=2 parallel.sequence=true data.sequence=1", ["parallel.sequence", "1 token"]),
        ("parallel.sequence=2", ["parallel.sequence", "true or false"]),
    ],
)
def test_what_cannot_be_split_is_refused(cinch, words, causes):
    assert_mentions(cinch.refuse("plan tiny.yaml", words), *causes)


def test_simulated_jobs_of_131072_tokens(cinch):
    def planned(ranks, model=""):
        return cinch.plan(f"2b --gpu h100 --ranks {ranks} data.sequence=131072 train.batch=32", model)

    few, many = planned(256), planned(1024)
    assert many["context"] > 1
    assert few["step_seconds"] >= 3 * many["step_seconds"]
    llama = "model.vocab=128256 model.width=4096 model.layers=32 model.heads=32 model.kv_heads=8 model.mlp_ratio=3.5"
    large = planned(8, f"{llama} model.widths.bottleneck_layer=24 model.widths.quantum=64")
    assert 7.5e9 < large["parameters"] < 8.5e9
    assert large["fits"]
