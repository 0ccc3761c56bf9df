"""The PyTorch dialects against the installed torch 2.13."""

import numpy as np
import pytest
import torch
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

import samebits as sb
from samebits.compat import pytorch as ours
from tests.runtimes.pytorch import (
    QUANTIZED,
    call,
    decomposed,
    gradients,
    quantized,
    to_numpy,
    to_torch,
)
from tests.support import inputs
from tests.support.bits import assert_close_sums, assert_same_bits
from tests.support.calls import FLOAT_TYPES, codes

CODE_RANGES = [(0, 255), (-128, 127), (-8, 7), (0, 3), (-32768, 32767), (-(2**31), 2**31 - 1)]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def incoming(x):
    """A gradient with both signs, zeros, a denormal and an infinity."""
    return np.resize(
        np.array([1, -1, 0.3, 0, -0.0, 1e-40, np.inf, -2.5, 7]).astype(x.dtype), x.shape
    )


@pytest.mark.parametrize("real", FLOAT_TYPES)
@pytest.mark.parametrize(("low", "high"), CODE_RANGES)
def test_fake_quantize_per_tensor_and_its_gradient(low, high, real):
    for scale, zero in [*inputs.grids(low, high), (1e-40, 1), (1e30, 1)]:
        x = inputs.with_extremes(inputs.near_ties(scale, zero, low, high, real))
        arguments = (x, scale, zero, low, high)
        y, dx = gradients(torch.fake_quantize_per_tensor_affine, incoming(x), *arguments)
        assert_same_bits(ours.fake_quantize_per_tensor_affine(*arguments), y, x)
        params = sb.Affine(scale, zero, sb.Int(low, high))
        assert_same_bits(sb.fake_quantize_grad(incoming(x), x, params, "pytorch")[0], dx, x)


@pytest.mark.parametrize("zero_type", [np.int32, np.float32, np.float16])
@pytest.mark.parametrize("real", FLOAT_TYPES)
@pytest.mark.parametrize(("low", "high"), CODE_RANGES[:3])
def test_fake_quantize_per_channel_and_its_gradient(low, high, real, zero_type):
    scales, zeros, rows = inputs.channels(low, high, real)
    scales, zeros = np.float32(scales), zeros.astype(zero_type)
    if zero_type != np.int32:
        zeros[1] += 0.3
    for axis, x in enumerate((rows, rows.T.copy())):
        grid = (to_torch(scales), to_torch(zeros), axis, low, high)
        y, dx = gradients(torch.fake_quantize_per_channel_affine, incoming(x), x, *grid)
        assert_same_bits(
            ours.fake_quantize_per_channel_affine(x, scales, zeros, axis, low, high), y, x
        )
        params = sb.Affine(scales, zeros, sb.Int(low, high), axis)
        assert_same_bits(sb.fake_quantize_grad(incoming(x), x, params, "pytorch")[0], dx, x)


@pytest.mark.parametrize(("low", "high"), CODE_RANGES[:3])
def test_learnable_per_tensor(low, high):
    for scale, zero in [*inputs.grids(low, high), (0.1, 2.5), (0.1, 3.49), (0.3, max(low, -2.6))]:
        x = inputs.near_ties(scale, round(zero), low, high)
        dy = np.random.default_rng(0).standard_normal(x.shape, np.float32)
        arguments = (x, np.float32([scale]), np.float32([zero]), low, high, 0.37)
        y, dx, *sums = gradients(torch._fake_quantize_learnable_per_tensor_affine, dy, *arguments)
        assert_same_bits(ours.fake_quantize_learnable_per_tensor_affine(*arguments), y, x)
        params = sb.Affine(*arguments[1:3], sb.Int(low, high))
        got = sb.fake_quantize_grad(dy, x, params, "pytorch", True, 0.37)
        assert_same_bits(got[0], dx, x)
        assert_close_sums(got[1], sums[0], np.abs(dy).sum() * 10)
        assert_close_sums(got[2], sums[1], np.abs(dy).sum() * scale)


@pytest.mark.parametrize(("low", "high"), CODE_RANGES[:3])
def test_learnable_per_channel_terms_are_exact(low, high):
    """With one element to a channel, each sum is a single term."""
    scales, zeros, rows = inputs.channels(low, high)
    x = rows.reshape(-1, 1)
    scales = np.float32(scales).repeat(rows.shape[1])
    zeros = np.clip(
        np.float32(zeros).repeat(rows.shape[1]) + np.resize(np.float32([0, 0.5, -0.3]), len(x)),
        low,
        high,
    )
    dy = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    arguments = (x, scales, zeros, 0, low, high, 0.37)
    y, *expected = gradients(torch._fake_quantize_learnable_per_channel_affine, dy, *arguments)
    assert_same_bits(ours.fake_quantize_learnable_per_channel_affine(*arguments), y, x)
    params = sb.Affine(scales, zeros, sb.Int(low, high), 0)
    got = sb.fake_quantize_grad(dy, x, params, "pytorch", True, 0.37)
    for actual, wanted in zip(got, expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_quantize_and_dequantize_per_tensor(dtype):
    span = sb.Int.of(dtype)
    for scale, zero in inputs.grids(max(span.min, -1000), min(span.max, 1000)):
        x = inputs.near_ties(scale, zero, max(span.min, -1000), min(span.max, 1000))
        real = torch.quantize_per_tensor(to_torch(x), scale, zero, QUANTIZED[dtype])
        got = ours.quantize_per_tensor(x, scale, zero, QUANTIZED[dtype], dialect="pytorch-2.13")
        assert_same_bits(got, to_numpy(real), x)
        q = sb.Quantized(
            codes(999, dtype) // (2 if dtype == "int32" else 1), sb.Affine(scale, zero, dtype)
        )
        assert_same_bits(
            sb.dequantize(q, "pytorch"), to_numpy(quantized(q.codes, scale, zero).dequantize())
        )


@pytest.mark.parametrize(
    ("dtype", "zero_type"), [*((name, np.int64) for name in QUANTIZED), ("uint8", np.float32)]
)
def test_quantize_and_dequantize_per_channel(dtype, zero_type):
    span = sb.Int.of(dtype)
    scales, zeros, rows = inputs.channels(max(span.min, -1000), min(span.max, 1000))
    zeros = zeros.astype(zero_type)
    for axis, x in enumerate((rows, rows.T.copy())):
        tensors = map(to_torch, (x, scales, zeros))
        real = torch.quantize_per_channel(*tensors, axis, QUANTIZED[dtype])
        got = ours.quantize_per_channel(x, scales, zeros, axis, dtype, dialect="pytorch-2.13")
        assert_same_bits(got, to_numpy(real), x)
        q = sb.Quantized(got, sb.Affine(scales, zeros, dtype, axis))
        assert_same_bits(sb.dequantize(q, "pytorch"), to_numpy(real.dequantize()))


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_add(dtype):
    a, b = inputs.code_pairs(dtype)
    dialects = ["pytorch-2.13"] + ["pytorch"] * (dtype != "int32")
    for index, scales in enumerate(inputs.scale_triples()):
        zeros = (5 * index, 3, 2 * index + 1)
        if dtype == "int32":
            a, b = a >> 1, b >> 1
        grids = [sb.Affine(scale, zero, dtype) for scale, zero in zip(scales, zeros, strict=True)]
        pair = (quantized(a, scales[0], zeros[0]), quantized(b, scales[1], zeros[1]))
        real = call(torch.ops.quantized.add, *pair, scales[2], zeros[2])
        for dialect in dialects:
            assert_same_bits(sb.add((a, grids[0]), (b, grids[1]), grids[2], dialect).codes, real)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("low", "high"), [(0, 255), (-128, 127), (0, 127), (-127, 127), (-8, 7), (0, 15)]
)
def test_observers(low, high, symmetric):
    x, span = inputs.samples(), sb.Int(low, high)
    settings = {"dtype": torch.qint8 if low else torch.quint8}
    if span.steps != 255:
        settings |= {"quant_min": low, "quant_max": high}
    kind = "symmetric" if symmetric else "affine"
    for observer, axis in (
        (MinMaxObserver(qscheme=getattr(torch, f"per_tensor_{kind}"), **settings), None),
        (PerChannelMinMaxObserver(qscheme=getattr(torch, f"per_channel_{kind}"), **settings), 0),
    ):
        observer(to_torch(x))
        scale, zero_point = map(to_numpy, observer.calculate_qparams())
        params = sb.calibrate(x, sb.Dynamic(span, axis, symmetric=symmetric), "pytorch")
        assert_same_bits(np.atleast_1d(params.scale), scale)
        assert np.atleast_1d(params.zero_point).tolist() == zero_point.tolist()


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("low", "high"), [(0, 255), (-128, 127), (0, 127), (-127, 127), (-8, 7)])
def test_fused_observer(low, high, symmetric):
    x, on = inputs.samples(), torch.ones(1, dtype=torch.long)
    dynamic = sb.Dynamic(sb.Int(low, high), 0, symmetric=symmetric)
    ties = sb.calibrate(x, dynamic, "pytorch-fused").scale[:, None] * np.float32(
        np.arange(-9, 9) + 0.5
    )
    x = np.hstack([x, ties.clip(x.min(1, keepdims=True), x.max(1, keepdims=True))])
    state = [torch.tensor([]), torch.tensor([]), torch.ones(1), torch.zeros(1, dtype=torch.int32)]
    y = call(
        torch.fused_moving_avg_obs_fake_quant,
        x,
        on,
        on,
        *state,
        0.01,
        low,
        high,
        0,
        True,
        symmetric,
    )
    params = sb.calibrate(x, dynamic, "pytorch-fused")
    assert_same_bits(params.scale, to_numpy(state[2]))
    assert_same_bits(params.zero_point, to_numpy(state[3]))
    assert_same_bits(sb.fake_quantize(x, dynamic, "pytorch-fused"), y)


@pytest.mark.parametrize("real", [np.float32, np.float16, FLOAT_TYPES[3]])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_decomposed_per_tensor(dtype, real):
    span = sb.Int.of(dtype)
    for scale, zero in inputs.grids(span.min, span.max):
        x = inputs.near_ties(scale, zero, span.min, span.max, real)
        grid = (scale, zero, span.min, span.max, getattr(torch, dtype))
        q = sb.quantize(x, sb.Affine(scale, zero, dtype), "pytorch-decomposed")
        assert_same_bits(q.codes, call(decomposed.quantize_per_tensor, x, *grid), x)
        for out in (real, np.float64):
            y = call(
                decomposed.dequantize_per_tensor,
                q.codes,
                *grid,
                out_dtype=to_torch(x.astype(out)).dtype,
            )
            assert_same_bits(sb.dequantize(q, "pytorch-decomposed", out), y, q.codes)


@pytest.mark.parametrize("scale_type", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_decomposed_per_channel(dtype, scale_type):
    span = sb.Int.of(dtype)
    scales, zeros, x = inputs.channels(span.min, span.max)
    scales = scales.astype(scale_type)
    grid = (scales, zeros, 0, span.min, span.max, getattr(torch, dtype))
    q = sb.quantize(x, sb.Affine(scales, zeros, dtype, 0), "pytorch-decomposed")
    assert_same_bits(q.codes, call(decomposed.quantize_per_channel, x, *grid), x)
    assert_same_bits(
        sb.dequantize(q, "pytorch-decomposed"),
        call(decomposed.dequantize_per_channel, q.codes, *grid),
    )


@pytest.mark.parametrize("symmetric", [False, True])
def test_decomposed_choice_of_parameters(symmetric):
    choose = decomposed.choose_qparams_symmetric if symmetric else decomposed.choose_qparams
    for x in inputs.samples(40):
        scale, zero_point = call(choose.tensor, x, -128, 127, 2.0**-23, torch.int8)
        params = sb.calibrate(x, sb.Dynamic("int8", symmetric=symmetric), "pytorch-decomposed")
        assert (params.scale, params.zero_point) == (scale.item(), zero_point.item())
