"""Cuts a tensor into runs of rows, each of which can be coded or restored alone."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from math import gcd, lcm, prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from samebits.compiler.cpu.threads import get_num_threads
from samebits.compiler.problem import Grouping
from samebits.files.stored import PIECE_BYTES, Stored, as_bytes
from samebits.formula.types import Shape, Type

T = TypeVar("T")
_MOST_WORKERS = 4


class Rows(NamedTuple):
    shape: Shape
    type: Type  # of the floats
    grouping: Grouping
    bits: int = 8  # of a stored code

    @property
    def per_group(self) -> int | None:
        """How many indexes of the first axis share one of the grid's; None if all rows do."""
        axes, sizes = self.grouping
        for axis, size in zip(axes, sizes or (1,), strict=False):
            if axis % len(self.shape) == 0:
                return size
        return 1 if sizes else None

    def runs(self) -> list[range]:
        """They end on whole bytes of codes, and split no block."""
        count, row = self.shape[0], prod(self.shape[1:])
        if not count * row:
            return [range(count)]
        unit = lcm(self.per_group or 1, 8 // gcd(8, row * self.bits))
        step = unit * max(PIECE_BYTES // (unit * row * self.type.itemsize), 1)
        return [range(start, min(start + step, count)) for start in range(0, count, step)]

    def each(self, stored: Stored, work: Callable[[NDArray[Any]], T]) -> Iterator[T]:
        """The results for the tensor's runs, in order.

        A few threads read and work ahead, so that the disk and the processors are busy together.
        """
        row = prod(self.shape[1:]) * self.type.itemsize
        whole = np.empty(0, np.uint8) if stored.read_bytes else as_bytes(stored.read())

        def on_run(rows: range) -> T:
            start, count = rows.start * row, len(rows) * row
            data = stored.read_bytes(start, count) if stored.read_bytes else whole[start:][:count]
            return work(data.view(self.type).reshape(len(rows), *self.shape[1:]))

        runs, workers = self.runs(), min(get_num_threads(), _MOST_WORKERS)
        if len(runs) == 1:
            yield on_run(runs[0])
            return
        with ThreadPoolExecutor(workers) as pool:
            pending = deque[Future[T]]()
            for rows in runs:
                pending.append(pool.submit(on_run, rows))
                if len(pending) > workers:
                    yield pending.popleft().result()
            yield from (own.result() for own in pending)

    def part(self, values: NDArray[Any], rows: range) -> NDArray[Any]:
        """Those of a grid's parameter that a run uses."""
        step = self.per_group
        return (
            values[rows.start // step : -(-rows.stop // step)] if step and values.ndim else values
        )
