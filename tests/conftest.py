"""End-to-end tests of the command: $CINCH (default build/cinch), launched by $CINCH_MPIRUN (default mpirun)."""

import pytest
from harness import Cinch, write_tiny_job


@pytest.fixture
def cinch(tmp_path, monkeypatch):
    """The command, in a fresh working directory that holds tiny.yaml and its train.txt."""
    monkeypatch.chdir(tmp_path)
    write_tiny_job()
    return Cinch()
