"""The runs, models and files that the cases of `benchmarks/run all` start from. Each is made on first use."""

import json
import random
import shutil
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import huggingface_hub

from benchmarks.drivers.decoding import take_tiny_step
from benchmarks.harness.cpu_timing import Usage, execute
from benchmarks.harness.modes import cinch_precision
from benchmarks.harness.programs import CONFIGS, read_steps

CORES = 2
TOKENS = CONFIGS / "tokens.npy"
SMALL_CONFIG, BOWTIE_CONFIG = CONFIGS / "cpu-growth.yaml", CONFIGS / "cpu-bowtie.yaml"
ON_CPU = ("device=cpu", f"threads={CORES}")


@dataclass
class Inputs:
    cinch: str
    work: Path
    seed: int
    model: str  # on the Hub
    eager: bool  # leaves out torch.compile

    def run(self, *words: str | Path) -> Usage:
        return execute([self.cinch, *map(str, words)])

    def new_path(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self.work)) / name

    def trained(self, config: Path) -> Path:
        """Three steps of more, in cinch's fastest precision."""
        run = self.work / config.stem
        if not run.exists():
            keys = ["train.stop_after=3", f"train.precision={cinch_precision()}", *ON_CPU]
            self.run("train", config, *keys, f"output={run}")
        return run

    def small_run(self) -> Path:
        return self.trained(SMALL_CONFIG)

    def large_run(self) -> Path:
        run = self.work / "200m"
        if not run.exists():
            take_tiny_step(self.cinch, "200m", run)
        return run

    def small_export(self) -> Path:
        folder = self.new_path("export")
        self.run("export", self.small_run(), folder)
        return folder

    def hub_model(self) -> Path:
        """A copy, which lies on the disk under test and holds no links."""
        folder = self.work / "hub"
        if not folder.exists():
            patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
            shutil.copytree(huggingface_hub.snapshot_download(self.model, allow_patterns=patterns), folder)
        return folder

    @cached_property
    def imported(self) -> Path:
        folder = self.work / "imported"
        self.run("import", self.hub_model(), folder)
        return folder

    def long_run(self, steps: int) -> Path:
        """The small run's folder, as if it had gone on for so many steps."""
        run, draw = self.new_path("run"), random.Random(self.seed)
        shutil.copytree(self.small_run(), run, ignore=shutil.ignore_patterns("*.h5"))
        last = read_steps(run)[-1]
        with (run / "metrics.jsonl").open("w") as metrics:
            for step in range(1, steps + 1):
                row = {"step": step, "loss": 2 + 7 * step**-0.3 + draw.gauss(0, 0.05), "grad_norm": draw.uniform(1, 2)}
                print(json.dumps(last | row), file=metrics)
        return run
