"""Running the same command again carries on exactly, or refuses and touches nothing."""

import os
import resource
import shutil
import signal
from pathlib import Path
from subprocess import DEVNULL

import h5py
import numpy as np
import pytest
from harness import (
    ROUNDING,
    TIMEOUT,
    TINY,
    TOKENS,
    assert_mentions,
    assert_same_bits,
    checkpoint,
    column,
    cut_short,
    error_in,
    history,
    letters,
    metrics,
    saved_plan,
    saved_steps,
    snapshot,
    wait_for,
    write_megatron,
)

ENDLESS = "train.steps=1000000"


def assert_matches_unbroken_run(cinch, *overrides, ranks=1):
    cinch.train(*overrides, "output=unbroken", ranks=ranks)
    assert history() == history("unbroken")
    assert_same_bits(cinch.weights(), cinch.weights("unbroken"))


def assert_close_to_unbroken_run(cinch):
    cinch.train("output=unbroken")
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "unbroken"), rel=ROUNDING)


def test_a_finished_run_is_left_alone(cinch):
    cinch.train()
    before = snapshot()
    assert_mentions(cinch.train(), "already at step 6", "train.steps")
    assert snapshot() == before


@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        ("'optimizer.schedule={kind: cosine, warmup: 3}'", 1),
        ("'optimizer.schedule={kind: wsd, warmup: 3, decay: 10}'", 1),
        ("'optimizer.schedule={kind: power, warmup: 3, a: 0.0003, b: -0.5, c: 1}'", 1),
        ("optimizer.schedule.kind=cosine optimizer.kind=sgd optimizer.momentum=0.9", 1),
        ("optimizer.schedule.kind=cosine parallel.pipeline=2 model.tie_embeddings=true", 4),
    ],
)
def test_a_decayed_rate_is_not_taken_for_the_peak(cinch, recipe, ranks):
    recipe += " train.steps=20 optimizer.lr=3e-4"
    cinch.train(recipe, "train.stop_after=14", ranks=ranks)
    assert saved_steps() == [14]
    assert cinch.train(recipe, ranks=ranks).count("resuming after step 14") == 1
    rates = column("lr")
    assert rates[19] < rates[14] < rates[13] < max(rates)
    assert_matches_unbroken_run(cinch, recipe, ranks=ranks)


@pytest.mark.parametrize("stops", [[5], [7], [10], [5, 7, 10]], ids=str)
def test_the_shuffle_carries_on_within_and_between_epochs(cinch, stops):
    for stop in stops:
        assert "4.00 epochs" in cinch.train(f"train.steps=20 train.stop_after={stop}")
    cinch.train("train.steps=20")
    assert_matches_unbroken_run(cinch, "train.steps=20")


@pytest.mark.parametrize("every", [1, 7])
def test_a_killed_run_has_each_step_once(cinch, every):
    with cinch.start("train tiny.yaml", ENDLESS, f"checkpoint.every={every}", stderr=DEVNULL) as job:
        log = Path("run/metrics.jsonl")
        wait_for(lambda: log.exists() and log.read_text().count("\n") >= 10 and saved_steps(), job)
        job.kill()
        assert job.wait(TIMEOUT) == -signal.SIGKILL
    last = log.read_text().count("\n") + 3
    assert "resuming after step" in cinch.train(ENDLESS, f"train.stop_after={last}")
    assert column("step") == list(range(1, last + 1))
    assert_matches_unbroken_run(cinch, ENDLESS, f"train.stop_after={last}")


def test_a_half_written_checkpoint_is_passed_over_and_saved_again(cinch):
    cinch.train("checkpoint.every=3")
    partial = checkpoint(6).rename("run/checkpoints/partial-step-00000006")
    (partial / "manifest.json").unlink()
    cut_short(partial / "rank-00000.h5")
    assert_mentions(cinch.train(), partial.name, "resuming after step 3")
    assert sorted(Path("run/checkpoints").iterdir()) == [checkpoint(3), checkpoint(6)]
    assert_matches_unbroken_run(cinch)


@pytest.mark.parametrize("tail", ['{"step":4,"lo', '{"step":4}', "\0" * 40], ids=["torn", "no newline", "zeros"])
def test_a_torn_last_line_of_metrics_is_dropped(cinch, tail):
    cinch.train("train.stop_after=3")
    with open("run/metrics.jsonl", "a") as log:
        log.write(tail)
    cinch.train()
    assert_matches_unbroken_run(cinch)


def test_a_run_killed_before_its_first_checkpoint_starts_again(cinch):
    cinch.train("train.stop_after=3")
    shutil.rmtree(checkpoint(3))
    cinch.train()
    assert_matches_unbroken_run(cinch)


@pytest.mark.parametrize(
    "change",
    [
        "device=cpu",
        "checkpoint.every=2 checkpoint.keep=1",
        "data.valid=train.txt train.valid_every=1 train.valid_sequences=3",
        "log.every=1 log.progress=lines",
        "train.stop_after=6",
        "train.recompute=full",
        "train.steps=9",
        "model.init_from=never-opened.safetensors",
        "data.train=copy.txt",
        "data.train=copy.npy",
        "data.train=copy.idx",
    ],
)
def test_a_change_outside_the_recipe_keeps_every_bit(cinch, change):
    TOKENS.tofile("copy.txt")
    np.save("copy.npy", TOKENS.astype(np.int64))
    write_megatron("copy", TOKENS)
    cinch.train("train.stop_after=3")
    assert "resuming after step 3" in cinch.train(change)
    assert_matches_unbroken_run(cinch, change if change.startswith("train.steps") else "")


def test_a_run_may_be_moved(cinch):
    cinch.train("train.stop_after=3 output=elsewhere")
    os.rename("elsewhere", "run")
    assert "resuming after step 3" in cinch.train()
    assert_matches_unbroken_run(cinch)


@pytest.mark.parametrize("change", ["threads=2", "train.micro_batch=4"])
def test_threads_and_micro_batch_may_change(cinch, change):
    cinch.train("train.stop_after=3")
    assert "resuming after step 3" in cinch.train(change)
    assert_close_to_unbroken_run(cinch)


def test_the_layout_may_change_at_every_resume(cinch):
    cinch.train("train.stop_after=2 parallel.pipeline=1", ranks=4)
    cinch.train("train.stop_after=3 parallel.tensor=[2,1]", ranks=3)
    cinch.train("train.stop_after=4 parallel.pipeline=1", ranks=2)
    assert "resuming after step 4" in cinch.train()
    assert_close_to_unbroken_run(cinch)


def test_the_saved_layout_is_kept_until_a_given_key_disagrees(cinch):
    fresh = cinch.plan("tiny.yaml --ranks 2 parallel.bypass=false")
    cinch.train("train.stop_after=1 parallel.partition=[0.5]", ranks=2)
    first = saved_plan()
    assert first["stages"] != fresh["stages"]
    for stop, agreeing in [(2, ""), (3, "parallel.pipeline=2")]:
        cinch.train(f"train.stop_after={stop}", agreeing, ranks=2)
        assert saved_plan() == first
    cinch.train("parallel.bypass=false", ranks=2)
    assert saved_plan() == fresh


@pytest.mark.parametrize(
    ("key", "was", "now"),
    [
        ("model.vocab", "256", "300"),
        ("model.widths", "[24, 16, 8, 24]", "[24, 8, 16, 24]"),
        ("model.expand", "carry", "zero"),
        ("model.rope_theta", "10000", "500"),
        ("model.tie_embeddings", "false", "true"),
        ("data.sequence", "16", "8"),
        ("data.shuffle", "true", "false"),
        ("data.split", "0", "0.1"),
        ("train.batch", "4", "8"),
        ("train.seed", "0", "1"),
        ("train.steps", "6", "5"),
        ("optimizer.kind", "adamw", "sgd"),
        ("optimizer.lr", "0.003", "0.001"),
        ("optimizer.clip", "1", "0.5"),
        ("optimizer.schedule.warmup", "0", "2"),
    ],
)
def test_another_model_or_recipe_is_refused(cinch, key, was, now):
    cinch.train("train.stop_after=3")
    assert_mentions(cinch.refuse(f"train tiny.yaml '{key}={now}'"), f"{key}: was {was}, now {now}", "another `output`")


def test_every_difference_is_shown_once_per_job(cinch):
    cinch.train("train.stop_after=3")
    message = cinch.refuse("train tiny.yaml train.seed=1 optimizer.lr=0.1", ranks=2)
    assert message.count("train.seed: was 0, now 1") == message.count("optimizer.lr: was 0.003, now 0.1") == 1


@pytest.mark.parametrize(
    "tokens",
    [np.append(TOKENS[:-1], TOKENS[-1] ^ 1), TOKENS[::-1], np.append(TOKENS, letters(1))],
    ids=["one token", "reordered", "appended"],
)
def test_other_data_under_the_same_name_is_refused(cinch, tokens):
    cinch.train("train.stop_after=3")
    tokens.astype(np.uint8).tofile("train.txt")
    assert_mentions(cinch.refuse("train tiny.yaml"), "data.train", "train.txt", "restore the data")


def flip_a_weight(shard):
    content = bytearray(shard.read_bytes())
    with h5py.File(shard, "r") as file:
        content[file["weights/lm_head.weight/0_0"].id.get_offset()] ^= 1
    shard.write_bytes(content)


def flip_the_format(manifest):
    manifest.write_text(manifest.read_text().replace('"format":1', '"format":3', 1))


def edit_the_step(manifest):
    manifest.write_text(manifest.read_text().replace('"step":4', '"step":5'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00000.h5", flip_a_weight),
        ("rank-00000.h5", cut_short),
        ("rank-00000.h5", os.remove),
        ("manifest.json", edit_the_step),
        ("manifest.json", flip_the_format),
        ("manifest.json", cut_short),
        ("manifest.json", os.remove),
    ],
)
def test_a_damaged_checkpoint_is_named_passed_over_and_not_deleted(cinch, name, damage):
    cinch.train("train.stop_after=4 checkpoint.every=2")
    damage(checkpoint(4) / name)
    files = {path.name: path.read_bytes() for path in checkpoint(4).iterdir()}
    assert_mentions(cinch.refuse("export run out.safetensors"), str(checkpoint(4)), name)
    log = cinch.train("checkpoint.every=2 checkpoint.keep=1")
    assert_mentions(log, str(checkpoint(4)), name, "passed over", "resuming after step 2")
    assert {path.name: path.read_bytes() for path in Path("run/checkpoints/damaged-step-00000004").iterdir()} == files
    assert_matches_unbroken_run(cinch)


def test_a_run_whose_checkpoints_are_all_damaged_is_left_alone(cinch):
    cinch.train("train.stop_after=4 checkpoint.every=2", ranks=2)
    cut_short(checkpoint(4) / "rank-00001.h5")
    cut_short(checkpoint(2) / "manifest.json")
    assert_mentions(cinch.refuse("train tiny.yaml", ranks=2), "rank-00001.h5", str(checkpoint(2)), "no other")


def test_a_second_job_on_a_live_run_is_refused(cinch):
    with cinch.start("train tiny.yaml", ENDLESS, "checkpoint.every=2", stderr=DEVNULL) as job:
        wait_for(saved_steps, job)
        # Held still, so that any change to the folder is the second job's.
        job.send_signal(signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        try:
            assert_mentions(cinch.refuse("train tiny.yaml", ENDLESS), "another job", "choose another output")
        finally:
            job.kill()


def test_only_the_newest_checkpoints_are_kept(cinch):
    cinch.train("train.steps=7 checkpoint.every=2")
    assert saved_steps() == [4, 6, 7]
    Path("run/checkpoints/notes.txt").touch()
    cinch.train("train.steps=11 checkpoint.every=2")
    assert sorted(os.listdir("run/checkpoints")) == ["notes.txt", *(checkpoint(step).name for step in (8, 10, 11))]


def file_size_limit(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(("limit", "culprit"), [(50_000, "rank-00000.h5"), (2_000, "metrics.jsonl")])
def test_a_full_disk_is_reported_and_the_last_checkpoint_still_loads(cinch, limit, culprit):
    recipe = "train.steps=20 checkpoint.keep=1"
    cinch.train(recipe, "train.stop_after=3")
    log = cinch.train(recipe, status=1, preexec_fn=file_size_limit(limit))
    assert_mentions(error_in(log), "cannot write", culprit, "File too large")
    assert saved_steps() == [3]
    assert "resuming after step 3" in cinch.train(recipe)
    assert_matches_unbroken_run(cinch, recipe)


@pytest.mark.parametrize("name", ["config.yaml", "plan.json", "metrics.jsonl", "claim", "diverged.json"])
def test_an_output_folder_with_the_users_own_file_is_refused(cinch, name):
    Path("run").mkdir()
    Path("run", name).write_text(TINY)
    assert_mentions(cinch.refuse("train tiny.yaml"), name, "choose another output")


def test_an_output_folder_may_hold_other_files(cinch):
    Path("run").mkdir()
    Path("run/job.log").write_text("queued")
    cinch.train()
    assert len(metrics()) == 6
    assert Path("run/job.log").read_text() == "queued"
