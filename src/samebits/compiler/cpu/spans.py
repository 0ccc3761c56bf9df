"""The two loops along a row."""

from collections.abc import Iterator

from samebits.compiler.cpu.memory import CACHE_LINE, Items, Span
from samebits.compiler.ir import Reg, Variable
from samebits.compiler.map.tiling import LANES

STEP = 2 * LANES  # elements in one turn of the main loop


def spans(length: Reg, use_main: bool, streamed: Items | None, may_shift: bool) -> Iterator[Span]:
    """Yields inside the main loop, then inside the loop of what is left over."""
    code = length.code
    if streamed is None or not use_main:
        whole = length & -STEP if use_main else 0
        if use_main:
            with code.range(0, whole, STEP) as start:
                yield Span(start, STEP)
        with code.range(whole, length, LANES) as start:
            yield Span(start, LANES, (length - start).at_most(LANES))
        return

    # Streaming stores must be aligned, so what comes before the first of them is left over too.
    size = streamed.type.itemsize
    misplaced = streamed.address.to("ptrtoint", "i64") * -1 & min(STEP * size, CACHE_LINE) - 1
    reachable = (misplaced % size if may_shift else misplaced).equals(0)
    head = reachable.choose(misplaced // size, length).at_most(length)
    tail = head + (length - head & -STEP)
    with code.range(head, tail, STEP) as start:
        yield Span(start, STEP)
    position = Variable(code.literal(0))
    with code.loop() as leave_if:
        start = position.get().equals(head).choose(tail, position.get())
        leave_if(start >= length)
        count = ((start < head).choose(head, length) - start).at_most(LANES)
        yield Span(start, LANES, count)
        position.set(start + count)
