"""Builds calls of every operator, for tests that compare two ways of running them."""

import ml_dtypes
import numpy as np

import samebits as sb
from tests.support import inputs

INTEGER_DIALECTS = [name for name, info in sb.dialects().items() if "integers" in info.formats]
# The libraries of weights measure their own grids, and are run on WEIGHT_GRIDS instead.
_OF_WEIGHTS = ("torchao", "compressed-tensors", "modelopt", "onnxruntime-nbits")
DIALECTS = [name for name in INTEGER_DIALECTS if not name.startswith(_OF_WEIGHTS)]
# These differ from others only in their layers and their add.
_OF_LAYERS = ("pytorch-qnnpack", "pytorch-onednn", "onnxruntime-avx2", "tflite-micro")
QUANTIZING = [name for name in DIALECTS if name not in _OF_LAYERS]
FLOAT_TYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def tensor(shape, dtype=np.float32, seed=0, *, finite=False):
    """Near-ties of a step of 0.1, shuffled, with NaN and infinities unless `finite`."""
    pool = inputs.near_ties(0.1, 3, -128, 127, dtype)
    pool = pool if finite else np.concatenate([pool, np.tile(inputs.extremes(dtype), 3)])
    return np.random.default_rng(seed).choice(pool, shape)


def codes(shape, dtype="int8", seed=0):
    span = sb.Int.of(dtype)
    rng = np.random.default_rng(seed)
    return rng.integers(span.min, span.max, shape, span.storage, endpoint=True)


def group_shape(shape, axis, block_size):
    if axis is None:
        return ()
    if block_size is None:
        return (shape[axis],)
    sizes = dict(zip(np.atleast_1d(axis) % len(shape), np.atleast_1d(block_size), strict=True))
    return tuple(-(-n // int(sizes.get(i, 1))) for i, n in enumerate(shape))


def affine(shape, dtype="int8", axis=None, block_size=None, seed=0):
    span = sb.Int.of(dtype)
    if axis is None:
        return sb.Affine((0.1, 0.3, 0.25)[seed % 3], (span.min + span.max + 3) // 2, dtype)
    groups = group_shape(shape, axis, block_size)
    scales = np.random.default_rng(seed).choice(np.float32([0.1, 0.1, 0.3, 0.05, 1 / 255]), groups)
    return sb.Affine(scales, codes(groups, dtype, seed), dtype, axis, block_size)


def ranged(shape, dtype="int8", axis=None, block_size=None):
    if axis is None:
        return sb.Range(-13.1, 12.4, dtype)
    ends = np.random.default_rng(1).uniform(0.5, 14, (2, *group_shape(shape, axis, block_size)))
    return sb.Range(-np.float32(ends[0]), np.float32(ends[1]), dtype, axis, block_size)


def every_operator(dialect, shape, real=np.float32, dtype="int8", axis=None, block_size=None):
    """(function, *arguments) for each operator of the dialect."""
    x, finite = tensor(shape, real), tensor(shape, real, finite=True)
    dy = tensor(shape, real, 1, finite=True)
    grid, other = (affine(shape, dtype, axis, block_size, seed) for seed in (0, 1))
    own = (
        ranged(shape, dtype, axis, block_size)
        if dialect.startswith(("tensorflow", "mxnet"))
        else grid
    )
    q = sb.Quantized(codes(shape, dtype), own)
    calls = [
        (sb.quantize, x, own, dialect),
        (sb.dequantize, q, dialect, real),
        (sb.fake_quantize, x, own, dialect),
        (sb.quantize, finite, sb.Dynamic(dtype, axis, block_size), dialect),
        (sb.fake_quantize_grad, dy, finite, own, dialect, True, 0.25),
    ]
    operators = sb.dialects()[dialect].operators
    if dialect.startswith(("litert", "tflite")) and sb.Int.of(dtype).bits > 16:
        return calls
    second = sb.Quantized(codes(shape, dtype, 1), other)
    for function in (sb.add, sb.subtract, sb.multiply):
        calls += [(function, q, second, other, dialect)] * (function.__name__ in operators)
    if "requantize" in operators:
        calls.append((sb.requantize, q, other, dialect))
    return calls


# (shape, axis, block size): one for each way of cutting a tensor into tiles and stages.
LARGE_LAYOUTS = [
    ((70_001,), None, None),
    ((3, 40_001), 0, None),
    ((20, 5001), 0, None),
    ((9000, 9), 0, None),
    ((5, 300, 49), 1, None),
    ((700, 11, 9), 1, None),
    ((30_011, 3), 1, None),
    ((130, 1100), 1, None),
    ((90, 1024), 1, 32),
    ((90, 1001), 1, 128),
    ((2, 50_001), 1, 40_000),
    ((3, 70, 1030), 1, 32),
]


# (dialect, dtype, axis, block size): each formula of the libraries of weights, and each encoder.
WEIGHT_GRIDS = [
    ("torchao", "int4", 1, 32),
    ("torchao", "float8_e5m2fnuz", (0, 1), (16, 32)),
    ("torchao", "mxfp8", 1, 32),
    ("torchao", "nvfp4", 0, 16),
    ("torchao-even", "mxfp6_e3m2", 0, 32),
    ("torchao-qat", "int8", 0, None),
    ("torchao-qat", "float8_e5m2", 0, None),
    ("compressed-tensors", "int4", 1, 32),
    ("compressed-tensors", "float8_e4m3fn", None, None),
    ("compressed-tensors", "mxfp4", 1, 32),
    ("compressed-tensors", "nvfp4", 1, 16),
    ("modelopt", "int4", 1, None),
    ("modelopt", "mxfp4", 1, 32),
    ("ocp", "float6_e2m3fn", 1, None),
    ("onnxruntime-nbits", "uint4", 1, 32),
]


def on_weights(dialect, dtype, axis, block_size, shape=(37, 96), real=ml_dtypes.bfloat16):
    """(function, *arguments) for both passes, on a measured grid, with NaN where that is taken."""
    dynamic = sb.Dynamic(dtype, axis, block_size)
    x, dy = (tensor(shape, real, seed, finite=True) for seed in (0, 1))
    if axis is not None:
        x[:16, :32], x[-1, -1] = 0, np.nan if dtype != "nvfp4" else 1
    return [
        (sb.quantize, x, dynamic, dialect),
        (sb.dequantize, sb.quantize(x, dynamic, dialect), dialect, real),
        (sb.fake_quantize, x, dynamic, dialect),
        (sb.fake_quantize_grad, dy, x, dynamic, dialect),
    ]
