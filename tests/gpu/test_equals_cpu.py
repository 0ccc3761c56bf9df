"""The GPU gives the CPU's bits."""

import numpy as np
import pytest
import torch

import samebits as sb
from tests.runtimes.pytorch import to_numpy
from tests.support import blocks, calls, inputs
from tests.support.bits import arrays_in
from tests.support.frameworks import assert_same_as_numpy
from tests.support.gpu import CHUNK, DEVICE, assert_same_tensors, every_float32, on_gpu


def check(*call):
    assert_same_as_numpy(call, on_gpu, to_numpy, torch.Tensor)


@pytest.mark.parametrize("real", calls.FLOAT_TYPES)
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_dialect_and_operator(dialect, real):
    for axis, block_size in ((None, None), (0, None), (1, None), (1, 32)):
        for call in calls.every_operator(dialect, (37, 96), real, "int8", axis, block_size):
            check(*call)


@pytest.mark.parametrize("dtype", ["uint2", "uint8", "int16", "int32"])
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_width_of_code_and_of_vector(dialect, dtype):
    for length, axis in ((97, None), (97, 0), (98, 0), (97, 1)):
        for call in calls.every_operator(dialect, (37, length), np.float32, dtype, axis):
            check(*call)


@pytest.mark.parametrize(("shape", "axis", "block_size"), calls.LARGE_LAYOUTS)
def test_large_layouts(shape, axis, block_size):
    for call in calls.every_operator("pytorch", shape, np.float32, "int8", axis, block_size):
        check(*call)


def test_every_tail():
    for length in range(70):
        for call in calls.every_operator("pytorch", (3, length), axis=0):
            check(*call)


@pytest.mark.parametrize("name", blocks.TYPES)
def test_block_formats(name):
    for call in blocks.some_calls([name]):
        check(*call)


def test_packing_and_fixed_point():
    check(sb.pack, calls.codes(1003, "int4"), 4)
    check(sb.unpack, calls.codes(251, "uint8"), "int2", 1003)
    for rounding in ("double", "double-up", "single"):
        check(sb.rescale, calls.codes(1003, "int32"), 1_234_567_891, -9, rounding)


@pytest.mark.parametrize("axis", [None, 0, 2])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.permute(2, 0, 1),
        lambda t: t[::2, 1:, ::3],
        lambda t: t[:, :, 4:100],
        lambda t: t.ravel()[1:-3].view(4, 31, 581),
        lambda t: t[0].expand(4, -1, -1),
    ],
)
def test_views(view, axis):
    data = calls.tensor((8, 79, 114), finite=True)
    results = []
    for x in (view(on_gpu(data)), view(torch.from_numpy(data))):
        grid, out = calls.affine(x.shape, axis=axis), x.clone()
        results.append(
            [
                sb.fake_quantize(x, grid, "pytorch"),
                sb.quantize(x, sb.Dynamic(axis=axis), "pytorch"),
                sb.fake_quantize_grad(x, x, grid, "pytorch", True),
                sb.fake_quantize(out, sb.Dynamic(axis=axis), "pytorch", out=out),
            ]
        )
    for pair in zip(*map(arrays_in, results), strict=True):
        assert_same_tensors(*pair)


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_float32(dialect):
    grid = sb.Affine(0.1, 3)
    floats, codes = (
        torch.empty(CHUNK, dtype=t, pin_memory=True) for t in (torch.float, torch.int8)
    )
    for x in every_float32():
        sb.quantize(floats.copy_(x), grid, dialect, out=codes)
        sb.fake_quantize(floats, grid, dialect, out=floats)
        assert_same_tensors(sb.quantize(x, grid, dialect).codes, codes)
        assert_same_tensors(sb.fake_quantize(x, grid, dialect), floats)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_more_than_2_32_elements(axis):
    """Copies of one tensor have its range, so they have its codes."""
    small = on_gpu(calls.tensor((64, 64), np.float16, finite=True))
    copies = (1, 2**20 + 1) if axis == 0 else (2**20 + 1, 1)
    codes = sb.quantize(small.repeat(copies), sb.Dynamic(axis=axis), "pytorch").codes
    expected = sb.quantize(small.cpu(), sb.Dynamic(axis=axis), "pytorch").codes
    assert torch.equal(codes, expected.to(DEVICE).repeat(copies))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    "dialect", [d for d in calls.DIALECTS if "add" in sb.dialects()[d].operators]
)
def test_every_pair_of_codes(dialect, dtype):
    for scales in (*inputs.scale_triples(), (900.0, 70.0, 0.01)):
        *grids, result = (sb.Affine(scale, 3, dtype) for scale in scales)
        check(sb.add, *map(sb.Quantized, inputs.code_pairs(dtype), grids), result, dialect)


@pytest.mark.parametrize("grid", calls.WEIGHT_GRIDS, ids=str)
def test_the_libraries_of_weights(grid):
    """Codes that PyTorch has no type for are compared by way of the values that they give."""
    for call in calls.on_weights(*grid)[2:]:
        check(*call)
