"""The GPU kernels, through the real launch code, against the interpreter."""

import numpy as np
import pytest

import samebits as sb
from tests.cuda.simulator import on_simulated_gpu
from tests.support import calls, layers
from tests.support.bits import assert_same_results
from tests.support.guard_pages import guarded_calls
from tests.support.interpreter import interpreted, through_a_mask

pytestmark = pytest.mark.usefixtures("gpu")


def check(*call, **options):
    assert_same_results(on_simulated_gpu(*call, **options), interpreted(*call))


def check_all(*arguments):
    for call in calls.every_operator(*arguments):
        check(*call)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_dialect_and_operator(dialect, axis):
    check_all(dialect, (21, 48), np.float32, "int8", axis)


@pytest.mark.parametrize(
    ("real", "dtype"), [*zip(calls.FLOAT_TYPES, ["int16", "int32", "uint8", "uint4"], strict=True)]
)
@pytest.mark.parametrize(("axis", "block_size"), [(None, None), (1, None), (1, 32), (0, 8)])
def test_every_type(real, dtype, axis, block_size):
    check_all("pytorch", (21, 83), real, dtype, axis, block_size)


@pytest.mark.parametrize(("shape", "axis", "block_size"), calls.LARGE_LAYOUTS)
def test_large_layouts(shape, axis, block_size):
    check_all("pytorch", shape, np.float32, "int8", axis, block_size)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_an_activation_that_reads_a_table(dtype):
    check(sb.logistic, layers.drawn((21, 48), 0.002, dtype), layers.fractions(dtype), "litert")


def test_every_tail_stays_within_its_arrays():
    for call in guarded_calls(range(1, 36)):
        check(*call)
    check_all("pytorch", (0, 3), np.float32, "int8", 1)


@pytest.mark.parametrize("axis", [None, 0, 2])
def test_views(axis):
    data = calls.tensor((6, 10, 33), finite=True)
    for x in (
        data.T,
        data[::2, 1:, ::-3],
        data.ravel()[1:-3].reshape(2, 13, 76),
        np.broadcast_to(data[0], (4, 10, 33)),
    ):
        params, out = calls.affine(x.shape, axis=axis), np.empty((*x.shape, 2), np.float32)[..., 0]
        check(sb.fake_quantize, x, params, "pytorch", out=out)
        check(sb.quantize, x, sb.Dynamic(axis=axis), "pytorch")
        check(sb.fake_quantize_grad, x.copy(), x, params, "pytorch", True)


@pytest.mark.parametrize(
    ("shape", "axis"), [((5003,), None), ((9, 64), 0), ((9, 61), 0), ((70, 16), 1), ((70, 3), 1)]
)
def test_masks(shape, axis):
    x, params = calls.tensor(shape), calls.affine(shape, axis=axis)
    check(through_a_mask, x, x, params)


def test_an_infinite_range_gives_a_nan_scale():
    assert np.isnan(
        on_simulated_gpu(sb.calibrate, np.float32([1, np.inf]), sb.Dynamic(), "pytorch").scale
    )


def test_fixed_point():
    acc = calls.codes((7, 50), "int32")
    for rounding in ("double", "double-up", "single"):
        check(sb.rescale, acc, *sb.quantize_multiplier(np.geomspace(1e-9, 3, 7)), rounding, 0)


@pytest.mark.parametrize("grid", calls.WEIGHT_GRIDS, ids=str)
def test_the_libraries_of_weights(grid):
    for call in calls.on_weights(*grid):
        check(*call)
