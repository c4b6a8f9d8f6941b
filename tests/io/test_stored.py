"""What an earlier release stored still opens. tests/data/README.md describes the files."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from harness import ROUNDING, column

FORMAT_1 = Path(__file__).resolve().parents[1] / "data" / "format-1"


def stored(name):
    return shlex.quote(str(FORMAT_1 / name))


def test_prepared_tokens_decode(cinch):
    text = cinch.run("data inspect", stored("sums"), "--tokenizer bytes --eos 256 --count 12 --decode").stdout
    assert text.startswith("0+0=0") and "0+1=1" in text


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_muon_run_on_masked_documents_carries_on(cinch, ranks):
    shutil.copytree(FORMAT_1 / "muon-run", "run")
    assert "resuming after step 3" in cinch.run("train", stored("muon.yaml"), "output=run", ranks=ranks).stderr
    unbroken = [json.loads(line) for line in (FORMAT_1 / "muon-expected.jsonl").read_text().splitlines()]
    for key in "step", "loss", "grad_norm", "lr":
        assert column(key) == pytest.approx([line[key] for line in unbroken], rel=ROUNDING), key


def test_a_mix_keeps_its_batches_though_a_new_run_would_leave_out_or_refuse_its_files(cinch):
    shutil.copytree(FORMAT_1 / "mix", ".", dirs_exist_ok=True)
    cinch.run("train mix.yaml output=run train.stop_after=12")
    cinch.run("train mix.yaml output=run")
    assert column("loss") == pytest.approx(json.loads(Path("losses.json").read_text()), rel=ROUNDING)


def test_a_branch_with_other_weights_carries_on_in_a_stored_mix(cinch):
    shutil.copytree(FORMAT_1 / "mix", ".", dirs_exist_ok=True)
    shutil.copy("records.jsonl", "records.npy")
    data = "[{path: [folder/cubes-valid, folder/cubes], weight: 1000}, {path: records.npy, dtype: uint8, weight: 1}]"
    cinch.run(f"train mix.yaml train.resume_from=run output=branch train.steps=12 'data.train={data}'")
    unbroken = json.loads(Path("losses.json").read_text())
    assert column("loss", "branch") == pytest.approx(unbroken[8::2], rel=ROUNDING)


def test_a_sweep_gives_the_table_that_it_stored(cinch):
    shutil.copytree(FORMAT_1 / "sweep", "sweep")
    (before,) = json.loads(Path("sweep/results.json").read_text())["configurations"]
    Path("sweep/results.json").unlink()
    (after,) = json.loads(cinch.run("sweep sweep --json").stdout)["configurations"]
    assert [run["state"] for run in after["runs"]] == ["done", "diverged"]
    assert {key: after[key] for key in before} == before
