"""`cinch eval`. Token files are held to training's validation loss, and tasks to token files of the same text."""

import gzip
import itertools
import json
import math
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from harness import BINARY, ROUNDING, SEQUENCE, Cinch, assert_mentions, letters, metrics, snapshot, write_tiny_job
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Large initial weights make every token of the context count.
RECIPE = "model.scaling.init_std=0.3 data.valid=valid.txt"
HELD_OUT = letters(7, seed=1)
QUESTIONS = [
    {"prompt": "two and 2 ", "choices": ["4", "five", "é"], "answer": 0},
    {"prompt": "a question that is far longer than the context:", "choices": ["yes", "perhaps"], "answer": "perhaps"},
    {"prompt": "x", "choices": ["same", "same"], "answer": "B"},
    {"prompt": "café\u00a0\n", "choices": ["日本語", "abcd", 7], "answer": "1"},
    {"prompt": "true?", "choices": ["no", "yes"], "answer": True},
]
TARGETS = [
    {"prompt": "def f():\n", "target": "  pass"},
    {"prompt": "a prompt that is longer than the context ", "target": "é!"},
    {"prompt": "count:", "target": " one two three four five"},
]
needs_emulator = pytest.mark.skipif(not Path(BINARY).with_name("libcinch_emulated.so").exists(), reason="no CUDA")


def write_task(name, records):
    Path(name).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_tiny_job()
        HELD_OUT.tofile("valid.txt")
        Cinch().train(RECIPE)
        Cinch().train(RECIPE, "'model.moe={experts: 3, top_k: 2, inner: 8}' model.tie_embeddings=true output=moe")
    return folder


@pytest.fixture
def cinch(cinch, trained):
    for run in ("run", "moe"):
        shutil.copytree(trained / run, run)
    write_task("choice.jsonl", QUESTIONS)
    write_task("nll.jsonl", TARGETS)
    return cinch


def scores(cinch, *words, run="run", **options):
    return json.loads(cinch.run("eval", run, *words, "threads=1 --json --per-example", **options).stdout)


def log_likelihoods(cinch, pairs, *words):
    """Of each ending after its context, in bytes, as the difference between two token files."""
    names = []
    for context, ending in pairs:
        for text in (context + ending, context):
            names.append(f"text-{len(names)}.npy")
            # One token has no loss, and is refused.
            np.save(names[-1], np.frombuffer(text.ljust(2), np.uint8))
    sums = [source["loss"] * source["tokens"] for source in scores(cinch, *names, *words)["data"]["sources"]]
    return [(sums[2 * i + 1] if len(context) > 1 else 0) - sums[2 * i] for i, (context, _) in enumerate(pairs)]


def within_context(context, ending):
    return context[len(ending) - SEQUENCE - 1 :], ending


def numbers_in(value):
    if isinstance(value, dict | list):
        return [
            number for item in (value.values() if isinstance(value, dict) else value) for number in numbers_in(item)
        ]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.parametrize("run", ["run", "moe"])
def test_held_out_data_scores_as_in_training_and_nothing_is_written(cinch, run):
    before = snapshot()
    found = scores(cinch, run=run)
    assert snapshot() == before
    assert (found["step"], found["context"], found["tasks"]) == (6, SEQUENCE, [])
    data = found["data"]
    assert data["tokens"] == data["bytes"] == len(HELD_OUT) - 1
    assert data["loss"] == pytest.approx(metrics(run)[-1]["valid_loss"], abs=ROUNDING)
    assert data["perplexity"] == pytest.approx(math.exp(data["loss"]))
    assert data["bits_per_byte"] == pytest.approx(data["loss"] / math.log(2))


@pytest.mark.parametrize(
    "data",
    [
        "data.split=0.2 'data.train=[3, train.txt, 1, other.txt]'",
        "data.valid=other.txt data.documents=true data.eos=101 data.pad=97",
        "data.valid=other.txt data.valid_documents=true data.eos=101",
    ],
)
def test_splits_mixes_documents_and_padding_score_as_in_training(cinch, data):
    letters(10, seed=2).tofile("other.txt")
    cinch.train("model.scaling.init_std=0.3 train.steps=1 output=other", data)
    wanted = pytest.approx(metrics("other")[-1]["valid_loss"], abs=ROUNDING)
    assert scores(cinch, run="other")["data"]["loss"] == wanted


def test_the_tail_counts_and_so_does_a_file_shorter_than_a_sequence(cinch):
    HELD_OUT[:38].tofile("whole.txt")
    HELD_OUT[:33].tofile("head.txt")
    np.save("tail.npy", HELD_OUT[32:38])
    whole, parts = scores(cinch, "whole.txt")["data"], scores(cinch, "head.txt tail.npy")["data"]
    assert [source["tokens"] for source in parts["sources"]] == [32, 5]
    assert whole["tokens"] == parts["tokens"] == 37
    assert whole["loss"] == pytest.approx(parts["loss"], abs=ROUNDING)
    assert scores(cinch, "whole.txt --limit 2")["data"]["loss"] == pytest.approx(parts["sources"][0]["loss"])


def test_bytes_are_the_tokenizers_and_unknown_without_one(cinch):
    np.save("ids.npy", np.tile([0, 1, 2, 3], 20))
    cinch.train("model.vocab=4 data.train=ids.npy train.steps=1 output=ids")
    data = scores(cinch, "ids.npy", run="ids")["data"]
    assert (data["tokens"], data["bytes"], data["bits_per_byte"]) == (79, None, None)
    assert "--tokenizer" in cinch.refuse("eval ids nll.jsonl")

    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}, "merges": ["a b"]}
    added = [{"id": 3, "content": "<|endoftext|>"}]
    tokenizer = {"model": model, "pre_tokenizer": {"type": "ByteLevel"}, "added_tokens": added}
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    data = scores(cinch, "ids.npy --tokenizer tokenizer.json", run="ids")["data"]
    assert data["bytes"] == 20 * (1 + 1 + 2 + 0) - 1
    assert data["bits_per_byte"] == pytest.approx(data["loss"] * 79 / data["bytes"] / math.log(2))
    assert "cinch data prepare" in cinch.refuse("eval ids train.txt --tokenizer tokenizer.json")


def test_multiple_choice(cinch):
    [task] = scores(cinch, "choice.jsonl")["tasks"]
    examples = task["per_example"]
    pairs = []
    for question in QUESTIONS:
        context = question["prompt"].rstrip().encode()
        wholes = [f"{question['prompt']} {choice}".encode() for choice in question["choices"]]
        pairs += [within_context(context, whole[len(context) :]) for whole in wholes]
    found = [value for example in examples for value in example["log_likelihoods"]]
    assert found == pytest.approx(log_likelihoods(cinch, pairs), abs=SEQUENCE * ROUNDING)
    assert [example["answer"] for example in examples] == [0, 1, 1, 1, 1]
    assert [example["truncated"] for example in examples] == [False, True, False, True, False]
    assert (task["examples"], task["truncated"]) == (5, 2)

    for key, suffix in [(lambda _: 1, ""), (lambda choice: len(str(choice)), "_norm")]:
        right = []
        for question, example in zip(QUESTIONS, examples, strict=True):
            best = np.argmax(np.divide(example["log_likelihoods"], [key(choice) for choice in question["choices"]]))
            assert example[f"choice{suffix}"] == best
            right.append(int(best == example["answer"]))
        assert task[f"acc{suffix}"] == pytest.approx(statistics.mean(right))
        assert task[f"acc{suffix}_stderr"] == pytest.approx(statistics.stdev(right) / math.sqrt(5))


def test_a_choice_that_merges_into_the_prompt_is_scored_with_its_rivals_from_before_that_token(cinch):
    tokenizer = Tokenizer(models.BPE({"x": 0, "a": 1, "b": 2, "c": 3, "ab": 4}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save("tokenizer.json")
    Path("joined.yaml").write_text('{prompt: "{{q}}", choices: "{{c}}", answer: "0", delimiter: ""}')
    write_task("merging.jsonl", [{"q": "cxa", "c": ["b", "c"]}])
    write_task("apart.jsonl", [{"prompt": "cx", "target": target} for target in ("ab", "ac")])
    merging, apart = scores(cinch, "joined.yaml=merging.jsonl apart.jsonl --tokenizer tokenizer.json")["tasks"]
    wanted = [example["log_likelihood"] for example in apart["per_example"]]
    assert merging["per_example"][0]["log_likelihoods"] == pytest.approx(wanted, ROUNDING)


def test_targets_are_scored_whole_however_long(cinch):
    [task] = scores(cinch, "nll.jsonl")["tasks"]
    texts = [(record["prompt"].encode(), record["target"].encode()) for record in TARGETS]
    prompt, target = texts.pop()
    texts += [(prompt + target[:at], target[at : at + 8]) for at in (0, 8, 16)]
    first, second, *third = log_likelihoods(cinch, [within_context(*pair) for pair in texts])
    found = [example["log_likelihood"] for example in task["per_example"]]
    assert found == pytest.approx([first, second, sum(third)], abs=SEQUENCE * ROUNDING)
    assert (task["tokens"], task["truncated"]) == (6 + 3 + 24, 2)
    assert task["loss"] == pytest.approx(-sum(found) / task["tokens"])


def test_a_first_token_goes_before_prompts_and_stands_for_an_empty_one(cinch):
    write_task("marked.jsonl", [{"prompt": "\n", "target": "abc"}, {"prompt": "\nx", "target": "abc"}])
    write_task("bare.jsonl", [{"prompt": "", "target": "abc"}, {"prompt": "x", "target": "abc"}])
    marked = scores(cinch, "marked.jsonl")["tasks"][0]["per_example"]
    assert scores(cinch, "bare.jsonl --bos 10")["tasks"][0]["per_example"] == marked
    assert scores(cinch, "bare.jsonl data.eos=10")["tasks"][0]["per_example"][0] == pytest.approx(marked[0])
    assert_mentions(cinch.refuse("eval run bare.jsonl"), "bare.jsonl, line 1", "--bos")


PRESETS = {
    "humaneval": ({"prompt": "def f():\n", "canonical_solution": "  pass\n"}, "def f():\n", "  pass\n"),
    "mbpp": (
        {"text": "Add.", "test_list": ["t1", "t2", "t3"], "code": "x=1"},
        "You are an expert Python programmer, and here is your task: Add. Your code should pass these tests:\n\n"
        "t1\nt2\nt3\n[BEGIN]\n",
        "x=1\n",
    ),
    "sciq-nll": (
        {"question": "Why?", "correct_answer": "so", "support": "{{question}}"},
        "Question: Why?\nAnswer:",
        " so\nExplanation: {{question}}",
    ),
    "gsm8k": ({"question": "1+1?", "answer": " 2\n#### 2"}, "Question: 1+1?\nAnswer:", " 2\n#### 2"),
    "math500": ({"problem": "$x$", "solution": "\\boxed{1}"}, "Problem:\n$x$\n\nSolution:", " \\boxed{1}"),
}


def test_presets_and_formats_give_their_prompts(cinch):
    Path("own.yaml").write_text('extends: gsm8k\nprompt: "{{q.parts[1] | capitalize}}={{ n }}"\n')
    cases = PRESETS | {"own.yaml": ({"q": {"parts": [0, "aB"]}, "n": 1.5, "answer": "x"}, "Ab=1.5", " x")}
    for name, (record, _, _) in cases.items():
        write_task(f"{name}.jsonl", [record])
    write_task("plain.jsonl", [{"prompt": prompt, "target": target} for _, prompt, target in cases.values()])
    words = [f"--task {name}={name}.jsonl" for name in cases]
    plain, *tasks = scores(cinch, "plain.jsonl data.sequence=256", *words)["tasks"]
    for task, example in zip(tasks, plain["per_example"], strict=True):
        assert task["per_example"] == [pytest.approx(example | {"line": 1})], task["name"]


def test_gpqa_shows_its_choices_in_an_order_of_each_records_own(cinch):
    record = {"Question": "Why?\n", "Correct Answer": "w\n", "Explanation": "So."}
    write_task("gpqa.jsonl", [record | {f"Incorrect Answer {i}": text for i, text in enumerate("xyz", 1)}] * 6)
    prompt = "Question: Why?\nChoices:\nA. {}\nB. {}\nC. {}\nD. {}\nAnswer:"
    orders = itertools.permutations("wxyz")
    write_task("all.jsonl", [{"prompt": prompt.format(*order), "target": " w\nExplanation: So."} for order in orders])
    tasks = scores(cinch, "gpqa=gpqa.jsonl all.jsonl data.sequence=128")["tasks"]
    found, possible = ([example["log_likelihood"] for example in task["per_example"]] for task in tasks)
    distances = np.abs(np.subtract.outer(found, possible))
    assert distances.min(1).max() < SEQUENCE * ROUNDING
    assert len(set(distances.argmin(1))) > 3


@pytest.mark.parametrize(
    ("run", "ranks", "layout"),
    [
        ("run", 3, "parallel.pipeline=1 parallel.tensor=1 train.micro_batch=2"),
        ("run", 3, "'parallel.tensor=[2, 1]' parallel.schedule=v parallel.vocab=true"),
        ("moe", 4, "parallel.expert=2 parallel.pipeline=2 parallel.shard_optimizer=false"),
        ("moe", 3, "parallel.context=3"),
        ("run", 4, "parallel.context=2 parallel.tensor=2 parallel.sequence=true"),
        pytest.param("moe", 2, "device=emulated parallel.expert=2", marks=needs_emulator),
        pytest.param("run", 2, "device=emulated parallel.pipeline=2", marks=needs_emulator),
    ],
)
def test_any_layout_gives_the_same_scores(cinch, run, ranks, layout):
    np.save("ids.npy", letters(29)[:-3])
    words = "ids.npy choice.jsonl nll.jsonl"
    alone, spread = scores(cinch, words, run=run), scores(cinch, words, layout, run=run, ranks=ranks)
    assert numbers_in(spread) == pytest.approx(numbers_in(alone), rel=ROUNDING)


def test_fewer_sequences_than_replicas(cinch):
    words = "nll.jsonl --limit 1"
    alone, spread = scores(cinch, words, run="moe"), scores(cinch, words, "parallel.expert=3", run="moe", ranks=3)
    assert alone["tasks"][0]["examples"] == 1
    assert numbers_in(spread) == pytest.approx(numbers_in(alone), rel=ROUNDING)


@needs_emulator
def test_bf16_differs_by_its_rounding(cinch):
    loss = scores(cinch, "device=emulated train.precision=bf16")["data"]["loss"]
    assert 0 < abs(loss / metrics()[-1]["valid_loss"] - 1) < 2**-8


def test_logits_give_the_loss(cinch):
    loss = scores(cinch, "--limit 3 --logits logits.npy")["data"]["loss"]
    logits = np.load("logits.npy").astype(np.float64)
    assert logits.shape == (3, SEQUENCE, 256)
    chosen = logits.reshape(-1, 256)[np.arange(3 * SEQUENCE), HELD_OUT[1 : 3 * SEQUENCE + 1]]
    assert np.log(np.exp(logits).sum(-1)).mean() - chosen.mean() == pytest.approx(loss, abs=ROUNDING)
    assert "it exists" in cinch.refuse("eval run --logits logits.npy")


def test_the_table_shows_the_same_figures(cinch):
    words = "train.txt choice.jsonl nll.jsonl"
    found = scores(cinch, words)
    lines = {line.split()[-1]: line.split() for line in cinch.run("eval run", words).stdout.splitlines() if line}
    assert lines["train.txt"][:2] == ["320", f"{found['data']['loss']:.4f}"]
    assert lines["choice.jsonl"][:3] == ["5", "2", f"{found['tasks'][0]['acc']:.4f}"]
    assert lines["nll.jsonl"][2:4] == ["33", f"{found['tasks'][1]['loss']:.4f}"]


def test_tasks_as_people_save_them(cinch):
    clean = Path("nll.jsonl").read_text()
    Path("mes tâches=1.jsonl").write_bytes(("\ufeff" + clean.replace("\n", "\r\n \r\n").rstrip()).encode())
    Path("packed.jsonl.gz").write_bytes(gzip.compress(clean.encode()))
    tasks = scores(cinch, "nll.jsonl 'mes tâches=1.jsonl' packed.jsonl.gz")["tasks"]
    assert [task["loss"] for task in tasks] == pytest.approx([tasks[0]["loss"]] * 3, abs=ROUNDING)
    assert [example["line"] for example in tasks[1]["per_example"]] == [1, 3, 5]
    Path("wide.jsonl").write_text(clean, encoding="utf-16")
    assert_mentions(cinch.refuse("eval run wide.jsonl"), "wide.jsonl", "UTF-16")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "choices": ["b", "c"]', "not one whole JSON object"),
        (b'[{"prompt": "a"}]', "jq"),
        (b'{"prompt": "a", "options": ["b", "c"]}', "no field 'choices' (it has options, prompt)"),
        (b'{"prompt": null, "choices": ["b", "c"], "answer": 0}', "'prompt' holds null"),
        (b'{"prompt": "a", "choices": "b", "answer": 0}', "1 choice"),
        (b'{"prompt": "a", "choices": ["2", "c"], "answer": 2}', "answer '2' names none"),
        (b'{"prompt": "a", "choices": ["b", "c"], "answer": -1}', "answer '-1' names none"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        pytest.param(b'{"prompt":' * 100_000 + b"0" + b"}" * 100_000, "nests", id="deep"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(cinch, line, cause):
    Path("bad.jsonl").write_bytes(json.dumps(QUESTIONS[0]).encode() + b"\n\n" + line + b"\n")
    assert_mentions(cinch.refuse("eval run bad.jsonl"), "bad.jsonl, line 3", cause)


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("nowhere", ["nowhere"]),
        ("run missing.npy", ["missing.npy"]),
        ("run large.npy", ["large.npy", "id 300"]),
        ("run data.valid=null", ["no held-out data"]),
        ("run train.txt data.valid=train.txt", ["keep one"]),
        ("run model.layers=2", ["model.layers", "cannot be set"]),
        ("run paralel.tensor=2", ["did you mean parallel.tensor"]),
        ("run parallel.tensor=2", ["2 ranks"]),
        ("run parallel.memory=0.00001", ["parallel.memory allows"]),
        ("run empty.jsonl", ["empty.jsonl", "no records"]),
        ("run --task gsm9k=nll.jsonl", ["gsm9k", "gsm8k"]),
        ("run --task gsm8k=nll.jsonl", ["nll.jsonl, line 1", "no field 'question'"]),
        ("run --task open.yaml=nll.jsonl", ["open.yaml:1", "never closed"]),
        ("run nll.jsonl --bos 256", ["--bos", "model.vocab"]),
        ("run nll.jsonl --logits out.npy", ["token files"]),
    ],
)
def test_mistakes_are_refused(cinch, words, causes):
    np.save("large.npy", np.array([1, 2, 300]))
    Path("empty.jsonl").write_text("\n")
    Path("open.yaml").write_text('prompt: "{{prompt"\ntarget: "{{target}}"\n')
    assert_mentions(cinch.refuse("eval", words), *causes)


def test_a_job_refuses_once(cinch):
    write_task("bad.jsonl", [{"prompt": "a", "target": ""}])
    assert_mentions(cinch.refuse("eval run bad.jsonl", ranks=2), "bad.jsonl, line 1", "nothing to score")


def test_moved_data_and_a_corpus_get_a_way_out(cinch):
    Path("old.txt").write_bytes(Path("train.txt").read_bytes())
    cinch.train("model.vocab=600 data.valid=old.txt train.steps=1 output=named")
    cinch.train("data.train=old.txt data.split=0.2 train.steps=1 output=cut")
    cinch.run("eval named")
    Path("old.txt").rename("new.txt")
    assert_mentions(cinch.refuse("eval named"), "old.txt", "data.valid=PATH")
    assert_mentions(cinch.refuse("eval cut"), "old.txt", "data.train=PATH")
    cinch.run("eval cut data.train=new.txt")
    Path("corpus.jsonl").write_text('{"text": "words"}\n')
    assert "cinch data prepare" in cinch.refuse("eval cut corpus.jsonl")
