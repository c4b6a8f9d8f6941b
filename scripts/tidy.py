"""Runs clang-tidy on each unit of a build folder, unless it has passed with the same code, headers and checks."""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Outside the checkout, so that fresh clones on one machine share it.
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cinch" / "tidy"
CHECKS = ROOT / ".clang-tidy"
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """A translation unit: one source, or those that a unity build compiles together."""

    sources: list[Path]
    directory: str
    flags: list[str]

    @staticmethod
    def of(entry: dict[str, str]) -> "Unit":
        """Takes an entry of compile_commands.json."""
        file = Path(entry["file"])
        is_unity = file.parent.name == "Unity"
        sources = [Path(name) for name in INCLUDE.findall(file.read_text())] if is_unity else [file]
        words = shlex.split(entry["command"])
        return Unit(sources, entry["directory"], words[1 : words.index("-o")])

    def with_own_headers(self) -> list[Path]:
        files = list(self.sources)
        for file in files:
            included = [ROOT / name for name in INCLUDE.findall(file.read_text())]
            # Some are generated, in the build folder.
            files += [header for header in included if header not in files and header.exists()]
        return files


def findings(unit: Unit) -> str | None:
    """Some checks look only at the main file, so the sources are pasted into one rather than included by one."""
    lines = [(source, *line) for source in unit.sources for line in enumerate(source.read_text().split("\n"), 1)]
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as pasted:
        print(*(text for _, _, text in lines), sep="\n", file=pasted, flush=True)
        main_file = pasted.name if len(unit.sources) > 1 else str(unit.sources[0])
        command = ["clang-tidy", "--quiet", f"--config-file={CHECKS}", main_file, "--", *unit.flags]
        command.append("-Wno-unknown-warning-option")
        result = subprocess.run(command, cwd=unit.directory, capture_output=True, text=True)

    def origin(place: re.Match[str]) -> str:
        source, number, _ = lines[int(place[1]) - 1]
        return f"{source}:{number}"

    return (
        re.sub(rf"{re.escape(pasted.name)}:(\d+)", origin, result.stdout + result.stderr) if result.returncode else None
    )


def passes(unit: Unit, version: bytes) -> bool:
    contents = [file.read_bytes() for file in [CHECKS, *unit.with_own_headers()]]
    stamp = PASSED / hashlib.sha256(b"\0".join([version, *contents])).hexdigest()
    if not stamp.exists() and (found := findings(unit)) is not None:
        print(found, flush=True)
        return False
    stamp.touch()
    return True


def git(*words: str) -> list[str]:
    return subprocess.check_output(["git", "-C", str(ROOT), *words], text=True).splitlines()


def changed_within(hours: float) -> set[Path]:
    """Files that are not committed as they stand, or were committed that shortly before the newest commit."""
    since = int(git("log", "-1", "--format=%ct")[0]) - round(3600 * hours)
    names = git("log", f"--since=@{since}", "--format=", "--name-only") + git("diff", "--name-only", "HEAD")
    return {ROOT / name for name in names + git("ls-files", "--others", "--exclude-standard")}


def covering(units: list[Unit], changed: set[Path]) -> list[Unit]:
    """The units with a changed source, and one more for each changed header that none of those includes."""
    chosen: list[Unit] = []
    for unit in sorted(units, key=lambda unit: changed.isdisjoint(unit.sources)):
        if found := changed.intersection(unit.with_own_headers()):
            chosen.append(unit)
            changed = changed - found
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--hours", type=float, help="only what changed this long before the newest commit, or since")
    args = parser.parse_args()
    entries = json.loads((args.build / "compile_commands.json").read_text())
    # clang-tidy 14 cannot read CUDA.
    units = [Unit.of(entry) for entry in entries if entry["file"].endswith((".cpp", ".cxx"))]
    if args.hours is not None:
        units = covering(units, changed_within(args.hours))
    # The longest first, so that none is left to run alone at the end.
    units.sort(key=lambda unit: -sum(source.stat().st_size for source in unit.sources))
    version = subprocess.check_output(["clang-tidy", "--version"])
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: passes(unit, version), units))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
