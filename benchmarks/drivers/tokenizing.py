"""Times `cinch data prepare` against the `encode_batch` of `tokenizers`, on all cores, and checks that the ids agree.

cinch is timed from start to exit: it loads the tokenizer, parses JSON Lines, and syncs its files. The library is timed
only within `encode_batch`, on text in memory.
"""

import argparse
import gzip
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.cpu_timing import Usage, execute
from benchmarks.harness.programs import DEFAULT_CINCH, ROOT, Failure

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
# The tests' environment has version 0, which `transformers` needs. Version 1 is a much faster rewrite.
NEWEST = ROOT / ".cache" / "tokenizers-1"
TOKENIZER = "openai-community/gpt2"
DOCUMENT_CHARACTERS = 4000
DOCUMENTS_PER_BATCH = 1000
SLOW_BATCHES = 2
MB = 1e6


def read_batches(corpus: Path) -> list[list[str]]:
    texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]
    return [texts[at : at + DOCUMENTS_PER_BATCH] for at in range(0, len(texts), DOCUMENTS_PER_BATCH)]


def time_library(tokenizer_file: str, corpus: str, ids_file: str, dtype: str) -> None:
    """Runs in a process of its own, which has one version of the library."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(tokenizer_file)
    batches = read_batches(Path(corpus))
    if hasattr(tokenizer, "compile"):
        encode = tokenizer.compile().encode_batch
    else:
        encode, batches = tokenizer.encode_batch_fast, batches[:SLOW_BATCHES]
    seconds = 0.0
    first: list[int] = []
    for batch in batches:
        start = time.perf_counter()
        encodings = encode(batch, add_special_tokens=False)
        seconds += time.perf_counter() - start
        first = first or list(itertools.chain.from_iterable(encoding.ids for encoding in encodings))
        del encodings
    size = sum(len(text.encode()) for batch in batches for text in batch)
    ours = np.fromfile(ids_file, dtype, len(first)).tolist()
    print(json.dumps([tokenizers.__version__, size / seconds / MB, ours == first]))


def write_corpus(source: Path | None, path: Path, copies: int) -> int:
    """Repeats a text file, or else the dictionary, as JSON Lines. Returns the bytes of text."""
    content = source.read_bytes() if source else gzip.decompress(DICTIONARY.read_bytes())
    text = content.decode(errors="ignore").replace("\0", "")
    texts = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()
    with path.open("wb") as file:
        for _ in range(copies):
            file.write(lines)
    return copies * len(text.encode())


def write_compressed(corpus: str) -> None:
    """Writes JSON Lines again as NAME.jsonl.zst, and as NAME.parquet in the form of FineWeb-Edu's files."""
    import pyarrow
    import pyarrow.json
    import pyarrow.parquet

    path = Path(corpus)
    with pyarrow.CompressedOutputStream(f"{path}.zst", "zstd") as stream:
        stream.write(path.read_bytes())
    table = pyarrow.json.read_json(path)
    pyarrow.parquet.write_table(table, path.with_suffix(".parquet"), row_group_size=1000, compression="snappy")


def time_cinch(cinch: str, tokenizer: str, corpus: Path) -> Usage:
    prefix = corpus.with_suffix("")
    Path(f"{prefix}.bin").unlink(missing_ok=True)
    command = [cinch, "data", "prepare", str(corpus), "-o", str(prefix), "-t", tokenizer, "--eos", "none"]
    # A child's own account of its peak would include this process's, from before the exec.
    peak = corpus.with_suffix(".peak")
    usage = execute(["/usr/bin/time", "-f", "%M", "-o", str(peak), *command, "--overwrite", "--json"])
    return replace(usage, peak_bytes=int(peak.read_text()) * 1024)


def library_speed(tokenizer: str, corpus: Path, prepared: Usage, newest: bool) -> tuple[str, float]:
    """The library's name and version, and its MB/s. `prepared` is cinch's run on text that starts as the corpus."""
    written = json.loads(prepared.output)
    command = [sys.executable, "-m", "benchmarks.drivers.tokenizing", "--library", tokenizer, str(corpus)]
    command += [written["train"]["path"], written["type"]]
    environment = os.environ | {"PYTHONPATH": f"{NEWEST}:{ROOT}" if newest else str(ROOT)}
    version, speed, agrees = json.loads(execute(command, environment).output)
    if not agrees:
        raise Failure(f"the ids of the first batch differ from those of tokenizers {version}")
    return f"tokenizers {version}", speed


def compare(args: argparse.Namespace, tokenizer: str, work: Path) -> None:
    small, large = work / "small.jsonl", work / "large.jsonl"
    sizes = write_corpus(args.text, small, 1), write_corpus(args.text, large, args.copies)
    os.sync()
    speeds: dict[str, list[float]] = {"cinch": []}
    for _ in range(args.rounds):
        prepared = time_cinch(args.cinch, tokenizer, large)
        speeds["cinch"].append(sizes[1] / prepared.seconds / MB)
        for corpus in large, small:
            name, speed = library_speed(tokenizer, corpus, prepared, newest=corpus == large)
            speeds.setdefault(name, []).append(speed)
    print(f"{sizes[1] / MB:.0f} MB of text, on {len(os.sched_getaffinity(0))} CPUs\n")
    print("| Program | MB/s (range over rounds) | cinch is |\n|---|---|---|")
    for name, values in speeds.items():
        median = statistics.median(values)
        ratio = "" if name == "cinch" else f"{statistics.median(speeds['cinch']) / median:.2f} times as fast"
        print(f"| {name} | {median:.1f} ({min(values):.1f} to {max(values):.1f}) | {ratio} |")
    peaks = [usage.peak_bytes / 2**20 for usage in (time_cinch(args.cinch, tokenizer, small), prepared)]
    print(f"\nThe target is at least 1. cinch's peak memory is {peaks[0]:.0f} MiB", end=" ")
    print(f"for {sizes[0] / MB:.0f} MB, and {peaks[1]:.0f} MiB for {sizes[1] / MB:.0f} MB.")


def install(tokenizer: str, dictionary: bool) -> str:
    """Returns the tokenizer's file."""
    execute([str(ROOT / "scripts" / "install-packages"), "time", *(["dict-gcide"] if dictionary else [])])
    if not NEWEST.exists():
        execute([sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(NEWEST), "tokenizers>=1"])
    if Path(tokenizer).exists():
        return tokenizer
    import huggingface_hub

    return str(huggingface_hub.hf_hub_download(tokenizer, "tokenizer.json"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a tokenizer.json, or a model on the Hub")
    parser.add_argument("--text", type=Path, help="a text file (default: an English dictionary of 40 MB)")
    parser.add_argument("--copies", type=int, default=8, help="of the text, in the large corpus (default: 8)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cinch", default=DEFAULT_CINCH)
    parser.add_argument("--library", nargs=4, help=argparse.SUPPRESS)
    parser.add_argument("--compress", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.compress:
        write_compressed(args.compress)
        return 0
    if args.library:
        time_library(*args.library)
        return 0
    try:
        tokenizer = install(args.tokenizer, dictionary=not args.text)
        with tempfile.TemporaryDirectory(prefix="tokenize-") as work:
            compare(args, tokenizer, Path(work))
    except (Failure, OSError) as error:
        print(f"tokenize: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
