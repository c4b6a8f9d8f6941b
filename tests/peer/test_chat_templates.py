"""Published chat templates give the ids and targets of `apply_chat_template`, and docs/fine-tune.md works as written.

TRL's package has many models' templates, each beside a copy whose assistant's turns are marked. `transformers` finds
targets only in that copy, and cinch must find them in both.
"""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from trainers import ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from vocabularies import SAMPLES, converted, from_hub, read_pair, trained, unpacked

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = ["<|im_start|>", "<|im_end|>"]
# A tokenizer of each one's kind, and its special tokens, of which the first starts a text and the last ends a turn.
TEMPLATES = {
    "llama3_1": ("llama3", ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]),
    "qwen2_5": ("qwen", CHATML),
    "gemma3": ("llama3", ["<bos>", "<start_of_turn>", "<end_of_turn>"]),
    "phi4": ("llama3", ["<|im_sep|>", *CHATML]),
    "mistral_nemo": ("llama3", ["<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "</s>"]),
    "tinyllama": (None, ["<s>", "</s>"]),
}
WITH_TOOLS = {"llama3_1", "qwen2_5", "mistral_nemo"}
PARAMETERS = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}}
CALL = {"id": "123456789", "type": "function", "function": {"name": "add", "arguments": {"z": 1, "a": "<é>"}}}
TOOL_CHAT = {
    "messages": [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "123456789", "content": "2"},
        {"role": "assistant", "content": "Two."},
    ],
    "tools": [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}],
}


def chats(count=200):
    rng = np.random.default_rng(0)
    texts = [text for text in SAMPLES if text.strip()] + ["\n\n  Indented.\n", "assistant", "e\u0301 !"]
    records = []
    for index in range(count):
        roles = ["system"] * (index % 2) + ["user", "assistant"] * (1 + index % 4)
        records.append({"messages": [{"role": role, "content": texts[rng.integers(len(texts))]} for role in roles]})
    return records


def published(name):
    return (unpacked("trl==1.21.0") / "trl" / "chat_templates" / f"{name}.jinja").read_text()


def assert_as_transformers(cinch, folder, records, marked=None):
    """`marked` is the template's copy, if it has no marks itself. That may mark the white space after an end token."""
    Path("chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    cinch.run(f"data prepare chats.jsonl -t {folder} -o chats --overwrite")
    # AutoTokenizer would drop the step of SmolLM2's tokenizer.json that splits off digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    masks = np.fromfile("chats.mask", np.uint8).tolist()
    for record, ids in zip(records, read_pair("chats"), strict=True):
        given = {"conversation": record["messages"], "tools": record.get("tools")}
        assert ids == tokenizer.apply_chat_template(**given)["input_ids"]
        theirs = tokenizer.apply_chat_template(**given, chat_template=marked, return_assistant_tokens_mask=True)
        assert ids == theirs["input_ids"]
        expected, has_ended = [], False
        for id, flag in zip(ids, theirs["assistant_masks"], strict=True):
            is_after_the_end = has_ended and marked is not None and not tokenizer.decode(id).strip()
            expected.append(int(flag and not is_after_the_end))
            has_ended = id == tokenizer.eos_token_id or is_after_the_end
        assert any(expected)
        assert masks[: len(ids)] == expected, record
        del masks[: len(ids)]


def test_smollm2(cinch):
    assert_as_transformers(cinch, from_hub(SMOLLM2), chats(), published("smollm2_training"))


def test_smollm3_which_marks_its_turns(cinch):
    patterns = ["tokenizer*.json", "chat_template.jinja"]
    assert_as_transformers(cinch, snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=patterns), chats())


@pytest.mark.parametrize("name", TEMPLATES)
def test_other_published_templates(cinch, name):
    family, special = TEMPLATES[name]
    core = Tokenizer.from_str((trained(family) if family else converted()).to_str())
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=special[0], eos_token=special[-1])
    records = chats() + [TOOL_CHAT] * (name in WITH_TOOLS)
    marked = published(f"{name}_training")
    for template, copy in (published(name), marked), (marked, None):
        tokenizer.chat_template = template
        tokenizer.save_pretrained("hub")
        assert_as_transformers(cinch, "hub", records, copy)


def manual_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "fine-tune.md").read_text(), flags=re.DOTALL)
    return [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines()]


@torch.no_grad()
def test_the_manuals_fine_tuning(cinch, monkeypatch):
    monkeypatch.setattr("harness.TIMEOUT", 900)
    countries = ["Spain", "Italy", "Japan", "Peru", "Kenya"] * 10
    questions = [{"role": "user", "content": f"What is the capital of {country}?"} for country in countries]
    answer = {"role": "assistant", "content": "Ask an atlas."}
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": [one, answer]}) + "\n" for one in questions))
    small = "data.sequence=112 train.batch=1 train.steps=8 optimizer.lr=2e-4 optimizer.schedule.warmup=0"
    printed = {}
    for program, command, *words in manual_commands():
        if program == "hf":
            folder = snapshot_download(words[0], allow_patterns=["*.json", "model.safetensors"])
            Path(words[-1]).symlink_to(folder)
            continue
        more = {"train": small, "eval": "--json", "generate": "--json"}.get(command, "")
        printed.setdefault(command, []).append(cinch.run(command, shlex.join(words), more).stdout)
    before, after = (json.loads(text)["data"]["loss"] for text in printed["eval"])
    assert after < before / 10
    untuned, tuned = map(json.loads, printed["generate"])
    assert "Paris" in untuned["text"]
    assert (tuned["text"], tuned["stop"]) == (answer["content"], "eos")

    for folder, ours in (SMOLLM2.partition("/")[2], untuned), ("smol-tuned", tuned):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == ours["prompt_ids"]
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        written = model.generate(**inputs, max_new_tokens=256, do_sample=False)[0].tolist()
        assert written == [*ours["prompt_ids"], *ours["ids"], tokenizer.eos_token_id]
