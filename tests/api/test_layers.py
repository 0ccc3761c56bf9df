"""The layers without weights, as users call them."""

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import samebits as sb
from samebits.dialects.registry import REGISTRY
from tests.support.bits import assert_same_bits
from tests.support.layers import drawn, fractions, grid

X, UNIT = drawn((2, 3, 6, 6), 0.1, "int8"), fractions("int8")
GRID, WIDE = X.params, drawn((4,), 0.1, "int16")
BY_CHANNEL = X._replace(params=sb.Affine([1, 2, 3], axis=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((sb.max_pool2d, X.codes, "litert", 2), "x must be a Quantized"),
        ((sb.max_pool2d, X, "pytorch", 2), "has no max_pool2d. These do: onnxruntime"),
        ((sb.max_pool2d, X, "litert", 0), "size must be from 1"),
        ((sb.max_pool2d, X, "litert", (2, 2.5)), "size must be an integer"),
        ((sb.max_pool2d, X, "litert", 7), "a window spans 7 rows"),
        ((sb.max_pool2d, X, "litert", 2, 1, 2), "padding must be less than a window's 2"),
        ((sb.max_pool2d, X, "litert", 10**6, 1, "same"), "less than .* 4096"),
        ((sb.max_pool2d, WIDE, "litert", 2), "not NCHW with rows and columns"),
        ((sb.max_pool2d, BY_CHANNEL, "litert", 2), "must be per tensor"),
        ((sb.average_pool2d, X, grid(0.2, "int8"), "tflite-micro", 2), "must be the grid of x"),
        ((sb.mean, X, GRID, "litert", 4), "axis=4 is out of range"),
        ((sb.mean, X._replace(codes=X.codes[:0]), GRID, "litert", 0), "no elements"),
        ((sb.mean, X, GRID, "litert", 0, "yes"), "keepdims must be True or False"),
        ((sb.mean, WIDE, WIDE.params, "onnxruntime"), "x must be int8 or uint8"),
        ((sb.mean, X, WIDE.params, "litert"), "params must have the dtype of x"),
        ((sb.softmax, X, GRID, "litert"), "scale of 1/256 and a zero point of -128"),
        ((sb.softmax, X, UNIT, "litert", -1, -1.0), "beta must be positive"),
        ((sb.softmax, X, UNIT, "onnxruntime", -1, 2.0), "has no beta"),
        ((sb.logistic, WIDE, WIDE.params, "litert"), "scale of 1/32768"),
        ((sb.logistic, (X.codes, sb.Affine(-1.0)), UNIT, "litert"), "scale must be"),
        ((sb.tanh, drawn((3,), 0.1, "uint8"), UNIT, "tflite-micro"), "must be int8 or int16"),
        ((sb.hard_swish, X, grid(1e-4, "int8"), "litert"), "above 1/128"),
        ((sb.relu, X, GRID, "litert", 1, 0), "must not be above high"),
        ((sb.relu, X, GRID, "tflite-micro", -1, 1), "only RELU and RELU6"),
        ((sb.concatenate, X, GRID, "litert"), "xs must be a list"),
        ((sb.concatenate, [X, X._replace(codes=X.codes[0])], GRID, "litert"), "x1 has shape"),
        ((sb.concatenate, [X, X], UNIT, "litert"), "must be on the grid params"),
        ((sb.pad, X, "litert", [(1, 1)]), "widths must be 4 pairs"),
        ((sb.pad, X, "litert", [(1, -1)] * 4), "widths must be from 0"),
        ((sb.pad, X, "litert", [(1, 1)] * 4, 200), "value must be a code"),
        ((sb.mean, (torch.ones(3, device="meta"), GRID), GRID, "litert"), "on the CPU only"),
    ],
)
def test_a_bad_argument(call, message):
    function, *arguments = call
    with pytest.raises((TypeError, ValueError), match=f"^{function.__name__}: .*{message}"):
        function(*arguments)


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray, tf.constant, da.from_array])
def test_another_library_gets_its_own_arrays(convert):
    theirs = X._replace(codes=convert(X.codes))
    for call in (lambda x: sb.max_pool2d(x, "litert", 2), lambda x: sb.tanh(x, UNIT, "litert")):
        result = call(theirs).codes
        assert isinstance(result, type(theirs.codes))
        assert_same_bits(np.asarray(result), call(X).codes)


def test_many_tensors_are_joined():
    xs = [drawn((2, length), 0.1 + length / 500, "uint8") for length in range(45)]
    parts = [sb.concatenate([x], xs[0].params, "litert").codes for x in xs]
    assert_same_bits(sb.concatenate(xs, xs[0].params, "litert", 1).codes, np.hstack(parts))


def test_a_long_flat_row_that_litert_aborts_on():
    x = X._replace(codes=np.zeros((2, 5000), np.int8))
    assert (sb.softmax(x, UNIT, "litert").codes == -128).all()


def test_a_users_own_formulas():
    with pytest.raises(TypeError, match="one code for each window"):
        sb.register_dialect("own-layers", lambda x, grid: x, mean=lambda q, *_: q)
    sb.register_dialect("own-layers", lambda x, grid: x, tanh=lambda q, *grids: q >> 1)
    try:
        assert_same_bits(sb.tanh(X, GRID, "own-layers").codes, X.codes >> 1)
    finally:
        del REGISTRY["own-layers"]
