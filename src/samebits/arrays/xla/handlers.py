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
from samebits.compiler.cuda import driver, launcher
from samebits.compiler.cuda import program as cuda
from samebits.compiler.cuda.launcher import Loaded
from samebits.compiler.cuda.memory import WIDEST_ACCESS
from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.problem import Problem

HOST_TARGET, DEVICE_TARGET = "samebits", "samebits_cuda"
_DESCRIPTION, _KEY = 0, 1  # XLA sorts attributes by name
_HUGE_PAGES_FROM_BYTES = 4 << 20
_NO_GPU = ("i64 0", "i64 0")  # for an ordinal and a stream

# A hash table that generated code reads without the GIL. An entry is never changed or dropped.
_ENTRY = ("key", "next", "program", "result_bytes")
_buckets = array("q", [0] * 1024)
_entries: dict[int, tuple["array[int]", object]] = {}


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
            _enter(key, cpu.Program(problem), problem.results[0].nbytes)


def _enter(key: int, program: cpu.Program | Loaded, result_bytes: int = 0) -> None:
    bucket = key % len(_buckets)
    entry = array("q", [key, _buckets[bucket], program.address, result_bytes])
    _entries[key] = entry, program
    _buckets[bucket] = entry.buffer_info()[0]


@cache
def device_program(description: str, offsets: tuple[int, ...] = ()) -> cuda.Program:
    return cuda.Program(_problem(description), offsets)


def _callback(handle: Callable[[abi.Frame, str, int, int], None]) -> Any:
    """A handler in Python. An exception cannot cross into XLA, so it becomes XLA's error."""

    def handler(address: int, ordinal: int, stream: int) -> int | None:
        frame = abi.Frame.from_address(address)
        if frame.extension and frame.extension.contents.type == abi.METADATA_EXTENSION:
            version = frame.extension.contents.metadata.contents.version
            version.major, version.minor = abi.VERSION
            return None
        try:
            text = abi.Text.from_address(frame.attributes.items[_DESCRIPTION])
            handle(frame, ctypes.string_at(text.start, text.length).decode(), ordinal, stream)
        except BaseException as error:
            size, message = ctypes.sizeof(abi.NewError), str(error).encode()
            report = abi.NewError(size, None, message, abi.INTERNAL_ERROR)
            return int(frame.api.contents.create_error(ctypes.addressof(report)))
        return None

    return ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_size_t] * 3)(handler)


def _prepare(frame: abi.Frame, description: str, *_: int) -> None:
    if abi.Scalar.from_address(frame.attributes.items[_KEY]).value[0] != _key(description):
        raise ValueError("This function was compiled by another release of samebits.")
    prepare_on_host(description)


def _launch(frame: abi.Frame, description: str, ordinal: int, stream: int) -> None:
    """For a call that is new or misaligned, or that failed and must say why."""
    groups = (frame.operands, frame.results)
    buffers = [g.items[i].contents.data for g in groups for i in range(g.size)]
    offsets = tuple(address % WIDEST_ACCESS for address in buffers[:-1])
    loaded = device_program(description, offsets * any(offsets)).on(driver.device(ordinal))
    with llvm.LOCK:
        if not any(offsets) and (key := _key(description) ^ ordinal + 1) not in _entries:
            _enter(key, loaded)
    loaded.run(buffers, stream)


_prepare_in_python, _launch_in_python = _callback(_prepare), _callback(_launch)


def _host_handler() -> int:
    """The address of generated code, which needs the GIL only for a problem that is new to it."""
    code, frame, in_python = _handler("xla_host", _prepare_in_python)
    with code.when(_find(_key_in(frame)).equals("null")):
        error = code.call("ptr", in_python, frame, *_NO_GPU)
        with code.when(error.differs("null")):
            code.finish(error)
    entry, (buffers, first_result, count) = _find(_key_in(frame)), _buffers(frame)
    status = buffers.word(count - 1, "ptr")
    _ask_for_huge_pages(buffers.word(first_result), entry.word(_ENTRY.index("result_bytes")))
    run = code.pointer(jit().address("run_program"))
    failed = code.call("i64", run, entry.word(_ENTRY.index("program"), "ptr"), buffers, "i64 0")
    status.store(failed.to("trunc", "i32"))
    code.finish(code.literal("null", "ptr"))
    return jit().load(str(code), code.name)


def _device_handler() -> int:
    code, frame, in_python = _handler("xla_device", _launch_in_python)
    ordinal = _ask(frame, abi.Api.get_device.offset, abi.DeviceQuery, "i32").to("sext", "i64")
    stream = _ask(frame, abi.Api.get_stream.offset, abi.StreamQuery, "i64")
    entry, (buffers, _, count) = _find(_key_in(frame).apply("xor", ordinal + 1)), _buffers(frame)
    low_bits = Variable(code.literal(0))
    with code.range(0, count - 1) as index:
        low_bits.set(low_bits.get() | buffers.word(index) & WIDEST_ACCESS - 1)
    with code.when(entry.differs("null") & low_bits.get().equals(0)):
        run, program = launcher.address_of("run_on_gpu"), entry.word(_ENTRY.index("program"), "ptr")
        with code.when(code.call("i64", code.pointer(run), program, buffers, stream).equals(0)):
            code.finish(code.literal("null", "ptr"))
    code.finish(code.call("ptr", in_python, frame, ordinal, stream))
    return jit().load(str(code), code.name)


def _handler(name: str, callback: Any) -> tuple[Function, Reg, Reg]:
    """A function, its frame, and the callback, to which it leaves XLA's question of versions."""
    code = Function(name, "ptr", "ptr")
    (frame,), in_python = code.args, code.pointer(address_of(callback))
    extension = frame.at(abi.Frame.extension.offset).load("ptr")
    with code.when(extension.differs("null")):
        kind = extension.at(abi.Extension.type.offset).load("i32")
        with code.when(kind.equals(abi.METADATA_EXTENSION)):
            code.finish(code.call("ptr", in_python, frame, *_NO_GPU))
    return code, frame, in_python


def _ask(frame: Reg, function: int, query: Any, type: str) -> Reg:
    """XLA's answer. If it gives an error instead, the handler returns that."""
    code, size = frame.code, ctypes.sizeof(query)
    own, context = code.stack("i8", size), frame.at(abi.Frame.context.offset).load("i64")
    for index, word in enumerate((code.literal(size), code.literal(0), context)):
        own.at(index, "i64").store(word)
    error = code.call(
        "ptr", frame.at(abi.Frame.api.offset).load("ptr").at(function).load("ptr"), own
    )
    with code.when(error.differs("null")):
        code.finish(error)
    return own.at(query.answer.offset).load(type)


def _buffers(frame: Reg) -> tuple[Reg, Reg, Reg]:
    """The addresses of the operands and then the results, where those begin, and their count."""
    code = frame.code
    buffers, count = code.stack("ptr", MAX_BUFFERS), code.literal(0)
    for group in (frame.at(abi.Frame.operands.offset), frame.at(abi.Frame.results.offset)):
        size = group.at(abi.Buffers.size.offset).load("i64")
        items = group.at(abi.Buffers.items.offset).load("ptr")
        with code.range(0, size) as index:
            data = items.word(index, "ptr").at(abi.Buffer.data.offset).load("ptr")
            buffers.at(count + index, "ptr").store(data)
        count += size
    return buffers, count - size, count


def _key_in(frame: Reg) -> Reg:
    items = frame.at(abi.Frame.attributes.offset + abi.Attributes.items.offset).load("ptr")
    return items.word(_KEY, "ptr").at(abi.Scalar.value.offset).load("ptr").load("i64")


def _find(key: Reg) -> Reg:
    """The entry, or null."""
    code = key.code
    bucket = code.pointer(_buckets.buffer_info()[0]).at(key % len(_buckets), "i64")
    entry = Variable(code.value("ptr", f"load atomic ptr, {bucket} acquire, align 8"))
    with code.loop() as leave_if:
        leave_if(entry.get().equals("null"))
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


HANDLERS = {HOST_TARGET: _host_handler(), DEVICE_TARGET: _device_handler()}
for _target, _platform in ((HOST_TARGET, "cpu"), (DEVICE_TARGET, "CUDA")):
    _capsule = jax.ffi.pycapsule(ctypes.c_void_p(HANDLERS[_target]))
    jax.ffi.register_ffi_target(_target, _capsule, _platform)
