"""The default quantizer of ONNX Runtime's MatMulNBits."""

from samebits.dialects import onnxruntime
from samebits.dialects.common import as_zero_point, middle_code, with_zero
from samebits.dialects.dialect import QUANTIZERS, Dialect, Verified
from samebits.dialects.grid import AffineGrid, Grid
from samebits.formula import F16, Value, equal, f16, f32, i32, round_away, where


def quantize(x: Value, grid: AffineGrid) -> Value:
    scale = onnxruntime.scale_of(grid)
    inverse = where(equal(scale, 0), 0, 1 / scale)
    shifted = f32(x) * inverse + f32(grid.zero_point)
    return round_away(shifted)


def measure(low: Value, high: Value, grid: Grid) -> AffineGrid:
    """A symmetric grid has the extreme on its lowest code, so the scale may be negative."""
    codes, low, high = grid.codes, f32(low), f32(high)
    if grid.symmetric:
        extreme = where(abs(high) > abs(low), high, low)
        zero_point = i32(middle_code(codes))
        scale = extreme / min(codes.min - middle_code(codes), -1)
    else:
        low, high = with_zero(low, high)
        scale = (high - low) / codes.steps
        zero_point = round_away(where(equal(scale, 0), 0, codes.min - low / scale))
    return grid.affine(f16(scale) if grid.real == F16 else scale, as_zero_point(zero_point, codes))


DIALECTS = (
    Dialect(
        name="onnxruntime-nbits",
        description="The quantizer of MatMulNBits",
        verified=(Verified("onnxruntime 1.32.0", "live"),),
        formulas={
            "quantize": quantize,
            "dequantize": onnxruntime.dequantize,
            "measure": measure,
            "usable": onnxruntime.usable,
        },
        signed_scales=QUANTIZERS,
    ),
)
