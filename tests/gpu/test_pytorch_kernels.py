"""`pytorch-cuda` against PyTorch's real CUDA kernels."""

import copy

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.compat import pytorch as ours
from samebits.torch import swap
from tests.runtimes.pytorch import QUANTIZED, observed_states, observing_modules
from tests.support import calls, inputs, training
from tests.support.bits import assert_same_bits
from tests.support.gpu import DEVICE, assert_same_tensors, differing, every_float32, on_gpu

DIALECT = "pytorch-cuda"
pytestmark = pytest.mark.filterwarnings("ignore")


def grids(kind, low, high, real=np.float32):
    """(x, scale, zero point, axis), with the axis as a list of arguments."""
    scales, zeros, rows = inputs.channels(low, high, real)
    if kind == "channel":
        return [(rows, scales, zeros, [0])]
    return [(*own, []) for own in zip(rows, scales, zeros, strict=True)]


@pytest.mark.parametrize("kind", ["tensor", "channel"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_quantize_and_dequantize(dtype, kind):
    span = sb.Int.of(dtype)
    for x, scale, zero, axis in grids(kind, span.min, span.max):
        grid = (on_gpu(scale), on_gpu(zero)) if axis else (float(scale), int(zero))
        theirs = getattr(torch, f"quantize_per_{kind}")(on_gpu(x), *grid, *axis, QUANTIZED[dtype])
        q = sb.quantize(on_gpu(x), sb.Affine(*grid, dtype, *axis), DIALECT)
        assert_same_tensors(q.codes, theirs.int_repr())
        if dtype != "int32" or not axis:
            assert_same_tensors(sb.dequantize(q, DIALECT), theirs.dequantize())


def test_quantize_with_fractional_zero_points():
    ((x, scale, zero, _),) = grids("channel", 0, 255)
    x, *grid = on_gpu(x), on_gpu(np.float32(scale)), on_gpu(np.float32(zero * 0.5 + 0.25))
    theirs = torch.quantize_per_channel(x, *grid, 0, torch.quint8)
    q = sb.quantize(x, sb.Affine(*grid, "uint8", 0), DIALECT)
    assert_same_tensors(q.codes, theirs.int_repr())
    assert_same_tensors(sb.dequantize(q, DIALECT), theirs.dequantize())


def check_both_passes(name, x, scale, zero, *rest):
    x = on_gpu(x, True)
    arguments = (x, on_gpu(np.float32(scale).ravel()), on_gpu(zero.ravel()), *rest)
    pair = (
        getattr(ours, name.lstrip("_"))(*arguments, dialect=DIALECT),
        getattr(torch, name)(*arguments),
    )
    assert_same_tensors(*pair)
    assert_same_tensors(*(torch.autograd.grad(y, x, x.detach())[0] for y in pair), "dx")


@pytest.mark.parametrize("real", calls.FLOAT_TYPES)
@pytest.mark.parametrize("kind", ["tensor", "channel"])
def test_fake_quantize(kind, real):
    for ends in ((0, 255), (-128, 127), (-8, 7)):
        for x, scale, zero, axis in grids(kind, *ends, real):
            name = f"fake_quantize_per_{kind}_affine"
            check_both_passes(name, x, scale, np.int32(zero), *axis, *ends)


def test_fake_quantize_with_fractional_zero_points():
    ((x, scale, zero, _),) = grids("channel", 0, 255)
    for zeros in (np.float32(zero), np.float32(zero * 0.5 + 0.25)):
        check_both_passes("fake_quantize_per_channel_affine", x, scale, zeros, 0, 0, 255)


@pytest.mark.parametrize("kind", ["tensor", "channel"])
def test_learnable(kind):
    for ends in ((0, 255), (-128, 127)):
        for x, scale, zero, axis in grids(kind, *ends):
            name = f"_fake_quantize_learnable_per_{kind}_affine"
            check_both_passes(name, x, scale, np.float32(zero), *axis, *ends)


@pytest.mark.parametrize("kind", ["tensor", "channel"])
def test_learned_terms(kind):
    """With one element in each sum, no order is left open."""
    scales, zeros, rows = inputs.channels(0, 255)
    x, *grid = rows.reshape(-1, 1), *(np.float32(a).repeat(rows.shape[1]) for a in (scales, zeros))
    dy, name = calls.tensor(x.shape, finite=True), f"fake_quantize_learnable_per_{kind}_affine"
    parts = [slice(None)] if kind == "channel" else [[i] for i in range(0, len(x), 41)]
    for part in parts:
        tensors = [on_gpu(array[part], True) for array in (x, *grid)]
        arguments = (*tensors, *[0] * (kind == "channel"), 0, 255, 0.37)
        pair = (
            getattr(ours, name)(*arguments, dialect=DIALECT),
            getattr(torch, f"_{name}")(*arguments),
        )
        gradients = (torch.autograd.grad(y, tensors, on_gpu(dy[part])) for y in pair)
        for which, *both in zip(("x", "scale", "zero point"), *gradients, strict=True):
            assert_same_tensors(*both, which)


@pytest.mark.parametrize(("scale", "zero"), [(0.1, 3), (1 / 255, -128), (7.3e-6, 127)])
@pytest.mark.parametrize("operator", ["quantize", "fake_quantize"])
def test_every_float32(operator, scale, zero):
    grid, wrong = sb.Affine(scale, zero), []
    for x in every_float32():
        if operator == "quantize":
            theirs = torch.quantize_per_tensor(x, scale, zero, torch.qint8).int_repr()
            found = differing(sb.quantize(x, grid, DIALECT).codes, theirs)
        else:
            theirs = torch.fake_quantize_per_tensor_affine(x, scale, zero, -128, 127)
            found = differing(sb.fake_quantize(x, grid, DIALECT), theirs)
        found &= ~x.isnan()
        wrong += x[found][:1].tolist()
    assert not wrong


@pytest.mark.parametrize("module", list(observing_modules()))
def test_observers(module):
    mine = observed_states(swap(copy.deepcopy(module)), DEVICE)
    for name, expected in observed_states(module, DEVICE).items():
        assert_same_bits(mine[name], expected)


@pytest.mark.parametrize("kind", training.QCONFIGS)
def test_training_ends_with_identical_weights(kind):
    theirs, mine = training.prepared(kind).to(DEVICE), swap(training.prepared(kind)).to(DEVICE)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for model in (theirs, mine):
            training.train_through_switches(model)
    training.assert_same_state(mine, theirs)
