"""The Markdown that the CPU benchmarks print."""

import argparse
import math
from dataclasses import dataclass

from benchmarks.harness.cpu_timing import Run, median_seconds, required
from benchmarks.harness.modes import cpu_name
from benchmarks.harness.programs import pytorch_version

SECONDS_HEADING = "Seconds per step (range over runs)"


@dataclass(frozen=True)
class Target:
    """Bounds on a ratio."""

    least: float = -math.inf
    most: float = math.inf

    def verdict(self, ratio: float, judged: bool) -> str:
        bounds = [f"at least {self.least:.2f}"] if math.isfinite(self.least) else []
        bounds += [f"at most {self.most:.2f}"] if math.isfinite(self.most) else []
        outcome = "not judged" if not judged else "met" if self.least <= ratio <= self.most else "missed"
        return f"{', '.join(bounds)}: {outcome}"


def describe_machine(cores: list[int]) -> str:
    return f"cores {cores} of {cpu_name()}; PyTorch {pytorch_version() or 'absent'}"


def print_workload(args: argparse.Namespace, cores: list[int]) -> None:
    workload = " ".join([args.config.name, *args.overrides])
    print(f"`{workload}`: {args.rounds} rounds on {describe_machine(cores)}")


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    print("", lines[0], "|---" * len(headings) + "|", *lines[1:], sep="\n", flush=True)


def print_ratios(ratios: list[tuple[str, float, Target | None]], judged: bool) -> None:
    rows = [[name, f"{ratio:.3f}", target.verdict(ratio, judged) if target else ""] for name, ratio, target in ratios]
    print_table(["Comparison", "Ratio", "Target"], rows)


def seconds_cell(runs: list[Run]) -> str:
    each = [median_seconds([run]) for run in runs]
    return f"{median_seconds(runs):.3f} ({min(each):.3f} to {max(each):.3f})"


def schedule_of(runs: list[Run]) -> str:
    plan = runs[0].files.get("plan.json")
    return f"`{plan['schedule']}`" if plan and plan["pipeline"] > 1 else ""


def print_predicted_times(results: dict[str, list[Run]], target: Target, judged: bool) -> None:
    rows = []
    for name, runs in results.items():
        predicted = required(runs[0].file("plan.json"), "step_seconds")
        ratio = predicted / median_seconds(runs)
        verdict = target.verdict(ratio, judged)
        rows.append([name, schedule_of(runs), f"{predicted:.3f}", seconds_cell(runs), f"{ratio:.3f}", verdict])
    print_table(["Layout", "Schedule", "Predicted", SECONDS_HEADING, "Predicted over measured", "Target"], rows)
