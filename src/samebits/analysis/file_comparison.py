"""Comparisons over a file's tensors, or over a sample that shows what there is to find."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.analysis.compare import Comparison
from samebits.analysis.subject import MEASURED_BY, Subject, comparable, dialect_names, operator_of
from samebits.arrays.buffers import release_memory
from samebits.checkpoint.convert import restored_tensors
from samebits.files.reading import read_array, split_selector
from samebits.files.stored import about
from samebits.formats import Float
from samebits.formula.types import bfloat16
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
    dynamic: Dynamic,
    dialects: Sequence[str] | None,
    op: str,
    progress: Callable[[int, int], None],
) -> Comparison:
    """The tensors that `quantize` would code or, if there are none, every float tensor."""
    comparison, (path, chosen) = _empty(dialects, op), split_selector(argument)
    readers: list[tuple[str, int, Callable[[], Any]]]
    if chosen is not None:
        array = read_array(argument)
        readers = [(chosen, array.nbytes, lambda: array)]
    else:
        floats = [(n, own) for n, own in restored_tensors(path) if own.is_float and own.nbytes]
        weights = [(name, own) for name, own in floats if own.is_weight]
        readers = [(name, own.nbytes, own.read) for name, own in weights or floats]
    if not readers:
        raise ValueError(f"{path}: it has no float tensor to compare.")
    done, total = 0, sum(size for _, size, _ in readers)
    for name, size, read in readers:
        with about(f"{path}: tensor {name!r}"):
            comparison.include(Subject.of("compare", read(), dynamic, op), name)
        release_memory()
        progress(done := done + size, total)
    comparison.preface = (
        f"Each tensor has one {dynamic.dtype} grid for all dialects, measured as {MEASURED_BY} "
        "does."
    )
    if comparison.scales:
        comparison.preface = _OWN_SCALES.format(dynamic.dtype)
    return comparison
