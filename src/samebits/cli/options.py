"""Options that several commands share, and the grids that they describe."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from samebits.analysis.subject import OPERAND_GRIDS
from samebits.files.reading import OPENERS, read_array, split_selector
from samebits.formula import Int
from samebits.params import Affine, Range

_GRID, _OPERANDS = "The grid", "The operands' grids, for add and requantize"

Dialect = Annotated[str, Option(help="A name from `samebits dialects`.")]
Dialects = Annotated[
    list[str] | None, Option("--dialect", help="Give it once for each dialect. The default is all.")
]
Dtype = Annotated[
    str, Option(help="The codes: int2 to int32, uint2 to uint16, or any range, as -127..127.")
]
Axis = Annotated[int | None, Option(help="One scale for each index of this axis.")]
BlockSize = Annotated[
    int | None, Option(help="One scale for each run of this many elements along --axis.")
]
Symmetric = Annotated[bool, Option("--symmetric", help="Centre the grid on zero.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Op = Annotated[str, Option(help="quantize, fake-quantize, dequantize, requantize or add.")]

Scale = Annotated[
    str | None,
    Option(
        help="A number, a ratio such as 2/255, or a file with one for each channel.",
        rich_help_panel=_GRID,
    ),
]
ZeroPoint = Annotated[str, Option(help="A code, or a file.", rich_help_panel=_GRID)]
Min = Annotated[
    str | None, Option("--min", help="With --max, instead of --scale.", rich_help_panel=_GRID)
]
Max = Annotated[str | None, Option("--max", help="With --min.", rich_help_panel=_GRID)]
InputScales = Annotated[
    list[str] | None,
    Option("--input-scale", help="Once for each operand.", rich_help_panel=_OPERANDS),
]
InputZeroPoints = Annotated[
    list[str] | None,
    Option(
        "--input-zero-point",
        help="Once for each operand. The default is 0.",
        rich_help_panel=_OPERANDS,
    ),
]
InputDtype = Annotated[
    str | None, Option(help="The default is --dtype.", rich_help_panel=_OPERANDS)
]


def parse_number(text: str, name: str) -> float:
    """A decimal, a ratio, or C's hexadecimal form."""
    numerator, slash, denominator = text.partition("/")
    try:
        if slash:
            return float(numerator) / float(denominator)
        if "x" in text.lower():
            return float.fromhex(text)
        return int(text) if text.lstrip("+-").isdigit() and text != "-0" else float(text)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError(f"{name} must be a number such as 0.1 or 2/255, not {text!r}.") from None


def _parameter(text: str, name: str, codes: Int | None = None) -> Any:
    is_file = split_selector(text)[0].suffix.lower() in OPENERS
    return np.asarray(read_array(text, codes)) if is_file else parse_number(text, name)


def grid(
    scale: str | None,
    zero_point: str,
    low: str | None,
    high: str | None,
    dtype: str,
    axis: int | None = None,
) -> Affine | Range:
    if scale is not None and low is None and high is None:
        values = _parameter(scale, "--scale"), _parameter(zero_point, "--zero-point", Int.of(dtype))
        return Affine(*values, dtype, axis)
    if scale is None and low is not None and high is not None and zero_point == "0":
        return Range(_parameter(low, "--min"), _parameter(high, "--max"), dtype, axis)
    raise ValueError("give the grid either as --scale with --zero-point, or as --min and --max.")


def operand_grids(
    op: str,
    result: Affine | Range,
    scales: Sequence[str] | None,
    zero_points: Sequence[str] | None,
    dtype: str,
) -> list[Affine | Range]:
    """The grid of each input that holds codes."""
    count = OPERAND_GRIDS.get(op, 0)
    zero_points = zero_points or ["0"] * count
    if len(scales or ()) != count or len(zero_points) != count:
        raise ValueError(
            f"{op} takes --input-scale {count} times, and --input-zero-point as often or never."
        )
    own = [grid(s, z, None, None, dtype) for s, z in zip(scales or (), zero_points, strict=True)]
    return [result] if op == "dequantize" else own
