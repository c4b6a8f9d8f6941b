"""Fails where a source includes a header of a folder that it must know nothing of. See docs/architecture.md."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each may use only those before it,
ORDER = "core device distributed io optim model parallel train inference launch tools cli".split()  # noqa: SIM905
# and of those, not these.
BARRED = {
    "io": {"device", "distributed"},
    "optim": {"distributed", "io"},
    "model": {"distributed", "io", "optim"},
    "parallel": {"io"},
}
INCLUDE = re.compile(r'#include "(\w+)/')


def breaches(root: Path) -> list[str]:
    found = []
    for index, folder in enumerate(ORDER):
        allowed = set(ORDER[: index + 1]) - BARRED.get(folder, set())
        for source in sorted(
            path for path in (root / folder).rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")
        ):
            for number, line in enumerate(source.read_text().splitlines(), 1):
                if (used := INCLUDE.match(line)) and used[1] not in allowed:
                    found.append(f"{source.relative_to(root)}:{number}: {folder}/ may not use {used[1]}/")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(breaches(ROOT)) or 0)
