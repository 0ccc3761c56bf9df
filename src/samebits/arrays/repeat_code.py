"""The code of `repeating.repeat`: it makes a call's key, allocates the results and launches."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samebits.arrays.cache import CALLS
from samebits.arrays.call_key import DTYPE, RANK, SHAPE, STRIDES, Key, address_of_array
from samebits.compiler.cpu.python import HEADER, Python
from samebits.compiler.ir import Function, Reg, Variable

_NEW_FROM_DESCR = 94  # in the table of NumPy's C API


class Prepared(NamedTuple):
    run: int  # the address of (program, buffers, context) -> what failed
    program: int
    context: Callable[[], int]  # gives the threads to use, or the GPU's stream
    # For each buffer after the operands: a function that allocates it, a NumPy array in whose image
    # it is made, or the index of the operand that it overwrites.
    makers: tuple[Any, ...]
    results: int  # how many of those are given back
    fail: Callable[[int], object]  # raises
    owner: object  # of the program's memory


def repeat_ir() -> Function:
    code = Function("repeat", "ptr", "ptr", "ptr", "i64")
    python, arguments = Python(code), code.args[1]
    operator, dialect, tensors, grids, attributes, numbers, mode = (
        arguments.word(index, "ptr") for index in range(7)
    )
    key = Key(python)
    for part in (operator, dialect, attributes, mode):
        key.add(python.held(part))
    key.add_operands(tensors)
    for grid in python.items(grids):
        key.add(python.attribute(grid, "_form"))
        with code.when(key.is_whole.get()):
            values = python.attribute(grid, "_values")
            python.return_if_failed(values)
            key.add_operands(values)
            python.release(values)
    key.add_operands(numbers)
    whole = key.finished()

    entry = python.call("PyObject_GetItem", python.constant(CALLS), whole)
    with code.when(entry.equals("null")):
        python.call("PyErr_Clear")
        code.finish(whole)
    python.release(whole)
    with code.when(~python.is_exactly(entry, Prepared)):
        given = (key.operands, key.count.get(), code.literal("null", "ptr"))
        python.finish(python.call("PyObject_Vectorcall", entry, *given), entry)
    _run(python, entry, key)
    return code


def _run(python: Python, entry: Reg, key: Key) -> None:
    code = python.code
    run, program, context, makers, kept, fail = (python.item(entry, i) for i in range(6))
    count = python.length(makers)
    results = python.call("PyList_New", count)
    python.return_if_failed(results, entry)
    with code.range(0, count) as index:
        result = _made(python, python.item(makers, index), key.operands)
        python.return_if_failed(result, results, entry)
        python.call("PyList_SetItem", results, index, result)
        key.buffers.at(key.count.get() + index, "ptr").store(address_of_array(python, result))
    where = python.call("PyObject_CallNoArgs", context)
    python.return_if_failed(where, results, entry)
    arguments = (python.address(program), key.buffers, python.address(where).to("ptrtoint", "i64"))
    failed = code.call("i64", python.address(run), *arguments)
    python.release(where)
    with code.when(failed.differs(0)):
        checks = python.call("PyLong_FromLongLong", failed)
        python.finish(python.call("PyObject_CallOneArg", fail, checks), checks, results, entry)
    wanted = python.call("PyLong_AsLongLong", kept)
    with code.when(wanted < count):
        first = python.call("PyList_GetSlice", results, code.literal(0), wanted)
        python.finish(first, results, entry)
    python.finish(results, entry)


def _made(python: Python, maker: Reg, operands: Reg) -> Reg:
    code, result = python.code, Variable(maker)
    is_image, is_index = python.is_exactly(maker, np.ndarray), python.is_exactly(maker, int)
    with code.when(is_image):
        result.set(like(python, maker))
    with code.when(is_index):
        result.set(python.held(operands.word(python.call("PyLong_AsLongLong", maker), "ptr")))
    with code.when(~(is_image | is_index)):
        result.set(python.call("PyObject_CallNoArgs", maker))
    return result.get()


def like(python: Python, image: Reg) -> Reg:
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    read = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    table = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    dtype, shape, strides = (image.at(HEADER + at).load("ptr") for at in (DTYPE, SHAPE, STRIDES))
    layout = (python.held(dtype), image.at(HEADER + RANK).load("i32"), shape, strides)
    new, kind = python.code.pointer(table[_NEW_FROM_DESCR]), python.constant(np.ndarray)
    return python.code.call("ptr", new, kind, *layout, "ptr null", "i32 0", "ptr null")
