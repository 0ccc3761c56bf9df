"""Codes one tensor of a GGUF file, a piece at a time, and measures what that loses."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from samebits.arrays.dispatch import execute
from samebits.checkpoint.error import RelativeError, coding
from samebits.checkpoint.plans import Loss
from samebits.files.gguf_file import as_floats, entry_of
from samebits.files.stored import PIECE_BYTES, Stored, Write
from samebits.formula import F32, Value
from samebits.formula.loops import added, index, record, table
from samebits.formula.types import Array
from samebits.operators import blocks
from samebits.operators.operator import NUMBERS, Gives, Operator
from samebits.operators.request import Request
from samebits.operators.trace import Trace
from samebits.params import Dynamic

T = TypeVar("T")


def _with_errors(trace: Trace, x: Value) -> list[Value]:
    parts, format = blocks.coded(trace, x)
    weight = blocks.weights(x, format)
    terms = (blocks.restored(trace, parts) - weight, weight)
    sums = (table(added(term * term, *format.indices), index("sum", 1)) for term in terms)
    return [format.pack(parts), *(record(F32, own) for own in sums)]


_QUANTIZE_WITH_ERRORS = Operator(  # also gives each block's sums of squared errors and weights
    name="checkpoint.gguf_coder:quantize_with_errors",
    called="quantize",
    tensors={"x": NUMBERS},
    gives=Gives.CODES,
    on_blocks=_with_errors,
)


@dataclass(frozen=True)
class Coder:
    name: str
    stored: Stored
    type: str
    importance: Callable[[], Array] | None

    def run(self, write: Write) -> Loss:
        error, entry = RelativeError(), entry_of(self.type, self.stored.shape)
        for x, importance in _read_ahead(self._pieces()):
            try:
                write(self.name, entry, self._coded(x, importance, error))
            except ValueError:
                with coding(self.name, as_floats(x)):
                    raise
        # A search with importance gives up on the columns that hardly count.
        return Loss(error.value, _remedy, is_meant=self.importance is not None)

    def _coded(self, x: Array, importance: Array | None, error: RelativeError) -> Array:
        if self.type == "F16":
            with np.errstate(all="ignore"):
                codes = (x := as_floats(x)).astype(np.float16)
                terms = [(codes - x) ** 2, x**2]
        else:
            grid = Dynamic(self.type, importance=importance)
            # `call` would spend longer compiling its fast path than these few calls could gain.
            request = Request(_QUANTIZE_WITH_ERRORS, "llama.cpp", (grid._form,))
            codes, *terms = execute(request, (x, *grid._values))
        errors, squares = (float(own.sum(dtype=np.float64)) for own in terms)
        error.add(x if squares else as_floats(x), errors, squares)
        return codes

    def _pieces(self) -> Iterator[tuple[Array, Array | None]]:
        """Runs of rows, each within one expert's matrix if those differ in importance."""
        stored, length = self.stored, self.stored.shape[-1]
        assert stored.type is not None
        assert stored.read_bytes
        each = list(self.importance().reshape(-1, length)) if self.importance else [None]
        row_bytes, matrix_bytes = length * stored.type.itemsize, stored.nbytes // len(each)
        step = max(PIECE_BYTES // row_bytes, 1) * row_bytes
        for expert, importance in enumerate(each):
            for start in range(0, matrix_bytes, step):
                count = min(step, matrix_bytes - start)
                data = stored.read_bytes(expert * matrix_bytes + start, count)
                yield data.view(stored.type).reshape(-1, length), importance


def _read_ahead(pieces: Iterator[T]) -> Iterator[T]:
    """With many cores, reading a piece takes as long as coding the one before."""
    piece = next(pieces, None)
    with ThreadPoolExecutor(1) as reader:
        while piece is not None:
            later = reader.submit(next, pieces, None)
            yield piece
            piece = later.result()


def _remedy(max_error: float) -> str:
    return "a higher --max-error, or a --scheme with more bits"
