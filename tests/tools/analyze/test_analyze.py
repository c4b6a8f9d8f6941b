"""`cinch analyze` against NumPy, and as a command."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import depth_reference
import numpy as np
import pytest
import yaml
from harness import BINARY, ROUNDING, TOKENS, assert_mentions, checkpoint, letters, snapshot, write_safetensors
from vocabularies import trained

RESULTS = Path("run/analysis/step-00000006")
COMMON = {"angular", "causal", "permutation", "pruning", "lens", "entropy", "units"}
SMALL = "--windows 2 --length 12"

EVEN = "model.widths=null model.layers=5 model.kv_heads=1"
# Layer 0 is wider than the embedding and the last is narrower. Two pairs can swap, of which one has unlike successors.
UNEVEN = "model.layers=6 model.widths=[24,8,24,8,20,12] model.scaling.kind=mup"
EXPERTS = "model.moe.experts=4 model.moe.top_k=2 model.moe.inner=10"
DESIGNS = ["pre_ln", "sandwich", "lns", "deepnorm", "keel", "moda", "hc", "mhc", "block_attnres", "full_attnres"]


def design(kind, block=3):
    return f"model.residual={kind}" + (f" model.residual.block={block}" if kind == "block_attnres" else "")


RECIPES = [
    *(f"{design(kind)} {EVEN}" for kind in DESIGNS),
    *(f"{design(kind)} {UNEVEN}" for kind in DESIGNS if kind != "moda"),
    *(f"{design(kind)} {EVEN} {EXPERTS}" for kind in ("moda", "mhc")),
    *(f"model.expand={how} {UNEVEN}" for how in ("zero", "project", "project_all")),
    f"{design('block_attnres', 4)} {UNEVEN} {EXPERTS}",
    f"{design('hc')} model.residual.sum_before_norm=true model.tie_embeddings=true",
    f"{design('full_attnres')} model.layers=1 model.widths=[8]",
]


def train_from_random_weights(cinch, recipe):
    """At their initial values, gains and routing parameters would hide most mistakes."""
    cinch.train(recipe, "train.steps=1 output=shapes")
    random = np.random.default_rng(1)

    def drawn(name, values):
        if name.endswith(("norm.weight", "key_gain", "static")):
            return values + random.normal(0, 0.3, values.shape)
        return random.normal(0, values.shape[1] ** -0.5 if values.ndim == 2 else 0.7, values.shape)

    weights = {name: drawn(name, values).astype(np.float32) for name, values in cinch.weights("shapes").items()}
    write_safetensors("random.safetensors", weights)
    cinch.train(recipe, "model.init_from=random.safetensors")


def analyze(cinch, *arguments):
    return json.loads(cinch.run("analyze", *arguments, "threads=1 --json").stdout)


def assert_agrees_with_numpy(cinch, analyses, tokens=TOKENS, tolerance=2e-5, **marks):
    settings, weights = yaml.safe_load(Path("run/config.yaml").read_text())["model"], cinch.weights()
    for name, found in analyses.items():
        wanted = depth_reference.expected(name, found, settings, weights, tokens, **marks)
        assert found.keys() - wanted.keys() <= {"windows", "length", "starts", "flops", "seconds", "threshold"}
        for key, values in wanted.items():
            np.testing.assert_allclose(
                np.array(found[key], float), values, tolerance, tolerance, err_msg=f"{name} {key}"
            )


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_analysis_agrees_with_numpy(cinch, recipe):
    train_from_random_weights(cinch, recipe)
    analyses = analyze(cinch, "run train.txt", SMALL, "--threshold units=0.5,causal=0.6")["analyses"]
    own = {"routing"} if "attnres" in recipe else {"mixing"} if "hc " in recipe else set()
    assert analyses.keys() == COMMON | own
    assert_agrees_with_numpy(cinch, analyses)


def analyze_weights(cinch, name, weights, recipe, only):
    """Of a model with these weights, and the recipe's initial ones for the rest."""
    cinch.train(recipe, f"train.steps=1 optimizer.lr=0 output={name}-start")
    Path(name).mkdir()
    write_safetensors(f"{name}/weights.safetensors", cinch.weights(f"{name}-start") | weights)
    settings = yaml.safe_load(Path(f"{name}-start/config.yaml").read_text())
    settings["model"]["init_from"] = "weights.safetensors"
    Path(name, "config.yaml").write_text(yaml.safe_dump({key: settings[key] for key in ("model", "data")}))
    return analyze(cinch, name, "train.txt --only", only, SMALL)["analyses"]


def test_hyper_connections_start_with_the_distances_and_causal_scores_of_pre_ln(cinch):
    train_from_random_weights(cinch, EVEN)
    plain = analyze(cinch, "run train.txt --only angular,causal", SMALL)["analyses"]
    streams = analyze_weights(cinch, "hc", cinch.weights(), f"{EVEN} {design('hc')}", "angular,causal")
    for name in plain:
        # The streams are copies of Pre-LN's, so only the order of f32 sums differs.
        both = (np.array(found[name]["matrix"], float) for found in (streams, plain))
        np.testing.assert_allclose(*both, rtol=ROUNDING, err_msg=name)


@pytest.mark.parametrize("shape", [EVEN, UNEVEN])
def test_a_skipped_layer_is_one_whose_outputs_are_zeroed(cinch, shape):
    train_from_random_weights(cinch, shape)
    weights = cinch.weights()
    intact = analyze(cinch, "run train.txt --only pruning", SMALL)["analyses"]["pruning"]
    for layer in 0, 2, len(intact["increase"]) - 1:
        names = (f"model.layers.{layer}.{part}_proj.weight" for part in ("self_attn.o", "mlp.down"))
        zeroed = weights | {name: 0 * weights[name] for name in names}
        loss = analyze_weights(cinch, f"without-{layer}", zeroed, shape, "pruning")["pruning"]["loss"]
        assert loss != intact["loss"]
        # Adding zeros rounds nothing.
        assert loss == pytest.approx(intact["loss"] + intact["increase"][layer], rel=1e-12)


def test_documents_and_padding_count_as_in_training(cinch):
    train_from_random_weights(cinch, f"{EVEN} data.documents=true data.eos=101 data.pad=97")
    analyses = analyze(cinch, "run train.txt --windows 6 --length 40")["analyses"]
    assert_agrees_with_numpy(cinch, analyses, eos=101, pad=97)


@pytest.mark.skipif(not Path(BINARY).with_name("libcinch_emulated.so").exists(), reason="built without CUDA")
@pytest.mark.parametrize("recipe", [f"{design('mhc')} {EXPERTS}", design("block_attnres"), f"{design('moda')} {EVEN}"])
def test_the_emulated_gpu_agrees(cinch, recipe):
    train_from_random_weights(cinch, recipe)
    command = "run train.txt --windows 1 --length 8 --force device=emulated"
    exact = analyze(cinch, command, "train.precision=fp32")
    assert_agrees_with_numpy(cinch, exact["analyses"])
    rounded = analyze(cinch, command, "train.precision=bf16 --only angular,lens,units")
    assert (rounded["device"], rounded["precision"]) == ("emulated", "bf16")
    # bf16 keeps 8 bits, through some tens of roundings.
    for name, key in [("angular", "matrix"), ("lens", "cross_entropy"), ("units", "evenness")]:
        both = (np.array(result["analyses"][name][key], float) for result in (rounded, exact))
        np.testing.assert_allclose(*both, rtol=16 * 2**-8)


def test_it_writes_json_and_pictures_and_leaves_the_run_alone(cinch):
    cinch.train("data.split=0.25 parallel.pipeline=2", design("hc"), EXPERTS, ranks=2)
    before = snapshot()
    result = cinch.run("analyze run --windows 1")
    changed = {path for path, _ in snapshot().items() ^ before.items()}
    assert {path for path in changed if RESULTS not in path.parents} == {RESULTS, *RESULTS.parents[:2]}
    assert_mentions(result.stderr, "analysing on cpu in fp32", "FLOP, about")
    assert_mentions(result.stdout, "permutation", f"wrote {RESULTS}")
    found = json.loads((RESULTS / "analysis.json").read_text())
    assert (found["format"], found["version"], found["model"]["step"]) == ("cinch-analysis", 1, 6)
    assert {one["length"] for one in found["analyses"].values()} == {16}
    assert {path.stem for path in RESULTS.glob("*.svg")} == COMMON | {"mixing", "lens-top5", "experts"}
    for path in RESULTS.glob("*.svg"):
        assert ElementTree.parse(path).getroot().tag == "{http://www.w3.org/2000/svg}svg"
    assert "participation_ratio" in result.stdout and "participation ratio" in (RESULTS / "units.svg").read_text()
    # Fifteen sequences were trained on.
    assert_agrees_with_numpy(cinch, {"pruning": found["analyses"]["pruning"]}, TOKENS[15 * 16 :])


def test_windows_follow_the_seed_and_the_flags(cinch):
    held_out = letters(3, seed=5)
    held_out.tofile("valid.txt")
    cinch.train("data.valid=valid.txt")

    def run(flags):
        analyses = analyze(cinch, "run --force --only lens,pruning", flags)["analyses"]
        return {name: one | {"seconds": 0} for name, one in analyses.items()}

    first = run("--windows lens=5,2 --length 8 --length pruning=48")
    assert [(one["windows"], one["length"]) for one in first.values()] == [(5, 8), (2, 48)]
    assert_agrees_with_numpy(cinch, first, held_out)
    assert run("--windows 5 --length 8")["lens"] == first["lens"]
    assert run("--windows 5 --length 8 --seed 1")["lens"]["starts"] != first["lens"]["starts"]


def test_results_are_replaced_only_by_force(cinch):
    cinch.train()
    cinch.run("analyze run train.txt --only lens", SMALL)
    (RESULTS / "notes.txt").write_text("mine")
    assert_mentions(cinch.refuse(f"analyze {checkpoint(6)} train.txt"), "analysis.json exists", "--force")
    before = snapshot()
    estimate = cinch.run("analyze run train.txt --dry-run").stdout
    assert estimate.count("FLOP, about") == len(COMMON) and snapshot() == before
    cinch.run("analyze run train.txt --only units --force", SMALL)
    assert {path.name for path in RESULTS.iterdir()} == {"analysis.json", "units.svg", "notes.txt"}


def test_a_model_without_a_run(cinch):
    cinch.train()
    shutil.copytree(checkpoint(6), "kept")
    assert "-o" in cinch.refuse("analyze kept train.txt")
    assert "checkpoints" in cinch.refuse("analyze kept train.txt -o kept")
    alone = analyze(cinch, "kept train.txt --only pruning -o 'résultats 1'", SMALL)
    assert json.loads(Path("résultats 1/analysis.json").read_text()) == alone

    Path("imported").mkdir()
    weights = cinch.weights()
    write_safetensors("imported/weights.safetensors", weights)
    Path("imported/config.yaml").write_text("extends: ../tiny.yaml\nmodel: {init_from: weights.safetensors}\n")
    imported = analyze(cinch, "imported train.txt --only pruning", SMALL)
    assert imported["model"]["step"] is None and Path("imported/analysis/pruning.svg").exists()
    assert imported["analyses"]["pruning"]["increase"] == alone["analyses"]["pruning"]["increase"]

    write_safetensors("imported/weights.safetensors", {name: np.float32(1e30) * w for name, w in weights.items()})
    assert "not finite" in cinch.run("analyze imported train.txt -o never", status=1).stderr
    assert not Path("never").exists()


def test_data_that_does_not_suit_the_model_is_refused_as_by_eval(cinch):
    tokenizer = trained("gpt2")
    tokenizer.save("tokenizer.json")
    size = tokenizer.get_vocab_size()
    np.save("old.npy", TOKENS.astype(np.uint16))
    np.save("beyond.npy", np.full(40, size, np.uint16))
    recipe = f"model.vocab={size + 600} data.train=old.npy train.steps=1"
    cinch.train(recipe, "data.tokenizer=tokenizer.json data.split=0.2")
    cinch.train(recipe, "data.valid=old.npy output=ids")
    Path("old.npy").rename("new.npy")
    for arguments, *fragments in [
        ("run", "old.npy", "data.train=PATH"),
        ("ids", "old.npy", "data.valid=PATH"),
        ("run train.txt", "is text", "cinch data prepare"),
        ("ids train.txt", "is text", "--tokenizer bytes"),
        ("run beyond.npy", f"the id {size}", "--tokenizer"),
        ("run new.npy data.tokenizer=bytes", "--tokenizer"),
    ]:
        message = cinch.refuse("analyze", arguments)
        assert message == cinch.refuse("eval", arguments)
        assert_mentions(message, *fragments)
    for arguments in "run data.train=new.npy", "ids train.txt --tokenizer bytes":
        assert analyze(cinch, arguments, "--only pruning", SMALL)["analyses"].keys() == {"pruning"}


def test_mistakes_are_refused(cinch):
    cinch.train()
    Path("two.txt").write_text("ab")
    np.save("high.npy", np.full(40, 300, np.uint16))
    for arguments, *fragments in [
        ("missing train.txt", "missing does not exist"),
        ("run", "no held-out data"),
        ("run missing.txt", "missing.txt"),
        ("run two.txt", "two.txt holds 2 tokens"),
        ("run high.npy", "high.npy", "300"),
        ("run train.txt data.valid=train.txt", "keep one"),
        ("run train.txt --only lense", "'lense'", "lens"),
        ("run train.txt --only routing", "pre_ln has no sources"),
        ("run train.txt --windows 0", "--windows 0", "from 1 to 65536"),
        ("run train.txt --windows lens=1e3", "--windows lens=1e3"),
        ("run train.txt --length depth=8", "'depth'"),
        ("run train.txt --length 321", "322 tokens", "321"),
        ("run train.txt --threshold 0.1", "NAME=VALUE"),
        ("run train.txt --threshold lens=0.1", "NAME=VALUE"),
        ("run train.txt --threshold causal=nan", "causal=nan"),
        ("run train.txt model.layers=2", "model.layers"),
        ("run train.txt parallel.tensor=2", "one rank"),
        ("run train.txt -o run/checkpoints/new", "checkpoints"),
        ("run train.txt -o train.txt", "cannot write to train.txt"),
    ]:
        assert_mentions(cinch.refuse("analyze", arguments), *fragments)
    assert "one rank" in cinch.refuse("analyze run train.txt", ranks=2)
