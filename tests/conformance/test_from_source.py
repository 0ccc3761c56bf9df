"""Dialects whose kernels cannot be run here, against their arithmetic restated in NumPy.

The restatement shares no code with the dialects, and the witnesses are worked by hand.
"""

import numpy as np
import pytest

import samebits as sb
from samebits.compat.mxnet import quantize_asym
from tests.support import inputs
from tests.support.bits import assert_same_bits

f32 = np.float32


def after(scaled, zero):
    return np.rint(scaled) + zero


def before(scaled, zero):
    return np.rint(scaled + zero)


ORDERS = {"pytorch-cuda": after, "pytorch-patch": after, "pytorch-legacy": before}


@pytest.mark.parametrize("dialect", ORDERS)
def test_cuda_forward_and_mask(dialect):
    scales, zeros, rows = inputs.channels(0, 255)
    grids = [(rows, sb.Affine(scales, zeros, "uint8", 0), scales[:, None], zeros[:, None])]
    grids += [
        (x, sb.Affine(s, z, "uint8"), s, z) for x, s, z in zip(rows, scales, zeros, strict=True)
    ]
    # In float64, 49 * (1 / 49) is not 1.
    grids.append((inputs.near_ties(49, 1, 0, 255), sb.Affine(49.0, 1, "uint8"), 49.0, 1))
    for x, params, scale, zero in grids:
        q = sb.quantize(x, params, dialect)
        assert_same_bits(
            q.codes, ORDERS[dialect](np.float64(x) / scale, zero).clip(0, 255).astype("u1"), x
        )
        assert_same_bits(sb.dequantize(q, dialect), f32((np.float64(q.codes) - zero) * scale))
        code = ORDERS[dialect](x * (f32(1) / f32(scale)), f32(zero))
        assert_same_bits(
            sb.fake_quantize(x, params, dialect),
            (code.clip(0, 255) + f32(0) - f32(zero)) * f32(scale),
            x,
        )
        dx = sb.fake_quantize_grad(np.ones_like(x), x, params, dialect)[0]
        assert_same_bits(dx, f32((code >= 0) & (code <= 255)), x)


@pytest.mark.parametrize(
    ("dialect", "axis", "x", "expected"),
    [
        # 254.5 rounds to 254 and then takes the zero point, or takes it first and rounds to 256.
        ("pytorch", None, 254.5, (0, 254, -1)),
        ("pytorch-cuda", None, 254.5, (1, -0.5, 0)),
        ("pytorch-cuda", 0, 254.5, (1, -0.5, 0)),
        ("pytorch-patch", None, 254.5, (1, 254, -1)),
        ("pytorch-patch", 0, 254.5, (0, 254, -1)),
        ("pytorch-legacy", None, 254.5, (0, 254, -1)),
        ("pytorch-patch", None, 2.5, (1, -0.5, 0)),
        ("pytorch-legacy", None, 2.5, (1, 0.5, 0)),
        ("pytorch-legacy", None, -1.25, (1, -1, -1)),
        ("pytorch-cuda", None, -1.25, (1, 0.25, 0)),
    ],
)
def test_learnable_backward_witnesses(dialect, axis, x, expected):
    params = sb.Affine(f32([1]), f32([1]), "uint8", axis)
    got = sb.fake_quantize_grad(f32([1]), f32([x]), params, dialect, learnable=True)
    assert tuple(part.item() for part in got) == expected


def test_mxnet_native():
    for low, high in f32(inputs.ranges(20)):
        scale = f32(255) / (high - low)
        shift = f32(255) - high * scale
        x = inputs.near_ties(1 / scale, shift, 0, 255).clip(low, high)
        expected = np.trunc(np.float64(x * scale + shift) + 0.5).clip(0, 255).astype(np.uint8)
        for bounds in ((low, high), ()):
            got = quantize_asym(x, *bounds)
            for actual, wanted in zip(got, (expected, [scale], [shift]), strict=True):
                assert_same_bits(actual, wanted)
        y = sb.dequantize((expected, sb.Range(low, high, "uint8")), "mxnet")
        assert_same_bits(y, (f32(expected) - shift) / scale)


def test_mxnet_native_witnesses():
    x = f32([0.5, 2.5, 0.49999997, -1, 300, np.inf, np.nan])
    assert quantize_asym(x, 0, 255)[0].tolist() == [1, 3, 0, 0, 255, 255, 0]


@pytest.mark.parametrize("dialect", ["mxnet", "mxnet-onednn"])
@pytest.mark.parametrize(("dtype", "shift"), [(np.int8, 128), (np.uint8, 0)])
def test_mxnet_moves_8_bit_input(dtype, shift, dialect):
    data = (np.arange(256) - shift).astype(dtype).reshape(2, 2, 8, 8)
    codes, *grid = quantize_asym(data, -1.0, 1.0, dialect=dialect)
    assert_same_bits(codes, np.arange(256, dtype=np.uint8).reshape(data.shape))
    assert_same_bits(grid, f32([[1], [shift]]))
