"""What a run reports: the log on standard error, and metrics.jsonl."""

import contextlib
import fcntl
import os
import re
import select
import struct
import termios

import pytest
from harness import BATCH, SEQUENCE, TIMEOUT, assert_mentions, column, metrics

FIGURES = r"loss (\d+\.\d+) +[\d,]+ tokens/s +[\d.]+ \w?FLOP/s +\d.* left"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_piped_log_is_the_plan_then_plain_lines_once_per_job(cinch, ranks):
    log = cinch.train("log.every=2 data.valid=train.txt", ranks=ranks)
    # The log leaves out the links, the total and the runners-up.
    plan = re.split(r"\n(?:link|total) ", cinch.run(f"plan tiny.yaml --ranks {ranks}").stdout)[0]
    assert log.count(plan) == 1
    assert log.index(plan) < log.index("1.20 epochs") < log.index("step 1/6")
    losses = column("loss")
    shown = re.findall(rf"^step (\d)/6 +{FIGURES}", log, re.MULTILINE)
    assert shown == [(str(step), f"{losses[step - 1]:.4f}") for step in (1, 2, 4, 6)]
    assert_mentions(log, f"validation loss {metrics()[-1]['valid_loss']:.4f}", "step-00000006")
    assert log.replace("\n", "").isprintable()


def train_on_terminal(cinch, *overrides, columns=100, ranks=1):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    output = b""
    with (
        open(screen, "rb", buffering=0) as reader,
        cinch.start("train tiny.yaml", *overrides, ranks=ranks, stdout=terminal, stderr=terminal) as job,
    ):
        os.close(terminal)
        # Linux ends a terminal's output with EIO.
        with contextlib.suppress(OSError):
            while select.select([reader], [], [], TIMEOUT)[0] and (chunk := reader.read(1 << 16)):
                output += chunk
        assert job.wait(TIMEOUT) == 0, output
    return output.decode()


def redraws(output):
    return re.findall(r"\r\x1b\[K([^\r\n]*\d/6  loss[^\r\n]*)", output)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_gets_a_bar(cinch, ranks):
    output = train_on_terminal(cinch, ranks=ranks)
    bars = redraws(output)
    assert re.fullmatch(rf"█*░+ 1/6 +{FIGURES}", bars[0])
    assert re.fullmatch(rf"█+ 6/6 +{FIGURES}", bars[-1])
    assert output.endswith("\n")


def test_the_bar_fits_a_narrow_terminal(cinch):
    assert 0 < max(map(len, redraws(train_on_terminal(cinch, columns=40)))) < 40


def test_a_terminal_gets_lines_on_request(cinch):
    output = train_on_terminal(cinch, "log.progress=lines")
    assert "step 6/6" in output
    assert "\x1b" not in output


def test_a_run_outlives_the_reader_of_its_log(cinch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as log, cinch.start("train tiny.yaml", stderr=log) as job:
        assert job.wait(TIMEOUT) == 0
    assert len(metrics()) == 6


def test_metrics_have_one_full_line_per_step_and_the_loss_falls(cinch):
    cinch.train("train.steps=30")
    lines = metrics()
    assert column("step") == list(range(1, 31))
    for line in lines:
        assert line["tokens"] == line["step"] * BATCH * SEQUENCE
        assert line["lr"] == 0.003
        assert line["tokens_per_second"] * line["step_seconds"] == pytest.approx(BATCH * SEQUENCE)
        assert min(line["grad_norm"], line["flops_per_second"], line["peak_memory_bytes"]) > 0
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
