"""Sets up .venv, then lints, type-checks and tests. Arguments go to pytest."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
# Only what is imported gets compiled, once, which saves minutes.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def run(program, *arguments):
    print("$", program, *arguments, flush=True)
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT):
        sys.exit(status)


if not PROGRAMS.exists():
    venv.create(PROGRAMS.parent, with_pip=True)
run("python", "-m", "pip", "install", "--quiet", "--no-compile", "--editable", ".[test]")
run("ruff", "check")
run("ruff", "format", "--check")
run("mypy")
run("lint-imports")
run("pytest", "--quiet", f"--numprocesses={min(os.cpu_count() or 1, 4)}", *sys.argv[1:])
