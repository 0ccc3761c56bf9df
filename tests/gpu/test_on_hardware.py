"""What only a real GPU can show. `python -m benchmarks.gpu` runs these, and then the benchmark."""

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.compat import pytorch as ours
from samebits.torch import FakeQuantize
from tests.runtimes.pytorch import QUANTIZED, to_numpy, to_torch
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits, differing
from tests.support.frameworks import assert_same_as_numpy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
DEVICE = "cuda"
CHUNK = 1 << 27


def on_gpu(array):
    return to_torch(array).to(DEVICE)


@pytest.mark.parametrize("real", calls.FLOAT_TYPES)
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_the_gpu_equals_the_cpu(dialect, real):
    for axis, block_size in ((None, None), (0, None), (1, None), (1, 32)):
        for call in calls.every_operator(dialect, (37, 96), real, "int8", axis, block_size):
            assert_same_as_numpy(call, on_gpu, to_numpy, torch.Tensor)


@pytest.mark.parametrize(("shape", "axis", "block_size"), calls.LARGE_LAYOUTS)
def test_large_layouts(shape, axis, block_size):
    for call in calls.every_operator("pytorch", shape, np.float32, "int8", axis, block_size):
        assert_same_as_numpy(call, on_gpu, to_numpy, torch.Tensor)


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries(library):
    module = pytest.importorskip(library)
    array_type = type(module.asarray([1.0]))
    for call in calls.every_operator("pytorch", (300, 301), axis=0):
        assert_same_as_numpy(
            call, module.asarray, lambda a: np.asarray(getattr(a, "get", lambda: a)()), array_type
        )


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_pytorch_cuda_equals_pytorchs_kernels(dtype):
    span = sb.Int.of(dtype)
    scales, zeros, rows = inputs.channels(span.min, span.max)
    per_channel = (rows, scales, zeros, (0,), "channel")
    for x, scale, zero, axis, kind in (
        per_channel,
        *((*own, (), "tensor") for own in zip(rows, scales, zeros, strict=True)),
    ):
        grid = (on_gpu(scale), on_gpu(zero)) if axis else (float(scale), int(zero))
        theirs = getattr(torch, f"quantize_per_{kind}")(on_gpu(x), *grid, *axis, QUANTIZED[dtype])
        q = sb.quantize(on_gpu(x), sb.Affine(*grid, dtype, *axis), "pytorch-cuda")
        assert_same_bits(to_numpy(q.codes), to_numpy(theirs), x)
        assert_same_bits(to_numpy(sb.dequantize(q, "pytorch-cuda")), to_numpy(theirs.dequantize()))

        for name, zero_type in (
            (f"fake_quantize_per_{kind}_affine", np.int32),
            (f"_fake_quantize_learnable_per_{kind}_affine", np.float32),
        ):
            tensor = on_gpu(x).requires_grad_()
            arguments = (
                tensor,
                on_gpu(np.float32(scale).ravel()),
                on_gpu(zero_type(zero).ravel()),
                *axis,
                span.min,
                span.max,
            )
            pair = (
                getattr(ours, name.lstrip("_"))(*arguments, dialect="pytorch-cuda"),
                getattr(torch, name)(*arguments),
            )
            assert_same_bits(*map(to_numpy, pair), x)
            assert_same_bits(
                *(to_numpy(torch.autograd.grad(y, tensor, tensor.detach())[0]) for y in pair), x
            )


def test_pytorch_cudas_learned_terms():
    scales, zeros, rows = inputs.channels(0, 255)
    arrays = (rows.reshape(-1, 1), *(np.float32(a).repeat(rows.shape[1]) for a in (scales, zeros)))
    tensors = [on_gpu(array).requires_grad_() for array in arrays]
    theirs = torch._fake_quantize_learnable_per_channel_affine(*tensors, 0, 0, 255, 0.37)
    mine = ours.fake_quantize_learnable_per_channel_affine(
        *tensors, 0, 0, 255, 0.37, dialect="pytorch-cuda"
    )
    for pair in zip(
        *(torch.autograd.grad(y, tensors, torch.ones_like(y)) for y in (mine, theirs)), strict=True
    ):
        assert_same_bits(*map(to_numpy, pair))


@pytest.mark.parametrize(
    "dialect",
    ["pytorch", "pytorch-cuda", "tensorflow", "tensorflow-qdq", "mxnet", "onnxruntime", "litert"],
)
def test_every_float32(dialect):
    grid = sb.Affine(0.1, 3)
    for start in range(0, 2**32, CHUNK):
        x = (np.arange(CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        tensor = torch.from_numpy(x).to(DEVICE)
        assert np.array_equal(
            to_numpy(sb.quantize(tensor, grid, dialect).codes), sb.quantize(x, grid, dialect).codes
        )
        assert not differing(
            to_numpy(sb.fake_quantize(tensor, grid, dialect)), sb.fake_quantize(x, grid, dialect)
        ).any()


def test_a_cuda_graph_captures_a_module_and_nothing_waits():
    module, twin = FakeQuantize().to(DEVICE), FakeQuantize()
    x = torch.randn(1 << 20, device=DEVICE)
    module(x), twin(x.cpu())
    torch.cuda.set_sync_debug_mode("error")
    module(x)
    torch.cuda.set_sync_debug_mode("default")
    twin(x.cpu())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    x.mul_(3)
    graph.replay()
    assert torch.equal(y.cpu(), twin(x.cpu()))
