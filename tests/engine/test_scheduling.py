"""Reductions that wait for others, parameters at two levels, long graphs and blocks of two axes."""

import numpy as np
import pytest

import samebits as sb
from samebits.arrays.dispatch import call
from samebits.dialects.registry import REGISTRY
from samebits.formula import f32, f64, maximum, rint
from samebits.formula.primitives import highest, total
from samebits.formula.value import Level
from samebits.operators.operator import REALS, Gives, Operator
from tests.cuda.simulator import on_simulated_gpu, simulated_driver
from tests.support import calls
from tests.support.bits import assert_same_bits, assert_same_results
from tests.support.interpreter import assert_equals_interpreter, interpreted

TWO_AXES = [
    ((64, 96), (0, 1), (16, 32)),
    ((300, 701), (0, 1), (128, 128)),
    ((70, 33), (-1, 0), (5, 64)),
    ((9, 4, 50), (0, 2), (2, 16)),
    ((9, 40, 3), (0, 1), (4, 7)),
    ((0, 5), (0, 1), (2, 2)),
]
LAYOUTS = [((37, 83), None, None), ((37, 83), 0, None), *calls.LARGE_LAYOUTS, *TWO_AXES]


def two_levels(trace, x):
    """Scales by the tensor's peak, then by each group's, and sums the errors that are left."""
    overall = maximum(highest(abs(x), Level.UNIFORM), 1)
    scale = maximum(highest(abs(x) / overall), 2**-10) / 7
    y = rint(x / overall / scale) * scale * overall
    error = f64(y - x) * f64(y - x)
    return [y, scale, overall, highest(abs(y - x)), total(error), total(error, Level.UNIFORM)]


TWO_LEVELS = Operator(name="two_levels", tensors={"x": REALS}, gives=Gives.FLOATS, graph=two_levels)


def run_two_levels(x, axis, block_size):
    return call(TWO_LEVELS, "", (x,), (sb.Dynamic("int4", axis, block_size),))


@pytest.mark.parametrize(("shape", "axis", "block_size"), LAYOUTS)
def test_reductions_of_any_depth(shape, axis, block_size):
    x = calls.tensor(shape, finite=True)
    for view in (x, np.asfortranarray(x)):
        assert_equals_interpreter(run_two_levels, view, axis, block_size)
    y, _, overall, worst, errors, error = run_two_levels(x, axis, block_size)
    assert (overall, worst.max(initial=0)) == (abs(x).max(initial=1), abs(y - x).max(initial=0))
    assert [errors.sum(), error] == pytest.approx([np.square(np.float64(y - x)).sum()] * 2, 1e-12)


@pytest.mark.parametrize(("shape", "axis", "block_size"), [*LAYOUTS[:2], *TWO_AXES[::2]])
def test_on_the_simulated_gpu(shape, axis, block_size):
    arguments = (run_two_levels, calls.tensor(shape, finite=True), axis, block_size)
    with simulated_driver():
        assert_same_results(on_simulated_gpu(*arguments), interpreted(*arguments))


@pytest.mark.parametrize(("shape", "axis", "block_size"), TWO_AXES)
def test_every_operator_on_blocks_of_two_axes(shape, axis, block_size):
    for own in calls.every_operator("pytorch", shape, np.float32, "int8", axis, block_size):
        assert_equals_interpreter(*own)


def test_a_block_of_two_axes_is_as_a_tensor_of_its_own():
    x = calls.tensor((70, 100), finite=True)
    for view in (x, np.asfortranarray(x)):
        q = sb.quantize(view, sb.Dynamic("int8", (0, 1), (32, 64)), "onnxruntime")
        assert (q.params.axis, q.params.scale.shape) == ((0, 1), (3, 2))
        for i, j in np.ndindex(3, 2):
            block = np.s_[32 * i : 32 * i + 32, 64 * j : 64 * j + 64]
            alone = sb.quantize(x[block], sb.Dynamic("int8"), "onnxruntime")
            assert_same_bits(q.codes[block], alone.codes)
            assert q.params.scale[i, j] == alone.params.scale


def test_a_chain_of_thousands_of_steps():
    def quantize(x, grid):
        for _ in range(1500):
            x = x * 2 * 0.5
        return rint(x / f32(grid.scale))

    sb.register_dialect("long", quantize)
    try:
        assert sb.quantize([2.5, 7], sb.Affine(1.0), "long").codes.tolist() == [2, 7]
        assert sb.explain(2.5, sb.Affine(1.0), ["long", "litert"]).partings
    finally:
        del REGISTRY["long"]
