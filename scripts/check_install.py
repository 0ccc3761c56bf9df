"""Installs into clean environments outside the checkout, and runs the main job in each.

    python scripts/check_install.py PYTHON [PYTHON ...]

Each Python gets a built wheel and the git URL of HEAD. The first also gets the oldest versions of
the dependencies that pyproject.toml allows. Nothing is on PATH, so no compiler is.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAKE = "import numpy; numpy.save('w.npy', numpy.arange(9e4, dtype='f4').reshape(300, 300))"
VERIFY = "import numpy as n; assert abs(n.load('back.npy') - n.load('w.npy')).max() < 200"
COMMANDS = [
    "compare",
    "quantize w.npy q.safetensors --dialect pytorch --axis 0",
    "dequantize q.safetensors back.npy",
    "explain 2.35 --scale 0.1",
    "inspect quantize --dialect litert --target sm_90",
    "identify --help",
]


def check(python, *requirements):
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder) / ("Scripts" if os.name == "nt" else "bin")
        subprocess.run([python, "-m", "venv", folder], check=True)
        subprocess.run([programs / "pip", "install", "--quiet", *requirements], check=True)
        bare = {
            "cwd": folder,
            "env": os.environ | {"PATH": ""},
            "check": True,
            "stdout": subprocess.DEVNULL,
        }
        subprocess.run([programs / "python", "-c", MAKE], **bare)
        for command in COMMANDS:
            subprocess.run([programs / "samebits", *command.split()], **bare)
        subprocess.run([programs / "python", "-c", VERIFY], **bare)
        portable = "import tests.engine.portable_checks as checks; checks.main()"
        subprocess.run([programs / "python", "-c", portable], cwd=ROOT, check=True)
    print("works:", python, *requirements, flush=True)


with tempfile.TemporaryDirectory() as wheels:
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", wheels, ROOT],
        check=True,
    )
    (wheel,) = Path(wheels).iterdir()
    for python in sys.argv[1:]:
        check(python, wheel)
        check(python, f"git+{ROOT.as_uri()}")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    check(sys.argv[1], wheel, *(dependency.replace(">=", "==") for dependency in declared))
