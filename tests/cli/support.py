"""Small checkpoints, and the command in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

QUANTIZE = ("quantize", "in.safetensors", "out.safetensors", "--dialect", "pytorch")
QUANTIZE_FOLDER = ("quantize", "model", "small", "--dialect", "pytorch")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and signals")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_model(shards=2, folder="model"):
    """A folder with one tensor in each shard, an index and a configuration."""
    Path(folder).mkdir(parents=True)
    places = {f"layers.{i}.weight": f"model-{i}-of-{shards}.safetensors" for i in range(shards)}
    for seed, (name, shard) in enumerate(places.items()):
        save_file({name: normal(8, 64, seed=seed)}, f"{folder}/{shard}")
    index = json.dumps({"metadata": {}, "weight_map": places})
    Path(folder, "model.safetensors.index.json").write_text(index)
    Path(folder, "config.json").write_text("{}")
    return places


def present(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder="."):
    """Everything in a folder, with each file's bytes."""
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def with_header(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def command(*arguments, setup="pass", stdout=None):
    """Starts the command after the statements of `setup`."""
    program = f"import os, resource as r, signal, time, samebits.cli\n{setup}\nsamebits.cli.main()"
    return subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def failure(process):
    error = process.communicate()[1]
    assert process.returncode > 0
    assert error.count("\n") == 1
    return error
