"""A tiny random model of each family of `transformers`, through import, training, generation and export.

Each comes with config.json as `transformers` writes it, and as models were published. By default the two forms
alternate, and only some models train on several ranks; CINCH_ALL_FAMILIES=1 takes everything.
"""

import json
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hub import NEW_TOKENS, SEQUENCE, assert_same_logits, cinch, greedy, load, sequences_of
from trainers import LOSS_ERROR, NORM_ERROR, metric
from transformers import AutoConfig, AutoModelForCausalLM

EVERYTHING = os.environ.get("CINCH_ALL_FAMILIES") == "1"
GRADIENT_ERROR = 1e-4  # Relative to the tensor's norm.
BATCH = 4

# The weights are large, so that attention is far from uniform.
SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.2}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
SCALED = {"rope_theta": 200.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn", "beta_fast": 3.0}
LATE_WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
BY_LAYER_TYPE = {"full_attention": YARN | {"attention_factor": 1.2}, "sliding_attention": {"rope_theta": 5e5}}
MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2}
# By model_type, and any further word.
MODELS = {
    "llama": {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 12},
    "llama biased": {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "mistral": {"sliding_window": 7},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2 long": LATE_WINDOWS | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}},
    "qwen3": LATE_WINDOWS | {"head_dim": 16},
    "qwen3_moe": EXPERTS | {"head_dim": 16, "moe_intermediate_size": 12, "norm_topk_prob": True},
    "smollm3": {"use_sliding_window": True, "sliding_window": 7, "no_rope_layer_interval": 2},
    "olmo2": {},
    "olmo3": {"sliding_window": 7, "rope_parameters": BY_LAYER_TYPE},
    "olmoe": EXPERTS,
    "granite": MULTIPLIERS | {"tie_word_embeddings": True},
}
FORMS = ("published", "written")
CASES = [(name, form) for i, name in enumerate(MODELS) for form in FORMS if EVERYTHING or form == FORMS[i % 2]]
ON_SEVERAL_RANKS = MODELS if EVERYTHING else ("qwen2 long", "qwen3_moe", "olmo3")


def as_published(config):
    """In the keys of transformers 4, and without the lists that follow from the others."""
    rope = config.pop("rope_parameters")
    rope = rope.get("full_attention", rope)
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    if config["model_type"] == "qwen2" and not config["use_sliding_window"]:
        config["sliding_window"] = 8  # Qwen2.5 names one that it does not use.
    return {key: value for key, value in config.items() if key not in ("layer_types", "no_rope_layers")}


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def imported(request, tmp_path_factory):
    """The name, the model, and a folder with `hub`, its import `model`, and a batch of tokens."""
    (name, form), folder = request.param, tmp_path_factory.mktemp("family")
    torch.manual_seed(0)
    options = json.loads(json.dumps(SIZES | MODELS[name]))  # A copy, as the class changes what it is given.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split()[0], **options))
    # Norm weights of 1 and biases of 0 would hide a swap.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.add_(torch.randn_like(weight), alpha=0.25)
    model.save_pretrained(folder / "hub")
    if form == "published":
        path = folder / "hub" / "config.json"
        path.write_text(json.dumps(as_published(json.loads(path.read_text()))))
    cinch("import", folder / "hub", folder / "model")
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(256, size=BATCH * SEQUENCE + 1, dtype=np.uint16))
    return name, load(folder / "hub"), folder


def train(imported, output, *overrides, ranks=1):
    """Plain SGD on the one batch, with the cross-entropy alone."""
    _, model, folder = imported
    words = [f"data={{train: {folder / 'ids.npy'}, sequence: {SEQUENCE}, shuffle: false}}", f"train.batch={BATCH}"]
    words += ["optimizer={kind: sgd, lr: 1, clip: 0}", "threads=1", f"output={output}"]
    words += ["model.moe.aux_weight=0"] if hasattr(model.config, "num_experts_per_tok") else []
    cinch("train", folder / "model" / "config.yaml", *words, *overrides, ranks=ranks)


def test_a_step_has_their_loss_and_gradients_and_exports_as_that_family(imported, tmp_path):
    _, model, folder = imported
    rows = sequences_of(np.load(folder / "ids.npy"))
    loss = F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    train(imported, tmp_path / "run", "train.steps=1")
    assert metric(tmp_path / "run", "loss") == pytest.approx([loss.item()], abs=LOSS_ERROR)

    cinch("export", tmp_path / "run", tmp_path / "out", "--shard-size=60kB")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1 and not list((tmp_path / "out").glob("*.py"))
    stepped = load(tmp_path / "out")
    assert type(stepped) is type(model)
    for (name, before), after, gradient in zip(model.named_parameters(), stepped.parameters(), gradients, strict=True):
        # Taking the step rounds to the weight's own precision.
        bound = GRADIENT_ERROR * gradient.norm() + torch.finfo().eps * before.norm()
        assert (before - after - gradient).norm() <= bound, name
    assert_same_logits(tmp_path / "run", stepped, tmp_path)


def test_it_generates_their_ids_and_exports_as_it_came(imported, tmp_path):
    _, model, folder = imported
    prompt = "Longer than a window"
    written = model.generate(torch.tensor([list(prompt.encode())]), max_new_tokens=NEW_TOKENS, do_sample=False)
    assert greedy(folder / "model", prompt) == written[0, len(prompt) :].tolist()
    cinch("export", folder / "model", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads(
        (folder / "hub/config.json").read_text()
    )
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_it_trains_in_a_mixed_layout_as_on_one_rank(imported, tmp_path):
    name, model, _ = imported
    if name not in ON_SEVERAL_RANKS:
        pytest.skip("only under CINCH_ALL_FAMILIES=1")
    has_experts = hasattr(model.config, "num_experts_per_tok")
    layout = "parallel={tensor: 2, expert: 2, pipeline: 1}" if has_experts else "parallel={tensor: 2, pipeline: 2}"
    recipe = "train.steps=3", "optimizer.lr=0.05"
    train(imported, tmp_path / "alone", *recipe)
    train(imported, tmp_path / "spread", *recipe, layout, ranks=4)
    assert metric(tmp_path / "spread", "loss") == pytest.approx(metric(tmp_path / "alone", "loss"), abs=LOSS_ERROR)
    norms = metric(tmp_path / "alone", "grad_norm")
    assert metric(tmp_path / "spread", "grad_norm") == pytest.approx(norms, rel=NORM_ERROR)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_weights_give_their_logits(dtype, tmp_path):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SIZES)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(tmp_path / "hub")
    cinch("import", tmp_path / "hub", tmp_path / "model")
    assert_same_logits(tmp_path / "model", load(tmp_path / "hub"), tmp_path)
