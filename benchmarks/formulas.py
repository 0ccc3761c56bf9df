"""The jobs as a user would write them for `torch.compile` and `jax.jit`. `xp` is either library."""

from functools import partial

import jax
import jax.numpy as jnp
import torch

from tests.runtimes.pytorch import to_torch


def cast(xp, x, name):
    return x.to(getattr(torch, name)) if xp is torch else x.astype(name)


def rounded(xp, x, scale, zero, low=-128, high=127):
    return xp.clip(xp.round(cast(xp, x, "float32") * (1 / scale)) + zero, low, high)


def quantize(xp, x, scale, zero, low=-128, high=127):
    return cast(xp, rounded(xp, x, scale, zero, low, high), "int8" if low else "uint8")


def dequantize(xp, q, scale, zero):
    return (cast(xp, q, "float32") - zero) * scale


def fake_quantize(xp, x, scale, zero):
    return cast(
        xp, (rounded(xp, x, scale, zero) - zero) * scale, str(x.dtype).removeprefix("torch.")
    )


def add(xp, a, b, scales, zeros):
    total = dequantize(xp, a, scales[0], zeros[0]) + dequantize(xp, b, scales[1], zeros[1])
    return quantize(xp, total, scales[2], zeros[2], 0, 255)


def requantize(xp, q, scales, zeros):
    return quantize(xp, dequantize(xp, q, scales[0], zeros[0]), scales[1], zeros[1])


def measure(xp, x, axes, steps=255):
    low = xp.clip(xp.amin(x, axes, keepdims=True), None, 0)
    scale = (xp.clip(xp.amax(x, axes, keepdims=True), 0, None) - low) / steps
    return scale, -(steps + 1) // 2 - xp.round(low / scale)


def dynamic_quantize(xp, x, axes, steps=255):
    scale, zero = measure(xp, x, axes, steps)
    return quantize(xp, x, scale, zero, -(steps + 1) // 2, steps // 2), scale, zero


def dynamic_fake_quantize(xp, x, axes):
    return fake_quantize(xp, x, *measure(xp, x, axes))


def straight_through(xp, x, scale, zero):
    """Differentiable in x, and as LSQ in the scale and the zero point."""
    detach = torch.detach if xp is torch else jax.lax.stop_gradient
    scaled = x / scale
    return (xp.clip(scaled + detach(xp.round(scaled) - scaled) + zero, -128, 127) - zero) * scale


def compiled(formula, **settings):
    torch._dynamo.reset()
    return torch.compile(partial(formula, torch, **settings), dynamic=False, fullgraph=True)


def compilers(formula, *arrays, **settings):
    """Both compilers' versions, each with its own library's arrays at hand."""
    tensors, for_torch = [to_torch(a) for a in arrays], compiled(formula, **settings)
    for index, array in enumerate(arrays):
        if not array.flags.c_contiguous:
            tensors[index] = torch.from_numpy(array)
    on_device, for_jax = (
        [jnp.asarray(a) for a in arrays],
        jax.jit(partial(formula, jnp, **settings)),
    )
    return {
        "torch.compile": lambda: for_torch(*tensors),
        "jax.jit": lambda: jax.block_until_ready(for_jax(*on_device)),
    }
