"""Measures and quantizes a bfloat16 matrix in each format, beside the libraries of weights.

Every library is a peer in every cell, both eager and under `torch.compile`. A cell's runtime is its
dialect's library, eager, whose bits it must have. FP4 codes are packed, as the libraries' are.
"""

import argparse
import logging
import re
import sys
import warnings
from contextlib import redirect_stdout
from functools import partial

import ml_dtypes
import numpy as np
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization.lifecycle.forward import quantize as quantize_compressed

import samebits as sb
from benchmarks.cell import HEADER, OWN, Result, movers_of, row, summary
from benchmarks.timing import medians
from tests.runtimes import weights
from tests.support.bits import assert_same_bits

JOBS = {
    "int8 rows": sb.Dynamic("int8", 0, symmetric=True),
    "int4 groups of 128": sb.Dynamic("int4", 1, 128, symmetric=True),
    "FP8 rows": sb.Dynamic("float8_e4m3fn", 0),
    "FP8 128 x 128": sb.Dynamic("float8_e4m3fn", (0, 1), (128, 128)),
    "MXFP8": sb.Dynamic("mxfp8"),
    "MXFP4": sb.Dynamic("mxfp4"),
    "NVFP4": sb.Dynamic("nvfp4"),
}


def is_fp4(dynamic):
    return dynamic.dtype.bits == 4 and not isinstance(dynamic.dtype, sb.Int)


def ours(x, dynamic, dialect):
    q = sb.quantize(x, dynamic, dialect)
    return (sb.pack(q.codes, 4), q.params) if is_fp4(dynamic) else q


def torchao(dynamic):
    def run(w):
        q = weights.torchao_tensor(w, dynamic)
        return q.qdata, q.scale

    return run


def compressed_tensors(dynamic):
    args, packs = weights.compressed_args(dynamic), is_fp4(dynamic)
    dtype = None if packs else args.pytorch_dtype()

    def run(w):
        state = weights.compressed_state(w, args)
        scale, of_tensor = state["weight_scale"], state.get("weight_global_scale")
        q = quantize_compressed(w, scale, None, args, dtype=dtype, global_scale=of_tensor)
        return pack_fp4_to_uint8(q) if packs else q, scale

    return run


def modelopt(dynamic):
    def run(w):
        q, *scales = weights.modelopt_tensor(w, dynamic)
        return q._quantized_data, *scales

    return run


LIBRARIES = {"torchao": torchao, "compressed-tensors": compressed_tensors, "modelopt": modelopt}


def results_of(job, x):
    """The peers are timed once, for all three dialects."""
    dynamic, w, peers, others = JOBS[job], weights.to_torch(x), {}, {}
    torch._dynamo.reset()
    for name, library in LIBRARIES.items():
        wanted = weights.LIBRARIES[name](x, dynamic).codes
        assert_same_bits(sb.quantize(x, dynamic, name).codes, wanted.reshape(x.shape))
        run = library(dynamic)
        peers[name] = partial(run, w)
        peers[f"{name}, compiled"] = partial(torch.compile(run, dynamic=False), w)
        others[f"our {name}"] = partial(ours, x, dynamic, name)
    passes = 2 if job == "NVFP4" else 1  # as its scale is the whole tensor's
    movers = movers_of(passes * x.nbytes, x.size // (2 if is_fp4(dynamic) else 1))
    times = medians(others | peers | movers)
    limit = min(times[mover] for mover in movers)
    for name in LIBRARIES:
        own = {peer: times[peer] for peer in peers} | {OWN: times[name]}
        yield Result(f"{job}, `{name}`", x.size, times[f"our {name}"], own, limit)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.floats", description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096))
    parser.add_argument("--match", default="", help="a pattern for the formats")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(sb.get_num_threads())
    x = np.random.default_rng(0).standard_normal(arguments.shape, np.float32) * 0.02
    print(HEADER)
    results = []
    for job in filter(re.compile(arguments.match).search, JOBS):
        with redirect_stdout(sys.stderr):  # as Model Optimizer prints
            own = list(results_of(job, x.astype(ml_dtypes.bfloat16)))
        print(*map(row, own), sep="\n", flush=True)
        results += own
    print(f"\n{summary(results)}")


if __name__ == "__main__":
    main()
