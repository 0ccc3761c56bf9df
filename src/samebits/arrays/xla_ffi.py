"""Handlers for XLA's foreign function interface, through which JAX calls the kernels.

A call's attributes are its program and the size of its first result. Its last result is for the
handler's own use: the failed checks on the CPU, and scratch memory on a GPU.
"""

import ctypes
import mmap
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache

from samebits.targets.cpu.jit import address_of, jit
from samebits.targets.cpu.records import MAX_BUFFERS
from samebits.targets.cuda import driver
from samebits.targets.cuda.program import Program
from samebits.targets.ir import Function, Reg

_METADATA_EXTENSION = 1
_INTERNAL_ERROR = 13
_HUGE_PAGES_FROM_BYTES = 4 << 20
_HEAD = (("struct_size", c_size_t), ("extension", c_void_p))


# The structures of xla/ffi/api/c_api.h, each as far as its last field that is used.
class _Version(ctypes.Structure):
    _fields_ = (*_HEAD, ("major", c_int), ("minor", c_int))


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version))


class _Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


class _Buffer(ctypes.Structure):
    _fields_ = (*_HEAD, ("type", c_int), ("data", c_size_t))


class _Buffers(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", c_void_p),
        ("items", POINTER(POINTER(_Buffer))),
    )


class _Scalar(ctypes.Structure):
    _fields_ = (("type", c_int), ("value", POINTER(c_int64)))


class _Attributes(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("items", POINTER(POINTER(_Scalar))),
    )


class _StreamQuery(ctypes.Structure):
    _fields_ = (*_HEAD, ("context", c_void_p), ("answer", c_size_t))


class _DeviceQuery(ctypes.Structure):
    _fields_ = (*_HEAD, ("context", c_void_p), ("answer", c_int))


class _NewError(ctypes.Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("code", c_int))


_Call = ctypes.CFUNCTYPE(c_void_p, c_void_p)


class _Api(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("version", _Version),
        ("internal", c_void_p),
        ("create_error", _Call),
        ("unused", c_void_p * 3),
        ("get_stream", _Call),
        ("also_unused", c_void_p * 12),
        ("get_device", _Call),
    )


class _Frame(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("extension", POINTER(_Extension)),
        ("api", POINTER(_Api)),
        ("context", c_void_p),
        ("stage", c_int),
        ("operands", _Buffers),
        ("results", _Buffers),
        ("attributes", _Attributes),
    )


VERSION = (0, 3)


@cache
def host_handler() -> int:
    """The address of generated code that needs no GIL. Its program is a record's address."""
    code = Function("xla_handler", "ptr", "ptr")
    (frame,) = code.args
    done = code.literal("null", "ptr")

    extension = frame.at(_Frame.extension.offset).load("ptr")
    with code.when(extension.differs("null")):
        kind = extension.at(_Extension.type.offset).load("i32")
        with code.when(kind.equals(_METADATA_EXTENSION)):
            version = (
                extension.at(_Extension.metadata.offset).load("ptr").at(_Metadata.version.offset)
            )
            for field, number in zip((_Version.major, _Version.minor), VERSION, strict=True):
                version.at(field.offset).store(code.literal(number, "i32"))
            code.finish(done)

    buffers, count = code.stack("ptr", MAX_BUFFERS), code.literal(0)
    for group in (frame.at(_Frame.operands.offset), frame.at(_Frame.results.offset)):
        size, items = (
            group.at(_Buffers.size.offset).load("i64"),
            group.at(_Buffers.items.offset).load("ptr"),
        )
        with code.range(0, size) as index:
            data = items.word(index, "ptr").at(_Buffer.data.offset).load("ptr")
            buffers.at(count + index, "ptr").store(data)
        count += size
    status = buffers.word(count - 1, "ptr")
    attributes = frame.at(_Frame.attributes.offset + _Attributes.items.offset).load("ptr")
    program, result_bytes = (
        attributes.word(index, "ptr").at(_Scalar.value.offset).load("ptr").load(type)
        for index, type in enumerate(("ptr", "i64"))  # XLA sorts them by name
    )
    _ask_for_huge_pages(buffers.word(count - size), result_bytes)
    run = code.literal(jit().address("run_program")).to("inttoptr", "ptr")
    status.store(code.call("i64", run, program, buffers, "i64 0").to("trunc", "i32"))
    code.finish(done)
    return jit().load(str(code), code.name)


def _ask_for_huge_pages(start: Reg, size: Reg) -> None:
    """XLA maps a large result afresh, and small pages fault for ten times as long as a kernel."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        code, skipped = start.code, start * -1 & mmap.PAGESIZE - 1
        advise = code.literal(address_of(ctypes.CDLL(None).madvise)).to("inttoptr", "ptr")
        with code.when(size >= _HUGE_PAGES_FROM_BYTES):
            first_page = (start + skipped).to("inttoptr", "ptr")
            code.call("i32", advise, first_page, size - skipped, f"i32 {advice}")


# The GPU handler's program is an index into this. Compiled functions outlive any cache of ours.
device_programs: list[Program] = []


def where_to_launch(frame: _Frame) -> tuple[int, int]:
    """The GPU's ordinal, and the stream on which XLA has queued the operands."""
    api = frame.api.contents
    device = _DeviceQuery(ctypes.sizeof(_DeviceQuery), None, frame.context)
    stream = _StreamQuery(ctypes.sizeof(_StreamQuery), None, frame.context)
    if api.get_device(ctypes.addressof(device)) or api.get_stream(ctypes.addressof(stream)):
        raise driver.CudaError("XLA gave no device or stream for the call.")
    return device.answer, stream.answer


def _handle_on_device(address: int) -> int | None:
    frame = _Frame.from_address(address)
    if frame.extension and frame.extension.contents.type == _METADATA_EXTENSION:
        version = frame.extension.contents.metadata.contents.version
        version.major, version.minor = VERSION
        return None
    try:
        program = device_programs[frame.attributes.items[0].contents.value[0]]
        groups = (frame.operands, frame.results)
        *arrays, scratch = (g.items[i].contents.data for g in groups for i in range(g.size))
        ordinal, stream = where_to_launch(frame)
        program.run(driver.device(ordinal), arrays, scratch, stream)
    except Exception as error:  # An exception cannot cross into XLA, so it becomes XLA's error.
        report = _NewError(ctypes.sizeof(_NewError), None, str(error).encode(), _INTERNAL_ERROR)
        return int(frame.api.contents.create_error(ctypes.addressof(report)))
    return None


device_handler = _Call(_handle_on_device)
