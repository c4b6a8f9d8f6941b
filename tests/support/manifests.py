"""Edits a checkpoint's manifest."""

import ctypes
import ctypes.util
import json

import pytest


def edit_manifest(folder, edit):
    """Seals it again, as another program that writes checkpoints would."""
    name = ctypes.util.find_library("xxhash")
    if name is None:
        pytest.skip("libxxhash is not on the loader's path")
    xxh3 = ctypes.CDLL(name).XXH3_64bits
    xxh3.restype = ctypes.c_uint64
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["manifest_checksum"]
    edit(manifest)
    members = json.dumps(manifest).encode()[:-1]
    seal = xxh3(members, ctypes.c_size_t(len(members)))
    (folder / "manifest.json").write_bytes(members + f',"manifest_checksum":"{seal:016x}"}}\n'.encode())
