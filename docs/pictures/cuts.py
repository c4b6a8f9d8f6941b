"""Draws the README's picture from `cinch plan`: the 2B bowtie in equal and in planned stages, and each one's FLOPs.

python3 -m docs.pictures.cuts > docs/pictures/cuts.svg
"""

import argparse
import statistics
import sys

from benchmarks.harness.programs import DEFAULT_CINCH, Failure, Json, plan
from docs.pictures.drawing import BLUE, INK, TEAL, Drawing

WORKLOAD = ("2b", "parallel.pipeline=8", "parallel.cost=flops")
COLOURS = (BLUE, TEAL)

# In pixels.
MARGIN, PANEL, GUTTER = 84, 352, 44
HEAD, CUT = 30, 4
AXIS, TALLEST = 100, 110
FLOOR, MEAN = 318, 44


def draw_model(drawing: Drawing, left: float, layout: Json) -> None:
    """A bar for each layer, as tall as it is wide, with a gap at each cut. A cut may halve a layer."""
    widths, stages = layout["widths"], layout["stages"]
    pitch = (PANEL - HEAD - CUT * (len(stages) - 1)) / len(widths)
    for number, stage in enumerate(stages):
        colour = COLOURS[number % len(COLOURS)]
        origin = left + CUT * number
        for layer, width in enumerate(widths):
            start, end = max(layer, stage["from"]), min(layer + 1, stage["to"])
            if start < end:
                height = TALLEST * width / max(widths)
                drawing.box(origin + pitch * start, AXIS - height / 2, pitch * (end - start) - 0.8, height, colour)
        span = [origin + pitch * stage["from"], origin + pitch * stage["to"]]
        if stage is stages[-1]:
            drawing.box(span[1], AXIS - TALLEST / 2, HEAD, TALLEST, colour, opacity=0.45)
            drawing.text((span[1] + HEAD / 2, AXIS - TALLEST / 2 - 5), "head")
            span[1] += HEAD
        drawing.text((statistics.mean(span), AXIS + TALLEST / 2 + 16), str(number), colour=colour)


def draw_work(drawing: Drawing, left: float, layout: Json) -> None:
    """A bar for each stage's FLOPs over the mean. Above it, in grey, is its wait for the heaviest."""
    flops = [stage["forward_flops_per_token"] for stage in layout["stages"]]
    loads = [value / statistics.mean(flops) for value in flops]
    pitch = (PANEL + CUT) / len(loads)
    top = FLOOR - MEAN * max(loads)
    for number, load in enumerate(loads):
        colour = COLOURS[number % len(COLOURS)]
        start, width = left + pitch * number, pitch - CUT
        drawing.box(start, top, width, MEAN * (max(loads) - load), INK, opacity=0.18)
        drawing.box(start, FLOOR - MEAN * load, width, MEAN * load, colour)
        drawing.text((start + width / 2, top - 6), f"{load:.2f}")
        drawing.text((start + width / 2, FLOOR + 16), str(number), colour=colour)


def picture(panels: dict[str, Json]) -> str:
    drawing = Drawing(MARGIN + 2 * PANEL + GUTTER + 4, FLOOR + 48, "The 2B bowtie in equal and in planned stages")
    for y, lines in ((AXIS, ("Each", "layer's", "width")), (FLOOR - 36, ("Each", "stage's", "work"))):
        for row, words in enumerate(lines):
            drawing.text((MARGIN - 20, y - 12 + 16 * row), words, anchor="end")
    for place, (title, layout) in enumerate(panels.items()):
        left = MARGIN + place * (PANEL + GUTTER)
        drawing.text((left + PANEL / 2, 18), title, heading=True)
        draw_model(drawing, left, layout)
        draw_work(drawing, left, layout)
        drawing.text((left + PANEL / 2, FLOOR + 40), f"The heaviest has {layout['imbalance']:.2f} times the mean FLOPs")
    return drawing.svg()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cinch", default=DEFAULT_CINCH)
    args = parser.parse_args()
    try:
        equal, planned = (plan(args.cinch, *WORKLOAD, f"parallel.partition={rule}") for rule in ("even", "balanced"))
    except (Failure, OSError) as error:
        print(f"cuts: {error}", file=sys.stderr)
        return 1
    sys.stdout.write(picture({"Equal layer counts": equal, "cinch's cuts": planned}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
