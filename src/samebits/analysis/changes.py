"""Single changes to a graph, of the kinds that set one implementation apart from another."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from samebits.formula import (
    F16,
    F32,
    F64,
    Value,
    cast,
    copysign,
    equal,
    floor,
    fma,
    rint,
    round_away,
    trunc,
    where,
)
from samebits.formula.graph import Graph, substitute, without_shortcuts
from samebits.formula.types import Type, bfloat16
from samebits.formula.value import Level, node

Rewrite = Callable[[Value], Value | None]


class Change(NamedTuple):
    kind: str
    description: str
    graph: Graph


def _ties(direction: Callable[[Value], Value | float]) -> Callable[[Value], Value]:
    return lambda v: where(equal(abs(v - trunc(v)), 0.5), v + direction(v), rint(v))


_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round ties to even": rint,
    "round ties away from zero": round_away,
    "round ties up": _ties(lambda v: 0.5),
    "round ties down": _ties(lambda v: -0.5),
    "round ties toward zero": _ties(lambda v: copysign(0.5, -v)),
    "add a half and round down": lambda v: floor(v + 0.5),
    "truncate": trunc,
    "round down": floor,
}


def single_changes(graph: Graph) -> Iterator[Change]:
    """Each applies at one step on the elements. None of them leaves the graph as it was."""
    graph = without_shortcuts(graph)
    steps = [step for step in graph.steps if step.level == Level.ELEMENT]
    for kind, description, rewrite in _rewrites():
        for step in steps:
            changed = rewrite(step)
            if changed is not None and changed is not step:
                yield Change(kind, description, Graph(substitute(graph.outputs, {step: changed})))


def _rewrites() -> Iterator[tuple[str, str, Rewrite]]:
    for description, rounding in _ROUNDINGS.items():
        yield "tie rule", description, _rounding_by(rounding)
    yield "reciprocal", "divide by the scale, instead of multiplying by its reciprocal", _divide
    yield "reciprocal", "multiply by the reciprocal of the scale, instead of dividing", _multiply
    yield "place of the zero point", "add the zero point before rounding", _add_before
    yield "place of the zero point", "add the zero point after rounding", _add_after
    yield "precision", "fuse a multiply and an add", _fuse
    yield "precision", "round a product before adding to it", _unfused
    for type in (F64, F32, F16, bfloat16()):
        yield "precision", f"compute in {type}", _rounding_in(type)


def _is_rounding(step: Value) -> bool:
    return step.op in ("rint", "round_away", "floor", "trunc")


def _unrounded(step: Value) -> Value:
    """What a rounding step rounds, without the half that was added for a floor."""
    (operand,) = step.args
    plus_half = (
        operand.op == "add" and operand.args[1].op == "constant" and operand.args[1].number == 0.5
    )
    return operand.args[0] if step.op == "floor" and plus_half else operand


def _rounding_by(rounding: Callable[[Value], Value]) -> Rewrite:
    return lambda step: rounding(_unrounded(step)) if _is_rounding(step) else None


def _divide(step: Value) -> Value | None:
    if step.op != "mul":
        return None
    x, factor = step.args
    while factor.op in ("cast", "flush", "where"):
        factor = factor.args[factor.op == "where"]
    if factor.op != "div" or factor.level == Level.ELEMENT:
        return None
    return x / cast(factor.args[1] / factor.args[0], x.type)


def _multiply(step: Value) -> Value | None:
    return step.args[0] * (1 / step.args[1]) if step.op == "div" else None


def _add_before(step: Value) -> Value | None:
    if step.op != "add" or not _is_rounding(step.args[0]) or step.args[1].level == Level.ELEMENT:
        return None
    rounded, zero_point = step.args
    return node(rounded.op, rounded.type, rounded.args[0] + zero_point)


def _add_after(step: Value) -> Value | None:
    if not _is_rounding(step):
        return None
    shifted = _unfused(_unrounded(step))
    if shifted.op != "add" or shifted.args[1].level == Level.ELEMENT:
        return None
    return substitute([step], {_unrounded(step): shifted.args[0]})[0] + shifted.args[1]


def _fuse(step: Value) -> Value | None:
    if step.op != "add" or step.args[0].op != "mul" or step.type != F32:
        return None
    return fma(step.args[0].args[0], step.args[0].args[1], step.args[1])


def _unfused(step: Value) -> Value:
    return step.args[0] * step.args[1] + step.args[2] if step.op == "fma" else step


def _rounding_in(type: Type) -> Rewrite:
    def rewrite(step: Value) -> Value | None:
        if not _is_rounding(step) or step.type == type:
            return None
        return cast(
            node(step.op, F64 if type == F64 else F32, _computed_in(type, step.args[0])), step.type
        )

    return rewrite


def _computed_in(type: Type, value: Value) -> Value:
    """The arithmetic that leads to `value`, with every operand and result rounded to `type`."""
    wide = F64 if type == F64 else F32
    value = _unfused(value)
    if value.op in ("add", "sub", "mul", "div", "min", "max"):
        value = node(value.op, wide, *(_computed_in(type, arg) for arg in value.args))
    return cast(cast(value, type), wide)
