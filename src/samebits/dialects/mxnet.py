"""MXNet's quantize_asym, in float32. Its shift is not an integer, so zero need not be a code."""

from samebits.dialects.common import is_usable_scale, symmetric_range, widened_until
from samebits.dialects.dialect import Dialect, Verified
from samebits.dialects.grid import Grid, RangeGrid
from samebits.formula import Value, f32, rint, round_away


def scale_and_shift(grid: RangeGrid) -> tuple[Value, Value]:
    """MXNet's codes start at 0. Any others are those, offset by their lowest."""
    low, high = f32(grid.min), f32(grid.max)
    scale = grid.codes.steps / (high - low)
    shift = grid.codes.steps - high * scale
    return scale, shift


def position(x: Value, grid: RangeGrid) -> Value:
    scale, shift = scale_and_shift(grid)
    scaled = f32(x) * scale
    return scaled + shift


def offset(code: Value, by: float) -> Value:
    return code + by if by else code


def quantize(x: Value, grid: RangeGrid) -> Value:
    # The source adds a half in float64 and truncates, which is this for every code in range.
    return offset(round_away(position(x, grid)), grid.codes.min)


def quantize_onednn(x: Value, grid: RangeGrid) -> Value:
    return offset(rint(position(x, grid)), grid.codes.min)


def dequantize(q: Value, grid: RangeGrid) -> Value:
    scale, shift = scale_and_shift(grid)
    return (offset(f32(q), -grid.codes.min) - shift) / scale


def usable(grid: RangeGrid) -> Value:
    return is_usable_scale(scale_and_shift(grid)[0])


def measure(low: Value, high: Value, grid: Grid) -> RangeGrid:
    low, high = f32(low), f32(high)
    if grid.symmetric:
        low, high = symmetric_range(low, high, grid)
    return grid.range(*widened_until(lambda low, high: usable(grid.range(low, high)), low, high))


MXNET = Dialect(
    name="mxnet",
    description="MXNet's quantize_asym: the native kernel, ties up",
    verified=(Verified("mxnet 1.9.1", "source"),),
    grid=RangeGrid,
    formulas={"quantize": quantize, "dequantize": dequantize, "measure": measure, "usable": usable},
    derived=("dequantize",),
)

DIALECTS = (
    MXNET,
    MXNET.variant(
        "mxnet-onednn",
        "MXNet's quantize_asym as its wheels run it, through oneDNN: ties to even",
        Verified("mxnet 1.9.1", "recording"),
        quantize=quantize_onednn,
    ),
)
