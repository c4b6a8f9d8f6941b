"""Masked targets, and the boundaries of documents."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import (
    BINARY,
    MPIRUN,
    ROUNDING,
    SEQUENCE,
    TIMEOUT,
    TOKENS,
    assert_mentions,
    assert_same_bits,
    checkpoint,
    column,
    error_in,
    history,
    letters,
    metrics,
    read_checkpoint,
)

# The weights change by minus the gradient, and are large enough for the loss to tell tokens apart.
GRADIENT = "'optimizer={kind: sgd, lr: 1, clip: 0}' model.scaling.init_std=0.5 data.shuffle=false train.steps=1"
REPLICAS = "parallel.pipeline=1 parallel.tensor=1"
LAYOUTS = {
    "micro-batches": ("train.micro_batch=1", 1),
    "replicas": (REPLICAS, 2),
    "stages and shares": ("parallel.tensor=[1,2] parallel.vocab=true train.micro_batch=1", 3),
}
EOS, PAD = 10, 1


def write(name, ids, targets):
    """Writes ids of which only those at `targets` count."""
    np.save(f"{name}.npy", ids)
    np.isin(np.arange(len(ids)), targets).tofile(f"{name}.mask")


def step(cinch, name, *overrides, ranks=1):
    """The loss of one step on NAME.npy, and the weights after it as one vector."""
    run = f"{name}-{len(list(Path().glob(f'{name}-*')))}"
    cinch.train(GRADIENT, f"data.train={name}.npy output={run}", *overrides, ranks=ranks)
    weights = read_checkpoint(checkpoint(1, run))["weights"]
    return np.concatenate([column("loss", run), *(weights[tensor].ravel() for tensor in sorted(weights))])


def assert_close(left, right):
    np.testing.assert_allclose(left, right, rtol=ROUNDING, atol=ROUNDING)


def test_a_copy_of_the_data_without_its_mask_is_refused(cinch):
    for folder in "ab":
        Path(folder).mkdir()
        write(f"{folder}/ids", TOKENS, [5])
    Path("b/ids.mask").unlink()
    # One name, which is another file for each rank.
    job = [BINARY, "train", "../tiny.yaml", "data.train=/proc/self/cwd/ids.npy", f"output={Path('run').resolve()}"]
    a, b = (["-n", "1", "-wdir", Path(folder).resolve(), *job] for folder in "ab")
    command = [*MPIRUN, *a, ":", *b]
    result = subprocess.run(command, env=cinch.environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 2, result.stderr
    assert_mentions(error_in(result.stderr), "on rank 1", "ids.mask", "all ranks need the same files")


def test_the_loss_is_the_sum_over_counted_targets_over_their_number_in_any_layout(cinch):
    ids = letters(2)
    write("one", ids[: SEQUENCE + 1], [5])
    write("three", ids[SEQUENCE:], [2, 9, SEQUENCE])
    write("both", ids, [5, SEQUENCE + 2, SEQUENCE + 9, 2 * SEQUENCE])
    one, three = (step(cinch, name, "train.batch=1") for name in ("one", "three"))
    assert abs(one[0] - three[0]) > 0.05
    for layout, ranks in LAYOUTS.values():
        assert_close(step(cinch, "both", "train.batch=2", layout, ranks=ranks), (one + 3 * three) / 4)
    assert column("targets", "both-0") == [4]


def test_a_replica_without_targets_adds_nothing(cinch):
    ids = letters(2)
    write("first", ids[: SEQUENCE + 1], range(SEQUENCE + 1))
    write("both", ids, range(SEQUENCE + 1))
    Path("first.mask").unlink()
    assert_close(step(cinch, "both", "train.batch=2", REPLICAS, ranks=2), step(cinch, "first", "train.batch=1"))


@pytest.mark.parametrize("model", ["", "'model.moe={experts: 4, top_k: 2, inner: 8}'"], ids=["dense", "experts"])
def test_an_empty_step_leaves_all_state_untouched_and_is_no_divergence(cinch, model):
    write("data", letters(10), [3, 4, 6 * SEQUENCE + 7])
    recipe = "data.train=data.npy data.shuffle=false train.batch=2 train.steps=5 train.max_skipped=0"
    log = cinch.train(model, recipe, "checkpoint.every=1 checkpoint.keep=all", REPLICAS, ranks=2)
    assert_mentions(log, "step 2 is empty", "step 3 is empty", "step 5 is empty")
    assert column("targets") == [2, 0, 0, 1, 0]
    assert [line["step"] for line in metrics() if line.get("empty")] == [2, 3, 5]
    assert np.isfinite(column("loss") + column("grad_norm")).all()
    for state, tensors in read_checkpoint(checkpoint(1)).items():
        assert_same_bits(tensors, read_checkpoint(checkpoint(3))[state])

    # Nor does it age Adam's moments: the run is as if those batches were not there.
    write("short", np.delete(letters(10), np.s_[2 * SEQUENCE : 6 * SEQUENCE]), [3, 4, 2 * SEQUENCE + 7])
    cinch.train(model, recipe, "data.train=short.npy train.steps=2 output=short", REPLICAS, ranks=2)
    assert_same_bits(cinch.weights(), cinch.weights("short"))


def test_padding_and_named_masks_are_the_same_as_a_mask_beside_the_file(cinch):
    ids = np.where(np.random.default_rng(1).random(len(TOKENS)) < 0.4, PAD, TOKENS)
    write("masked", ids, np.flatnonzero(ids != PAD))
    np.save("plain.npy", ids)
    for index, part in enumerate(np.split(ids, [100])):
        part.astype("<u2").tofile(f"token_ids_{index}.npy")
    (ids[:100] != PAD).tofile("labels_0.npy")
    np.save("labels_1.npy", ids[100:] != PAD)
    ways = {
        "beside": "data.train=masked.npy",
        "padded": f"data.train=plain.npy data.pad={PAD}",
        "named": "'data.train={path: token_ids_*.npy, mask: labels_*.npy, dtype: uint16}'",
    }
    for run, way in ways.items():
        cinch.train(way, f"data.split=0.2 output={run}")
        assert history(run) == history("beside")
        assert metrics(run)[-1]["valid_loss"] == metrics("beside")[-1]["valid_loss"]
    assert max(column("targets", "beside")) < 4 * SEQUENCE

    assert "data.pad: was 1" in cinch.refuse("train tiny.yaml data.train=plain.npy data.split=0.2 output=padded")
    Path("masked.mask").unlink()
    assert "masks" in cinch.refuse("train tiny.yaml data.train=masked.npy data.split=0.2 output=beside")


def test_a_held_out_set_without_targets_is_reported(cinch):
    write("none", TOKENS, [])
    assert "every held-out target is masked" in cinch.train("data.valid=none.npy")
    assert "valid_loss" not in metrics()[-1]


def test_wrong_masks_and_ids_are_refused(cinch):
    for name, mask in {"short": bytes(320), "text": b"1" * 321}.items():
        np.save(f"{name}.npy", TOKENS)
        Path(f"{name}.mask").write_bytes(mask)
    for overrides, fragments in {
        "data.train=short.npy": ["short.mask", "320 bytes", "321 tokens"],
        "data.train=text.npy": ["text.mask", "position 0 is 49", "1 for a target"],
        "'data.train={path: text.npy, mask: ./*.mask}'": ["1 file", "2 files"],
        "data.pad=256": ["data.pad", "model.vocab = 256"],
        "data.eos=256": ["data.eos", "model.vocab = 256"],
        "data.documents=true": ["data.documents", "data.eos=ID"],
        "data.valid_documents=true data.split=0.2": ["data.valid_documents", "data.eos=ID"],
    }.items():
        assert_mentions(cinch.refuse("train tiny.yaml", overrides), *fragments)


def documents(*lengths):
    return [np.append(letters(4, seed)[: length - 1], EOS) for seed, length in enumerate(lengths)]


def write_apart(name, parts):
    """Gives each document a sequence of its own."""
    ids = np.concatenate([*(np.pad(part, (0, SEQUENCE - len(part)), constant_values=PAD) for part in parts), [PAD]])
    write(name, ids, [at for at, token in enumerate(ids) if token != PAD and at % SEQUENCE > 0])


def test_packed_documents_train_as_if_each_were_alone(cinch):
    lengths = (5, 2, 9, 1, 12, 3)
    parts = documents(*lengths)
    write_apart("apart", parts)
    write("packed", np.concatenate([*parts, [PAD]]), np.setdiff1d(np.arange(2 * SEQUENCE), np.cumsum(lengths)))
    alone = step(cinch, "apart", "train.batch=6")
    for layout, ranks in LAYOUTS.values():
        packed = step(cinch, "packed", f"train.batch=2 data.documents=true data.eos={EOS}", layout, ranks=ranks)
        assert_close(packed, alone)
    assert abs(step(cinch, "packed", "train.batch=2")[0] - alone[0]) > 0.01
    message = cinch.refuse("train packed-0/config.yaml data.eos=11")
    assert "data.eos: was 10, now 11" in message


def test_validation_by_documents_cuts_and_pads_them(cinch):
    parts = documents(5, 1, 40, 16, 7)
    np.save("valid.npy", np.concatenate(parts)[:-1])
    # The lone end has no target, and the last document has no end.
    kept = [parts[0], parts[2][: SEQUENCE + 1], parts[3], parts[4][:-1]]
    losses = []
    for part in kept:
        write("one", np.pad(part, (0, SEQUENCE + 1 - len(part))), range(len(part)))
        losses.append(step(cinch, "one", "train.batch=1")[0])
    targets = [len(part) - 1 for part in kept]

    recipe = f"{GRADIENT} optimizer.lr=0 data.valid=valid.npy data.valid_documents=true data.eos={EOS} train.batch=2"
    assert "4 documents held out" in cinch.train(recipe)
    assert column("valid_loss") == pytest.approx([np.average(losses, weights=targets)], rel=ROUNDING)
    cinch.train(recipe, REPLICAS, "train.valid_sequences=3 data.documents=true output=capped", ranks=2)
    assert column("valid_loss", "capped") == pytest.approx([np.average(losses[:3], weights=targets[:3])], rel=ROUNDING)
