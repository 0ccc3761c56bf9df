"""The thread pool, as generated code, since handing work over through Python takes 50 µs.

A stage's tiles are dealt out evenly, so that a thread meets the same memory from call to call,
and whoever runs out takes from the others. The caller therefore never waits for a sleeping worker.
Threads and locks come from CPython's portable layer, and need no GIL.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.records import stage_field
from samebits.compiler.ir import Function, Index, Reg, Variable

MAX_THREADS = 256
STACK_BYTES = 8 << 20
SPINS_BEFORE_YIELD = 256
SPINS_BEFORE_SLEEP = 16384  # a few hundred microseconds
_LINE = 8  # words in a cache line

_JOB = ("stage", "buffers", "threads", "grain", "failed")  # then a line for each thread's counter


class PoolState(ctypes.Structure):
    """Shared by all threads. Words that different threads write are a cache line apart."""

    _fields_ = (
        ("threads", ctypes.c_int64),
        ("hired", ctypes.c_int64),
        ("hiring", ctypes.c_int64),
        ("openmp_parallel", ctypes.c_void_p),
        ("openmp_thread_number", ctypes.c_void_p),
        ("taken", ctypes.c_int64 * _LINE),
        ("epoch", ctypes.c_int64),
        ("job", ctypes.c_int64 * _LINE),
        ("working", ctypes.c_int64 * _LINE),
        ("asleep", ctypes.c_int64 * MAX_THREADS),
        ("locks", ctypes.c_void_p * MAX_THREADS),
    )


class Shared:
    """A word that several threads use."""

    def __init__(self, address: Reg) -> None:
        self.address, self.code = address, address.code

    def get(self) -> Reg:
        return self.code.value("i64", f"load atomic i64, {self.address} seq_cst, align 8")

    def update(self, operation: str, operand: Index) -> Reg:
        """Returns the word as it was."""
        operand = operand if isinstance(operand, Reg) else self.code.literal(operand)
        return self.code.value("i64", f"atomicrmw {operation} {self.address}, {operand} seq_cst")

    def replace(self, old: Reg, new: Reg) -> Reg:
        """Only if it is still `old`. Returns whether it was."""
        both = self.code.value("{i64, i1}", f"cmpxchg {self.address}, {old}, {new} seq_cst seq_cst")
        return self.code.value("i1", f"extractvalue {both}, 1")


def _state(code: Function, name: str, index: Index = 0) -> Shared:
    start = code.literal("@pool", "ptr").at(getattr(PoolState, name).offset)
    return Shared(start.at(index, "i64"))


def pool_ir(isa: Isa) -> list[Function | str]:
    state = f"@pool = global [{ctypes.sizeof(PoolState)} x i8] zeroinitializer, align 64"
    return [state, _work(isa), _worker(isa), _hire(), _openmp_member(), _run_stage(isa)]


@contextmanager
def _default_rounding(code: Function, isa: Isa) -> Iterator[None]:
    """Another library may have left this thread flushing denormals, or rounding another way."""
    if isa.is_arm:
        saved = code.call("i64", "llvm.aarch64.get.fpcr")
        code.call("void", "llvm.aarch64.set.fpcr", "i64 0")
        yield
        code.call("void", "llvm.aarch64.set.fpcr", saved)
        return
    saved, default = code.stack("i32"), code.stack("i32")
    code.call("void", "llvm.x86.sse.stmxcsr", saved)
    changed = (saved.load("i32") & ~0x3F).differs(0x1F80)
    with code.when(changed):
        default.store(code.literal(0x1F80, "i32"))
        code.call("void", "llvm.x86.sse.ldmxcsr", default)
    yield
    with code.when(changed):
        code.call("void", "llvm.x86.sse.ldmxcsr", saved)


def wait_a_little(code: Function, isa: Isa, spins: Variable) -> None:
    """Now and then the processor is offered up, as the awaited thread may be queued behind us."""
    spins.set(spins.get() + 1)
    with code.when((spins.get() % SPINS_BEFORE_YIELD).equals(0)):
        code.call("i32", "yield_processor")
    if isa.is_arm:
        code.call("void", "llvm.aarch64.isb", "i32 15")
    else:
        code.call("void", "llvm.x86.sse2.pause")


def _work(isa: Isa) -> Function:
    """(job, thread): runs tiles until none is left, this thread's own first."""
    code = Function("work", "void", "ptr", "i64", prefix="internal")
    job, thread = code.args
    stage, buffers = (job.word(_JOB.index(name), "ptr") for name in ("stage", "buffers"))
    threads, grain = (job.word(_JOB.index(name)) for name in ("threads", "grain"))
    kernel, tiles = stage_field(stage, "kernel", "ptr"), stage_field(stage, "tiles")
    with code.when(thread < threads), _default_rounding(code, isa), code.range(0, threads) as turn:
        owner = (thread + turn) % threads
        start, end = tiles * owner // threads, tiles * (owner + 1) // threads
        claimed = Shared(job.at((owner + 1) * _LINE, "i64"))
        with code.loop() as leave_if:
            leave_if(start + claimed.get() >= end)
            first = start + claimed.update("add", grain)
            leave_if(first >= end)
            last = (first + grain).at_most(end)
            # A second pass starts where the first one ended, which is still in the cache.
            backwards = stage_field(stage, "backwards").differs(0)
            span = (backwards.choose(start + end - b, a) for a, b in ((first, last), (last, first)))
            failed = code.call("i64", kernel, stage, buffers, *span)
            with code.when(failed.differs(0)):
                Shared(job.at(_JOB.index("failed"), "i64")).update("or", failed)
    code.finish()
    return code


def _worker(isa: Isa) -> Function:
    code = Function("worker", "void", "ptr", prefix="internal")
    thread = code.args[0].to("ptrtoint", "i64")
    epoch, working = _state(code, "epoch"), _state(code, "working")
    asleep, lock = _state(code, "asleep", thread), _state(code, "locks", thread)
    seen = Variable(code.literal(0))
    with code.loop():
        spins = Variable(code.literal(0))
        with code.loop() as wake_if:
            wake_if(epoch.get().differs(seen.get()))
            wait_a_little(code, isa, spins)
            with code.when(spins.get() > SPINS_BEFORE_SLEEP):
                # Whoever clears the flag owes the lock a release, unless that is this thread.
                asleep.update("xchg", 1)
                with code.when(epoch.get().differs(seen.get())):
                    wake_if(asleep.update("xchg", 0).equals(1))
                code.call("i32", "PyThread_acquire_lock", lock.address.load("ptr"), "i32 1")
                spins.set(code.literal(0))
        seen.set(epoch.get())
        working.update("add", 1)
        job = _state(code, "job").get()
        with code.when(job.differs(0)):
            code.call("void", "work", job.to("inttoptr", "ptr"), thread)
        working.update("sub", 1)
    return code


def _hire() -> Function:
    """(threads): starts workers until there are that many threads. Call it with the GIL."""
    code = Function("hire", "void", "i64")
    hired, hiring = _state(code, "hired"), _state(code, "hiring")
    wanted = code.args[0].at_most(MAX_THREADS)
    # Python may have no GIL, so only one caller hires. The others make do with who is there.
    with code.when(hired.get() + 1 >= wanted):
        code.finish()
    with code.when(hiring.update("xchg", 1).differs(0)):
        code.finish()
    # The program may have asked for stacks that are too small for a kernel's tables.
    own_stack = code.call("i64", "PyThread_get_stacksize")
    code.call("i32", "PyThread_set_stacksize", f"i64 {STACK_BYTES}")
    with code.loop() as leave_if:
        thread = hired.get() + 1
        leave_if(thread >= wanted)
        lock = code.call("ptr", "PyThread_allocate_lock")
        leave_if(lock.equals("null"))
        code.call("i32", "PyThread_acquire_lock", lock, "i32 1")
        _state(code, "locks", thread).address.store(lock)
        # If the system refuses a thread, the others take its share.
        code.call("i64", "PyThread_start_new_thread", "ptr @worker", thread.to("inttoptr", "ptr"))
        hired.update("add", 1)
    code.call("i32", "PyThread_set_stacksize", own_stack)
    hiring.update("xchg", 0)
    code.finish()
    return code


def _openmp_member() -> Function:
    code = Function("openmp_member", "void", "ptr", prefix="internal")
    number = code.call("i32", _state(code, "openmp_thread_number").address.load("ptr"))
    code.call("void", "work", code.args[0], number.to("zext", "i64"))
    code.finish()
    return code


def team(code: Function, requested: Reg) -> tuple[Reg, Reg]:
    """The thread count, and whether OpenMP runs them. A request of 0 means our own count."""
    own = requested.equals(0)
    openmp = requested.differs(0) & _state(code, "openmp_parallel").get().differs(0)
    return own.choose(_state(code, "threads").get(), requested), openmp


def _run_stage(isa: Isa) -> Function:
    """(stage record, buffers, requested threads) -> failed checks."""
    code = Function("run_stage", "i64", "ptr", "ptr", "i64", prefix="internal")
    stage, buffers, requested = code.args
    tiles, least = stage_field(stage, "tiles"), stage_field(stage, "least_tiles")
    available, openmp = team(code, requested)
    threads = (tiles // least).at_most(available).at_most(MAX_THREADS)

    def run_alone() -> None:
        with _default_rounding(code, isa):
            kernel = stage_field(stage, "kernel", "ptr")
            failed = code.call("i64", kernel, stage, buffers, "i64 0", tiles)
        code.finish(failed)

    with code.when(threads <= 1):
        run_alone()

    job = code.stack("i64", (MAX_THREADS + 1) * _LINE)
    grain = (tiles // (threads * 16)).at_least(least)
    for index, word in enumerate((stage, buffers, threads, grain, code.literal(0))):
        job.at(index, "i64").store(word)
    with code.range(0, threads) as thread:
        job.at((thread + 1) * _LINE, "i64").store(code.literal(0))

    for in_openmp in code.branches(openmp):
        if in_openmp:
            # A smaller team than the last would make the runtime end and restart threads.
            parallel = _state(code, "openmp_parallel").address.load("ptr")
            size = available.to("trunc", "i32")
            code.call("void", parallel, "ptr @openmp_member", job, size, "i32 0")
            continue
        with code.when(_state(code, "taken").update("xchg", 1).differs(0)):
            run_alone()
        _share_with_workers(code, isa, job, threads)
        _state(code, "taken").update("xchg", 0)
    code.finish(job.word(_JOB.index("failed")))
    return code


def _share_with_workers(code: Function, isa: Isa, job: Reg, threads: Reg) -> None:
    _state(code, "job").update("xchg", job.to("ptrtoint", "i64"))
    _state(code, "epoch").update("add", 1)
    with code.range(1, threads) as thread:
        asleep = _state(code, "asleep", thread)
        with code.when(asleep.get().equals(1)), code.when(asleep.update("xchg", 0).equals(1)):
            lock = _state(code, "locks", thread).address.load("ptr")
            code.call("void", "PyThread_release_lock", lock)
    code.call("void", "work", job, "i64 0")

    # The job is on this stack, so wait for every worker that may have seen it.
    _state(code, "job").update("xchg", 0)
    spins = Variable(code.literal(0))
    with code.loop() as leave_if:
        leave_if(_state(code, "working").get().equals(0))
        wait_a_little(code, isa, spins)
