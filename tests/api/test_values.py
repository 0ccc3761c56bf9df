"""Grids and code ranges."""

import copy
import pickle

import numpy as np
import pytest

import samebits as sb
from tests.support import calls
from tests.support.bits import assert_same_bits, assert_same_results


@pytest.mark.parametrize(
    ("dtype", "low", "high", "storage"),
    [
        ("int2", -2, 1, "i1"),
        ("uint4", 0, 15, "u1"),
        ("int9", -256, 255, "i2"),
        (np.uint16, 0, 65535, "u2"),
        (sb.Int(0, 256), 0, 256, "u2"),
        (sb.Int(0, 9, "int64"), 0, 9, "i8"),
    ],
)
def test_code_ranges(dtype, low, high, storage):
    codes = sb.quantize([-1e30, 1e30], sb.Affine(1.0, 0, dtype), "pytorch").codes
    assert (codes.tolist(), codes.dtype) == ([low, high], storage)


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_wide_codes_saturate_exactly(dtype, real):
    info = np.iinfo(dtype)
    codes = sb.quantize(real([-1e30, 1e30, 2.0**30]), sb.Affine(1.0, 0, dtype), "executorch").codes
    assert codes.tolist() == [info.min, info.max, 2**30]


def test_values_are_copied_and_cannot_change():
    scales = np.float32([0.5, 0.25])
    grid = sb.Affine(scales, [1, 2], axis=0)
    scales[0] = 9
    assert (grid.scale.tolist(), grid.scale.dtype) == ([0.5, 0.25], np.float32)
    with pytest.raises(ValueError, match="read-only"):
        grid.scale[0] = 9
    with pytest.raises(AttributeError):
        grid.scale = 9


@pytest.mark.parametrize(
    "grid",
    [
        sb.Affine(0.1, 3),
        sb.Affine([0.1, 0.2], 0, sb.Int(-7, 7), 1),
        sb.Range(-1, 2, "uint8"),
        sb.Dynamic("int4", 1, 32, True),
    ],
)
def test_values_compare_copy_and_print(grid):
    names = vars(sb) | {"array": np.array}
    for twin in (copy.deepcopy(grid), pickle.loads(pickle.dumps(grid)), eval(repr(grid), names)):
        assert (twin, hash(twin)) == (grid, hash(grid))
    assert grid != sb.Affine(np.float32(0.1), 3)


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_blocks_are_channels_of_their_own(dialect):
    x = calls.tensor((3, 70), finite=True)
    q = sb.quantize(x, sb.Dynamic("int4", 1, 32), dialect)
    assert q.params == sb.calibrate(x, sb.Dynamic("int4", 1, 32), dialect)
    for start in range(0, 70, 32):
        block = sb.quantize(x[:, start : start + 32], sb.Dynamic("int4", 0), dialect)
        assert_same_bits(q.codes[:, start : start + 32], block.codes)
        assert_same_bits(
            sb.dequantize(q, dialect)[:, start : start + 32], sb.dequantize(block, dialect)
        )
    assert_same_results(sb.quantize(x, q.params, dialect), q)


def test_a_grid_of_the_other_kind_is_converted():
    x = calls.tensor(999, finite=True)
    measured = sb.calibrate(np.float32([-3, 5]), sb.Dynamic(), "onnxruntime")
    assert_same_bits(
        *(sb.fake_quantize(x, grid, "onnxruntime") for grid in (sb.Range(-3, 5), measured))
    )
    assert_same_bits(
        *(
            sb.fake_quantize(x, grid, "tensorflow")
            for grid in (sb.Affine(0.5, 2), sb.Range(-65, 62.5))
        )
    )


def test_results_are_laid_out_like_the_input():
    x = calls.tensor((4, 5, 6)).transpose(2, 0, 1)
    assert sb.fake_quantize(x, sb.Affine(0.1), "pytorch").strides == x.strides


def test_dialects_describe_themselves():
    info = sb.dialects()
    assert len(calls.DIALECTS) >= 21
    assert all(info[name].verified for name in calls.DIALECTS)
    assert "add" in info["executorch"].operators
    assert "quantize" in info["tensorflow"].derived


def test_python_integers_take_the_type_of_their_codes():
    grid = sb.Affine(0.5)
    a, b = sb.Quantized([2, -6], grid), sb.Quantized(4, grid)
    assert sb.multiply(a, b, grid, "litert").codes.tolist() == [4, -12]
    assert sb.requantize(a, sb.Affine(1.0), "litert").codes.tolist() == [1, -3]
    assert sb.dequantize(sb.Quantized([300], grid), "litert").tolist() == [150]
    with pytest.raises(TypeError, match="not int64"):
        sb.subtract(a, sb.Quantized(np.int64([4]), grid), grid, "litert")
