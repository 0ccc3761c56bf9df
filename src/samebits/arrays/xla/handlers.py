"""Handlers for XLA's foreign function interface, through which JAX calls the kernels.

A compiled function may be saved and loaded in another process, so a call holds no address. Its
attributes are a description of its problem, and a key that is a digest of that. Its last result is
for the handler's own use: the failed checks on the CPU, and scratch memory on a GPU.
"""

import ctypes
import hashlib
import mmap
from array import array
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import jax
import numpy as np

from samebits.arrays.xla import abi
from samebits.compiler import llvm
from samebits.compiler.cpu import program as cpu
from samebits.compiler.cpu.jit import address_of, jit
from samebits.compiler.cpu.records import MAX_BUFFERS
from samebits.compiler.cuda import driver
from samebits.compiler.cuda import program as cuda
from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.problem import Problem

HOST_TARGET, DEVICE_TARGET = "samebits", "samebits_cuda"
_DESCRIPTION, _KEY = 0, 1  # XLA sorts attributes by name
_HUGE_PAGES_FROM_BYTES = 4 << 20

# A hash table that generated code reads without the GIL. An entry is never changed or dropped.
_ENTRY = ("key", "next", "program", "result_bytes")
_buckets = array("q", [0] * 1024)
_entries: dict[int, tuple["array[int]", cpu.Program]] = {}


def attributes(description: str) -> dict[str, Any]:
    return {"description": description, "key": np.int64(_key(description))}


def _key(description: str) -> int:
    return int.from_bytes(hashlib.sha256(description.encode()).digest()[:8]) >> 1


def _problem(description: str) -> Problem:
    problem: Problem = import_module("samebits.arrays.jax.primitive").described(description)
    return problem


def prepare_on_host(description: str) -> None:
    key, problem = _key(description), _problem(description)
    with llvm.LOCK:
        if key not in _entries:
            jit().hire(jit().pool.threads)
            program, bucket = cpu.Program(problem), key % len(_buckets)
            entry = array("q", [key, _buckets[bucket], program.address, problem.results[0].nbytes])
            _entries[key] = entry, program
            _buckets[bucket] = entry.buffer_info()[0]


@cache
def device_program(description: str) -> cuda.Program:
    return cuda.Program(_problem(description))


def _callback(handle: Callable[[abi.Frame, str], None]) -> Any:
    """A handler in Python. An exception cannot cross into XLA, so it becomes XLA's error."""

    def handler(address: int) -> int | None:
        frame = abi.Frame.from_address(address)
        if frame.extension and frame.extension.contents.type == abi.METADATA_EXTENSION:
            version = frame.extension.contents.metadata.contents.version
            version.major, version.minor = abi.VERSION
            return None
        try:
            text = abi.Text.from_address(frame.attributes.items[_DESCRIPTION])
            handle(frame, ctypes.string_at(text.start, text.length).decode())
        except BaseException as error:
            size, message = ctypes.sizeof(abi.NewError), str(error).encode()
            report = abi.NewError(size, None, message, abi.INTERNAL_ERROR)
            return int(frame.api.contents.create_error(ctypes.addressof(report)))
        return None

    return abi.Call(handler)


def _prepare(frame: abi.Frame, description: str) -> None:
    if abi.Scalar.from_address(frame.attributes.items[_KEY]).value[0] != _key(description):
        raise ValueError("This function was compiled by another release of samebits.")
    prepare_on_host(description)


_in_python = _callback(_prepare)


def _host_handler() -> int:
    """The address of generated code, which needs the GIL only for a problem that is new to it."""
    code = Function("xla_handler", "ptr", "ptr")
    (frame,) = code.args
    in_python = code.pointer(address_of(_in_python))
    extension = frame.at(abi.Frame.extension.offset).load("ptr")
    with code.when(extension.differs("null")):
        kind = extension.at(abi.Extension.type.offset).load("i32")
        with code.when(kind.equals(abi.METADATA_EXTENSION)):
            code.finish(code.call("ptr", in_python, frame))
    entry = _find(frame, in_python)
    buffers, count = code.stack("ptr", MAX_BUFFERS), code.literal(0)
    for group in (frame.at(abi.Frame.operands.offset), frame.at(abi.Frame.results.offset)):
        size = group.at(abi.Buffers.size.offset).load("i64")
        items = group.at(abi.Buffers.items.offset).load("ptr")
        with code.range(0, size) as index:
            data = items.word(index, "ptr").at(abi.Buffer.data.offset).load("ptr")
            buffers.at(count + index, "ptr").store(data)
        count += size
    status = buffers.word(count - 1, "ptr")
    _ask_for_huge_pages(buffers.word(count - size), entry.word(_ENTRY.index("result_bytes")))
    run = code.pointer(jit().address("run_program"))
    failed = code.call("i64", run, entry.word(_ENTRY.index("program"), "ptr"), buffers, "i64 0")
    status.store(failed.to("trunc", "i32"))
    code.finish(code.literal("null", "ptr"))
    return jit().load(str(code), code.name)


def _find(frame: Reg, prepare: Reg) -> Reg:
    code = frame.code
    items = frame.at(abi.Frame.attributes.offset + abi.Attributes.items.offset).load("ptr")
    key = items.word(_KEY, "ptr").at(abi.Scalar.value.offset).load("ptr").load("i64")
    bucket = code.pointer(_buckets.buffer_info()[0]).at(key % len(_buckets), "i64")
    entry = Variable(code.value("ptr", f"load atomic ptr, {bucket} acquire, align 8"))
    with code.loop() as leave_if:
        with code.when(entry.get().equals("null")):
            error = code.call("ptr", prepare, frame)
            with code.when(error.differs("null")):
                code.finish(error)
            entry.set(bucket.load("ptr"))
        leave_if(entry.get().word(_ENTRY.index("key")).equals(key))
        entry.set(entry.get().word(_ENTRY.index("next"), "ptr"))
    return entry.get()


def _ask_for_huge_pages(start: Reg, size: Reg) -> None:
    """XLA maps a large result afresh, and small pages fault for ten times as long as a kernel."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        code, skipped = start.code, start * -1 & mmap.PAGESIZE - 1
        advise = code.pointer(address_of(ctypes.CDLL(None).madvise))
        with code.when(size >= _HUGE_PAGES_FROM_BYTES):
            first_page = (start + skipped).to("inttoptr", "ptr")
            code.call("i32", advise, first_page, size - skipped, f"i32 {advice}")


def where_to_launch(frame: abi.Frame) -> tuple[int, int]:
    """The GPU's ordinal, and the stream on which XLA has queued the operands."""
    api = frame.api.contents
    device = abi.DeviceQuery(ctypes.sizeof(abi.DeviceQuery), None, frame.context)
    stream = abi.StreamQuery(ctypes.sizeof(abi.StreamQuery), None, frame.context)
    if api.get_device(ctypes.addressof(device)) or api.get_stream(ctypes.addressof(stream)):
        raise driver.CudaError("XLA gave no device or stream for the call.")
    return device.answer, stream.answer


@_callback
def device_handler(frame: abi.Frame, description: str) -> None:
    groups = (frame.operands, frame.results)
    *arrays, scratch = (g.items[i].contents.data for g in groups for i in range(g.size))
    ordinal, stream = where_to_launch(frame)
    device_program(description).run(driver.device(ordinal), arrays, scratch, stream)


jax.ffi.register_ffi_target(HOST_TARGET, jax.ffi.pycapsule(ctypes.c_void_p(_host_handler())), "cpu")
jax.ffi.register_ffi_target(DEVICE_TARGET, jax.ffi.pycapsule(device_handler), "CUDA")
