"""Runs every float32 through quantize and fake-quantize, here and in each live runtime.

    python -m scripts.sweep [--dialect NAME ...] [--format NAME ...]

Prints how many inputs differ, by kind, and fails if any is not a documented departure. The float
formats are swept against ml_dtypes.
"""

import argparse
import sys
from collections import Counter
from functools import partial

import numpy as np
import tensorflow as tf
import torch

import samebits as sb
from samebits.formats.floating import ELEMENTS
from tests.runtimes import executorch, litert, onnxruntime
from tests.runtimes.pytorch import QUANTIZED, decomposed, to_numpy
from tests.support import calls
from tests.support.bits import differing
from tests.support.weights import ml_dtypes_codes

CHUNK = 1 << 20
GRIDS = [
    sb.Affine(0.1, 3, "int8"),
    sb.Affine(2 / 255, 129, "uint8"),
    sb.Affine(7.3e-6, -77, "int8"),
]
RANGES = [
    sb.Range(-10.0, 10.0, "uint8"),
    sb.Range(-0.37, 1.9, "uint8"),
    sb.Range(-2e-33, 3e-33, "uint8"),
]
KINDS = ("NaN", "past int32", "undocumented")
# The kinds of input for which a runtime's result is an accident, and ours follows our rule.
DEPARTS = dict.fromkeys(
    ["pytorch-2.13", "pytorch-decomposed", "executorch", *litert.RESOLVERS], KINDS[:2]
)


def in_torch(function, *arguments):
    return lambda x: to_numpy(function(torch.from_numpy(x), *arguments))


def runtime_operators(dialect, grid, like):
    """The runtime's quantize, then its fake-quantize or else its dequantize. Either may be None."""
    span, name = grid.dtype, str(grid.dtype)
    if dialect.startswith("tensorflow-qdq"):
        mode = "HALF_UP" if dialect.endswith("up") else "HALF_TO_EVEN"
        settings = {
            "input_min": grid.min,
            "input_max": grid.max,
            "range_given": True,
            "round_mode": mode,
        }
        return None, partial(tf.quantization.quantize_and_dequantize_v2, **settings)
    if dialect.startswith("tensorflow"):
        operator = f"fake_quant_with_min_max_{'vars' if dialect.endswith('vars') else 'args'}"
        return None, partial(getattr(tf.quantization, operator), min=grid.min, max=grid.max)
    values = (grid.scale, grid.zero_point)
    if dialect == "pytorch":
        return None, in_torch(torch.fake_quantize_per_tensor_affine, *values, span.min, span.max)
    if dialect == "pytorch-2.13":
        return in_torch(torch.quantize_per_tensor, *values, QUANTIZED[name]), None
    if dialect.startswith("onnxruntime"):
        arguments = (
            like,
            np.float32(grid.scale),
            grid.zero_point,
            name,
            23 if "23" in dialect else 21,
        )
        return onnxruntime.quantizer(*arguments), onnxruntime.fake_quantizer(*arguments)
    if dialect == "pytorch-decomposed":
        arguments = (*values, span.min, span.max, getattr(torch, name))
        quantize, back = (
            in_torch(f, *arguments)
            for f in (decomposed.quantize_per_tensor, decomposed.dequantize_per_tensor)
        )
    elif dialect == "executorch":
        quantize = partial(
            executorch.quantize, scale=grid.scale, zero_point=grid.zero_point, codes=span
        )
        back = partial(
            executorch.dequantize, scale=grid.scale, zero_point=grid.zero_point, dtype="f4"
        )
    else:
        floats, codes = litert.Tensor(like), litert.Tensor(like.astype(name), *values)
        quantize = litert.operator(dialect, "QUANTIZE", floats, codes)
        back = litert.operator(dialect, "DEQUANTIZE", codes, floats)
    return quantize, back


def sweep(dialect, chunks):
    """Counts by operator and kind, over all the grids. `chunks` gives arrays of bit patterns."""
    counts, like = Counter(), np.zeros(CHUNK, np.float32)
    for grid in RANGES if dialect.startswith("tensorflow") else GRIDS:
        grid = sb.Range(grid.min, grid.max) if "qdq" in dialect else grid
        quantize, second = runtime_operators(dialect, grid, like)
        for bits in chunks():
            x, results = bits.view(np.float32), {}
            if quantize:
                results["quantize"] = (sb.quantize(x, grid, dialect).codes, codes := quantize(x))
            if second:
                dequantizes = quantize and not dialect.startswith("onnxruntime")
                expected = np.asarray(second(codes if dequantizes else x))
                results["fake-quantize"] = (sb.fake_quantize(x, grid, dialect), expected)
            for op, (got, expected) in results.items():
                counts[op, "inputs"] += x.size
                counts.update(
                    {(op, kind): n for kind, n in classify(x, got, expected, grid).items()}
                )
    return counts


@np.errstate(invalid="ignore")
def sweep_format(name, chunks):
    """How many inputs there were, and for how many the code or its value is not ml_dtypes'."""
    grid, inputs, wrong = sb.Affine(1.0, dtype=name), 0, 0
    dialect = "onnxruntime" if name.startswith("float8") else "ocp"
    for bits in chunks():
        x = bits.view(np.float32)
        expected = ml_dtypes_codes(x, name)
        unequal = differing(sb.quantize(x, grid, dialect).codes, expected)
        unequal |= differing(sb.fake_quantize(x, grid, dialect), expected.astype(np.float32))
        inputs, wrong = inputs + x.size, wrong + int(np.count_nonzero(unequal))
    return inputs, wrong


def classify(x, got, expected, grid):
    if np.array_equal(got.view(np.uint8), expected.view(np.uint8)):
        return {}
    wrong = differing(got, expected)
    # A zero point can carry a code just below 2^31 over it.
    limit = np.float32((2**31 - 512) * grid.scale if isinstance(grid, sb.Affine) else np.nan)
    nan, huge = (int(np.count_nonzero(wrong & kind)) for kind in (np.isnan(x), np.abs(x) >= limit))
    return dict(zip(KINDS, (nan, huge, int(np.count_nonzero(wrong)) - nan - huge), strict=True))


def undocumented(dialect, counts):
    allowed = ("inputs", *DEPARTS.get(dialect, ()))
    return sum(count for (_, kind), count in counts.items() if kind not in allowed)


def every_float():
    first = np.arange(CHUNK, dtype=np.uint32)
    return (first + np.uint32(start) for start in range(0, 2**32, CHUNK))


# pytorch-fused quantizes as pytorch does, and differs only in how it measures.
LIVE = [
    name
    for name in calls.QUANTIZING
    if name != "pytorch-fused" and any(how == "live" for _, how in sb.dialects()[name].verified)
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dialect", action="append", choices=LIVE)
    parser.add_argument("--format", action="append", choices=ELEMENTS)
    chosen, failures = parser.parse_args(), 0
    everything = not chosen.dialect and not chosen.format
    print(f"| dialect | operator | inputs | {' | '.join(KINDS)} |\n|---|---|--:|--:|--:|--:|")
    for dialect in LIVE if everything else chosen.dialect or ():
        counts = sweep(dialect, every_float)
        failures += undocumented(dialect, counts)
        for op in dict.fromkeys(op for op, _ in counts):
            figures = " | ".join(f"{counts[op, kind]:,}" for kind in ("inputs", *KINDS))
            print(f"| `{dialect}` | {op} | {figures} |", flush=True)
    print("\n| format | inputs | differ |\n|---|--:|--:|")
    for name in ELEMENTS if everything else chosen.format or ():
        inputs, wrong = sweep_format(name, every_float)
        failures += wrong
        print(f"| `{name}` | {inputs:,} | {wrong:,} |", flush=True)
    sys.exit(bool(failures))
