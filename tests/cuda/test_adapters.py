"""Each library's GPU path, with arrays in host memory that claim to be on the simulated GPU."""

import contextlib
import copy
import ctypes
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from cuda.bindings import driver as real_driver
from torchao.quantization import qat

import samebits as sb
from samebits.arrays.jax import primitive
from samebits.arrays.torch import kernels
from samebits.arrays.xla import abi, handlers
from samebits.compiler.cuda import driver, launcher
from samebits.operators.quantizing import QUANTIZE
from samebits.operators.request import Request
from samebits.torch import FakeQuantize, LearnableFakeQuantize, swap
from tests.cuda.simulator import simulated_driver
from tests.runtimes.pytorch import to_numpy, to_torch
from tests.support import calls
from tests.support.bits import assert_same_bits
from tests.support.frameworks import assert_same_as_numpy

STREAM = 0x5EED
CALLS = [
    *calls.every_operator("pytorch", (9, 40), axis=0),
    *calls.every_operator("tensorflow", (70, 70)),
]


@contextlib.contextmanager
def torch_on_gpu():
    """No tensor says that it is on the CPU, and none can be read from the host."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", False))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", True))
        stack.enter_context(mock.patch.object(kernels, "gpu_of", lambda *_: (1, lambda: STREAM)))
        for name in ("item", "__int__", "__bool__", "__float__", "tolist"):
            stack.enter_context(
                mock.patch.object(torch.Tensor, name, side_effect=AssertionError("would wait"))
            )
        yield


def through(context):
    def wrap(function):
        with context():
            return function()

    return wrap


def launched_on(gpu):
    places = {launch[:2] for launch in gpu.launches}
    gpu.launches.clear()
    return places


def test_torch(gpu):
    for call in CALLS:
        assert_same_as_numpy(call, to_torch, to_numpy, torch.Tensor, through(torch_on_gpu))
    assert launched_on(gpu) == {(1, STREAM)}


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
def test_modules_train_as_on_the_cpu_without_waiting(kind, axis, gpu):
    modules = [kind(sb.Dynamic("int4", axis), observer="fused") for _ in range(2)]
    for seed, switch in enumerate(
        ("enable_observer", "disable_fake_quant", "enable_fake_quant", "disable_observer", "train")
    ):
        results = []
        for module, place in zip(modules, (contextlib.nullcontext, torch_on_gpu), strict=True):
            getattr(module, switch)()
            x = to_torch(calls.tensor((9, 20), seed=seed, finite=True) * (seed + 1), True)
            with place():
                y = module(x)
                y.backward(x.detach())
            learned = [
                torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()
            ]
            results.append(copy.deepcopy([y.detach(), *learned, *module.state_dict().values()]))
            results[-1].append(x.grad)
        assert all(map(torch.equal, *results))
    assert launched_on(gpu) == {(1, STREAM)}


@pytest.mark.parametrize(
    "config",
    [qat.Float8FakeQuantizeConfig(), qat.IntxFakeQuantizeConfig(torch.int4, group_size=16)],
    ids=["float8", "int4"],
)
def test_torchao_modules_train_as_on_the_cpu_without_waiting(config, gpu):
    module, results = swap(qat.FakeQuantizerBase.from_config(config)), []
    for place in (contextlib.nullcontext, torch_on_gpu):
        x = to_torch(calls.tensor((9, 32), finite=True), True)
        with place():
            y = module(x)
            y.backward(x.detach())
        results.append([y, x.grad])
    assert all(map(torch.equal, *results))
    assert launched_on(gpu) == {(1, STREAM)}


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_frozen_observer_reads_nothing(axis, gpu):
    """Any read of this tensor is misaligned, which the simulator reports."""
    x = torch.frombuffer(bytearray(4 * 4000 + 1), dtype=torch.float32, offset=1).view(40, 100)
    module = FakeQuantize(sb.Dynamic("int8", axis))
    module(x.clone())
    module.disable_observer()
    step, state = module._steps[1], module._state()
    with torch_on_gpu():
        step._update(step.observe, x, state, 0.01, state.observing, state.observing, traced=False)
        with pytest.raises(driver.CudaError, match="MISALIGNED_ADDRESS"):
            step._update(
                step.observe, x, state, 0.01, state.quantizing, state.quantizing, traced=False
            )
    gpu.launches.clear()


def test_arrays_on_different_devices_are_refused():
    x, elsewhere = torch.ones(3), torch.ones(3, device="meta")
    grid = sb.Affine(0.1)
    with pytest.raises(ValueError, match="one device"), torch_on_gpu():
        sb.fake_quantize_grad(np.ones(3), x, grid, "pytorch")
    with pytest.raises(ValueError, match="one device"):
        kernels.run(Request(QUANTIZE, "pytorch", (grid._form,)), (x, elsewhere, 0))
    with pytest.raises(ValueError, match="NVIDIA GPUs, not on meta"):
        kernels.run(Request(QUANTIZE, "pytorch", (grid._form,)), (elsewhere, 0.1, 0))


class CupyArray:
    """The part of CuPy's array that its documentation promises and the adapter uses."""

    __module__ = "cupy"

    def __init__(self, shape, dtype, memptr, strides=None, ordinal=1):
        self.host = np.ndarray(shape, dtype, memptr, 0, strides)
        self.shape, self.dtype, self.strides = self.host.shape, self.host.dtype, self.host.strides
        self.data, self.device = (
            SimpleNamespace(ptr=self.host.ctypes.data),
            SimpleNamespace(id=ordinal),
        )


def to_cupy(host, blocking=False, ordinal=1):
    return CupyArray(host.shape, host.dtype, np.array(host, order="C").ravel(), ordinal=ordinal)


def test_cupy(gpu):
    cuda = SimpleNamespace(
        Device=contextlib.nullcontext,
        alloc=lambda size: np.empty(size, np.uint8),
        get_current_stream=lambda: SimpleNamespace(ptr=STREAM),
    )
    cupy = SimpleNamespace(
        ndarray=CupyArray, asarray=to_cupy, cuda=cuda, empty=lambda *a: to_cupy(np.empty(*a))
    )
    with mock.patch.dict(sys.modules, cupy=cupy):
        for call in CALLS:
            assert_same_as_numpy(call, to_cupy, lambda result: result.host, CupyArray)
        x, dynamic = calls.tensor((9, 40), finite=True), sb.Dynamic("nvfp4")
        q, wanted = (sb.quantize(own, dynamic, "modelopt") for own in (to_cupy(x), x))
        assert_same_bits(q.codes.host, wanted.codes.view(np.uint8))  # CuPy has only the bits
        assert_same_bits(sb.dequantize(q, "modelopt").host, sb.dequantize(wanted, "modelopt"))
        with pytest.raises(ValueError, match="on GPU 1"):
            sb.quantize(to_cupy(np.ones(3)), sb.Affine(to_cupy(np.ones(1), ordinal=0)), "pytorch")
    assert launched_on(gpu) == {(1, STREAM)}


def test_jax(gpu):
    """XLA's CPU back end calls the GPU's handler, in real frames but for a GPU and a stream."""
    call, places = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p), [(0, STREAM)]

    def answering(query, index):
        return call(lambda at: setattr(query.from_address(at), "answer", places[0][index]))

    get_device, get_stream = answering(abi.DeviceQuery, 0), answering(abi.StreamQuery, 1)

    @call
    def handler(address):
        frame = abi.Frame.from_buffer_copy(abi.Frame.from_address(address))
        if places:
            api = abi.Api.from_buffer_copy(frame.api.contents)
            api.get_device, api.get_stream = get_device, get_stream
            frame.api = ctypes.pointer(api)
        return call(handlers.HANDLERS[handlers.DEVICE_TARGET])(ctypes.addressof(frame))

    jax.ffi.register_ffi_target(handlers.DEVICE_TARGET, jax.ffi.pycapsule(handler), "cpu")

    def traced(function):
        def bind(request, arrays):
            return primitive.call_on_device(request, *arrays)

        with (
            mock.patch("samebits.arrays.jax.apply", bind),
            mock.patch("samebits.arrays.jax.Tracer", jax.Array),
        ):
            return jax.block_until_ready(jax.jit(function)())

    def run_all():
        for own in CALLS:
            assert_same_as_numpy(own, jax.numpy.asarray, np.asarray, jax.Array, traced)
        assert launched_on(gpu) == set(places)

    for places[0] in ((0, STREAM), (1, STREAM)):
        run_all()
    with mock.patch.object(launcher.Loaded, "run", side_effect=AssertionError("in Python")):
        places[0] = (0, STREAM + 1)
        run_all()
    places.clear()
    with pytest.raises(Exception, match=r"(?i)gpu|device"):
        traced(lambda: sb.fake_quantize(jax.numpy.ones(3), sb.Affine(0.1), "pytorch"))


def test_the_xla_structures_match_its_header():
    import re
    from pathlib import Path

    import jaxlib

    header = (Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h").read_text()
    functions = re.findall(r"^  _XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", header, re.M)
    first = abi.Api.create_error.offset
    for field, name in (
        ("create_error", "Error_Create"),
        ("get_stream", "Stream_Get"),
        ("get_device", "DeviceOrdinal_Get"),
    ):
        assert getattr(abi.Api, field).offset == first + functions.index(name) * ctypes.sizeof(
            ctypes.c_void_p
        )


def test_a_jax_function_lowers_for_a_gpu():
    function = jax.jit(lambda x: sb.fake_quantize(x, sb.Dynamic(), "pytorch"))
    assert (
        "samebits_cuda"
        in function.trace(np.ones(9, np.float32)).lower(lowering_platforms=("cuda",)).as_text()
    )


def test_a_missing_extra_or_driver_is_an_error(run_python):
    run_python(
        """
        import sys, pytest
        from samebits.compiler.cuda import driver
        with pytest.raises(ValueError, match="no NVIDIA driver works"):
            driver.Device(0)
        sys.modules["cuda.bindings"] = None
        with pytest.raises(ValueError, match="'cuda' extra"):
            driver.Device(0)
    """,
        CUDA_VISIBLE_DEVICES="",
    )


def test_the_architecture_follows_the_device():
    with simulated_driver(capabilities=((8, 7), (13, 0), (6, 1))):
        assert [driver.device(n).architecture for n in (0, 1)] == ["sm_86", "sm_120"]
        with pytest.raises(ValueError, match=r"capability 6\.1"):
            driver.device(2)
        with pytest.raises(ValueError, match="INVALID_DEVICE"):
            driver.device(3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="would launch nonsense on a real GPU")
def test_the_real_bindings_accept_our_arguments(gpu):
    """They convert their arguments before they look for a driver, and refuse wrong types."""
    device = driver.Device(0)
    device._api = real_driver
    for call in (
        lambda: device._call(real_driver.cuGetProcAddress, b"cuLaunchKernel", 12000, 0),
        lambda: device._call(real_driver.cuModuleLoadData, b"text\0"),
        lambda: device._call(real_driver.cuModuleGetFunction, real_driver.CUmodule(1), b"name"),
        lambda: device._load("text"),
    ):
        with pytest.raises((RuntimeError, driver.CudaError), match=r"(?i)driver|CUDA_ERROR"):
            call()
