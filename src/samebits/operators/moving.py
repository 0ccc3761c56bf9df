"""Operators that put tensors into parts of their result."""

from functools import cache, partial
from typing import NamedTuple

from samebits.compiler.layers.problems import Box, Pieced
from samebits.compiler.problem import Spec
from samebits.compiler.window import Pair
from samebits.dialects.restricted import are_same
from samebits.formula import Value, branch, cast
from samebits.operators.arithmetic import as_codes
from samebits.operators.binding import Binding
from samebits.operators.layers import axis_of, bound, code_of, layer
from samebits.operators.operator import Operator
from samebits.operators.request import Request
from samebits.operators.trace import Trace, per_element

MOST_JOINED = 20  # as a launch takes 64 operands


class Joining(NamedTuple):
    axis: int = 0


class Padding(NamedTuple):
    widths: tuple[Pair, ...] = ((1, 1), (1, 1))


def _concatenate(trace: Trace, *tensors: Value) -> list[Value]:
    """Every runtime copies a tensor that is on the result's grid already."""
    pieces = []
    for index, q in enumerate(tensors):
        code, source, grid = code_of(trace, q, index)
        codes = as_codes(trace, code, grid)
        may_copy = code is not q and source.codes == grid.codes and q.type == codes.type
        pieces.append(branch(are_same(source, grid), q, codes) if may_copy else codes)
    return pieces


def _bind_concatenate(request: Request, specs: tuple[Spec, ...], out: Spec | None) -> Binding:
    first, boxes, length = specs[0].shape, [], 0
    axis = axis_of(request.attributes.axis, first, "x0")
    for name, (_, own, _) in zip(request.operator.tensors, specs, strict=False):
        if len(own) != len(first) or (own[:axis], own[axis + 1 :]) != (
            first[:axis],
            first[axis + 1 :],
        ):
            raise ValueError(
                f"x0 has shape {first} and {name} has shape {own}, "
                f"but they may differ only along axis={axis}."
            )
        boxes.append(Box(tuple(length * (i == axis) for i in range(len(own))), own))
        length += own[axis]
    shape = (*first[:axis], length, *first[axis + 1 :])
    return bound(request, specs, out, shape, partial(Pieced, boxes=tuple(boxes)))


def _pad(trace: Trace, x: Value) -> list[Value]:
    """The tensor, and then what goes before and after it along each axis."""
    code, _, grid = code_of(trace, x, 0)
    if trace.numbers[1:]:
        raise ValueError("it only moves codes, so it takes no clamp.")
    (filler,) = trace.numbers or [grid.zero_point]
    border = per_element(cast(filler, grid.codes.storage))
    return [cast(code, border.type), *[border] * (2 * len(trace.attributes.widths))]


def _bind_pad(request: Request, specs: tuple[Spec, ...], out: Spec | None) -> Binding:
    widths, own = request.attributes.widths, specs[0].shape
    if len(widths) != len(own) or any(min(pair) < 0 for pair in widths):
        raise ValueError(
            f"x has shape {own}, so widths must be {len(own)} pairs, none negative, not {widths}."
        )
    start = tuple(before for before, _ in widths)
    shape = tuple(n + sum(pair) for n, pair in zip(own, widths, strict=True))
    boxes = [Box(start, own)]
    for axis, (before, after) in enumerate(widths):
        for at, width in ((0, before), (before + own[axis], after)):
            corner = (*start[:axis], at, *[0] * len(own[axis + 1 :]))
            boxes.append(Box(corner, (*own[:axis], width, *shape[axis + 1 :])))
    return bound(request, specs, out, shape, partial(Pieced, boxes=tuple(boxes)))


@cache
def concatenation(count: int) -> Operator:
    if not 1 <= count <= MOST_JOINED:
        raise ValueError(f"concatenate: takes from 1 to {MOST_JOINED} tensors, not {count}.")
    return layer(
        "concatenate" if count == 2 else f"operators.moving:concatenate {count}",
        _concatenate,
        _bind_concatenate,
        Joining(),
        [f"x{index}" for index in range(count)],
        lambda given: [(16, 256)] * count,
    )


CONCATENATE = concatenation(2)
PAD = layer("pad", _pad, _bind_pad, Padding())
