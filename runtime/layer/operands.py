"""From the arrays that a caller passes to the dense tensors that kernels take, and back."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.layer.kernels.protocol import DeviceTensor, Layout, Memory, Vector


class Frame(NamedTuple):
    """How x lies in memory. The other arrays of a call are arranged to match.

    `order` lists its axes from the slowest to the fastest where that is not C order, so that
    channels-last data seen as channels-first needs no copy. `like` is the caller's own x.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...] | None
    layout: Layout
    like: Any


def read_input(memory: Memory, x: Any, channels: int, axis: int) -> tuple[DeviceTensor, Frame]:
    view = memory.view(x)
    shape, dtype = view.shape, view.dtype
    if dtype not in memory.dtypes:
        names = ", ".join(map(str, memory.dtypes))
        raise NormfoldError(f"x has type {dtype}; this device takes {names}. Cast it first.")
    order, layout = None, _layout(shape, channels, axis)
    if not memory.is_tensor(view):
        if not view.flags.c_contiguous:
            by_stride = _slowest_first(view.strides)
            if (turned := view.transpose(by_stride)).flags.c_contiguous:
                order, view = by_stride, turned
                layout = _layout(view.shape, channels, order.index(axis % len(shape)))
        view = as_tensor(memory, view)
    return view, Frame(shape, dtype, order, layout, x)


# These two are cached because a small tensor's kernel takes less time than they would.
@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], channels: int, axis: int) -> Layout:
    if not -len(shape) <= axis < len(shape) or shape[axis] != channels:
        fitting = [index for index, size in enumerate(shape) if size == channels]
        hint = f" If axis {fitting[0]} holds them, pass axis={fitting[0]}." if fitting else ""
        raise NormfoldError(
            f"Expected {channels} channels on axis {axis}, but x has shape {shape}.{hint}"
        )
    if 0 in shape:
        raise NormfoldError(f"The batch is empty: x has shape {shape}.")
    axis %= len(shape)
    return Layout(math.prod(shape[:axis]), channels, math.prod(shape[axis + 1 :]))


@functools.lru_cache(maxsize=1024)
def _slowest_first(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda index: -strides[index]))


def matching_view(memory: Memory, given: Any, frame: Frame, role: str) -> Any:
    """A view of an array that must have the shape and type of x, with its axes in x's order."""
    view = memory.view(given)
    if view.shape != frame.shape or view.dtype != frame.dtype:
        raise NormfoldError(
            f"{role} must be {frame.dtype} of shape {frame.shape} like x, "
            f"but it is {view.dtype} of shape {tuple(view.shape)}."
        )
    return view if frame.order is None else view.transpose(frame.order)


def output_view(memory: Memory, out: Any, frame: Frame) -> Any:
    """The view that a result goes to, or None if there is no `out`."""
    if out is None:
        return None
    view = matching_view(memory, out, frame, "out")
    if isinstance(view, np.ndarray) and not view.flags.writeable:
        raise NormfoldError("out is read-only. Pass an array that can be written, or none.")
    return view


def as_tensor(memory: Memory, view: Any) -> DeviceTensor:
    return view if memory.is_tensor(view) else memory.copy(view)


def result_tensor(memory: Memory, target: Any, x: DeviceTensor) -> DeviceTensor:
    """Where a kernel writes: the target itself if it can."""
    if target is not None and memory.is_tensor(target):
        return target
    return memory.empty(x.shape, x.dtype)


def deliver(memory: Memory, result: DeviceTensor, target: Any, out: Any, frame: Frame) -> Any:
    """What the caller gets: `out`, filled, or a new array of the kind and order of x."""
    if target is not None:
        if result is not target:
            memory.assign(target, result)
        return out
    if frame.order is None:
        return memory.hand_back(result, frame.like)
    inverse = tuple(frame.order.index(axis) for axis in range(len(frame.order)))
    if isinstance(frame.like, np.ndarray):
        return memory.to_numpy(result).transpose(inverse)
    return memory.hand_back(result.transpose(inverse), frame.like)


def read_vector(memory: Memory, given: Any, channels: int, role: str) -> Vector:
    """A vector from a caller's NumPy array, device array or list."""
    if isinstance(given, list | tuple):
        given = np.asarray(given)
    if (shape := getattr(given, "shape", None)) is None or tuple(shape) != (channels,):
        found = type(given).__name__ if shape is None else f"shape {tuple(shape)}"
        raise NormfoldError(f"{role} must have shape ({channels},), one a channel, got {found}.")
    return memory.vector(given)
