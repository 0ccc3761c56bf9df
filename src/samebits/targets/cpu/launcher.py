"""Runs a program's stages, and makes that a built-in function of Python.

A built-in is called in a tenth of the time that ctypes takes, which decides small calls.
"""

from samebits.targets.cpu.isa import Isa
from samebits.targets.cpu.pool import pool_ir, team
from samebits.targets.cpu.records import (
    MAX_BUFFERS,
    OUT_OF_MEMORY,
    PROGRAM,
    program_field,
    stage_field,
)
from samebits.targets.ir import Function, Reg, Variable

# The part of CPython's C API that generated code calls.
PYTHON_API = {
    "PyEval_RestoreThread": "void(ptr)",
    "PyEval_SaveThread": "ptr()",
    "PyFloat_AsDouble": "double(ptr)",
    "PyLong_AsLongLong": "i64(ptr)",
    "PyLong_FromLongLong": "ptr(i64)",
    "PyMem_RawFree": "void(ptr)",
    "PyMem_RawMalloc": "ptr(i64)",
    "PyThread_acquire_lock": "i32(ptr, i32)",
    "PyThread_allocate_lock": "ptr()",
    "PyThread_get_stacksize": "i64()",
    "PyThread_release_lock": "void(ptr)",
    "PyThread_set_stacksize": "i32(i64)",
    "PyThread_start_new_thread": "i64(ptr, ptr)",
}
STACK_SCRATCH = 16384

# An object's header ends with its type. In a NumPy array the data pointer comes next.
_HEADER = object.__basicsize__


def launcher_ir(isa: Isa) -> str:
    signatures = PYTHON_API | {"yield_processor": "i32()"}
    declarations = [
        f"declare {signature.replace('(', f' @{name}(')}" for name, signature in signatures.items()
    ]
    return "\n".join(map(str, [*declarations, *pool_ir(isa), _run_program(), _launch()]))


def _run_program() -> Function:
    """(program record, buffers, requested threads) -> failed checks. Needs no GIL.

    `buffers` holds the operands' and results' addresses, with room for MAX_BUFFERS in all.
    """
    code = Function("run_program", "i64", "ptr", "ptr", "i64")
    program, buffers, requested = code.args
    stages, size = program_field(program, "stages"), program_field(program, "scratch_bytes")
    heap = Variable(code.literal("null", "ptr"))
    scratch = Variable(code.stack("i8", STACK_SCRATCH))
    with code.when(size > STACK_SCRATCH):
        heap.set(code.call("ptr", "PyMem_RawMalloc", size + 64))
        with code.when(heap.get().equals("null")):
            code.finish(code.literal(OUT_OF_MEMORY))
        scratch.set(heap.get().at(heap.get().to("ptrtoint", "i64") * -1 & 63))
    with code.range(0, program_field(program, "scratch_buffers")) as index:
        address = scratch.get().at(program.word(stages + len(PROGRAM) + index))
        buffers.at(program_field(program, "arrays") + index, "ptr").store(address)

    failed = Variable(code.literal(0))
    with code.range(0, stages) as index, code.when(failed.get().equals(0)):
        stage = program.word(index + len(PROGRAM), "ptr")
        checks = code.call("i64", "run_stage", stage, buffers, requested)
        failed.set(checks << stage_field(stage, "first_check"))
    with code.when(size > STACK_SCRATCH):
        code.call("void", "PyMem_RawFree", heap.get())
    code.finish(failed.get())
    return code


def _launch() -> Function:
    """launch(program record, requested threads, *operands, *results), as METH_FASTCALL.

    An array is a NumPy array or an address. The program says which operands are Python numbers.
    """
    code = Function("launch", "ptr", "ptr", "ptr", "i64")
    _, args, count = code.args
    program = code.call("i64", "PyLong_AsLongLong", args.word(0, "ptr")).to("inttoptr", "ptr")
    requested = code.call("i64", "PyLong_AsLongLong", args.word(1, "ptr"))
    buffers, numbers = code.stack("ptr", MAX_BUFFERS), code.stack("i64", 64)
    with code.range(0, count - 2) as index:
        is_number = (program_field(program, "numbers") & code.literal(1) << index).differs(0)
        address = _address(args.word(index + 2, "ptr"), is_number, numbers.at(index, "i64"))
        buffers.at(index, "ptr").store(address)

    def run() -> Reg:
        return code.call("i64", "run_program", program, buffers, requested)

    with code.when(program_field(program, "is_long").equals(0)):
        code.finish(code.call("ptr", "PyLong_FromLongLong", run()))
    threads, openmp = team(code, requested)
    with code.when(openmp.equals("false")):
        code.call("void", "hire", threads)
    thread_state = code.call("ptr", "PyEval_SaveThread")
    failed = run()
    code.call("void", "PyEval_RestoreThread", thread_state)
    code.finish(code.call("ptr", "PyLong_FromLongLong", failed))
    return code


def _address(operand: Reg, is_number: Reg, slot: Reg) -> Reg:
    code, address = operand.code, Variable(slot)
    kind = operand.at(_HEADER - 8).load("i64")
    with code.when(kind.equals(id(float))):
        slot.store(code.call("double", "PyFloat_AsDouble", operand))
    with code.when(kind.equals(id(int))):
        integer = code.call("i64", "PyLong_AsLongLong", operand)
        slot.store(integer)
        address.set(is_number.choose(slot, integer.to("inttoptr", "ptr")))
    with code.when(kind.differs(id(float)) & kind.differs(id(int))):
        address.set(operand.at(_HEADER).load("ptr"))
    return address.get()
