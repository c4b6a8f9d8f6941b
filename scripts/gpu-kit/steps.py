"""What the kit runs, with the most valuable results first."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from machine import KIT, find_sanitizer

CINCH, MPIRUN, ENTER = KIT / "bin" / "cinch", KIT / "bin" / "mpirun", KIT / "enter"
GPU_TESTS, LAYOUT_TESTS = KIT / "build" / "tests" / "gpu_tests", KIT / "build" / "tests" / "layout_tests"
CONFORMANCE = KIT / "conformance" / "check.py"
# GoogleTest also succeeds when its filter matches nothing.
TESTS_RAN = r"\[  PASSED  \] [1-9]"
SHARED_GPU = {"CINCH_SHARE_GPU": "1"}


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: list[str | Path]
    environment: dict[str, str] = field(default_factory=dict)
    obstacle: str | None = None  # why it cannot run
    success: str = ""  # a pattern that the output must hold
    refusal: str | None = None  # output which means that the tool does not work on this machine
    partial_status: int | None = None  # the exit status for "sound, but not all was measured"
    takes_budget: bool = False  # it is told its time, so as to report before that ends
    tail_lines: int = 40
    by_default: bool = True


def doctor(name: str, device: str, ranks: int) -> Step:
    command: list[str | Path] = [CINCH, "doctor", "--device", device]
    if ranks == 1:
        return Step(name, 90, command)
    return Step(name, 90, [MPIRUN, "-n", str(ranks), *command], SHARED_GPU)


def op_tests(name: str, seconds: float, device: str, pattern: str) -> Step:
    command: list[str | Path] = [ENTER, GPU_TESTS, "--gtest_brief=1", f"--gtest_filter={pattern}"]
    return Step(name, seconds, command, {"CINCH_TEST_DEVICE": device}, success=TESTS_RAN, tail_lines=150)


def conformance(name: str, device: str, group: str, precision: str, sample: int | None) -> Step:
    command: list[str | Path] = [sys.executable, CONFORMANCE, CINCH, group, f"--precision={precision}"]
    # It splits --mpirun at spaces, so the launcher is found through PATH.
    command += [f"--set=device={device}", "--timeout=60", *([f"--sample={sample}"] if sample else [])]
    environment = SHARED_GPU | {"PATH": f"{MPIRUN.parent}:{os.environ.get('PATH', os.defpath)}"}
    obstacle = None if CONFORMANCE.exists() else "the kit was packed without the conformance suite"
    return Step(name, 120, command, environment, obstacle)


def sanitizer(tool: str, device: str, pattern: str, *options: str) -> Step:
    program = find_sanitizer()
    obstacle = "it needs a real GPU" if device != "cuda" else None if program else "there is no compute-sanitizer"
    # cinch checks every call itself, and NVIDIA's libraries probe with calls that fail.
    command: list[str | Path] = [ENTER, program or "", "--tool", tool, "--error-exitcode", "1", *options]
    command += ["--report-api-errors", "no", GPU_TESTS, "--gtest_brief=1", f"--gtest_filter={pattern}"]
    environment = {"CINCH_TEST_DEVICE": device}
    return Step(tool, 90, command, environment, obstacle, TESTS_RAN, refusal="Device not supported", tail_lines=100)


def benchmarks(device: str, quick: bool) -> Step:
    python = os.environ.get("CINCH_PEER_PYTHON", sys.executable)
    command: list[str | Path] = [python, "-m", "benchmarks.drivers.gpu", "--cinch", CINCH]
    command += ["--rehearse"] if device == "emulated" else []
    command += ["--preset=200m", "--steps=1", "--batch=4"] if quick else []
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [str(KIT), os.environ.get("PYTHONPATH")]))}
    return Step("benchmarks", float("inf"), command, environment, partial_status=3, takes_budget=True, tail_lines=1000)


def layouts(device: str) -> Step:
    command: list[str | Path] = [MPIRUN, "-n", "8", LAYOUT_TESTS, "--gtest_brief=1", "--gtest_color=no"]
    command += [f"device={device}", "train.precision=fp32"]
    return Step("layouts", float("inf"), command, SHARED_GPU, success=TESTS_RAN, by_default=False)


def all_steps(device: str, quick: bool) -> list[Step]:
    sample = 1 if quick else None
    # CUTLASS against a matmul per expert, and packed documents against separate ones.
    experts_and_documents = "GpuTraining.TheGroupedKernel*:GpuTraining.Documents*"
    kernels = f"*GpuOps.*:Optimizers.*:GpuTraining.Designs*:{experts_and_documents}"
    # Those whose kernels use shared memory.
    ops = ("Activations", "Atten", "CrossEntropy", "Dispatch", "Embedding", "Norm", "Optim", "Rope", "Routing")
    sharing_memory = ":".join([*(f"*GpuOps.{op}*" for op in ops), "GpuTraining.Designs*"])
    groups = ("sharded", "moe", "designs", "muon")
    return [
        doctor("doctor", device, 1),
        op_tests("self-test", 60, device, "SelfTest.ThePresets*"),
        op_tests("ops", 150, device, f"*GpuOps.Norm*:{experts_and_documents}" if quick else "-SelfTest.*"),
        conformance("single-fp32", device, "single", "fp32", sample),
        conformance("single-bf16", device, "single", "bf16", sample),
        sanitizer("memcheck", device, kernels),
        # Our own kernels only: NVIDIA's are slow under it, and their races are not ours to mend.
        sanitizer("racecheck", device, sharing_memory, "--kernel-name", "kns=cinch"),
        doctor("doctor-2-ranks", device, 2),
        replace(doctor("doctor-4-ranks", device, 4), by_default=not quick),
        conformance("core", device, "core", "fp32", sample or 5),
        *(conformance(group, device, group, "fp32", sample or 2) for group in groups),
        replace(op_tests("self-test-all", 240, device, "SelfTest.*"), by_default=False),
        benchmarks(device, quick),
        layouts(device),
    ]
