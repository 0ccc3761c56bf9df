"""The functions of `tf.quantization`. As there, `name` has no effect on the result."""

from typing import Any

from samebits.arguments import code_range, index_argument, remembered
from samebits.formats import Int
from samebits.functions import fake_quantize, fake_quantize_grad, straight_through
from samebits.params import Dynamic, Range

_ROUND_MODES = {"HALF_TO_EVEN": "tensorflow-qdq", "HALF_UP": "tensorflow-qdq-half-up"}


def fake_quant_with_min_max_args(
    inputs: Any,
    min: float = -6,
    max: float = 6,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
    *,
    dialect: str = "tensorflow",
) -> Any:
    return fake_quantize(inputs, _args_range(min, max, num_bits, narrow_range), dialect)


def fake_quant_with_min_max_args_gradient(
    gradients: Any,
    inputs: Any,
    min: float = -6,
    max: float = 6,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
    *,
    dialect: str = "tensorflow",
) -> Any:
    params = _args_range(min, max, num_bits, narrow_range)
    return fake_quantize_grad(gradients, inputs, params, dialect)[0]


def fake_quant_with_min_max_vars(
    inputs: Any,
    min: Any,
    max: Any,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
    *,
    dialect: str = "tensorflow-vars",
) -> Any:
    return fake_quantize(inputs, Range(min, max, _codes(num_bits, narrow_range)), dialect)


def fake_quant_with_min_max_vars_gradient(
    gradients: Any,
    inputs: Any,
    min: Any,
    max: Any,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
    *,
    dialect: str = "tensorflow-vars",
) -> tuple[Any, Any, Any]:
    params = Range(min, max, _codes(num_bits, narrow_range))
    return fake_quantize_grad(gradients, inputs, params, dialect, learnable=True)


def fake_quant_with_min_max_vars_per_channel(
    inputs: Any,
    min: Any,
    max: Any,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
    *,
    dialect: str = "tensorflow",
) -> Any:
    return fake_quantize(inputs, Range(min, max, _codes(num_bits, narrow_range), -1), dialect)


def fake_quant_with_min_max_vars_per_channel_gradient(
    gradients: Any,
    inputs: Any,
    min: Any,
    max: Any,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
    *,
    dialect: str = "tensorflow",
) -> tuple[Any, Any, Any]:
    params = Range(min, max, _codes(num_bits, narrow_range), -1)
    return fake_quantize_grad(gradients, inputs, params, dialect, learnable=True)


def quantize_and_dequantize_v2(
    input: Any,
    input_min: Any,
    input_max: Any,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    name: str | None = None,
    narrow_range: bool = False,
    axis: int | None = None,
    *,
    dialect: str | None = None,
) -> Any:
    """The gradient is masked by the bounds as passed, even when the range is measured."""
    if round_mode not in tuple(_ROUND_MODES):
        raise ValueError(f"round_mode must be 'HALF_TO_EVEN' or 'HALF_UP', not {round_mode!r}.")
    dialect = _ROUND_MODES[round_mode] if dialect is None else dialect
    _check_bits(num_bits, 1, 61 if signed_input else 62)
    half = 1 << (num_bits - 1)
    ends = (bool(narrow_range) - half, half - 1) if signed_input else (0, 2 * half - 1)
    codes = code_range(*ends, "num_bits")
    if range_given:
        return fake_quantize(input, Range(input_min, input_max, codes, axis), dialect)
    return straight_through(
        input, Dynamic(codes, axis), lambda: Range(input_min, input_max, codes, axis), dialect
    )


def quantize_and_dequantize_v4_grad(
    gradients: Any,
    input: Any,
    input_min: Any,
    input_max: Any,
    axis: int = -1,
    name: str | None = None,
    *,
    dialect: str = "tensorflow-qdq",
) -> tuple[Any, Any, Any]:
    """As in the raw operator, an `axis` of -1 means per tensor."""
    params = Range(input_min, input_max, axis=None if axis == -1 else axis)
    return fake_quantize_grad(gradients, input, params, dialect, learnable=True)


@remembered
def _args_range(low: float, high: float, num_bits: int, narrow_range: bool) -> Range:
    params = Range(low, high, _codes(num_bits, narrow_range))
    if not low < high:
        raise ValueError(f"min ({low}) must be below max ({high}).")
    return params


@remembered
def _codes(num_bits: int, narrow_range: bool) -> Int:
    _check_bits(num_bits, 2, 16)
    return code_range(1 if narrow_range else 0, (1 << num_bits) - 1, "num_bits")


def _check_bits(num_bits: int, fewest: int, most: int) -> None:
    if not fewest <= index_argument(num_bits, "num_bits") <= most:
        raise ValueError(f"num_bits must be from {fewest} to {most}, not {num_bits}.")
