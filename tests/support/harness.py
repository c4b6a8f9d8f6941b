"""Runs the command, and reads and writes its files without any of its code."""

import contextlib
import json
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

TIMEOUT = 60
ERROR = "cinch: error: "
# Layouts differ only in the order of their f32 sums.
ROUNDING = 2e-5

BINARY = os.environ.get("CINCH", str(Path(__file__).resolve().parents[2] / "build" / "cinch"))
BINARY = os.path.abspath(shutil.which(BINARY) or BINARY)
MPIRUN = shlex.split(os.environ.get("CINCH_MPIRUN", "mpirun"))

# As in scripts/mpi-environment. Ranks may outnumber the cores, so they also yield while they wait.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}

TINY = """\
model:
  vocab: 256
  width: 16
  layers: 4
  heads: 2
  widths: [24, 16, 8, 24]
data:
  train: train.txt
  sequence: 16
train:
  steps: 6
  batch: 4
optimizer:
  lr: 0.003
threads: 1
output: run
"""
SEQUENCE = 16
BATCH = 4


def letters(sequences, seed=0):
    """The ids of random lower-case text that holds exactly this many sequences."""
    return np.random.default_rng(seed).integers(ord("a"), ord("z") + 1, sequences * SEQUENCE + 1, dtype=np.uint8)


# Five steps make an epoch.
TOKENS = letters(5 * BATCH)


def write_tiny_job():
    Path("tiny.yaml").write_text(TINY)
    TOKENS.tofile("train.txt")


class Cinch:
    """Each argument is one or more words, split as by a shell."""

    def __init__(self):
        # With the GPUs hidden, `device: auto` is the CPU on every machine.
        self.environment = os.environ | MPI_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "", "CINCH_PYTHON": sys.executable}

    @contextlib.contextmanager
    def start(self, *arguments, ranks=1, **options):
        launcher = [*MPIRUN, "-n", str(ranks)] if ranks > 1 else []
        command = [*launcher, BINARY, *shlex.split(" ".join(arguments))]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        with subprocess.Popen(command, env=self.environment, **options) as process:
            try:
                yield process
            finally:
                # SIGTERM first, so that mpirun takes its ranks along.
                process.terminate()
                try:
                    process.wait(10)
                except subprocess.TimeoutExpired:
                    process.kill()

    def run(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            # Decoded here, since text mode would hide carriage returns.
            stdout, stderr = (stream.decode() for stream in process.communicate(timeout=TIMEOUT))
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def train(self, *overrides, **options):
        """Trains tiny.yaml and returns the log."""
        result = self.run("train tiny.yaml", *overrides, **options)
        assert result.stdout == "", result.stdout
        return result.stderr

    def plan(self, *arguments):
        return json.loads(self.run("plan", *arguments, "--json").stdout)

    def weights(self, run="run"):
        self.run("export", str(run), "exported.safetensors")
        return read_safetensors("exported.safetensors")

    def refuse(self, *arguments, ranks=1):
        """Returns the one message of a command that must exit 2 and leave the working directory as it was."""
        before = snapshot()
        result = self.run(*arguments, ranks=ranks, status=2)
        assert result.stdout == "", result.stdout
        touched = {str(path) for path, _ in snapshot().items() ^ before.items()}
        assert not touched, touched
        # mpirun adds words of its own.
        assert ranks > 1 or result.stderr.startswith(ERROR), result.stderr
        return error_in(result.stderr)


def error_in(log):
    assert log.count(ERROR) == 1, log
    return log.partition(ERROR)[2]


def assert_mentions(message, *fragments):
    for fragment in fragments:
        assert fragment in message, f"{fragment!r} is not in {message!r}"


def snapshot():
    """The modification time and bytes of everything in the working directory."""
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path().rglob("*")}


def wait_for(condition, process=None):
    deadline = time.monotonic() + TIMEOUT
    # Looked at first, since the process may fulfil the condition as its last act.
    has_ended = False
    while not condition():
        assert not has_ended, "the job ended early"
        assert time.monotonic() < deadline, "the job made no progress"
        time.sleep(0.005)
        has_ended = process is not None and process.poll() is not None


def ranks_of(job):
    """The process ids of a job's ranks, in order, as far as they have started."""
    if job.args[0] == BINARY:
        return [job.pid] if job.returncode is None else []
    found, parents = {}, [job.pid]
    for parent in parents:
        with contextlib.suppress(OSError):
            for task in Path(f"/proc/{parent}/task").iterdir():
                parents += map(int, (task / "children").read_text().split())
            variables = Path(f"/proc/{parent}/environ").read_bytes()
            if rank := re.search(rb"\0(?:OMPI_COMM_WORLD_RANK|PMI_RANK)=(\d+)", variables):
                found[int(rank[1])] = parent
    return [found[rank] for rank in sorted(found)]


def lines_so_far(run="run"):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def metrics(run="run"):
    def reject(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=reject) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def column(key, run="run"):
    return [line[key] for line in metrics(run)]


def history(run="run"):
    """The metrics that do not depend on the clock or the machine."""
    return [{key: line[key] for key in ("step", "loss", "grad_norm", "lr", "tokens")} for line in metrics(run)]


def saved_plan(run="run"):
    return json.loads(Path(run, "plan.json").read_text())


def checkpoint(step, run="run"):
    return Path(run, "checkpoints", f"step-{step:08}")


def saved_steps(run="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run, "checkpoints").glob("step-*"))


def read_checkpoint(folder):
    """Returns {state: {tensor: array}}, and checks that the pieces hold each value once."""
    manifest = json.loads((folder / "manifest.json").read_text())
    shapes = {tensor["name"]: tensor["shape"] for tensor in manifest["tensors"]}
    states, covered = {}, {}
    with contextlib.ExitStack() as stack:
        shards = {path.name: stack.enter_context(h5py.File(path, "r")) for path in folder.glob("*.h5")}
        for piece in manifest["pieces"]:
            state, name = piece["state"], piece["tensor"]
            if name not in states.setdefault(state, {}):
                states[state][name] = np.zeros(shapes[name], np.float32)
                covered.setdefault(state, {})[name] = np.zeros(shapes[name], int)
            box = slice(*piece["rows"]), slice(*piece["cols"])
            np.atleast_2d(states[state][name])[box] = shards[piece["file"]][piece["dataset"]][...]
            np.atleast_2d(covered[state][name])[box] += 1
    assert all((count == 1).all() for counts in covered.values() for count in counts.values())
    # Under Muon, a tensor has either its state or AdamW's.
    by_muon = states.get("muon_momentum", {}).keys()
    for state in states.keys() - {"muon_momentum"}:
        assert states[state].keys() == (shapes.keys() if state == "weights" else shapes.keys() - by_muon)
    return states


def read_safetensors(path):
    content = Path(path).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        assert entry["dtype"] == "F32"
        begin, end = entry["data_offsets"]
        tensors[name] = np.frombuffer(content[start + begin : start + end], "<f4").reshape(entry["shape"])
    return tensors


def write_safetensors(path, tensors):
    header, body = {}, b""
    for name, values in tensors.items():
        offsets = [len(body), len(body) + values.nbytes]
        header[name] = {"dtype": f"F{8 * values.itemsize}", "shape": values.shape, "data_offsets": offsets}
        body += values.tobytes()
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + body)


def write_megatron(prefix, ids):
    """Writes the ids as three documents of uint16."""
    documents = np.array_split(ids.astype("<u2"), 3)
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (2 * (np.cumsum(lengths) - lengths)).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    Path(f"{prefix}.idx").write_bytes(b"".join([header, lengths, offsets, np.arange(4, dtype="<i8")]))
    Path(f"{prefix}.bin").write_bytes(b"".join(documents))


def write_zeros(path, count):
    """A token file that takes no room, however long it is."""
    np.lib.format.open_memmap(path, "w+", np.uint8, (count,))


def cut_short(path, size=None):
    os.truncate(path, os.path.getsize(path) // 2 if size is None else size)


def assert_same_bits(left, right):
    assert left.keys() == right.keys(), left.keys() ^ right.keys()
    for name, values in left.items():
        np.testing.assert_array_equal(values.view(np.uint32), right[name].view(np.uint32), name)
