"""GGUF's block formats on each array library."""

import dask.array as da
import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import samebits as sb
from tests.support import blocks
from tests.support.bits import assert_same_bits

W, IMPORTANCE = blocks.weights()["usual"], blocks.importances()["usual"]


def all_three(x, importance=None):
    grid = sb.Dynamic("Q4_0", importance=importance)
    q = sb.quantize(x, grid, "llama.cpp")
    return q.codes, sb.dequantize(q, "llama.cpp"), sb.fake_quantize(x, grid, "llama.cpp")


def fake(x, importance=IMPORTANCE):
    return sb.fake_quantize(x, sb.Dynamic("Q4_0", importance=importance), "llama.cpp")


def with_any_batch(x, importance):
    signature = [tf.TensorSpec([None, blocks.WIDTH])]
    return tf.function(lambda x: all_three(x, importance), input_signature=signature)(x)


@pytest.mark.parametrize(
    ("convert", "function"),
    [
        (torch.from_numpy, all_three),
        (torch.from_numpy, torch.compile(all_three, backend="aot_eager", fullgraph=True)),
        (jax.numpy.asarray, all_three),
        (jax.numpy.asarray, jax.jit(all_three)),
        (jax.numpy.asarray, jax.vmap(all_three, (0, None))),
        (tf.constant, all_three),
        (tf.constant, with_any_batch),
        (lambda array: da.from_array(array, (7, 100)[-array.ndim :]), all_three),
    ],
)
def test_the_same_as_numpy(convert, function):
    for importance in (None, IMPORTANCE):
        results = function(convert(W), None if importance is None else convert(importance))
        for got, wanted in zip(results, all_three(W, importance), strict=True):
            assert isinstance(got, type(convert(W)))
            assert_same_bits(np.asarray(got), wanted)


def test_the_gradient_goes_straight_through():
    dy = W[::-1].copy()
    for function in (fake, torch.compile(fake, backend="aot_eager", fullgraph=True)):
        x = torch.tensor(W, requires_grad=True)
        function(x, torch.from_numpy(IMPORTANCE)).backward(torch.from_numpy(dy))
        assert_same_bits(x.grad.numpy(), dy)
    assert_same_bits(jax.vjp(fake, jax.numpy.asarray(W))[1](jax.numpy.asarray(dy))[0], dy)
    with tf.GradientTape() as tape:
        y = fake(x := tf.Variable(W))
    assert_same_bits(tape.gradient(y, x, tf.constant(dy)).numpy(), dy)
    with pytest.raises(ValueError, match="importance has no gradient"):
        fake(torch.tensor(W), torch.tensor(IMPORTANCE, requires_grad=True))
