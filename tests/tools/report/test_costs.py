"""A sweep's losses against its costs, on made-up results."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report_page import report
from sweeps import make_up, sweep, table, write

# The MLP's width changes every cost but the KV cache.
AXES = "axes: {model.mlp_ratio: [1, 2, 3, 4], train.seed: [0, 1, 2]}, baseline: {model.mlp_ratio: 3}"
COSTS = "parameters", "FLOPs", "step time"


def chart(title):
    (svg,) = [svg for svg in re.findall("<svg.*?</svg>", Path("report.html").read_text()) if f">{title}<" in svg]
    return ElementTree.fromstring(svg)


def marks(svg):
    """By name, in pixels."""
    circles = [circle for circle in svg.findall("{*}circle") if len(circle)]
    return {circle[0].text.split()[0]: (float(circle.get("cx")), float(circle.get("cy"))) for circle in circles}


def name(ratio, seed=0):
    return f"mlp_ratio={ratio},lr=0.003,seed={seed}"


def test_each_cost_that_varies_has_a_chart_with_bars_names_and_the_frontier(cinch):
    write(f"{{{AXES}}}")
    sweep(cinch, "--scheduler slurm -o sweep.sh")
    for ratio, loss in enumerate([4, 5, 3, 3.05], 1):
        for seed in range(3):
            make_up(name(ratio, seed), loss + 0.1 * (seed - 1), seconds=5 - ratio)
    table(cinch)
    page = report(cinch, "out")
    assert list(page.charts) == [f"Final loss by {cost}" for cost in COSTS]
    assert {"worse", "baseline", "within the spread", "measured seconds a step"} <= set(page.texts)

    svg = chart("Final loss by parameters")
    at = marks(svg)
    assert at.keys() == set("1234")
    for label, (x, y) in at.items():
        texts = [text for text in svg.findall("{*}text") if text.text == label]
        assert any(abs(float(text.get("x")) - x) < 15 and abs(float(text.get("y")) - y) < 20 for text in texts)
    bars = [float(rect.get("height")) for rect in svg.findall("{*}rect") if rect.get("width") == "1.00"]
    assert bars == pytest.approx([0.2 * (at["1"][1] - at["2"][1])] * 4, abs=0.1)

    def stairs(cost):
        points = re.findall(r"([\d.]+) ([\d.]+)", page.charts[f"Final loss by {cost}"][0])
        on_it = {(float(x), float(y)) for x, y in points}
        return {label for label, point in marks(chart(f"Final loss by {cost}")).items() if point in on_it}

    assert (stairs("parameters"), stairs("step time")) == ({"1", "3"}, {"3", "4"})


def test_stopped_configurations_are_drawn_at_the_first_rung_and_not_among_final_losses(cinch):
    write(f"{{{AXES}, halving: {{rungs: 1, keep: 0.3}}}}", "train: {steps: 10}")
    sweep(cinch, "--scheduler slurm -o sweep.sh")
    for ratio, loss in enumerate([7.25, 6, 8, 9], 1):
        make_up(name(ratio), loss, 3)
    for ratio in 2, 3:
        make_up(name(ratio), ratio, 10)
    table(cinch)
    texts = report(cinch, "out").texts
    row = texts.index("mlp_ratio=1")
    assert row > texts.index("Stopped by halving") and texts[row + 2 : row + 6] == ["3", "0.003", "7.2500", "8.0000"]
    for cost in COSTS:
        assert marks(chart(f"Final loss by {cost}")).keys() == set("23")
        assert marks(chart(f"Loss at the first rung by {cost}")).keys() == set("1234")
