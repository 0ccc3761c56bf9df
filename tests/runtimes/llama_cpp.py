"""The real llama.cpp, from a folder with its `lib` and `bin`. `scripts/llama_cpp.py` uses it."""

import ctypes
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np


class LlamaCpp:
    def __init__(self, prefix):
        self.prefix = Path(prefix).resolve()
        suffix = {"darwin": "dylib"}.get(sys.platform, "so")
        self.ggml = ctypes.CDLL(self.prefix / f"lib/libggml-base.{suffix}")
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self.ggml.ggml_quantize_chunk.argtypes = [
            ctypes.c_int,
            *[pointer] * 2,
            *[count] * 3,
            pointer,
        ]

    def quantize(self, x, name, importance=None, out=None):
        """A dense matrix of float32."""
        type = gguf.GGMLQuantizationType[name]
        if out is None:
            out = np.empty(gguf.quant_shape_to_byte_shape(x.shape, type), np.uint8)
        weights = None if importance is None else importance.ctypes.data
        self.ggml.ggml_quantize_chunk(type, x.ctypes.data, out.ctypes.data, 0, *x.shape, weights)
        return out

    def dequantize(self, codes, name, out=None):
        if out is None:
            shape = gguf.quant_shape_from_byte_shape(codes.shape, gguf.GGMLQuantizationType[name])
            out = np.empty(shape, np.float32)
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (codes, out))
        getattr(self.ggml, f"dequantize_row_q{name[1:]}")(*pointers, ctypes.c_int64(out.size))
        return out

    def run(self, program, *arguments):
        command = [self.prefix / "bin" / program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace")[-2000:])
        return done.stdout.decode(errors="replace")

    def quantize_file(self, source, target, scheme, imatrix=None, threads=1):
        options = () if imatrix is None else ("--imatrix", imatrix)
        self.run("llama-quantize", *options, source, target, scheme, threads)
