"""`transformers` computes on an export what cinch does, and cinch on an import what `transformers` does."""

import copy
import json
import unicodedata

import numpy as np
import pytest
import torch
from hub import LOGIT_ERROR, NEW_TOKENS, SEQUENCE, assert_same_logits, cinch, greedy, load, sequences_of
from huggingface_hub import snapshot_download
from sentencepiece import SentencePieceProcessor
from trainers import DESIGNS, LOSS_ERROR, NORM_ERROR, ROOT, STAND_STILL, metric, randomise_routing, train_cinch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vocabularies import SAMPLES, SENTENCEPIECE, sentencepiece_model

PROMPTS = ["A", "The stream of café Ā", "Two\nlines"]

# The initial weights are large, so that attention is far from uniform. Training moves the norm weights too.
MUP = {"kind": "mup", "init_std": 0.4, "width_mult": 2, "embedding_mult": 3, "residual_mult": 0.6}
BOWTIE = {"vocab": 256, "width": 32, "layers": 4, "heads": 4, "widths": [48, 16, 40, 24], "scaling": MUP}
LLAMA = BOWTIE | {"widths": None, "kv_heads": 2, "rope_theta": 500, "norm_eps": 0.01}
MODELS = {
    "bowtie": BOWTIE,
    "zero": BOWTIE | {"expand": "zero", "kv_heads": 1, "rope_theta": 500, "norm_eps": 0.01},
    "project": BOWTIE | {"expand": "project", "tie_embeddings": True},
    "project_all": BOWTIE | {"expand": "project_all", "scaling": {"init_std": 0.2}},
    "moe": BOWTIE | {"widths": [48, 16, 24, 40], "moe": {"experts": 5, "top_k": 2, "inner": 20}},
    "llama": LLAMA,
    "llama_tied": LLAMA | {"tie_embeddings": True},
}
SLIDING = BOWTIE | {"scaling": {"kind": "sliding", "std_mult": {"input": 4}}, "tie_embeddings": True}
BASED = {"init_std": 0.4, "base": {"width": 16, "layers": 3}}
MLP = BOWTIE | {"heads": None, "bias": True}
MODELS |= {
    "llama_sliding": SLIDING | {"widths": None},
    "unequal": SLIDING | {"heads": [6, 2, 3, 1], "kv_heads": [2, 2, 1, 1], "head_size": 6, "mlp_inner": [9, 20, 5, 7]},
    "completep": BOWTIE | {"scaling": BASED | {"kind": "completep"}, "multipliers": {"residual": 2, "logits": 0.7}},
    "depth_mup": BOWTIE | {"scaling": BASED | {"kind": "depth_mup"}, "tie_embeddings": True},
    "ungated": BOWTIE | {"activation": "gelu", "bias": True, "heads": None, "head_size": 8},
    "residual_mlp": MLP | {"kind": "residual_mlp", "activation": "relu", "norm": False, "final_norm": False},
    "plain_mlp": MLP | {"kind": "plain_mlp", "activation": "silu", "scaling": None},
    "plain_skip": MLP | {"kind": "plain_mlp", "activation": "tanh", "scaling": None, "widths": None, "skip": 0.7},
}
# The options in a bowtie, and then at one width, where muP's multipliers are folded into the tensors of a family.
YARN = {"factor": 4, "original_length": 64, "beta_fast": 4}
MOE = {"experts": 5, "top_k": 2, "inner": 24}
MODELS |= {
    "options": BOWTIE
    | {"qk_norm": "head", "attention_bias": "qkvo", "window": [5, 0], "rope": ["yarn", "plain", "none", "linear"]}
    | {
        "rope_theta": [100, 900],
        "rope_scaling": YARN,
        "moe": MOE | {"shared": 2, "normalize": False, "bias_rate": 0.02},
    },
    "norms_after": BOWTIE
    | {"qk_norm": "projection", "norm_position": "after", "residual": "lns", "rope": "llama3", "kv_heads": 2}
    | {"rope_scaling": {"factor": 8, "original_length": 64}, "scaling": {"init_std": 0.2}}
    | {"multipliers": {"embedding": 2, "residual": 0.5, "attention": 1.5, "logits": 0.8}},
    "windowed_moda": LLAMA | {"residual": "moda", "window": 7, "qk_norm": "head", "attention_bias": "qkv"},
    "llama_biased": LLAMA | {"bias": True, "attention_bias": "qkvo", "head_size": 6},
    "mistral": LLAMA | {"window": 5},
    "mixtral": LLAMA | {"moe": MOE},
    "qwen2": LLAMA | {"attention_bias": "qkv", "window": [0, 5], "rope": "yarn", "rope_scaling": YARN},
    "qwen3": LLAMA | {"qk_norm": "head", "head_size": 12, "tie_embeddings": True},
    "qwen3_moe": LLAMA | {"qk_norm": "head", "moe": MOE | {"normalize": False}},
    "smollm3": LLAMA | {"rope": ["none", "plain"]},
    "olmo2": LLAMA | {"qk_norm": "projection", "norm_position": "after"},
    "olmoe": LLAMA | {"qk_norm": "projection", "moe": MOE},
}
MODELS["olmo3"] = MODELS["olmo2"] | {"window": [5, 0], "rope": ["plain", "yarn"], "rope_scaling": YARN}
FAMILIES = {name: name for name in "mistral mixtral qwen2 qwen3 qwen3_moe smollm3 olmo2 olmo3 olmoe".split()}  # noqa: SIM905
FAMILIES |= {name: "llama" for name in MODELS if "llama" in name}
# Each design twice: ending wider than the embedding, and with experts ending narrower. MoDA takes only one width.
for design in DESIGNS:
    widths = [[40] * 4, [24] * 4] if design == "moda" else [[24, 48, 16, 40], BOWTIE["widths"]]
    MODELS[design] = BOWTIE | {"residual": design, "widths": widths[0], "kv_heads": 2, "norm_eps": 0.01}
    MODELS[f"{design}_moe"] = MODELS["moe"] | {"residual": design, "widths": widths[1]}
MODELS["block_attnres"]["residual"] = {"kind": "block_attnres", "block": 3}
MODELS["block_attnres_moe"] |= {"layers": 6, "widths": [48, 16, 24, 40, 8, 24]}  # The default block is then 2.
MODELS["hc_moe"]["residual"] = {"kind": "hc", "sum_before_norm": True}


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    """A run, its export, and that as a model."""
    directory = tmp_path_factory.mktemp(request.param)
    config = {
        "model": MODELS[request.param],
        "data": {"train": "text.txt", "sequence": SEQUENCE},
        "train": {"steps": 4, "batch": 4},
        "optimizer": {"lr": 0.02},
    }
    (directory / "text.txt").write_bytes((ROOT / "README.md").read_bytes())
    (directory / "small.yaml").write_text(json.dumps(config))
    overrides = ["threads=1"]
    if "residual" in config["model"]:
        start = train_cinch(directory / "small.yaml", directory / "start", *STAND_STILL, *overrides)
        randomise_routing(start)
        overrides.append(f"model.init_from={start}")
    cinch("train", directory / "small.yaml", f"output={directory / 'run'}", *overrides)
    cinch("export", directory / "run", directory / "hub")
    model = load(directory / "hub", remote=request.param not in FAMILIES)
    assert model.config.model_type == FAMILIES.get(request.param, "cinch")
    return directory / "run", directory / "hub", model


def test_an_export_gives_our_logits(exported, tmp_path):
    run, _, model = exported
    assert model.config.max_position_embeddings == SEQUENCE
    assert_same_logits(run, model, tmp_path)


@torch.no_grad()
def test_padded_cached_generation_equals_plain_passes_and_ours(exported):
    run, hub, model = exported
    tokenizer = AutoTokenizer.from_pretrained(hub, trust_remote_code=True)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    assert batch.attention_mask[0, 0] == 0
    together = model.generate(**batch, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True, output_logits=True)
    if hasattr(model.config, "num_attention_heads"):
        assert together[-1].get_seq_length() == together.sequences.shape[1] - 1  # The cache.
    for row, prompt in enumerate(PROMPTS):
        ids = list(prompt.encode())
        assert batch.input_ids[row, -len(ids) :].tolist() == ids
        for logits in together.logits:
            alone = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
            torch.testing.assert_close(logits[row], alone, rtol=0, atol=LOGIT_ERROR)
            ids.append(int(alone.argmax()))
        assert together.sequences[row, -len(ids) :].tolist() == ids
        assert greedy(run, prompt) == ids[-NEW_TOKENS:]


def test_hidden_states_have_each_layers_width_and_end_in_what_the_head_reads(exported):
    _, _, model = exported
    if model.config.model_type != "cinch":
        pytest.skip("a family's are not ours")
    output = model(torch.tensor([[65, 66, 67]]), output_hidden_states=True)
    widths = [model.config.hidden_size, *model.config.cinch["widths"][:-1], model.lm_head.in_features]
    assert [tuple(state.shape) for state in output.hidden_states] == [(1, 3, width) for width in widths]
    read = model.lm_head(output.hidden_states[-1]) / model.model.settings.logit_divisor
    torch.testing.assert_close(read, output.logits)


def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(exported):
    model, ids = copy.deepcopy(exported[2]).train(), sequences_of(np.arange(2 * SEQUENCE + 1)).contiguous()

    def gradients():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x):
            loss = model(ids, labels=ids).loss
        return len(kept), torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    kept, plain = gradients()
    model.gradient_checkpointing_enable()
    fewer, recomputed = gradients()
    assert fewer < kept
    torch.testing.assert_close(recomputed, plain)


def test_a_model_saved_again_by_transformers_imports(exported, tmp_path):
    _, _, model = exported
    model.save_pretrained(tmp_path / "saved", max_shard_size="10KB")
    assert (tmp_path / "saved" / "model.safetensors.index.json").exists()
    cinch("import", tmp_path / "saved", tmp_path / "back")
    assert_same_logits(tmp_path / "back", model, tmp_path)


def test_a_bf16_export_holds_pytorchs_rounding_and_generates(exported, tmp_path):
    run, _, model = exported
    cinch("export", run, tmp_path / "narrow", "--dtype=bf16")
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path / "narrow", trust_remote_code=True)
    rounded = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
    torch.testing.assert_close(narrow.state_dict(), rounded, rtol=0, atol=0)
    assert narrow.generate(torch.tensor([[65, 66]]), max_new_tokens=3).shape == (1, 5)


@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_an_exported_sentencepiece_model_gives_its_ids(kind, tmp_path):
    (tmp_path / "own.model").write_bytes(sentencepiece_model(kind))
    np.save(tmp_path / "ids.npy", np.arange(SEQUENCE + 1, dtype=np.uint16))
    data = {"train": "ids.npy", "sequence": SEQUENCE, "tokenizer": "own.model", "bos": 1}
    config = {"model": LLAMA | {"vocab": 640}, "data": data, "train": {"steps": 1, "batch": 1}, "optimizer": {"lr": 0}}
    (tmp_path / "small.yaml").write_text(json.dumps(config))
    cinch("train", tmp_path / "small.yaml", f"output={tmp_path / 'run'}", "threads=1")
    cinch("export", tmp_path / "run", tmp_path / "hub")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hub")
    # Without the two cases in which, as the manual says, `transformers` departs from the library.
    texts = [text if kind == "llama" else unicodedata.normalize("NFC", text) for text in SAMPLES[:3]]
    texts += [] if kind == "unigram" else ["a <s> b"]
    model = SentencePieceProcessor(model_proto=sentencepiece_model(kind))
    assert (tokenizer(texts).input_ids, tokenizer.eos_token_id) == (model.encode(texts, add_bos=True), 2)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A real model's folder, its import, and a text."""
    patterns = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    hub = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    directory = tmp_path_factory.mktemp("pretrained")
    cinch("import", hub, directory / "model")
    (directory / "text.txt").write_text((ROOT / "docs" / "architecture.md").read_text()[:2500])
    return hub, directory / "model", directory / "text.txt"


@torch.no_grad()
def test_a_pretrained_model_scores_and_writes_the_same(pretrained, tmp_path):
    hub, imported, text = pretrained
    model, tokenizer = load(hub), AutoTokenizer.from_pretrained(hub)
    ids = tokenizer(text.read_text()).input_ids[: 4 * 128 + 1]
    np.save(tmp_path / "ids.npy", np.array(ids, np.int32))
    rows = sequences_of(ids, 128).contiguous()
    theirs = model(rows, labels=rows).loss.item()
    ours = json.loads(cinch("eval", imported, tmp_path / "ids.npy", "data.sequence=128", "--json"))["data"]["loss"]
    print(f"loss {ours:.7f}, and in transformers {theirs:.7f}")
    assert ours == pytest.approx(theirs, abs=LOSS_ERROR)

    prompt = "The capital of France is"
    written = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=NEW_TOKENS, do_sample=False)
    expected = written[0, len(tokenizer(prompt).input_ids) :].tolist()
    assert greedy(imported, prompt) == expected

    cinch("export", imported, tmp_path / "again", "--dtype=bf16")
    torch.testing.assert_close(load(tmp_path / "again").state_dict(), model.state_dict(), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "again")(text.read_text()).input_ids[: len(ids)] == ids


def test_a_pretrained_model_trains_on_in_any_layout(pretrained, tmp_path):
    hub, imported, text = pretrained
    np.save(tmp_path / "ids.npy", np.array(AutoTokenizer.from_pretrained(hub)(text.read_text()).input_ids, np.int32))
    # SGD, as Adam's first update is the gradient's sign, which rounding can flip.
    recipe = ["data.sequence=32", "train.steps=3", "train.batch=2", "optimizer={kind: sgd, lr: 0.1}", "threads=1"]
    for name, ranks, layout in [("alone", 1, []), ("spread", 6, ["parallel={pipeline: 2, tensor: 3}"])]:
        where = [f"data.train={tmp_path / 'ids.npy'}", f"output={tmp_path / name}"]
        cinch("train", imported / "config.yaml", *recipe, *layout, *where, ranks=ranks)
    losses = metric(tmp_path / "alone", "loss")
    print(losses, metric(tmp_path / "spread", "loss"))
    assert max(losses) < 8  # Untrained, it would be 10.8.
    assert metric(tmp_path / "spread", "loss") == pytest.approx(losses, abs=LOSS_ERROR)
    norms = metric(tmp_path / "alone", "grad_norm")
    assert metric(tmp_path / "spread", "grad_norm") == pytest.approx(norms, rel=NORM_ERROR)
