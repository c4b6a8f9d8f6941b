"""lm-evaluation-harness scores an export as `cinch eval` scores the run, on local records under its own prompts."""

import json
import random
import subprocess
from pathlib import Path

import lm_eval
import numpy as np
import pytest
import tokenizers
from harness import BINARY
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from trainers import ROOT, run

CONTEXT, EXAMPLES, VOCAB = 48, 24, 400
# Of a log-likelihood, which sums up to CONTEXT losses.
ERROR = 2e-4
PROSE = (ROOT / "docs" / "architecture.md").read_text()
WORDS = [*PROSE.split()[:400], *["café", "日本語", "🙂", "[title]", "[step] ", "two  spaces"] * 10]
THEIRS = Path(lm_eval.__file__).parent / "tasks"
draw = random.Random(0)


def text(most=6):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def labelled():
    labels = draw.choice(["ABCD", "123"])
    return {"choices": {"text": [text(3) for _ in labels], "label": list(labels)}, "answerKey": draw.choice(labels)}


# Each preset, with the task that it stands for and a maker of records.
TASKS = {
    "arc": ("arc/arc_easy.yaml", lambda: {"question": text(20)} | labelled()),
    "openbookqa": (
        "openbookqa/openbookqa.yaml",
        lambda: {"question_stem": draw.choice(["", text(), text()]) + draw.choice(["", ".", "? ", ":\u00a0\n"])}
        | labelled(),
    ),
    "piqa": ("piqa/piqa.yaml", lambda: {"goal": text(), "sol1": text(), "sol2": text(), "label": draw.randrange(2)}),
    "boolq": (
        "super_glue/boolq/default.yaml",
        lambda: {"passage": text(30), "question": text(), "label": draw.randrange(2)},
    ),
    "sciq": (
        "sciq/sciq.yaml",
        lambda: {"support": draw.choice(["", " \n" + text()])}
        | {key: text(3) for key in ["question", "distractor1", "distractor2", "distractor3", "correct_answer"]},
    ),
    "hellaswag": (
        "hellaswag/hellaswag.yaml",
        lambda: {key: text() for key in ["activity_label", "ctx_a", "ctx_b"]}
        | {"endings": ["x " + text(4) for _ in range(4)], "label": str(draw.randrange(4))},
    ),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A bowtie with a BPE tokenizer, and the harness's model of its export."""
    folder = tmp_path_factory.mktemp("harness")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE], VOCAB, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    np.save(folder / "ids.npy", np.array(tokenizer.encode(PROSE).ids))
    config = {
        "model": {"vocab": VOCAB, "width": 32, "layers": 3, "heads": 2, "widths": [48, 16, 40]},
        "data": {"train": "ids.npy", "tokenizer": "tokenizer.json", "sequence": CONTEXT},
        "train": {"steps": 60, "batch": 4},
        "optimizer": {"lr": 0.01},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    run(BINARY, "train", folder / "config.yaml", f"output={folder / 'run'}", "device=cpu", "threads=1")
    run(BINARY, "export", folder / "run", folder / "export")
    return folder / "run", HFLM(str(folder / "export"), device="cpu", batch_size=4, trust_remote_code=True)


def score_both(trained, folder, records, format_name, their_config):
    stored, model = trained
    file = folder / "task.jsonl"
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    command = [BINARY, "eval", stored, f"--task={format_name}={file}", "device=cpu", "--json", "--per-example"]
    [ours] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["tasks"]

    local = {
        "task": "local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "training_split": None,
        "validation_split": None,
    }
    (folder / "tasks").mkdir()
    (folder / "tasks" / "local.yaml").write_text(json.dumps(their_config | local))
    manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=["local"], task_manager=manager, bootstrap_iters=10)
    samples = sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])
    return ours, found["results"]["local"], [[value for value, _ in sample["filtered_resps"]] for sample in samples]


@pytest.mark.parametrize("preset", TASKS)
def test_multiple_choice_presets_score_as_the_harnesss_own_tasks(trained, tmp_path, preset):
    their_file, make = TASKS[preset]
    draw.seed(preset)
    metrics = [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")]
    config = {"include": str(THEIRS / their_file), "metric_list": metrics}
    ours, results, likelihoods = score_both(trained, tmp_path, [make() for _ in range(EXAMPLES)], preset, config)
    found = np.concatenate([example["log_likelihoods"] for example in ours["per_example"]])
    print(f"largest difference {np.abs(found - np.concatenate(likelihoods)).max():.1e}; {ours['truncated']} truncated")
    np.testing.assert_allclose(found, np.concatenate(likelihoods), rtol=0, atol=ERROR)
    for key in ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr"):
        assert ours[key] == pytest.approx(results[f"{key},none"], abs=1e-12)
    assert preset != "arc" or 0 < ours["truncated"] < EXAMPLES


def test_targets_score_as_its_log_likelihoods(trained, tmp_path):
    draw.seed(0)
    config = {
        "output_type": "loglikelihood",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{' ' + answer}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    records = [{"question": text(20), "answer": text(4)} for _ in range(EXAMPLES)]
    ours, _, likelihoods = score_both(trained, tmp_path, records, "gsm8k", config)
    found = [example["log_likelihood"] for example in ours["per_example"]]
    np.testing.assert_allclose(found, np.concatenate(likelihoods), rtol=0, atol=ERROR)
