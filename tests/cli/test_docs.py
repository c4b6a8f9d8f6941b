"""The manual: its links and paths lead somewhere, and its commands, flags, keys and defaults are the program's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import BINARY

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
SETTINGS = ROOT / "docs" / "reference" / "settings.md"
PAGES = [README, ROOT / "benchmarks" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub names headings."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE):
        found.append(re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-"))
    return {name + (f"-{copy}" if copy else "") for name in found for copy in range(found.count(name))}


def links(page):
    """The relative ones, of pictures too."""
    targets = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def broken_links(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


def missing_paths(page, known):
    """Of the paths in the repository's folders, and of sources that are named without their folder."""
    text = re.sub(r"\]\(.*?\)", "]", page.read_text())
    folders = {path.parts[0] for path in known}
    missing = []
    for word in re.findall(r"[\w.*/-]*[\w*/]", text):
        if "/" in word and word.partition("/")[0] in folders:
            is_there = any(ROOT.glob(word.rstrip("/")))
        else:
            is_there = not re.search(r"\w\.(h|cpp|cu|cuh|py|in)$", word) or any(path.match(word) for path in known)
        if not is_there:
            missing.append(word)
    return missing


@pytest.fixture(scope="module")
def repository_files():
    """Without builds and runs, which hold no CMakeLists.txt."""
    others = [".ci", "benchmarks", "cmake", "configs", "docs", "examples", "packaging", "scripts"]
    folders = [path.parent for path in ROOT.glob("*/CMakeLists.txt")] + [ROOT / name for name in others]
    return [path.relative_to(ROOT) for folder in folders for path in folder.rglob("*")]


def offered(cinch, *words):
    """What the shell's completion offers for the last word."""
    return cinch.run("--complete", *words).stdout.split()


def commands(cinch):
    for name in offered(cinch, "''"):
        yield from [f"data {inner}" for inner in offered(cinch, "data ''")] if name == "data" else [name]


def documented_defaults():
    """The default's cell for each key in the tables of settings."""
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|", SETTINGS.read_text().partition("\n## model\n")[2], flags=re.MULTILINE)
    return {key: default.strip() for keys, default in rows for key in re.findall(r"`(.*?)`", keys)}


def flattened(tree, prefix=""):
    for name, value in tree.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def value_of(text):
    """YAML 1.1 takes 1e-8 for a string."""
    try:
        return float(text)
    except ValueError:
        return yaml.safe_load(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The run's `a.b`\n## Twice\n## Twice\n```sh\n# Code\n[no link](nowhere)\n```\n"
        "[a](#the-runs-ab) [`b`](page.md#twice-1) [c](https://example.org) `f[0](x)`\n"
        "[d](#code) [e](page.md#twice-2) ![f](gone.svg)\n"
    )
    assert broken_links(page) == ["#code", "page.md#twice-2", "gone.svg"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_named_paths_exist(page, repository_files):
    assert missing_paths(page, repository_files) == []


def test_missing_paths_are_found(tmp_path, repository_files):
    page = tmp_path / "page.md"
    page.write_text(
        "`core/error.h`, `error.h`, `cpu/backend.cpp`, `tests/*/*_test.cpp`, `runs/first` and scripts/build.\n"
        "`core/gone.h`, `gone.cpp`, `moved/error.h` and `tools/gone/`\n```sh\nscripts/gone --help\n```\n"
    )
    gone = ["core/gone.h", "gone.cpp", "moved/error.h", "tools/gone/", "scripts/gone"]
    assert missing_paths(page, repository_files) == gone


def test_the_architecture_page_places_every_command(cinch):
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Each command's code")[2]
    rows = re.findall(r"^\| (`.*?) \|.*\| `(cli/.*?)` \|$", table, flags=re.MULTILINE)
    files = {name: file for names, file in rows for name in re.findall(r"`(.*?)`", names)}
    assert set(files) == set(commands(cinch))
    for name, file in files.items():
        assert f"Command declare_{name.replace(' ', '_')}(" in (ROOT / file).read_text()


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(README)}
    assert [page.name for page in PAGES[1:] if page not in listed] == []


def test_every_command_and_flag_is_documented(cinch):
    words = set(re.findall(r"--[\w-]+", "".join(page.read_text() for page in PAGES)))
    for command in commands(cinch):
        assert f"| `cinch {command}" in SETTINGS.read_text()
        flags = offered(cinch, command, "--")
        assert [flag for flag in flags if flag not in words] == [], command


def test_the_documented_keys_are_the_programs(cinch):
    assert {key + "=" for key in documented_defaults()} == set(offered(cinch, "train demo ''"))


def test_the_documented_defaults_are_the_programs(cinch):
    given = {
        "model.vocab": 256,
        "model.width": 16,
        "model.layers": 1,
        "model.heads": 2,
        "data.train": "long.txt",
        "train.steps": 1,
        "train.batch": 1,
        "output": "run",
    }
    Path("long.txt").write_text("a" * 2000)
    Path("empty.yaml").write_text("{}\n")
    cinch.run("train empty.yaml", *(f"{key}={value}" for key, value in given.items()))
    resolved = dict(flattened(yaml.safe_load(Path("run/config.yaml").read_text())))
    # The plain value that a cell begins with, before any exceptions.
    plain = {
        key: value_of(match[1].strip("`"))
        for key, cell in documented_defaults().items()
        if (match := re.fullmatch(r"(`\w+`|[\d.e-]+|\[.*?\])(;.*)?", cell)) and key in resolved and key not in given
    }
    # A run records what `auto` came to.
    plain = {key: value for key, value in plain.items() if value != "auto"}
    assert len(plain) > 30
    assert plain == {key: value_of(str(resolved[key])) for key in plain}


def test_the_readmes_picture_is_what_the_planner_gives():
    command = [sys.executable, "-m", "docs.pictures.cuts", "--cinch", BINARY]
    drawn = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert drawn == (ROOT / "docs" / "pictures" / "cuts.svg").read_text(), "draw it again with docs/pictures/cuts.py"
