"""Cells on the frameworks' own arrays, forward and with gradients."""

import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch

import samebits as sb
import samebits.torch
from benchmarks import formulas, forward
from benchmarks.cell import OWN, Contest
from samebits.compat import pytorch as pytorch_drop_in
from tests.runtimes.pytorch import to_numpy, to_torch

CONVERSIONS = {
    "torch": (forward.tensor_of, to_numpy),
    "jax": (jnp.asarray, np.asarray),
    "tensorflow": (tf.constant, np.asarray),
}


def fake_quantize(x, library, axis=None):
    contest, grid = forward.fake_quantize(x, axis), forward.grid_for(x, axis)[0]
    convert, contest.to_numpy = CONVERSIONS[library]
    array, function = convert(x), partial(sb.fake_quantize, params=grid, dialect="pytorch")
    contest.ours = partial(function, array)
    if library == "jax":
        traced = jax.jit(function)
        contest.ours = lambda: traced(array).block_until_ready()
    return contest


def changing_parameters(x):
    """Through the drop-in, with another scale on every call."""
    contest, scales = forward.fake_quantize(x), iter(range(10**12))
    contest.ours = lambda: pytorch_drop_in.fake_quantize_per_tensor_affine(
        x, 0.0237 + next(scales) * 1e-12, 3, -128, 127
    )
    return contest


def _both_passes(function, inputs, dy):
    return lambda: (y := function(), *torch.autograd.grad(y, inputs, dy))


def _expected(x, grid, learnable):
    gradients = sb.fake_quantize_grad(x, x, grid, "pytorch", learnable)
    return sb.fake_quantize(x, grid, "pytorch", learnable), gradients


def torch_training(x, axis=None, *, learnable):
    grid, scale, zero = forward.grid_for(x, axis)
    tensor, dy = forward.tensor_of(x).requires_grad_(), forward.tensor_of(x)
    wide = [to_torch(array, learnable) for array in (scale, zero)]
    flat = [to_torch(array.ravel(), learnable) for array in (scale, zero)]
    compiled = partial(formulas.compiled(formulas.straight_through), tensor, *wide)
    ends = (*(() if axis is None else (axis,)), -128, 127)
    kind = "tensor" if axis is None else "channel"
    if learnable:
        own = partial(
            getattr(torch, f"_fake_quantize_learnable_per_{kind}_affine"), tensor, *flat, *ends
        )
    else:
        own = partial(
            getattr(torch, f"fake_quantize_per_{kind}_affine"),
            tensor,
            *forward.pytorch_grid(grid),
            -128,
            127,
        )
    ours = partial(
        sb.fake_quantize,
        tensor,
        sb.Affine(*flat, axis=axis) if learnable else grid,
        "pytorch",
        learnable,
    )
    inputs = [tensor, *flat * learnable]
    peers = {
        OWN: _both_passes(own, inputs, dy),
        "torch.compile": _both_passes(compiled, [tensor, *wide * learnable], dy),
    }
    expected = partial(_expected, x, grid, learnable)
    return Contest(
        _both_passes(ours, inputs, dy),
        expected,
        peers,
        (2 + learnable) * x.nbytes,
        2 * x.nbytes,
        to_numpy,
    )


def jax_training(x, axis=None, *, learnable):
    grid, scale, zero = forward.grid_for(x, axis)
    array, dy = jnp.asarray(x), jnp.asarray(x)

    def both_passes(function, *parameters):
        @jax.jit
        def run(x, dy, *parameters):
            y, back = jax.vjp(function, x, *parameters)
            return y, back(dy)[: 3 if learnable else 1]

        parameters = list(map(jnp.asarray, parameters))
        return lambda: jax.block_until_ready(run(array, dy, *parameters))

    def ours(x, *parameters):
        return sb.fake_quantize(
            x, sb.Affine(*parameters, axis=axis) if learnable else grid, "pytorch", learnable
        )

    peers = {"jax.jit": both_passes(partial(formulas.straight_through, jnp), scale, zero)}
    expected = partial(_expected, x, grid, learnable)
    return Contest(
        both_passes(ours, *[scale.ravel(), zero.ravel()] * learnable),
        expected,
        peers,
        3 * x.nbytes,
        2 * x.nbytes,
    )


def tensorflow_training(x):
    tensor, ends = tf.constant(x), (tf.constant(-3.0), tf.constant(3.1))

    def both_passes(function):
        with tf.GradientTape() as tape:
            tape.watch([tensor, *ends])
            y = function(tensor, *ends)
        return y, tape.gradient(y, [tensor, *ends], tensor)

    def expected():
        grid = sb.Range(-3.0, 3.1, "uint8")
        return sb.fake_quantize(x, grid, "tensorflow-vars"), sb.fake_quantize_grad(
            x, x, grid, "tensorflow-vars"
        )

    ours = partial(both_passes, forward.tensorflow_drop_in.fake_quant_with_min_max_vars)
    peers = {OWN: partial(both_passes, tf.quantization.fake_quant_with_min_max_vars)}
    return Contest(ours, expected, peers, 3 * x.nbytes, 2 * x.nbytes)


def module(x, axis=None):
    """An observer's update, fake-quantize and the backward pass, against the fused module."""
    ao, tensor, dy = (
        torch.ao.quantization,
        forward.tensor_of(x).requires_grad_(),
        forward.tensor_of(x),
    )
    theirs = (
        ao.FusedMovingAvgObsFakeQuantize()
        if axis is None
        else ao.default_fused_per_channel_wt_fake_quant()
    )
    ours = samebits.torch.swap(copy.deepcopy(theirs))
    dynamic = sb.Dynamic(ours.params.dtype, axis, symmetric=axis is not None)

    def expected():
        return sb.fake_quantize(x, dynamic, "pytorch-fused"), sb.fake_quantize_grad(
            x, x, dynamic, "pytorch-fused"
        )

    peers = {OWN: _both_passes(partial(theirs, tensor), [tensor], dy)}
    return Contest(
        _both_passes(partial(ours, tensor), [tensor], dy),
        expected,
        peers,
        3 * x.nbytes,
        2 * x.nbytes,
        to_numpy,
    )
