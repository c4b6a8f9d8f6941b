"""Which sequences a run reads, for training and for validation."""

import os
from pathlib import Path

import numpy as np
import pytest
from harness import BATCH, ROUNDING, SEQUENCE, TINY, TOKENS, column, history, letters, metrics, write_megatron

# A frozen model whose weights are large enough for the loss to tell sequences apart.
FROZEN = "optimizer.lr=0 model.scaling.init_std=0.5"


def valid_loss(run="run"):
    return metrics(run)[-1]["valid_loss"]


def training_loss(cinch, tokens):
    """The frozen model's loss over all sequences of `tokens`, taken as one batch."""
    tokens.tofile("batch.txt")
    cinch.train(FROZEN, f"data.train=batch.txt train.batch={len(tokens) // SEQUENCE} train.steps=1 output=batch")
    return pytest.approx(column("loss", "batch")[0], rel=ROUNDING)


@pytest.mark.parametrize("name", ["u2.npy", "i8.npy", "corpus.v1", "corpus.v1.bin", "corpus.v1.idx"])
def test_every_format_gives_the_losses_of_text(cinch, name):
    for kind in ("u2", "i8"):
        np.save(f"{kind}.npy", TOKENS.astype(kind))
    write_megatron("corpus.v1", TOKENS)
    cinch.train("data.valid=train.txt output=text")
    cinch.train(f"data.train={name} data.valid={name}")
    assert history() == history("text")
    assert valid_loss() == valid_loss("text")


def test_inputs_in_a_file_are_relative_to_it_and_other_paths_to_the_working_directory(cinch):
    Path("job").mkdir()
    Path("job/settings.yaml").write_text(TINY)
    os.rename("train.txt", "job/train.txt")
    letters(3).tofile("valid.txt")
    cinch.run("train job/settings.yaml data.valid=valid.txt")
    assert "valid_loss" in metrics("run")[-1]


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("", 1),
        ("train.micro_batch=4", 1),
        ("parallel.pipeline=1 train.micro_batch=2", 2),
        ("parallel.tensor=[2,1] train.micro_batch=3", 3),
        ("parallel.pipeline=2 train.micro_batch=2", 4),
    ],
)
def test_validation_counts_each_of_13_sequences_once(cinch, layout, ranks):
    held_out = letters(13, seed=1)
    held_out.tofile("valid.txt")
    cinch.train(FROZEN, layout, "data.valid=valid.txt train.batch=12 train.steps=1", ranks=ranks)
    assert valid_loss() == training_loss(cinch, held_out)


def test_validation_with_fewer_sequences_than_replicas(cinch):
    held_out = letters(1, seed=1)
    held_out.tofile("valid.txt")
    cinch.train(FROZEN, "data.valid=valid.txt parallel.pipeline=1", ranks=2)
    assert valid_loss() == training_loss(cinch, held_out)


@pytest.mark.parametrize("cap", [5, 100])
def test_valid_sequences_takes_the_first_ones(cinch, cap):
    cinch.train(FROZEN, f"data.valid=train.txt train.valid_sequences={cap}")
    assert valid_loss() == training_loss(cinch, TOKENS[: cap * SEQUENCE + 1])


def test_validation_runs_when_due_and_at_the_last_step_and_changes_no_training(cinch):
    cinch.train("train.steps=7 data.valid=train.txt train.valid_every=3")
    assert [line["step"] for line in metrics() if "valid_loss" in line] == [3, 6, 7]
    cinch.train("train.steps=7 output=plain")
    assert history() == history("plain")


def test_split_holds_out_the_end_and_never_trains_on_it(cinch):
    assert "5 sequences held out" in cinch.train("data.split=0.25")
    kept, held_out = np.split(TOKENS, [-5 * SEQUENCE - 1])
    kept.tofile("kept.txt")
    held_out.tofile("valid.txt")
    cinch.train("data.train=kept.txt data.valid=valid.txt output=apart")
    assert history() == history("apart")
    assert valid_loss() == valid_loss("apart")


def batches(cinch, overrides, run):
    """The sequences of each step of two epochs.

    Sequence i repeats token i, and plain SGD moves only the embedding rows of the tokens that a step reads.
    """
    np.save("marked.npy", np.arange(len(TOKENS)) // SEQUENCE)
    common = f"data.train=marked.npy optimizer.kind=sgd optimizer.momentum=0 optimizer.weight_decay=0 {overrides}"
    cinch.train(common, f"optimizer.lr=0 train.steps=1 output={run}-start")
    cinch.train(common, f"optimizer.lr=0.1 train.steps=10 checkpoint.every=1 checkpoint.keep=10 output={run}")
    folders = [f"{run}-start", *sorted(Path(run, "checkpoints").iterdir())]
    tables = [cinch.weights(folder)["model.embed_tokens.weight"] for folder in folders]
    return [np.flatnonzero(moved.any(axis=1)).tolist() for moved in np.diff(tables, axis=0)]


def test_without_shuffling_steps_read_in_order_and_wrap(cinch):
    assert batches(cinch, "data.shuffle=false", "run") == 2 * np.arange(20).reshape(5, BATCH).tolist()


def test_each_epoch_reads_every_sequence_once_in_an_order_set_by_the_seed(cinch):
    steps = batches(cinch, "", "run")
    for epoch in (steps[:5], steps[5:]):
        assert sorted(np.concatenate(epoch)) == list(range(20))
    assert steps[:5] != steps[5:]
    assert steps != batches(cinch, "train.seed=1", "reseeded")


def test_a_bowtie_and_its_twin_see_the_same_batches(cinch):
    assert batches(cinch, "", "bowtie") == batches(cinch, "model.widths=null", "twin")
