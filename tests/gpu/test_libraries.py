"""Each library's streams, graphs and compilers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.torch import FakeQuantize, LearnableFakeQuantize
from tests.support import calls
from tests.support.bits import assert_same_bits
from tests.support.frameworks import assert_same_as_numpy
from tests.support.gpu import DEVICE, assert_same_tensors, on_gpu
from tests.support.training import assert_same_state

DATA = calls.tensor((300, 301), finite=True)
MEASURED = sb.Dynamic()
MODULES = [
    lambda: FakeQuantize(),
    lambda: FakeQuantize(sb.Dynamic("int8", 1), observer="fused"),
    lambda: LearnableFakeQuantize(),
    lambda: learning(LearnableFakeQuantize(sb.Dynamic("int4", 0), channels=300)),
]


def learning(module):
    module(torch.from_numpy(DATA))
    return module.enable_param_learning()


def both_passes(module, x):
    y = module(x)
    learned = [x, *(p for p in module.parameters() if p.requires_grad)]
    return y, *torch.autograd.grad(y, learned, x.detach())


@pytest.mark.parametrize("new", MODULES)
def test_a_cuda_graph_captures_a_module_and_nothing_waits(new):
    module, twin, x = new().to(DEVICE), new(), on_gpu(DATA, True)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        both_passes(module, x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            both_passes(module, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = both_passes(module, x)
    x.detach().mul_(3)
    graph.replay()
    for factor in (1, 1, 3):
        expected = both_passes(twin, torch.tensor(DATA * factor, requires_grad=True))
    for pair in zip(results, expected, strict=True):
        assert_same_tensors(*pair)
    assert_same_state(module.cpu(), twin)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(mode):
    eager = LearnableFakeQuantize().to(DEVICE).enable_param_learning()
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, mode=mode)
    for factor in (1, 2, 3, 4):
        x = on_gpu(DATA * factor, True)
        for pair in zip(both_passes(compiled, x), both_passes(eager, x), strict=True):
            assert_same_tensors(*pair)


def test_autocast():
    linear, module = torch.nn.Linear(301, 7).to(DEVICE), FakeQuantize().to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        x = linear(on_gpu(DATA))
        assert_same_tensors(module(x), FakeQuantize()(x.cpu()))


def test_torch_waits_its_turn_on_the_current_stream():
    source = on_gpu(DATA)
    x = torch.zeros_like(source)
    expected = sb.fake_quantize(source, MEASURED, "pytorch")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        y = sb.fake_quantize(x.copy_(source), MEASURED, "pytorch")
        assert not torch.cuda.current_stream().query()
        assert_same_tensors(y, expected)


def test_threads_that_have_not_used_the_gpu():
    x, out = on_gpu(DATA), torch.empty((8, *DATA.shape), device=DEVICE)
    grid = calls.affine(DATA.shape, axis=0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda own: sb.fake_quantize(x, grid, "litert", out=own), out))
    assert_same_tensors(out, on_gpu(sb.fake_quantize(DATA, grid, "litert")).expand_as(out))


def test_parameters_on_the_cpu_are_refused():
    with pytest.raises(ValueError, match="one device"):
        sb.quantize(on_gpu(DATA), sb.Affine(torch.ones(300), axis=0), "pytorch")


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for axis in (None, 0):
            for call in calls.every_operator("pytorch", DATA.shape, axis=axis):
                assert_same_as_numpy(call, cupy.asarray, cupy.asnumpy, cupy.ndarray)
        # Only work on the current stream enters the graph.
        x = cupy.asarray(DATA)
        sb.fake_quantize(x[:, ::2], MEASURED, "pytorch")
        stream.begin_capture()
        y = sb.fake_quantize(x[:, ::2], MEASURED, "pytorch")
        graph = stream.end_capture()
        x *= 3
        graph.launch()
        assert_same_bits(y.get(), sb.fake_quantize(DATA[:, ::2] * 3, MEASURED, "pytorch"))


@pytest.mark.parametrize("jit", [False, True])
def test_jax(jit):
    jax = pytest.importorskip("jax")
    assert jax.default_backend() == "gpu"
    wrap = (lambda function: jax.jit(function)()) if jit else (lambda function: function())
    for axis in (None, 0):
        for call in calls.every_operator("pytorch", DATA.shape, axis=axis):
            assert_same_as_numpy(call, jax.numpy.asarray, np.asarray, jax.Array, wrap)


def test_jax_differentiates_inside_a_loop():
    jax = pytest.importorskip("jax")

    def step(scale, x):
        def quantized(scale):
            return sb.fake_quantize(x, sb.Affine(scale, 3), "pytorch", learnable=True)

        y, pull_back = jax.vjp(quantized, scale)
        return scale * 2, (y, *pull_back(x))

    run = jax.jit(lambda x: jax.lax.scan(step, np.float32(0.1), x.reshape(10, -1))[1])
    results = (run(jax.device_put(DATA, jax.devices(kind)[0])) for kind in ("gpu", "cpu"))
    for pair in zip(*results, strict=True):
        assert_same_bits(*pair)
