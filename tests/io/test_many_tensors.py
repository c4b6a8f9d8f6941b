"""A model of thousands of small tensors, whose shards pack them."""

import json
from pathlib import Path

import h5py
import numpy as np
from harness import assert_mentions, assert_same_bits, checkpoint, history, lines_so_far, saved_steps, wait_for

MANY = "'model.moe={experts: 128, top_k: 2, inner: 8}'"


def test_packed_pieces_resume_in_any_layout_and_show_whole(cinch):
    cinch.train(MANY, "train.steps=2 output=whole")
    cinch.train(MANY, "train.steps=1")
    manifest = json.loads((checkpoint(1) / "manifest.json").read_text())
    packed = [piece for piece in manifest["pieces"] if "pack" in piece]
    assert manifest["format"] == 2 and len({piece["pack"] for piece in packed}) > 1
    with h5py.File(checkpoint(1) / "model.h5") as model, h5py.File(checkpoint(1) / "rank-00000.h5") as shard:
        for piece in packed[::50]:
            shown = model[piece["state"]][piece["tensor"]][...].ravel()
            np.testing.assert_array_equal(shown, shard[piece["dataset"]][piece["offset"] :][: shown.size])
        start = shard[packed[-1]["dataset"]].id.get_offset() + 4 * packed[-1]["offset"]

    cinch.run("reshard run there --ranks 2 parallel.pipeline=2")
    cinch.run("reshard there back --ranks 1")
    cinch.train(MANY, "train.steps=2 output=back")
    assert history("back") == history("whole")
    assert_same_bits(cinch.weights("back"), cinch.weights("whole"))

    with open(checkpoint(1) / "rank-00000.h5", "r+b") as file:
        file.seek(start)
        file.write(b"oops")
    result = cinch.run("inspect run", status=2)
    assert_mentions(result.stdout + result.stderr, packed[-1]["tensor"], "checksum")


def test_a_job_that_must_stop_leaves_out_the_slow_view(cinch):
    with cinch.start("train tiny.yaml train.steps=1000000", MANY) as job:
        wait_for(lines_so_far, job)
        job.terminate()
        log = job.communicate()[1].decode()
    assert job.returncode == 75, log
    assert "no time for model.h5" in log
    assert not Path(checkpoint(saved_steps()[-1]), "model.h5").exists()
    cinch.run("inspect run")
