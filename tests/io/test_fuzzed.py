"""Inputs of the kinds that `scripts/fuzz` found to break a parser."""

import json
import struct
from pathlib import Path

import pytest
from harness import assert_mentions


@pytest.mark.parametrize("field", ["shape", "data_offsets"])
def test_a_safetensors_header_holds_only_integers(cinch, field):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | {field: [0, 1e30]}}).encode()
    Path("start.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    assert_mentions(cinch.refuse("train tiny.yaml model.init_from=start.safetensors"), "start.safetensors", "integer")
