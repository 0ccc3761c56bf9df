"""The arguments of the layers with weights, their arrays, and a user's own accumulator."""

from unittest import mock

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import samebits as sb
from samebits.dialects.registry import REGISTRY
from samebits.formula import f64, floor
from tests.support import calls
from tests.support.bits import assert_same_bits

GRID = sb.Affine(0.5, 1)
X = sb.Quantized(calls.codes((2, 4, 5, 6)), GRID)
W = sb.Quantized(calls.codes((6, 2, 3, 3)), sb.Affine(np.full(6, 0.001), axis=0))
USUAL = {"x": X, "w": W, "bias": np.arange(6), "params": GRID, "dialect": "litert"}


@pytest.mark.parametrize(
    ("padding", "pads"),
    [
        (1, (1, 1, 1, 1)),
        ((2, 0), (0, 0, 2, 2)),
        (((0, 3), (1, 2)), (1, 2, 0, 3)),
        ("same", (0, 1, 2, 2)),
    ],
)
def test_accumulators_are_the_sums_of_a_convolution(padding, pads):
    x, w = torch.tensor(X.codes - 1.0), torch.tensor(W.codes * 1.0)
    expected = torch.conv2d(
        torch.nn.functional.pad(x, pads), w, torch.arange(6.0).double(), (1, 2), 0, (2, 1), 2
    )
    sums = sb.conv2d(**USUAL | {"params": None}, stride=(1, 2), padding=padding, dilation=(2, 1))
    assert_same_bits(sums, np.int32(expected.numpy()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X.codes}, TypeError, "x must be a Quantized"),
        ({"x": (X.codes[0], GRID)}, ValueError, "must have 4 axes"),
        ({"x": (X.codes[:, :3], GRID)}, ValueError, "3 channels of x must make whole groups of 2"),
        ({"x": (np.int32(X.codes), GRID)}, TypeError, "x must be int8 or uint8 or int16"),
        (
            {"x": (X.codes, sb.Affine(1, 200, "uint8"))},
            ValueError,
            "zero point of x must fit in int8",
        ),
        ({"x": (X.codes, sb.Affine([1] * 4, axis=1))}, ValueError, "grid of x must be per tensor"),
        ({"w": (W.codes, sb.Affine([1, 1], axis=1))}, ValueError, "per tensor or have axis=0"),
        ({"w": (W.codes, sb.Affine([1, 1], axis=0))}, ValueError, "scale of w has 2 values"),
        ({"bias": [1, 2]}, ValueError, r"bias has shape \(2,\)"),
        ({"bias": W}, TypeError, "bias must be an array, not a Quantized"),
        ({"bias": np.ones(6)}, TypeError, "bias must hold integers"),
        ({"bias": np.full(6, 2**31)}, ValueError, "bias must fit in int32"),
        ({"dialect": "pytorch"}, TypeError, "bias must hold floats"),
        ({"dialect": "mxnet"}, ValueError, "has no conv2d. These do: pytorch"),
        ({"params": sb.Dynamic()}, TypeError, "params must be an Affine"),
        ({"params": None, "clamp": (0, 1)}, ValueError, "clamp needs params"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"padding": "full"}, ValueError, "padding must be"),
        ({"padding": (1, -1)}, ValueError, "padding must be from 0"),
        ({"dilation": 3}, ValueError, "a window spans 7 rows, but x has only 5"),
        ({"dilation": 2**20, "padding": 2**20}, ValueError, "window spans more than"),
        ({"layout": "nchw"}, ValueError, "layout must be"),
        ({"x": (torch.tensor(X.codes).to("meta"), GRID)}, ValueError, "runs on the CPU only"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"conv2d: .*{message}"):
        sb.conv2d(**USUAL | change)


def test_linear_names_its_shapes():
    with pytest.raises(ValueError, match=r"linear: x has shape \(2, 4, 5, 6\) and w \(6, 2\)"):
        sb.linear(X, (W.codes[..., 0, 0], GRID), None, GRID, "litert")


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray, tf.constant, da.from_array])
def test_other_libraries(convert):
    x, w = (q._replace(codes=convert(q.codes)) for q in (X, W))
    y = sb.conv2d(x, w, convert(np.arange(6, dtype=np.int32)), GRID, "litert").codes
    assert type(y) is type(x.codes)
    assert_same_bits(y, sb.conv2d(**USUAL).codes)


@mock.patch.dict(REGISTRY)
def test_one_formula_gives_a_dialect_both_layers():
    def accumulator(acc, layer):
        ratio = f64(layer.x.scale) * f64(layer.w.scale) / f64(layer.y.scale)
        return floor(f64(acc) * ratio) + f64(layer.y.zero_point)

    sb.register_dialect("floors", lambda x, grid: x, accumulator=accumulator)
    assert {"linear", "conv2d"} <= set(sb.dialects()["floors"].operators)
    for layer, w in ((sb.conv2d, W), (sb.linear, W._replace(codes=W.codes[:, :, 0].reshape(6, 6)))):
        sums = layer(X, w, None, None, "floors")
        expected = np.int8((np.floor(sums * 0.001) + 1).clip(-5, 9))
        assert_same_bits(layer(X, w, None, GRID, "floors", clamp=(-5, 9)).codes, expected)
    with pytest.raises(TypeError, match="accumulator cannot be traced"):
        sb.register_dialect(
            "mixed", lambda x, grid: x, accumulator=lambda acc, layer: acc * layer.x.scale
        )
