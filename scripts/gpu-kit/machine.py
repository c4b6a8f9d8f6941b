"""Finds what the machine must supply, and describes it."""

import os
import platform
import re
import shutil
import site
import subprocess
from pathlib import Path

KIT = Path(__file__).resolve().parent
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def library_path() -> str:
    """The caller's folders, then NVIDIA's Python packages, which may hold the only cuDNN and NCCL, then the toolkit."""
    packages = [*site.getsitepackages(), site.getusersitepackages()]
    folders = [folder for root in packages for folder in sorted(Path(root).glob("nvidia/*/lib"))]
    return ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders), str(TOOLKIT / "lib64")]))


def find_sanitizer() -> str | None:
    folders = [os.environ.get("PATH", ""), str(TOOLKIT / "bin"), str(TOOLKIT / "compute-sanitizer")]
    return shutil.which("compute-sanitizer", path=":".join(folders))


def output_of(*command: str | Path) -> str:
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown ({error})"
    return result.stdout.strip()


def describe() -> dict[str, str]:
    linked = output_of(KIT / "enter", "ldd", KIT / "build" / "libcinch_cuda.so")
    libraries = re.findall(r"(lib(?:cu|nccl|nv|mpi|stdc)\S*) => (not found|\S+)", linked)
    return {
        "revision": (KIT / "revision").read_text().strip(),
        "cinch": output_of(KIT / "bin" / "cinch", "--version"),
        "system": f"{platform.platform()}, {len(os.sched_getaffinity(0))} CPUs",
        "Python": platform.python_version(),
        "MPI": output_of(KIT / "bin" / "mpirun", "--version").partition("\n")[0],
        "GPUs": output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"),
    } | {name: os.path.realpath(path) if path.startswith("/") else path for name, path in libraries}
