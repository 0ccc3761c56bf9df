"""ExecuTorch's C++ kernels. Only the out variants reach them, and a bad argument aborts."""

import executorch.kernels.quantized  # noqa: F401
import numpy as np
import torch

from tests.runtimes.pytorch import call, decomposed, to_torch


def _empty(shape, dtype):
    return to_torch(np.empty(shape, dtype))


def add(a, *arguments):
    return call(decomposed.add.out, a, *arguments, out=_empty(a.shape, a.dtype))


def quantize(x, scale, zero_point, codes):
    out = _empty(x.shape, codes.storage)
    arguments = (scale, zero_point, codes.min, codes.max, out.dtype)
    return call(decomposed.quantize_per_tensor.out, x, *arguments, out=out)


def quantize_per_channel(x, scales, zero_points, axis, codes):
    out = _empty(x.shape, codes.storage)
    arguments = (scales, zero_points, axis, codes.min, codes.max, out.dtype)
    return call(decomposed.quantize_per_channel.out, x, *arguments, out=out)


def dequantize(q, scale, zero_point, dtype):
    info, out = np.iinfo(q.dtype), _empty(q.shape, dtype)
    arguments = (scale, zero_point, info.min, info.max, to_torch(q).dtype)
    return call(decomposed.dequantize_per_tensor.out, q, *arguments, out_dtype=out.dtype, out=out)


def dequantize_per_channel(q, scales, zero_points, axis, dtype="f4"):
    info, out = np.iinfo(q.dtype), _empty(q.shape, dtype)
    arguments = (scales, zero_points, axis, info.min, info.max, to_torch(q).dtype)
    return call(decomposed.dequantize_per_channel.out, q, *arguments, out_dtype=out.dtype, out=out)


def choose_qparams(x, codes):
    outs = {"scale_out": _empty(1, "f8"), "zero_point_out": _empty(1, "i8")}
    return call(
        decomposed.choose_qparams.Tensor_out, x, codes.min, codes.max, 0.0, torch.uint8, **outs
    )
