"""Generated code that reads a call's operands: their addresses, and a key for all else."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from samebits.compiler.cpu.launcher import address_of_operand
from samebits.compiler.cpu.python import HEADER, Python
from samebits.compiler.cpu.records import MAX_BUFFERS
from samebits.compiler.cuda.memory import WIDEST_ACCESS
from samebits.compiler.ir import Reg, Variable

# For a library's type of array: a function that gives its address, then those that describe it.
READERS: dict[type, tuple[Callable[[Any], Any], ...]] = {}

# The fields of NumPy's array and dtype, in bytes from the end of the object's header.
RANK, SHAPE, STRIDES, DTYPE = 8, 16, 24, 40
_SCALAR_TYPE, _BYTE_ORDER = 0, 10
_ROOM, _MOST_AXES = 1024, 64


class Key:
    """A tuple of objects. The last is bytes, for the words that describe the operands."""

    def __init__(self, python: Python) -> None:
        self._python, code = python, python.code
        self.operands, self.buffers, self._numbers = (
            code.stack("ptr", MAX_BUFFERS) for _ in range(3)
        )
        self._parts, self._words = code.stack("ptr", _ROOM), code.stack("i64", _ROOM)
        self.count, self._used_parts, self._used_words = (
            Variable(code.literal(0)) for _ in range(3)
        )
        self.is_whole = Variable(code.literal("true", "i1"))

    def add(self, part: Reg) -> None:
        """Takes over the reference. Null stands for an exception."""
        self._require(part.differs("null") & (self._used_parts.get() < _ROOM - 1))
        for is_whole in part.code.branches(self.is_whole.get()):
            if is_whole:
                _append(self._parts, self._used_parts, part)
            else:
                self._python.release(part)

    def add_operands(self, operands: Reg) -> None:
        python, code = self._python, operands.code
        for operand in python.items(operands):
            has_room = self._used_words.get() < _ROOM - 3 - 2 * _MOST_AXES
            self._require(has_room & (self.count.get() < MAX_BUFFERS // 2))
            with code.when(self.is_whole.get()):
                self.buffers.at(self.count.get(), "ptr").store(self._read(operand))
                _append(self.operands, self.count, operand)

    def finished(self) -> Reg:
        """The tuple. If there is none, the function returns None."""
        python, code = self._python, self._python.code
        size = self._used_words.get() * 8
        self.add(python.call("PyBytes_FromStringAndSize", self._words, size))
        key = python.call("PyTuple_New", self._used_parts.get())
        python.return_if_failed(key)
        with code.range(0, self._used_parts.get()) as index:
            python.set_item(key, index, self._parts.word(index, "ptr"))
        with code.when(~self.is_whole.get()):
            python.call("PyErr_Clear")
            python.finish(python.held(python.constant(None)), key)
        return key

    def _require(self, condition: Reg) -> None:
        self.is_whole.set(self.is_whole.get() & condition)

    def _note(self, word: Reg) -> None:
        _append(self._words, self._used_words, word)

    def _read(self, operand: Reg) -> Reg:
        python, code, address = self._python, operand.code, Variable(operand)
        self._note(python.type_of(operand))
        is_array = python.is_exactly(operand, np.ndarray)
        is_number = python.is_exactly(operand, float) | python.is_exactly(operand, int)
        for is_known in code.branches(is_array | is_number):
            if is_known:
                slot = self._numbers.at(self.count.get(), "i64")
                address.set(address_of_operand(python, operand, is_number, slot))
            else:
                address.set(self._read_by_calls(operand))
        with code.when(is_array):
            for word in _layout(operand):
                self._note(word)
        return address.get()

    def _read_by_calls(self, array: Reg) -> Reg:
        python, code = self._python, array.code
        readers, address = _readers(python, array), Variable(code.literal("null", "ptr"))
        self._require(readers.differs("null"))
        with code.when(self.is_whole.get()):
            address.set(address_of_array(python, array))
            self._require(python.call("PyErr_Occurred").equals("null"))
            # A GPU's kernel depends on the alignment, and some arrays have no memory.
            bits = address.get().to("ptrtoint", "i64")
            self._note(bits.equals(0).choose(code.literal(-1), bits & WIDEST_ACCESS - 1))
            with code.range(1, python.length(readers)) as index, code.when(self.is_whole.get()):
                self.add(python.call("PyObject_CallOneArg", python.item(readers, index), array))
        return address.get()


def _append(items: Reg, used: Variable, item: Reg) -> None:
    items.at(used.get(), "i64").store(item)
    used.set(used.get() + 1)


def _readers(python: Python, array: Reg) -> Reg:
    kind = python.type_of(array).to("inttoptr", "ptr")
    return python.call("PyDict_GetItem", python.constant(READERS), kind)


def address_of_array(python: Python, array: Reg) -> Reg:
    address = Variable(array.at(HEADER).load("ptr"))
    with array.code.when(~python.is_exactly(array, np.ndarray)):
        number = python.call("PyObject_CallOneArg", python.item(_readers(python, array), 0), array)
        with array.code.when(number.differs("null")):
            address.set(python.address(number))
            python.release(number)
    return address.get()


def _layout(array: Reg) -> Iterator[Reg]:
    dtype, shape, strides = (array.at(HEADER + at).load("ptr") for at in (DTYPE, SHAPE, STRIDES))
    rank = array.at(HEADER + RANK).load("i32").to("zext", "i64")
    yield dtype.at(HEADER + _SCALAR_TYPE).load("i64")
    yield rank << 8 | dtype.at(HEADER + _BYTE_ORDER).load("i8").to("zext", "i64")
    with array.code.range(0, rank) as axis:
        yield from (shape.word(axis), strides.word(axis))
