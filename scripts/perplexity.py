"""Prints a language model's perplexity in each scheme, as transformers loads and runs it.

`python -m scripts.perplexity [MODEL] [--block-size N]`. The text is the Python language reference,
which comes with Python.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from samebits.checkpoint import quantize_checkpoint
from samebits.checkpoint.compressed_writer import COMPRESSED_SCHEMES
from tests.runtimes.transformers import load_model

WINDOWS, TOKENS = 6, 512


def windows_for(folder):
    text = " ".join(" ".join(topics[name].split()) for name in ("execmodel", "objects", "import"))
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    return tokens[0, : WINDOWS * TOKENS].reshape(WINDOWS, 1, TOKENS)


@torch.no_grad()
def perplexity(folder, windows):
    # Its first run expands the weights. A quantized model refuses its own `float()`.
    model = torch.nn.Module.float(load_model(folder))
    return math.exp(sum(model(own, labels=own).loss for own in windows) / len(windows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--block-size", type=int, default=64, help="in place of 128")
    parser.add_argument("--scheme", action="append", choices=["none", *COMPRESSED_SCHEMES])
    arguments = parser.parse_args()
    source = arguments.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    windows = windows_for(source)
    print(f"Python {sys.version.split()[0]}\n")
    print("| scheme | bits a weight | perplexity |\n|---|--:|--:|")
    for scheme in arguments.scheme or ["none", *COMPRESSED_SCHEMES]:
        if scheme == "none":
            print(f"| none | | {perplexity(source, windows):.2f} |", flush=True)
            continue
        dynamic = COMPRESSED_SCHEMES[scheme].layout.dynamic
        size = arguments.block_size if dynamic.block_size in (128, (128, 128)) else None
        with tempfile.TemporaryDirectory() as target:
            bits = quantize_checkpoint(
                source, target, scheme=scheme, block_size=size
            ).bits_per_weight
            print(f"| `{scheme}` | {bits:.2f} | {perplexity(target, windows):.2f} |", flush=True)


if __name__ == "__main__":
    main()
