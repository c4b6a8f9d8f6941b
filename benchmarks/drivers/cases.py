"""The cases of `benchmarks/run all`. A new command or feature gets a row in CASES."""

import filecmp
import json
import math
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.drivers import tokenizing
from benchmarks.drivers.checkpoints import MOST_RATIO, files_in, settle_cache, to_disk
from benchmarks.drivers.compare import speed_target
from benchmarks.drivers.decoding import decode, write_prompts
from benchmarks.drivers.inputs import BOWTIE_CONFIG, CORES, ON_CPU, SMALL_CONFIG, TOKENS, Inputs
from benchmarks.harness.cpu_timing import Usage, alternate, execute, median_seconds, run_program, work_of_step
from benchmarks.harness.modes import Contest, contenders, probe, trainers
from benchmarks.harness.programs import CINCH, CONFIGS, EAGER, Failure, environment_of, read_steps
from benchmarks.harness.shapes import draw_shape

START_SECONDS = 0.1  # A bound allows this much for starting the program.
OVER_TRANSFORMERS = {"bf16": 2.0, "fp32": 1.0}
ANALYSIS_RATIO = 1.5
QWEN3_CONFIG, OF_PLAIN_MODEL = CONFIGS / "cpu-qwen3.yaml", 0.95
QWEN3_SMALLER = ("model.width=256", "model.heads=4", "model.kv_heads=2", "data.sequence=512", "train.batch=4")
OVER_JSON_LINES = 0.8
PREPARE_ROUNDS = 5
SCORED_TOKENS, DECODED_TOKENS = 1024, 48
# Where PyTorch emulates a precision, its throughput is taken on fewer.
FEW_SCORED_TOKENS, FEW_DECODED_TOKENS = 128, 8
STORY = "The old lighthouse stood at the end of a long stone pier, and every evening its keeper climbed the stairs to"


@dataclass(frozen=True)
class Result:
    input: str
    usage: Usage  # cinch's, from start to exit
    throughput: str  # cinch's, if it is judged by one
    beside: str
    target: str
    gap: float  # cinch's time over what the target allows


def beside_peer(
    input: str, usage: Usage, throughput: float, unit: str, peer: str, its_throughput: float, least: float
) -> Result:
    figure = f"{throughput:,.1f} {unit}, {throughput / its_throughput:.2f} times the peer"
    beside = f"{its_throughput:,.1f} {unit}: {peer}"
    return Result(input, usage, figure, beside, f"{least:g} times as fast", least * its_throughput / throughput)


def beside_bound(input: str, usage: Usage, bound: str, seconds: float, most: float) -> Result:
    gap = usage.seconds / (most * seconds + START_SECONDS)
    return Result(input, usage, "", f"{seconds:.2f} s: {bound}", f"{most:g} times as long", gap)


def within_budget(input: str, usage: Usage, seconds: float) -> Result:
    return Result(input, usage, "", "", f"{seconds:g} s", usage.seconds / seconds)


def train(inputs: Inputs, drawn: bool) -> Result:
    config, overrides = (BOWTIE_CONFIG, [*draw_shape(inputs.seed), "train.steps=3"]) if drawn else (SMALL_CONFIG, [])
    contest = Contest(inputs.cinch, config, overrides, CORES, trainers(inputs.eager))
    runs = alternate(contest.jobs(), rounds=1)
    ours = runs.pop(CINCH)
    peer = min(runs, key=lambda name: median_seconds(runs[name]))
    tokens, _ = work_of_step(ours[0])
    parameters = contest.programs.plan["parameters"] / 1e6
    return beside_peer(
        f"{f'Shape {inputs.seed}' if drawn else config.name}, {parameters:.0f}M parameters, {contest.precision}",
        ours[0].usage,
        tokens / median_seconds(ours),
        "tokens/s",
        f"{peer}, {runs[peer][0].usage.seconds:.1f} s to exit",
        tokens / median_seconds(runs[peer]),
        speed_target(None) or 1.0,
    )


def qwen3(inputs: Inputs, *overrides: str) -> Result:
    """Against the same sizes without q/k norms, and beside its own export in `transformers`."""
    contest = Contest(inputs.cinch, QWEN3_CONFIG, list(overrides), CORES, trainers(inputs.eager))
    run = partial(run_program, contest.programs)
    ours = alternate({"Qwen3": partial(run, CINCH), "plain": partial(run, CINCH, "model.qk_norm=none")}, rounds=3)
    rates = {name: work_of_step(runs[0])[1] / median_seconds(runs) for name, runs in ours.items()}
    trained, hub = inputs.new_path("run"), inputs.new_path("hub")
    execute(contest.programs.command(CINCH, trained, "train.steps=1"))
    inputs.run("export", trained, hub)
    jobs = {str(peer): partial(run, peer.program, *peer.words, f"--transformers={hub}") for peer in contest.peers}
    seconds, peer = min((median_seconds(runs), name) for name, runs in alternate(jobs, rounds=1).items())
    tokens, own_seconds = work_of_step(ours["Qwen3"][0])[0], median_seconds(ours["Qwen3"])
    kept = rates["Qwen3"] / rates["plain"]
    return Result(
        f"{QWEN3_CONFIG.name}, {contest.programs.plan['parameters'] / 1e6:.0f}M parameters, {contest.precision}",
        ours["Qwen3"][0].usage,
        f"{tokens / own_seconds:,.1f} tokens/s, {seconds / own_seconds:.2f} times the peer, "
        f"{kept:.3f} of the plain model's FLOP/s",
        f"{tokens / seconds:,.1f} tokens/s: transformers, {peer}",
        f"{OF_PLAIN_MODEL:g} of the plain model's FLOP/s",
        OF_PLAIN_MODEL / kept,
    )


def is_emulated(precision: str) -> bool:
    return precision != "fp32" and probe(CORES)[precision] not in contenders(CORES)


def transformers(inputs: Inputs, task: str, file: Path, tokens: int, precision: str) -> tuple[str, float]:
    """A description of the run, and its tokens per second."""
    matmuls = probe(CORES)[precision]
    command = [sys.executable, "-m", "benchmarks.pytorch.inference", task, str(inputs.hub_model()), str(file)]
    command += [f"--tokens={tokens}", f"--precision={precision}", f"--threads={CORES}", *matmuls.flags]
    usage = execute(command, environment_of(EAGER))
    extent = f"on only {tokens} tokens" if is_emulated(precision) else f"{usage.seconds:.1f} s to exit"
    return f"transformers ({matmuls}), {extent}", json.loads(usage.output)


def evaluate(inputs: Inputs, precision: str, sequences: int) -> Result:
    """The time of loading is that of scoring a single token."""

    def tokens_file(targets: int) -> Path:
        path = inputs.new_path("tokens.npy")
        np.save(path, np.load(TOKENS)[: targets + 1])
        return path

    def score(length: int, count: int) -> Usage:
        keys = [f"data.sequence={length}", f"train.precision={precision}", *ON_CPU]
        return inputs.run("eval", inputs.imported, tokens_file(length * count), *keys)

    loading = min(score(1, 1).seconds for _ in range(2))
    usage = score(SCORED_TOKENS, sequences)
    length, count = (FEW_SCORED_TOKENS, 1) if is_emulated(precision) else (SCORED_TOKENS, sequences)
    peer = transformers(inputs, "score", tokens_file(length * count), length, precision)
    input = f"{Path(inputs.model).name}, {sequences} x {SCORED_TOKENS:,} tokens, {precision}"
    throughput = sequences * SCORED_TOKENS / (usage.seconds - loading)
    return beside_peer(input, usage, throughput, "tokens/s", *peer, OVER_TRANSFORMERS[precision])


def generate(inputs: Inputs, precision: str, prompts: int) -> Result:
    file, words = inputs.new_path("prompts.jsonl"), STORY.split()
    write_prompts(file, [" ".join(words[: 4 + index]) for index in range(prompts)])
    ours = decode(inputs.cinch, inputs.imported, file, DECODED_TOKENS, f"train.precision={precision}", *ON_CPU)
    tokens = FEW_DECODED_TOKENS if is_emulated(precision) else DECODED_TOKENS
    peer = transformers(inputs, "decode", file, tokens, precision)
    input = f"{Path(inputs.model).name}, {prompts} x {DECODED_TOKENS} tokens, {precision}"
    return beside_peer(input, ours.usage, ours.tokens_per_second, "tokens/s", *peer, OVER_TRANSFORMERS[precision])


def prepare(inputs: Inputs, copies: int) -> Result:
    tokenizer = tokenizing.install(tokenizing.TOKENIZER, dictionary=True)
    corpus = inputs.new_path("corpus.jsonl")
    size = tokenizing.write_corpus(None, corpus, copies) / tokenizing.MB
    settle_cache(corpus.parent, warm=True)
    usage = tokenizing.time_cinch(inputs.cinch, tokenizer, corpus)
    peer = tokenizing.library_speed(tokenizer, corpus, usage, newest=True)
    return beside_peer(f"{size:.0f} MB of text", usage, size / usage.seconds, "MB/s", *peer, 1.0)


def prepare_parquet(inputs: Inputs, copies: int) -> Result:
    tokenizer = tokenizing.install(tokenizing.TOKENIZER, dictionary=True)
    corpus = inputs.new_path("corpus.jsonl")
    size = tokenizing.write_corpus(None, corpus, copies) / tokenizing.MB
    execute([sys.executable, "-m", "benchmarks.drivers.tokenizing", "--compress", str(corpus)])
    settle_cache(corpus.parent, warm=True)
    files = corpus.with_suffix(".parquet"), corpus.with_suffix(".jsonl.zst")
    rounds = [[tokenizing.time_cinch(inputs.cinch, tokenizer, file) for file in files] for _ in range(PREPARE_ROUNDS)]
    table, lines = (sorted(runs, key=lambda run: run.seconds)[len(runs) // 2] for runs in zip(*rounds, strict=True))
    if not filecmp.cmp(corpus.with_suffix(".bin"), corpus.with_suffix(".jsonl.bin"), shallow=False):
        raise Failure("Parquet and JSON Lines gave different ids")
    peer = "cinch on zstd JSON Lines", size / lines.seconds
    return beside_peer(f"{size:.0f} MB of text as Parquet", table, size / table.seconds, "MB/s", *peer, OVER_JSON_LINES)


def megabytes(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in files_in(folder)) / 1e6:,.0f} MB"


def rewrite(inputs: Inputs, command: str, source_of: Callable[[Inputs], Path], *words: str) -> Result:
    """A command that reads one folder and writes another, from a cold page cache to the disk."""
    source, output = source_of(inputs), inputs.new_path("output")
    settle_cache(source, warm=False)
    usage = to_disk([inputs.cinch, command, str(source), str(output), *words])
    settle_cache(output, warm=False)
    copy = to_disk(["cp", "-r", "--reflink=never", str(output), str(output.with_name("copy"))])
    input = " ".join([f"{megabytes(source)} to {megabytes(output)}", *words])
    shutil.rmtree(output.parent)
    return beside_bound(input, usage, "a copy of what it wrote", copy.seconds, MOST_RATIO)


def inspect(inputs: Inputs, run_of: Callable[[Inputs], Path]) -> Result:
    run = run_of(inputs)
    settle_cache(run, warm=False)
    usage = inputs.run("inspect", run)
    settle_cache(run, warm=False)
    read = execute(["find", str(run), "-type", "f", "-exec", "dd", "if={}", "of=/dev/null", "bs=16M", ";"])
    return beside_bound(megabytes(run), usage, "reading its files", read.seconds, MOST_RATIO)


def analyze(inputs: Inputs, config: Path, windows: int) -> Result:
    run, output = inputs.trained(config), inputs.new_path("analysis")
    usage = inputs.run("analyze", run, TOKENS, f"--windows={windows}", "--output", output, "--json", *ON_CPU)
    flops = math.fsum(analysis["flops"] for analysis in json.loads(usage.output)["analyses"].values())
    seconds = flops / max(step["flops_per_second"] for step in read_steps(run))
    input = f"{config.name}, {windows} windows"
    return beside_bound(input, usage, "its FLOPs at the training throughput", seconds, ANALYSIS_RATIO)


def plan(inputs: Inputs, words: str, budget: float) -> Result:
    return within_budget(words, inputs.run("plan", *words.split()), budget)


def report(inputs: Inputs, runs: int, steps: int, budget: float) -> Result:
    usage = inputs.run("report", *(inputs.long_run(steps) for _ in range(runs)), "-o", inputs.new_path("report.html"))
    return within_budget(f"{runs} x {steps:,} steps", usage, budget)


@dataclass(frozen=True)
class Case:
    """`measure` takes the inputs, and then the arguments of one size."""

    command: str
    measure: Callable[..., Result]
    small: tuple[object, ...]
    large: tuple[object, ...]


def file_tool(command: str, small: Callable[[Inputs], Path], large: Callable[[Inputs], Path], *words: str) -> Case:
    return Case(command, rewrite, (command, small, *words), (command, large, *words))


CASES = [
    Case("train", train, (False,), (True,)),
    Case("qwen3", qwen3, QWEN3_SMALLER, ()),
    Case("eval", evaluate, ("fp32", 1), ("fp32", 4)),
    Case("eval", evaluate, ("bf16", 1), ("bf16", 4)),
    Case("generate", generate, ("fp32", 1), ("fp32", 16)),
    Case("generate", generate, ("bf16", 1), ("bf16", 16)),
    Case("prepare", prepare, (1,), (8,)),
    Case("prepare", prepare_parquet, (1,), (8,)),
    file_tool("import", Inputs.small_export, Inputs.hub_model),
    file_tool("export", Inputs.small_run, Inputs.large_run),
    file_tool("reshard", Inputs.small_run, Inputs.large_run, "--ranks=2", "parallel.pipeline=2"),
    file_tool("grow", Inputs.small_run, Inputs.large_run, "--append-layers=last:2", "--tokens=0"),
    Case("inspect", inspect, (Inputs.small_run,), (Inputs.large_run,)),
    Case("plan", plan, ("200m --gpu h100 --ranks 8", 1), ("3b --gpu h100 --ranks 256", 5)),
    Case("analyze", analyze, (SMALL_CONFIG, 2), (BOWTIE_CONFIG, 8)),
    Case("report", report, (1, 1_000, 0.5), (8, 100_000, 5)),
]
