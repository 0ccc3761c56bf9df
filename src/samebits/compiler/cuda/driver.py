"""The CUDA driver calls that load kernels. None of them waits for the GPU."""

from functools import cache
from typing import Any

from samebits.compiler import llvm
from samebits.compiler.cuda.map_kernel import NAME
from samebits.compiler.cuda.ptx import ARCHITECTURES, Kernel, ptx

ENTRY_POINTS = ("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel")
_ABI_VERSION = 12000  # that generated code calls them with


class CudaError(ValueError):
    """An array is on a GPU that cannot be used."""


def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise CudaError(
            "The array is on a GPU, which needs the package cuda-bindings. "
            "Install samebits with its 'cuda' extra."
        ) from None
    return driver


def check(status: int) -> None:
    if status:
        raise CudaError(f"A launch failed with {bindings().CUresult(status).name}.")


class Device:
    """One GPU, through its primary context, which PyTorch, CuPy and JAX all use."""

    def __init__(self, ordinal: int) -> None:
        self._api = api = bindings()
        try:
            self._call(api.cuInit, 0)
        except (RuntimeError, CudaError) as error:
            raise CudaError(f"The array is on a GPU, but no NVIDIA driver works: {error}") from None
        handle = self._call(api.cuDeviceGet, ordinal)
        attribute = api.CUdevice_attribute
        major, minor = (
            self._call(api.cuDeviceGetAttribute, which, handle)
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        usable = [number for number in ARCHITECTURES if number <= 10 * major + minor]
        if not usable:
            raise CudaError(f"GPU {ordinal} has compute capability {major}.{minor}, below 7.0.")
        self.architecture = f"sm_{usable[-1]}"
        self._context = self._call(api.cuDevicePrimaryCtxRetain, handle)
        self.context = int(self._context)
        self.entry_points = [
            int(self._call(api.cuGetProcAddress, name.encode(), _ABI_VERSION, 0))
            for name in ENTRY_POINTS
        ]
        self._functions: dict[Kernel, int] = {}

    def function(self, spec: Kernel) -> int:
        with llvm.LOCK:
            if spec not in self._functions:
                self._functions[spec] = self._load(ptx(spec, self.architecture))
            return self._functions[spec]

    def _load(self, text: str) -> int:
        self._call(self._api.cuCtxPushCurrent, self._context)
        try:
            module = self._call(self._api.cuModuleLoadData, text.encode() + b"\0")
            return int(self._call(self._api.cuModuleGetFunction, module, NAME.encode()))
        finally:
            self._call(self._api.cuCtxPopCurrent)

    def _call(self, function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status:
            raise CudaError(f"{function.__name__} failed with {status.name}.")
        return results[0] if results else None


device = cache(Device)
