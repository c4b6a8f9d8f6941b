"""Runs clang-tidy on each source of a build folder, unless it has passed with the same code, headers and checks."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Outside the checkout, so that fresh clones on one machine share it.
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cinch" / "tidy"


def with_own_headers(source: Path) -> list[Path]:
    files = [source]
    for file in files:
        included = [ROOT / name for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)]
        files += [header for header in included if header not in files]
    return files


def passes(source: Path, build: Path, version: bytes) -> bool:
    contents = [file.read_bytes() for file in [ROOT / ".clang-tidy", *with_own_headers(source)]]
    stamp = PASSED / hashlib.sha256(b"\0".join([version, *contents])).hexdigest()
    if stamp.exists():
        return True
    command = ["clang-tidy", "--quiet", "--extra-arg=-Wno-unknown-warning-option", "-p", str(build), str(source)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(result.stdout, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    build = Path(sys.argv[1])
    sources = [Path(entry["file"]) for entry in json.loads((build / "compile_commands.json").read_text())]
    # clang-tidy 14 cannot read CUDA.
    sources = sorted({source for source in sources if source.suffix == ".cpp"})
    version = subprocess.check_output(["clang-tidy", "--version"])
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda source: passes(source, build, version), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} sources are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
