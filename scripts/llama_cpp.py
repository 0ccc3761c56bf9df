"""Compares with the real llama.cpp, and records the digests that the tests check in its absence.

micromamba create -y -p build/llama -c conda-forge llama.cpp=9222
python -m scripts.llama_cpp record build/llama
python -m scripts.llama_cpp compare build/llama [--seeds N]
"""

import argparse
import json
import sys

from samebits.compat import gguf
from tests.runtimes.llama_cpp import LlamaCpp
from tests.support import blocks


def block_digests(quantizer, seed=0):
    """`quantizer` is the real llama.cpp, or our drop-in."""
    x = blocks.all_weights(seed)
    for name in blocks.TYPES:
        for kind, importance in blocks.importances(seed).items():
            yield (
                f"{name}, importance {kind}",
                blocks.digest(quantizer.quantize(x, name, importance)),
            )
        yield (
            f"{name}, dequantized",
            blocks.digest(quantizer.dequantize(blocks.any_bytes(name), name)),
        )


def compare(real, seeds):
    differing = 0
    for seed in range(seeds):
        ours, theirs = dict(block_digests(gguf, seed)), dict(block_digests(real, seed))
        wrong = [key for key in theirs if ours[key] != theirs[key]]
        print(
            f"seed {seed}: {len(theirs) - len(wrong)} of {len(theirs)} are the same",
            *wrong,
            sep="\n  ",
        )
        differing += len(wrong)
    return differing


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("prefix", help="the folder that has llama.cpp's lib and bin")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    real = LlamaCpp(options.prefix)
    if options.action == "record":
        blocks.RECORDING.write_text(json.dumps(dict(block_digests(real)), indent=0) + "\n")
    else:
        sys.exit(compare(real, options.seeds) > 0)


if __name__ == "__main__":
    main()
