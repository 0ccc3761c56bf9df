"""A stand-in for the CUDA driver, whose GPU is this CPU.

It is handed real PTX, and runs the IR that the PTX came from, once for each thread of the grid.
Threads are greenlets, so that they can wait for each other. Arguments are checked as the
driver's documentation specifies, and so is the alignment of every load and store.
"""

import ctypes
import itertools
import re
import threading
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from unittest import mock

import numpy as np
from cuda.bindings import driver as real
from greenlet import getcurrent, greenlet
from llvmlite import binding

from samebits.arrays import repeating
from samebits.arrays.cache import CALLS
from samebits.arrays.call_key import READERS
from samebits.arrays.device import DeviceCall, travels_by_value
from samebits.arrays.numpy import spec_of
from samebits.compiler import llvm
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cuda import driver, map_kernel
from samebits.compiler.cuda.team import WARP
from tests.support.interpreter import running_on

OK, Status = real.CUresult.CUDA_SUCCESS, real.CUresult
_sources, _entries, _names = {}, {}, itertools.count()
_registers = (ctypes.c_int64 * 4)()  # block, thread, threads in a block, misaligned bits
BARRIER = object()
_drivers = []  # generated code may keep the addresses of their functions


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_uint32, *[ctypes.c_int32] * 3)
def _shuffle(members, word, distance, clamp):
    return getcurrent().parent.switch((members, word, distance, clamp))


@ctypes.CFUNCTYPE(None, ctypes.c_int32)
def _barrier(_):
    getcurrent().parent.switch(BARRIER)


binding.add_symbol("simulated_barrier", ctypes.cast(_barrier, ctypes.c_void_p).value)
binding.add_symbol("simulated_shuffle", ctypes.cast(_shuffle, ctypes.c_void_p).value)
_real_ptx = driver.ptx


def _recording_ptx(spec, architecture):
    text = _real_ptx(spec, architecture)
    _sources[text] = spec
    return text


def _for_host(source, name):
    def register(index):
        return f"ptr inttoptr (i64 {ctypes.addressof(_registers) + 8 * index} to ptr)"

    def noting_alignment(access):
        n = next(_names)
        return (
            f"%a{n} = ptrtoint ptr addrspace(1) {access[1]} to i64\n%b{n} = and i64 %a{n}, "
            f"{int(access[2]) - 1}\n"
            f"atomicrmw or {register(3)}, i64 %b{n} monotonic\n{access[0].rsplit(',', 1)[0]}, "
            "align 1"
        )

    source = re.sub(r'ptx_kernel|byval\(.*?\)|"nvvm\S+', "", source).replace(
        f"@{map_kernel.NAME}(", f"@{name}("
    )
    for index, special in enumerate(("ctaid", "tid", "ntid")):
        source = source.replace(
            f"call i32 @llvm.nvvm.read.ptx.sreg.{special}.x()", f"load i32, {register(index)}"
        )
    source = re.sub(
        r"^.*, ptr addrspace\(1\) (%\w+), align (\d+)$", noting_alignment, source, flags=re.M
    )
    source = source.replace("llvm.nvvm.shfl.sync.bfly.i32", "simulated_shuffle")
    source = source.replace("llvm.nvvm.bar.sync", "simulated_barrier")
    assert "nvvm" not in source
    return f"""{source}
        declare i32 @simulated_shuffle(i32, i32, i32, i32)
        declare void @simulated_barrier(i32)"""


def _entry(spec):
    if spec not in _entries:
        name, source = f"simulated{next(_names)}", spec.ir()
        with llvm.LOCK:
            address = jit().load(_for_host(source, name), name)
        _entries[spec] = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address), "shfl" in source
    return _entries[spec]


def _run_together(function, parameter, numbers):
    """Each thread runs until it shuffles or waits. It goes on when all that it names are there."""
    threads, waiting = {number: greenlet(function) for number in numbers}, {}
    answers = dict.fromkeys(numbers, parameter)
    while answers:
        for number, answer in answers.items():
            _registers[1] = number
            request = threads[number].switch(answer)
            waiting |= {} if threads[number].dead else {number: request}
        if BARRIER in waiting.values():
            assert list(waiting.values()) == [BARRIER] * _registers[2]
            answers = dict.fromkeys(waiting)
        else:
            answers = {number: _shuffled(number, waiting) for number in waiting}
        waiting = {}


def _shuffled(number, waiting):
    (members, _, distance, clamp), lane = waiting[number], number % WARP
    assert clamp == WARP - 1
    assert members >> lane & members >> (lane ^ distance) & 1
    assert waiting[number ^ distance][::2] == (members, distance)
    if not members & (1 << lane) - 1:
        named = (number - lane + other for other in range(WARP) if members >> other & 1)
        assert all(waiting[other][0] == members for other in named)
    return waiting[number ^ distance][1]


class Driver:
    """The calls that may be made. Any other, such as one that waits or copies, is an error."""

    CUdevice_attribute, CUresult = real.CUdevice_attribute, real.CUresult

    def __init__(self, capabilities=((9, 0), (8, 6))):
        self.capabilities, self.initialised = capabilities, False
        self.launches, self._local = [], threading.local()
        self._functions, self.faults = [], []
        pointer, unsigned = ctypes.c_void_p, ctypes.c_uint
        self._entry_points = {
            b"cuCtxGetCurrent": self._in_c(self._get_current, ctypes.POINTER(ctypes.c_size_t)),
            b"cuCtxPushCurrent": self._in_c(
                lambda c: self.cuCtxPushCurrent(real.CUcontext(c)), pointer
            ),
            b"cuCtxPopCurrent": self._in_c(lambda _: self.cuCtxPopCurrent(), pointer),
            b"cuLaunchKernel": self._in_c(self._launch, pointer, *[unsigned] * 7, *[pointer] * 3),
        }

    def _in_c(self, function, *types):
        def call(*arguments):
            try:
                return function(*arguments)[0].value
            except BaseException as error:
                self.faults.append(error)
                return Status.CUDA_ERROR_UNKNOWN.value

        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)

    def cuGetProcAddress(self, name, version, flags):
        assert (version, flags) == (12000, 0)
        return OK, ctypes.cast(self._entry_points[name], ctypes.c_void_p).value, None

    @property
    def stack(self):
        return self._local.__dict__.setdefault("contexts", [])

    def cuInit(self, flags):
        self.initialised = flags == 0
        return (OK if self.initialised else Status.CUDA_ERROR_INVALID_VALUE,)

    def cuDeviceGet(self, ordinal):
        if not self.initialised:
            return Status.CUDA_ERROR_NOT_INITIALIZED, None
        if not 0 <= ordinal < len(self.capabilities):
            return Status.CUDA_ERROR_INVALID_DEVICE, None
        return OK, real.CUdevice(ordinal)

    def cuDeviceGetAttribute(self, attribute, device):
        part = ["MAJOR", "MINOR"].index(
            attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        )
        return OK, self.capabilities[int(device)][part]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, real.CUcontext(100 + int(device))

    def _get_current(self, context):
        context[0] = 100 + self.stack[-1] if self.stack else 0
        return (OK,)

    def cuCtxPushCurrent(self, context):
        assert isinstance(context, real.CUcontext)
        self.stack.append(int(context) - 100)
        return (OK,)

    def cuCtxPopCurrent(self):
        return (
            (OK, real.CUcontext(100 + self.stack.pop()))
            if self.stack
            else (Status.CUDA_ERROR_INVALID_CONTEXT, None)
        )

    def cuModuleLoadData(self, image):
        if not self.stack:
            return Status.CUDA_ERROR_INVALID_CONTEXT, None
        text, terminator = image[:-1].decode(), image[-1]
        major, minor = self.capabilities[self.stack[-1]]
        if terminator or int(re.search(r"\.target sm_(\d+)", text)[1]) > 10 * major + minor:
            return Status.CUDA_ERROR_INVALID_PTX, None
        return OK, (self.stack[-1], text)

    def cuModuleGetFunction(self, module, name):
        found = f".entry {name.decode()}(" in module[1]
        self._functions.append(module)
        return (
            (OK, real.CUfunction(len(self._functions)))
            if found
            else (Status.CUDA_ERROR_NOT_FOUND, None)
        )

    def _launch(
        self,
        function,
        blocks,
        grid_y,
        grid_z,
        threads,
        block_y,
        block_z,
        shared,
        stream,
        parameters,
        extra,
    ):
        ordinal, text = self._functions[function - 1]
        if self.stack[-1:] != [ordinal]:
            return (Status.CUDA_ERROR_INVALID_HANDLE,)
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and parameters and not extra):
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        assert (grid_y, grid_z, block_y, block_z, shared) == (1, 1, 1, 1, 0)
        (size,) = map(int, re.findall(r"\.param \.align 8 \.b8 \w+\[(\d+)\]", text))
        assert size <= 4096
        copy = ctypes.create_string_buffer(
            ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, size)
        )
        self.launches.append((ordinal, stream or 0, _sources[text]))
        entry, shuffles = _entry(_sources[text])
        # Backwards, since a GPU promises no order.
        _registers[2] = threads
        for _registers[0] in reversed(range(blocks)):
            if shuffles:
                _run_together(entry, copy, range(threads))
            else:
                for _registers[1] in range(threads):
                    entry(copy)
        misaligned, _registers[3] = _registers[3], 0
        return (Status.CUDA_ERROR_MISALIGNED_ADDRESS if misaligned else OK,)


@contextmanager
def simulated_driver(**options):
    api = Driver(**options)
    _drivers.append(api)
    CALLS.clear()
    driver.device.cache_clear()
    with (
        mock.patch.object(driver, "bindings", lambda: api),
        mock.patch.object(driver, "ptx", _recording_ptx),
    ):
        yield api
    driver.device.cache_clear()
    CALLS.clear()
    assert not api.stack
    assert not api.faults


def aligned_empty(spec):
    memory = np.full(spec.nbytes + 256, 0xA5, np.uint8)
    return np.ndarray(spec.shape, spec.type, memory, -memory.ctypes.data % 256, spec.strides)


class OnGpu(np.ndarray):
    """An array in the simulated GPU's memory."""


READERS[OnGpu] = (attrgetter("ctypes.data"), attrgetter("dtype", "shape", "strides"))
repeating.start()
_repeat = repeating.repeat


def _arrays(request, operands, out):
    count = len(request.operator.tensors)
    arrays = operands if out is None else (*operands, out)
    return tuple(
        a if count <= index < len(operands) and travels_by_value(a) else a.view(OnGpu)
        for index, a in enumerate(arrays)
    )


def prepared(request, operands, out=None):
    arrays = _arrays(request, operands, out)
    return DeviceCall(request, arrays, list(map(spec_of, arrays)), out is not None)


def _execute(request, operands, out=None):
    def allocator(spec):
        return partial(aligned_empty, spec)

    def prepare(*_):
        call = prepared(request, operands, out)
        return call.prepared(0, int, list(map(allocator, call.results)), allocator)

    with mock.patch.object(repeating, "repeat", _repeat):
        results = repeating.run(prepare, request, _arrays(request, operands, out), None)
    return results if out is None else [out, *results]


def on_simulated_gpu(function, *args, **kwargs):
    """Makes a call on NumPy arrays as if they were in a GPU's memory."""
    with running_on(_execute):
        return function(*args, **kwargs)
