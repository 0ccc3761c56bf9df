"""Every pairing of data type, scale type, granularity and sign that a runtime has a kernel for."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import samebits as sb
from tests.runtimes import executorch, litert, onnxruntime
from tests.runtimes.litert import Tensor
from tests.runtimes.pytorch import call, decomposed, quantized, to_torch
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits

BF16, F16, F32, F64 = ml_dtypes.bfloat16, np.float16, np.float32, np.float64
SCALES, ZEROS = np.array([0.1, -0.0473, 1 / 255, 3.0]), np.array([3, -4, 0, 101])
INT8 = sb.Int.of("int8")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def case(data_type, scale_type, zero_type=np.int64, span=INT8):
    """A row of near-ties for each scale, and the grid that has one channel to a row."""
    scales = SCALES.astype(scale_type)
    rows = [
        np.resize(inputs.near_ties(float(scale), zero, span.min, span.max, data_type), 2048)
        for scale, zero in zip(scales, ZEROS, strict=True)
    ]
    return np.stack(rows), sb.Affine(scales, ZEROS.astype(zero_type), span, 0)


def in_blocks(grid):
    columns = (np.repeat(own[:, None], 4, 1) for own in (grid.scale, grid.zero_point))
    return sb.Affine(*columns, grid.dtype, 1, 512)


def per_tensor(x, grid):
    for row, scale, zero in zip(x, grid.scale, grid.zero_point, strict=True):
        yield row, sb.Affine(scale, zero, grid.dtype)


def torch_type(type):
    return to_torch(np.empty(0, type)).dtype


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(
    ("opset", "data_type", "scale_type"),
    [(21, F32, F32), (21, F16, F16), *itertools.product([23], [F32, F16], [F32, F16])],
)
def test_onnxruntime(opset, data_type, scale_type, dtype):
    dialect = "onnxruntime" if opset == 21 else "onnxruntime-opset23"
    x, rows = case(data_type, scale_type, span=sb.Int.of(dtype))
    for data, grid in [(x, rows), (x, in_blocks(rows)), *per_tensor(x, rows)]:
        given = (grid.scale, grid.zero_point, dtype, opset)
        layout = {"axis": grid.axis or 0, "block_size": grid.block_size or 0}
        q = sb.quantize(data, grid, dialect)
        assert_same_bits(q.codes, onnxruntime.quantize(data, *given, **layout), data)
        if opset == 23:
            layout["output_dtype"] = {F32: 1, F16: 10}[data_type]
        y = onnxruntime.dequantize(q.codes, *given, **layout)
        assert_same_bits(sb.dequantize(q, dialect, data_type), y, q.codes)
        assert_same_bits(sb.fake_quantize(data, grid, dialect), y, data)


def test_opset_23_divides_in_the_type_of_the_scale():
    q = sb.quantize([0.05, 0.25, 0.45], sb.Affine(F16(0.1)), "onnxruntime-opset23")
    assert q.codes.tolist() == [0, 2, 4]


@pytest.mark.parametrize("zero_type", [np.int32, F32, BF16])
@pytest.mark.parametrize("scale_type", calls.FLOAT_TYPES)
@pytest.mark.parametrize("data_type", [F32, F16, BF16])
def test_decomposed(data_type, scale_type, zero_type):
    x, rows = case(data_type, scale_type, zero_type)
    ends, out = (-128, 127, torch.int8), torch_type(data_type)
    blocks = in_blocks(rows)
    checks = [
        (x, rows, "per_channel", (0, *ends), {"out_dtype": out}),
        (x, blocks, "per_channel_group", (*ends, 512), {"output_dtype": out}),
    ]
    if zero_type == np.int32:
        checks += [(*own, "per_tensor", ends, {"out_dtype": out}) for own in per_tensor(x, rows)]
    for data, grid, kind, rest, result in checks:
        given = (np.asarray(grid.scale), np.asarray(grid.zero_point), *rest)
        q = sb.quantize(data, grid, "pytorch-decomposed")
        assert_same_bits(q.codes, call(getattr(decomposed, f"quantize_{kind}"), data, *given), data)
        y = call(getattr(decomposed, f"dequantize_{kind}"), q.codes, *given, **result)
        assert_same_bits(sb.dequantize(q, "pytorch-decomposed", data_type), y, q.codes)
        assert_same_bits(sb.fake_quantize(data, grid, "pytorch-decomposed"), y, data)


@pytest.mark.parametrize("scale_type", calls.FLOAT_TYPES)
@pytest.mark.parametrize("data_type", calls.FLOAT_TYPES)
def test_pytorch(data_type, scale_type):
    x, rows = case(data_type, scale_type, np.int32)
    for data, grid in per_tensor(x, rows):
        given = (np.asarray(grid.scale), np.asarray(grid.zero_point))
        y = call(torch.fake_quantize_per_tensor_affine, data, *given, -128, 127)
        assert_same_bits(sb.fake_quantize(data, grid, "pytorch"), y, data)
        if data_type == F32:
            codes = call(torch.quantize_per_tensor, data, *given, torch.qint8)
            assert_same_bits(sb.quantize(data, grid, "pytorch-2.13").codes, codes, data)
    given = (rows.scale, rows.zero_point, 0)
    if scale_type == F32:
        y = call(torch.fake_quantize_per_channel_affine, x, *given, -128, 127)
        assert_same_bits(sb.fake_quantize(x, rows, "pytorch"), y, x)
    if data_type == F32:
        real = torch.quantize_per_channel(*map(to_torch, (x, *given[:2])), 0, torch.qint8)
        q = sb.quantize(x, rows, "pytorch-2.13")
        assert_same_bits(q.codes, real.int_repr().numpy(), x)
        assert_same_bits(sb.dequantize(q, "pytorch"), real.dequantize().numpy())


@pytest.mark.parametrize("scale_type", [F32, F64])
@pytest.mark.parametrize("data_type", [F16, F32, F64])
def test_executorch(data_type, scale_type):
    x, rows = case(data_type, scale_type)
    for data, grid in per_tensor(x, rows):
        q, given = sb.quantize(data, grid, "executorch"), (float(grid.scale), int(grid.zero_point))
        assert_same_bits(q.codes, executorch.quantize(data, *given, INT8), data)
        y = executorch.dequantize(q.codes, *given, data_type)
        assert_same_bits(sb.dequantize(q, "executorch", data_type), y)
    q = sb.quantize(x, rows, "executorch")
    assert_same_bits(
        q.codes, executorch.quantize_per_channel(x, F64(rows.scale), ZEROS, 0, INT8), x
    )
    y = executorch.dequantize_per_channel(q.codes, rows.scale, ZEROS, 0, data_type)
    assert_same_bits(sb.dequantize(q, "executorch", data_type), y)


@pytest.mark.parametrize("dialect", ["litert", "litert-optimized"])
def test_litert_with_negative_and_zero_scales(dialect):
    x, rows = case(F32, F32)
    for data, grid in [(x, rows), *per_tensor(x, rows)]:
        q = sb.quantize(data, grid, dialect)
        stored = Tensor(q.codes, grid.scale, grid.zero_point)
        assert_same_bits(q.codes, litert.run(dialect, "QUANTIZE", Tensor(data), stored), data)
        y = litert.run(dialect, "DEQUANTIZE", stored, Tensor(data))
        assert_same_bits(sb.dequantize(q, dialect), y)
    q = np.arange(-128, 128).astype(np.int8)
    for scale, new_scale in [(-1, 4), (0.1, -0.2), (-0.3, -0.1), (0, 1), (-1 + 2**-24, 1)]:
        got = sb.requantize((q, sb.Affine(scale, 3)), sb.Affine(new_scale, -2), dialect)
        real = litert.run(dialect, "QUANTIZE", Tensor(q, scale, 3), Tensor(q, new_scale, -2))
        assert_same_bits(got.codes, real, q)


@pytest.mark.parametrize("scales", [(-0.1, 0.1, 0.2), (0.1, 0.7, -0.2), (0.0, -0.03, 0.02)])
def test_adds_with_negative_and_zero_scales(scales):
    (a, b), zeros = inputs.code_pairs("uint8"), (5, 3, 128)
    grids = [sb.Affine(scale, zero, "uint8") for scale, zero in zip(scales, zeros, strict=True)]
    each = [(scale, zero, 0, 255) for scale, zero in zip(scales, zeros, strict=True)]
    pair = (quantized(a, *each[0][:2]), quantized(b, *each[1][:2]))
    for dialect, real in {
        "onnxruntime": onnxruntime.adder(a, b, scales, zeros)(a, b),
        "executorch": executorch.add(a, *each[0], b, *each[1], *each[2]),
        "pytorch": call(torch.ops.quantized.add, *pair, *each[2][:2]),
    }.items():
        assert_same_bits(sb.add((a, grids[0]), (b, grids[1]), grids[2], dialect).codes, real)
