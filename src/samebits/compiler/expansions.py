"""Steps that processors have no exact instruction for, spelled out in steps that they have."""

import numpy as np

from samebits.formats.floating import spelled_out
from samebits.formula import (
    bitcast,
    cast,
    clamp,
    copysign,
    equal,
    is_nan,
    maximum,
    minimum,
    rint,
    trunc,
    where,
)
from samebits.formula.op import Op
from samebits.formula.types import F16, F32, SMALL_FLOATS, U16, U32, U64, bfloat16
from samebits.formula.value import Value


def expand(value: Value, *, converts_float16: bool) -> Value:
    """A value with the same bits, or `value` itself if it needs no expanding."""
    if value.op is Op.ROUND_AWAY:
        return trunc(_pushed_outward(*value.args))
    if value.op is Op.TO_NEAREST:
        return cast(rint(maximum(value.args[0], -(2.0**31))), value.type)
    if value.op is Op.NARROW:
        wide, offset = value.args
        ends = np.iinfo(value.type)
        moved = clamp(wide, -(2**15), 2**15 - 1) + cast(offset, wide.type)
        return cast(clamp(moved, ends.min, ends.max), value.type)
    if value.op is Op.FLUSH:
        return _flush(*value.args)
    if value.op is Op.CAST:
        (source,) = value.args
        if source.type in SMALL_FLOATS or value.type in SMALL_FLOATS:
            return spelled_out(value)
        if "bfloat16" in (source.type.name, value.type.name):
            return (
                _from_bfloat16(source)
                if value.type == F32
                else bfloat16_from(_bfloat16_bits(source))
            )
        if F16 in (source.type, value.type) and not converts_float16:
            return _from_float16(source) if value.type == F32 else _to_float16(source)
    return value


def _pushed_outward(x: Value) -> Value:
    """What, once truncated, is x rounded with ties away from zero."""
    # Adding a whole half would carry 0.49999997 up to 1.
    half = x.type.type(0.5)
    return x + copysign(float(np.nextafter(half, 0 * half)), x)


def _flush(x: Value) -> Value:
    bits = bitcast(x, U32 if x.type == F32 else U64)
    exponent = np.array(np.inf, x.type).view(bits.type).item()
    sign = 1 << (8 * x.type.itemsize - 1)
    return bitcast(where(equal(bits & exponent, 0), bits & sign, bits), x.type)


def _from_bfloat16(x: Value) -> Value:
    if x.op is Op.CAST:
        return upper_half(_bfloat16_bits(*x.args))
    return bitcast(cast(bitcast(x, U16), U32) << 16, F32)


def _bfloat16_bits(x: Value) -> Value:
    return where(is_nan(x), 0x7FC00000, rounded_to_upper_half(x))


def rounded_to_upper_half(x: Value) -> Value:
    bits = bitcast(x, U32)
    return bits + 0x7FFF + ((bits >> 16) & 1)


def upper_half(bits: Value) -> Value:
    return bitcast(bits & 0xFFFF0000, F32)


def bfloat16_from(bits: Value) -> Value:
    return bitcast(cast(bits >> 16, U16), bfloat16())


def _from_float16(x: Value) -> Value:
    bits = cast(bitcast(x, U16), U32)
    moved = (bits & 0x7FFF) << 13
    # The product corrects the exponent's bias, and normalises a denormal.
    finite = bitcast(bitcast(moved, F32) * 2.0**112, U32)
    magnitude = where(moved < 0x0F800000, finite, moved | 0x7F800000)
    return bitcast(magnitude | ((bits & 0x8000) << 16), F32)


def _to_float16(x: Value) -> Value:
    bits = bitcast(abs(x), U32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Next to 0.5, float32 has the spacing of float16's denormals, so the sum does the rounding.
    denormal = bitcast(abs(x) + 0.5, U32) - 0x3F000000
    magnitude = where(abs(x) < 2.0**-14, denormal, minimum(normal, 0x7C00))
    half = where(is_nan(x), 0x7E00, magnitude) | ((bitcast(x, U32) >> 16) & 0x8000)
    return bitcast(cast(half, U16), F16)
