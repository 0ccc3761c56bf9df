"""`fake_quantize` as ONNX's QuantizeLinear and DequantizeLinear, for `torch.onnx.export`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.arrays.torch_tensors import torch_type
from samebits.operations.operation import Operation


def fake_quantize(operation: Operation, x: Tensor, parameters: Sequence[Any]) -> Tensor:
    form = operation.forms[0]
    if operation.call != "fake_quantize" or form.kind != "affine" or form.codes.bits > 16:
        raise ValueError(
            f"{operation.call}: only fake_quantize on an Affine grid of up to 16 bits has "
            "ONNX nodes."
        )
    codes, storage = form.codes, torch_type(form.codes.storage)
    scale, zero_point = torch.broadcast_tensors(
        torch.as_tensor(parameters[0], device=x.device).detach().to(x.dtype),
        torch.as_tensor(parameters[1], device=x.device)
        .detach()
        .float()
        .round()
        .clamp(codes.min, codes.max),
    )
    attributes = {"axis": form.axis, "block_size": form.block_size}
    given = {name: value for name, value in attributes.items() if value is not None}
    if not given or not scale.ndim:
        scale, zero_point, given = scale.reshape(()), zero_point.reshape(()), {}

    def node(name: str, *inputs: Tensor, dtype: torch.dtype, **attributes: Any) -> Tensor:
        return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=x.shape)

    grid = (scale, zero_point.to(storage))
    q = node("QuantizeLinear", x, *grid, dtype=storage, **given)
    # QuantizeLinear saturates to its type, and Clip has no 16-bit kernel.
    if (codes.min, codes.max) != (torch.iinfo(storage).min, torch.iinfo(storage).max):
        wide = storage if codes.storage.itemsize == 1 else torch.int32
        ends = (torch.tensor(end, dtype=wide, device=x.device) for end in (codes.min, codes.max))
        q = node("Clip", q.to(wide), *ends, dtype=wide).to(storage)
    return node("DequantizeLinear", q, *grid, dtype=x.dtype, **given)
