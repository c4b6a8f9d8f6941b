"""Hugging Face folders, in and out, as far as they can be checked without PyTorch; tests/peer does the rest."""

import fcntl
import json
import resource
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import (
    assert_mentions,
    assert_same_bits,
    checkpoint,
    column,
    cut_short,
    read_safetensors,
    write_safetensors,
)

LLAMA = "model.widths=null model.kv_heads=1"
MUP = "model.scaling.kind=mup"
BASE = "model.scaling.base.width=8 model.scaling.base.layers=3 model.scaling.init_std=0.3"
EXPERTS = "'model.moe={experts: 3, top_k: 2, inner: 12}'"


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_config(**changes):
    Path("hub/config.json").write_text(json.dumps(read_json("hub/config.json") | changes))


def edit_weights(changes):
    tensors = read_safetensors("hub/model.safetensors") | changes
    write_safetensors("hub/model.safetensors", {name: value for name, value in tensors.items() if value is not None})


def write_hub(cinch, *overrides):
    cinch.train("train.steps=1", *overrides)
    cinch.run("export run hub")
    return read_safetensors("hub/model.safetensors")


def settings_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def write_tokenizer(cinch, *added):
    """Bytes and some added tokens, in the folder `words`."""
    cinch.train("train.steps=1 output=bytes")
    cinch.run("export bytes words")
    tokenizer = read_json("words/tokenizer.json")
    tokenizer["added_tokens"] = [{"id": 256 + index, "content": text} for index, text in enumerate(added)]
    Path("words/tokenizer.json").write_text(json.dumps(tokenizer))
    Path("words/tokenizer_config.json").unlink()


@pytest.mark.parametrize(
    ("overrides", "kind"),
    [
        (f"{LLAMA} {MUP}", "llama"),
        (f"{LLAMA} {MUP} model.tie_embeddings=true", "llama"),
        (f"{MUP} model.expand=project model.mlp_ratio=2.5", "cinch"),
        (f"{LLAMA} {BASE} model.scaling.kind=completep model.multipliers.logits=3", "llama"),
        (f"{BASE} model.scaling.kind=depth_mup model.multipliers.residual=3", "cinch"),
        ("model.kind=plain_mlp model.heads=null model.scaling.learning_rates=equivalence", "cinch"),
        (f"{LLAMA} 'model.residual={{kind: block_attnres, block: 3}}'", "cinch"),
        (f"{EXPERTS} 'model.widths={{quantum: 4}}' model.rope_theta=50 model.norm_eps=0.01", "cinch"),
    ],
)
def test_an_export_imports_and_has_the_runs_loss(cinch, overrides, kind):
    # Step 6 begins the second epoch, with the batch of step 1.
    cinch.train("data.shuffle=false checkpoint.every=5", overrides)
    cinch.run(f"export {checkpoint(5)} 'modèle 1/'")
    config = read_json("modèle 1/config.json")
    assert (config["model_type"], config["max_position_embeddings"]) == (kind, 16)
    assert Path("modèle 1/modeling_cinch.py").exists() == (kind == "cinch")
    assert "not carried over" not in cinch.run("import 'modèle 1' back").stderr
    Path("back").rename("moved")
    cinch.run("train moved/config.yaml data.train=train.txt data.shuffle=false train.steps=1 train.batch=4 threads=1")
    assert column("loss", "runs/back-continued")[0] == pytest.approx(column("loss")[5], abs=1e-6)


def test_a_folder_holds_the_repositorys_modelling_files_and_no_draft(cinch):
    write_hub(cinch)
    sources = (Path(__file__).resolve().parents[3] / "tools" / "convert" / "pytorch").glob("*.py")
    assert {path.name: path.read_text() for path in Path("hub").glob("*.py")} == {
        path.name: path.read_text() for path in sources
    }
    assert not [*Path().rglob("*.partial"), *Path("hub").glob(".*")]


def test_bf16_rounds_to_even_and_imports_at_its_size(cinch):
    weights = write_hub(cinch, LLAMA)
    norm = weights["model.norm.weight"].copy()
    norm[:2] = 1 + 2.0**-8, 1 + 3 * 2.0**-8
    edit_weights({"model.norm.weight": norm})
    cinch.run("import hub wide")
    cinch.run("export wide narrow --dtype bf16 --context 99")
    cinch.run("import narrow back")
    assert read_json("narrow/config.json")["torch_dtype"] == "bfloat16"
    assert settings_of("back")["data"]["sequence"] == 99
    assert Path("back/weights.safetensors").stat().st_size < 0.6 * Path("wide/weights.safetensors").stat().st_size
    rounded = cinch.weights("back")
    assert list(rounded["model.norm.weight"][:2]) == [1, 1 + 2.0**-6]
    np.testing.assert_allclose(rounded["lm_head.weight"], weights["lm_head.weight"], rtol=2.0**-8)


def test_a_named_tokenizer_must_fit_and_travels_on(cinch):
    write_tokenizer(cinch, "<|start|>", "<|end|>")
    cinch.train("train.steps=1 model.vocab=260 data.eos=257")
    assert_mentions(cinch.refuse("export bytes hub --tokenizer words"), "words", "258 ids", "model.vocab", "256")
    cinch.run("export run hub --tokenizer words")
    tokenizer = read_json("hub/tokenizer_config.json")
    assert (tokenizer["eos_token"], tokenizer["pad_token"], tokenizer["model_max_length"]) == ("<|end|>", "<|end|>", 16)
    generation = read_json("hub/generation_config.json")
    assert (generation["eos_token_id"], generation["suppress_tokens"]) == (257, [258, 259])
    cinch.run("import hub back")
    cinch.run("export back again")
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"):
        assert read_json(f"again/{name}") == read_json(f"hub/{name}")
    assert_same_bits(read_safetensors("again/model.safetensors"), read_safetensors("hub/model.safetensors"))


def test_weights_and_imported_models_in_the_wrong_place_get_the_way_out(cinch):
    cinch.train("train.steps=1")
    cinch.run("export run hub")
    assert_mentions(cinch.refuse("import hub/model.safetensors back"), "holds weights", "config.json")
    cinch.run("import hub back")
    message = cinch.refuse("train tiny.yaml output=new train.resume_from=back")
    assert_mentions(message, "an imported model", f"cinch train {Path.cwd()}/back/config.yaml")


def test_a_model_without_a_tokenizer_says_so(cinch):
    cinch.train("train.steps=1 model.vocab=1000")
    assert_mentions(cinch.run("export run hub").stderr, "no tokenizer", "--tokenizer")
    assert_mentions(cinch.run("import hub back").stderr, "no tokenizer.json")
    Path("hub/tokenizer.json").write_text('{"model": {"type": "Unigram"}}')
    assert_mentions(cinch.run("import hub other").stderr, "not carried over", "Unigram")


def test_shards_and_mixtrals_names_are_read(cinch):
    cinch.train("train.steps=1", LLAMA, EXPERTS)
    weights = cinch.weights()
    Path("hub").mkdir()
    shape = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 4, "intermediate_size": 12}
    parts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3, "router_jitter_noise": 0.1}
    Path("hub/config.json").write_text(json.dumps({"model_type": "mixtral"} | shape | parts, indent="\t"), "utf-8-sig")
    shards = {"first.safetensors": {}, "second.safetensors": {}}
    for index, (name, values) in enumerate(weights.items()):
        for ours, theirs in {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
            name = name.replace(ours, theirs)
        shards[list(shards)[index % 2]][name] = values
    for file, tensors in shards.items():
        write_safetensors(f"hub/{file}", tensors)
    index = {"metadata": {"total_size": 1}, "weight_map": {name: file for file in shards for name in shards[file]}}
    Path("hub/model.safetensors.index.json").write_text(json.dumps(index))
    assert_mentions(cinch.run("import hub back").stderr, "router_jitter_noise = 0.1")
    assert_same_bits(cinch.weights("back"), weights)
    assert settings_of("back")["model"]["rope_theta"] == 1e6

    Path("hub/second.safetensors").unlink()
    assert_mentions(cinch.refuse("import hub other"), "second.safetensors")
    for text, fragment in {
        '{"weight_map": {"a": "../tiny.yaml"}}': "beside it",
        '{"weight_map": {"a": 1}}': "damaged",
        '{"weight_map": {"a"': "damaged",
        "[" * 1000: "16 deep",
        "{}": "no shard",
    }.items():
        Path("hub/model.safetensors.index.json").write_text(text)
        assert_mentions(cinch.refuse("import hub other"), "index.json", fragment)


def test_newer_spellings_and_a_window_are_read(cinch):
    write_hub(cinch, LLAMA)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    edit_config(model_type="mistral", rope_theta=None, rope_parameters=rope, head_dim=8, sliding_window=8)
    edit_config(eos_token_id=[10, 13])
    log = cinch.run("import hub back").stderr
    assert "not carried over" not in log
    model, data = (settings_of("back")[section] for section in ("model", "data"))
    assert (model["rope_theta"], model["window"], data["sequence"], data["eos"]) == (500, 8, 16, 10)
    start = f"train tiny.yaml {LLAMA} model.rope_theta=500 output=own model.init_from=back/weights.safetensors"
    assert "model.window: was 8" in cinch.refuse(start)
    edit_config(sliding_window=None, max_position_embeddings=1 << 30)
    assert_mentions(cinch.run("import hub long").stderr, "max_position_embeddings", "one pass takes only")


def test_a_large_export_is_sharded(cinch):
    weights = write_hub(cinch)
    cinch.run("export run shards --shard-size 20kB")
    index = read_json("shards/model.safetensors.index.json")
    shards = {path.name: read_safetensors(path) for path in Path("shards").glob("*.safetensors")}
    assert sorted(shards) == [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    sizes = [sum(values.nbytes for values in tensors.values()) for tensors in shards.values()]
    assert max(sizes) <= 20_000 < index["metadata"]["total_size"] == sum(sizes)
    cinch.run("import shards back")
    assert_same_bits(cinch.weights("back"), weights)


def test_a_grown_model_stays_in_its_family(cinch):
    write_hub(
        cinch, LLAMA, "model.qk_norm=head 'model.window=[0, 0, 4, 4]' model.rope=linear model.rope_scaling.factor=2"
    )
    cinch.run("import hub back")
    cinch.run("train back/config.yaml data.train=train.txt train.steps=1 threads=1 output=tuned")
    cinch.run("grow tuned grown --append-layers last:1 --tokens 0")
    cinch.run("export grown out")
    before, after = read_json("hub/config.json"), read_json("out/config.json")
    assert before["model_type"] == "qwen3"
    assert after == before | {"num_hidden_layers": 5, "layer_types": [*before["layer_types"], "sliding_attention"]}


def test_an_export_in_format_2_still_opens(cinch):
    stored = Path(__file__).resolve().parents[2] / "data" / "export-2"
    assert read_json(stored / "config.json")["cinch"]["format"] == 2
    assert "score_scales" not in cinch.run(f"import '{stored}' back").stderr
    loss = json.loads(cinch.run("eval back train.txt --json").stdout)["data"]["loss"]
    assert loss == pytest.approx(read_json(stored / "expected.json")["loss"], abs=1e-6)


def test_a_tied_head_may_be_stored_if_it_is_the_embedding(cinch):
    weights = write_hub(cinch, LLAMA, "model.tie_embeddings=true")
    embedding = weights["model.embed_tokens.weight"]
    edit_weights({"lm_head.weight": embedding, "model.layers.0.self_attn.rotary_emb.inv_freq": embedding[0]})
    cinch.run("import hub back")
    assert_same_bits(cinch.weights("back"), weights)
    edit_weights({"lm_head.weight": 2 * embedding})
    assert_mentions(cinch.refuse("import hub other"), "tie_word_embeddings", "lm_head.weight")


def test_another_function_is_refused_by_name(cinch):
    write_hub(cinch, LLAMA)
    config = Path("hub/config.json").read_text()
    for changes, fragments in [
        ({"clip_qkv": 8, "hidden_act": "gelu"}, ["clip_qkv = 8", "hidden_act = gelu"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["rope_scaling", "dynamic"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["rope_parameters", "longrope"]),
        ({"rope_parameters": {"rope_type": "llama3"}}, ["does not give rope_parameters.factor"]),
        ({"mlp_only_layers": [0], "decoder_sparse_step": 2}, ["mlp_only_layers = 0", "decoder_sparse_step = 2"]),
        ({"layer_types": ["sliding_attention"] * 4}, ["layer_types.0 = sliding_attention", "full attention"]),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 4}, ["layer_types.0 = linear_attention"]),
        ({"model_type": "qwen2"}, ["no tensor model.layers.0.self_attn.q_proj.bias"]),
        ({"head_dim": 32}, ["q_proj.weight", "[64, 16]"]),
        ({"num_hidden_layers": 2**31 - 1}, ["model.layers"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"quantization_config": {"bits": 4}}, ["quantization_config"]),
        ({"auto_map": {"AutoModel": "own.Model"}}, ["auto_map", "code of its own"]),
        ({"model_type": "qwen2_moe"}, ["qwen2_moe", "a gate on its shared expert"]),
        ({"model_type": "bert"}, ["bert", "llama, mistral, mixtral"]),
        ({"model_type": "cinch", "cinch": {"format": 1000}}, ["newer cinch"]),
        ({"num_attention_heads": 0}, ["config.json", "model.heads"]),
        ({"vocab_size": 1 << 24}, ["model.embed_tokens.weight", "[256, 16]"]),
        ({"num_hidden_layers": 3}, ["model.layers.3."]),
        ({"num_hidden_layers": 5}, ["no tensor model.layers.4."]),
    ]:
        Path("hub/config.json").write_text(config)
        edit_config(**changes)
        assert_mentions(cinch.refuse("import hub back"), *fragments)


def test_unusable_weights_are_refused_and_leave_nothing(cinch):
    write_hub(cinch, LLAMA)
    for name in ("q_proj.bias", "k_norm.weight"):
        name = f"model.layers.1.self_attn.{name}"
        edit_weights({name: np.ones(16, np.float32)})
        assert_mentions(cinch.refuse("import hub back"), name, "describes another model")
        edit_weights({name: None})
    edit_weights({"model.norm.weight": np.full(16, np.nan, np.float32)})
    assert_mentions(cinch.refuse("import hub back"), "model.norm.weight", "NaN")
    cut_short("hub/model.safetensors")
    assert_mentions(cinch.refuse("import hub back"), "model.safetensors", "copy it again")
    Path("hub/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_mentions(cinch.refuse("import hub back"), "git lfs pull")
    Path("hub/model.safetensors").rename("hub/pytorch_model.bin")
    assert_mentions(cinch.refuse("import hub back"), "pickled", "save_pretrained")


def test_mistaken_commands_are_refused(cinch):
    write_hub(cinch)
    Path("notes.partial").mkdir()
    Path("notes.partial/mine.txt").touch()
    for command, fragments in {
        "export run hub": ["hub is not empty"],
        "export run notes": ["notes.partial", "in the way"],
        "export run missing/hub": ["no folder missing"],
        "export run model.gguf": [".safetensors", "new folder"],
        "export run out.safetensors --context 8": ["--context", "folder"],
        "export run out --shard-size 0": ["--shard-size"],
        "export run out --shard-size big": ["--shard-size"],
        "export run out --dtype fp8": ["fp8", "bf16"],
        "export run out --tokenizer missing.json": ["missing.json"],
        "export hub out": ["cinch import hub"],
        "import hub": ["cinch import hub FOLDER"],
        "import hub run": ["run is not empty"],
        "import hub train.txt": ["train.txt is a file"],
        "import hub/config.json out": ["name its folder"],
        "import run out": ["no config.json"],
        "import someone/model out": ["does not exist", "hf download"],
    }.items():
        assert_mentions(cinch.refuse(command), *fragments)


def test_a_folder_appears_whole_or_not_at_all(cinch):
    cinch.train("train.steps=1")
    limit = (4096, 4096)
    cinch.run("export run hub", status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert not list(Path().glob("hub*"))
    # The draft of an export that is running, and then of one that was killed.
    Path("hub.partial").mkdir()
    Path("hub.partial/stale").touch()
    with open("hub.partial/.cinch-draft", "w") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        assert_mentions(cinch.refuse("export run hub"), "another process")
    cinch.run("export run hub")
    assert list(Path().glob("hub*")) == [Path("hub")] and not Path("hub/stale").exists()
