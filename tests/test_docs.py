"""The examples in the docs run, and print what the docs say that they print."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import samebits as sb
from samebits.dialects.registry import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def check_command(command, shown):
    """Every line shown is printed, apart from its spacing. A line of dots stands for others."""
    program = [sys.executable, "-m", *shlex.split(command)]
    done = subprocess.run(
        program, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"}
    )
    assert done.returncode == 0, done.stderr
    printed = " ".join(done.stdout.split())
    for line in shown.splitlines():
        assert line.strip() == "..." or " ".join(line.split()) in printed, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names, before = page.read_text(encoding="utf-8"), {}, set(REGISTRY)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    try:
        for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
            if kind == "python":
                exec(block, names)
            elif kind == "pycon":
                session = doctest.DocTestParser().get_doctest(block, names, page.name, None, 0)
                assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
                names = session.globs
            elif kind == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                    check_command(command, shown)
    finally:
        for name in set(REGISTRY) - before:
            del REGISTRY[name]


def test_the_table_of_dialects_says_how_each_was_checked():
    rows = (ROOT / "docs/dialects.md").read_text(encoding="utf-8").splitlines()
    for name, info in sb.dialects().items():
        row = next(row for row in rows if row.startswith(f"| `{name}` |"))
        assert all(str(evidence) in row for evidence in info.verified)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_learns(example, run_python):
    assert float(run_python(example.read_text()).split()[-1]) > 0.9
