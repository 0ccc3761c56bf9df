"""PyTorch's other engines for quantized operators. `pytorch` itself is FBGEMM's."""

from samebits.dialects import pytorch
from samebits.dialects.dialect import Verified
from samebits.dialects.fixed_point import binary_exponent, power_of_two, shift_ties_away
from samebits.dialects.grid import AffineGrid
from samebits.dialects.layer import Layer, scale_in_float32
from samebits.formula import Value, f32, f64, i32, maximum, minimum, rint, saturate, shortcut, where
from samebits.formula.sums import Pairing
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


def _step(layer: Layer) -> Value:
    return f32(layer.x.scale) * f32(layer.w.scale)


def bias_qnnpack(layer: Layer) -> Value:
    return i32(rint(layer.float_bias * (1 / _step(layer))))


def accumulator_qnnpack(acc: Value, layer: Layer) -> Value:
    return scale_in_float32(acc, _step(layer) * (1 / f32(layer.y.scale)), layer.y)


def _is_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.inputs == layer.channels > 1


def _has_no_vector_kernel(layer: Layer) -> bool:
    """oneDNN's take groups whose channels come in fours. It has a plain loop for the rest."""
    in_fours = not (layer.inputs // layer.groups % 4 or layer.channels // layer.groups % 4)
    return layer.groups > 1 and not in_fours and not _is_depthwise(layer)


def accumulator_onednn(acc: Value, layer: Layer) -> Value:
    # PyTorch hands over the inverses of the scales, which are then inverted again.
    x_scale, scale = (1 / (1 / f32(grid.scale)) for grid in (layer.x, layer.y))
    w_scale = f32(layer.w.scale)
    w_scale = 1 / (1 / w_scale) if layer.kind == "linear" else w_scale
    if _has_no_vector_kernel(layer):
        scaled = (f32(acc) * x_scale * w_scale + layer.float_bias) / scale
    else:
        scaled = (f32(acc) * (x_scale * w_scale) + layer.float_bias) * (1 / scale)
    shifted = scaled + f32(layer.y.zero_point)
    return rint(shifted)


def pairs_onednn(layer: Layer) -> Pairing | None:
    is_exact = _is_depthwise(layer) or _has_no_vector_kernel(layer)
    return Pairing.WITHIN_TAP if layer.is_unsigned_by_signed and not is_exact else None


LIVE = Verified("torch 2.13.0", "live")
DIALECTS = (
    pytorch.PYTORCH.variant(
        "pytorch-qnnpack",
        "As pytorch, with the QNNPACK engine",
        LIVE,
        add=add_qnnpack,
        accumulator=accumulator_qnnpack,
        bias=bias_qnnpack,
        pairs=lambda layer: None,
    ),
    pytorch.PYTORCH.variant(
        "pytorch-onednn",
        "As pytorch, with the oneDNN engine",
        LIVE,
        accumulator=accumulator_onednn,
        pairs=pairs_onednn,
    ),
)
