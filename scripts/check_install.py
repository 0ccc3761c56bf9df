"""Installs into clean environments outside the checkout, and runs the main jobs in each.

    python -m scripts.check_install PYTHON [PYTHON ...]

Each Python gets a built wheel and the git URL of HEAD. The first also gets the oldest versions of
the dependencies that pyproject.toml allows, and each extra alone. Nothing is on PATH, so no
compiler is. Run it where the `test` extra is installed, which makes the inputs.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.models import by_hand
from tests.runtimes.litert import Tensor
from tests.support import gguf_models

ROOT = Path(__file__).resolve().parents[1]
CODES = "assert int(sb.quantize({}, sb.Affine(0.1), 'pytorch').codes[0]) == 24"
# A line is a samebits command, or else Python.
MAIN_JOBS = [
    "samebits compare",
    "samebits quantize w.npy q.safetensors --dialect pytorch --axis 0",
    "samebits dequantize q.safetensors back.npy",
    "assert abs(np.load('back.npy') - np.load('w.npy')).max() < 200",
    "samebits quantize llama llama-w4 --scheme W4A16",
    "samebits quantize in.gguf out.gguf --scheme Q4_K_M",
    "samebits explain 2.35 --scale 0.1",
    "samebits inspect quantize --dialect litert --target sm_90",
]
JOBS_OF_EXTRAS = {
    "models": ["samebits run add.tflite --dialect litert", "samebits compare add.tflite"],
    "audit": ["samebits audit add.tflite", "import onnxruntime"],
    "plot": ["samebits compare --plot plot.png"],
    "cuda": ["from samebits.compiler.cuda.driver import bindings; bindings().cuGetProcAddress"],
    "dask": ["import dask.array as da; " + CODES.format("da.from_array(np.float32([2.35]))")],
    "jax": ["import jax; " + CODES.format("jax.numpy.float32([2.35])")],
    "tensorflow": ["import tensorflow as tf; " + CODES.format("tf.constant([2.35])")],
    "torch": ["import torch, samebits.torch; " + CODES.format("torch.tensor([2.35])")],
}


def write_inputs(folder):
    weights = np.arange(2**16, dtype=np.float32).reshape(256, 256)
    np.save(folder / "w.npy", weights)
    (llama := folder / "llama").mkdir()
    (llama / "config.json").write_text('{"model_type": "llama"}')
    save_file({"model.layers.0.mlp.down_proj.weight": weights}, llama / "model.safetensors")
    gguf_models.Model().write(folder)
    codes = Tensor(np.zeros((4, 16), np.int8), 0.1)
    by_hand.one_node(folder / "add.tflite", "ADD", *[codes] * 3, settings=by_hand.options("Add"))


def check(python, jobs, *requirements):
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder) / ("Scripts" if os.name == "nt" else "bin")
        bare = os.environ | {"PYTHONPATH": ""}
        subprocess.run([python, "-m", "venv", folder], check=True)
        install = [programs / "pip", "install", "--quiet", "--no-compile", *requirements]
        subprocess.run(install, env=bare, check=True)
        write_inputs(Path(folder))
        for job in jobs:
            command = ["python", "-c", f"import numpy as np, samebits as sb; {job}"]
            program, *arguments = job.split() if job.startswith("samebits") else command
            subprocess.run(
                [programs / program, *arguments],
                cwd=folder,
                env=bare | {"PATH": ""},
                check=True,
                stdout=subprocess.DEVNULL,
            )
    print("works:", python, *requirements, flush=True)


with tempfile.TemporaryDirectory() as wheels:
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", wheels, ROOT],
        check=True,
    )
    (wheel,) = Path(wheels).iterdir()
    for python in sys.argv[1:]:
        check(python, MAIN_JOBS, wheel)
        check(python, MAIN_JOBS, f"git+{ROOT.as_uri()}")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [dependency.replace(">=", "==") for dependency in declared]
    portable = f"import sys; sys.path[0] = {str(ROOT)!r}; import tests.engine.portable_checks as c"
    check(sys.argv[1], [*MAIN_JOBS, f"{portable}; c.main()"], wheel, *oldest)
    for extra, jobs in JOBS_OF_EXTRAS.items():
        check(sys.argv[1], jobs, f"{wheel}[{extra}]")
