"""docs/pretrain.md works as written, on a tiny model and a millionth of the tokens."""

import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import BINARY, column, metrics
from vocabularies import END, documents, trained

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "pretrain.md").read_text()
SMALL = """model.vocab=1500 model.width=16 model.layers=2 model.heads=2 model.widths=[24,16] data.sequence=40
    train.batch=8 'train.ramp={batch: 4, steps: 2}' train.valid_sequences=6 checkpoint.every=5 threads=1"""


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, flags=re.DOTALL)).replace("\\\n", "")


def write_downloads():
    texts = [text for text in documents() if END not in text]
    for folder in ("gpt2", "fineweb-edu/sample/10BT", "books"):
        Path(folder).mkdir(parents=True)
    trained("gpt2").save("gpt2/tokenizer.json")
    for shard in range(2):
        pq.write_table(pa.table({"text": texts[shard::2] * 2}), f"fineweb-edu/sample/10BT/{shard}.parquet")
    Path("code.jsonl").write_text("".join(json.dumps({"content": text}) + "\n" for text in texts[:20]))
    Path("books/one.txt").write_text("It was a dark and stormy night. " * 20)
    record = {"activity_label": "Tea", "ctx_a": "A man pours.", "ctx_b": "he", "endings": ["sips", "flies"], "label": 0}
    Path("hellaswag.jsonl").write_text(json.dumps(record) + "\n")


@pytest.mark.skipif(not Path(BINARY).resolve().with_name("libcinch_parquet.so").exists(), reason="built without Arrow")
def test_the_manuals_pretraining(cinch):
    write_downloads()
    Path("web.yaml").write_text(re.sub(r"(tokens: \d+)B", r"\1k", blocks("yaml")))
    printed = {}
    for line in re.sub(r"(tokens=\d+)B", r"\1k", blocks("sh")).splitlines():
        words = shlex.split(line, comments=True)
        if "cinch" not in words:
            continue
        command, *rest = words[words.index("cinch") + 1 :]
        more = {"train": SMALL, "eval": "--json"}.get(command, "")
        result = cinch.run(command, shlex.join(rest), more, ranks=2 if words[0] == "mpirun" else 1)
        printed.setdefault(command, []).append(result.stdout)

    # Two steps of the ramp make one of 320 tokens.
    assert (column("tokens", "runs/web")[-1], column("tokens", "runs/anneal")[-1]) == (8000, 10240)
    assert column("lr", "runs/web")[:2] == [0, 0.01]
    assert column("lr", "runs/anneal") == pytest.approx([0.01 * left / 7 for left in range(7, 0, -1)])
    last = metrics("runs/anneal")[-1]
    assert {"valid_loss/edu-valid", "valid_loss/code", "valid_loss/books", "task/hellaswag/acc"} <= last.keys()
    assert last["valid_loss/edu-valid"] < column("loss", "runs/web")[0]
    annealed, averaged = map(json.loads, printed["eval"])
    assert len(annealed["data"]["sources"]) == 3
    assert averaged["tasks"][0]["examples"] == 1
    assert Path("report.html").exists()
    assert Path("web-model/model.safetensors").exists()
