"""Placing tensors in one block of memory, so that those alive at different times share it."""

import ctypes
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array

_ALIGNMENT = 64


@dataclass(eq=False)
class Buffer:
    """Alive from step `first` to step `last`, both included. `allocate` sets its array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: int
    last: int
    array: Array = field(init=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def return_freed_memory() -> None:
    """Opening sessions frees twice the size of the weights, in holes that glibc would keep."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def allocate(buffers: Sequence[Buffer]) -> None:
    """Largest first, each goes into the lowest gap that is free for its whole life."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(buffers, key=lambda buffer: -buffer.nbytes):
        size, start = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT, 0
        rivals = (s for b, s in spans.items() if b.first <= buffer.last and buffer.first <= b.last)
        for low, high in sorted(rivals):
            if start + size <= low:
                break
            start = max(start, high)
        spans[buffer] = start, start + size

    total = max((high for _, high in spans.values()), default=0)
    try:
        block = np.empty(total + _ALIGNMENT, np.uint8)
    except MemoryError:
        raise NormfoldError(
            f"A batch needs {total / 2**30:.1f} GiB of memory. Give a smaller --batch-size."
        ) from None
    block = block[-block.ctypes.data % _ALIGNMENT :]
    for buffer, (start, _) in spans.items():
        buffer.array = block[start : start + buffer.nbytes].view(buffer.dtype).reshape(buffer.shape)
