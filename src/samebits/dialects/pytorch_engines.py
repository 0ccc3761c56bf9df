"""PyTorch's other engines for quantized operators. `pytorch` itself is FBGEMM's."""

from samebits.dialects import pytorch
from samebits.dialects.dialect import Verified
from samebits.dialects.fixed_point import binary_exponent, power_of_two, shift_ties_away
from samebits.dialects.grid import AffineGrid
from samebits.formula import Value, f32, f64, i32, maximum, minimum, rint, saturate, shortcut, where
from samebits.formula.types import U8


def add_qnnpack(
    a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid
) -> Value:
    """What QNNPACK has no kernel for, or would refuse, is added as in the other engines."""
    other = pytorch.add(a, a_grid, b, b_grid, grid)
    if grid.broadcast.repeats or {a.type, b.type, grid.codes.storage} != {U8}:
        return other
    ratios = [f64(f32(own.scale) / f32(grid.scale)) for own in (a_grid, b_grid)]
    fraction_bits = 21 - binary_exponent(maximum(*ratios))
    a_term, b_term = (
        (i32(q) - i32(own.zero_point)) * i32(rint(ratio * power_of_two(fraction_bits)))
        for q, own, ratio in zip((a, b), (a_grid, b_grid), ratios, strict=True)
    )
    code = shift_ties_away(a_term + b_term, fraction_bits) + i32(grid.zero_point)
    accepted = (minimum(*ratios) >= 2**-14) & (maximum(*ratios) < 256)
    return shortcut(where(accepted, code, i32(saturate(other, grid.codes))), accepted, code)


LIVE = Verified("torch 2.13.0", "live")
DIALECTS = (
    pytorch.PYTORCH.variant(
        "pytorch-qnnpack", "As pytorch, with the QNNPACK engine", LIVE, add=add_qnnpack
    ),
    pytorch.PYTORCH.variant("pytorch-onednn", "As pytorch, with the oneDNN engine", LIVE),
)
