"""End-to-end tests of the command: $CINCH (default build/cinch), launched by $CINCH_MPIRUN (default mpirun)."""

import tempfile

import pytest
from harness import Cinch, write_tiny_job


@pytest.fixture(scope="session", autouse=True)
def own_mpi_sessions():
    """Open MPI's launchers race to make and remove their common folder, so tests that run side by side share none."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMPI_MCA_orte_tmpdir_base", folder)
        yield


@pytest.fixture
def cinch(tmp_path, monkeypatch):
    """The command, in a fresh working directory that holds tiny.yaml and its train.txt."""
    monkeypatch.chdir(tmp_path)
    write_tiny_job()
    return Cinch()
