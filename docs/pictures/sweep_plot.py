"""Draws a sweep for the manual: each configuration's loss on every seed, and at every learning rate."""

import argparse
import json
import math
import sys
from pathlib import Path

from benchmarks.harness.programs import Json
from docs.pictures.drawing import BLUE, INK, ORANGE, PURPLE, RED, TEAL, Drawing

COLOURS = (BLUE, ORANGE, TEAL, PURPLE, RED)

# In pixels.
LABELS, PANEL, GUTTER, TOP, ROW = 190, 260, 40, 56, 24


def seed_losses(configuration: Json) -> list[float]:
    best = [run for run in configuration["runs"] if run["rate"] == configuration["rate"]]
    return [run["loss"] for run in best if run["state"] == "done"]


def rate_losses(configuration: Json) -> list[float]:
    return [rate["loss"] for rate in configuration["rates"] if rate["loss"] is not None]


def draw_panel(drawing: Drawing, left: float, title: str, rows: list[list[float]], colours: list[str]) -> None:
    """A row of dots for each configuration, on one axis of loss."""
    losses = [loss for row in rows for loss in row]
    span = max(losses) - min(losses) or 1
    tick = next(size for power in range(-4, 3) for lead in (1, 2, 5) if (size := lead * 10.0**power) >= span / 4)
    first, last = math.floor(min(losses) / tick), math.floor(max(losses) / tick) + 1
    bottom = TOP + ROW * len(rows)

    def across(loss: float) -> float:
        return left + PANEL * (loss / tick - first) / (last - first)

    drawing.text((left + PANEL / 2, 18), title, heading=True)
    for loss in (tick * index for index in range(first, last + 1)):
        drawing.line([(across(loss), TOP - ROW), (across(loss), bottom - ROW / 2)], INK, width=0.3)
        drawing.text((across(loss), bottom + 6), f"{loss:.4g}")
    for place, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        y = TOP + ROW * place
        drawing.line([(across(loss), y) for loss in sorted(row)], colour)
        for loss in row:
            drawing.dot((across(loss), y), colour)


def picture(results: Json) -> str:
    configurations = [entry for entry in results["configurations"] if entry["loss"] is not None]
    first_axis = results["axes"][0]
    colours = [
        COLOURS[first_axis["values"].index(entry["values"][first_axis["name"]]) % len(COLOURS)]
        for entry in configurations
    ]
    bottom = TOP + ROW * len(configurations)
    drawing = Drawing(LABELS + 2 * PANEL + GUTTER + 24, bottom + 34, results["name"])
    for place, (entry, colour) in enumerate(zip(configurations, colours, strict=True)):
        drawing.text((LABELS - 20, TOP + ROW * place + 4), " ".join(entry["values"].values()), "end", colour)
    draw_panel(drawing, LABELS, "Each seed at the best lr", [seed_losses(entry) for entry in configurations], colours)
    by_rate = [rate_losses(entry) for entry in configurations]
    draw_panel(drawing, LABELS + PANEL + GUTTER, "Each lr on the first seed", by_rate, colours)
    drawing.text((LABELS + PANEL + GUTTER / 2, bottom + 28), "Validation loss, nats per token")
    return drawing.svg()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="its folder")
    sys.stdout.write(picture(json.loads((parser.parse_args().sweep / "results.json").read_text())))
    return 0


if __name__ == "__main__":
    sys.exit(main())
