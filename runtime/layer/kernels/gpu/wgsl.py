"""The device "gpu": WGSL kernels through wgpu, on Metal, Vulkan or Direct3D 12."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, DTypeLike

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.engines.gpu_adapter import find_adapter
from normfold.runtime.layer.kernels.gpu.arrays import DeviceArray, Lease, size_class
from normfold.runtime.layer.kernels.gpu.launches import GpuKernels
from normfold.runtime.layer.kernels.gpu.memory import FLOAT16, FLOAT32, Operands, Variant
from normfold.runtime.layer.kernels.gpu.plan import LaunchPiece, divide_up
from normfold.runtime.layer.kernels.gpu.sources import wgsl_source
from normfold.runtime.layer.kernels.gpu.webgpu import ALIGNMENT, BufferRange, Recorder
from normfold.runtime.layer.kernels.host import host_view

_BINDINGS = ("x_in", "dy_in", "out")


class GpuArray(DeviceArray):
    """A float32 or float16 array that stays on the device "gpu" between calls of a layer.

    `GpuArray(values)` uploads, and `numpy()` waits for the device and fetches. Slices and
    `transpose` give views, as in NumPy.
    """

    __slots__ = ()

    def __init__(self, values: ArrayLike) -> None:
        kernels, array = open_kernels(), np.asarray(values)
        if array.dtype not in kernels.dtypes or not array.size:
            raise NormfoldError(
                f"A GpuArray holds at least one value of {' or '.join(map(str, kernels.dtypes))}, "
                f"not {array.dtype} of shape {array.shape}."
            )
        super().__init__(kernels.copy(array).owner, 0, array.shape, array.dtype)

    def numpy(self) -> Array:
        return open_kernels().to_numpy(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A GpuArray cannot become a NumPy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        basic = int | np.integer | slice | type(...) | None
        if not all(isinstance(part, basic) and not isinstance(part, bool) for part in parts):
            raise NormfoldError("A GpuArray takes only numbers, slices, ... and None as an index.")
        whole = self._stand_in()
        view = whole[parts if ... in parts else (*parts, ...)]
        return self.restrided(view.ctypes.data - whole.ctypes.data, view.shape, view.strides)

    def transpose(self, *axes: Any) -> Self:
        view = self._stand_in().transpose(*axes)
        return self.restrided(0, view.shape, view.strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuArray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"GpuArray(shape={self.shape}, dtype={self.dtype})"

    def _stand_in(self) -> Array:
        """An array of the same strides, never read, on which NumPy works out views."""
        return as_strided(np.empty(1, self.dtype), self.shape, self.strides)


def _array(lease: Lease, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuArray:
    array = object.__new__(GpuArray)
    DeviceArray.__init__(array, lease, address, shape, dtype)
    return array


def _buffer_of(array: DeviceArray) -> Any:
    """None for a vector, which lies in the heap."""
    memory = array.owner.memory
    return None if type(memory) is int else memory


class WgslKernels(GpuKernels):
    def __init__(self, adapter: Any) -> None:
        self.recorder = Recorder(adapter)
        self.dtypes = (FLOAT32, FLOAT16) if self.recorder.has_half else (FLOAT32,)
        self.pack_widths = {4: 4, 2: 4}
        self.window = self.recorder.largest_binding - 2 * ALIGNMENT  # Room to align both ends.
        self._pipelines: dict[tuple[Any, ...], Any] = {}

    def view(self, given: Any) -> Any:
        return given if isinstance(given, GpuArray) else host_view(given, "a GpuArray")

    def is_tensor(self, view: Any) -> bool:
        return type(view) is GpuArray and view.c_contiguous and _buffer_of(view) is not None

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuArray:
        size = divide_up(math.prod(shape) * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        return _array(self.recorder.tensors.take(size), 0, shape, dtype)

    def hand_back(self, tensor: DeviceArray, like: Any) -> Any:
        return tensor if isinstance(like, GpuArray) else self.to_numpy(tensor)

    def _own_vector(self, size: int) -> GpuArray:
        lease = self.recorder.vectors.take(size_class(4 * size))
        return _array(lease, lease.memory, (size,), FLOAT32)

    def _share_memory(self, first: DeviceArray, second: DeviceArray) -> bool:
        """Even distant parts count: one launch cannot both read and write a buffer by two names."""
        return first.owner is second.owner

    def _upload(self, target: DeviceArray, values: Array) -> None:
        self.recorder.write(_buffer_of(target), target.address, values)

    def _download(self, tensor: DeviceArray) -> Array:
        data = self.recorder.read(_buffer_of(tensor), tensor.address, tensor.nbytes)
        return data.view(tensor.dtype).reshape(tensor.shape)

    def _launch(
        self,
        program: Variant,
        kernel: str,
        piece: LaunchPiece,
        operands: Operands,
        vectors: Sequence[int],
        scalars: bytes,
    ) -> None:
        windows: list[BufferRange | None] = [None, None, None]
        names, offsets, out = list(_BINDINGS), [0, 0, 0], operands[2]
        for slot, array in enumerate(operands):
            if array is None:
                continue
            start, base = array.address + piece.start, 0
            if (buffer := _buffer_of(array)) is None:
                names[slot] = "heap"
            else:
                low, high = (start, start + piece.extent) if piece.extent else array.bounds()
                base = low - low % ALIGNMENT
                if slot < 2 and out is not None and array.owner is out.owner:
                    assert array.address == out.address  # The layer copies what overlaps in part.
                    names[slot] = "out"
                else:
                    windows[slot] = (buffer, base, divide_up(high - base, ALIGNMENT) * ALIGNMENT)
            offsets[slot] = (start - base) // (array.dtype.itemsize * program.width)

        # The shaders tell groups from single channels as they run, so one pipeline does both.
        key = (kernel, program.dtype, program.target, program.width, program.neuron, *names)
        if (pipeline := self._pipelines.get(key)) is None:
            source = wgsl_source(program, names)
            pipeline = self._pipelines[key] = self.recorder.compile(source, kernel)
        head = struct.pack(f"<{3 + len(vectors)}I", *offsets, *vectors)
        arguments = head + piece.walk + scalars + piece.blocks.to_bytes(4, "little")
        self.recorder.launch(pipeline, piece.blocks, tuple(windows), arguments)


@functools.cache
def open_kernels() -> WgslKernels:
    return WgslKernels(find_adapter())
