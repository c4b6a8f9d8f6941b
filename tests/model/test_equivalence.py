"""The learning rates of the equivalence principle, against the tangent kernel of the networks that cinch draws."""

import json
import re

import numpy as np
import pytest
from first_step import FirstStep, start_of
from harness import ROUNDING, assert_mentions, checkpoint, column, history, letters
from manifests import edit_manifest

PLAIN = "model.kind=plain_mlp model.heads=null model.widths=null"
EQUIVALENCE = "model.scaling.learning_rates=equivalence"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CURVES = {
    "relu": lambda z: (np.maximum(z, 0), z > 0),
    "tanh": lambda z: (np.tanh(z), 1 - np.tanh(z) ** 2),
}


def derivative_sums(weights, activation, layers, skip):
    """By tensor, the sums of the squares and of the sizes of one logit's derivatives, as a mean over the tokens.

    A matrix's derivatives are the outer product of its input and of the gradient at its output.
    """

    def sums(*vectors):
        return np.array([np.prod([(np.abs(one) ** power).sum(1) for one in vectors], 0).mean() for power in (2, 1)])

    z, passed = weights[EMBEDDING], []
    for prefix in (f"model.layers.{layer}.linear." for layer in range(layers)):
        values, slopes = CURVES[activation](z)
        passed.append((prefix, values, slopes))
        z = values @ weights[prefix + "weight"].T + weights[prefix + "bias"] + (skip * z if skip else 0)
    found = {HEAD: sums(z)}
    gradient = np.roll(weights[HEAD], -1, 0)
    for prefix, values, slopes in reversed(passed):
        found |= {prefix + "weight": sums(gradient, values), prefix + "bias": sums(gradient)}
        gradient = gradient @ weights[prefix + "weight"] * slopes + (skip * gradient if skip else 0)
    return found | {EMBEDDING: sums(gradient)}


@pytest.mark.parametrize(
    ("activation", "widths", "skip"),
    [
        ("relu", [384, 256, 512, 256, 384, 512, 256, 384], 0),
        ("tanh", [384, 256, 512, 256, 384, 512, 256, 384], 0),
        ("tanh", [256] * 8, 0.7),
    ],
)
def test_every_tensor_adds_an_equal_part_to_the_tangent_kernel(cinch, activation, widths, skip):
    """With -s, it prints the manual's table."""
    model = (
        f"{PLAIN} model.activation={activation} model.skip={skip} model.width=256 model.layers={len(widths)} "
        f"'model.widths={widths}'"
    )
    step = FirstStep(cinch, f"{model} {EQUIVALENCE}", lr=1024)
    rates = step.sgd_rates(), step.adam_rates()
    names = list(step.weights)
    draws = [
        derivative_sums(start_of(cinch, f"{model} train.seed={seed}")[0], activation, len(widths), skip)
        for seed in range(16)
    ]
    # By draw, tensor and optimizer. Times the number of tensors, an equal part of a kernel of 1 is 1.
    uniform = np.array([[draw[name] for name in names] for draw in draws])
    parts = len(names) * uniform * [[of[name] for of in rates] for name in names]
    (sgd, adam), error = parts.mean(0).T, parts[..., 0].std(0, ddof=1).max() / np.sqrt(len(draws))
    sgd_ratio, adam_ratio = uniform.mean(0).max(0) / uniform.mean(0).min(0)
    print(
        f"\n{activation}, skip {skip}: SGD {sgd.min():.2f} to {sgd.max():.2f} +- {error:.2f}, "
        f"uniform {sgd_ratio:.0f}x; AdamW {adam.min():.2f} to {adam.max():.2f}, uniform {adam_ratio:.0f}x"
    )
    # One ReLU network's parts vary by up to sqrt(5 sum(1 / width)) = 0.35, which leaves 0.09 in the mean of 16.
    np.testing.assert_allclose(sgd, 1, rtol=0.2 if activation == "relu" else 0.1)
    # A Gaussian's mean size is 0.8 of its RMS, and 0.56 if ReLU zeroes half. A matrix has two such factors.
    assert adam.min() > (0.8 * 0.56**2 if activation == "relu" else 0.8 * 0.8**2) and adam.max() < 1
    assert min(sgd_ratio, adam_ratio) > 100


def sgd_rates(cinch, activation, layers):
    """Of the biases, and of the weights times their fan-in, by layer."""
    model = f"{PLAIN} {EQUIVALENCE} model.activation={activation} model.layers={layers} model.width=64"
    rates = FirstStep(cinch, model, lr=1024).sgd_rates()
    biases, weights = (
        np.array([rates[f"model.layers.{layer}.linear.{name}"] for layer in range(layers)])
        for name in ("bias", "weight")
    )
    return biases, 64 * weights


def test_relu_rates_go_over_the_depth_and_tanhs_biases_over_the_layers_number(cinch):
    for layers in (4, 16):
        biases, weights = sgd_rates(cinch, "relu", layers)
        np.testing.assert_allclose(biases, 1 / (2 * layers + 2), rtol=1e-3)
        np.testing.assert_allclose(weights, 2 / (2 * layers + 2), rtol=1e-3)
    # Far from the input, K is 1 / 2l, and a gradient's squares fall by l / L on their way back to layer l.
    biases, weights = sgd_rates(cinch, "tanh", 64)
    np.testing.assert_allclose(biases[31:], 1 / (2 * np.arange(32, 65)), rtol=0.1)
    np.testing.assert_allclose(weights[31:], 1, rtol=0.1)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_sgd_moves_a_tokens_own_logits_alike_at_every_width_and_depth(cinch, activation):
    """The principle fixes the kernel's diagonal, so this takes one token, and few outputs beside the width."""
    np.save("few.npy", letters(4) % 4)
    model = f"{PLAIN} model.activation={activation} model.vocab=4 model.width=64 model.layers=2"
    one_token = "optimizer.kind=sgd optimizer.clip=0 --windows 1 --length 1 --steps 1 --draws 16"

    def logits(words):
        found = cinch.run("analyze tiny.yaml few.npy", model, one_token, words, "--coordinates width,both --json")
        return [check["lines"]["logits"] for check in json.loads(found.stdout)["coordinates"]]

    assert max(line["spread"] for line in logits(EQUIVALENCE)) < 1.5
    assert min(line["spread"] for line in logits("optimizer.lr=1e-4")) > 3


def test_a_mixed_layout_trains_as_one_rank(cinch):
    recipe = f"{PLAIN} {EQUIVALENCE} model.activation=tanh model.tie_embeddings=true optimizer.lr=1"
    cinch.train(recipe)
    cinch.train(recipe, "parallel.tensor=[2,1] output=mixed", ranks=6)
    np.testing.assert_allclose(column("loss", "mixed"), column("loss"), rtol=ROUNDING)


def test_a_run_from_before_the_key_keeps_its_one_learning_rate(cinch):
    step = FirstStep(cinch, PLAIN)
    for rates in (step.adam_rates(), step.sgd_rates()):
        assert rates == pytest.approx(dict.fromkeys(rates, 1), rel=1e-3)

    def forget(manifest):
        manifest["settings"], count = re.subn(r" *learning_rates: uniform\n", "", manifest["settings"])
        assert count == 1

    cinch.train(PLAIN, "output=unbroken")
    cinch.train(PLAIN, "train.stop_after=3")
    edit_manifest(checkpoint(3), forget)
    assert_mentions(cinch.refuse("train tiny.yaml", PLAIN, EQUIVALENCE), "was uniform, now equivalence")
    assert "branching" in cinch.train(PLAIN, EQUIVALENCE, "train.resume_from=run output=branch")
    assert "resuming after step 3" in cinch.train(PLAIN)
    assert history() == history("unbroken")


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ("", ["learning_rates", "kind is standard"]),
        (f"{PLAIN} optimizer.kind=muon", ["learning_rates", "Muon"]),
        (f"{PLAIN} model.layers=200 model.scaling.weight_variance=4", ["learning_rates", "explodes", "critical"]),
        (f"{PLAIN} model.scaling.stds.lm_head.weight=0", ["learning_rates", "vanishes"]),
    ],
)
def test_what_the_principle_does_not_cover_is_refused(cinch, arguments, fragments):
    assert_mentions(cinch.refuse("plan tiny.yaml", EQUIVALENCE, arguments), *fragments)
