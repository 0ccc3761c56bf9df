"""How llama.cpp fits a grid to a group of numbers: it tries several, and keeps the closest.

Each search takes the numbers, a weight for each one's error, and the index that runs through them.
Every step is float32, sums run in order, and products associate to the left.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from samebits.formula import (
    Value,
    bitcast,
    clamp,
    equal,
    f32,
    is_finite,
    is_nan,
    maximum,
    minimum,
    rint,
    shortcut,
    where,
)
from samebits.formula.loops import Values, added, at, folded, index, loop, table, trail
from samebits.formula.primitives import ROUNDER
from samebits.formula.types import BOOL, I32
from samebits.formula.value import constant

NEGLIGIBLE = 1e-15
_ALWAYS = constant(True, BOOL)


class Fit(NamedTuple):
    """A number is about `scale * code + offset`."""

    scale: Value
    code: Value  # a whole float32
    offset: Value = f32(0)


class Trials(NamedTuple):
    """Grids that stretch a group over `first`, `first + step`, ... more codes than there are."""

    first: float
    step: float
    number: int


def nearest(x: Value) -> Value:
    """The nearest int32, ties to even. It wraps at ±2^22, and NaN gives 0."""
    return where(is_nan(x), 0, (bitcast(x + ROUNDER, I32) & 0x7FFFFF) - 0x400000)


def nearest_code(x: Value, low: int, high: int) -> Value:
    return f32(clamp(nearest(x), low, high))


def quotient(a: Value | float, b: Value, if_: Value) -> Value:
    return where(if_, a / b, 0)


def signed_peak(x: Value, over: Value) -> Value:
    """The first of the numbers that are furthest from zero."""
    return folded(lambda own, peak: where(abs(own) > abs(peak), own, peak), x, 0, over)


def ends(x: Value, over: Value) -> tuple[Value, Value]:
    return folded(minimum, x, np.inf, over), folded(maximum, x, -np.inf, over)


def _nudge(most: int) -> tuple[Value, Value]:
    """An index, and for each turn a tenth from -most to most, but for 0."""
    trial = index("trial", 2 * most)
    return trial, 0.1 * f32(where(trial < most, trial, trial + 1) - most)


def _moments(x: Value, weight: Value, code: Value, over: Value) -> tuple[Value, Value]:
    """Their quotient is the scale with the least squared error for these codes."""
    return added(weight * x * code, over), added(weight * code * code, over)


def _better(is_better: Value, new: Values, old: Values) -> Values:
    return tuple(where(is_better, *pair) for pair in zip(new, old, strict=True))


def symmetric(x: Value, weight: Value, over: Value, half: int) -> Fit:
    """Codes from -half to half - 1. The peak is tried at 19 places around the lowest."""
    peak = signed_peak(x, over)
    tame = where(is_finite(x), x, 0)  # so that nothing is rounded that `nearest` would wrap
    trial, nudge = _nudge(9)

    def codes(inverse: Value) -> Value:
        return clamp(rint(inverse * tame), -half, half - 1)

    def step(best: Values) -> Values:
        *_, best_gain = best
        inverse = -(half + nudge) / peak
        cross, square = _moments(x, weight, codes(inverse), over)
        is_better = (square > 0) & (cross * cross > best_gain * square)
        return _better(is_better, (inverse, cross / square, cross / square * cross), best)

    cross, square = _moments(x, weight, codes(-half / peak), over)
    first = quotient(cross, square, if_=~equal(square, 0))
    inverse, scale, _ = loop(trial, step, (-half / peak, first, first * cross))
    is_flat = abs(peak) < NEGLIGIBLE
    return Fit(where(is_flat, 0, scale), where(is_flat, -half, codes(inverse)))


def affine(
    x: Value,
    weight: Value,
    over: Value,
    top: int,
    trials: Trials,
    penalty: Callable[[Value], Value] = lambda miss: miss * miss,
) -> Fit:
    """Codes from 0 to `top`, and an offset that is never positive.

    Each trial counts its codes from the best offset so far, and fits a line to them.
    """
    least, greatest = ends(x, over)
    floor = minimum(0, least)
    sum_w, sum_x = added(weight, over, start=-0.0), added(weight * x, over, start=-0.0)
    trial = index("trial", trials.number)

    def error(scale: Value, code: Value, offset: Value) -> Value:
        return added(weight * penalty(scale * code + offset - x), over)

    def step(best: Values) -> Values:
        *_, origin, least_error = best
        inverse = (trials.first + trials.step * f32(trial) + top) / (greatest - origin)
        scaled = inverse * (x - origin)
        cannot_wrap = abs(inverse) * (abs(greatest - origin) + abs(least - origin)) < 2.0**21
        plainly = rint(clamp(scaled, -0.25, top))  # its -0 changes no sum
        code = shortcut(nearest_code(scaled, 0, top), cannot_wrap, plainly)

        weighed = weight * code
        sum_c, sum_cc, sum_cx = (added(own, over) for own in (weighed, weighed * code, weighed * x))
        determinant = sum_w * sum_cc - sum_c * sum_c
        offset = (sum_cc * sum_x - sum_c * sum_cx) / determinant
        scale = where(offset > 0, sum_cx / sum_cc, (sum_w * sum_cx - sum_x * sum_c) / determinant)
        offset = minimum(0, offset)
        own_error = error(scale, code, offset)
        is_better = (determinant > 0) & (own_error < least_error)
        return _better(is_better, (inverse, origin, scale, offset, own_error), best)

    inverse = top / (greatest - floor)
    first_error = error(1 / inverse, nearest_code(inverse * (x - floor), 0, top), floor)
    first = (inverse, floor, 1 / inverse, floor, first_error)
    inverse, origin, scale, offset, _ = loop(trial, step, first)
    is_flat, code = equal(greatest, floor), nearest_code(inverse * (x - origin), 0, top)
    return Fit(where(is_flat, 0, scale), where(is_flat, 0, code), where(is_flat, floor, offset))


def _refined(x: Value, weight: Value, over: Value, start: Value, low: int | None, top: int) -> Fit:
    """Sweeps through the codes, and moves each to where the others would have it, if that gains.

    Without a `low`, codes are kept as bytes, so a negative one is read back as a large one.
    """

    def kept(code: Value) -> Value:
        return code if low is not None else f32(nearest(code) & 255)

    def move(code: Value, state: Values) -> Values:
        cross, square, _, is_settled = state
        rest_cross, rest_square = cross - weight * x * code, square - weight * code * code
        moved = nearest_code(x * rest_square / rest_cross, -(2**22) if low is None else low, top)
        new_cross = rest_cross + weight * x * moved
        new_square = rest_square + weight * moved * moved
        is_sound = (rest_cross > 0) & ((rest_square if low is None else new_square) > 0)
        gains = new_cross * new_cross * square > cross * cross * new_square
        is_better = is_sound & ~equal(moved, code) & gains
        old = (cross, square, code, is_settled)
        new = _better(is_better, (new_cross, new_square, kept(moved), ~_ALWAYS), old)
        # Few codes move, and a kernel that bets on that need not wait for each division.
        return tuple(shortcut(own, ~is_better, same) for own, same in zip(new, old, strict=True))

    def sweep(state: Values) -> Values:
        cross, square, codes, _ = state
        step = partial(move, at(codes, over))
        cross, square, code, is_settled = loop(over, step, (cross, square, f32(0), _ALWAYS))
        return cross, square, table(trail(code), over), is_settled

    first = (*_moments(x, weight, start, over), table(kept(start), over), ~_ALWAYS)
    cross, square, codes, _ = loop(index("sweep", 5), sweep, first, settles=True)
    return Fit(quotient(cross, square, if_=square > 0), at(codes, over))


def symmetric_by_sweeps(x: Value, over: Value, half: int) -> Fit:
    """Codes from -half to half - 1, starting with the peak on the lowest."""
    peak = signed_peak(x, over)
    start = nearest_code(-half / peak * x, -half, half - 1)
    fit, is_flat = _refined(x, x * x, over, start, -half, half - 1), abs(peak) < NEGLIGIBLE
    return Fit(where(is_flat, 0, fit.scale), where(is_flat, -half, fit.code))


def positive(x: Value, weight: Value, over: Value, top: int) -> Fit:
    """Codes up to `top`. The greatest number is tried at 9 places around it, before the sweeps."""
    greatest = folded(lambda own, so_far: maximum(so_far, own), x, 0, over)
    trial, nudge = _nudge(4)

    def codes(inverse: Value) -> Value:
        return f32(minimum(nearest(inverse * x), top))

    def error(inverse: Value, code: Value) -> Value:
        miss = x - 1 / inverse * code
        return added(weight * miss * miss, over)

    def step(best: Values) -> Values:
        inverse = (nudge + top) / greatest
        own_error = error(inverse, codes(inverse))
        return _better(own_error < best[1], (inverse, own_error), best)

    first = top / greatest
    inverse, _ = loop(trial, step, (first, error(first, f32(nearest(first * x) & 255))))
    fit, is_flat = _refined(x, weight, over, codes(inverse), None, top), greatest < NEGLIGIBLE
    return Fit(where(is_flat, 0, fit.scale), where(is_flat, 0, fit.code))
