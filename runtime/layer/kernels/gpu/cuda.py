"""The device "cuda": CUDA kernels that CuPy compiles and launches, on CuPy or PyTorch tensors."""

import functools
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.gpu.arrays import DeviceArray, MemoryPool, size_class
from normfold.runtime.layer.kernels.gpu.frameworks import ArrayLibrary, CuPy, Stream, Torch
from normfold.runtime.layer.kernels.gpu.launches import GpuKernels
from normfold.runtime.layer.kernels.gpu.memory import FLOAT16, FLOAT32, Operands, Variant
from normfold.runtime.layer.kernels.gpu.plan import THREADS, LaunchPiece
from normfold.runtime.layer.kernels.gpu.sources import cuda_source
from normfold.runtime.layer.kernels.host import host_view

_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_BLOCK = (THREADS,)


def import_cupy() -> Any:
    """CuPy, once it is known to see a GPU."""
    if sys.platform == "darwin":
        raise NormfoldError("CUDA does not run on a Mac; use the device 'gpu'.")
    try:
        import cupy
    except ImportError as error:
        raise NormfoldError(
            "CuPy is missing or does not load. With an NVIDIA GPU: pip install 'normfold[cuda]'."
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise NormfoldError(f"CuPy finds no usable NVIDIA GPU and driver ({error}).") from error
    return cupy


def describe() -> str:
    runtime = import_cupy().cuda.runtime
    return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())


class CudaKernels(GpuKernels):
    """Work goes to the current stream of the framework whose tensor this thread passed last.

    That framework also allocates the results. When the stream changes, the new one first waits
    for the old, so weights and scratch memory are always used in the order of the calls.
    """

    def __init__(self, cupy: Any) -> None:
        self.dtypes = (FLOAT32, FLOAT16)
        self.pack_widths = {4: 4, 2: 8}
        self.window = 1 << 31  # Keeps the kernels' indices within 32 bits.
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        self._gpu: int = self._runtime.getDevice()
        self._default = CuPy(cupy, self._gpu)
        self._frameworks: dict[type, ArrayLibrary] = {cupy.ndarray: self._default}
        self._torch: Torch | None = None
        self._caller = threading.local()
        self._lock = threading.RLock()
        self._stream = self._default.stream()
        self._handover = cupy.cuda.Event(disable_timing=True)
        self._pool = MemoryPool(cupy.cuda.Memory)
        self._function = functools.cache(self._compile)
        self._function(Variant("copy"), "copy")  # A missing compiler shows now, not in a call.

    def view(self, given: Any) -> Any:
        if type(given) is DeviceArray:
            return given
        if (framework := self._framework_of(given)) is None:
            return host_view(given, "a CuPy, PyTorch or other DLPack tensor")
        self._caller.framework = framework
        with self._lock:
            self._follow_caller()  # Whatever runs next must come after what wrote this tensor.
        return framework.view(given)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        return self._framework().empty(shape, dtype)

    def hand_back(self, tensor: DeviceArray, like: Any) -> Any:
        if (framework := self._framework_of(like)) is None:
            return self.to_numpy(tensor)
        self._caller.framework = framework
        with self._lock:
            self._follow_caller()
        return framework.export(tensor if framework.owns(tensor) else self.copy(tensor))

    def _framework(self) -> ArrayLibrary:
        return getattr(self._caller, "framework", self._default)

    def _framework_of(self, given: Any) -> ArrayLibrary | None:
        """None for what is not on a GPU."""
        if (framework := self._frameworks.get(type(given))) is None:
            torch = sys.modules.get("torch")
            if torch is not None and isinstance(given, torch.Tensor):
                self._torch = self._torch or Torch(torch, self._gpu)
                framework = self._frameworks[type(given)] = self._torch
            else:
                where = getattr(given, "__dlpack_device__", None)
                return self._default if where is not None and where()[0] in _DLPACK_CUDA else None
        return framework if framework.is_on_gpu(given) else None

    def _follow_caller(self) -> Stream:
        if (current := self._runtime.getDevice()) != self._gpu:
            raise NormfoldError(
                f"The layer runs on GPU {self._gpu}, but GPU {current} is current. "
                "Use one GPU in each process."
            )
        stream = self._framework().stream()
        # A replay would write to scratch memory that has since been lent to other weights.
        if stream.ptr and self._runtime.streamIsCapturing(stream.ptr):
            raise NormfoldError("The layer cannot be captured in a CUDA graph. Call it outside.")
        if stream.ptr != self._stream.ptr:
            self._runtime.eventRecord(self._handover.ptr, self._stream.ptr)
            self._runtime.streamWaitEvent(stream.ptr, self._handover.ptr)
            self._stream = stream
        return stream

    def _results(self, count: int, channels: int) -> list[DeviceArray]:
        framework = self._framework()
        return [framework.empty((channels,), FLOAT32) for _ in range(count)]

    def _own_vector(self, size: int) -> DeviceArray:
        lease = self._pool.take(size_class(4 * size))
        return DeviceArray(lease, lease.memory.ptr, (size,), FLOAT32)

    def _upload(self, target: DeviceArray, values: Array) -> None:
        self._transfer(target.address, values.ctypes.data, values.nbytes)

    def _download(self, tensor: DeviceArray) -> Array:
        values = np.empty(tensor.shape, tensor.dtype)
        self._transfer(values.ctypes.data, tensor.address, values.nbytes)
        return values

    def _transfer(self, target: int, source: int, size: int) -> None:
        runtime = self._runtime
        with self._lock:
            stream = self._follow_caller().ptr
            runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream)
            runtime.streamSynchronize(stream)

    def _compile(self, program: Variant, kernel: str) -> Any:
        return self._cupy.RawKernel(cuda_source(program), kernel).kernel

    def _launch(
        self,
        program: Variant,
        kernel: str,
        piece: LaunchPiece,
        operands: Operands,
        vectors: Sequence[int],
        scalars: bytes,
    ) -> None:
        function = self._function(program, kernel)
        tensors = [0 if array is None else array.address + piece.start for array in operands]
        data = struct.pack(f"<{3 + len(vectors)}Q", *tensors, *vectors) + piece.walk + scalars
        # CuPy passes an array of one element by value: here, the kernel's whole struct.
        arguments = np.frombuffer(data, f"V{len(data)}")
        with self._lock:
            function((piece.blocks,), _BLOCK, (arguments,), 0, self._follow_caller())


def open_kernels() -> CudaKernels:
    cupy = import_cupy()
    try:
        return CudaKernels(cupy)
    except Exception as error:  # CuPy's compiler, loader and driver errors share no other base.
        cause = str(error).strip().partition("\n")[0]
        raise NormfoldError(
            f"CuPy cannot compile for this GPU or load onto it ({cause}). "
            "pip install 'normfold[cuda]' brings the compiler and its headers."
        ) from error
