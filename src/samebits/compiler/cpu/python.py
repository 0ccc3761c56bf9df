"""CPython's C API, for generated code that holds the GIL."""

import sys
from collections.abc import Iterator

from samebits.compiler.ir import Function, Index, Reg

# Each function's result and parameters.
API = {
    "PyBytes_FromStringAndSize": "ptr(ptr, i64)",
    "PyDict_GetItem": "ptr(ptr, ptr)",
    "PyDict_New": "ptr()",
    "PyDict_SetItem": "i32(ptr, ptr, ptr)",
    "PyErr_Clear": "void()",
    "PyErr_Occurred": "ptr()",
    "PyEval_RestoreThread": "void(ptr)",
    "PyEval_SaveThread": "ptr()",
    "PyFloat_AsDouble": "double(ptr)",
    "PyList_GetSlice": "ptr(ptr, i64, i64)",
    "PyList_New": "ptr(i64)",
    "PyList_SetItem": "i32(ptr, i64, ptr)",
    "PyLong_AsLongLong": "i64(ptr)",
    "PyLong_AsVoidPtr": "ptr(ptr)",
    "PyLong_FromLongLong": "ptr(i64)",
    "PyMem_RawFree": "void(ptr)",
    "PyMem_RawMalloc": "ptr(i64)",
    "PyObject_CallNoArgs": "ptr(ptr)",
    "PyObject_CallOneArg": "ptr(ptr, ptr)",
    "PyObject_GetAttr": "ptr(ptr, ptr)",
    "PyObject_GetItem": "ptr(ptr, ptr)",
    "PyObject_Vectorcall": "ptr(ptr, ptr, i64, ptr)",
    "PyThread_acquire_lock": "i32(ptr, i32)",
    "PyThread_allocate_lock": "ptr()",
    "PyThread_get_stacksize": "i64()",
    "PyThread_release_lock": "void(ptr)",
    "PyThread_set_stacksize": "i32(i64)",
    "PyThread_start_new_thread": "i64(ptr, ptr)",
    "PyTuple_New": "ptr(i64)",
    "Py_DecRef": "void(ptr)",
    "Py_IncRef": "void(ptr)",
}
DECLARATIONS = "".join(f"declare {own.replace('(', f' @{name}(')}\n" for name, own in API.items())
# An object's header ends with its type. Next comes a tuple's length, or a NumPy array's data.
HEADER = object.__basicsize__
_constants: list[object] = []  # generated code holds their addresses


class Python:
    def __init__(self, code: Function) -> None:
        self.code = code

    def call(self, name: str, *arguments: Reg) -> Reg:
        return self.code.call(API[name].partition("(")[0], name, *arguments)

    def constant(self, value: object) -> Reg:
        _constants.append(value)
        return self.code.pointer(id(value))

    def type_of(self, value: Reg) -> Reg:
        return value.at(HEADER - 8).load("i64")

    def is_exactly(self, value: Reg, kind: type) -> Reg:
        return self.type_of(value).equals(id(kind))

    def address(self, number: Reg) -> Reg:
        return self.call("PyLong_AsVoidPtr", number)

    def attribute(self, value: Reg, name: str) -> Reg:
        return self.call("PyObject_GetAttr", value, self.constant(sys.intern(name)))

    def held(self, value: Reg) -> Reg:
        self.call("Py_IncRef", value)
        return value

    def release(self, value: Reg) -> None:
        self.call("Py_DecRef", value)

    def finish(self, result: Reg, *held: Reg) -> None:
        for value in held:
            self.release(value)
        self.code.finish(result)

    def return_if_failed(self, result: Reg, *held: Reg) -> None:
        with self.code.when(result.equals("null")):
            self.finish(result, *held)

    def length(self, items: Reg) -> Reg:
        """Of a tuple, as in what follows."""
        return items.at(HEADER).load("i64")

    def item(self, items: Reg, index: Index) -> Reg:
        return items.at(tuple.__basicsize__).word(index, "ptr")

    def set_item(self, items: Reg, index: Index, value: Reg) -> None:
        items.at(tuple.__basicsize__).at(index, "ptr").store(value)

    def items(self, items: Reg) -> Iterator[Reg]:
        """Yields inside a loop."""
        with self.code.range(0, self.length(items)) as index:
            yield self.item(items, index)
