"""Each design's and parametrization's initial values, learning rates and weight decay, as training applies them.

The tables are written from DepthBench's equations and from Table 1 of CompleteP, with the manual's additions.
"""

from fnmatch import fnmatch
from math import sqrt

import numpy as np
import pytest
from first_step import FirstStep, scrambled, start_of
from pytest import approx

LAYERS = 3
SUBLAYERS = [f"model.layers.{layer}.{sub}" for layer in range(LAYERS) for sub in ("self_attn", "mlp")]
MODEL = f"model.width=32 model.widths=null model.layers={LAYERS} model.heads=4 model.kv_heads=2 model.mlp_ratio=2"

# How a tensor decays. A gain does so under optimizer.decay_norms.
ALWAYS, GAIN, NEVER = "always", "gain", "never"
# Its kind under mup. Tensors with given values keep them, and the undivided learning rate.
OUTER, UP, DOWN, GIVEN = "outer", "up", "down", "given"


def pre_ln(**factors):
    """By tensor: its kind, its standard deviation as a multiple of the usual one or else its values, and its decay."""
    table = {
        "model.embed_tokens.weight": (OUTER, 1, ALWAYS),
        "lm_head.weight": (OUTER, 1, ALWAYS),
        "model.norm.weight": (GIVEN, 1, GAIN),
    }
    for layer in range(LAYERS):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            table[f"model.layers.{layer}.{norm}.weight"] = (GIVEN, 1, GAIN)
        for sub, names in (("self_attn", "q k v o"), ("mlp", "gate up down")):
            for name in names.split():
                kind = DOWN if name in ("o", "down") else UP
                table[f"model.layers.{layer}.{sub}.{name}_proj.weight"] = (kind, factors.get(name, 1), ALWAYS)
    return table


def given(rows, first=0):
    """`rows(k)` has the values and the decay of sublayer k's tensors."""
    return {
        f"{sub}.{name}": (GIVEN, *row) for k, sub in enumerate(SUBLAYERS) if k >= first for name, row in rows(k).items()
    }


def post_norm(_):
    return {"post_norm.weight": (1, GAIN)}


def hc(k):
    return {
        "hc.mix_static": (np.column_stack([np.eye(4)[k % 4], np.eye(4)]), NEVER),
        "hc.write_static": (1, NEVER),
        "hc.mix_proj.weight": (0, ALWAYS),
        "hc.write_proj.weight": (0, ALWAYS),
        "hc.mix_scale": (0.01, ALWAYS),
        "hc.write_scale": (0.01, ALWAYS),
    }


def mhc(k):
    bias = np.concatenate([16 * np.eye(4)[k % 4] - 8, np.zeros(4), 8 * np.eye(4).ravel() - 8])
    return {"mhc.proj.weight": (0, ALWAYS), "mhc.bias": (bias, NEVER), "mhc.scale": (0.01, NEVER)}


MIXER = {"depth.query": (0, ALWAYS), "depth.key_gain": (1, GAIN)}
ATTNRES = pre_ln() | given(lambda _: MIXER, first=1) | {f"model.{name}": (GIVEN, *row) for name, row in MIXER.items()}
DESIGNS = {
    "pre_ln": pre_ln(),
    "sandwich": pre_ln() | given(post_norm),
    "lns": pre_ln(),
    "deepnorm": pre_ln(**dict.fromkeys(["v", "o", "gate", "up", "down"], (8 * LAYERS) ** -0.25)),
    "keel": pre_ln() | given(post_norm, first=1),
    "moda": pre_ln() | {f"model.layers.{layer}.mlp.depth_kv.weight": (UP, 1, ALWAYS) for layer in range(LAYERS - 1)},
    "hc": pre_ln(o=0.5, down=0.5) | given(hc),
    "mhc": pre_ln(o=0.5, down=0.5) | given(mhc),
    "block_attnres": ATTNRES,
    "full_attnres": ATTNRES,
}
# The settings; and by kind, the standard deviation and the factor on the learning rate.
SCALINGS = {
    "standard": (
        "model.scaling.init_std=0.02 optimizer.decay_norms=true",
        {OUTER: (0.02, 1), UP: (0.02, 1), DOWN: (0.02, 1), GIVEN: (None, 1)},
    ),
    "mup": (
        "model.scaling.kind=mup model.scaling.init_std=0.1 model.scaling.width_mult=4",
        {OUTER: (0.1, 1), UP: (0.05, 1 / 4), DOWN: (0.05 / sqrt(2 * LAYERS), 1 / 4), GIVEN: (None, 1)},
    ),
}


def assert_drawn(name, values, std, unit):
    """A draw depends on the seed, the name and the index alone, so `unit` has the same ones at a deviation of 1."""
    assert unit.std() == approx(1, abs=4 / sqrt(2 * unit.size)), name
    np.testing.assert_allclose(values, std * unit, rtol=1e-6, err_msg=name)


def unit_draws(cinch, model):
    return start_of(cinch, f"{model} model.scaling.init_std=1")[0]


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_follows_its_table(cinch, design):
    table, unit = DESIGNS[design], unit_draws(cinch, f"{MODEL} model.residual=moda")
    for settings, by_kind in SCALINGS.values():
        recipe = f"{MODEL} model.residual={design} {settings}"
        weights, _ = start_of(cinch, recipe)
        assert weights.keys() == table.keys()
        step = FirstStep(cinch, scrambled(recipe, weights))
        rates, decays = step.adam_rates(), step.decays()
        for name, (kind, start, decay) in table.items():
            std, rate = by_kind[kind]
            if kind == GIVEN:
                np.testing.assert_allclose(weights[name], start, rtol=1e-6, err_msg=name)
            else:
                assert_drawn(name, weights[name], start * std, unit[name])
            assert rates[name] == approx(rate, rel=1e-4), name
            is_decayed = decay == ALWAYS or (decay == GAIN and "decay_norms" in settings)
            assert decays[name] == approx(float(is_decayed), abs=1e-3), name


# The model is 2 times as wide as its base and 4 times as deep. Its last layer is 4 times as wide, as is its attention,
# and its MLP has 8 times the base's inner size.
UNEQUAL = (
    "model.width=16 model.layers=4 model.widths=[16,16,16,32] model.heads=null model.head_size=4 model.qk_norm=head "
    "model.attention_bias=qkvo model.expand=project optimizer.decay_norms=true"
)
BASE = "model.scaling.base.width=8 model.scaling.base.layers=1 model.scaling.base.mlp_inner=6"
MLPS = {
    "dense": "model.mlp_inner=[12,12,12,48] model.bias=true",
    "experts": "model.moe.experts=2 model.moe.top_k=2 model.moe.inner=[12,12,12,48]",
}


def depth_table(alpha):
    """The standard deviation over init_std; and the factors on AdamW's learning rate, decay and eps, and on SGD's."""
    lr, eps, sgd = 4 ** (alpha - 1), 4**-alpha, 4 ** (2 * alpha - 1)
    return {
        "model.embed_tokens.weight": (1, 1, 1, 1 / 2, 2),
        "lm_head.weight": (1, 1, 1, 1 / 2, 2),
        "model.norm.weight": (None, 1, 1, 1 / 4, 4),
        "*.3.expand.weight": (None, 1 / 2, 2, 1 / 2, 1),
        "*.layers.0.*_proj.weight": (1 / sqrt(2), lr / 2, 2, eps / 2, sgd),
        "*.3.self_attn.?_proj.weight": (1 / 2, lr / 4, 4, eps / 4, sgd),
        "*.3.self_attn.?_proj.bias": (None, lr, 1, eps / 4, sgd * 4),
        "*.3.self_attn.?_norm.weight": (None, lr, 1, eps, sgd),
        "*.3.*layernorm.weight": (None, lr, 1, eps / 4, sgd * 4),
        "*.3.mlp.*[ep]_proj.weight": (1 / 2, lr / 4, 4, eps / 8, sgd * 2),
        "*.3.mlp.*down_proj.weight": (1 / sqrt(8), lr / 8, 8, eps / 4, sgd / 2),
        "*.3.mlp.*[ep]_proj.bias": (None, lr, 1, eps / 8, sgd * 8),
        "*.3.mlp.down_proj.bias": (None, lr, 1, eps / 4, sgd * 4),
        "*.3.mlp.gate.weight": (1 / 2, lr / 4, 4, eps, sgd / 4),
    }


@pytest.mark.parametrize(("kind", "alpha"), [("depth_mup", 0.5), ("completep", 1)])
def test_a_depth_parametrization_follows_its_table(cinch, kind, alpha):
    table, met = depth_table(alpha), set()
    for mlp in MLPS.values():
        recipe = f"{UNEQUAL} {mlp} model.scaling.kind={kind} {BASE}"
        weights, unit = start_of(cinch, recipe)[0], unit_draws(cinch, f"{UNEQUAL} {mlp}")
        step = FirstStep(cinch, scrambled(recipe, weights), lr=64)
        measured = step.adam_rates(), step.decays(), step.epsilons(), step.sgd_rates()
        for pattern, (std, *factors) in table.items():
            for name in (name for name in weights if fnmatch(name, pattern)):
                met.add(pattern)
                assert [by_name[name] for by_name in measured] == approx(factors, rel=1e-3), name
                if std is None:
                    np.testing.assert_array_equal(weights[name], unit[name], name)
                else:
                    assert_drawn(name, weights[name], 0.02 * std, unit[name])
    assert met == table.keys()
