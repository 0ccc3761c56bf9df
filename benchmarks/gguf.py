"""GGUF's formats against ggml, and whole files against `llama-quantize`, on equal threads.

micromamba create -y -p build/llama -c conda-forge llama.cpp=9222
python -m benchmarks.gguf build/llama [--part blocks|files] [--threads N] [--sizes 1.1B]
"""

import argparse
import compileall
import filecmp
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

import samebits as sb
from benchmarks.timing import medians
from samebits.compat import gguf as ours
from samebits.compiler.cpu.isa import host
from tests.runtimes.llama_cpp import LlamaCpp
from tests.support import gguf_models
from tests.support.blocks import TYPES

SHAPES = ((16, 1024), (256, 4096))
# The width, the hidden width, the layers and the tokens.
MODELS = {
    "84M": (1024, 2816, 6, 16384),
    "428M": (2048, 5632, 8, 32768),
    "1.1B": (2048, 5632, 22, 65536),
}
JOBS = ("Q4_K_M", "Q4_K_M --imatrix imatrix", "Q8_0")
# A small process starts the command, which would otherwise inherit this one's peak of memory.
WATCH = """
import os, subprocess, sys, time
start = time.perf_counter()
process = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(process.pid, 0)
assert status == 0
print(time.perf_counter() - start, usage.ru_maxrss)
"""
RANDOM = np.random.default_rng(0)


def weights(*shape):
    """With the heavy tails of trained ones."""
    return np.float32(RANDOM.standard_t(6, shape) / 50)


def cell(real, pool, threads, method, data, name, *importance):
    """Our nanoseconds a weight, and how many times as long ggml takes into memory that it has."""
    result, theirs = getattr(ours, method)(data, name, *importance), getattr(real, method)
    out = np.empty_like(result)
    shares = list(zip(np.array_split(data, threads), np.array_split(out, threads), strict=True))

    def threaded():
        list(pool.map(lambda share: theirs(share[0], name, *importance, out=share[1]), shares))

    times = medians(
        {
            "ours": lambda: getattr(ours, method)(data, name, *importance),
            "alone": lambda: theirs(data, name, *importance, out=out),
            "threaded": threaded,
        }
    )
    assert out.tobytes() == result.tobytes()
    count = (data if method == "quantize" else result).size
    return times["ours"] * 1000 / count, min(times["alone"], times["threaded"]) / times["ours"]


def blocks(real, threads):
    for shape in SHAPES:
        x, importance = weights(*shape), weights(shape[1]) ** 2
        print(f"\n{shape[0]} x {shape[1]}: nanoseconds a weight, and the gain over ggml\n")
        print("| type | quantize | with importance | dequantize |\n|---|--:|--:|--:|")
        gains = {}
        with ThreadPoolExecutor(threads) as pool:
            for name in TYPES:
                codes = ours.quantize(x, name)
                jobs = (
                    ("quantize", x, name),
                    ("quantize", x, name, importance),
                    ("dequantize", codes, name),
                )
                cells = [cell(real, pool, threads, *job) for job in jobs]
                print(
                    f"| {name} |", *(f"{ns:.2f}, {gain:.1f}x |" for ns, gain in cells), flush=True
                )
                gains[name] = [gain for _, gain in cells]
        k_quants = [gain for name in TYPES if name.endswith("_K") for gain in gains[name][:2]]
        means = map(statistics.geometric_mean, zip(*gains.values(), strict=True))
        print("| geometric mean |", *(f"{mean:.1f}x |" for mean in means))
        print(f"\nQuantizing the K-quants, both ways: {statistics.geometric_mean(k_quants):.1f}x.")


def write_model(folder, width, hidden, layers, tokens):
    """A bfloat16 Llama with grouped heads and tied embeddings, and an importance matrix for it."""
    writer, type = gguf.GGUFWriter(folder / "in.gguf", "llama"), gguf.GGMLQuantizationType.BF16
    gguf_models.Model(layers=layers).describe(writer)
    writer.add_token_merges([f"token {number}" for number in range(2 * tokens)])
    own = dict.fromkeys(("attn_q", "attn_output"), (width, width))
    own |= dict.fromkeys(("attn_k", "attn_v"), (width // 4, width))
    own |= {"ffn_up": (hidden, width), "ffn_gate": (hidden, width), "ffn_down": (width, hidden)}
    shapes = {f"blk.{n}.{name}.weight": s for n in range(layers) for name, s in own.items()}
    pool = gguf.quantize(weights(2**22), type)
    for name, (rows, columns) in {"token_embd.weight": (tokens, width), **shapes}.items():
        writer.add_tensor(name, np.resize(pool, (rows, 2 * columns)), raw_dtype=type)
    gguf_models.finish(writer)
    sums = {name: (weights(1, s[1]) ** 2, np.ones((1, 1), "f")) for name, s in shapes.items()}
    gguf_models.write_imatrix(folder / "imatrix", sums)


def measure(command, folder, threads):
    """Seconds, and peak resident MiB."""
    os.sync()
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    watched = [sys.executable, "-S", "-c", WATCH, *map(str, command)]
    seconds, peak = subprocess.check_output(watched, cwd=folder, env=environment).split()
    return float(seconds), int(peak) / 1024


def files(real, threads, sizes, jobs):
    compileall.compile_dir(Path(sb.__file__).parent, quiet=1)  # as pip does when it installs
    gains = {job: [] for job in jobs}
    print("\n| weights | scheme | seconds | `llama-quantize` | gain | peak MiB | its peak |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    for size in sizes:
        with tempfile.TemporaryDirectory() as name:
            write_model(folder := Path(name), *MODELS[size])
            for job in jobs:
                scheme, *options = job.split()
                command = [sys.executable, "-m", "samebits", "quantize", "in.gguf", "ours.gguf"]
                command += ["--overwrite", "--scheme", scheme, *options]
                seconds, peak = sorted(measure(command, folder, threads) for _ in range(3))[1]
                command = [real.prefix / "bin/llama-quantize", *options, "in.gguf", "theirs.gguf"]
                theirs, their_peak = measure([*command, scheme, threads], folder, threads)
                assert filecmp.cmp(folder / "ours.gguf", folder / "theirs.gguf", shallow=False)
                gains[job].append(theirs / seconds)
                print(
                    f"| {size} | `{job}` | {seconds:.2f} | {theirs:.2f} | "
                    f"{theirs / seconds:.1f}x | {peak:.0f} | {their_peak:.0f} |",
                    flush=True,
                )
    means = (f"{statistics.geometric_mean(own):.1f}x for `{job}`" for job, own in gains.items())
    print(f"\nGeometric means: {', '.join(means)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", help="the folder that has llama.cpp's lib and bin")
    parser.add_argument("--part", choices=["blocks", "files"])
    parser.add_argument("--threads", type=int, default=sb.get_num_threads())
    parser.add_argument("--sizes", nargs="+", choices=MODELS, default=["84M", "428M"])
    parser.add_argument("--jobs", nargs="+", default=JOBS, help="each a scheme and its options")
    options = parser.parse_args()
    real = LlamaCpp(options.prefix)
    sb.set_num_threads(options.threads)
    print(f"{host().cpu}, {host().name}, {options.threads} threads.")
    if options.part != "files":
        blocks(real, options.threads)
    if options.part != "blocks":
        files(real, options.threads, options.sizes, options.jobs)


if __name__ == "__main__":
    main()
