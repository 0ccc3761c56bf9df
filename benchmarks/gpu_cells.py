"""The GPU's cells. Each function takes an input on any device, and gives ours and the peers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.ao import quantization as ao

import samebits as sb
from benchmarks import formulas
from samebits.torch import swap

DIALECT = "pytorch-cuda"
ENDS = (-128, 127)


class Contenders(NamedTuple):
    traffic: float  # bytes moved for each element
    ours: Callable
    own: Callable | None
    compiled: Callable | None


class Grid:
    """One grid, as samebits, PyTorch's operators and a broadcasting formula take it."""

    def __init__(self, x, axis, learned=False):
        count = 1 if axis is None else x.shape[axis]
        scale = torch.linspace(0.02, 0.03, count).to(x.device)
        zero = torch.full_like(scale, 3, dtype=torch.float32 if learned else torch.int32)
        shape = [count if index == axis else 1 for index in range(x.ndim)]
        self.tensors = [t.requires_grad_(learned) for t in (scale, zero)]
        self.wide = [t.detach().view(shape).requires_grad_(learned) for t in self.tensors]
        self.own = self.tensors if learned or axis is not None else [0.02, 3]
        self.ours = sb.Affine(*self.own, "int8", axis)
        self.kind = "tensor" if axis is None else "channel"
        self.own = self.own + [axis] * (axis is not None)


def _compiled(formula, *arguments, **settings):
    return partial(formulas.compiled(formula, **settings), *arguments)


def fake_quantize(x, axis, dtype=torch.float32):
    x, grid = x.to(dtype), Grid(x, axis)
    return Contenders(
        2 * x.itemsize,
        partial(sb.fake_quantize, x, grid.ours, DIALECT),
        partial(getattr(torch, f"fake_quantize_per_{grid.kind}_affine"), x, *grid.own, *ENDS),
        _compiled(formulas.fake_quantize, x, *grid.wide),
    )


def quantize(x, axis):
    grid = Grid(x, axis)
    return Contenders(
        5,
        lambda: sb.quantize(x, grid.ours, DIALECT).codes,
        partial(getattr(torch, f"quantize_per_{grid.kind}"), x, *grid.own, torch.qint8),
        _compiled(formulas.quantize, x, *grid.wide),
    )


def dequantize(x, axis):
    grid = Grid(x, axis)
    q = sb.quantize(x, grid.ours, DIALECT)
    own = getattr(torch, f"_make_per_{grid.kind}_quantized_tensor")(q.codes, *grid.own)
    return Contenders(
        5,
        partial(sb.dequantize, q, DIALECT),
        own.dequantize,
        _compiled(formulas.dequantize, q.codes, *grid.wide),
    )


def _both_passes(function, x, *learned):
    dy = x.detach().flip(0)
    return lambda: torch.autograd.grad(function(), (x, *learned), dy)


def straight_through(x, axis):
    x, grid = x.detach().requires_grad_(), Grid(x, axis)
    _, ours, own, _ = fake_quantize(x, axis)
    compiled = _compiled(formulas.straight_through, x, *grid.wide)
    return Contenders(16.25, *(_both_passes(f, x) for f in (ours, own, compiled)))


def learnable(x, axis):
    x, grid = x.detach().requires_grad_(), Grid(x, axis, learned=True)
    own = getattr(torch, f"_fake_quantize_learnable_per_{grid.kind}_affine")
    return Contenders(
        20,
        _both_passes(partial(sb.fake_quantize, x, grid.ours, DIALECT, True), x, *grid.tensors),
        _both_passes(partial(own, x, *grid.own, *ENDS), x, *grid.tensors),
        _both_passes(_compiled(formulas.straight_through, x, *grid.wide), x, *grid.wide),
    )


def observed(x, axis):
    """The input is read twice, as a group is too large for the cache."""
    observer = ao.MovingAverageMinMaxObserver
    if axis is not None:
        observer = ao.MovingAveragePerChannelMinMaxObserver
    own, ours = (ao.FusedMovingAvgObsFakeQuantize(observer).to(x.device) for _ in range(2))
    axes = tuple(index for index in range(x.ndim) if index != axis)
    return Contenders(
        12,
        partial(swap(ours, DIALECT), x),
        partial(own, x),
        _compiled(formulas.dynamic_fake_quantize, x, axes=axes),
    )


def measured_rows(x, length, dtype):
    rows, codes = x.ravel()[: x.numel() // length * length].view(-1, length), sb.Int.of(dtype)
    return Contenders(
        (5 + 8 / length) * rows.numel() / x.numel(),
        partial(sb.quantize, rows, sb.Dynamic(codes, 0), "onnxruntime"),
        None,
        _compiled(formulas.dynamic_quantize, rows, axes=(1,), steps=codes.steps),
    )


def weights(x, grid, dialect, traffic):
    """A language model's formats. They are set against the copy's bandwidth alone."""
    rows = x.ravel()[: x.numel() // 4096 * 4096].view(-1, 4096).bfloat16()
    return Contenders(
        traffic * rows.numel() / x.numel(),
        lambda: sb.quantize(rows, grid, dialect).codes.view(torch.uint8),
        None,
        None,
    )


def _weights(name, dialect, traffic, **grouping):
    grid = sb.Dynamic(name, **grouping)
    return {f"{name}, from bfloat16": partial(weights, grid=grid, dialect=dialect, traffic=traffic)}


def _places(name, function, *axes):
    return {
        f"{name}, {'tensor' if axis is None else f'axis {axis}'}": partial(function, axis=axis)
        for axis in axes
    }


CELLS = {
    **_places("fake-quantize", fake_quantize, None, 0, 1, 2),
    **_places("fake-quantize bfloat16", partial(fake_quantize, dtype=torch.bfloat16), None),
    **_places("quantize", quantize, None, 0, 2),
    **_places("dequantize", dequantize, None, 0),
    **_places("both passes", straight_through, None, 0),
    **_places("learnable, both passes", learnable, None, 0, 2),
    **_places("fused observer module", observed, None, 0),
    "measured quantize, rows of 4,096": partial(measured_rows, length=4096, dtype="int8"),
    "measured int4, blocks of 32": partial(measured_rows, length=32, dtype="int4"),
    **_weights("float8_e4m3fn", "compressed-tensors", 3, axis=0),
    **_weights("mxfp4", "torchao", 3),
    **_weights("nvfp4", "modelopt", 5),
    **_weights("Q8_0", "llama.cpp", 3),
    **_weights("Q4_K", "llama.cpp", 2.5),
}
