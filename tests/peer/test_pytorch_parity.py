"""cinch against the PyTorch trainer in benchmarks/, from the same weights, on what the golden cases leave out.

Run with `benchmarks/python -m pytest tests/peer`. $CINCH names the binary (default: build/cinch).
"""

import pytest
from trainers import (
    STAND_STILL,
    assert_same_metrics,
    assert_same_updates,
    metric,
    train_cinch,
    train_pytorch,
    write_config,
)

AUX_ERROR = 1e-5  # relative

STANDARD = {"kind": "standard", "init_std": 0.2}
DIAMOND = [16, 40, 24, 16]
MOE = {"experts": 5, "top_k": 2, "inner": 18}  # 13.5 and 22.5 at widths 24 and 40
SGD = {"kind": "sgd", "lr": 0.05, "weight_decay": 0.1}
SLOWED = {"factor": 4, "original_length": 32, "beta_fast": 3}

# What each case changes in trainers.BASE, by section.
CASES = {
    "defaults": {},
    "project_all": {"model": {"expand": "project_all"}},
    "project_wide_head": {"model": {"expand": "project", "widths": DIAMOND}},
    "project_all_wide_head": {"model": {"expand": "project_all", "widths": DIAMOND}},
    "zero_diamond": {"model": {"expand": "zero", "widths": DIAMOND}},
    "zero_head_carries_embedding": {"model": {"expand": "zero", "widths": [8, 24, 8, 16]}},
    "carry_zigzag": {"model": {"layers": 6, "widths": [40, 8, 24, 16, 48, 24]}},
    "tied_embeddings": {"model": {"tie_embeddings": True}},
    "grouped_query_head_size_6": {"model": {"kv_heads": 2, "widths": [24, 40, 8, 24]}},
    "one_kv_head": {"model": {"kv_heads": 1}},
    "standard_scaling": {"model": {"scaling": STANDARD}},
    "mlp_inner_ties_to_even": {"model": {"mlp_inner": 42}},  # 31.5 and 52.5 at widths 24 and 40
    "mlp_ratio_eps_theta": {"model": {"mlp_ratio": 2.5, "norm_eps": 0.01, "rope_theta": 50}},
    "sgd_unclipped_no_warmup": {"optimizer": {"kind": "sgd", "lr": 0.05, "clip": 0, "schedule": {"kind": "constant"}}},
    "sgd_momentum": {"optimizer": {"kind": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}},
    "constant_warmup": {"optimizer": {"schedule": {"kind": "constant", "warmup": 3}}},
    "cosine_default_ratio": {"optimizer": {"schedule": {"kind": "cosine", "warmup": 1}}},
    "wsd": {"optimizer": {"schedule": {"kind": "wsd", "warmup": 2, "decay": 3}}},
    "wsd_final_ratio": {"optimizer": {"schedule": {"kind": "wsd", "warmup": 1, "decay": 4, "final_ratio": 0.25}}},
    "moe": {"model": {"moe": MOE}},
    "moe_top_1": {"model": {"moe": MOE | {"top_k": 1}}},
    "moe_every_expert": {"model": {"moe": MOE | {"experts": 3, "top_k": 3}}},
    "moe_no_router_loss": {"model": {"moe": MOE | {"aux_weight": 0}}},
    "moe_one_micro_batch": {"model": {"moe": MOE | {"balance": "replicas"}}, "train": {"micro_batch": 4}},
    "moe_by_sequence": {"model": {"moe": MOE | {"balance": "sequence"}}, "train": {"micro_batch": 4}},
    "moe_standard_project": {"model": {"moe": MOE, "scaling": STANDARD, "expand": "project", "widths": DIAMOND}},
    "qwen3": {"model": {"qk_norm": "head", "head_size": 12, "kv_heads": 2, "z_loss": 0.05, "window": [3, 0]}},
    "olmo": {"model": {"qk_norm": "projection", "norm_position": "after", "attention_bias": "qkvo"}, "optimizer": SGD},
    "ropes": {"model": {"rope": ["yarn", "none", "llama3", "linear"], "rope_theta": [50, 900], "rope_scaling": SLOWED}},
    "moe_shared_biased": {"model": {"moe": MOE | {"shared": 2, "normalize": False, "bias_rate": 0.03}}},
    # More experts than a micro-batch has assignments. Only the decay moves one that stays idle.
    "moe_idle_experts": {
        "model": {"moe": MOE | {"experts": 48}},
        "train": {"micro_batch": 1},
        "optimizer": {"weight_decay": 0.1},
    },
    # Unlike Adam, SGD shows the scale of each gradient.
    "moe_heavy_router_loss_sgd": {"model": {"moe": MOE | {"aux_weight": 1}}, "optimizer": {"kind": "sgd", "lr": 0.5}},
}


@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_cinch_matches_pytorch(changes, tmp_path):
    config = write_config(tmp_path, changes)
    ours, theirs = tmp_path / "cinch", tmp_path / "pytorch"
    start = train_cinch(config, tmp_path / "start", *STAND_STILL)
    got = train_cinch(config, ours, f"model.init_from={start}")
    wanted = train_pytorch(config, theirs, f"model.init_from={start}")

    assert_same_metrics(ours, theirs)
    if "moe" in changes.get("model", {}):
        assert metric(ours, "aux_loss") == pytest.approx(metric(theirs, "aux_loss"), rel=AUX_ERROR)
    assert_same_updates(start, got, wanted)
