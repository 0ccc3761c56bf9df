"""Cheaper ways to round to bfloat16, which PyTorch's tensor expressions do after every step.

The two rewrites give a graph, and conditions on the parameters under which it is right. They need
a NaN to keep its payload, as on x86 and Arm: one that comes from a bfloat16, or from an invalid
operation, has nothing in its lower half, so it comes through rounding with no test.
"""

from samebits.compiler.expansions import bfloat16_from, rounded_to_upper_half, upper_half
from samebits.formula import F32, Value, bitcast, fma, is_nan
from samebits.formula.graph import Graph, steps_to, substitute
from samebits.formula.op import Op
from samebits.formula.types import INTEGERS, SMALL_FLOATS, U32
from samebits.formula.value import Level

_KEEP_PAYLOADS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MIN, Op.MAX, Op.RINT, Op.WHERE, Op.ABS)


def _is_widened(value: Value) -> bool:
    return value.op is Op.CAST and value.args[0].type.name == "bfloat16"


def before_rounding(value: Value) -> Value | None:
    """The float32 that `value` is, rounded to bfloat16 and widened again."""
    is_round_trip = _is_widened(value) and value.args[0].op is Op.CAST
    return value.args[0].args[0] if is_round_trip else None


def to_eight_bits(value: Value) -> Value:
    """That round trip, but for the sign of zero, denormals, and sizes past 2^100.

    The product ends in a bfloat16's last place, and is even at a tie, so the first sum rounds.
    """
    return fma(value, -65536, fma(value, 65536, value))


def is_moderate(scale: Value) -> Value:
    return (scale > 2.0**-60) & (scale < 2.0**60)


def with_rough_quotients(graph: Graph) -> tuple[Graph, list[Value]]:
    """For one that becomes a code, where it does not matter how a denormal is rounded.

    Two numbers of 8 bits have a quotient that is at least 2^-17 of itself from any tie. So the
    product with the inverse rounds the same way, and ties need no rule.
    """
    changes, conditions = dict[Value, Value](), []
    for step in graph.steps:
        if step.op is not Op.RINT and not (step.op is Op.CAST and step.type in SMALL_FLOATS):
            continue
        (rounded,) = step.args
        shifted = before_rounding(rounded)
        if step.op is Op.RINT and shifted is not None and shifted.op is Op.ADD:
            rounded = shifted.args[0]
        exact = before_rounding(rounded)
        if exact is not None and exact.op is Op.DIV and all(map(_is_widened, exact.args)):
            x, scale = exact.args
            if scale.level < x.level == Level.ELEMENT:
                rough = upper_half(bitcast(x * (1 / scale), U32) + 0x8000)
                changes[step] = substitute([step], {rounded: rough})[0]
                conditions.append(is_moderate(scale))
    return Graph(substitute(graph.outputs, changes)), conditions


def without_nan_tests(graph: Graph) -> tuple[Graph, list[Value]]:
    changes, conditions = dict[Value, Value](), list[Value]()
    for step in graph.steps:
        if step.op is not Op.CAST or step.type.name != "bfloat16" or step.level < Level.ELEMENT:
            continue
        sources = [own for own in steps_to(step.args, _is_source) if _is_source(own)]
        if all(map(_has_short_nans, sources)):
            parameters = (own for own in sources if own.level < Level.ELEMENT and own.type == F32)
            conditions += (~is_nan(own) for own in parameters)
            bits = rounded_to_upper_half(substitute(step.args, changes)[0])
            changes[step] = bfloat16_from(bits)
            widened = (own for own in graph.steps if own.op is Op.CAST and own.args[0] is step)
            changes |= dict.fromkeys(widened, upper_half(bits))
    return Graph(substitute(graph.outputs, changes)), conditions


def _is_source(value: Value) -> bool:
    return value.level < Level.ELEMENT or value.type != F32 or value.op not in _KEEP_PAYLOADS


def _has_short_nans(source: Value) -> bool:
    """Or none at all, as a condition may see to."""
    if source.level < Level.ELEMENT or source.type != F32:
        return True
    origin = source.args[0] if source.op is Op.CAST else source
    if origin.type in SMALL_FLOATS:  # from a float16 of one byte, unless it was only rounded
        return origin.op is not Op.CAST or origin.type.name.startswith(("float4", "float6"))
    return origin.type in INTEGERS or origin.type.name == "bfloat16"
