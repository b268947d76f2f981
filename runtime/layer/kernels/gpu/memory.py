"""The kernel protocol's `Memory` for a GPU, on top of the few things that a back end supplies."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.gpu.arrays import DeviceArray
from normfold.runtime.layer.kernels.gpu.plan import THREADS, LaunchPiece, divide_up

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
COPY_AXES = 6

# For each axis its size and both strides, in values; then the count of values, and padding.
_COPY = struct.Struct(f"<{'Iii4x' * COPY_AXES}I12x")


class Variant(NamedTuple):
    """One compilation of a source file. `target` is the type that a copy writes."""

    source: Literal["tiles", "vectors", "copy"]
    dtype: np.dtype[Any] = FLOAT32
    width: int = 1
    grouped: bool = False
    neuron: str = "none"
    target: np.dtype[Any] = FLOAT32


Operands = tuple[DeviceArray | None, DeviceArray | None, DeviceArray | None]
"""The tensors of a launch: x and dy, which it reads, and the one that it writes."""


class GpuMemory(ABC):
    """Tensors are dense `DeviceArray`s, and vectors are float32 ones.

    `window` is the most bytes of one tensor that a launch can address.
    """

    dtypes: tuple[np.dtype[Any], ...]
    window: int

    @abstractmethod
    def view(self, given: Any) -> Any: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray: ...

    @abstractmethod
    def hand_back(self, tensor: DeviceArray, like: Any) -> Any: ...

    @abstractmethod
    def _own_vector(self, size: int) -> DeviceArray:
        """An unset vector that lives in the back end's own pool."""

    @abstractmethod
    def _upload(self, target: DeviceArray, values: Array) -> None: ...

    @abstractmethod
    def _download(self, tensor: DeviceArray) -> Array: ...

    @abstractmethod
    def _launch(
        self,
        program: Variant,
        kernel: str,
        piece: LaunchPiece,
        operands: Operands,
        vectors: Sequence[int],
        scalars: bytes,
    ) -> None:
        """A kernel's arguments are its operands, the vectors' addresses, the walk and scalars."""

    def is_tensor(self, view: Any) -> bool:
        return isinstance(view, DeviceArray) and view.c_contiguous

    def copy(self, view: Any) -> DeviceArray:
        return self._filled(self.empty(tuple(view.shape), view.dtype), view)

    def vector(self, given: Any) -> DeviceArray:
        view = self.view(given)
        if view.dtype.kind not in ("f" if isinstance(view, DeviceArray) else "fiub"):
            raise NormfoldError(f"Values for each channel must be floats, not {view.dtype}.")
        return self._filled(self._own_vector(view.shape[0]), view)

    def assign(self, view: Any, tensor: DeviceArray) -> None:
        if isinstance(view, np.ndarray):
            view[...] = self.to_numpy(tensor)
            return
        if any(size > 1 and not step for size, step in zip(view.shape, view.strides, strict=True)):
            raise NormfoldError("out is a broadcast view, whose values share memory. Pass a copy.")
        self._filled(view, tensor)

    def overlap(self, view: Any, tensor: DeviceArray) -> Literal["none", "same", "part"]:
        if isinstance(view, np.ndarray) or not self._share_memory(view, tensor):
            return "none"
        return "same" if view.c_contiguous and view.address == tensor.address else "part"

    def to_numpy(self, tensor: DeviceArray) -> Array:
        if 0 in tensor.shape:
            return np.empty(tensor.shape, tensor.dtype)
        return self._download(tensor if tensor.c_contiguous else self.copy(tensor))

    def _share_memory(self, first: DeviceArray, second: DeviceArray) -> bool:
        (low, high), (other_low, other_high) = first.bounds(), second.bounds()
        return low < other_high and other_low < high

    def _filled(self, target: DeviceArray, source: DeviceArray | Array) -> DeviceArray:
        if isinstance(source, np.ndarray):
            with np.errstate(over="ignore"):
                self._upload(target, np.ascontiguousarray(source, target.dtype))
            return target
        program = Variant("copy", source.dtype, target=target.dtype)
        for part, into in _halves(*_few_axes(source, target), self.window):
            steps = zip(part.shape, part.strides, into.strides, strict=True)
            axes = [(n, a // part.dtype.itemsize, b // into.dtype.itemsize) for n, a, b in steps]
            fields = [
                field for axis in [(1, 0, 0)] * (COPY_AXES - len(axes)) + axes for field in axis
            ]
            count = math.prod(part.shape)
            piece = LaunchPiece(0, 0, divide_up(count, THREADS), _COPY.pack(*fields, count))
            # The fourth address pads the three operands to the 16 bytes that WGSL aligns to.
            self._launch(program, "copy", piece, (part, None, into), (0,), b"")
        return target


def _few_axes(source: DeviceArray, target: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """The same two views, with axes of one dropped and those that both run through joined."""
    axes = [(1, 0, 0)]
    for size, step, target_step in zip(source.shape, source.strides, target.strides, strict=True):
        if size > 1:
            joins = axes[-1][0] == 1 or axes[-1][1:] == (size * step, size * target_step)
            axes.append((size * (axes.pop()[0] if joins else 1), step, target_step))
    shape, strides, target_strides = zip(*axes, strict=True)
    return source.restrided(0, shape, strides), target.restrided(0, shape, target_strides)


def _halves(
    source: DeviceArray, target: DeviceArray, window: int
) -> Iterator[tuple[DeviceArray, DeviceArray]]:
    """Matching parts of two views, halved until one launch can copy each."""
    shape = source.shape
    reach = [
        (size - 1) * max(abs(step), abs(target_step))
        for size, step, target_step in zip(shape, source.strides, target.strides, strict=True)
    ]
    extents = [high - low for low, high in (source.bounds(), target.bounds())]
    if len(shape) <= COPY_AXES and max(extents) <= window:
        yield source, target
        return
    axis = 0 if len(shape) > COPY_AXES else reach.index(max(reach))
    half = shape[axis] // 2
    for start, size in ((0, half), (half, shape[axis] - half)):
        part = (*shape[:axis], size, *shape[axis + 1 :])
        views = (v.restrided(start * v.strides[axis], part, v.strides) for v in (source, target))
        yield from _halves(*_few_axes(*views), window)
