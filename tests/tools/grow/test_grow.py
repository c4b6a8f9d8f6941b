"""`cinch grow` keeps what each operation promises, and writes a run that carries on."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import (
    BATCH,
    ROUNDING,
    SEQUENCE,
    assert_mentions,
    assert_same_bits,
    checkpoint,
    column,
    cut_short,
    letters,
    metrics,
    read_checkpoint,
    snapshot,
)

# A loss near 4 has an f32 spacing of 5e-7. Each logit passes through some 20 sums of up to 100 terms, whose errors of
# 6e-8 each add up as a random walk to 3e-6, and the mean over the tokens only lowers that.
SAME_LOSS = 5e-6

# Unequal widths and head sizes, with heads that share their keys in pairs.
BOWTIE = "model.heads=4 model.kv_heads=2"
EVEN = f"{BOWTIE} model.widths=null"
# At this rate six steps move the gains, and every branch matters to the loss.
TRAINED = "optimizer.lr=0.02 model.scaling.init_std=0.2 data.valid=valid.txt"
SLIDING = "model.scaling.init_std=null model.scaling.kind=sliding"
BASE = "model.scaling.base.width=8 model.scaling.base.layers=3"
EXPERTS = "'model.moe={experts: 3, top_k: 2, inner: 8}'"
MLP = "model.kind=residual_mlp model.heads=null"
QWEN = "model.qk_norm=head model.attention_bias=qkvo"
OLMO = "model.qk_norm=projection model.norm_position=after"
BY_LAYER = "model.window=[5,0] model.rope=[plain,none] model.rope_theta=[50,50,500,500]"
ALL_CHANNELS = "--append-units 1,last:6 --clone-stream --clone-channels"
ALL_GROWTH = f"--append-heads 0-1:2 --append-layers 0,last:2 {ALL_CHANNELS}"


@pytest.fixture(autouse=True)
def held_out(cinch):
    letters(6, seed=1).tofile("valid.txt")


def grow(cinch, words, source="run", target="new"):
    return json.loads(cinch.run("grow", source, target, words, "--json").stdout)


def state(run, step=6):
    return read_checkpoint(checkpoint(step, run))


def layer(tensors, index):
    prefix = f"model.layers.{index}."
    return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}


def model_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["model"]


T7_MODEL = (
    "model.widths=null model.layers=3 model.heads=[2,1,3] model.head_size=4 model.mlp_inner=[24,8,16] model.bias=true "
    "model.scaling.kind=sliding optimizer.lr=0.05 optimizer.weight_decay=0.1 optimizer.clip=0 train.steps=15 "
    "checkpoint.every=5"
)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd optimizer.momentum=0.9", "muon optimizer.muon_scale=sliding"])
def test_t7_clones_train_as_the_original_does(cinch, optimizer):
    cinch.train(T7_MODEL, f"optimizer.kind={optimizer}")
    for clone in ("channels", "stream"):
        grow(cinch, f"--clone-{clone} --noise 0 --tokens 0", str(checkpoint(5)), clone)
        cinch.run("train", f"{clone}/config.yaml")
        # A clone only reorders f32 sums, as another layout does. Stale rates would show as 8e-4 or more.
        np.testing.assert_allclose(column("loss", clone), column("loss"), rtol=0, atol=ROUNDING)


@pytest.mark.parametrize(
    ("kind", "optimizer"), [("depth_mup", "adamw optimizer.eps=0.01"), ("completep", "sgd optimizer.momentum=0.9")]
)
def test_clones_train_as_the_original_does_under_a_depth_parametrization(cinch, kind, optimizer):
    scaling = f"model.scaling.kind={kind} {BASE} model.scaling.base.layers=2 model.scaling.init_std=0.3"
    cinch.train(T7_MODEL, scaling, f"model.qk_norm=head optimizer.kind={optimizer}")
    for clone in ("channels", "stream"):
        grow(cinch, f"--clone-{clone} --noise 0 --tokens 0", str(checkpoint(5)), clone)
        cinch.run("train", f"{clone}/config.yaml")
        np.testing.assert_allclose(column("loss", clone), column("loss"), rtol=0, atol=ROUNDING)


def test_outputs_and_their_moments_make_up_for_the_multiplier_of_a_new_depth(cinch):
    cinch.train(TRAINED, BOWTIE, BASE, "model.scaling.kind=completep model.bias=true")
    grow(cinch, "--split all")
    before, after = state("run"), state("new")
    for name, factor in (("weights", 2), ("adam_mean", 1 / 2), ("adam_variance", 1 / 4)):
        old, second = layer(before[name], 0), layer(after[name], 1)
        np.testing.assert_array_equal(second["mlp.down_proj.weight"], factor * old["mlp.down_proj.weight"][:, 48:])
        np.testing.assert_array_equal(second["mlp.up_proj.weight"], old["mlp.up_proj.weight"][48:])
    grow(cinch, "--glue all", "new", "back")
    assert_same_bits(state("back")["weights"], before["weights"])


def test_cloning_everything_under_mup_keeps_the_training_too(cinch):
    cinch.train(
        "model.scaling.kind=mup model.tie_embeddings=true optimizer.lr=0.02 optimizer.eps=1e-20 optimizer.clip=0",
        "optimizer.weight_decay=0 checkpoint.every=3",
        BOWTIE,
    )
    grow(cinch, "--clone-stream --clone-channels --noise 0", str(checkpoint(3)))
    assert model_of("new")["scaling"]["width_mult"] == 16
    cinch.run("train new/config.yaml")
    np.testing.assert_allclose(column("loss", "new"), column("loss"), rtol=0, atol=ROUNDING)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (f"{BOWTIE} model.bias=true model.expand=project_all", ALL_GROWTH),
        (
            f"{BOWTIE} {EXPERTS} model.expand=zero optimizer.kind=muon",
            ALL_GROWTH,
        ),
        (f"{BOWTIE} model.tie_embeddings=true data.documents=true data.eos=101", ALL_GROWTH),
        (f"{BOWTIE} model.scaling.kind=mup model.widths=[24,16,8,8] model.expand=project", ALL_GROWTH),
        (f"{BOWTIE} {SLIDING} model.scaling.group=4 model.tie_embeddings=true", ALL_GROWTH),
        (
            f"{MLP} {SLIDING} model.recipe=sde model.activation=gelu model.norm=false",
            f"--append-layers 1:1 {ALL_CHANNELS}",
        ),
        (f"{BOWTIE} {BASE} model.scaling.kind=completep model.bias=true model.attention_bias=qkvo", ALL_GROWTH),
        (f"{BOWTIE} {BASE} model.scaling.kind=depth_mup {EXPERTS} model.tie_embeddings=true", ALL_GROWTH),
        ("model.kind=plain_mlp model.heads=null model.scaling.weight_variance=2", "--clone-stream"),
        *[(f"{BOWTIE} model.residual={design}", ALL_GROWTH) for design in ("lns", "sandwich", "hc")],
        *[
            (f"{BOWTIE} model.residual={design}", f"--append-heads 1:2 {ALL_CHANNELS}")
            for design in ("deepnorm", "keel", "mhc", "block_attnres", "full_attnres")
        ],
        (f"{EVEN} model.residual=moda", ALL_CHANNELS),
        (f"{BOWTIE} {QWEN} {BY_LAYER} {EXPERTS} model.moe.shared=2 model.moe.bias_rate=0.01", ALL_GROWTH),
        (f"{BOWTIE} {OLMO} model.residual=lns model.multipliers.logits=0.5", f"--append-layers 0:1 {ALL_CHANNELS}"),
    ],
)
def test_t9_appending_and_cloning_with_noise_keep_the_function(cinch, model, words):
    cinch.train(TRAINED, model)
    result = grow(cinch, words)
    assert result["after"]["parameters"] > 2 * result["before"]["parameters"]
    # The trainer's own validation vouches for the evaluation.
    assert result["before"]["loss"] == pytest.approx(metrics()[-1]["valid_loss"], abs=SAME_LOSS)
    assert result["after"]["loss"] == pytest.approx(result["before"]["loss"], abs=SAME_LOSS)


def test_a_split_keeps_a_layers_options_and_gluing_undoes_it(cinch):
    cinch.train(TRAINED, EVEN, QWEN, BY_LAYER)
    grow(cinch, "--split 0", target="split")
    assert model_of("split")["window"] == [5, 5, 0, 5, 0]
    result = grow(cinch, "--split 0 --glue 0")
    assert result["after"]["loss"] == pytest.approx(result["before"]["loss"], abs=SAME_LOSS)
    assert "differ in window, 5 and 0" in cinch.refuse("grow run other --glue 0")
    cinch.train(TRAINED, EVEN, QWEN, "output=qwen")
    assert "differ in their q/k norms" in cinch.refuse("grow qwen other --glue 0")
    cinch.train(EVEN, OLMO, "output=olmo")
    assert "model.norm_position" in cinch.refuse("grow olmo other --split 0")
    assert "model.qk_norm = projection" in cinch.refuse("grow olmo other --append-heads 0:2")


@pytest.mark.parametrize("norm", ["head", "projection"])
def test_clones_with_qk_norms_and_biases_train_as_the_original_does(cinch, norm):
    cinch.train(T7_MODEL, f"optimizer.kind=sgd model.attention_bias=qkvo model.qk_norm={norm}")
    grow(cinch, "--clone-channels --clone-stream --noise 0 --tokens 0", str(checkpoint(5)))
    cinch.run("train new/config.yaml")
    np.testing.assert_allclose(column("loss", "new"), column("loss"), rtol=0, atol=ROUNDING)


def test_t9_a_glued_mlp_with_folded_gains_is_the_sum_of_its_blocks(cinch):
    cinch.train(TRAINED, MLP, "model.widths=null model.layers=2 model.bias=true model.mlp_inner=[24,8]")
    weights = {name: values.astype(float) for name, values in state("run")["weights"].items()}
    tokens = letters(6, seed=1)

    def norm(x, gain):
        return gain * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)

    def block(own, x):
        def linear(name, y):
            return y @ own[f"mlp.{name}_proj.weight"].T + own[f"mlp.{name}_proj.bias"]

        y = norm(x, own["post_attention_layernorm.weight"])
        return linear("down", linear("gate", y) / (1 + np.exp(-linear("gate", y))) * linear("up", y))

    h = weights["model.embed_tokens.weight"][tokens[:-1]]
    h = h + block(layer(weights, 0), h) + block(layer(weights, 1), h)
    logits = norm(h, weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    loss = np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(h)), tokens[1:]])
    result = grow(cinch, "--glue 0")
    assert result["after"]["units"] == [32]
    assert result["after"]["loss"] == pytest.approx(loss, abs=SAME_LOSS)
    assert abs(result["before"]["loss"] - loss) > 100 * SAME_LOSS


def test_gluing_folds_the_gains_into_weights_and_state(cinch):
    cinch.train(TRAINED, EVEN, "model.bias=true")
    grow(cinch, "--glue 1")
    old, new = state("run"), state("new")
    powers = {"weights": 1, "adam_mean": -1, "adam_variance": -2}
    for kind, power in powers.items():
        assert_same_bits(layer(new[kind], 2), layer(old[kind], 3))
        glued, pair = layer(new[kind], 1), [layer(old[kind], index) for index in (1, 2)]
        for norm, up, down in (
            ("input_layernorm.weight", "self_attn.k_proj.weight", "self_attn.o_proj.weight"),
            ("post_attention_layernorm.weight", "mlp.gate_proj.weight", "mlp.down_proj.weight"),
        ):
            gains = [layer(old["weights"], index)[norm] for index in (1, 2)]
            folded = np.vstack([own[up] * gain**power for own, gain in zip(pair, gains, strict=True)])
            np.testing.assert_allclose(glued[up], folded, rtol=1e-6)
            np.testing.assert_array_equal(glued[down], np.hstack([own[down] for own in pair]))
            variance = pair[0][norm] * gains[0] ** 2 + pair[1][norm] * gains[1] ** 2
            np.testing.assert_allclose(glued[norm], {1: 1, -1: 0, -2: variance}[power], rtol=1e-6)
        biases = pair[0]["mlp.down_proj.bias"] + pair[1]["mlp.down_proj.bias"]
        np.testing.assert_array_equal(glued["mlp.down_proj.bias"], biases if power == 1 else biases / 2)


def test_gluing_an_empty_layer_keeps_the_function_under_lns(cinch):
    cinch.train(TRAINED, BOWTIE, "model.residual=lns")
    result = grow(cinch, "--append-layers 1:2 --glue 1")
    assert result["after"]["heads"] == [4, 8, 4, 4, 4]
    assert result["after"]["loss"] == pytest.approx(result["before"]["loss"], abs=SAME_LOSS)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (f"{BOWTIE} model.bias=true model.expand=project", "--split all"),
        (f"{BOWTIE} {EXPERTS} optimizer.kind=muon", "--split all"),
        (f"{MLP} model.norm=false optimizer.kind=sgd optimizer.momentum=0.9", "--split all:5"),
    ],
)
def test_glue_after_split_restores_every_bit(cinch, model, words):
    cinch.train(TRAINED, model)
    result = grow(cinch, words, target="split")
    assert result["after"]["layers"] == 8
    for size in ("units", "heads", "kv_heads"):
        assert sum(result["after"][size]) == sum(result["before"][size])
    grow(cinch, "--glue all", "split")
    old, new = state("run"), state("new")
    assert old.keys() == new.keys()
    for kind, tensors in old.items():
        assert_same_bits(tensors, new[kind])


def test_split_gives_the_first_channels_to_the_first_part_and_the_bias_to_the_second(cinch):
    cinch.train(TRAINED, EVEN, "model.bias=true model.heads=6 model.kv_heads=3 model.head_size=4")
    grow(cinch, "--split 1:10:4")
    whole, weights = layer(state("run")["weights"], 1), state("new")["weights"]
    first, second = layer(weights, 1), layer(weights, 2)
    for name, count in (("mlp.up_proj.bias", 10), ("self_attn.q_proj.weight", 16), ("self_attn.v_proj.weight", 8)):
        np.testing.assert_array_equal(first[name], whole[name][:count])
        np.testing.assert_array_equal(second[name], whole[name][count:])
    assert not first["mlp.down_proj.bias"].any()
    np.testing.assert_array_equal(second["mlp.down_proj.bias"], whole["mlp.down_proj.bias"])


def test_appended_channels_are_drawn_afresh_and_start_with_the_mean_variance(cinch):
    cinch.train(EVEN, SLIDING, "optimizer.lr=1e-3")
    grow(cinch, "--append-units 0:200 --append-layers 1:1")
    old, new = state("run"), state("new")
    up, down = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
    # Four standard errors of the deviation of 3,200 draws.
    assert new["weights"][up][64:].std() == pytest.approx(1 / 4, rel=0.05)
    assert not new["weights"][down][:, 64:].any()
    assert not new["adam_mean"][up][64:].any()
    np.testing.assert_allclose(new["adam_variance"][down][:, 64:], old["adam_variance"][down].mean(), rtol=1e-5)
    added, moved = (layer(new["weights"], index)["mlp.up_proj.weight"].ravel() for index in (2, 3))
    assert abs(np.corrcoef(added, moved)[0, 1]) < 4 / 32


def test_noise_parts_the_clones(cinch):
    cinch.train(EVEN)
    grow(cinch, "--clone-units --noise 0.2")
    name = "model.layers.1.mlp.down_proj.weight"
    halved, (left, right) = state("run")["weights"][name] / 2, np.hsplit(state("new")["weights"][name], 2)
    # Four standard errors of the deviation of 1,024 draws.
    assert ((left - right) / 2).std() == pytest.approx(0.2 * np.sqrt(np.mean(halved**2)), rel=0.09)
    assert model_of("new")["mlp_inner"] == 128
    assert "head_size" not in model_of("new")


def test_shards_in_and_out_change_nothing_and_the_run_carries_on_in_any_layout(cinch):
    cinch.train(TRAINED, EVEN, "train.steps=9 train.stop_after=6")
    cinch.run("reshard run sharded --ranks 4 parallel.tensor=2 parallel.pipeline=2")
    before = snapshot()
    words = "--glue 0 --split last --append-layers 0:1 --clone-stream --clone-channels"
    whole = grow(cinch, words)
    sharded = grow(cinch, f"{words} --ranks 6 parallel.tensor=3 threads=1", "sharded", "six")
    assert before.items() <= snapshot().items()
    assert sorted(Path("run").rglob("*")) == sorted(path for path in before if Path("run") in path.parents)
    assert whole["after"] == sharded["after"]
    six = state("six")
    for kind, tensors in state("new").items():
        assert_same_bits(tensors, six[kind])
    assert metrics("new") == metrics()

    cinch.run("train new/config.yaml")
    cinch.run("train six/config.yaml parallel=null", ranks=2)
    assert column("tokens", "new") == [step * BATCH * SEQUENCE for step in range(1, 10)]
    np.testing.assert_allclose(column("loss", "six"), column("loss", "new"), rtol=0, atol=ROUNDING)


def test_without_held_out_data_the_loss_is_that_of_the_next_step(cinch):
    # Both ends of this vocabulary take several blocks.
    cinch.train("model.vocab=300000 model.widths=null model.layers=1 train.steps=1 optimizer.kind=sgd")
    result = cinch.run(f"grow run new --append-layers last:1 --tokens {BATCH * SEQUENCE} train.steps=2")
    cinch.run("train new/config.yaml")
    rows = {line[:16].strip(): line[16:].split() for line in result.stdout.splitlines()}
    assert rows["layers"] == ["1", "2"]
    assert [float(loss) for loss in rows["loss"]] == pytest.approx([column("loss", "new")[1]] * 2, abs=SAME_LOSS)
    assert_mentions(result.stdout, "4 sequences of the next batches of", "train.txt")


def test_the_loss_on_a_named_file_is_what_eval_finds(cinch):
    cinch.train()
    letters(600, seed=2).tofile("held out é.txt")  # More than one batch.
    Path("train.txt").unlink()
    assert_mentions(cinch.refuse("grow run new --clone-units"), "train.txt", "--data", "--tokens 0")
    result = grow(cinch, "--clone-units --data 'held out é.txt' --tokens 100000")
    assert result["sequences"] == 600
    scores = json.loads(cinch.run("eval new 'held out é.txt' --json").stdout)
    assert result["after"]["loss"] == pytest.approx(scores["data"]["loss"], abs=SAME_LOSS)
    assert grow(cinch, "--clone-units --tokens 0", target="blind")["after"]["loss"] is None


def test_a_solved_bowtie_grows_trains_and_exports(cinch):
    cinch.train("model.width=32 'model.widths={bottleneck_ratio: 0.5, quantum: 8}'", EXPERTS)
    result = grow(cinch, "--clone-heads --append-units all:3 --split 0 train.steps=7")
    model = model_of("new")
    assert len(set(model["head_size"])) > 1
    assert model["moe"]["inner"] == result["after"]["units"]
    cinch.run("train new/config.yaml")
    assert_same_bits(cinch.weights("new"), state("new", 7)["weights"])
    for words, fragment in (("[2,2,3,2]", "even"), ("[2,2]", "one per layer"), ("[2,2,2,2] model.heads=null", "heads")):
        assert_mentions(cinch.refuse(f"plan tiny.yaml model.head_size={words}"), "model.head_size", fragment)


def test_bad_requests_are_refused(cinch):
    cinch.train("model.widths=[24,16,16,16] model.heads=[2,2,2,4] model.kv_heads=[1,2,1,2]")
    for words, *fragments in [
        ("new", "name what to do", "--clone-stream"),
        ("new --glue 0", "--glue 0", "layers 0 and 1", "width"),
        ("new --glue 1", "query heads per key/value head"),
        ("new --glue 2", "head size"),
        ("new --glue last", "no layer follows"),
        ("new --glue 1,2", "two pairs"),
        ("new --glue 4", "no layer 4", "0 to 3"),
        ("new --glue 1:2", "expected LAYERS"),
        ("new --split x", "such as"),
        ("new --split 2-1", "backwards"),
        ("new --split 0", "only one key/value head"),
        ("new --split 1:64", "64 MLP units"),
        ("new --split 3:4:1", "groups of 2"),
        ("new --append-heads 0:1", "multiple of 2"),
        ("new --append-units 3", "LAYERS:N"),
        ("new --append-units 3:0", "from 1"),
        ("new --append-units 3:99999999999999999999", "from 1"),
        ("new --append-layers all:1000", "--append-layers all:1000: the result is no valid model: model.layers"),
        ("new --append-layers all:1000000", "model.layers"),
        ("new --append-units 0:1048576", "no valid model: model.mlp_inner = ["),
        ("new --clone-units --noise nan", "--noise"),
        ("new --clone-units model.width=32", "model.width", "operations"),
        ("new --clone-units optimizer.lr=1", "optimizer.lr", "recipe"),
        ("new --clone-units --data absent.txt", "absent.txt"),
        ("train.steps=9 --clone-units", "NEW_RUN comes before"),
        ("run --clone-units", "already holds a run"),
        ("run/checkpoints/new --clone-units", "being read"),
    ]:
        assert_mentions(cinch.refuse("grow run", words), *fragments)
    assert_mentions(cinch.refuse("grow absent new --clone-units"), "absent", "does not exist")


@pytest.mark.parametrize(
    ("model", "words", "fragment"),
    [
        ("model.residual=sandwich", "--split 0", "model.residual = sandwich"),
        ("model.residual=keel", "--append-layers 0:1", "model.residual = keel"),
        ("model.residual=moda model.widths=null", "--append-heads all:1", "--clone-heads"),
        (f"{EXPERTS} model.widths=null", "--glue 0", "model.moe"),
        (MLP, "--clone-heads", "no attention"),
        ("model.kind=plain_mlp model.heads=null model.scaling.weight_variance=2", "--glue 0", "--clone-stream"),
        (f"{BOWTIE} model.tie_embeddings=true model.widths=[16,16,8,8]", "--clone-stream", "model.tie_embeddings"),
    ],
)
def test_what_is_not_well_defined_is_refused_by_name(cinch, model, words, fragment):
    cinch.train(model, "train.steps=1")
    assert_mentions(cinch.refuse("grow run new", words), words, fragment)


def test_damage_leaves_no_new_run_and_names_the_checkpoint_before(cinch):
    cinch.train("checkpoint.every=3")
    cut_short(checkpoint(6) / "rank-00000.h5")
    result = cinch.run("grow run new --clone-units --tokens 0", status=2)
    assert_mentions(result.stderr, "rank-00000.h5", "step-00000003")
    assert not Path("new").exists()
