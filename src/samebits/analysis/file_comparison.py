"""Comparisons over a file's tensors, or over a sample that shows what there is to find."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.analysis.compare import Comparison
from samebits.analysis.grids import Grid
from samebits.analysis.subject import MEASURED_BY, Subject, comparable, dialect_names, operator_of
from samebits.arrays.buffers import release_memory
from samebits.checkpoint.convert import restored_tensors
from samebits.files.reading import chosen_tensor, is_text, read_array, split_selector
from samebits.files.stored import about
from samebits.formats import Float
from samebits.formula.types import Array, Type, bfloat16
from samebits.operators.operator import REALS
from samebits.params import Affine, Dynamic

ON_FLOATS = [op for op in comparable() if list(op.tensors.values()) == [REALS]]
_OWN_SCALES = "Each dialect chooses its own {} scales."


def _empty(dialects: Sequence[str] | None, op: str) -> Comparison:
    name = operator_of("compare", op, ON_FLOATS).name
    return Comparison(name, dialect_names("compare", dialects))


def compare_sample(dynamic: Dynamic, dialects: Sequence[str] | None, op: str) -> Comparison:
    """Data that was quantized before sits on ties, where fresh floats seldom do."""
    comparison, codes = _empty(dialects, op), dynamic.dtype
    comparison.postscript = "To check your own tensors, give a file."
    if isinstance(codes, Float):
        weights = np.random.default_rng(0).normal(0, 0.02, (128, 256)).astype(bfloat16())
        comparison.include(Subject.of("compare", weights, dynamic, op))
        comparison.preface = f"A sample: random bfloat16 weights. {_OWN_SCALES.format(codes)}"
        return comparison
    pixels = (np.arange(256, dtype=np.float32) / 255).reshape(16, 16)
    middle = (codes.min + codes.max + 1) // 2
    zero_point = middle if dynamic.symmetric else max(middle - 1, codes.min)
    grid = Affine(2 / 255, zero_point, codes, dynamic.axis, dynamic.block_size)
    comparison.include(Subject.of("compare", pixels, grid, op))
    comparison.preface = (
        f"A sample: the 8-bit pixels k/255, on {codes} with scale 2/255 and zero point "
        f"{zero_point}."
    )
    comparison.shows_grids = False
    return comparison


def compare_file(
    argument: str,
    grid: Grid | Dynamic,
    dialects: Sequence[str] | None,
    op: str,
    progress: Callable[[int, int], None],
    real: Type | None = None,
) -> Comparison:
    """The tensors that `quantize` would code or, if there are none, every float tensor.

    With `real`, they are converted to that type first.
    """
    comparison, (path, chosen) = _empty(dialects, op), split_selector(argument)
    readers: list[tuple[str, int, Callable[[], Any]]]
    if chosen is not None and is_text(path):
        array = read_array(argument)
        readers = [(chosen, array.nbytes, lambda: array)]
    elif chosen is not None:
        tensors = restored_tensors(path)
        with about(path):
            tensor = chosen_tensor(tensors, chosen)
        readers = [(chosen, tensor.nbytes, tensor.read)]
    else:
        floats = [(n, own) for n, own in restored_tensors(path) if own.is_float and own.nbytes]
        weights = [(name, own) for name, own in floats if own.is_weight]
        readers = [(name, own.nbytes, own.read) for name, own in weights or floats]
    if not readers:
        raise ValueError(f"{path}: it has no float tensor to compare.")
    done, total = 0, sum(size for _, size, _ in readers)
    for name, size, read in readers:
        with about(f"{path}: tensor {name!r}"):
            comparison.include(Subject.of("compare", _converted(read(), real), grid, op), name)
        release_memory()
        progress(done := done + size, total)
    if comparison.scales:
        comparison.preface = _OWN_SCALES.format(grid.dtype)
    elif isinstance(grid, Dynamic):
        comparison.preface = (
            f"Each tensor has one {grid.dtype} grid for all dialects, measured as {MEASURED_BY} "
            "does."
        )
    return comparison


@np.errstate(over="ignore")
def _converted(array: Array, real: Type | None) -> Array:
    return array if real is None else array.astype(real, copy=False)
