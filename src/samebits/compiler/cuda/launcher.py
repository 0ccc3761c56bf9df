"""Generated code that launches a program's kernels through the driver, with no Python between."""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.python import DECLARATIONS, Python
from samebits.compiler.cpu.records import MAX_BUFFERS
from samebits.compiler.cuda.driver import ENTRY_POINTS, Device, check
from samebits.compiler.cuda.ptx import Kernel
from samebits.compiler.ir import Function, Reg, Variable

# Followed by each scratch buffer's offset, and then each launch.
_PROGRAM = (*ENTRY_POINTS, "context", "arrays", "scratch_buffers", "launches")
# Followed by its words, and then by (word, buffer, bytes if it goes by value) for each slot.
_LAUNCH = ("function", "blocks", "threads", "words", "slots")
_MOST_WORDS = 512  # that a kernel's parameter may have


class Launch(NamedTuple):
    spec: Kernel
    blocks: int
    threads: int
    words: Sequence[int]  # the kernel's one parameter
    slots: Mapping[int, int]  # by index among the words, the buffer that goes there


class Loaded:
    """A program on one GPU. Its buffers are the arrays' addresses, and then that of the scratch.

    `by_value` has the bytes of each array that is a number in the host's memory, or else 0.
    """

    def __init__(
        self,
        device: Device,
        launches: Sequence[Launch],
        by_value: Sequence[int],
        scratch_offsets: Sequence[int],
    ) -> None:
        words = [*device.entry_points, device.context]
        words += [len(by_value), len(scratch_offsets), len(launches), *scratch_offsets]
        sizes = dict(enumerate(by_value))
        for spec, blocks, threads, own, slots in launches:
            if len(own) > _MOST_WORDS:
                raise ValueError("The arrays have too many axes with gaps for a GPU. Copy them.")
            words += [device.function(spec), blocks, threads, len(own), len(slots), *own]
            for word, buffer in slots.items():
                words += [word, buffer, sizes.get(buffer, 0)]
        self._record = array("q", words)
        self.address = self._record.buffer_info()[0]

    def run(self, buffers: Sequence[int], stream: int) -> None:
        types = (ctypes.c_int64, *[ctypes.c_void_p] * 3)
        room = (ctypes.c_size_t * MAX_BUFFERS)(*buffers)
        check(ctypes.CFUNCTYPE(*types)(address_of("run_on_gpu"))(self.address, room, stream))


@cache
def address_of(name: str) -> int:
    """Of `run_on_gpu` or `run_on_gpu_from_python`: (program, buffers, stream) -> status."""
    if name == "run_on_gpu":
        return jit().load(str(_run_on_gpu()), name)
    code = Function(name, "i64", "ptr", "ptr", "i64")
    # A launch waits if the queue is full.
    python = Python(code)
    thread_state = python.call("PyEval_SaveThread")
    status = code.call("i64", code.pointer(address_of("run_on_gpu")), *code.args)
    python.call("PyEval_RestoreThread", thread_state)
    code.finish(status)
    return jit().load(DECLARATIONS + str(code), name)


def _run_on_gpu() -> Function:
    code = Function("run_on_gpu", "i64", "ptr", "ptr", "i64")
    program, buffers, stream = code.args
    get_current, push, pop, launch, context = (program.word(index, "ptr") for index in range(5))
    arrays, scratch_buffers, launches = map(program.word, range(5, len(_PROGRAM)))
    scratch = buffers.word(arrays, "ptr")
    with code.range(0, scratch_buffers) as index:
        buffers.at(arrays + index, "ptr").store(scratch.at(program.word(index + len(_PROGRAM))))

    # The calling thread may have another GPU's context, or none yet.
    current = Variable(context)
    status = Variable(code.call("i32", get_current, current.slot))
    switches = status.get().equals(0) & current.get().differs(context)
    with code.when(switches):
        status.set(code.call("i32", push, context))
    pushed = switches & status.get().equals(0)
    record = Variable(program.at(scratch_buffers + len(_PROGRAM), "i64"))
    with code.range(0, launches), code.when(status.get().equals(0)):
        status.set(_launch(record, launch, buffers, stream.to("inttoptr", "ptr")))
    with code.when(pushed):
        code.call("i32", pop, current.slot)
    code.finish(status.get().to("zext", "i64"))
    return code


def _launch(record: Variable, launch: Reg, buffers: Reg, stream: Reg) -> Reg:
    """Moves `record` on to the next. The driver copies the parameter before it returns."""
    code, own = launch.code, record.get()
    function, blocks, threads, count, slots = map(own.word, range(len(_LAUNCH)))
    words, table = code.stack("i64", _MOST_WORDS), own.at(count + len(_LAUNCH), "i64")
    with code.range(0, count) as index:
        words.at(index, "i64").store(own.word(index + len(_LAUNCH)))
    with code.range(0, slots * 3, 3) as at:
        word, address = words.at(table.word(at), "i64"), buffers.word(table.word(at + 1), "ptr")
        word.store(address)
        with code.range(0, table.word(at + 2)) as byte:
            word.at(byte).store(address.at(byte).load("i8"))
    record.set(table.at(slots * 3, "i64"))
    grid, block = ((size.to("trunc", "i32"), "i32 1", "i32 1") for size in (blocks, threads))
    kernel, parameters = function.to("inttoptr", "ptr"), Variable(words).slot
    return code.call("i32", launch, kernel, *grid, *block, "i32 0", stream, parameters, "ptr null")
