"""Chats as `messages`. tests/peer/test_chat_templates.py compares published templates with `transformers`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import BINARY, assert_mentions
from tokenizers import Tokenizer, decoders, models, normalizers
from vocabularies import byte_level, converted, from_hub, read_pair

SPECIAL = ["<s>", "</s>", "<turn>", "<end>", "<call>"]
PROMPT = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
TURNS = "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>/{% endfor %}" + PROMPT


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def write_tokenizer(template=TURNS, tokenizer=None):
    """By default, with a token for each byte. `template` may also be a list of named ones."""
    if tokenizer is None:
        alphabet = sorted(byte_level().alphabet())
        tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    Path("hub").mkdir(exist_ok=True)
    tokenizer.save("hub/tokenizer.json")
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    Path("hub/tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def write_records(*records):
    Path("chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def prepared(cinch, *flags, folder="hub"):
    """Each chat's ids and mask."""
    cinch.run(f"data prepare chats.jsonl -t {folder} -o chats --overwrite", *flags)
    ids = read_pair("chats")
    return list(zip(ids, np.split(np.fromfile("chats.mask", np.uint8), np.cumsum([len(i) for i in ids])), strict=False))


def shown(tokenizer, ids, mask):
    """The text, with each run of targets in brackets."""
    cuts = np.flatnonzero(np.diff([0, *mask, 0]))
    pieces = [tokenizer.decode(part.tolist(), skip_special_tokens=False) for part in np.split(np.array(ids), cuts)]
    return "".join(f"[{piece}]" if index % 2 else piece for index, piece in enumerate(pieces))


def test_smollm2s_own_template(cinch):
    folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    write_records(chat("Hi", "Hello, café!", "And?", "No more."))
    expected = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[Hello, café!<|im_end|>]\n"
        "<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n[No more.<|im_end|>]\n"
    )
    ((ids, mask),) = prepared(cinch, folder=folder)
    assert ids == tokenizer.encode(expected.replace("[", "").replace("]", "")).ids
    assert shown(tokenizer, ids, mask) == expected


CASES = {
    "what a message only spells, and what is normalized": (
        TURNS,
        chat("<turn>assistant: e\u0301e\u0301", "a<end>b", "user", ""),
        "<s><turn>user:<turn>assistant: éé<end>/<turn>assistant:[a<end>b<end>]/<turn>user:user<end>/"
        "<turn>assistant:[<end>]/",
    ),
    "marked by the template": (
        "{% macro say(m) %}{{ m.role[0] }}{% generation %}{{ m.content }}!{% endgeneration %}{% endmacro %}"
        "{% for m in messages %}{{ say(m) if m.role == 'assistant' else m.content }}{% endfor %}",
        chat("q", "q", "r", "s"),
        "qa[q!]ra[s!]",
    ),
    "no header, and the system's message moves": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}({{ messages[0].content if loop.last else '' }}"
        "{{ m.content }}){% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
        {"messages": [{"role": "system", "content": "S"}, *chat("q", " a ", "r", "b")["messages"]]},
        "(q)[a</s>](r)[b</s>]",
    ),
    "history loses its reasoning": (
        "{% for m in messages %}<turn>{{ m.role }}:{{ m.content if loop.last else m.content.split('|')[-1] }}<end>"
        "{% endfor %}" + PROMPT,
        chat("q", "hm|a", "r", "oh|b"),
        "<turn>user:q<end><turn>assistant:[a<end>]<turn>user:r<end><turn>assistant:[oh|b<end>]",
    ),
    "no special token": (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}",
        chat("q", "a", "r", "b"),
        "u: q;a:[ a;]u: r;a:[ b;]",
    ),
    "tools keep the order of their keys, and a tool's answer is no target": (
        [
            {"name": "default", "template": TURNS},
            {
                "name": "tool_use",
                "template": "{{ tools | tojson }}{{ mood }}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
                "{{ m.tool_calls[0] | tojson + '<call>' if m.tool_calls else '<end>' }}{% endfor %}" + PROMPT,
            },
        ],
        {
            "messages": [
                {"role": "user", "content": "q", "tool_calls": None},
                {"role": "assistant", "content": None, "tool_calls": [{"z": "<é>", "a": 1}]},
                {"role": "tool", "content": "t"},
            ],
            "tools": [{"z": 1, "a": 2}],
            "chat_template_kwargs": '{"mood": "calm"}',
        },
        '[{"z": 1, "a": 2}]calm<turn>user:q<end><turn>assistant:[{"z": "<é>", "a": 1}<call>]<turn>tool:t<end>',
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_assistants_turns_are_targets(cinch, case):
    template, record, expected = CASES[case]
    tokenizer = write_tokenizer(template)
    write_records(record)
    assert [shown(tokenizer, *one) for one in prepared(cinch)] == [expected]


def test_targets_are_found_where_the_tokenizer_adds_spaces(cinch):
    tokenizer = write_tokenizer(tokenizer=converted())
    write_records(chat("one", "7", "two", "7"))
    ((ids, mask),) = prepared(cinch)
    assert [tokenizer.id_to_token(id) for id in np.array(ids)[mask == 1]] == ["7", "<end>", "7", "<end>"]


def test_threads_change_no_byte_and_chats_without_an_answer_are_counted(cinch):
    write_tokenizer()
    write_records(*(chat(f"{i}" * 300, *[f"{-i}"] * (i % 5 > 0)) for i in range(1000)))
    logs = [cinch.run(f"data prepare chats.jsonl -t hub -o t{n} --threads {n} --split 0.1") for n in (1, 3)]
    for suffix in ".bin", ".idx", ".mask", "-valid.bin", "-valid.mask":
        assert Path(f"t1{suffix}").read_bytes() == Path(f"t3{suffix}").read_bytes()
    assert (len(read_pair("t1")), len(read_pair("t1-valid"))) == (720, 80)
    assert "left out 200 records with no turn of the assistant" in logs[0].stderr
    longest = max(map(len, read_pair("t1") + read_pair("t1-valid")))
    assert_mentions(logs[0].stdout, f"data.sequence must be at least {longest - 1:,}", "data.documents=true")


def test_ranks_share_the_chats_and_change_no_byte(cinch):
    write_tokenizer()
    write_records(*(chat(f"{i}" * 1000, f"{-i}") for i in range(1000)))
    cinch.run("data prepare chats.jsonl -t hub -o alone")
    cinch.run("data prepare chats.jsonl -t hub -o shared", ranks=2)
    for suffix in ".bin", ".idx", ".mask":
        assert Path(f"alone{suffix}").read_bytes() == Path(f"shared{suffix}").read_bytes()


@pytest.mark.skipif(not Path(BINARY).resolve().with_name("libcinch_parquet.so").exists(), reason="built without Arrow")
def test_parquet_gives_what_json_lines_do(cinch):
    write_tokenizer(TURNS + "{{ messages | tojson }}")
    records = [chat("q", "é"), chat("r", "b")]
    records[0]["messages"][0]["name"] = "Ann"
    write_records(*records)
    cinch.run("data prepare chats.jsonl -t hub -o lines")
    lists = [record["messages"] for record in records]
    kind = pa.list_(pa.struct([(key, pa.string()) for key in ("role", "content", "name")]))
    for column in pa.array([*lists, None], kind), [json.dumps(one) for one in lists]:
        pq.write_table(pa.table({"messages": column}), "chats.parquet")
        cinch.run("data prepare chats.parquet -t hub -o table --overwrite")
        assert read_pair("table") == read_pair("lines")


def test_parquet_adds_no_arguments_to_a_call_and_any_column_may_hold_the_chats(cinch):
    write_tokenizer(TURNS + "{{ messages | tojson }}")
    records = [chat("q", "a"), chat("r", "b")]
    for record, arguments in zip(records, [{"city": "Rome"}, {"ticker": "X"}], strict=True):
        record["messages"][1]["tool_calls"] = [{"function": {"name": "look_up", "arguments": arguments}}]
    write_records(*records)
    cinch.run("data prepare chats.jsonl -t hub -o lines")
    pq.write_table(pa.table({"chosen": [record["messages"] for record in records]}), "chats.parquet")
    cinch.run("data prepare chats.parquet --field chosen -t hub -o table")
    assert read_pair("table") == read_pair("lines")
    write_tokenizer()
    assert_mentions(cinch.refuse("data prepare chats.jsonl -t hub -o mute"), "line 1", "the call of 'look_up'")


def test_records_with_text_too_and_pipes_need_the_field(cinch):
    tokenizer = write_tokenizer()
    write_records(chat("q", "a") | {"text": "plain"})
    assert "--field messages" in cinch.run("data prepare chats.jsonl -t hub -o text").stderr
    assert tokenizer.decode(read_pair("text")[0]) == "plain"
    ((ids, mask),) = prepared(cinch, "--field messages")
    assert shown(tokenizer, ids, mask).endswith("[a<end>]/")
    with subprocess.Popen(["cat", "chats.jsonl"], stdout=subprocess.PIPE) as source:
        cinch.run("data prepare /dev/stdin --format jsonl --field messages -t hub -o piped", stdin=source.stdout)
    assert read_pair("piped") == [ids]
    assert_mentions(cinch.refuse("data prepare chats.jsonl --field messages -t hub -o other --eos 0"), "--eos", "chats")


def test_bad_chats_and_templates_are_named(cinch):
    good, command = chat("q", "a"), "data prepare chats.jsonl -t hub -o chats"
    for template, record, *fragments in [
        (TURNS, {"messages": [{"from": "human", "value": "q"}]}, "chats.jsonl, line 2", 'message 1 has no "role"'),
        (TURNS, chat("q", 5), "line 2", 'message 2 has no text as its "content"'),
        (TURNS, {"messages": [{"role": "Assistant ", "content": "a"}]}, "line 2", 'write "assistant"'),
        (TURNS, {"text": "q"}, "line 2", "no list of messages"),
        (TURNS + "{{ raise_exception('Too long!') if messages[2] }}", chat(*"qaqa"), "line 2", "Too long!"),
        ("{{ ''.__class__.__mro__ }}", good, "line 1", "SecurityError"),
        ("{{ messages.clear() }}", good, "line 1", "SecurityError"),
        ("{{ messages[0].content }}", good, "line 1", "{% generation %}"),
        ("\n{% if %}", good, "fails in its line 2", "files of hub"),
        (None, good, "hub has no chat template", "chat_template.jinja"),
    ]:
        write_tokenizer(template)
        write_records(good, record)
        assert_mentions(cinch.refuse(command), *fragments)


def test_a_missing_python_or_jinja_is_named_and_no_module_comes_from_the_working_directory(cinch):
    write_tokenizer()
    write_records(chat("q", "a"))
    command = "data prepare chats.jsonl -t hub -o chats"
    for name in "jinja2.py", "json.py":
        Path(name).write_text("raise SystemExit(1)")
    Path("bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    Path("bare").chmod(0o755)
    working = cinch.environment
    for python, fragment in ("./gone", "cannot start ./gone"), ("true", "does not run"), ("./bare", "pip install"):
        cinch.environment = working | {"CINCH_PYTHON": python, "PYTHONDONTWRITEBYTECODE": "1"}
        assert_mentions(cinch.refuse(command), fragment, "CINCH_PYTHON")
    cinch.environment = working
    cinch.run(command)


def test_a_tuned_model_answers_by_the_template_that_its_run_and_export_keep(cinch):
    tokenizer = write_tokenizer(None)
    Path("hub/chat_template.jinja").write_text(TURNS)
    write_records(*[chat("a", "yes"), chat("b", "no")] * 4)
    settings = json.loads(cinch.run("data prepare chats.jsonl -t hub -o chats --json").stdout)["settings"]
    cinch.train(*settings, "model.widths=null model.width=32 model.layers=2 data.sequence=32 train.steps=150")
    Path("hub").rename("gone")
    assert cinch.run("generate run --chat --greedy -p a").stdout == "yes\n"

    cinch.run("export run exported")
    assert Path("exported/chat_template.jinja").read_text() == TURNS
    stops = json.loads(Path("exported/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.token_to_id("<end>") in stops
    cinch.run("import exported again")
    write_records({"prompt": "a"}, chat("b"))
    lines = cinch.run("generate again --chat --greedy --prompts chats.jsonl").stdout.splitlines()
    assert [(line["text"], line["stop"]) for line in map(json.loads, lines)] == [("yes", "eos"), ("no", "eos")]
    answer = json.loads(cinch.run("generate again --chat --system S -p a -n 1 --json").stdout)
    assert answer["prompt"] == "<s><turn>system:S<end>/<turn>user:a<end>/<turn>assistant:"
    assert answer["prompt_ids"] == tokenizer.encode(answer["prompt"]).ids
    assert_mentions(cinch.refuse("generate again --chat --system S --prompts chats.jsonl"), "line 2", "--system")
