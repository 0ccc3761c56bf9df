"""Single changes to a graph, of the kinds that set one implementation apart from another."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from samebits.analysis.roundings import ADDING_A_HALF, RULES, rounding_at
from samebits.dialects.fixed_point import shift_ties_up
from samebits.formats import Int
from samebits.formula import F16, F32, F64, FLOATS, Value, bitcast, cast, equal, fma, i64, where
from samebits.formula.graph import Graph, steps_to, substitute, without_shortcuts
from samebits.formula.op import Op
from samebits.formula.types import I32, SMALL_FLOATS, Type, bfloat16
from samebits.formula.value import Level, node

_EARLY, _ON_PARAMETERS = ", before the last shift", ", in a step on the parameters"
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.MIN, Op.MAX)

Rewrite = tuple[str, str, Callable[[Value], Value | None]]  # with its kind and description


class Change(NamedTuple):
    kind: str
    description: str
    graph: Graph


def single_changes(graph: Graph, further: Iterable[Rewrite] = ()) -> Iterator[Change]:
    """Each applies at one step. None of them leaves the graph as it was."""
    graph = Graph(without_shortcuts(graph).outputs)
    rewrites = (*_rewrites(graph), *further)
    # Fixed point rounds several times.
    early = set(steps_to(step.args[0] for step in graph.steps if step.op is Op.SHR))
    places: dict[str, list[Value]] = {"": [], _EARLY: [], _ON_PARAMETERS: []}
    for step in graph.steps:
        note = _ON_PARAMETERS if step.level < Level.ELEMENT else _EARLY * (step in early)
        places[note].append(step)
    for note, steps in places.items():
        for kind, description, rewrite in rewrites:
            for step in steps:
                changed = rewrite(step)
                if changed is not None and changed is not step:
                    outputs = substitute(graph.outputs, {step: changed})
                    yield Change(kind, description + note, Graph(outputs))


def _rewrites(graph: Graph) -> Iterator[Rewrite]:
    yield "saturation", "wrap around instead of saturating", partial(_wrapped, None)
    yield "saturation", "wrap around above the highest code", partial(_wrapped, Op.MAX)
    yield "saturation", "wrap around below the lowest code", partial(_wrapped, Op.MIN)
    yield "saturation", "do not saturate", lambda step: _clamped(step)[0]
    yield "tie rule", "round once instead of twice, with ties up", _rounded_once
    yield "tie rule", "round ties toward zero", partial(_off_float_ties, 1)
    yield "tie rule", "round ties away from zero", partial(_off_float_ties, 0)
    for rule in RULES:
        yield "tie rule", rule, partial(_rounded_by, rule)
    yield "reciprocal", "divide by the scale, instead of multiplying by its reciprocal", _divide
    yield "reciprocal", "multiply by the reciprocal of the scale, instead of dividing", _multiply
    yield "place of the zero point", "add the zero point before rounding", _add_before
    yield "place of the zero point", "add the zero point after rounding", _add_after
    yield "place of the zero point", "scale the code and the zero point apart", _distributed
    yield "precision", "fuse a multiply and an add", _fuse
    yield "precision", "round a product before adding to it", _unfused
    ends = {_uncast(output) for output in graph.outputs}
    for type in (F64, F32, F16, bfloat16()):
        yield "precision", f"compute in {type}", partial(_in_type, type, ends)


def _uncast(value: Value) -> Value:
    while value.op in (Op.CAST, Op.FLUSH, Op.WHERE, Op.REPEAT):
        value = value.args[value.op is Op.WHERE]
    return value


def _clamped(step: Value) -> tuple[Value | None, list[int]]:
    """What a step holds between two fixed codes, and those."""
    if step.op is Op.MIN and step.args[0].op is Op.MAX:
        value, *ends = *step.args[0].args, step.args[1]
        if step.level == Level.ELEMENT and all(end.op is Op.CONSTANT for end in ends):
            return value, [int(end.number) for end in ends]
    return None, []


def _wrapped(kept: Op | None, step: Value) -> Value | None:
    value, ends = _clamped(step)
    if value is None:
        return None
    if kept:
        value = node(kept, value.type, value, cast(ends[kept is Op.MIN], value.type))
    bits = Int(*ends).bits
    lowest = -(1 << (bits - 1)) if ends[0] < 0 else 0
    return cast(((i64(value) - lowest) & ((1 << min(bits, 63)) - 1)) + lowest, step.type)


def _rounded_by(rule: str, step: Value) -> Value | None:
    own = rounding_at(step)
    if own is None or own.rule == rule:
        return None
    # A shift of a parameter only picks bits, and adding a half to an integer is exact.
    if own.bits is not None and (step.level < Level.ELEMENT or rule == ADDING_A_HALF):
        return None
    return cast(RULES[rule](own.position), step.type)


def _off_float_ties(inward: int, step: Value) -> Value | None:
    """The last bit of a tie between float codes is 0, so this moves nothing else across one."""
    if step.op is not Op.CAST or step.type not in SMALL_FLOATS or step.level < Level.ELEMENT:
        return None
    bits = bitcast(step.args[0], I32)
    moved = where(equal(step.args[0], 0), bits, bits - inward | 1)
    return cast(bitcast(moved, F32), step.type)


def _rounded_once(step: Value) -> Value | None:
    last = rounding_at(step)
    first = last and rounding_at(last.operand)
    if not first or not last or first.bits is None or last.bits is None:
        return None
    return shift_ties_up(first.operand, first.bits + last.bits)


def _divide(step: Value) -> Value | None:
    if step.op is not Op.MUL:
        return None
    x, factor = step.args[0], _uncast(step.args[1])
    if factor.op is not Op.DIV or factor.level == Level.ELEMENT:
        return None
    return x / cast(factor.args[1] / factor.args[0], x.type)


def _multiply(step: Value) -> Value | None:
    is_quotient = step.op is Op.DIV and step.args[0].op is not Op.CONSTANT
    return step.args[0] * (1 / step.args[1]) if is_quotient else None


def _is_offset(step: Value, op: Op = Op.ADD) -> bool:
    return step.op == op and step.type in FLOATS and step.args[1].level < step.level


def _add_before(step: Value) -> Value | None:
    own = rounding_at(step.args[0]) if _is_offset(step) else None
    return RULES[own.rule](own.operand + step.args[1]) if own else None


def _add_after(step: Value) -> Value | None:
    own = rounding_at(step)
    if own is None or not _is_offset(shifted := _unfused(own.operand)):
        return None
    return RULES[own.rule](shifted.args[0]) + shifted.args[1]


def _distributed(step: Value) -> Value | None:
    if step.op is not Op.MUL or not _is_offset(step.args[0], Op.SUB):
        return None
    (code, zero_point), scale = step.args[0].args, step.args[1]
    return code * scale - zero_point * scale


def _fuse(step: Value) -> Value | None:
    if step.op is not Op.ADD or step.args[0].op is not Op.MUL or step.type != F32:
        return None
    return fma(step.args[0].args[0], step.args[0].args[1], step.args[1])


def _unfused(step: Value) -> Value:
    return step.args[0] * step.args[1] + step.args[2] if step.op is Op.FMA else step


def _in_type(type: Type, ends: set[Value], step: Value) -> Value | None:
    """The arithmetic that leads to a rounding or a result, with every number rounded to `type`."""
    own = rounding_at(step)
    end = own.operand if own else step
    if (
        end.type == type
        or end.type not in FLOATS
        or not (own or (step in ends and end.op in _ARITHMETIC))
    ):
        return None
    wide, new = F64 if type == F64 else F32, dict[Value, Value]()
    for value in steps_to([end], stop=lambda value: value.op not in _ARITHMETIC):
        result = value
        if value.op is Op.FMA:
            a, b, c = (new[arg] for arg in value.args)
            result = cast(cast(a * b, type), wide) + c
        elif value.op in _ARITHMETIC:
            result = node(value.op, wide, *(new[arg] for arg in value.args))
        new[value] = cast(cast(result, type), wide)
    return cast(RULES[own.rule](new[end]) if own else new[end], step.type)
