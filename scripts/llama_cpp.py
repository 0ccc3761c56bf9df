"""Compares with the real llama.cpp, and records the digests that the tests check in its absence.

micromamba create -y -p build/llama -c conda-forge llama.cpp=9222
python -m scripts.llama_cpp record build/llama
python -m scripts.llama_cpp compare build/llama
python -m scripts.llama_cpp compare build/llama --model FILE.gguf [--imatrix FILE]
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from samebits.checkpoint import quantize_checkpoint
from samebits.checkpoint.gguf_mix import GGUF_SCHEMES
from samebits.compat import gguf
from tests.runtimes.llama_cpp import LlamaCpp
from tests.support import blocks
from tests.support.gguf_models import MODELS


class Samebits:
    quantize, dequantize = staticmethod(gguf.quantize), staticmethod(gguf.dequantize)

    def quantize_file(self, source, target, scheme, imatrix=None):
        quantize_checkpoint(source, target, scheme=scheme, imatrix=imatrix, overwrite=True)


def digests(tool, seed):
    x = blocks.all_weights(seed)
    for name in blocks.TYPES:
        for kind, importance in blocks.importances(seed).items():
            yield f"{name}, importance {kind}", blocks.digest(tool.quantize(x, name, importance))
        yield f"{name}, dequantized", blocks.digest(tool.dequantize(blocks.any_bytes(name), name))
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            yield from file_digests(tool, name, model.schemes, *model.write(folder, seed))


def file_digests(tool, name, schemes, source, imatrix):
    for scheme in schemes:
        with tempfile.TemporaryDirectory() as folder:
            tool.quantize_file(source, target := Path(folder, "out.gguf"), scheme, imatrix)
            yield f"{name}, {scheme}", blocks.digest(target.read_bytes())


def differ(ours, theirs):
    pairs = list(zip(list(ours), theirs, strict=True))
    wrong = [own[0] for own, other in pairs if own != other]
    print(f"{len(pairs) - len(wrong)} of {len(pairs)} are the same", *wrong, sep="\n  differs: ")
    return bool(wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("prefix", help="the folder that has llama.cpp's lib and bin")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--model", help="a real GGUF file, to quantize and then to run")
    parser.add_argument("--imatrix")
    parser.add_argument("--schemes", nargs="+", default=GGUF_SCHEMES)
    options = parser.parse_args()
    real = LlamaCpp(options.prefix)
    tools = (Samebits(), real)
    if options.action == "record":
        blocks.RECORDING.write_text(json.dumps(dict(digests(real, 0)), indent=0) + "\n")
    elif options.model:
        with tempfile.TemporaryDirectory() as folder:
            target, prompt = Path(folder, "out.gguf"), "The capital of France is"
            tools[0].quantize_file(options.model, target, "Q4_K_M", options.imatrix)
            settings = ("-no-cnv", "--temp", 0, "-n", 16)
            print(real.run("llama-completion", "-m", target, "-p", prompt, *settings).strip())
        job = (options.model, options.schemes, options.model, options.imatrix)
        sys.exit(differ(*(file_digests(tool, *job) for tool in tools)))
    else:
        sys.exit(sum(differ(*(digests(tool, seed) for tool in tools)) for seed in options.seeds))


if __name__ == "__main__":
    main()
