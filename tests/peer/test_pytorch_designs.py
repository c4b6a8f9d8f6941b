"""The residual designs against the PyTorch trainer's, with what the golden cases leave out: unequal widths, muP,
grouped heads, experts and the initial values."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from trainers import (
    DESIGNS,
    STAND_STILL,
    assert_same_metrics,
    assert_same_updates,
    randomise_routing,
    train_cinch,
    train_pytorch,
    write_config,
)

MOE = {"experts": 5, "top_k": 2, "inner": 18}
# It starts and ends narrower than the embedding. The large eps shows which norms it reaches.
ZIGZAG = {"layers": 6, "widths": [24, 40, 8, 48, 16, 24], "norm_eps": 0.01}

# Some routing gradients all but cancel, and with a small eps or a high learning rate Adam would magnify their rounding.
ADAMW = {"lr": 0.002, "eps": 1e-3, "weight_decay": 0.3}
SGD = {"kind": "sgd", "lr": 0.1, "weight_decay": 0.1, "decay_norms": True}

# What each case changes in the model and the optimizer of trainers.BASE.
CASES = {design: ({"residual": design, "kv_heads": 2}, ADAMW) for design in DESIGNS}
CASES |= {f"{design}_zigzag_experts": (ZIGZAG | {"residual": design, "moe": MOE}, SGD) for design in DESIGNS}
CASES |= {
    "hc_sum_before_norm": (ZIGZAG | {"residual": {"kind": "hc", "sum_before_norm": True}}, ADAMW),
    "short_last_block": (ZIGZAG | {"residual": {"kind": "block_attnres", "block": 5}}, SGD),
    **{
        f"{design}_norms_after": ({"residual": design, "norm_position": "after", "qk_norm": "head", "window": 6}, SGD)
        for design in ("lns", "moda", "mhc", "block_attnres")
    },
    "one_block": ({"residual": {"kind": "block_attnres", "block": 9}}, SGD),
}


@pytest.mark.parametrize(("model", "optimizer"), CASES.values(), ids=CASES)
def test_a_design_trains_as_in_pytorch(model, optimizer, tmp_path):
    if model["residual"] == "moda":
        model = model | {"widths": [24 if "moe" in model else 40] * model.get("layers", 4)}
    config = write_config(tmp_path, {"model": model, "optimizer": optimizer})
    ours, theirs = tmp_path / "cinch", tmp_path / "pytorch"
    start = train_cinch(config, tmp_path / "start", *STAND_STILL)
    randomise_routing(start)
    got = train_cinch(config, ours, f"model.init_from={start}")
    wanted = train_pytorch(config, theirs, f"model.init_from={start}")
    assert_same_metrics(ours, theirs)
    assert_same_updates(start, got, wanted)


@pytest.mark.parametrize("design", ["deepnorm", "keel", "moda", "hc", "mhc", "block_attnres"])
def test_a_design_starts_as_in_pytorch(design, tmp_path):
    """The draws differ. Truncated at one standard deviation, a matrix's largest value is close to that."""
    model = {"residual": design, "widths": [48] * 4 if design == "moda" else [48, 32, 40, 56]}
    config = write_config(tmp_path, {"model": model | ({"moe": MOE} if design in ("deepnorm", "hc") else {})})
    ours = load_file(train_cinch(config, tmp_path / "cinch", *STAND_STILL, "model.scaling.truncate=1"))
    theirs = load_file(train_pytorch(config, tmp_path / "pytorch", *STAND_STILL, "model.scaling.truncate=1"))
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        if weight.ndim == 1 or "hc." in name:
            np.testing.assert_array_equal(weight, theirs[name], err_msg=name)
        else:
            assert np.abs(weight).max() == pytest.approx(np.abs(theirs[name]).max(), rel=0.05), name
