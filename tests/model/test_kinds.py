"""Residual and plain MLPs, ungated and unequal layers, and `sliding`, through every command."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import ROUNDING, assert_mentions, assert_same_bits, column, history

MLP, PLAIN, TRANSFORMER = "sliding-ode", "critical-mlp", "sliding-transformer"
SLIDING = {"kind": "sliding", "group": 2, "base": {"width": 8, "layers": 1, "mlp_inner": 8}, "rate_mult": {"up": 2}}
MODELS = {
    "residual": {"kind": "residual_mlp", "activation": "gelu", "bias": True, "norm": False, "recipe": "sde"},
    "plain": {"kind": "plain_mlp", "activation": "silu", "widths": [24, 6]},
    "unequal": {"heads": [3, 2], "head_size": 4, "mlp_inner": [6, 10], "tie_embeddings": True, "scaling": SLIDING},
}
MODELS["unequal"]["scaling"]["base"]["attention_inner"] = 8


def setting(model):
    return "'model=" + json.dumps({"vocab": 256, "width": 16, "layers": 2} | model) + "'"


def score(cinch, run):
    cinch.run("eval", run, "train.txt --logits", f"{run}.npy")
    return np.load(f"{run}.npy")


@pytest.mark.parametrize("name", MODELS)
def test_every_command_takes_the_model(cinch, name):
    model = setting(MODELS[name])
    cinch.train(model, "output=whole")
    cinch.train(model, "train.stop_after=3")
    cinch.run("train run/config.yaml train.stop_after=null")
    assert history() == history("whole")
    assert_same_bits(cinch.weights(), cinch.weights("whole"))

    cinch.train(model, "output=split train.stop_after=3 parallel.tensor=2", ranks=2)
    cinch.train(model, "output=split")
    np.testing.assert_allclose(column("loss", "split"), column("loss"), rtol=ROUNDING)

    generated = cinch.run("generate run --prompt abc --tokens 4 --json")
    assert len(json.loads(generated.stdout)["ids"]) == 4 and "nan" not in generated.stderr
    cinch.run("analyze run train.txt --windows 1 -o analysis")

    cinch.run("export run hub")
    assert json.loads(Path("hub/config.json").read_text())["model_type"] == "cinch"
    cinch.run("import hub back")
    np.testing.assert_array_equal(score(cinch, "back"), score(cinch, "run"))


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"tie_embeddings": True, "scaling": {"kind": "sliding"}, "head_size": 8}, "llama"),
        ({"activation": "silu"}, "cinch"),
        ({"bias": True}, "llama"),
        ({"norm": False}, "cinch"),
        ({"final_norm": False}, "cinch"),
        ({"head_size": 4}, "llama"),
        ({"head_size": [8, 4]}, "cinch"),
        ({"heads": [2, 4]}, "cinch"),
        ({"kv_heads": [2, 1]}, "cinch"),
        ({"mlp_inner": [8, 12]}, "cinch"),
        ({"z_loss": 0.1, "multipliers": {"attention": 2, "residual": 0.5}, "attention_bias": "qkv"}, "qwen2"),
        ({"window": 4}, "mistral"),
        ({"window": [4, 8]}, "cinch"),
        ({"rope_theta": [50, 500], "rope": ["none", "plain"]}, "cinch"),
        ({"qk_norm": "projection"}, "cinch"),
        ({"moe": {"experts": 3, "top_k": 2, "inner": 8}}, "mixtral"),
        ({"moe": {"experts": 3, "top_k": 2, "inner": 12}}, "cinch"),
        ({"moe": {"experts": 3, "top_k": 2, "inner": 8, "normalize": False}}, "cinch"),
        ({"moe": {"experts": 3, "top_k": 2, "inner": 8, "shared": 1}}, "cinch"),
    ],
)
def test_only_a_model_of_a_family_is_exported_as_one(cinch, change, kind):
    cinch.train(setting({"heads": 2} | change), "train.steps=1")
    cinch.run("export run hub")
    assert json.loads(Path("hub/config.json").read_text())["model_type"] == kind
    cinch.run("import hub back")
    np.testing.assert_allclose(score(cinch, "back"), score(cinch, "run"), atol=ROUNDING)


@pytest.mark.parametrize(
    "config", ["sliding-ode model.bias=true", "sliding-sde", "sliding-transformer", "critical-mlp model.bias=false"]
)
def test_a_budget_is_met_for_every_preset(cinch, config):
    shape = json.loads(cinch.run("shape", config, "--parameters 20M --layers 8 --quantum 16 --json").stdout)
    assert shape["parameters"] == pytest.approx(20e6, rel=0.04)
    assert cinch.plan(config, *shape["overrides"])["parameters"] == shape["parameters"]


@pytest.mark.parametrize("budget", ["2M", "3M", "4M", "5M"])
def test_a_solved_width_gives_every_key_head_as_many_query_heads(cinch, budget):
    shape = json.loads(cinch.run("shape", TRANSFORMER, "model.kv_heads=4 --json --parameters", budget).stdout)
    assert shape["width"] % (4 * shape["head_size"]) == 0


def test_only_layers_of_one_head_size_swap(cinch):
    cinch.train(setting({"layers": 3, "heads": 2, "head_size": [8, 4, 8]}), "train.steps=1")
    found = json.loads(cinch.run("analyze run train.txt --only permutation --windows 1 --json").stdout)
    scores = np.array(found["analyses"]["permutation"]["matrix"], float)
    assert np.argwhere(np.isfinite(scores)).tolist() == [[0, 2]]


def test_a_bowtie_keeps_the_budget_of_any_block(cinch):
    for config in ("sliding-ode", "sliding-transformer"):
        twin = cinch.plan(config, "model.width=1024 model.layers=8")
        bowtie = cinch.plan(config, "model.width=1024 model.layers=8 model.widths.shape=bowtie")
        assert bowtie["widths"][0] > 1024 and 1 <= bowtie["parameters"] / twin["parameters"] < 1.15


def test_a_copy_of_the_settings_keeps_the_base_shape(cinch):
    cinch.run("train sliding-transformer data.train=train.txt data.split=0 data.sequence=4 train.steps=1 output=run")
    cinch.run("train run/config.yaml model.mlp_ratio=null 'model.mlp_inner=[8, 8]' model.layers=2 output=other")
    for run in ("run", "other"):
        assert_mentions(Path(run, "config.yaml").read_text(), "mlp_inner: 128", "attention_inner: 32")
    assert_mentions(cinch.refuse("train run/config.yaml model.scaling.base.layers=3"), "was 2, now 3")


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (f"{MLP} model.heads=2", ["model.heads", "model.kind is residual_mlp"]),
        (f"{MLP} model.residual=hc", ["model.residual", "transformer"]),
        (f"{MLP} model.skip=0.5", ["model.skip", "no effect"]),
        (f"{MLP} model.scaling.kind=critical", ["model.scaling.kind", "plain_mlp"]),
        (f"{MLP} model.scaling.init_std=1", ["init_std", "kind is sliding"]),
        (f"{MLP} model.scaling.attention_beta=2", ["attention_beta", "no attention"]),
        (f"{MLP} model.scaling.group=48", ["model.scaling.group", "layer 0 has 256"]),
        (f"{MLP} model.scaling.group=4 model.scaling.truncate=3", ["model.scaling.truncate=null"]),
        (f"{MLP} model.recipe=sde model.mlp_ratio=2", ["model.mlp_ratio=null"]),
        (f"{MLP} 'model.recipe={{kind: sde, alpha: 100}}'", ["model.recipe.alpha", "inner size 0"]),
        (f"{MLP} 'model.mlp_inner=[4, 4]'", ["2 sizes", "model.layers is 8"]),
        (f"{MLP} 'model.moe={{experts: 2, top_k: 1, inner: 4}}'", ["model.activation", "SwiGLU"]),
        (f"{MLP} model.scaling.stds=0.1", ["model.scaling.stds", "a map"]),
        (f"{MLP} 'model.scaling.stds={{lm_head: 0.1}}'", ["lm_head is none", "lm_head.weight"]),
        (f"{MLP} 'model.scaling.stds={{lm_head.weight: -1}}'", ["model.scaling.stds", "at least 0"]),
        (f"{MLP} model.tie_embeddings=true model.scaling.rate_mult.output=2", ["rate_mult.output", "tied"]),
        (f"{PLAIN} model.activation=swiglu", ["model.activation", "plain_mlp"]),
        (f"{PLAIN} model.scaling.kind=sliding", ["model.scaling.kind", "critical"]),
        (f"{PLAIN} model.scaling.base.width=8", ["base.width", "kind is critical"]),
        (f"{PLAIN} model.recipe.alpha=1", ["recipe.alpha", "model.kind is plain_mlp"]),
        (f"{PLAIN} model.skip=1", ["model.skip", "weight_variance"]),
        (f"{PLAIN} model.skip=0.5 model.layers=1 'model.widths=[8]'", ["model.skip", "as wide as"]),
        (f"{PLAIN} model.activation=gelu model.bias=false", ["bias_variance", "needs biases"]),
        (f"{TRANSFORMER} model.residual=sandwich", ["model.scaling.kind", "pre_ln or moda"]),
        (f"{TRANSFORMER} model.residual=lns model.norm=false", ["model.norm", "only pre_ln"]),
        (f"{TRANSFORMER} model.head_size=5", ["model.head_size", "even"]),
        (f"{TRANSFORMER} model.width=72", ["model.width", "multiple of 16"]),
        (f"{TRANSFORMER} model.heads=3", ["base.attention_inner is missing", "leave out model.heads"]),
        (f"{TRANSFORMER} 'model.heads=[4, 4, 3, 4]' model.kv_heads=2", ["model.kv_heads", "3 heads of layer 2"]),
        (f"{TRANSFORMER} model.heads=2 model.widths.shape=bowtie", ["model.head_size", "list model.widths"]),
    ],
)
def test_a_senseless_combination_is_refused_by_its_key(cinch, arguments, fragments):
    assert_mentions(cinch.refuse("plan", arguments), *fragments)
