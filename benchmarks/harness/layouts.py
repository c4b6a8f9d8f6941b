"""Starts cinch in a parallel layout, on given cores."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.cpu_timing import Run, execute, run_to_end
from benchmarks.harness.link import on_link
from benchmarks.harness.programs import CINCH, Programs, environment_of


@dataclass(frozen=True)
class Layout:
    ranks: int
    settings: tuple[str, ...] = ()
    threads: int = 1
    link: str | None = None  # a rate for `on_link`, or None for shared memory


def replicas(ranks: int, *settings: str, shard_weights: int = 1) -> Layout:
    degrees = ("parallel.pipeline=1", "parallel.tensor=1", f"parallel.shard_weights={shard_weights}")
    return Layout(ranks, (*degrees, *settings))


def tensor_group(ranks: int) -> Layout:
    return Layout(ranks, ("parallel.pipeline=1", f"parallel.tensor={ranks}"))


def best_plan(ranks: int) -> Layout:
    return Layout(ranks, (f"parallel.pipeline={ranks}",))


def equal_split(ranks: int) -> Layout:
    plain = ("parallel.tensor=1", "parallel.partition=even", "parallel.schedule=1f1b", "parallel.vocab=false")
    return Layout(ranks, (f"parallel.pipeline={ranks}", *plain))


def launched(command: list[str], layout: Layout, cores: list[int]) -> list[str]:
    """Gives each thread a core of its own if there are enough; otherwise all ranks share them all.

    taskset does the binding, since mpirun's own may choose other cores than these.
    """

    def bound(own: list[int]) -> list[str]:
        return ["taskset", "--cpu-list", ",".join(map(str, own)), *command]

    if layout.ranks == 1:
        return bound(cores[: layout.threads])
    mpirun = [*on_link(layout.link), "mpirun", "--bind-to", "none"]
    if layout.ranks * layout.threads > len(cores):
        return [*mpirun, "--mca", "mpi_yield_when_idle", "1", "-n", str(layout.ranks), *bound(cores)]
    for rank in range(layout.ranks):
        mpirun += ["-n", "1", *bound(cores[rank * layout.threads :][: layout.threads]), ":"]
    return mpirun[:-1]


def run_layout(programs: Programs, layout: Layout, cores: list[int], *overrides: str) -> list[Run]:
    def command_for(output: Path) -> list[str]:
        command = programs.command(CINCH, output, *layout.settings, *overrides, threads=layout.threads)
        return launched(command, layout, cores)

    return [run_to_end(command_for, environment_of(CINCH))]


def run_one_per_core(programs: Programs, cores: list[int]) -> list[Run]:
    """Independent one-thread runs, all at once."""
    with ThreadPoolExecutor(len(cores)) as pool:
        return list(pool.map(lambda core: run_layout(programs, Layout(1), [core])[0], cores))


def measure_machine(programs: Programs, cores: list[int], file: Path, link: str | None = None) -> None:
    command = [programs.cinch, "plan", *programs.workload, f"device={programs.device}", "--measure", str(file)]
    execute(launched(command, Layout(len(cores), link=link), cores), environment_of(CINCH))
