"""The usual call of a model as generated code. Python would take longer than a small model."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from samebits.arrays.call_key import DTYPE, RANK, SHAPE, STRIDES
from samebits.arrays.repeat_code import like
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.pool import PoolState
from samebits.compiler.cpu.python import HEADER, Python
from samebits.compiler.cpu.records import MAX_BUFFERS
from samebits.compiler.ir import Function, Reg
from samebits.formula.types import Array


class Ready(NamedTuple):
    """One chain from one array to the outputs. The arrays here only show types and layouts."""

    program: int
    threads: int
    input: Array
    names: tuple[str, ...]
    outputs: tuple[Array, ...]
    name: str  # of the input
    owner: object  # of the program's memory


@cache
def caller() -> Callable[[Ready, object], dict[str, Array] | None]:
    """A function that gives None if the input is not like the one expected, or if a check fails."""
    code = Function("call_model", "ptr", "ptr", "ptr", "i64")
    python, (ready, x) = Python(code), (code.args[1].word(index, "ptr") for index in (0, 1))
    program, threads, expected, names, outputs = (python.item(ready, index) for index in range(5))

    def decline_if(condition: Reg, *held: Reg) -> None:
        with code.when(condition):
            python.finish(python.held(python.constant(None)), *held)

    def field(array: Reg, offset: int, type: str = "ptr") -> Reg:
        return array.at(HEADER + offset).load(type)

    decline_if(~python.is_exactly(x, np.ndarray))
    wanted = code.pointer(ctypes.addressof(jit().pool) + PoolState.threads.offset).load("i64")
    decline_if(python.call("PyLong_AsLongLong", threads).differs(wanted))
    for offset, type in ((DTYPE, "ptr"), (RANK, "i32")):
        decline_if(field(x, offset, type).differs(field(expected, offset, type)))
    with code.range(0, field(x, RANK, "i32").to("zext", "i64")) as axis:
        length, stride, own_length, own_stride = (
            field(array, offset).word(axis)
            for array in (expected, x)
            for offset in (SHAPE, STRIDES)
        )
        decline_if(own_length.differs(length) | (own_stride.differs(stride) & (length > 1)))

    buffers, results = code.stack("ptr", MAX_BUFFERS), python.call("PyDict_New")
    python.return_if_failed(results)
    buffers.store(field(x, 0))
    with code.range(0, python.length(names)) as index:
        result = like(python, python.item(outputs, index))
        python.return_if_failed(result, results)
        buffers.at(index + 1, "ptr").store(field(result, 0))
        failed = python.call("PyDict_SetItem", results, python.item(names, index), result)
        python.release(result)
        with code.when(failed.differs(0)):
            python.finish(code.literal("null", "ptr"), results)
    run = code.pointer(jit().address("run_from_python"))
    decline_if(code.call("i64", run, python.address(program), buffers, "i64 0").differs(0), results)
    code.finish(results)
    return jit().builtin(code)
