"""A repeated call is generated code, since Python would take most of its time.

`repeat` has the arguments of `dispatch.call`, with any hashable `mode` in the place of `out`. It
gives the results if such a call was prepared, or else the key to remember it under, or None if it
cannot read an operand. What is remembered is a `Prepared`, or a function of the operands.
"""

import itertools
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from samebits.arrays.cache import remember
from samebits.arrays.repeat_code import Prepared, repeat_ir
from samebits.compiler.cpu.jit import jit
from samebits.operators.request import Request

Entry = Prepared | Callable[..., list[Any]]
_WORTH_COMPILING = 16  # calls
_calls = itertools.count()


@cache
def start() -> None:
    global repeat
    repeat = jit().builtin(repeat_ir())


def _counting(*arguments: object) -> None:
    if next(_calls) == _WORTH_COMPILING:
        start()


repeat: Callable[..., list[Any] | tuple[Hashable, ...] | None] = _counting


def run(
    prepare: Callable[..., Entry], request: Request, operands: tuple[Any, ...], mode: Hashable
) -> list[Any] | None:
    """`prepare(request, operands, mode)` is called the first time."""
    while isinstance(found := repeat(prepare, request, operands, (), None, (), mode), tuple):
        remember(found, prepare(request, operands, mode))
    return found
