"""A token means the same in preparing, training, scoring, generating and the export."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import assert_mentions, assert_same_bits, column, read_safetensors, write_safetensors
from tokenizers import Tokenizer, decoders, models, processors
from vocabularies import END, byte_level, json_lines, read_pair

START, TURN, TEXT_END, TOOL = range(256, 260)
NAMES = ["<|start|>", "<|turn|>", END, "<|tool|>"]
WIDTH = 16
OWN = "model.vocab=260 data.tokenizer=hub train.steps=1"
TUNE = "data.sequence=8 train.steps=1 train.batch=2 optimizer.schedule.warmup=0 threads=1"
TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value))


def write_tokenizer(template=None, names=NAMES, **config):
    """Each byte's id is its value. `template` is the post-processor's."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(), decoders.ByteLevel()
    tokenizer.add_special_tokens(names)
    if template:
        special = [(name, 256 + i) for i, name in enumerate(names)]
        steps = [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=special)]
        tokenizer.post_processor = processors.Sequence(steps)
    write_json("hub/tokenizer_config.json", {"eos_token": "<|turn|>"} | config)
    tokenizer.save("hub/tokenizer.json")


def write_model(chain=None, experts=0, **config):
    """One random layer. With `chain`, a model that follows each of its ids by the next."""
    rng = np.random.default_rng(0)
    layer = [f"self_attn.{part}_proj" for part in "qkvo"]
    layer += [f"block_sparse_moe.experts.{e}.w{part}" for e in range(experts) for part in "123"]
    layer += [] if experts else [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (WIDTH, WIDTH) for name in layer}
    shapes |= {"model.layers.0.block_sparse_moe.gate": (experts, WIDTH)} if experts else {}
    shapes |= {"model.embed_tokens": (260, WIDTH), "lm_head": (260, WIDTH)}
    tensors = {name: rng.normal(0, 0 if chain else 0.4, shape) for name, shape in shapes.items()}
    for name in ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"):
        tensors[name] = np.ones(WIDTH)
    for place in range(len(chain or [0]) - 1):
        tensors["model.embed_tokens"][chain[place], place] = 1
        tensors["lm_head"][chain[place + 1], place] = 5
    shape = {"vocab_size": 260, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    rest = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
    write_json("hub/config.json", {"model_type": "llama"} | shape | rest | config)
    write_safetensors("hub/model.safetensors", {f"{k}.weight": v.astype(np.float32) for k, v in tensors.items()})


def prepare(cinch, texts, output="ids", flags=""):
    Path("texts.jsonl").write_bytes(json_lines(texts))
    cinch.run(f"data prepare texts.jsonl -t hub --overwrite -o {output}", flags)
    return read_pair(output)


def scores(cinch, *words):
    return json.loads(cinch.run("eval", *words, "threads=1 --json").stdout)


def generate(cinch, *words):
    return json.loads(cinch.run("generate", *words, "threads=1 --greedy --json").stdout)


def exported_ids(cinch, run, text="ab"):
    shutil.rmtree("out", ignore_errors=True)
    cinch.run("export", run, "out")
    return Tokenizer.from_file("out/tokenizer.json").encode(text).ids


def summed(cinch, *words):
    found = scores(cinch, *words)["data"]
    return found["loss"] * found["tokens"]


CHATS = ["hi<|turn|>hello", "why?<|turn|>so<|turn|>ah", "x<|turn|>y"]


@pytest.mark.parametrize("flags", ["", "--eos none"])
def test_a_record_sees_all_of_itself_and_nothing_of_the_others(cinch, flags):
    write_tokenizer()
    write_model()
    cinch.run("import hub model")
    records = prepare(cinch, CHATS, flags=flags)
    # Each record's last token still predicts the next one's first.
    for index, (record, after) in enumerate(zip(records, [*records[1:], []], strict=True)):
        np.save(f"alone{index}.npy", np.array(record + after[:1], np.uint16))
    apart = summed(cinch, "model alone0.npy alone1.npy alone2.npy")
    assert summed(cinch, "model ids data.documents=true") == pytest.approx(apart, abs=1e-4)
    for other in ("", "data.documents=true data.boundaries=eos"):
        assert summed(cinch, "model ids", other) != pytest.approx(apart, abs=1e-2)
    by_record = scores(cinch, "model ids data.valid_documents=true")["data"]["tokens"]
    assert by_record == sum(len(record) - 1 for record in records)

    length = sum(map(len, records)) - 1
    recipe = f"{TUNE} data.train=ids data.documents=true data.sequence={length} train.batch=1"
    cinch.run("train model/config.yaml output=run", recipe)
    assert column("loss")[0] * length == pytest.approx(apart, abs=1e-3)
    first, second = (generate(cinch, "run -n 8 -p", f"'{word}<|turn|>a'")["ids"] for word in ("question", "other one"))
    assert first != second


def test_a_run_keeps_its_rule_for_documents(cinch):
    write_tokenizer()
    prepare(cinch, CHATS * 4)
    recipe = f"{OWN} data.train=ids data.documents=true train.steps=3 model.scaling.init_std=0.5"
    cinch.train(recipe, "data.boundaries=eos output=cut")
    cinch.train(recipe, "data.boundaries=eos train.stop_after=1")
    assert_mentions(cinch.refuse("train tiny.yaml", recipe, "data.boundaries=index"), "data.boundaries: was eos")
    cinch.train(recipe)
    cinch.train(recipe, "output=whole train.stop_after=2")
    assert column("loss") == column("loss", "cut")
    assert column("loss", "whole")[0] != column("loss")[0]
    np.save("same.npy", np.concatenate(read_pair("ids")))
    assert_mentions(cinch.refuse("train tiny.yaml", recipe, "output=whole data.train=same.npy"), "index", ".idx")


def test_chats_without_an_index_are_not_cut_at_their_turns(cinch):
    write_tokenizer(chat_template=TEMPLATE)
    np.save("flat.npy", np.concatenate(prepare(cinch, CHATS * 4)))
    recipe = f"{OWN} data.train=flat.npy data.documents=true"
    assert_mentions(cinch.refuse("train tiny.yaml", recipe), "flat.npy", "<|turn|>", "cinch data prepare")
    cinch.train(recipe, f"data.eos={TEXT_END}")
    cinch.train(recipe, "data.boundaries=eos output=cut")


def test_one_file_of_many_texts_and_packed_sequences_end_at_their_marks(cinch):
    write_tokenizer("<|start|> $A", eos_token=END)
    write_model()
    cinch.run("import hub model")
    Path("stories.txt").write_text(f"ab{END}c{END}")
    cinch.run("data prepare stories.txt -t hub -o stories")
    assert read_pair("stories") == [[START, 97, 98, TEXT_END], [START, 99, TEXT_END, TEXT_END]]

    ids = np.array([TEXT_END if at % 7 == 6 else 65 + at for at in range(40)], "<u2")
    ids.tofile("packed.bin")
    np.save("flat.npy", ids)
    index = [np.full(4, 10, "<i4"), 20 * np.arange(4, dtype="<i8"), np.arange(5, dtype="<i8")]
    Path("packed.idx").write_bytes(b"".join([b"MMIDIDX\0\0", struct.pack("<QBQQ", 1, 8, 4, 5), *index]))
    assert summed(cinch, "model packed data.documents=true") == summed(cinch, "model flat.npy data.documents=true")
    index[2][1] = 99
    Path("packed.idx").write_bytes(b"".join([b"MMIDIDX\0\0", struct.pack("<QBQQ", 1, 8, 4, 5), *index]))
    assert_mentions(cinch.run("eval model packed data.documents=true", status=2).stderr, "packed.idx", "copy it again")


@pytest.mark.parametrize(
    ("template", "config"),
    [("<|start|> $A", {}), ("<|start|> $A <|turn|>", {}), (None, {"bos_token": "<|start|>", "add_bos_token": True})],
)
def test_a_start_token_comes_once_before_every_text(cinch, template, config):
    write_tokenizer(template, **config)
    assert prepare(cinch, ["ab", "<|start|>c"] * 9)[:2] == [[START, 97, 98, TURN], [START, 99, TURN]]
    cinch.train(OWN, "data.train=ids")
    Path("ids.bin").unlink()
    cinch.run("reshard run moved")
    for prompt in ("ab", "'<|start|>ab'"):
        assert generate(cinch, "moved -n 1 -p", prompt)["prompt_ids"] == [START, 97, 98]
    assert exported_ids(cinch, "moved") == [START, 97, 98]
    assert read_json("out/generation_config.json")["bos_token_id"] == START

    write_json("task.jsonl", {"prompt": "ab", "target": "c"})
    nll = [
        scores(cinch, "run task.jsonl", more)["tasks"][0]["loss"] for more in ("", f"--bos {START}", "data.bos=none")
    ]
    assert nll[0] == nll[1] != nll[2]
    write_json("chat.jsonl", {"prompt": "a", "completion": "b"})
    cinch.run("data prepare chat.jsonl --prompt-field prompt -t hub -o chat")
    assert (read_pair("chat"), Path("chat.mask").read_bytes()) == ([[START, 97, 98, TURN]], b"\0\0\1\1")


@pytest.mark.parametrize(("flags", "wanted"), [("", [START, 97, 98]), ("--bos none", [97, 98])])
@pytest.mark.parametrize("names_tokenizer", [True, False])
def test_the_training_data_decides_on_the_start_token(cinch, flags, wanted, names_tokenizer):
    write_tokenizer("<|start|> $A")
    prepare(cinch, ["some text"] * 9, flags=flags)
    cinch.train(OWN, "data.train=ids", "" if names_tokenizer else "data.tokenizer=bytes")
    assert generate(cinch, "run -n 1 -p ab --tokenizer hub")["prompt_ids"] == wanted
    assert exported_ids(cinch, "run --tokenizer hub") == wanted


def test_an_imported_model_keeps_its_start_token(cinch):
    write_tokenizer("<|start|> $A")
    write_model()
    cinch.run("import hub model")
    np.save("plain.npy", np.arange(40, 90))
    cinch.run("train model/config.yaml data.train=plain.npy output=run", TUNE)
    for run in ("model", "run"):
        assert generate(cinch, run, "-n 1 -p ab")["prompt_ids"] == exported_ids(cinch, run) == [START, 97, 98]


@pytest.mark.parametrize("end", [TURN, TEXT_END, TOOL])
def test_every_end_token_stops_generation(cinch, end):
    write_tokenizer()
    write_model([97, 98, end, 99], eos_token_id=TEXT_END)
    write_json("hub/generation_config.json", {"eos_token_id": [TOOL]})
    cinch.run("import hub model")
    assert (
        prepare(cinch, ["some text"] * 9)[0][-1] == yaml.safe_load(Path("model/config.yaml").read_text())["data"]["eos"]
    )
    cinch.run("train model/config.yaml data.train=ids output=run", TUNE)
    cinch.run("export run out")
    assert sorted(read_json("out/generation_config.json")["eos_token_id"]) == [TURN, TEXT_END, TOOL]
    shutil.rmtree("model")
    sample = generate(cinch, "run -n 5 -p a")
    assert (sample["text"], sample["stop"]) == ("b", "eos")


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {"1000": {"content": "<b>"}, "260": {"content": "<a>"}}}},
        {"tokenizer_config": {"additional_special_tokens": ["<a>", {"content": "<b>"}]}},
        {"tokenizer_config": {"extra_special_tokens": {"first": "<a>"}, "pad_token": "<a>"}, "added_tokens": {}}
        | {"special_tokens_map": {"additional_special_tokens": ["<b>"]}},
        {"added_tokens": {"<b>": 261, "<a>": 260}},
    ],
)
def test_tokens_that_only_the_side_files_declare_are_whole(cinch, files):
    write_tokenizer(**files.get("tokenizer_config", {}))
    for name in files.keys() - {"tokenizer_config"}:
        write_json(f"hub/{name}.json", files[name])
    assert prepare(cinch, ["x<a>y<b>"] * 9)[0] == [120, 260, 121, 261, TURN]
    cinch.train(OWN, "data.train=ids model.vocab=262")
    cinch.run("export run out")
    shutil.rmtree("hub")
    Path("out").rename("hub")
    assert prepare(cinch, ["x<a>y<b>"])[0] == [120, 260, 121, 261, TURN]
    assert generate(cinch, "run -n 1 -p '<b>'")["prompt_ids"] == [261]


def test_special_tokens_have_no_bytes(cinch):
    write_tokenizer("<|start|> $A")
    write_model()
    cinch.run("import hub model")
    prepare(cinch, ["four<|tool|>", "é<|turn|>"])
    write_json("task.jsonl", {"prompt": "a", "target": "yes<|turn|>"})
    found = scores(cinch, "model ids task.jsonl")
    assert (found["data"]["bytes"], found["tasks"][0]["bytes"]) == (6, 3)


def write_rich_hub(**config):
    more = {
        "tokenizer_class": "GPT2Tokenizer",
        "padding_side": "right",
        "model_max_length": 50,
        "pad_token": "<|tool|>",
    }
    write_tokenizer("<|start|> $A", chat_template=[{"name": "default", "template": TEMPLATE}], **more)
    write_model(bos_token_id=START, eos_token_id=TURN, pad_token_id=TOOL, attention_dropout=0.1, own=[1], **config)
    write_json(
        "hub/generation_config.json",
        {"do_sample": True, "top_p": 0.9, "bos_token_id": START, "eos_token_id": [TOOL, TURN]},
    )
    write_json("hub/special_tokens_map.json", {"additional_special_tokens": ["<|tool|>"]})
    write_json("hub/chat_template.jinja", TEMPLATE)
    write_json("hub/additional_chat_templates/tools.jinja", TEMPLATE)


def assert_nothing_is_lost(folder):
    for path in Path("hub").rglob("*.j*"):
        copy = folder / path.relative_to("hub")
        if path.name in ("config.json", "generation_config.json"):
            assert read_json(path).items() <= read_json(copy).items()
        else:
            assert copy.read_bytes() == path.read_bytes(), path


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "head_dim": 8},
        {"model_type": "mistral", "sliding_window": 32},
        {"model_type": "mixtral", "experts": 3, "num_local_experts": 3, "router_aux_loss_coef": 0.02},
    ],
)
def test_import_and_export_lose_nothing(cinch, config):
    write_rich_hub(**config)
    cinch.run("import hub model")
    cinch.run("export model same")
    assert_nothing_is_lost(Path("same"))
    assert_same_bits(read_safetensors("same/model.safetensors"), read_safetensors("hub/model.safetensors"))
    prepare(cinch, CHATS * 4)
    cinch.run("train model/config.yaml data.train=ids output=run", TUNE)
    shutil.rmtree("model")
    cinch.run("train run/config.yaml train.resume_from=run output=branch train.steps=2")
    shutil.rmtree("run")
    cinch.run("reshard branch last")
    cinch.run("export last tuned")
    assert_nothing_is_lost(Path("tuned"))


def test_a_tokenizer_that_cinch_cannot_read_comes_back(cinch):
    write_rich_hub()
    write_json("hub/tokenizer.json", {"model": {"type": "Unigram"}})
    Path("hub/tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15")
    cinch.run("import hub model")
    np.save("plain.npy", np.arange(40, 90))
    cinch.run("train model/config.yaml data.train=plain.npy output=run", TUNE)
    cinch.run("export run out")
    assert_nothing_is_lost(Path("out"))
    assert Path("out/tokenizer.model").read_bytes() == Path("hub/tokenizer.model").read_bytes()


@pytest.mark.parametrize(
    "start",
    [
        "model/config.yaml",
        "model/config.yaml data.context=null",
        "model/config.yaml data.context=null model.init_from=hub/model.safetensors",
    ],
)
def test_tuning_on_short_sequences_keeps_the_context(cinch, start):
    write_rich_hub()
    cinch.run("import hub model")
    prepare(cinch, CHATS * 4)
    cinch.run("train", start, TUNE, "data.train=ids data.split=0.2 optimizer.lr=0 output=run")
    assert scores(cinch, "run ids.bin")["data"] == scores(cinch, "model ids.bin")["data"]
    assert scores(cinch, "run")["data"]["loss"] == pytest.approx(column("valid_loss")[0], abs=1e-5)
    assert scores(cinch, "run ids.bin data.sequence=8")["context"] == 8
    prompt = "-n 6 -p 'a prompt that is much longer than eight tokens'"
    tuned, original = (generate(cinch, run, prompt) for run in ("run", "model"))
    assert (tuned["ids"], tuned["cache_tokens"]) == (original["ids"], original["cache_tokens"])
    cinch.run("export run out")
    assert_nothing_is_lost(Path("out"))


def test_weights_alone_carry_the_context_and_the_start_token(cinch):
    write_tokenizer("<|start|> $A")
    prepare(cinch, ["some text"] * 9)
    cinch.train(OWN, "data.train=ids")
    cinch.run("export run start.safetensors")
    prepare(cinch, ["other text"] * 9, "bare", "--bos none")
    cinch.train(OWN, "data.train=bare data.sequence=8 model.init_from=start.safetensors output=tuned")
    assert exported_ids(cinch, "tuned") == [START, 97, 98]
    assert read_json("out/config.json")["max_position_embeddings"] == 16


def test_a_branch_keeps_the_longer_context(cinch):
    cinch.train("train.steps=1")
    for sequence, context in ((8, 16), (32, 32)):
        cinch.train(f"train.resume_from=run train.steps=2 data.sequence={sequence} output=branch{sequence}")
        cinch.train(f"train.resume_from=run train.steps=3 data.sequence={sequence} output=branch{sequence}")
        cinch.run(f"export branch{sequence} out{sequence}")
        assert read_json(f"out{sequence}/config.json")["max_position_embeddings"] == context
