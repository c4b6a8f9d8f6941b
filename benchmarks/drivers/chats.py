"""Times `cinch data prepare` on chats against `apply_chat_template`, on all cores, and checks that the ids agree.

cinch is timed from start to exit: it starts its Pythons, parses JSON Lines, finds the targets and syncs its files.
`transformers` is timed only within `apply_chat_template`, on batches of chats in memory, and finds no targets.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.drivers.tokenizing import DICTIONARY, MB
from benchmarks.harness.cpu_timing import execute
from benchmarks.harness.programs import DEFAULT_CINCH, ROOT, Failure, Json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS_PER_BATCH = 1000
CHECKED_CHATS = 200
# The most exchanges in a chat, and the most characters in a message. Each is drawn evenly up to that.
SHAPES = {"short": (1, 200), "usual": (5, 1500), "long": (40, 600)}

Chat = list[dict[str, str]]


def make_chats(text: str, shape: str, characters: float) -> list[Chat]:
    exchanges, longest = SHAPES[shape]
    rng = random.Random(0)
    chats: list[Chat] = []
    at = 0
    while at < min(characters, len(text)):
        chats.append([])
        for role in ["user", "assistant"] * rng.randint(1, exchanges):
            chats[-1].append({"role": role, "content": text[at : (at := at + rng.randint(1, longest))]})
    return chats


def time_transformers(tokenizer: Any, chats: list[Chat]) -> float:
    start = time.perf_counter()
    for at in range(0, len(chats), CHATS_PER_BATCH):
        tokenizer.apply_chat_template(chats[at : at + CHATS_PER_BATCH], return_dict=False)
    return time.perf_counter() - start


def check_ids(tokenizer: Any, chats: list[Chat], written: Json) -> None:
    theirs = list(itertools.chain.from_iterable(tokenizer.apply_chat_template(chats, return_dict=False)))
    if np.fromfile(written["train"]["path"], written["type"], len(theirs)).tolist() != theirs:
        raise Failure("the ids differ from those of transformers")


def compare(args: argparse.Namespace, work: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, model_max_length=10**9)
    # The first may have steps of its own in place of those in tokenizer.json.
    exact = transformers.PreTrainedTokenizerFast.from_pretrained(args.model, model_max_length=10**9)
    exact.save_pretrained(work / "tokenizer")
    if not args.text:
        execute([str(ROOT / "scripts" / "install-packages"), "dict-gcide"])
    content = args.text.read_bytes() if args.text else gzip.decompress(DICTIONARY.read_bytes())
    text = content.decode(errors="ignore").replace("\0", "")
    command = [args.cinch, "data", "prepare", str(work / "chats.jsonl"), "-t", str(work / "tokenizer")]
    command += ["-o", str(work / "chats"), "--overwrite", "--json"]
    print(f"{args.model}, transformers {transformers.__version__}, {len(os.sched_getaffinity(0))} CPUs\n")
    print("| Chats | cinch, chats/s | transformers, chats/s | cinch is (range over rounds) |\n|---|---|---|---|")
    for shape in SHAPES:
        chats = make_chats(text, shape, args.megabytes * MB)
        (work / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        ours, theirs = [], []
        for _ in range(args.rounds):
            usage = execute(command, os.environ | {"CINCH_PYTHON": sys.executable})
            ours.append(len(chats) / usage.seconds)
            theirs.append(len(chats) / time_transformers(tokenizer, chats))
        check_ids(exact, chats[:CHECKED_CHATS], json.loads(usage.output))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"| {len(chats):,} {shape} | {statistics.median(ours):,.0f} | {statistics.median(theirs):,.0f} | "
            f"{statistics.median(ratios):.1f} times as fast ({min(ratios):.1f} to {max(ratios):.1f}) |"
        )
    print("\nThe target is at least 1.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder or a model on the Hub, with a chat template")
    parser.add_argument("--text", type=Path, help="a text file to cut into messages (default: an English dictionary)")
    parser.add_argument("--megabytes", type=float, default=10, help="of text, for each shape of chat (default: 10)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cinch", default=DEFAULT_CINCH)
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="chats-") as work:
            compare(args, Path(work))
    except (Failure, OSError) as error:
        print(f"chats: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
