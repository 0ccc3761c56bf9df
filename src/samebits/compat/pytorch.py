"""PyTorch's quantization functions."""

from typing import Any

from samebits.arguments import code_range
from samebits.formats import Int
from samebits.functions import fake_quantize, quantize
from samebits.params import Affine


def fake_quantize_per_tensor_affine(
    input: Any,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    *,
    dialect: str = "pytorch",
) -> Any:
    return fake_quantize(input, Affine(scale, zero_point, _codes(quant_min, quant_max)), dialect)


def fake_quantize_per_channel_affine(
    input: Any,
    scale: Any,
    zero_point: Any,
    axis: int,
    quant_min: int,
    quant_max: int,
    *,
    dialect: str = "pytorch",
) -> Any:
    params = Affine(scale, zero_point, _codes(quant_min, quant_max), axis)
    return fake_quantize(input, params, dialect)


def fake_quantize_learnable_per_tensor_affine(
    input: Any,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
    *,
    dialect: str = "pytorch",
) -> Any:
    params = Affine(scale, zero_point, _codes(quant_min, quant_max))
    return fake_quantize(input, params, dialect, True, grad_factor)


def fake_quantize_learnable_per_channel_affine(
    input: Any,
    scale: Any,
    zero_point: Any,
    axis: int,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
    *,
    dialect: str = "pytorch",
) -> Any:
    params = Affine(scale, zero_point, _codes(quant_min, quant_max), axis)
    return fake_quantize(input, params, dialect, True, grad_factor)


def quantize_per_tensor(
    input: Any, scale: Any, zero_point: Any, dtype: Any, *, dialect: str = "pytorch"
) -> Any:
    """The codes, as `torch.quantize_per_tensor(...).int_repr()` gives them."""
    return quantize(input, Affine(scale, zero_point, dtype), dialect).codes


def quantize_per_channel(
    input: Any, scales: Any, zero_points: Any, axis: int, dtype: Any, *, dialect: str = "pytorch"
) -> Any:
    return quantize(input, Affine(scales, zero_points, dtype, axis), dialect).codes


def _codes(quant_min: int, quant_max: int) -> Int:
    return code_range(quant_min, quant_max, "quant_min and quant_max")
