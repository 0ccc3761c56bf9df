"""llama.cpp's quantizers, in a build that fuses no multiply-add, which is the default on x86.

A formula takes a block's weights, and their importance if any is given, and gives its parts.
Where C leaves a conversion undefined, the result is x86's.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from samebits.dialects import llama_searches as search
from samebits.dialects.dialect import Dialect, Family, Verified
from samebits.dialects.grid import Grid
from samebits.dialects.llama_searches import NEGLIGIBLE, Fit, Trials, nearest, quotient
from samebits.formats import Int
from samebits.formats.block import Block, Parts
from samebits.formula import (
    Value,
    cast,
    clamp,
    equal,
    f16,
    f32,
    i32,
    is_finite,
    maximum,
    minimum,
    round_away,
    saturate,
    shortcut,
    sqrt,
    where,
)
from samebits.formula.loops import ROW_LENGTH, added, at, folded, place, row_sum, table

Quantize = Callable[[Value, Value | None, Block], Parts]
_FINE_TRIALS = Trials(-0.9, 0.05, 37)


def _half(value: Value) -> Value:
    return f32(f16(value))


def _signed_byte(value: Value) -> Value:
    return i32(cast(value, np.dtype(np.int8)))


def _code(value: Value, low: int, high: int) -> Value:
    """Truncated. NaN gives `low`."""
    return saturate(value, Int(low, high, "int32"))


def _inverse(scale: Value) -> Value:
    """NaN where it overflows, since an infinite product gives the code 0, as a NaN does."""
    inverse = quotient(1, scale, if_=~equal(scale, 0))
    return where(is_finite(inverse), inverse, np.nan)


def _weight(x: Value, importance: Value, variance: Value) -> Value:
    return importance * sqrt(variance + x * x)


def _weight_in_row(x: Value, importance: Value, format: Block) -> Value:
    return _weight(x, importance, row_sum(x * x, format.item) / f32(ROW_LENGTH))


def _symmetric(x: Value, importance: Value | None, format: Block) -> Parts:
    """Q4_0 and Q5_0. The peak takes the lowest code."""
    half, top = -format.min, format.max - format.min
    if importance is not None:
        fit = search.symmetric(x, _weight_in_row(x, importance, format), format.item, half)
        return Parts(_half(fit.scale), _code(fit.code + half, 0, top))
    scale = search.signed_peak(x, format.item) / -half
    return Parts(_half(scale), _code(x * _inverse(scale) + (half + 0.5), 0, top))


def _affine(x: Value, importance: Value | None, format: Block) -> Parts:
    """Q4_1 and Q5_1. The codes span the block's range."""
    top = format.max
    if importance is not None:
        weight = _weight_in_row(x, importance, format)
        fit = search.affine(x, weight, format.item, top, _FINE_TRIALS)
        return Parts(_half(fit.scale), _code(fit.code, 0, top), _half(fit.offset))
    least, greatest = search.ends(x, format.item)
    scale = (greatest - least) / top
    return Parts(_half(scale), _code((x - least) * _inverse(scale) + 0.5, 0, top), _half(least))


def _q8_0(x: Value, importance: Value | None, format: Block) -> Parts:
    scale = folded(maximum, abs(x), 0, format.item) / 127
    inverse = where(is_finite(1 / scale), 1 / scale, 0)
    return Parts(_half(scale), _code(round_away(x * inverse), -127, 127))


def _recoded(x: Value, step: Value, searched: Value, format: Block) -> Value:
    """A K-quant's codes come from its rounded scale. If that is 0, the search's codes stay."""
    code = clamp(nearest(x / step), format.min, format.max) - format.min
    kept = _code(searched - format.min, 0, format.max - format.min)
    return shortcut(where(equal(step, 0), kept, code), ~equal(step, 0), code)


def _of_greatest(value: Value, top: int, format: Block) -> tuple[Value, Value]:
    """A step that puts the groups' greatest value on `top`, and each one's multiple of it."""
    greatest = folded(maximum, value, 0, format.group)
    return greatest / top, nearest(quotient(top, greatest, if_=greatest > 0) * value) & 255


def _affine_groups(
    x: Value, importance: Value | None, format: Block, *, trials: Trials, capped: bool
) -> Parts:
    """Q2_K, Q4_K and Q5_K. `capped` says whether searched multiples are cut to their six bits."""
    is_q2, item = format.bits == 2, format.item
    top = 15 if is_q2 else 63
    if importance is None:
        if is_q2:
            fit = search.affine(x, abs(x), item, format.max, trials, penalty=abs)
        else:
            weight = sqrt(added(x * x, item) / format.group_size) + abs(x)
            fit = search.affine(x, weight, item, format.max, trials)
        pairs = [_of_greatest(own, top, format) for own in (fit.scale, -fit.offset)]
        capped = not is_q2
    else:
        squares = added(x * x, *format.indices)
        weight = _weight(x, importance, (squares if is_q2 else 2 * squares) / format.block_size)
        fit = search.affine(x, weight, item, format.max, _FINE_TRIALS)
        group_weight = added(weight, item)
        fits = (
            search.positive(v, group_weight, format.group, top) for v in (fit.scale, -fit.offset)
        )
        pairs = [(own.scale, _code(own.code, 0, 255)) for own in fits]
    steps = [_half(step) for step, _ in pairs]
    multiples = [minimum(multiple, top) if capped else multiple for _, multiple in pairs]
    parts = format.read_back(Parts(steps[0], fit.code, steps[1], *multiples))
    step, depth = _group_grid(parts, format)
    return parts._replace(code=_recoded(x + depth, step, fit.code, format))


def _q3_k(x: Value, importance: Value | None, format: Block) -> Parts:
    if importance is None:
        fit = search.symmetric_by_sweeps(x, format.item, 4)
        # Unlike the other searches' codes, these cannot be worked out again from a few numbers.
        fit = fit._replace(code=at(table(fit.code, *format.indices), place(*format.indices)))
        peak = search.signed_peak(fit.scale, format.group)
        multiple = f32(clamp(_signed_byte(nearest(-32 / peak * fit.scale)), -32, 31))
        is_zero = equal(peak, 0)
        whole = Fit(where(is_zero, 0, 1 / (-32 / peak)), where(is_zero, -32, multiple))
    else:
        weight = _weight(x, importance, 2 * added(x * x, *format.indices) / format.block_size)
        fit = search.symmetric(x, weight, format.item, 4)
        whole = search.symmetric(fit.scale, added(weight, format.item), format.group, 32)
    parts = Parts(_half(whole.scale), fit.code, scale_multiple=_code(whole.code + 32, 0, 63))
    return parts._replace(code=_recoded(x, _group_grid(parts, format)[0], fit.code, format))


def _q6_k(x: Value, importance: Value | None, format: Block) -> Parts:
    fit = search.symmetric(x, x * x if importance is None else importance, format.item, 32)
    peak = search.signed_peak(fit.scale, format.group)
    inverse, is_flat = -128 / peak, abs(peak) < NEGLIGIBLE
    multiple = where(is_flat, 0, minimum(nearest(inverse * fit.scale), 127))
    parts = Parts(_half(where(is_flat, 0, 1 / inverse)), fit.code, scale_multiple=multiple)
    searched = where(is_flat, format.min, fit.code)
    return parts._replace(code=_recoded(x, _group_grid(parts, format)[0], searched, format))


def _group_grid(parts: Parts, format: Block) -> tuple[Value, Value]:
    """A K-quant's group's step, and how far below zero its code 0 lies."""
    multiple = parts.scale_multiple
    if format.min:
        multiple = multiple - 32 if format.bits == 3 else _signed_byte(multiple)
    return parts.scale * f32(multiple), parts.offset * f32(parts.offset_multiple)


def dequantize(parts: Parts, format: Block) -> Value:
    code = f32(_signed_byte(parts.code) if format.bits == 8 else parts.code + format.min)
    if format.group_size < format.block_size:
        step, depth = _group_grid(parts, format)
        return step * code - depth
    return code * parts.scale if format.min else code * parts.scale + parts.offset


_QUANTIZERS: dict[tuple[str, ...], Quantize] = {
    ("Q4_0", "Q5_0"): _symmetric,
    ("Q4_1", "Q5_1"): _affine,
    ("Q8_0",): _q8_0,
    ("Q2_K",): partial(_affine_groups, trials=Trials(-0.5, 0.1, 16), capped=False),
    ("Q3_K",): _q3_k,
    ("Q4_K",): partial(_affine_groups, trials=Trials(-1, 0.1, 21), capped=False),
    ("Q5_K",): partial(_affine_groups, trials=Trials(-0.5, 0.1, 16), capped=True),
    ("Q6_K",): _q6_k,
}

DIALECTS = (
    Dialect(
        name="llama.cpp",
        description="llama.cpp's GGUF blocks, from a build that fuses no multiply-add",
        verified=(Verified("llama.cpp b9222", "recording"), Verified("gguf 0.19.0", "live")),
        formulas={},
        families=tuple(
            Family(formats, {"quantize": quantize, "dequantize": dequantize}, Grid)
            for formats, quantize in _QUANTIZERS.items()
        ),
    ),
)
