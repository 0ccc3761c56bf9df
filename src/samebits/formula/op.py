"""The primitives that every graph is made of. `compiler/reference.py` says what each means."""

from enum import Enum, auto

import numpy as np

from samebits.formula.types import Type


class Op(Enum):
    INPUT, CONSTANT = auto(), auto()
    ADD, SUB, MUL, DIV, FMA, SQRT = auto(), auto(), auto(), auto(), auto(), auto()
    NEG, ABS, COPYSIGN, MIN, MAX = auto(), auto(), auto(), auto(), auto()
    RINT, ROUND_AWAY, FLOOR, TRUNC, FLUSH = auto(), auto(), auto(), auto(), auto()
    LT, LE, EQ = auto(), auto(), auto()
    AND, OR, XOR, SHL, SHR = auto(), auto(), auto(), auto(), auto()
    CAST, TO_INTEGER, BITCAST, REPEAT = auto(), auto(), auto(), auto()
    WHERE, BRANCH, SHORTCUT, LOOKUP = auto(), auto(), auto(), auto()
    LOWEST, HIGHEST, TOTAL, SUM = auto(), auto(), auto(), auto()
    # Those of `loops.py`, which only the block nest runs.
    INDEX, LOOP, CARRIED, FINAL, TRAIL = auto(), auto(), auto(), auto(), auto()
    TABLE, AT, FIELD, RECORD, ROW_SUM = auto(), auto(), auto(), auto(), auto()
    TO_NEAREST, NARROW = auto(), auto()  # only shortcuts and the compiler's rewrites have these

    def __str__(self) -> str:
        return self.name.lower()


REDUCTIONS = {Op.LOWEST: float("inf"), Op.HIGHEST: float("-inf"), Op.TOTAL: 0.0, Op.SUM: 0.0}


def of_nothing(reduction: Op, type: Type) -> float:
    """A reduction's result for no elements."""
    if type.kind not in "iu":
        return REDUCTIONS[reduction]
    return int(min(max(REDUCTIONS[reduction], np.iinfo(type).min), np.iinfo(type).max))
