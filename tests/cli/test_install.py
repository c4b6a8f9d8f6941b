"""An installed tree, after it has been moved: the command, its manual and completion, and the library."""

import re
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import BINARY, assert_mentions, metrics

BUILD = Path(BINARY).parent
pytestmark = pytest.mark.skipif(not (BUILD / "cmake_install.cmake").exists(), reason="needs a build folder")
BRIEF = ["data.train=train.txt", "data.sequence=8", "data.split=0", "train.steps=2", "optimizer.schedule=null"]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    yield (folder / "first").rename(folder / "moved é")
    shutil.rmtree(folder)


def test_it_finds_its_presets_and_templates(cinch, prefix):
    run(prefix / "bin/cinch", "train", "demo", *BRIEF)
    assert len(metrics("runs/demo")) == 2
    run(prefix / "bin/cinch", "job", "tiny.yaml", "--scheduler", "slurm", "--time", "1h", "-o", "job.sh")
    assert_mentions(Path("job.sh").read_text(), "#SBATCH", str(prefix))
    assert (prefix / "lib/cinch/libcinch_cuda.so").exists() == (BUILD / "libcinch_cuda.so").exists()


@pytest.mark.skipif(not (BUILD / "libcinch_parquet.so").exists(), reason="built without Arrow")
def test_it_reads_parquet_with_its_own_arrow(cinch, prefix):
    assert f"{prefix}/lib/cinch/arrow/libarrow" in run("ldd", prefix / "lib/cinch/libcinch_parquet.so")
    pq.write_table(pa.table({"text": ["words"]}), "a.parquet")
    assert "5 tokens" in run(prefix / "bin/cinch", "data", "prepare", "a.parquet", "-t", "bytes", "-o", "out")


def test_a_job_starts_the_mpirun_that_came_with_cinch(cinch, prefix):
    command = prefix / "bin/cinch", "job", "tiny.yaml", "--scheduler", "mpirun"
    (prefix / "bin/mpirun").touch()
    assert f"{prefix}/bin/mpirun" not in run(*command)
    (prefix / "lib/cinch/env/bin").mkdir(parents=True)
    (prefix / "lib/cinch/env/bin/mpirun").touch()
    assert f"{prefix}/bin/mpirun" in run(*command)
    assert f"{prefix}/bin/mpirun" not in run(*command, "--mpirun", "mpiexec")
    (prefix / "bin/mpirun").unlink()


def test_help_is_a_command_too(cinch):
    for command in "", "train", "data prepare":
        assert cinch.run("help", command).stdout == cinch.run(command, "--help").stdout != ""


def test_the_man_page_has_commands_and_flags(prefix):
    page = (prefix / "share/man/man1/cinch.1").read_text()
    assert_mentions(page, ".SS cinch train\n", ".SS cinch data prepare\n", r"\-\-gpus\-per\-node VALUE", "\\-\\-json\n")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["re"], ["report", "reshard"]),
        (["data", ""], ["inspect", "prepare"]),
        (["train", "2b"], ["2b", "2b-constant", "2b-heads"]),
        (["plan", "2b", "--gpus-"], ["--gpus-per-node"]),
        (["train", "demo", "optimizer.weight"], ["optimizer.weight_decay=", "optimizer.weight_decays="]),
        (["train", "demo", "data.train", "=", "d"], []),
        (["train", "t"], []),
        (["job", "2b", "--scheduler", ""], ["lsf", "mpirun", "pbs", "slurm"]),
        (["job", "2b", "--site", ""], []),
    ],
)
def test_completion(cinch, prefix, words, expected):
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _cinch; echo "${COMPREPLY[@]}"'
    file = prefix / "share/bash-completion/completions/cinch"
    assert run("bash", "-c", script, file, prefix / "bin/cinch", *words).split() == expected


def test_the_installed_headers_include_no_others(prefix):
    headers = {str(path.relative_to(prefix / "include/cinch")): path for path in prefix.glob("include/**/*.h")}
    assert "train/train.h" in headers and not (prefix / "include/cinch/model").exists()
    for path in headers.values():
        assert set(re.findall(r'#include "(.*)"', path.read_text())) <= headers.keys(), path


def test_the_example_trains_through_the_library(cinch, prefix):
    run("cmake", "-S", prefix / "share/doc/cinch/examples/train", "-B", "made", "-GNinja", f"-Dcinch_ROOT={prefix}")
    run("cmake", "--build", "made")
    run("made/compare_waists", *BRIEF)
    narrow, wide = metrics("runs/waist-0.4"), metrics("runs/waist-0.8")
    assert len(narrow) == len(wide) == 2
    assert narrow[-1]["loss"] != wide[-1]["loss"]
