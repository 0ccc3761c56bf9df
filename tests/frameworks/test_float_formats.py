"""Float formats in every array library, against what NumPy arrays give."""

import dask.array as da
import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import samebits as sb
from tests.runtimes.weights import to_numpy, to_torch
from tests.support import weights
from tests.support.bits import arrays_in, assert_same_bits

GRIDS = [
    (sb.Dynamic("float8_e4m3fn", (0, 1), (16, 64)), "compressed-tensors"),
    (sb.Dynamic("float8_e5m2fnuz", 0), "torchao"),
    (sb.Dynamic("mxfp6_e2m3", 0), "ocp"),
    (sb.Dynamic("mxfp4"), "modelopt"),
    (sb.Dynamic("nvfp4"), "compressed-tensors"),
]
# How an array gets into each library and out of it, and the types for which it has only bits.
LIBRARIES = {
    "torch": (to_torch, to_numpy, ("float6", "float4")),
    "jax": (jax.numpy.asarray, np.asarray, ("float6",)),
    "tensorflow": (tf.constant, np.asarray, ("float6", "float8_e8m0")),
    "dask": (lambda x: da.from_array(x, (25, 100)), np.asarray, ()),
}
X = weights.hard_rows(sb.Dynamic("mxfp4").dtype, ml_dtypes.bfloat16, 96)[-70:]
X[3], X[40, 7] = 0, np.nan


def everything(x, dynamic, dialect):
    q = sb.quantize(x, dynamic, dialect)
    measured = sb.calibrate(x, dynamic, dialect)
    return q, measured, sb.dequantize(q, dialect), sb.fake_quantize(x, dynamic, dialect)


def assert_as_numpy(results, dynamic, dialect, library):
    _, out_of, lacked = LIBRARIES[library]
    wanted = arrays_in(everything(X, dynamic, dialect))
    for got, own in zip(arrays_in(results), wanted, strict=True):
        if type(own) is not int:
            got = out_of(got)
            assert got.dtype == (np.uint8 if own.dtype.name.startswith(lacked) else own.dtype)
            assert_same_bits(got.view(own.dtype), own)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("dynamic", "dialect"), GRIDS, ids=str)
def test_every_function(dynamic, dialect, library):
    results = everything(LIBRARIES[library][0](X), dynamic, dialect)
    assert_as_numpy(results, dynamic, dialect, library)


@pytest.mark.parametrize(("dynamic", "dialect"), GRIDS[2:], ids=str)
def test_in_traced_graphs(dynamic, dialect):
    def run(x):
        return arrays_in(everything(x, dynamic, dialect))

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_as_numpy(compiled(to_torch(X)), dynamic, dialect, "torch")
    assert_as_numpy(jax.jit(run)(X), dynamic, dialect, "jax")
    assert_as_numpy(tf.function(run)(tf.constant(X)), dynamic, dialect, "tensorflow")
    q = jax.jit(lambda x: sb.quantize(x, dynamic, dialect))(X)
    assert_same_bits(jax.jit(sb.dequantize, static_argnums=1)(q, dialect), run(X)[-2])


@pytest.mark.parametrize(
    "params",
    [sb.Dynamic("mxfp4"), sb.Dynamic("nvfp4"), sb.Affine(0.25, dtype="nvfp4", tensor_scale=2.0)],
    ids=str,
)
def test_gradients_pass_where_nothing_saturates(params):
    x = np.resize(np.float32([3.7, -3.4, 0.01, 1]), (2, 32))
    wanted = sb.fake_quantize_grad(x, x, params, "torchao-floor")[0]
    assert_same_bits(
        wanted, x * np.resize([params == sb.Dynamic("nvfp4"), 1, 1, 1], x.shape).astype(x.dtype)
    )

    def rounded(x):
        return sb.fake_quantize(x, params, "torchao-floor")

    leaf = torch.tensor(x, requires_grad=True)
    rounded(leaf).backward(leaf.detach())
    assert_same_bits(leaf.grad, wanted)
    assert_same_bits(jax.vjp(rounded, x)[1](x)[0], wanted)
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.constant(x))
        y = rounded(watched)
    assert_same_bits(tape.gradient(y, watched, watched), wanted)


def test_a_float8_scale_is_learned():
    x = np.float32([0.3, -1000, 17.2])
    scale = torch.tensor(0.5, requires_grad=True)
    y = sb.fake_quantize(torch.tensor(x), sb.Affine(scale, 0, "float8_e4m3fn"), "ocp", True)
    y.sum().backward()
    assert y.tolist() == [0.3125, -224, 18]
    assert scale.grad == pytest.approx((0.625 - 0.6) - 448 + (36 - 34.4))

    def loss(own):
        return sb.fake_quantize(x, sb.Affine(own, 0, "float8_e4m3fn"), "ocp", True).sum()

    assert_same_bits(jax.grad(loss)(np.float32(0.5)), scale.grad)


@pytest.mark.parametrize("library", ["torch", "jax", "tensorflow"])
def test_packing(library):
    into, out_of, _ = LIBRARIES[library]
    codes = sb.quantize(X, sb.Dynamic("mxfp4"), "ocp").codes
    data = sb.pack(into(codes), 4)
    assert_same_bits(out_of(data), sb.pack(codes.view(np.uint8), 4))
    assert_same_bits(out_of(sb.unpack(data, "mxfp4", X.shape)).view(codes.dtype), codes)
