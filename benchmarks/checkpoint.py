"""The commands on a 4 GB bfloat16 checkpoint in four shards, against copying it.

Our commands wait until their output is on the disk, and `cp` does not, so it is timed both ways.
"""

import argparse
import compileall
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median

SCHEMES = "W8A8 W8A16 W4A16 W4A16_ASYM FP8_DYNAMIC FP8_BLOCK NVFP4A16 MXFP4A16".split()  # noqa: SIM905
NAMES = [
    [f"model.layers.{4 * shard + i // 4}.self_attn.{'qkvo'[i % 4]}_proj.weight" for i in range(16)]
    for shard in range(4)
]
# In a process of its own, as a child's peak memory starts at its parent's.
MAKE = """
import sys, torch, safetensors.torch
weight = (torch.randn(4096, 8192) * 0.02).bfloat16()
for file, *names in map(str.split, sys.argv[1:]):
    tensors = {name: weight.roll(index, 0) for index, name in enumerate(names)}
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
"""
MODEL_FREE = "import llmcompressor as c; c.model_free_ptq('model', 'out', {!r}, device='cpu')"
COPY, SYNCED = "`cp -r`", "`cp -r`, then `sync`"
SAMEBITS = f"{shlex.quote(sys.executable)} -m samebits"
COMMANDS = {
    COPY: "cp -r model out",
    SYNCED: "cp -r model out && sync -f out",
    **{f"`--scheme {own}`": f"{SAMEBITS} quantize model out --scheme {own}" for own in SCHEMES},
    "our format, int8 rows": f"{SAMEBITS} quantize model out --dialect pytorch --axis 0",
    "`dequantize` of that": f"{SAMEBITS} dequantize last out",
    "`compare`, two dialects": f"{SAMEBITS} compare model --dialect pytorch --dialect onnxruntime",
}


def make_model(folder):
    folder.mkdir()
    files = {f"model-{i + 1:05}-of-00004.safetensors": names for i, names in enumerate(NAMES)}
    shards = [" ".join([file, *names]) for file, names in files.items()]
    subprocess.run([sys.executable, "-c", MAKE, *shards], cwd=folder, check=True)
    index = {"metadata": {}, "weight_map": {name: own for own in files for name in files[own]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))


def measure(command, folder):
    """Seconds, and peak resident MiB. A command may read the output before it, as `last`."""
    shutil.rmtree(folder / "last", ignore_errors=True)
    if " last " in command:
        (folder / "out").rename(folder / "last")
    shutil.rmtree(folder / "out", ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, shell=True, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="of which the median is given")
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--match", default="", help="a pattern for the schemes that it is timed in")
    arguments = parser.parse_args()
    commands = dict(COMMANDS)
    if python := arguments.llm_compressor:
        for scheme in filter(re.compile(arguments.match).search, SCHEMES):
            words = [str(Path(python).absolute()), "-c", MODEL_FREE.format(scheme)]
            commands[f"llm-compressor, `{scheme}`"] = shlex.join(words)
    compileall.compile_dir(Path(find_spec("samebits").origin).parent, quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as name:
        make_model((folder := Path(name)) / "model")
        measure(COMMANDS[COPY], folder)  # A virtual machine is slow to touch memory the first time.
        rounds = [[measure(c, folder) for c in commands.values()] for _ in range(arguments.rounds)]
    seconds, peaks = {}, {}
    for title, *runs in zip(commands, *rounds, strict=True):
        seconds[title], peaks[title] = map(median, zip(*runs, strict=True))
    print("| command | seconds | x the copy | peak resident MiB |\n|---|--:|--:|--:|")
    for title, own in seconds.items():
        print(f"| {title} | {own:.1f} | {own / seconds[COPY]:.1f} | {peaks[title]:,.0f} |")
    mean = geometric_mean(own for title, own in seconds.items() if "--scheme" in title)
    print(
        f"\nGeometric mean over the schemes: {mean / seconds[COPY]:.1f}x the copy, and "
        f"{mean / seconds[SYNCED]:.1f}x the copy with its `sync`."
    )


if __name__ == "__main__":
    main()
