"""Every error names the argument and the cause."""

import numpy as np
import pytest

import samebits as sb
from samebits.compat import executorch, mxnet, pytorch, tensorflow
from tests.support import calls

X, CODES, GRID = np.ones((2, 3), np.float32), np.ones((2, 3), np.int8), sb.Affine(0.1)
Q = sb.Quantized(CODES, GRID)


def quantize(x=X, params=GRID, dialect="pytorch", **options):
    return sb.quantize(x, params, dialect, **options)


def add(a=CODES, b=CODES, low=0, high=255, scale=0.1, **options):
    return executorch.add(a, scale, 0, low, high, b, 0.1, 0, 0, 255, 0.1, 0, 0, 255, **options)


VALUE_ERRORS = [
    *(
        (lambda s=s: sb.Affine(s), "scale must be finite")
        for s in (np.nan, np.inf, -np.inf, 1e39, -1e39, 10**400)
    ),
    (lambda: sb.Affine(0.1, dtype="5..3"), "min"),
    (lambda: sb.Affine([1, np.nan, 2], axis=0), "scale must be finite"),
    (lambda: sb.Affine(0.1, 128), "zero_point must be from -128 to 127"),
    (lambda: sb.Affine(0.1, [0, -1], "uint8", 0), "zero_point must be from 0"),
    (lambda: sb.Affine(0.1, np.nan), "zero_point"),
    (lambda: sb.Affine([1, 2]), "scale has shape .* needs an axis"),
    (lambda: sb.Affine([1, 2], [0, 0, 0], axis=0), "zero_point has shape"),
    (lambda: sb.Affine([[1], [1, 2]], axis=0), "scale"),
    (lambda: sb.Affine(0.1, dtype="int1"), "dtype"),
    (lambda: sb.Range(1, -1), "min .* is above max"),
    (lambda: sb.Range([0, 3], [1, 2], axis=0), r"above max at index \[1\]"),
    (lambda: sb.Range(0, np.inf), "max must be finite"),
    (lambda: sb.Dynamic(block_size=32), "block_size needs the axis"),
    (lambda: sb.Dynamic(axis=0, block_size=0), "block_size must be at least 1"),
    (lambda: sb.Int(5, 3), "min"),
    (lambda: sb.Int(-1, 2**63), "64 bits"),
    (lambda: sb.Int(0, 300, "uint8"), "storage"),
    (lambda: quantize(dialect="torch"), "dialect 'torch' is unknown.*pytorch"),
    (lambda: quantize(params=sb.Dynamic(axis=2)), "axis=2 is out of range"),
    (lambda: quantize(params=sb.Affine([[1, 1]], axis=1, block_size=2)), r"needs shape \(2, 2\)"),
    (lambda: quantize(params=sb.Affine(0.1, 0.5)), "zero_point must be a whole number"),
    (lambda: quantize(params=sb.Range(1, 1), dialect="tensorflow"), "min and max give no"),
    (lambda: quantize(params=sb.Range(2, 2), dialect="mxnet"), "min and max give no"),
    (lambda: quantize(np.float16(X), sb.Affine(1e-9), "onnxruntime"), "scale gives no"),
    *(
        (lambda d=d: quantize([1, np.inf], sb.Dynamic(), d), "x has an infinite range")
        for d in calls.INTEGER_DIALECTS
    ),
    (lambda: quantize(np.float32([3e38, -3e38]), sb.Dynamic()), "infinite range"),
    (lambda: quantize(out=CODES[:1].copy()), r"out must have shape \(2, 3\)"),
    (lambda: quantize(out=np.broadcast_to(CODES, (2, 3))), "out is read-only"),
    (
        lambda: quantize(out=np.lib.stride_tricks.as_strided(CODES.copy(), strides=(0, 1))),
        "out is a broadcast",
    ),
    (lambda: sb.fake_quantize(X, sb.Dynamic(), "pytorch", learnable=True), "learnable"),
    (lambda: sb.fake_quantize(X, GRID, "pytorch", True, np.nan), "grad_factor"),
    (lambda: sb.fake_quantize_grad(X.T, X, GRID, "pytorch"), "dy has shape"),
    (lambda: sb.add(Q, Q, GRID, "tensorflow"), "has no add.*executorch"),
    (lambda: sb.requantize(Q, GRID, "pytorch"), "has no requantize.*litert"),
    (lambda: sb.add(Q, (CODES.T, GRID), GRID, "pytorch"), "do not broadcast"),
    (lambda: sb.add(Q, Q, GRID, "pytorch", (5, 200)), "clamp"),
    (
        lambda: sb.add((CODES, sb.Affine(1, axis=0)), Q, sb.Affine(1, axis=1), "pytorch"),
        "share one axis",
    ),
    (lambda: sb.pack(CODES, 3), "bits"),
    (lambda: sb.pack(CODES * 8, 4), "codes must all be int4"),
    (lambda: sb.pack([-1, 15], 4), "codes must all be int4 or all be uint4"),
    (lambda: sb.unpack(np.zeros(2, np.uint8), "int4", (5,)), "data has shape"),
    (lambda: sb.unpack(np.zeros(2, np.uint8), "int8", 2), "dtype"),
    (lambda: sb.rescale([1], 1, 40, "single"), "shift"),
    (lambda: sb.rescale([1], 2**31, 0, "single"), "multiplier"),
    (lambda: sb.rescale([2**31], 1, 0, "single"), "acc"),
    (lambda: sb.rescale([1], 1, 0, "triple"), "rounding"),
    (lambda: sb.quantize_multiplier(np.inf), "real"),
    (lambda: sb.set_num_threads(0), "n must be"),
    (lambda: pytorch.fake_quantize_per_tensor_affine(X, 0.1, 0, 5, 3), "quant_min"),
    (lambda: tensorflow.fake_quant_with_min_max_args(X, 0, 0), "min .* below max"),
    (lambda: tensorflow.fake_quant_with_min_max_vars(X, 0, 1, 17), "num_bits"),
    (lambda: tensorflow.quantize_and_dequantize_v2(X, 0, 1, num_bits=62), "num_bits"),
    (lambda: tensorflow.quantize_and_dequantize_v2(X, 0, 1, round_mode="UP"), "round_mode"),
    (lambda: mxnet.quantize_asym(X, 1, 0), "min_calib_range"),
    (lambda: add(low=-128, high=127), "a_quant_min and a_quant_max must be within 0 to 255"),
    (lambda: add(low=9, high=3), "a_quant_min"),
    (lambda: add(scale=np.inf), "a_scale"),
    (lambda: add(b=CODES[:1]), "b has shape"),
]
TYPE_ERRORS = [
    (lambda: sb.Affine("0.1"), "scale"),
    (lambda: sb.Affine(None), "scale"),
    (lambda: sb.Affine(0.1, True), "zero_point"),
    (lambda: sb.Affine(0.1, dtype=np.float32), "dtype"),
    (lambda: sb.Affine(0.1, dtype=[8]), "dtype"),
    (lambda: sb.Dynamic(axis=1.0), "axis"),
    (lambda: sb.Dynamic(symmetric="no"), "symmetric"),
    (lambda: quantize(CODES), "x must be float"),
    (lambda: quantize("text"), "x must be float"),
    (lambda: quantize(None), "x must be float"),
    (lambda: quantize(np.ma.array(X)), "x is a masked array"),
    (lambda: quantize(params=0.1), "params"),
    (lambda: quantize(dialect=["pytorch"]), "dialect"),
    (lambda: quantize(out=X.copy()), "out must be int8"),
    (lambda: quantize(out=[]), "out must be a NumPy array"),
    (lambda: sb.dequantize(CODES, "pytorch"), "q must be a Quantized"),
    (lambda: sb.dequantize((X, GRID), "pytorch"), "codes must hold integers"),
    (lambda: sb.dequantize((CODES, sb.Dynamic()), "pytorch"), r"q\.params"),
    (lambda: sb.dequantize((CODES, sb.Range(0, 1, "uint8")), "mxnet"), "codes is an array of int8"),
    (lambda: sb.dequantize(Q, "pytorch", "int8"), "dtype"),
    (lambda: sb.calibrate(X, GRID, "pytorch"), "dynamic"),
    (lambda: sb.add(Q, Q, sb.Dynamic(), "pytorch"), "params"),
    (lambda: sb.rescale([1], 0.5, 0, "single"), "multiplier"),
    (lambda: mxnet.quantize_asym(np.int32(CODES)), "data"),
    (lambda: add(b=np.int16(CODES)), "must be alike"),
    (lambda: add(a=X), "a must be an array of"),
    (lambda: add(out=np.uint8(CODES)), "out must be int8"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [(ValueError, *case) for case in VALUE_ERRORS] + [(TypeError, *case) for case in TYPE_ERRORS],
)
def test_refused(error, call, message):
    with pytest.raises(error, match=message):
        call()


def test_a_refused_grid_leaves_an_array_in_place_untouched():
    x = np.float32([[0.3, 0.7]] * 5000)
    with pytest.raises(ValueError, match="min and max"):
        sb.fake_quantize(x, sb.Range([0, 1], [1, 1], axis=1), "tensorflow", out=x)
    assert (x == np.float32([0.3, 0.7])).all()
