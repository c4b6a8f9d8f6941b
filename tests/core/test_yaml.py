"""A settings file means what the YAML standard says, or is refused."""

from pathlib import Path

import pytest
import yaml
from harness import TINY, assert_mentions, column


def resolved(cinch, text):
    Path("top.yaml").write_bytes(b"extends: tiny.yaml\n" + text.encode(errors="surrogateescape"))
    cinch.run("train top.yaml train.steps=1 output=run")
    return yaml.safe_load(Path("run/config.yaml").read_text())


@pytest.mark.parametrize(
    "text",
    [
        'output: "a\noptimizer:\n  lr: 0.05\n',
        "output: 'a\noptimizer:\n  lr: 0.05\n",
        "output: 'a\noptimizer:\n  lr: 0.05  # the users'\n",
        'data: {train: "train.txt}\noutput: {a: b"}\n',
        'output: "a\r\n\r\nthreads: 1 # 5"\r\n',
    ],
)
def test_an_unclosed_quote_is_refused_at_its_line(cinch, text):
    Path("top.yaml").write_text("extends: tiny.yaml\n" + text)
    assert_mentions(cinch.refuse("train top.yaml"), "top.yaml:2", "quote is not closed")


def test_an_unclosed_quote_cannot_take_in_the_keys_of_its_section(cinch):
    Path("top.yaml").write_text('extends: tiny.yaml\ndata:\n  valid: "a\n  sequence: 8 # "\n')
    assert_mentions(cinch.refuse("train top.yaml"), "top.yaml:3", "quote is not closed")
    assert "quote is not closed" in cinch.refuse("train tiny.yaml", "'output=\"a'")


def test_a_quote_may_go_on_in_indented_lines(cinch):
    Path("train.txt").rename("a b é.txt")
    assert resolved(cinch, 'data:\n  train: "a\n   b é.txt"\n')["data"]["train"].endswith("/a b é.txt")


def test_a_section_of_comments_keeps_what_it_inherits(cinch):
    Path("tiny.yaml").write_text(TINY.replace("  lr:", "  schedule: {kind: constant, warmup: 2}\n  lr:"))
    settings = resolved(cinch, "train:\n  # batch: 8\noptimizer:\n  schedule:\n    # warmup: 9\nlog:\n")
    assert (settings["train"]["batch"], settings["optimizer"]["schedule"]["warmup"]) == (4, 2)


def test_a_section_of_comments_keeps_what_a_sweep_starts_from(cinch):
    Path("s.yaml").write_text("optimizer:\n  # lr: 1\nsweep:\n  axes: {extends: [tiny.yaml]}\noutput: s\n")
    cinch.run("sweep s.yaml train.steps=1")
    (run,) = Path("s/runs").iterdir()
    assert column("lr", run) == [0.003]


def test_only_null_removes_an_inherited_value(cinch):
    Path("top.yaml").write_text("extends: tiny.yaml\noptimizer:\n  lr: # 0.05\n")
    assert_mentions(cinch.refuse("train top.yaml"), "top.yaml:3", "lr has no value", "tiny.yaml:14", "null")
    assert resolved(cinch, "model:\n  widths: null\n")["model"]["widths"] == {"shape": "constant"}


def test_own_keys_win_over_merged_ones_and_earlier_maps_over_later(cinch):
    text = "optimizer:\n  clip: 3\n  <<: [{<<: {lr: 0.05}, clip: 2}, {lr: 0.07, eps: 0.5}]\n  weight_decay: 0.25\n"
    expected = yaml.safe_load(text)["optimizer"]
    assert expected.items() <= resolved(cinch, text)["optimizer"].items()


def test_an_anchor_is_merged(cinch):
    settings = resolved(cinch, "log: &often {every: 7}\ncheckpoint:\n  <<: *often\n  keep: 2\n")
    assert (settings["checkpoint"]["every"], settings["checkpoint"]["keep"]) == (7, 2)


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ("optimizer: {<<: 5}", "<< takes a map"),
        ("optimizer: {<<: {lr: 1}, <<: {clip: 1}}", "repeated"),
        ("optimizer: {<<: *usual}", "*usual"),
        ("optimizer: {'<<': {lr: 1}}", "unknown setting"),
        ("output: !env HOME", "tag !env"),
        ("output: a\x01", "control characters"),
    ],
)
def test_what_cannot_be_done_is_refused(cinch, text, fragment):
    Path("top.yaml").write_text("extends: tiny.yaml\n" + text)
    assert_mentions(cinch.refuse("train top.yaml"), "top.yaml:2", fragment)


def test_a_comment_may_hold_any_byte(cinch):
    assert resolved(cinch, "# caf\udce9 \u2028 x: 1\roptimizer: {lr: 0.5}\r")["optimizer"]["lr"] == 0.5
