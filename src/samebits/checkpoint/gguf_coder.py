"""Codes one tensor of a GGUF file, a piece at a time, and measures what that loses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.arrays.dispatch import call
from samebits.checkpoint.error import RelativeError, coding
from samebits.checkpoint.plans import Loss
from samebits.files.gguf_file import (
    entry_of,
)
from samebits.files.stored import PIECE_BYTES, Stored, Write
from samebits.formula import F32, Value
from samebits.formula.loops import added, index, record, table
from samebits.operators import blocks
from samebits.operators.operator import REALS, Gives, Operator
from samebits.operators.trace import Trace
from samebits.params import Dynamic


def _with_errors(trace: Trace, x: Value) -> list[Value]:
    parts, format = blocks.coded(trace, x)
    weight = blocks.weights(x, format)
    terms = (blocks.restored(trace, parts) - weight, weight)
    sums = (table(added(term * term, *format.indices), index("sum", 1)) for term in terms)
    return [format.pack(parts), *(record(F32, own) for own in sums)]


_QUANTIZE_WITH_ERRORS = Operator(  # also gives each block's sums of squared errors and weights
    name="checkpoint.gguf_writer:quantize_with_errors",
    called="quantize",
    tensors={"x": REALS},
    gives=Gives.CODES,
    on_blocks=_with_errors,
)


@dataclass(frozen=True)
class Coder:
    name: str
    stored: Stored
    type: str
    importance: Callable[[], NDArray[np.float32]] | None

    def run(self, write: Write) -> Loss:
        error, entry = RelativeError(), entry_of(self.type, self.stored.shape)
        for x, importance in self._pieces():
            with coding(self.name, x), np.errstate(all="ignore"):
                if self.type == "F16":
                    codes = x.astype(np.float16)
                    wide = x.astype(np.float32)
                    errors, squares = (codes - wide) ** 2, wide**2
                else:
                    grid = Dynamic(self.type, importance=importance)
                    codes, errors, squares = call(_QUANTIZE_WITH_ERRORS, "llama.cpp", (x,), (grid,))
                error.add(x, *(float(own.sum(dtype=np.float64)) for own in (errors, squares)))
            write(self.name, entry, codes)
        # A search with importance gives up on the columns that hardly count.
        return Loss(error.value, _remedy, is_meant=self.importance is not None)

    def _pieces(self) -> Iterator[tuple[NDArray[Any], NDArray[Any] | None]]:
        """Runs of rows, each within one expert's matrix if those differ in importance."""
        stored, length = self.stored, self.stored.shape[-1]
        assert stored.type is not None and stored.read_bytes  # noqa: PT018
        each = list(self.importance().reshape(-1, length)) if self.importance else [None]
        row_bytes, matrix_bytes = length * stored.type.itemsize, stored.nbytes // len(each)
        step = max(PIECE_BYTES // row_bytes, 1) * row_bytes
        for expert, importance in enumerate(each):
            for start in range(0, matrix_bytes, step):
                count = min(step, matrix_bytes - start)
                data = stored.read_bytes(expert * matrix_bytes + start, count)
                yield data.view(stored.type).reshape(-1, length), importance


def _remedy(max_error: float) -> str:
    return "a higher --max-error, or a --scheme with more bits"
