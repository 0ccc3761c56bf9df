"""Grids of float formats: what they hold, how they convert, and what they refuse."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import samebits as sb
from tests.support import calls
from tests.support.bits import assert_same_bits, assert_same_results

X = calls.tensor((5, 70), finite=True)
FP8 = sb.Affine(0.5, dtype="float8_e4m3fn")


def test_what_a_result_holds():
    q = sb.quantize(X, sb.Dynamic("MXFP4"), "ocp")
    assert (q.codes.dtype, q.params.scale.dtype) == ("float4_e2m1fn", "float8_e8m0fnu")
    assert (q.params.scale.shape, q.params.zero_point, q.params.tensor_scale) == ((5, 3), 0, None)
    assert sb.calibrate(X, sb.Dynamic("nvfp4", 0), "torchao").scale.shape == (1, 70)
    assert sb.Dynamic(ml_dtypes.float8_e5m2) == sb.Dynamic("float8_e5m2", symmetric=True)


@pytest.mark.parametrize("dialect", ["torchao", "compressed-tensors", "modelopt"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "mxfp4", "nvfp4"])
def test_a_measured_grid_can_be_given_again(dtype, dialect):
    q = sb.quantize(X, sb.Dynamic(dtype), dialect)
    own = q.params
    of_tensor = {"tensor_scale": own.tensor_scale, "tensor_divisor": own.tensor_divisor}
    rebuilt = sb.Affine(own.scale, dtype=dtype, **of_tensor)
    for grid in (own, rebuilt, copy.deepcopy(own), pickle.loads(pickle.dumps(own))):
        assert grid == own == sb.calibrate(X, sb.Dynamic(dtype), dialect)
    assert_same_results(sb.quantize(X, rebuilt, dialect), q)
    assert_same_bits(sb.fake_quantize(X, sb.Dynamic(dtype), dialect), sb.dequantize(q, dialect))


def test_a_tensor_divisor_is_never_taken_for_a_multiplier():
    q = sb.quantize(X, sb.Dynamic("nvfp4"), "compressed-tensors")
    assert (q.params.tensor_scale, q.params.tensor_divisor > 100) == (None, True)
    inverted = sb.Affine(q.params.scale, dtype="nvfp4", tensor_scale=1 / q.params.tensor_divisor)
    assert_same_bits(sb.dequantize(q, "modelopt"), sb.dequantize((q.codes, inverted), "modelopt"))
    assert abs(sb.dequantize((q.codes, inverted), "compressed-tensors") - X).max() < 2.5


def test_a_range_gives_its_peak():
    grid = sb.Range(-224.0, 3.0, "float8_e4m3fn")
    assert_same_bits(sb.quantize(X, grid, "torchao").codes, sb.quantize(X, FP8, "torchao").codes)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
@pytest.mark.parametrize("dynamic", [sb.Dynamic("nvfp4"), sb.Dynamic("float8_e4m3fn", 0)], ids=str)
def test_empty_tensors(dynamic, shape):
    q = sb.quantize(np.zeros(shape, np.float32), dynamic, "compressed-tensors")
    assert sb.dequantize(q, "compressed-tensors").shape == shape


def test_out_may_hold_bits():
    out = np.empty(X.shape, np.uint8)
    sb.quantize(X, FP8, "ocp", out=out)
    assert_same_bits(out, sb.quantize(X, FP8, "ocp").codes.view(np.uint8))


def test_four_bit_floats_are_packed_low_first():
    codes = np.array([0.5, -6, 1], ml_dtypes.float4_e2m1fn)
    assert sb.pack(codes, 4).tobytes().hex() == "f102"
    assert_same_bits(sb.unpack(sb.pack(codes, 4), "float4_e2m1fn", 3), codes)


def fp8_codes():
    return sb.quantize(X, FP8, "onnxruntime")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sb.quantize(X, sb.Dynamic("nvfp4"), "litert"),
            "'litert' has no nvfp4. These do: torchao, .*compressed-tensors, modelopt.$",
        ),
        (lambda: sb.fake_quantize(X, FP8, "pytorch"), "no float8_e4m3fn. These do: onnxruntime"),
        (lambda: sb.calibrate(X, sb.Dynamic(), "ocp"), "'ocp' has no integers. These do: pytorch"),
        (lambda: sb.add(fp8_codes(), fp8_codes(), FP8, "onnxruntime"), "no add of float8_e4m3fn"),
        (lambda: sb.Dynamic("fp8"), "The other formats are float8_e4m3fn, .*nvfp4"),
        (lambda: sb.Dynamic("mxfp4", 1, 16), "mxfp4 has blocks of 32 along one axis"),
        (lambda: sb.Affine(1.0, 3, "float8_e5m2"), "zero_point must be 0"),
        (lambda: sb.Affine(1.0, tensor_scale=2.0), "int8 has no tensor_scale"),
        (lambda: sb.Affine(1.0, 0, "nvfp4", tensor_scale=1, tensor_divisor=1), "not both"),
        (lambda: sb.Affine(1.0, 0, "nvfp4", tensor_divisor=0), "tensor_divisor must be finite"),
        (lambda: sb.Affine(1.0, 0, "nvfp4", tensor_scale=[1, 2]), "tensor_scale has shape"),
        (lambda: sb.quantize(X, sb.Affine(0.3, 0, "mxfp8"), "ocp"), "must be a float8_e8m0fnu"),
        (lambda: sb.quantize(X, sb.Affine(-2.0, 0, "mxfp8"), "ocp"), "must be a float8_e8m0fnu"),
        (lambda: sb.quantize(X, sb.Affine(0.3, 0, "nvfp4"), "torchao"), "must be a float8_e4m3fn"),
        (lambda: sb.quantize(X, sb.Range(-1, 1, "nvfp4"), "torchao"), "takes an Affine or a Dyn"),
        (lambda: sb.fake_quantize(X, sb.Affine(1.0, 0, "mxfp4"), "ocp", True), "cannot be learned"),
        (lambda: sb.dequantize((np.int8([1]), FP8), "ocp"), "int8, but its grid has the dtype"),
        (lambda: sb.dequantize((fp8_codes().codes, sb.Affine(1.0)), "onnxruntime"), "dtype int8"),
        (lambda: sb.pack(fp8_codes().codes, 4), "cannot be packed in 4 bits"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
