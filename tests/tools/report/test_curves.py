"""The curves of `cinch report` and their controls, in a real browser."""

import itertools
import json
import math
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import open_browser
from harness import column, letters, metrics, saved_plan
from pytest import approx
from report_page import AWKWARD, report

FORMAT_1 = Path(__file__).resolve().parents[2] / "data" / "format-1"
AXIS, SMOOTHING, BASELINE = (f"document.getElementById('{name}')" for name in ("axis", "smoothing", "baseline"))
POWERS = {"k": 1e3, "M": 1e6, "B": 1e9}


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def show(cinch, browser):
    def write_and_open(*arguments):
        page = report(cinch, *arguments)
        browser.open("report.html")
        return page

    return write_and_open


def number(text):
    return math.nan if text == "–" else float(text[:-1]) * POWERS[text[-1]] if text[-1] in POWERS else float(text)


def with_text(selector, text):
    return f"[...document.querySelectorAll('{selector}')].find(one => one.textContent === {json.dumps(text)})"


def plot(title):
    return f"{with_text('figcaption', title)}.nextSibling"


def texts(browser, selector, within="document"):
    visible = f"[...{within}.querySelectorAll('{selector}')].filter(one => one.checkVisibility())"
    return browser.get(f"{visible}.map(one => one.textContent)")


def ticks(browser, title, axis):
    return [number(text) for text in texts(browser, f".dygraph-axis-label-{axis}", plot(title)) if text]


def read(browser, title, across):
    """What the pointer shows at that share of a chart's width: the x, and each line's value."""
    browser.hover(browser.point(plot(title), across))
    (heading,) = texts(browser, "#tip b")
    cells = texts(browser, "#tip span")
    x = number(heading.removeprefix("layer ").split()[0])
    return x, dict(zip(cells[::2], map(number, cells[1::2]), strict=True))


def painted_columns(browser, title, color, rows=(0, 1)):
    """The columns of pixels in which a chart has that colour, between those shares of its height."""
    red, green, blue = bytes.fromhex(color[1:])
    return browser.get(f"""(canvas => {{
      if (!canvas) return [];
      const {{width, height}} = canvas, top = {rows[0]} * height, found = new Set();
      const pixels = canvas.getContext('2d').getImageData(0, top, width, {rows[1]} * height - top).data;
      for (let i = 0; i < pixels.length; i += 4) {{
        const distance = Math.hypot(pixels[i] - {red}, pixels[i + 1] - {green}, pixels[i + 2] - {blue});
        if (distance < 12 && pixels[i + 3] > 100) found.add(i / 4 % width);
      }}
      return [...found].sort((a, b) => a - b);
    }})({plot(title)}.querySelector('canvas'))""")


def colors(browser):
    tags = "[...document.querySelectorAll('#switches .run')]"
    return dict(browser.get(f"{tags}.map(tag => [tag.textContent, tag.style.getPropertyValue('--color')])"))


def gaps(columns):
    """Wider than a line of the grid, which tints what it crosses."""
    return [(left, right) for left, right in itertools.pairwise(columns) if right > left + 3]


def write_metrics(run, steps, line_of):
    lines = [{"step": step, "tokens": 64 * step, "step_seconds": 0.5} | line_of(step) for step in range(1, steps + 1)]
    Path(run, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_each_axis_places_a_run_by_its_own_metrics(cinch, browser, show):
    cinch.train()
    show("run")
    lines = metrics()
    ends = {
        "steps": 6,
        "tokens": lines[-1]["tokens"],
        "FLOPs": lines[-1]["tokens"] * saved_plan()["flops_per_token"],
        "time": sum(column("step_seconds")),
    }
    for axis, end in ends.items():
        browser.choose(AXIS, axis)
        assert read(browser, "Training loss", 0.99) == (approx(end, 1e-3), {"run": approx(lines[-1]["loss"], 1e-5)})
        assert texts(browser, ".dygraph-xlabel", plot("Learning rate")) == [axis.replace("time", "seconds")]
    assert browser.requests() == [Path("report.html").resolve().as_uri()]


def test_a_bowtie_is_compared_with_the_twin_of_its_own_seed(cinch, browser, show):
    letters(8, seed=1).tofile("prose.txt")
    letters(8, seed=2).tofile("code.txt")
    common = "data.valid=[prose.txt,code.txt] train.valid_every=2"
    cinch.train(common, "output=bowtie")
    cinch.train(common, "output=reseeded model.widths=null train.seed=99")
    cinch.train(common, "output=twin model.widths=null")
    page = show("reseeded twin bowtie")
    assert "twin: twin" in page.texts
    ours, theirs = metrics("bowtie")[-1], metrics("twin")[-1]
    charts = {"Training loss": "loss", "Validation loss": "valid_loss", "code.txt": "valid_loss/code.txt"}
    for title, key in charts.items():
        assert f"{ours[key]:#.5g}" in page.texts
        assert read(browser, title, 0.99)[1]["bowtie"] == approx(ours[key], 1e-5)
        shown = read(browser, f"{title}, minus that of its twin", 0.99)
        assert shown == (6, {"bowtie": approx(ours[key] - theirs[key], abs=2e-5)})

    # At equal compute, the run that costs more per token has taken fewer steps.
    browser.choose(AXIS, "FLOPs")
    cheap, costly = sorted(["bowtie", "twin"], key=lambda run: saved_plan(run)["flops_per_token"])
    browser.choose(BASELINE, costly)
    steps = 6 * saved_plan(cheap)["flops_per_token"] / saved_plan(costly)["flops_per_token"]
    assert steps < 5.9
    wanted = column("loss", cheap)[-1] - np.interp(steps, column("step", costly), column("loss", costly))
    browser.click(with_text("#switches label", "reseeded"))
    assert read(browser, f"Training loss, minus that of {costly}", 0.99)[1] == {cheap: approx(wanted, abs=2e-5)}

    browser.choose(BASELINE, "nothing")
    assert not [title for title in texts(browser, "figcaption") if "minus" in title]


@pytest.mark.parametrize("moved", [False, True])
def test_a_branch_starts_on_its_trunk_and_counts_on_from_it(cinch, browser, show, moved):
    cinch.train("output=runs/trunk checkpoint.every=3")
    cinch.train("output=runs/branch train.resume_from=runs/trunk/checkpoints/step-00000003 train.steps=9 train.batch=2")
    shutil.rmtree("runs/trunk/checkpoints")
    folder = Path("runs").rename("moved") if moved else Path("runs")
    trunk, branch = folder / "trunk", folder / "branch"
    assert "from step 3 of trunk" in show(f"{branch} {trunk}").texts
    loss = approx(column("loss", trunk)[2], 1e-5)
    assert read(browser, "Training loss", 0.33) == (3, {"trunk": loss, "branch": loss})
    assert read(browser, "Training loss", 0.01)[1].keys() == {"trunk"}
    tokens = column("tokens", branch)[-1]
    seconds = sum(column("step_seconds", trunk)[:3] + column("step_seconds", branch))
    browser.click(with_text("#switches label", "trunk"))
    for axis, end in {
        "tokens": tokens,
        "FLOPs": tokens * saved_plan(trunk)["flops_per_token"],
        "time": seconds,
    }.items():
        browser.choose(AXIS, axis)
        assert read(browser, "Training loss", 0.99)[0] == approx(end, 1e-3)
    assert "from step 3 of a run that is not shown" in show(str(branch)).texts


def test_a_branch_on_other_data_has_a_validation_curve_of_its_own(cinch, browser, show):
    shutil.copy("train.txt", "other.txt")
    cinch.train("output=trunk data.split=0.2 train.steps=3")
    for name, data in ("same", "train.txt"), ("other", "other.txt"):
        cinch.train(f"output={name} data.train={data} data.split=0.2 train.resume_from=trunk train.steps=9")
    show("trunk same other")
    assert read(browser, "Validation loss", 0.33)[1].keys() == {"trunk", "same"}


def test_smoothing_and_zoom(cinch, browser, show):
    cinch.train("train.steps=1")
    write_metrics("run", 1000, lambda step: {"loss": 3 + step % 2 + (50 if step < 10 else 0), "lr": step / 1e4})
    show("run")
    assert texts(browser, "#window") == ["10 steps"]
    assert read(browser, "Training loss", 0.6)[1] == {"run": 3.5}
    browser.press(SMOOTHING, "Home")
    step, values = read(browser, "Training loss", 0.6)
    assert values == {"run": 3 + step % 2}
    browser.press(SMOOTHING, "ArrowRight", "ArrowRight")
    step, values = read(browser, "Training loss", 0.6)
    assert values == {"run": 3.6 if step % 2 else 3.4}

    assert max(ticks(browser, "Training loss", "y")) < 5
    browser.click(with_text("label", "Fit outliers"))
    assert max(ticks(browser, "Training loss", "y")) >= 50

    loss, whole = plot("Training loss"), ticks(browser, "Learning rate", "x")
    first, last = (read(browser, "Training loss", across)[0] for across in (0.5, 0.7))
    for undo in (lambda: browser.click(loss, clicks=2), lambda: browser.click(with_text("button", "Reset zoom"))):
        browser.drag(browser.point(loss, 0.5), browser.point(loss, 0.7))
        zoomed = ticks(browser, "Learning rate", "x")
        assert first - 3 <= zoomed[0] < zoomed[-1] <= last + 3
        assert (first - 20) / 1e4 < min(ticks(browser, "Learning rate", "y"))
        undo()
        assert ticks(browser, "Learning rate", "x") == whole

    browser.drag(browser.point(loss, down=0.1), browser.point(loss, down=0.4))
    assert min(ticks(browser, "Training loss", "y")) > 20
    assert ticks(browser, "Learning rate", "x") == whole


def test_a_long_run_stays_small_and_keeps_its_spike_and_gap(cinch, browser, show):
    cinch.train("train.steps=1")
    write_metrics("run", 100_000, lambda step: {"loss": None if 60_000 < step <= 62_000 else 2 + 7 * (step == 12_345)})
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 100')
    assert "100,000" in show("run").texts
    assert Path("report.html").stat().st_size < 400_000
    browser.press(SMOOTHING, "Home")
    browser.click(with_text("label", "Fit outliers"))
    assert max(ticks(browser, "Training loss", "y")) == 9
    color = colors(browser)["run"]
    line = painted_columns(browser, "Training loss", color)
    spike = painted_columns(browser, "Training loss", color, rows=(0, 0.5))
    ((left, right),) = gaps(line)
    steps = [1e5 * (pixel - line[0]) / (line[-1] - line[0]) for pixel in (spike[0], spike[-1], left, right)]
    assert steps == approx([12_345, 12_345, 60_000, 62_000], abs=600)


def test_ten_runs_have_their_own_colours_and_switches_and_fit_the_page(cinch, browser, show):
    cinch.train("train.steps=1")
    names = [f"residual=pre_ln,widths=bowtie,lr=0.003,seed={seed}" for seed in range(10)]
    tasks = [f"task/benchmark_{index}/{score}" for index in range(6) for score in ("acc", "acc_norm")]
    for index, name in enumerate(names):
        shutil.copytree("run", name)
        settings = Path(name, "config.yaml")
        settings.write_text(settings.read_text().replace("train.txt", f"{'long' * 20}/{index}.txt"))
        write_metrics(name, 20, lambda step, index=index: {"loss": index} | dict.fromkeys(tasks, step / (100 + index)))
    assert f"{20 / 109:#.5g}" in show(*names).texts
    assert read(browser, "benchmark_5/acc_norm", 0.99)[1][names[0]] == 0.2
    palette = colors(browser)
    for one, other in itertools.combinations(palette.values(), 2):
        assert math.dist(bytes.fromhex(one[1:]), bytes.fromhex(other[1:])) > 70

    def drawn():
        return [name for name in names if painted_columns(browser, "Training loss", palette[name])]

    assert drawn() == names
    browser.click(with_text("#switches label", names[3]))
    assert drawn() == names[:3] + names[4:]
    browser.click(with_text("button", "None"))
    assert drawn() == []
    browser.click(with_text("button", "All"))
    assert drawn() == names

    browser.open("report.html", width=1000)
    boxes = "[document.documentElement, ...document.querySelectorAll('.table')]"
    assert browser.get(f"{boxes}.map(box => box.scrollWidth - box.clientWidth)") == [0] * 5


def test_norms_are_drawn_by_layer_and_by_depth(cinch, browser, show):
    cinch.train("train.steps=1")
    shutil.copytree("run", "other")
    parts = {"embedding": 1, "0": 2, "1": 3, "2": 4, "3": 5, "head": 6}
    for run, scale in ("run", 1), ("other", 100):
        norms = {f"weight_norm/{part}": scale * norm for part, norm in parts.items()}
        write_metrics(run, 10, lambda step, norms=norms: {key: step * norm for key, norm in norms.items()})
    show("run other")
    wanted = {part if part.isalpha() else f"layer {part}": 10 * norm for part, norm in parts.items()}
    assert read(browser, "Weight norm of each layer", 0.99) == (10, wanted)
    assert read(browser, "Weight norm by depth", 0.3) == (0, {"run": 20, "other": 2000})
    browser.choose("document.getElementById('inspected')", "other")
    assert read(browser, "Weight norm of each layer", 0.99)[1]["head"] == 6000

    over_steps = plot("Weight norm of each layer")
    browser.drag(browser.point(over_steps, 0.2), browser.point(over_steps, 0.57))
    assert read(browser, "Weight norm by depth", 0.3) == (0, {"run": 10, "other": 1000})


def test_names_stay_text(cinch, browser, show):
    markup = "</script><!--<img src=x>" + AWKWARD
    cinch.train("train.steps=2", shlex.quote(f"output=first/{markup}"))
    shutil.copytree(f"first/{markup}", f"second/{markup}")
    write_metrics(f"second/{markup}", 2, lambda step: {f"{kind}/{markup}": step for kind in ("valid_loss", "task")})
    names = [f"first/{markup}", f"second/{markup}"]
    show(shlex.join(names))
    assert list(colors(browser)) == names
    assert read(browser, markup, 0.99) == (2, {names[1]: 2})
    assert texts(browser, "th").count(markup) == 2
    browser.choose(BASELINE, names[0])
    assert f"Training loss, minus that of {names[0]}" in texts(browser, "figcaption")
    assert browser.get("[document.images.length, document.scripts.length]") == [0, 3]


def test_released_runs_and_one_that_has_not_begun(cinch, browser, show):
    shutil.copytree(FORMAT_1 / "run", "new", ignore=shutil.ignore_patterns("metrics.jsonl", "checkpoints"))
    show("new", shlex.join(map(str, [FORMAT_1 / "run", FORMAT_1 / "muon-run", *FORMAT_1.glob("sweep/runs/*")])))
    for axis in "time", "FLOPs", "tokens", "steps":
        browser.choose(AXIS, axis)
        assert painted_columns(browser, "Training loss", colors(browser)["run"])
    assert read(browser, "Training loss", 0.01)[1]["run"] == approx(column("loss", FORMAT_1 / "run")[0], 1e-5)
    show("new")
    assert texts(browser, "figcaption") == ["Width profile"]
