"""Strided arrays in a GPU's memory, and a pool that lends such memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np


class DeviceArray:
    """Where an array lies. `owner` keeps the memory alive; `address` and `strides` are in bytes."""

    __slots__ = ("_strides", "address", "c_contiguous", "dtype", "owner", "shape")

    def __init__(
        self,
        owner: Any,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.owner, self.address, self.shape, self.dtype = owner, address, shape, dtype
        self._strides = strides
        self.c_contiguous = strides is None or _is_dense(shape, strides, dtype.itemsize)

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides or _dense_strides(self.shape, self.dtype.itemsize)

    @property
    def flags(self) -> Self:
        """So that `flags.c_contiguous` reads as in NumPy."""
        return self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def bounds(self) -> tuple[int, int]:
        """The first byte that the array touches, and one past the last."""
        if self.c_contiguous:
            return self.address, self.address + self.nbytes
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(distance for distance in reach if distance < 0)
        return low, low + sum(map(abs, reach)) + self.dtype.itemsize

    def restrided(self, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Self:
        """Another view of the same memory."""
        view = object.__new__(type(self))
        address = self.address + offset
        DeviceArray.__init__(view, self.owner, address, tuple(shape), self.dtype, tuple(strides))
        return view

    def transpose(self, axes: Sequence[int]) -> Self:
        shape, strides = self.shape, self.strides
        return self.restrided(0, [shape[a] for a in axes], [strides[a] for a in axes])


# These two are cached because a small tensor's kernel takes less time than they would.
@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    axes = zip(shape, strides, _dense_strides(shape, itemsize), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)


class Lease:
    """Memory that goes back to its pool with the last array that refers to it."""

    __slots__ = ("_idle", "memory")

    def __init__(self, memory: Any, idle: list[Any]) -> None:
        self.memory, self._idle = memory, idle

    def __del__(self) -> None:
        self._idle.append(self.memory)

    def __reduce__(self) -> Any:
        raise TypeError("Device memory cannot be copied or pickled; fetch it to NumPy first.")


class MemoryPool:
    """Lends memory again as soon as the host is done with it, while the GPU may not be.

    That is safe because each back end runs all of its work in the order it was given.
    """

    def __init__(self, create: Callable[[int], Any]) -> None:
        self._create = create
        self.idle: defaultdict[int, list[Any]] = defaultdict(list)

    def take(self, size: int) -> Lease:
        idle = self.idle[size]
        try:
            return Lease(idle.pop(), idle)
        except IndexError:
            return Lease(self._create(size), idle)


def size_class(size: int) -> int:
    """A power of two, so that small blocks of many sizes can stand in for each other."""
    return max(256, 1 << (size - 1).bit_length())
