"""A costly function of one byte is worked out once for each of its 256 values."""

from samebits.formula.graph import Graph, substitute, usual_steps
from samebits.formula.op import REDUCTIONS, Op
from samebits.formula.primitives import cast
from samebits.formula.types import I32
from samebits.formula.value import Level, Value, argument, node

ENTRIES = 256
INDEX = argument("index", I32, Level.ELEMENT)
LOOKUP = 16  # what one costs


def tabulated(result: Value) -> tuple[Value, dict[str, Value]]:
    """The result with lookups in named tables, and each table's entry as a function of INDEX."""
    steps, keys = Graph((result,)).steps, dict[Value, Value]()
    for step in steps:
        sources = {keys.get(arg) for arg in step.args if arg.level > Level.UNIFORM}
        # Where the parameters may choose the byte itself, that is quicker than any table.
        passes = step.op is Op.BRANCH and not sources.isdisjoint(step.args)
        if len(sources) == 1 and (key := sources.pop()) is not None and step.op not in REDUCTIONS:
            keys |= {} if passes else {step: key}
        elif is_byte(step):
            keys[step] = step
    ends = [result, *(arg for step in steps if step not in keys for arg in step.args)]
    changes, tables = dict[Value, Value](), dict[str, Value]()
    for end in dict.fromkeys(_unwidened(end) for end in ends if end in keys):
        (entry,) = substitute([end], {keys[end]: cast(INDEX, keys[end].type)})
        if cost(entry) > LOOKUP:
            tables[name := f"table {len(tables)}"] = entry
            changes[end] = node(Op.LOOKUP, end.type, keys[end], label=name)
    return substitute([result], changes)[0], tables


def cost(value: Value) -> int:
    """In steps of 32 bits."""
    steps = (step for step in usual_steps([value]) if step.level == Level.ELEMENT)
    return sum(max(step.type.itemsize // 4, 1) for step in steps)


def is_byte(value: Value) -> bool:
    return value.level == Level.ELEMENT and value.type.kind in "iu" and value.type.itemsize == 1


def _unwidened(step: Value) -> Value:
    while step.op is Op.CAST and step.args[0].type.itemsize < step.type.itemsize:
        step = step.args[0]
    return step
