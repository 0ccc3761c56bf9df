"""Gives each buffer of a plan a place in one block of memory, which later buffers use again."""

from bisect import bisect_left, insort
from collections import defaultdict

from samebits.models.plan import Plan
from samebits.models.views import View

ALIGNMENT = 128
_MOST_SEARCHED = 64  # live buffers. With more, a new one goes at the end, which keeps this quick.


def offsets(plan: Plan) -> tuple[list[int], int]:
    """Where each buffer starts, and the size of the block."""
    moments = [
        plan.inputs.values(),
        *(step.operands + step.results for step in plan.steps),
        plan.outputs.values(),
    ]
    used = [[own.buffer for own in moment if isinstance(own, View)] for moment in moments]
    last = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    starts, size, placed = [0] * len(plan.sizes), 0, set[int]()
    taken, freed = list[tuple[int, int]](), defaultdict[int, list[tuple[int, int]]](list)
    for index, buffers in enumerate(used):
        for buffer in (own for own in dict.fromkeys(buffers) if own not in placed):
            length = plan.sizes[buffer] + -plan.sizes[buffer] % ALIGNMENT
            starts[buffer] = start = (
                _first_gap(taken, length) if len(taken) < _MOST_SEARCHED else taken[-1][1]
            )
            insort(taken, (start, start + length))
            freed[last[buffer]].append((start, start + length))
            placed.add(buffer)
            size = max(size, start + length)
        for span in freed.pop(index, ()):
            del taken[bisect_left(taken, span)]
    return starts, size


def _first_gap(taken: list[tuple[int, int]], length: int) -> int:
    start = 0
    for begin, end in taken:
        if begin - start >= length:
            break
        start = end
    return start
