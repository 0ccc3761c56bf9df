"""A repeated call on NumPy arrays, as generated code, since Python would take most of its time.

`repeat` has the arguments of `dispatch.call`. It gives the results if such a call was prepared, or
else the key to prepare it under, or None if an operand is not a plain array or number.
"""

import ctypes
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from samebits.arrays import numpy as numpy_adapter
from samebits.arrays.buffers import POOLED_FROM_BYTES
from samebits.arrays.cache import CALLS, remember
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.launcher import MAX_NUMBERS, address_of_operand
from samebits.compiler.cpu.python import HEADER, Python
from samebits.compiler.cpu.records import MAX_BUFFERS
from samebits.compiler.ir import Function, Reg, Variable
from samebits.operators.request import Request

_WORTH_COMPILING = 16  # calls
_KEY_WORDS = 512
_NEW_FROM_DESCR = 94  # in the table of NumPy's C API
# The fields of NumPy's array and dtype, in bytes from the end of the object's header.
_RANK, _SHAPE, _STRIDES, _DTYPE = 8, 16, 24, 40
_SCALAR_TYPE, _BYTE_ORDER = 0, 10

_calls = itertools.count()
_NAMES = ("_form", "_values")
_unread = bytes(POOLED_FROM_BYTES)


def _counting(*arguments: object) -> None:
    global repeat
    if next(_calls) == _WORTH_COMPILING:
        repeat = jit().builtin(_repeat_ir())


repeat: Callable[..., list[Any] | tuple[Hashable, ...] | None] = _counting


def prepare(key: Hashable, request: Request, operands: Sequence[Any]) -> None:
    if any(numpy_adapter.host_operand(request, i, o) is not o for i, o in enumerate(operands)):
        return
    call = numpy_adapter.prepare(request, operands)
    # A small result is made in the image of an array, and any other by a function.
    makers = (
        np.ndarray(spec.shape, spec.type, _unread, 0, spec.strides)
        if spec.nbytes < POOLED_FROM_BYTES
        else allocate
        for spec, allocate in zip(call.results, call.allocators, strict=True)
    )
    remember(key, (call.program.address, tuple(makers), call.fail, call))


def _repeat_ir() -> Function:
    code = Function("repeat", "ptr", "ptr", "ptr", "i64")
    python, arguments = Python(code), code.args[1]
    operator, dialect, tensors, grids, attributes, numbers = (
        arguments.word(index, "ptr") for index in range(6)
    )
    operands, count = _Operands(python), python.length(grids)
    key = python.call("PyTuple_New", count + 4)
    python.return_if_failed(key)
    for place, item in enumerate((operator, dialect, attributes)):
        python.set_item(key, place, python.held(item))
    for tensor in python.items(tensors):
        with code.when(~python.is_exactly(tensor, np.ndarray)):
            operands.are_plain.set(code.literal("false", "i1"))
        operands.include(tensor)
    with code.range(0, count) as index:
        form, values = (python.attribute(python.item(grids, index), name) for name in _NAMES)
        python.return_if_failed(values, key)
        python.set_item(key, index + 4, form)
        for value in python.items(values):
            operands.include(value)
        python.release(values)
    for number in python.items(numbers):
        operands.include(number)
    with code.when(~operands.are_plain.get()):
        python.finish(python.held(python.constant(None)), key)
    layouts = python.call("PyBytes_FromStringAndSize", operands.words, operands.used.get() * 8)
    python.return_if_failed(layouts, key)
    python.set_item(key, 3, layouts)

    entry = python.call("PyObject_GetItem", python.constant(CALLS), key)
    with code.when(entry.equals("null")):
        python.call("PyErr_Clear")
        code.finish(key)
    python.release(key)
    _run(python, entry, operands)
    return code


def _run(python: Python, entry: Reg, operands: "_Operands") -> None:
    code, (address, makers, fail) = python.code, (python.item(entry, i) for i in range(3))
    results = python.call("PyList_New", python.length(makers))
    python.return_if_failed(results, entry)
    with code.range(0, python.length(makers)) as index:
        maker, result = python.item(makers, index), Variable(code.literal("null", "ptr"))
        for is_image in code.branches(python.is_exactly(maker, np.ndarray)):
            result.set(
                _like(python, maker) if is_image else python.call("PyObject_CallNoArgs", maker)
            )
        python.return_if_failed(result.get(), results, entry)
        data = result.get().at(HEADER).load("ptr")
        operands.buffers.at(operands.count.get() + index, "ptr").store(data)
        python.call("PyList_SetItem", results, index, result.get())
    program = python.call("PyLong_AsLongLong", address).to("inttoptr", "ptr")
    run = code.pointer(jit().address("run_from_python"))
    failed = code.call("i64", run, program, operands.buffers, "i64 0")
    with code.when(failed.differs(0)):
        checks = python.call("PyLong_FromLongLong", failed)
        python.finish(python.call("PyObject_CallOneArg", fail, checks), checks, results, entry)
    python.finish(results, entry)


def _like(python: Python, image: Reg) -> Reg:
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    read = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    table = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    dtype, shape, strides = (image.at(HEADER + at).load("ptr") for at in (_DTYPE, _SHAPE, _STRIDES))
    layout = (python.held(dtype), image.at(HEADER + _RANK).load("i32"), shape, strides)
    new, kind = python.code.pointer(table[_NEW_FROM_DESCR]), python.constant(np.ndarray)
    return python.code.call("ptr", new, kind, *layout, "ptr null", "i32 0", "ptr null")


class _Operands:
    """Collects each operand's address, and words that tell its type, shape and strides."""

    def __init__(self, python: Python) -> None:
        self.python, code = python, python.code
        self.buffers, self.numbers = code.stack("ptr", MAX_BUFFERS), code.stack("i64", MAX_NUMBERS)
        self.words = code.stack("i64", _KEY_WORDS)
        self.count, self.used = Variable(code.literal(0)), Variable(code.literal(0))
        self.are_plain = Variable(code.literal("true", "i1"))

    def include(self, operand: Reg) -> None:
        python, code, index = self.python, self.python.code, self.count.get()
        is_array = python.is_exactly(operand, np.ndarray)
        is_known = is_array | python.is_exactly(operand, float) | python.is_exactly(operand, int)
        has_room = self.used.get() < _KEY_WORDS - 3 - 2 * 64  # NumPy allows 64 axes
        self.are_plain.set(self.are_plain.get() & is_known & has_room)
        with code.when(self.are_plain.get()):
            slot, is_number = self.numbers.at(index, "i64"), code.literal("true", "i1")
            self.buffers.at(index, "ptr").store(
                address_of_operand(python, operand, is_number, slot)
            )
            self.count.set(index + 1)
            for of_array in code.branches(is_array):
                for word in _layout(operand) if of_array else [python.type_of(operand)]:
                    self.words.at(self.used.get(), "i64").store(word)
                    self.used.set(self.used.get() + 1)


def _layout(array: Reg) -> Iterator[Reg]:
    dtype, shape, strides = (array.at(HEADER + at).load("ptr") for at in (_DTYPE, _SHAPE, _STRIDES))
    rank = array.at(HEADER + _RANK).load("i32").to("zext", "i64")
    yield dtype.at(HEADER + _SCALAR_TYPE).load("i64")
    yield rank << 8 | dtype.at(HEADER + _BYTE_ORDER).load("i8").to("zext", "i64")
    with array.code.range(0, rank) as axis:
        yield from (shape.word(axis), strides.word(axis))
