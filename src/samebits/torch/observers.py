"""PyTorch's own min-max observers, which hold the state that our kernels update."""

import copy
from typing import Any

import torch
from torch.ao import quantization

from samebits.formats import Int
from samebits.params import Dynamic
from samebits.torch.observing import KINDS, MIN_MAX

SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)
_TYPES = {"uint8": torch.quint8, "int8": torch.qint8, "int32": torch.qint32}


def new_observer(params: Dynamic, kind: str, averaging_constant: float) -> Any:
    """A constructor of the PyTorch observer that matches."""
    if not isinstance(params, Dynamic):
        raise TypeError(f"params must be a Dynamic, not {type(params).__name__}.")
    if not isinstance(params.dtype, Int):
        raise ValueError(f"observers take integers. For {params.dtype}, call sb.fake_quantize.")
    if params.block_size:
        raise ValueError("params has a block_size, but observers work per tensor or per channel.")
    if kind not in KINDS:
        raise ValueError(f"observer must be one of {', '.join(KINDS)}, not {kind!r}.")
    if not 0 < averaging_constant <= 1:
        raise ValueError(
            f"averaging_constant must be above 0 and at most 1, not {averaging_constant}."
        )
    codes, per_channel = params.dtype, params.axis is not None
    if codes.bits > 32 or not codes.min <= 0 < codes.max < 2**31:
        raise ValueError(f"params must have codes around 0 that fit in int32, not {codes}.")
    scheme = "per_channel_" if per_channel else "per_tensor_"
    scheme += "symmetric" if params.symmetric else "affine"
    settings: dict[str, Any] = {
        "dtype": _TYPES.get(codes.storage.name)
        or (torch.int16 if codes.storage.name == "int16" else torch.qint32),
        "qscheme": getattr(torch, scheme),
    }
    if codes not in (Int.of("uint8"), Int.of("int8")):
        settings |= {"quant_min": codes.min, "quant_max": codes.max}
    if per_channel:
        settings["ch_axis"] = params.axis
    if kind != MIN_MAX:
        settings["averaging_constant"] = averaging_constant
    name = "MovingAverage" * (kind != MIN_MAX) + "PerChannel" * per_channel + "MinMaxObserver"
    return getattr(quantization, name).with_args(**settings)


def symmetric_zero_point(observer: Any) -> int:
    """It depends on how the observer was built, and on its package, so the observer is asked."""
    probe = copy.deepcopy(observer).to_empty(device="cpu")
    probe.eps = torch.ones(1)
    return int(probe._calculate_qparams(torch.tensor(-1.0), torch.tensor(1.0))[1])
