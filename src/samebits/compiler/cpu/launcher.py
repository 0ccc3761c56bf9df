"""Runs a program's stages, and makes that a built-in function of Python.

A built-in is called in a tenth of the time that ctypes takes, which decides small calls.
"""

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.pool import pool_ir, team
from samebits.compiler.cpu.python import DECLARATIONS, HEADER, Python
from samebits.compiler.cpu.records import (
    MAX_BUFFERS,
    OUT_OF_MEMORY,
    PROGRAM,
    program_field,
)
from samebits.compiler.ir import Function, Reg, Variable

STACK_SCRATCH = 16384
MAX_NUMBERS = 64


def launcher_ir(isa: Isa) -> str:
    parts = ["declare i32 @yield_processor()", *pool_ir(isa), _run_program(), _run_from_python()]
    return "\n".join(map(str, [DECLARATIONS, *parts, _launch()]))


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
        failed.set(code.call("i64", "run_stage", stage, buffers, requested))
    with code.when(size > STACK_SCRATCH):
        code.call("void", "PyMem_RawFree", heap.get())
    code.finish(failed.get())
    return code


def _run_from_python() -> Function:
    """As `run_program`, for a caller that holds the GIL."""
    code = Function("run_from_python", "i64", "ptr", "ptr", "i64")
    program, _, requested = code.args
    with code.when(program_field(program, "is_long").equals(0)):
        code.finish(code.call("i64", "run_program", *code.args))
    threads, openmp = team(code, requested)
    with code.when(~openmp):
        code.call("void", "hire", threads)
    thread_state = code.call("ptr", "PyEval_SaveThread")
    failed = code.call("i64", "run_program", *code.args)
    code.call("void", "PyEval_RestoreThread", thread_state)
    code.finish(failed)
    return code


def _launch() -> Function:
    """launch(program record, requested threads, *operands, *results), as METH_FASTCALL.

    An array is a NumPy array or an address. The program says which operands are Python numbers.
    """
    code = Function("launch", "ptr", "ptr", "ptr", "i64")
    python, (_, args, count) = Python(code), code.args
    program = python.address(args.word(0, "ptr"))
    requested = python.call("PyLong_AsLongLong", args.word(1, "ptr"))
    buffers, numbers = code.stack("ptr", MAX_BUFFERS), code.stack("i64", MAX_NUMBERS)
    with code.range(0, count - 2) as index:
        is_number = (program_field(program, "numbers") & code.literal(1) << index).differs(0)
        operand, slot = args.word(index + 2, "ptr"), numbers.at(index, "i64")
        buffers.at(index, "ptr").store(address_of_operand(python, operand, is_number, slot))
    failed = code.call("i64", "run_from_python", program, buffers, requested)
    code.finish(python.call("PyLong_FromLongLong", failed))
    return code


def address_of_operand(python: Python, operand: Reg, is_number: Reg, slot: Reg) -> Reg:
    """A number is put in `slot`. An integer that is not a number is an address."""
    code, address = python.code, Variable(slot)
    is_float, is_int = python.is_exactly(operand, float), python.is_exactly(operand, int)
    with code.when(is_float):
        slot.store(python.call("PyFloat_AsDouble", operand))
    with code.when(is_int):
        integer = python.call("PyLong_AsLongLong", operand)
        slot.store(integer)
        address.set(is_number.choose(slot, integer.to("inttoptr", "ptr")))
    with code.when(~(is_float | is_int)):
        address.set(operand.at(HEADER).load("ptr"))
    return address.get()
