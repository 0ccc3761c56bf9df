"""How each of LiteRT's kernel sets turns a layer's accumulator into a code."""

from samebits.dialects.fixed_point import (
    FixedPoint,
    estimate_double,
    quantize_multiplier,
    rescale_double,
    rescale_double_up,
    shift_ties_up,
)
from samebits.dialects.layer import Layer, scale_in_float32
from samebits.formula import (
    Value,
    branch,
    cast,
    equal,
    f32,
    f64,
    i32,
    i64,
    minimum,
    round_away,
    saturate,
    shortcut,
    where,
)
from samebits.formula.types import BOOL, I32, I64


def real_ratio(layer: Layer) -> Value:
    """A model stores its scales as float32. Ratios of them are taken in float64."""
    x_scale, w_scale, scale = (f64(f32(grid.scale)) for grid in (layer.x, layer.w, layer.y))
    return x_scale * w_scale / scale


def rescale_int64(acc: Value, by: FixedPoint) -> Value:
    """The multiplier is cut to 16 bits, which leaves room for 48 in the accumulator."""
    multiplier = minimum((i64(by.multiplier) + 2**15) >> 16, 32767)
    return shift_ties_up(acc * multiplier, 15 - minimum(i64(by.shift), 15))


def in_fixed_point(acc: Value, layer: Layer, ties_up: Value | bool) -> Value:
    """Double rounding. The second one sends ties up, or else away from zero."""
    ratio, zero_point = quantize_multiplier(real_ratio(layer)), layer.y.zero_point
    if isinstance(ties_up, Value):
        scaled = where(ties_up, rescale_double_up(acc, ratio), rescale_double(acc, ratio))
    else:
        scaled = (rescale_double_up if ties_up else rescale_double)(acc, ratio)
    code = saturate(scaled + i64(zero_point), layer.y.codes)
    if layer.y.codes.storage.itemsize > 1:
        return code
    # A ReLU hides the negative ties, which alone tell the two roundings apart.
    is_relu = i32(layer.clamp[0] if layer.clamp else layer.y.codes.min) >= i32(zero_point)
    clear, guess = estimate_double(acc, ratio, cast(ties_up, BOOL) | is_relu, zero_point)
    return shortcut(code, clear, saturate(guess, layer.y.codes))


def micro(acc: Value, layer: Layer) -> Value:
    if acc.type == I32:
        return in_fixed_point(acc, layer, ties_up=False)
    return rescale_int64(acc, quantize_multiplier(real_ratio(layer))) + i64(layer.y.zero_point)


def reference(acc: Value, layer: Layer) -> Value:
    if layer.kind != "linear":
        return micro(acc, layer)
    scaled = f64(acc) * real_ratio(layer)
    rounded = round_away(scaled)
    return rounded + f64(layer.y.zero_point)


def optimized(acc: Value, layer: Layer) -> Value:
    if layer.kind == "linear" and layer.bias is None:
        acc = i32(acc)  # only an int64 bias makes it leave its int32 kernel
    is_plain_depthwise = layer.kind == "depthwise" and layer.x.codes.storage.name != "int8"
    if acc.type == I64 or layer.kind == "grouped" or is_plain_depthwise:
        return reference(acc, layer)
    if layer.kind == "depthwise" and layer.channels % 8:
        # The channels after the last full vector of 8 go through scalar code.
        return in_fixed_point(acc, layer, ties_up=layer.channel < layer.channels & -8)
    return in_fixed_point(acc, layer, ties_up=True)


def xnnpack(acc: Value, layer: Layer) -> Value:
    declined = optimized(acc, layer)
    if layer.x.codes.storage.itemsize > 1:
        return declined
    ratio = f32(layer.x.scale) * f32(layer.w.scale) / f32(layer.y.scale)
    code = scale_in_float32(acc, ratio, layer.y)
    if layer.w.codes.min == 0:
        return code
    is_symmetric = equal(layer.w.zero_point, 0)
    return branch(is_symmetric, code, f32(saturate(declined, layer.y.codes)))
