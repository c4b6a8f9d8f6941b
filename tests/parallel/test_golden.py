"""Several layouts of each case in tests/data/golden, against the steps that PyTorch took from the same weights."""

import json
import shlex
from pathlib import Path

import pytest
from harness import BINARY, ROUNDING, metrics

GOLDEN = Path(__file__).resolve().parents[1] / "data" / "golden"
needs_emulator = pytest.mark.skipif(not Path(BINARY).with_name("libcinch_emulated.so").exists(), reason="no CUDA")


def assert_golden(cinch, case, ranks, layout):
    cinch.run("train", shlex.quote(str(GOLDEN / f"{case}.yaml")), "output=run", layout, ranks=ranks)
    wanted = [json.loads(line) for line in (GOLDEN / f"{case}.jsonl").read_text().splitlines()]
    for got, step in zip(metrics(), wanted, strict=True):
        assert {key: got[key] for key in step} == pytest.approx(step, rel=ROUNDING)


@pytest.mark.parametrize("case", ["bowtie", "experts", "mhc", "block_attnres"])
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (3, "parallel.pipeline=3 train.recompute=full"),
        (4, "parallel.pipeline=1 parallel.tensor=2"),
        (3, "parallel.tensor=[1,2] parallel.schedule=v parallel.vocab=true"),
        pytest.param(2, "parallel.pipeline=2 device=emulated", marks=needs_emulator),
    ],
    ids=["one_rank", "pipeline", "tensor_and_data", "unequal_stages", "emulated_gpu"],
)
def test_a_layout_takes_the_golden_steps(cinch, case, ranks, layout):
    assert_golden(cinch, case, ranks, layout)


@pytest.mark.parametrize("layout", ["parallel.pipeline=2 parallel.tensor=1", "parallel.pipeline=1 parallel.tensor=2"])
def test_expert_parallelism_takes_the_golden_steps(cinch, layout):
    assert_golden(cinch, "experts", 4, f"parallel.expert=2 {layout}")
