"""Prints the GPU benchmark's results."""

import re
from dataclasses import dataclass, field

from benchmarks.harness.data_sheets import Ceilings
from benchmarks.harness.gpu_timing import NotMeasured, Timing
from benchmarks.harness.programs import CINCH, Json

TWIN = "-constant"
TARGET_PRESET, TARGET_GPU = "2b", "H100"
THROUGHPUT_TARGET, THROUGHPUT_AIM, PYTORCH_TARGET, TWIN_TARGET = 43_000, 48_000, 1.25, 0.98
# These run once in a step, whatever its batch.
OPTIMIZER_OPS = ("adamw", "sgd", "gradient norm")


@dataclass
class Result:
    """One preset's runs."""

    batch: int
    real_batch: int
    sequence: int
    flops_per_token: int
    runs: dict[str, Timing | NotMeasured] = field(default_factory=dict)

    def throughput(self, name: str) -> float | None:
        run = self.runs.get(name)
        return self.batch * self.sequence / run.seconds if isinstance(run, Timing) else None


def print_rates(results: dict[str, Result], ceilings: Ceilings | None) -> None:
    print(f"{'':33}{'s/step':>8}{'range':>14}{'tokens/s':>10}{'TFLOP/s':>9}{'of peak':>9}{'loss':>9}")
    for preset, result in results.items():
        for name, run in result.runs.items():
            if isinstance(run, NotMeasured):
                print(f"{preset:15}{name:18}not measured: {run.reason}")
                continue
            throughput = result.throughput(name) or 0
            flops = throughput * result.flops_per_token  # both are credited with cinch's count
            fraction = f"{flops / ceilings.flops_per_second:.1%}" if ceilings else "-"
            spread = f"{min(run.step_seconds):.3f}-{max(run.step_seconds):.3f}"
            figures = (
                f"{run.seconds:8.3f}{spread:>14}{throughput:10,.0f}{flops / 1e12:9.1f}{fraction:>9}{run.loss:9.4f}"
            )
            print(f"{preset:15}{name:18}{figures}")


def ratio(throughput: float | None, other: float | None) -> float | None:
    return throughput / other if throughput and other else None


def print_comparisons(results: dict[str, Result], peer: str, judged: bool) -> None:
    """`judged` says that the GPU and workload are those for which the targets are stated."""
    for preset, result in results.items():
        throughput = result.throughput(CINCH)
        rows = [(f"times {peer}", ratio(throughput, result.throughput(peer)), PYTORCH_TARGET, ".2f")]
        if preset + TWIN in results:
            rows.append(
                (
                    "of its twin's throughput",
                    ratio(throughput, results[preset + TWIN].throughput(CINCH)),
                    TWIN_TARGET,
                    ".3f",
                )
            )
        if preset == TARGET_PRESET:
            rows.insert(0, (f"tokens/s, aiming for {THROUGHPUT_AIM:,}", throughput, THROUGHPUT_TARGET, ",.0f"))
        for label, value, target, form in rows:
            line = f"{preset:15}{'not measured' if value is None else format(value, form):>12} {label}"
            if preset == TARGET_PRESET:
                verdict = "not judged" if value is None or not judged else "met" if value >= target else "missed"
                line += f" (target on an {TARGET_GPU}: at least {target:,}: {verdict})"
            print(line)


def print_optimizer_share(result: Result, run: Timing) -> None:
    fixed = sum(op["seconds"] for op in run.ops if op["op"] in OPTIMIZER_OPS)
    if not 0 < fixed < run.seconds:
        return
    real_seconds = fixed + (run.seconds - fixed) * result.real_batch / result.batch
    print(
        f"The optimizer takes {fixed / run.seconds:.1%} of this step of {result.batch} sequences. Of the preset's "
        f"{result.real_batch} it would take {fixed / real_seconds:.2%}, for an estimated "
        f"{result.real_batch * result.sequence / real_seconds:,.0f} tokens/s."
    )


def print_kernels(ops: list[Json], ceilings: Ceilings | None) -> None:
    """Each is held to the ceiling that binds it: arithmetic, or the least that it must move through memory."""
    total = sum(op["seconds"] for op in ops) or 1
    width = max((len(op["op"]) for op in ops), default=0) + 2
    print(f"{'kernel':{width}}{'calls':>7}{'ms':>9}{'of step':>9}{'TFLOP/s':>9}{'GB/s':>8}  of ceiling")

    def order(op: Json) -> tuple[float, int]:
        """By time, except that attention's head sizes stay together."""
        family = op["op"].partition(", head")[0]
        size = re.search(r"\d+$", op["op"])
        return -sum(o["seconds"] for o in ops if o["op"].partition(", head")[0] == family), int(size[0]) if size else 0

    for op in sorted(ops, key=order):
        flops, moved = (op[key] / op["seconds"] if op["seconds"] else 0 for key in ("flops", "bytes"))
        bound = "-"
        if ceilings:
            fraction, kind = max(
                (flops / ceilings.flops_per_second, "compute"), (moved / ceilings.bytes_per_second, "memory")
            )
            bound = f"{fraction:6.1%} {kind}"
        arithmetic = f"{flops / 1e12:.1f}" if op["flops"] else "-"
        print(
            f"{op['op']:{width}}{op['calls']:7}{op['seconds'] * 1e3:9.2f}{op['seconds'] / total:9.1%}"
            f"{arithmetic:>9}{moved / 1e9:8.0f}  {bound}"
        )


def print_report(results: dict[str, Result], peer: str, ceilings: Ceilings | None, judged: bool) -> None:
    if ceilings:
        flops, moved = ceilings.flops_per_second / 1e12, ceilings.bytes_per_second / 1e9
        print(f"Ceilings: {flops:,.0f} TFLOP/s in dense bf16, and {moved:,.0f} GB/s.\n")
    else:
        print("This GPU's ceilings are unknown; give --peak-tflops and --peak-gbps.\n")
    print_rates(results, ceilings)
    print()
    print_comparisons(results, peer, judged)
    for preset, result in results.items():
        run = result.runs[CINCH]
        if isinstance(run, Timing):
            print(f"\n{preset}: one profiled step of cinch")
            print_kernels(run.ops, ceilings)
            print_optimizer_share(result, run)
            for note in run.notes:
                print(f"note: {note}")
