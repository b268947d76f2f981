"""The tensors, allocators and streams of the frameworks that call the CUDA kernels."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.layer.kernels.gpu.arrays import DeviceArray


class Stream(Protocol):
    @property
    def ptr(self) -> int: ...


class ArrayLibrary(Protocol):
    def is_on_gpu(self, given: Any) -> bool: ...

    def stream(self) -> Stream:
        """The stream that is current in this thread."""

    def view(self, given: Any) -> DeviceArray: ...

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray: ...

    def owns(self, array: DeviceArray) -> bool: ...

    def export(self, array: DeviceArray) -> Any:
        """The framework's tensor for an array that `empty` made, or for a transpose of one."""


class CuPy:
    """CuPy's arrays and, through DLPack, those of any other library."""

    def __init__(self, cupy: Any, gpu: int) -> None:
        self._cupy, self._gpu = cupy, gpu

    def is_on_gpu(self, given: Any) -> bool:
        return True

    def stream(self) -> Stream:
        stream: Stream = self._cupy.cuda.get_current_stream()
        return stream

    def view(self, given: Any) -> DeviceArray:
        if not isinstance(given, self._cupy.ndarray):
            try:
                given = self._cupy.from_dlpack(given)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise NormfoldError(f"DLPack cannot pass this tensor: {error}") from error
        address, dtype = given.data.ptr, given.dtype
        if address:  # An empty array is on no GPU; the layer has its own words for that.
            _check_gpu(given.data.device_id, self._gpu)
        strides = None if given.flags.c_contiguous else given.strides
        if any(offset % dtype.itemsize for offset in (address, *(strides or ()))):
            raise NormfoldError(f"The tensor's values are not aligned as {dtype}. Pass a copy.")
        return DeviceArray(given, address, given.shape, dtype, strides)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        array = self._cupy.empty(shape, dtype)
        return DeviceArray(array, array.data.ptr, shape, dtype)

    def owns(self, array: DeviceArray) -> bool:
        return isinstance(array.owner, self._cupy.ndarray)

    def export(self, array: DeviceArray) -> Any:
        if array.c_contiguous and array.shape == array.owner.shape:
            return array.owner
        return self._cupy.ndarray(array.shape, array.dtype, array.owner.data, array.strides)


class _TorchStream(NamedTuple):
    ptr: int


class Torch:
    """Read directly, since DLPack's handshake would take longer than a small tensor's kernel."""

    def __init__(self, torch: Any, gpu: int) -> None:
        self._torch, self._gpu = torch, gpu
        self._device = torch.device("cuda", gpu)
        names = ("float32", "float16", "float64")
        self._to_numpy = {getattr(torch, name): np.dtype(name) for name in names}
        self._from_numpy = {dtype: theirs for theirs, dtype in self._to_numpy.items()}

    def is_on_gpu(self, given: Any) -> bool:
        return bool(given.is_cuda)

    def stream(self) -> Stream:
        # What Triton and torch.compile call: the public way builds a Stream object each time.
        return _TorchStream(self._torch._C._cuda_getCurrentRawStream(self._gpu))

    def view(self, given: Any) -> DeviceArray:
        if (dtype := self._to_numpy.get(given.dtype)) is None:
            raise NormfoldError(
                f"CUDA takes float32 and float16, not {given.dtype}. Cast it first."
            )
        if given.requires_grad and self._torch.is_grad_enabled():
            raise NormfoldError(
                "The tensor requires a gradient, which autograd cannot take through this layer. "
                "Pass tensor.detach(), and use the layer's own backward."
            )
        if given.layout is not self._torch.strided or given.is_neg():
            raise NormfoldError("The tensor is sparse or lazily negated. Pass a dense copy.")
        _check_gpu(given.get_device(), self._gpu)
        strides = None
        if not given.is_contiguous():
            strides = tuple(stride * dtype.itemsize for stride in given.stride())
        return DeviceArray(given, given.data_ptr(), tuple(given.shape), dtype, strides)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        tensor = self._torch.empty(shape, dtype=self._from_numpy[dtype], device=self._device)
        return DeviceArray(tensor, tensor.data_ptr(), shape, dtype)

    def owns(self, array: DeviceArray) -> bool:
        return isinstance(array.owner, self._torch.Tensor)

    def export(self, array: DeviceArray) -> Any:
        if array.c_contiguous and array.shape == array.owner.shape:
            return array.owner
        strides = [stride // array.dtype.itemsize for stride in array.strides]
        return array.owner.as_strided(array.shape, strides)


def _check_gpu(found: int, expected: int) -> None:
    if found != expected:
        raise NormfoldError(
            f"The tensor is on GPU {found}, but the layer runs on GPU {expected}, which was "
            "current when the first layer was made. Use one GPU in each process."
        )
