"""Options that several commands share, and the grids that they describe."""

from collections.abc import Iterable
from fractions import Fraction
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Option

from samebits.analysis.compare import Example
from samebits.analysis.grids import Grid, parameters
from samebits.analysis.report import listed, number
from samebits.analysis.subject import comparable
from samebits.files.reading import OPENERS, read_array, split_selector
from samebits.formats import Int, format_of
from samebits.formula import F32, F64
from samebits.formula.types import Type, float_type
from samebits.operators.operator import Operator
from samebits.params import Affine, Range

_GRID, _OPERANDS = "The grid", "The inputs"


def choice_of(operators: Iterable[Operator]) -> str:
    return listed([op.name.replace("_", "-") for op in operators], "or") + "."


def _one_or_two(text: str) -> int | tuple[int, ...]:
    return tuple(map(int, text.split(","))) if "," in text else int(text)


Dialect = Annotated[str, Option("--dialect", "-d", help="A name from `samebits dialects`.")]
Dialects = Annotated[
    list[str] | None,
    Option("--dialect", "-d", help="Give it once for each dialect. The default is all."),
]
Dtype = Annotated[
    str, Option(help="The codes: such as int4, uint8, -127..127, float8_e4m3fn, mxfp4 or nvfp4.")
]
_per_axis = partial(Option, parser=_one_or_two, metavar="N[,N]")
Axis = Annotated[Any, _per_axis(help="One scale for each index of this axis.")]
BlockSize = Annotated[
    Any, _per_axis(help="One scale for each run of this many elements along --axis, or both.")
]
Symmetric = Annotated[bool, Option("--symmetric", help="Centre the grid on zero.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Op = Annotated[str, Option(help=choice_of(comparable()))]

Scale = Annotated[
    str | None,
    Option(
        help="A number, a ratio such as 2/255, or a file with one for each channel. Without "
        "it, each dialect chooses a float format's scales.",
        rich_help_panel=_GRID,
    ),
]
ZeroPoint = Annotated[str, Option(help="A code, or a file.", rich_help_panel=_GRID)]
Min = Annotated[
    str | None, Option("--min", help="With --max, instead of --scale.", rich_help_panel=_GRID)
]
Max = Annotated[str | None, Option("--max", help="With --min.", rich_help_panel=_GRID)]
TensorScale = Annotated[str | None, Option(help="In NVFP4, with --scale.", rich_help_panel=_GRID)]
ScaleDtype = Annotated[
    str,
    Option(help="The type of a number that is given as a scale or an end.", rich_help_panel=_GRID),
]
InputScales = Annotated[
    list[str] | None,
    Option(
        "--input-scale",
        help="Once for each input of codes. For weights, a file has one for each channel.",
        rich_help_panel=_OPERANDS,
    ),
]
InputZeroPoints = Annotated[
    list[str] | None,
    Option(
        "--input-zero-point",
        help="Once for each input of codes. The default is 0.",
        rich_help_panel=_OPERANDS,
    ),
]
InputDtypes = Annotated[
    list[str] | None,
    Option(
        "--input-dtype",
        help="Once, or once for each input. The default is --dtype for codes, float32 for floats, "
        "int8 for weights and int32 for a bias.",
        rich_help_panel=_OPERANDS,
    ),
]


def parse_number(text: str, name: str) -> float:
    """A decimal, a ratio, or C's hexadecimal form."""
    numerator, slash, denominator = text.partition("/")
    try:
        if slash:
            return float(numerator) / float(denominator)
        if "x" in text.lower():
            return float.fromhex(text)
        is_code = text.lstrip("+-").isdigit() and text != "-0" and abs(float(text)) <= 2**64
        return int(text) if is_code else float(text)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError(f"{name} must be a number such as 0.1 or 2/255, not {text!r}.") from None


def as_floats(values: Any, type: Type) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(type)


def is_file(text: str) -> bool:
    path, name = split_selector(text)
    return name is not None or path.suffix.lower() in OPENERS


def _parameter(text: str, name: str, like: Int | Type) -> Any:
    if is_file(text):
        return np.asarray(read_array(text, like if isinstance(like, Int) else None))
    value = parse_number(text, name)
    return value if isinstance(like, Int) or like == F64 else as_floats(value, like)


def grid(
    scale: str | None,
    zero_point: str,
    low: str | None,
    high: str | None,
    dtype: str,
    scale_dtype: str,
    *grouping: int | None,
    **of_tensor: str,
) -> Grid:
    real, codes = float_type(scale_dtype), format_of(dtype)
    whole = codes if isinstance(codes, Int) else Int.of("int8")
    if scale is not None and low is None and high is None:
        values = _parameter(scale, "--scale", real), _parameter(zero_point, "--zero-point", whole)
        rest = {
            n: _parameter(text, f"--{n.replace('_', '-')}", F32) for n, text in of_tensor.items()
        }
        return Affine(*values, codes, *grouping, **rest)
    if (
        scale is None
        and low is not None
        and high is not None
        and zero_point == "0"
        and not of_tensor
    ):
        return Range(
            _parameter(low, "--min", real), _parameter(high, "--max", real), codes, *grouping
        )
    raise ValueError("give the grid either as --scale with --zero-point, or as --min and --max.")


def _exactly(value: Any) -> str:
    """A long decimal as a ratio, if it is a simple one."""
    text = number(value)
    if len(text) > 12 and np.result_type(value) == F64:
        ratio = Fraction(float(value)).limit_denominator(1000)
        return str(ratio) if float(ratio) == value else text
    return text


def explain_arguments(op: str, example: Example) -> list[str]:
    """What `explain` takes for an example of floats. Defaults are left out."""
    (value,), own = example.inputs, example.params
    given = example.peaks._asdict() if example.peaks else parameters(own)
    scale_type = F64 if example.peaks else np.result_type(next(iter(given.values())))
    options = {n.replace("_", "-"): _exactly(v) for n, v in given.items() if v is not None}
    for name, text, default in (
        ("dtype", str(own.dtype), "int8"),
        ("op", op.replace("_", "-"), "quantize"),
        ("input-dtype", value.dtype.name, "float32"),
        ("scale-dtype", scale_type.name, "float64"),
    ):
        if text != default:
            options[name] = text
    is_grouped = own.axis is not None and not example.peaks
    options |= {"block-size": str(own.block_size)} if is_grouped and own.block_size else {}
    words = [word for name, text in options.items() for word in (f"--{name}", text)]
    return [
        number(value),
        *words,
        *["--per-channel"] * (is_grouped and not own.block_size),
    ]
