"""`cinch import` on settings in the style of the variable-width paper's lm-engine files."""

import copy
from pathlib import Path

import pytest
import yaml
from harness import TOKENS, assert_mentions, column, write_megatron

PRESETS = Path(__file__).resolve().parents[3] / "configs"
MODEL = "model_args.pretrained_config."
ATTENTION = MODEL + "sequence_mixer_blocks.*."
MLP = MODEL + "mlp_blocks.*."
SCHEDULE = "lr_scheduler_args."

# A preset, with the micro-batch and accumulation steps that give its batch on 8 GPUs.
PAPER = {"200m": (8, 2), "500m": (4, 8), "1b": (2, 32), "2b": (1, 128), "3b": (1, 128)}


def lm_engine(width=32, layers=4, heads=2, vocab=256, sequence=16, steps=6, warmup=2, batch=(2, 1), a=1, c=64):
    attention = {"num_attention_heads": heads, "num_key_value_heads": heads, "attention_multiplier": -1}
    mlp = {"activation_function": "swiglu", "intermediate_size": -1, "add_bias": False}
    model = {
        "model_type": "width_varying",
        "vocab_size": vocab,
        "hidden_size": "${width}",
        "num_layers": layers,
        "bottleneck_ratio": 0.3,
        "max_layer": 3 * layers // 4,
        "symmetric_widths": True,
        "expand_method": "move_up",
        "quantize_to": 2 * heads,
        "normalization_function": "rmsnorm",
        "position_embedding_type": "rope",
        "init_method": "mup",
        "initializer_range": 0.1,
        "m_width": 8,
        "m_emb": 12,
        "m_residual": 0.22,
        "tie_word_embeddings": False,
        "sequence_mixer_blocks": [dict(attention) for _ in range(layers)],
        "mlp_blocks": [dict(mlp) for _ in range(layers)],
    }
    data = {"data_path": [1, "${name} text"], "split": "100,0,0", "sequence_length": sequence}
    return {
        "global_args": {"name": "café", "width": width},
        "datasets": [{"class_name": "MegatronDataset", "class_args": data}],
        "model_args": {"pretrained_config": model},
        "training_parameters": {
            "num_training_steps": steps,
            "micro_batch_size": batch[0],
            "gradient_accumulation_steps": batch[1],
            "eval_during_training": False,
        },
        "optimizer_args": {
            "params_group_method": "mup",
            "class_args": {"lr": 0.01, "weight_decay": 0.1, "betas": [0.9, 0.95], "eps": 1e-10},
        },
        "lr_scheduler_args": {
            "lr_decay_style": "power",
            "num_warmup_steps": warmup,
            "extra_lr_scheduler_args": {"a": a, "b": -0.566, "c": c},
        },
        "mixed_precision_args": {"dtype": "bf16"},
    }


def write(changes=(), settings=None):
    """Sets dotted keys, where * stands for every item of a list."""

    def put(node, parts, value):
        first, *rest = parts
        for key in range(len(node)) if first == "*" else [int(first) if first.isdigit() else first]:
            if rest:
                put(node[key] if isinstance(node, list) else node.setdefault(key, {}), rest, value)
            else:
                node[key] = value

    settings = copy.deepcopy(settings or lm_engine())
    for key, value in dict(changes).items():
        put(settings, key.split("."), value)
    Path("theirs.yml").write_text(yaml.safe_dump(settings, allow_unicode=True))


def imported(cinch, gpus=2):
    return yaml.safe_load(cinch.run(f"import theirs.yml --gpus {gpus}").stdout)


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_settings_on_8_gpus_equal_the_preset(cinch, name):
    preset = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())
    model, schedule = preset["model"], preset["optimizer"]["schedule"]
    shape = {key: model[key] for key in ("width", "layers", "heads", "vocab")}
    rates = {key: schedule[key] for key in ("warmup", "a", "c")}
    experts = {
        MLP + "mlp_type": "MoE",
        MLP + "num_experts": 22,
        MLP + "num_experts_per_tok": 3,
        MODEL + "moe_intermediate_size": 512,
        MODEL + "router_aux_loss_coef": 0.01,
    }
    theirs = lm_engine(**shape, **rates, sequence=4096, steps=preset["train"]["steps"], batch=PAPER[name])
    write(experts if name == "3b" else {}, theirs)
    ours = imported(cinch, gpus=8)
    defaults = {"kv_heads": 16, "expand": "carry", "norm_eps": 1e-5, "rope_theta": 10000, "tie_embeddings": False}
    assert ours["model"] == model | defaults
    assert ours["optimizer"] == preset["optimizer"]
    assert ours["train"] == preset["train"] | ({"micro_batch": 1} if name == "3b" else {})
    assert ours["data"]["sequence"] == preset["data"]["sequence"]


def test_merged_keys_are_imported(cinch):
    write({"optimizer_args.class_args.MERGE": {"lr": 0.5, "weight_decay": 0.25}})
    text = Path("theirs.yml").read_text().replace("MERGE", "<<").replace("    weight_decay: 0.1\n", "")
    Path("theirs.yml").write_text(text)
    optimizer = imported(cinch)["optimizer"]
    assert (optimizer["lr"], optimizer["weight_decay"]) == (0.01, 0.25)


def test_imported_settings_train_and_the_rest_is_listed(cinch):
    write_megatron("café text", TOKENS)
    write({"kernel_args.kernels": ["scattermoe"], "novel.knob": 7, ATTENTION + "dropout": 0.1})
    result = cinch.run("import theirs.yml ours.yaml --gpus 2")
    assert result.stdout == ""
    listed = result.stderr.partition("not carried over:\n")[2]
    assert_mentions(listed, "scattermoe", "novel.knob = 7", "dropout = 0.1")
    assert len(listed.splitlines()) == 3
    cinch.run("train ours.yaml threads=1 output=run")
    assert column("tokens") == [4 * 16 * step for step in range(1, 7)]
    assert_mentions(cinch.refuse("import theirs.yml ours.yaml --gpus 2"), "ours.yaml exists")


def test_a_file_from_windows_reads_like_a_clean_one(cinch):
    write()
    clean = imported(cinch)
    Path("theirs.yml").write_text("\n" + Path("theirs.yml").read_text(), "utf-8-sig", newline="\r\n")
    assert imported(cinch) == clean
    Path("theirs.yml").write_text(Path("theirs.yml").read_text(), "utf-16")
    assert_mentions(cinch.refuse("import theirs.yml --gpus 1"), "theirs.yml, line 1", "iconv -f UTF-16")


def test_the_batch_counts_replicas(cinch):
    write({"distributed_args.tensor_parallel_world_size": 4}, lm_engine(batch=(3, 5)))
    assert imported(cinch, gpus=8)["train"]["batch"] == 30
    assert_mentions(cinch.refuse("import theirs.yml --gpus 6"), "--gpus 6", "4 GPUs")
    assert_mentions(cinch.refuse("import theirs.yml"), "per GPU", "--gpus 8")


def test_grouped_heads_keep_the_papers_widths(cinch):
    write(settings=lm_engine(width=2048, layers=8, heads=4))
    cinch.run("import theirs.yml whole.yaml --gpus 1")
    write({ATTENTION + "num_key_value_heads": 1}, lm_engine(width=2048, layers=8, heads=4))
    widths = imported(cinch)["model"]["widths"]
    assert widths == cinch.plan("whole.yaml")["widths"] != cinch.plan("whole.yaml model.kv_heads=1")["widths"]


def test_other_settings_are_translated(cinch):
    write(
        {
            MODEL + "bottleneck_ratio": 1.0,
            MODEL + "expand_method": "linear_diff",
            SCHEDULE + "lr_decay_style": "linear",
            SCHEDULE + "num_constant_steps": 1,
            "training_parameters.gradient_clipping": None,
            "datasets.0.class_args.split": "90,10,0",
            "datasets.0.class_args.data_path": [3, "/a", 1, "/b"],
        }
    )
    ours = imported(cinch)
    assert "widths" not in ours["model"] and ours["model"]["expand"] == "project"
    assert ours["optimizer"]["schedule"] == {"kind": "wsd", "warmup": 2, "decay": 3, "final_ratio": 0.1}
    assert ours["optimizer"]["clip"] == 0
    assert (ours["data"]["train"], ours["data"]["split"]) == ([3, "/a", 1, "/b"], 0.1)


REFUSED = [
    ({MLP + "add_bias": True, MODEL + "rope_scaling.factor": 2}, ["add_bias = true", "rope_scaling = factor: 2"]),
    ({MODEL + "model_type": "gpt_base"}, ["model_type = gpt_base", "width_varying"]),
    ({MODEL + "normalization_function": None}, ["normalization_function = layernorm (the default)"]),
    ({MODEL + "expand_method": "gaussian"}, ["gaussian", "move_up"]),
    ({MODEL + "expansion_factor": 1.1}, ["expansion_factor", "model.widths"]),
    ({MODEL + "mlp_blocks.2.mlp_type": "MoE"}, ["mlp_blocks.2 differs"]),
    ({MODEL + "num_layers": 5}, ["num_layers = 5", "4 blocks"]),
    ({MODEL + "hidden_size": "${wdith}"}, ["theirs.yml:", "hidden_size = ${wdith}", "whole number"]),
    ({MODEL + "quantize_to": 5}, ["theirs.yml", "quantum", "even head size"]),
    ({SCHEDULE + "lr_decay_style": "exponential"}, ["exponential", "cosine"]),
    ({"training_parameters.micro_batch_size": None}, ["does not give training_parameters.micro_batch_size"]),
    ({"datasets.0.class_args.split": "most"}, ["split = most", "99,1,0"]),
    ({"global_args.name": "x" * 5000}, ["4096 bytes"]),
    ({"model_args": None}, ["no model_args.pretrained_config"]),
]


@pytest.mark.parametrize(("changes", "fragments"), REFUSED, ids=lambda value: next(iter(value))[-20:])
def test_what_cinch_cannot_do_is_refused_by_name(cinch, changes, fragments):
    write(changes)
    assert_mentions(cinch.refuse("import theirs.yml ours.yaml --gpus 8"), *fragments)
