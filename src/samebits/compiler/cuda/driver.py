"""The CUDA driver calls that load and launch kernels. None of them waits for the GPU."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from samebits.compiler import llvm
from samebits.compiler.cuda.map_kernel import NAME
from samebits.compiler.cuda.ptx import ARCHITECTURES, Kernel, ptx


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
        self._functions: dict[Kernel, Any] = {}

    def is_current(self) -> bool:
        """The calling thread may have another GPU's context, or none yet."""
        status, context = self._api.cuCtxGetCurrent()
        if status:
            raise CudaError(f"cuCtxGetCurrent failed with {status.name}.")
        return int(context) == int(self._context)

    @contextmanager
    def current(self) -> Iterator[None]:
        self._call(self._api.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            self._call(self._api.cuCtxPopCurrent)

    def function(self, spec: Kernel) -> Any:
        with llvm.LOCK:
            if spec not in self._functions:
                image = ptx(spec, self.architecture).encode() + b"\0"
                module = self._call(self._api.cuModuleLoadData, image)
                self._functions[spec] = self._call(
                    self._api.cuModuleGetFunction, module, NAME.encode()
                )
            return self._functions[spec]

    def launch(
        self, function: Any, blocks: int, threads: int, stream: int, words: "array[int]"
    ) -> None:
        """`words` is the one parameter, and then room for the list of parameters' addresses.

        The driver copies both before it returns.
        """
        words[-1], count = words.buffer_info()
        addresses = words[-1] + 8 * (count - 1)
        (status,) = self._api.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, 0, stream, addresses, 0
        )
        if status:
            raise CudaError(f"cuLaunchKernel failed with {status.name}.")

    def _call(self, function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status:
            raise CudaError(f"{function.__name__} failed with {status.name}.")
        return results[0] if results else None


device = cache(Device)
