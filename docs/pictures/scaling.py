"""Tabulates the simulated scaling of presets over H100s, from `cinch plan`. It needs no GPU, and measures nothing."""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.programs import DEFAULT_CINCH, Failure, Json, plan
from docs.pictures.drawing import BLUE, INK, ORANGE, PURPLE, RED, TEAL, Drawing, Point

# Each preset's tokens per sequence, which a plan's JSON does not give.
SEQUENCES = {"depthbench-1.6b-28": 2048, "depthbench-1.6b-40": 2048, "depthbench-1.6b-54": 2048, "2b": 4096, "3b": 4096}
COUNTS = [8, 32, 128, 256, 512, 1024]
COLOURS = (ORANGE, RED, PURPLE, BLUE, TEAL)
GIB = 1 << 30


@dataclass(frozen=True)
class Result:
    plan: Json
    sequence: int

    @property
    def gpus(self) -> int:
        return int(self.plan["ranks"])

    @property
    def batch(self) -> int:
        return int(sum(self.plan["replica_micro_batches"]) * self.plan["micro_batch"])

    @property
    def tokens_per_second(self) -> float:
        return self.batch * self.sequence / float(self.plan["step_seconds"])

    def efficiency(self, base: "Result") -> float:
        return self.tokens_per_second / self.gpus / (base.tokens_per_second / base.gpus)


def simulate(cinch: str, preset: str, gpus: int, batch: int | None) -> Result:
    settings = [f"data.sequence={SEQUENCES[preset]}", *([] if batch is None else [f"train.batch={batch}"])]
    return Result(plan(cinch, preset, *settings, "--gpu", "h100", "--ranks", str(gpus)), SEQUENCES[preset])


def layout_of(plan: Json) -> str:
    degrees = plan["tensor"]
    levels = sorted({stage["recompute"] for stage in plan["stages"]} - {"none"})
    parts = {
        f"{plan['replicas']:,} replicas": plan["replicas"] > 1,
        f"context {plan['context']}": plan["context"] > 1,
        f"weights in {plan['shard_weights']} shards": plan["shard_weights"] > 1,
        f"expert {plan['expert']}": plan["expert"] > 1,
        f"pipeline {plan['pipeline']} ({plan['schedule']})": plan["pipeline"] > 1,
        f"tensor {degrees[0] if len(set(degrees)) == 1 else degrees}": max(degrees) > 1,
        "sequence parallelism": plan["sequence"],
        f"micro-batch {plan['micro_batch']}": True,
        f"recompute {'/'.join(levels)}": bool(levels),
    }
    return ", ".join(words for words, applies in parts.items() if applies)


def table(results: dict[str, list[Result]]) -> str:
    lines = [
        "| Preset | H100s | Layout | Step, ms | Simulated tokens/s | Efficiency | MFU | Idle | GiB a GPU |",
        "|---" * 9 + "|",
    ]
    for preset, series in results.items():
        for result in series:
            cells = (
                f"`{preset}`" if result is series[0] else "",
                f"{result.gpus:,}",
                layout_of(result.plan),
                f"{1000 * result.plan['step_seconds']:,.0f}",
                f"{round(result.tokens_per_second, -3):,.0f}",
                f"{result.efficiency(series[0]):.0%}",
                f"{result.plan['mfu']:.0%}",
                f"{result.plan['bubble']:.1%}",
                f"{max(result.plan['rank_memory_bytes']) / GIB:.1f}",
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: dict[str, list[Result]], counts: list[int]) -> str:
    left, right, top, bottom = 56, 500, 44, 264
    highest = max(result.efficiency(series[0]) for series in results.values() for result in series)

    def at(gpus: int, efficiency: float) -> Point:
        across = math.log(gpus / counts[0]) / (math.log(counts[-1] / counts[0]) or 1)
        return left + (right - left) * across, bottom - (bottom - top) * efficiency / highest

    title = f"Simulated tokens/s per GPU, relative to {counts[0]:,} H100s"
    drawing = Drawing(700, bottom + 46, title)
    drawing.text((left, 20), title, anchor="start", heading=True)
    for fraction in (0, 0.25, 0.5, 0.75, 1):
        y = at(counts[0], fraction)[1]
        drawing.line([(left, y), (right, y)], INK, width=0.3)
        drawing.text((left - 10, y + 4), f"{fraction:.0%}", anchor="end")
    for gpus in counts:
        drawing.text((at(gpus, 0)[0], bottom + 18), f"{gpus:,}")
    drawing.text(((left + right) / 2, bottom + 38), "H100s")
    # The legend is in the order in which the lines end.
    ranked = sorted(results.items(), key=lambda item: -item[1][-1].efficiency(item[1][0]))
    for row, (preset, series) in enumerate(ranked):
        colour = COLOURS[list(SEQUENCES).index(preset)]
        points = [at(result.gpus, result.efficiency(series[0])) for result in series]
        drawing.line(points, colour, width=2)
        for point in points:
            drawing.dot(point, colour)
        drawing.text((right + 24, top + 48 + 20 * row), preset, anchor="start", colour=colour)
    return drawing.svg()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=SEQUENCES, default=list(SEQUENCES))
    parser.add_argument("--gpus", nargs="+", type=int, default=COUNTS, help="efficiency is relative to the fewest")
    parser.add_argument("--batch", type=int, help="sequences per step (default: the preset's)")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also plot the efficiency")
    parser.add_argument("--cinch", default=DEFAULT_CINCH)
    args = parser.parse_args()
    counts = sorted(set(args.gpus))
    try:
        results = {name: [simulate(args.cinch, name, gpus, args.batch) for gpus in counts] for name in args.presets}
        print(table(results))
        if args.svg:
            args.svg.write_text(plot(results, counts))
    except (Failure, OSError) as error:
        print(f"scaling: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
