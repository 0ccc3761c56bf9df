"""The commands on a 4 GB bfloat16 checkpoint in four shards, against copying it."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAKE = """
import torch, safetensors.torch
weight = torch.randn(4096, 8192).bfloat16()
for shard in range(4):
    tensors = {f"w{shard}.{index}": weight.roll(index, 0) for index in range(16)}
    safetensors.torch.save_file(tensors, f"model/{shard}.safetensors")
"""
SAMEBITS = f"{sys.executable} -m samebits"
BLOCKS = "--dialect onnxruntime --dtype int4 --axis 1 --block-size 32"
COMMANDS = {
    "`cp -r`": "cp -r model out",
    "`quantize --axis 0`": f"{SAMEBITS} quantize model out --dialect pytorch --axis 0",
    "`quantize`, int4 in blocks of 32": f"{SAMEBITS} quantize model out {BLOCKS}",
    "`dequantize`": f"{SAMEBITS} dequantize int8 out",
    "`compare`, two dialects": f"{SAMEBITS} compare model --dialect pytorch --dialect onnxruntime",
}


def measure(command, folder):
    """Seconds, and peak resident MiB."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command.split(), cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024


with tempfile.TemporaryDirectory() as name:
    (folder := Path(name)).joinpath("model").mkdir()
    subprocess.run([sys.executable, "-c", MAKE], cwd=folder, check=True)
    measure(COMMANDS["`quantize --axis 0`"].replace(" out ", " int8 "), folder)
    rounds = [[measure(command, folder) for command in COMMANDS.values()] for _ in range(3)]
print("| command | seconds | x the copy | peak resident MiB |\n|---|--:|--:|--:|")
results = [
    list(map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)
]
for title, (seconds, peak) in zip(COMMANDS, results, strict=True):
    print(f"| {title} | {seconds:.1f} | {seconds / results[0][0]:.1f} | {peak:,.0f} |")
