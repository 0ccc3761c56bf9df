"""The layers without weights beside each runtime's own: python -m benchmarks.layers [PATTERN]

Ours is the public call, which allocates its result. LiteRT's is `invoke` alone, with no copy in or
out, on one thread or all, whichever is quicker. ONNX Runtime's is `run`.
"""

import re
import sys
from functools import partial
from statistics import geometric_mean

import samebits as sb
from benchmarks.timing import medians
from tests.runtimes import layers, litert
from tests.support.bits import assert_same_bits
from tests.support.layers import drawn, fractions, grid

HALVING = {"size": (3, 3), "stride": (2, 2), "padding": "same"}
PAIRS = {"size": (2, 2), "stride": (2, 2), "padding": "valid"}
BLURRING = {"size": (3, 3), "stride": (1, 1), "padding": "same"}
IMAGE = {"axis": (1, 2), "keepdims": True}
SMALL, LARGE = (1, 8, 8, 16), (1, 112, 112, 64)
# (function, shape as NHWC, options)
CELLS = [
    *(("max_pool2d", *own) for own in [(SMALL, PAIRS), (LARGE, HALVING), ((1, 96, 96, 3), PAIRS)]),
    *(("average_pool2d", *own) for own in [(SMALL, PAIRS), ((1, 35, 35, 192), BLURRING)]),
    ("average_pool2d", (1, 25, 5, 64), {"size": (25, 5), "stride": (25, 5), "padding": "valid"}),
    *(("mean", shape, IMAGE) for shape in [SMALL, (1, 7, 7, 1280), (1, 112, 112, 32)]),
    *(("softmax", shape, {}) for shape in [(1, 12), (1, 1000), (1917, 21), (12, 128, 128)]),
    *(("concatenate", shape, {"axis": 3}) for shape in [SMALL, (1, 56, 56, 96)]),
    *(("pad", shape, {"widths": ((0, 0), (1, 1), (1, 1), (0, 0))}) for shape in [SMALL, LARGE]),
    *(
        (name, shape, {})
        for name in ("logistic", "tanh", "hard_swish", "relu")
        for shape in (SMALL, LARGE)
    ),
]
PATHS = [
    ("litert", "int8"),
    ("litert-optimized", "int8"),
    ("litert-xnnpack", "int8"),
    ("litert-xnnpack", "int16"),
    ("onnxruntime", "uint8"),
]


def invocation(name, xs, result, dialect, threads, **options):
    name, tensors, own = layers.litert_node(name, xs, result, **options)
    runner = litert.interpreter(dialect, name, *tensors, options=own, threads=threads)
    for index, x in enumerate(xs):
        runner.set_tensor(index, x.codes)
    return runner.invoke


def times(name, shape, options, dialect, dtype):
    x = drawn(shape, 0.0003 if dtype == "int16" else 0.05, dtype, 3)
    params = fractions(dtype) if name in ("softmax", "logistic", "tanh") else x.params
    params = grid(x.params.scale * 0.7, dtype) if name in ("mean", "relu") else params
    if "size" in options and (name, dialect) == ("max_pool2d", "onnxruntime"):
        x = x._replace(codes=x.codes.transpose(0, 3, 1, 2).copy())  # it has no other layout
    elif "size" in options:
        options = options | {"layout": "NHWC"}
    xs = [x, x._replace(codes=~x.codes)] if name == "concatenate" else [x]
    grids = () if name in ("max_pool2d", "pad") else (params,)
    ours = partial(getattr(sb, name), xs if xs[1:] else x, *grids, dialect, **options)
    theirs = partial(
        layers.runner(name, xs, ours(), dialect, **options), *(own.codes for own in xs)
    )
    assert_same_bits(ours().codes, theirs())
    peers = {1: theirs}
    if dialect != "onnxruntime":
        counts = {1, sb.get_num_threads()}
        peers = {n: invocation(name, xs, ours(), dialect, n, **options) for n in counts}
    found = medians({"ours": ours, **peers})
    return found.pop("ours"), min(found.values())


def main(pattern=""):
    print("| layer | shape | dialect | codes | µs | runtime, µs | x runtime |")
    print("|---|---|---|---|--:|--:|--:|")
    ratios = []
    for name, shape, options in CELLS:
        for dialect, dtype in PATHS:
            cell = f"{name} | {' x '.join(map(str, shape))} | {dialect} | {dtype}"
            if re.search(pattern, cell) and (name, dtype) != ("hard_swish", "int16"):
                ours, theirs = times(name, shape, options, dialect, dtype)
                ratios.append(theirs / ours)
                print(f"| {cell} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} |", flush=True)
    print(f"\nGeometric mean over {len(ratios)} cells: {geometric_mean(ratios):.1f}x the runtime.")


main(*sys.argv[1:])
