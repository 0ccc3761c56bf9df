"""ExecuTorch's portable quantized kernels."""

from samebits.dialects.common import dequantize_in_float32, steps_from_zero
from samebits.dialects.dialect import QUANTIZERS, Dialect, Verified
from samebits.dialects.grid import AffineGrid
from samebits.dialects.measuring import executorch_rule
from samebits.formula import Value, cast, f32, rint, widen


def quantize(x: Value, grid: AffineGrid) -> Value:
    x = widen(x)
    inverse = 1 / f32(grid.scale)
    scaled = f32(x * cast(inverse, x.type))
    rounded = rint(scaled)
    return rounded + f32(grid.zero_point)


def add(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    return quantize(_addend(a, a_grid) + _addend(b, b_grid), grid)


def _addend(q: Value, grid: AffineGrid) -> Value:
    # The source multiplies in float64. Up to 16-bit codes that is exact, so float32 agrees.
    steps = steps_from_zero(q, grid)
    return f32(steps * cast(f32(grid.scale), steps.type))


DIALECTS = (
    Dialect(
        name="executorch",
        description="ExecuTorch's portable quantized kernels",
        verified=(Verified("executorch 1.5.1", "live"),),
        formulas={
            "quantize": quantize,
            "dequantize": dequantize_in_float32,
            "measure": executorch_rule,
            "add": add,
        },
        signed_scales=(*QUANTIZERS, "add"),
    ),
)
