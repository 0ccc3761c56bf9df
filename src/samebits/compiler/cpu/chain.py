"""Runs many steps as one job, so that threads go from one to the next without the pool.

Each thread walks the whole chain. It does its own share of a step's tiles, and waits for the count
of finished tiles. If that takes long it helps the others, so no thread has to turn up at all.
"""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import CACHE_LINE
from samebits.compiler.cpu.pool import Shared, wait_a_little
from samebits.compiler.cpu.records import MAX_BUFFERS, stage_field
from samebits.compiler.cpu.work import Step, Word, Work
from samebits.compiler.ir import Function, Reg, Variable
from samebits.formula.types import Array

# Scratch memory: for the whole chain, and for one thread within one step.
SHARED, OWN = -3, -2
ANYWHERE = -1  # its offset is an address
LONG_CYCLES = 30_000  # from here on it is worth releasing the GIL, and calling for help
HAND_OVER = 1500  # cycles that a step loses by having more than one thread
PATIENCE = 24  # spins, before a thread helps the others
_APART = 2 * CACHE_LINE  # processors fetch lines in pairs
_LINK = ("stage", "threads", "finished", "grain", "buffers")  # then each buffer's three words
_WALK = ("links", "counters")  # after a stage's first four; then each link's address


class Place(NamedTuple):
    array: int  # among those that the chain is launched on, or else scratch memory
    offset: int = 0


class Link(NamedTuple):
    step: Step
    buffers: Sequence[Place | Array]  # an array is a constant
    threads: int
    own_bytes: int = 0
    cycles: float = 0  # roughly


def team(cycles: float, threads: int) -> int:
    """How many of the threads so much work is worth."""
    return max(min(int(cycles // HAND_OVER), threads), 1)


def is_shared_in_vain(links: Sequence[Link]) -> bool:
    """Whether it has several threads, though one would be done before the others had started."""
    is_short = sum(link.cycles for link in links) < LONG_CYCLES
    return is_short and any(link.threads > 1 for link in links)


def chained(links: Sequence[Link], arrays: int, shared_bytes: int = 0) -> Work:
    threads = max((link.threads for link in links), default=1)
    own = _rounded(max((link.own_bytes for link in links), default=0))
    numbers, finished, records = {SHARED: arrays + 1, OWN: arrays + 2}, 0, list[Word]()
    for link in links:
        finished += link.step.tiles
        grain = max(link.step.tiles // (link.threads * 8 if link.threads > 1 else 1), 1)
        words: list[Word] = [link.step, link.threads, finished, grain, len(link.buffers)]
        for buffer in link.buffers:
            if isinstance(buffer, Place):
                words += [
                    numbers.get(buffer.array, buffer.array),
                    buffer.offset,
                    own * (buffer.array == OWN),
                ]
            else:
                words += [ANYWHERE, buffer, 0]
        records.append(words)
    steps = [
        Step(_Reset(), 1, 1, False, [threads, arrays]),
        Step(_Walk(), threads, 1, False, [len(links), arrays, *records]),
    ]
    counters = (threads + 1) * _APART
    offsets = [0, counters, counters + _rounded(shared_bytes)]
    is_long = threads > 1 or sum(link.cycles for link in links) >= LONG_CYCLES
    return Work(steps, offsets, offsets[-1] + threads * own, is_long)


def _rounded(size: int) -> int:
    return size + -size % _APART


class _Reset(NamedTuple):
    name: str = "reset"

    def ir(self, name: str, isa: Isa) -> str:
        code = Function(name, "i64", "ptr", "ptr", "i64", "i64")
        record, buffers = code.args[:2]
        with code.range(0, record.word(4) + 1) as index:
            buffers.word(record.word(5), "ptr").at(index * _APART).store(code.literal(0))
        code.finish(code.literal(0))
        return str(code)


class _Walk(NamedTuple):
    """Its tile is the thread's number."""

    name: str = "walk"

    def ir(self, name: str, isa: Isa) -> str:
        code = Function(name, "i64", "ptr", "ptr", "i64", "i64")
        record, arrays, thread, _ = code.args
        counters = arrays.word(record.word(4 + _WALK.index("counters")), "ptr")
        finished, failed = Shared(counters), Variable(code.literal(0))
        buffers = code.stack("ptr", MAX_BUFFERS)
        with code.range(0, record.word(4 + _WALK.index("links"))) as index:
            link = record.word(index + 4 + len(_WALK), "ptr")
            threads, target = (link.word(_LINK.index(own)) for own in ("threads", "finished"))
            _find_buffers(link, arrays, thread, buffers)
            spins, turn = Variable(code.literal(0)), Variable(code.literal(0))
            with code.loop() as leave_if:
                is_own = turn.get().equals(0) & (thread < threads)
                helps = (spins.get() >= PATIENCE) & (turn.get() < threads)
                for works in code.branches(is_own | helps):
                    if works:
                        owner = (thread + turn.get()) % threads
                        claims = Shared(counters.at((owner + 1) * _APART))
                        _take(link, index, owner, claims, finished, buffers, failed)
                        turn.set(turn.get() + 1)
                    else:
                        wait_a_little(code, isa, spins)
                leave_if(finished.get() >= target)
        code.finish(failed.get())
        return "declare i32 @yield_processor()\n" + str(code)


def _find_buffers(link: Reg, arrays: Reg, thread: Reg, buffers: Reg) -> None:
    with link.code.range(0, link.word(_LINK.index("buffers"))) as index:
        array, offset, stride = (link.word(index * 3 + len(_LINK) + own) for own in range(3))
        start = (array >= 0).choose(arrays.word(array.at_least(0)), 0)
        buffers.at(index, "i64").store(start + offset + thread * stride)


def _take(
    link: Reg,
    index: Reg,
    owner: Reg,
    claims: Shared,
    finished: Shared,
    buffers: Reg,
    failed: Variable,
) -> None:
    """Runs what is left of one thread's share. Its word has a link's number over a count."""
    code, stage = link.code, link.word(_LINK.index("stage"), "ptr")
    threads, grain = (link.word(_LINK.index(own)) for own in ("threads", "grain"))
    tiles, kernel = stage_field(stage, "tiles"), stage_field(stage, "kernel", "ptr")
    start, end = (tiles * own // threads for own in (owner, owner + 1))
    done, none = Variable(code.literal(0)), index << 40
    with code.loop() as leave_if:
        seen = claims.get()
        first = start + (seen - none).at_least(0)
        leave_if((first >= end) | (seen >= none + (1 << 40)))
        last = (first + grain).at_most(end)
        with code.when(claims.replace(seen, none + last - start)):
            failed.set(failed.get() | code.call("i64", kernel, stage, buffers, first, last))
            done.set(done.get() + last - first)
    with code.when(done.get() > 0):
        finished.update("add", done.get())
