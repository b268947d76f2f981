"""What the layer asks of a device. `reference.py` defines the numbers that every device must give.

Kernels own their memory. A *tensor* is dense, in C order and on the device; the layer reads only
its `shape` and its NumPy `dtype`. A *vector* has one value a channel, in the widest type that the
device has, and never changes once made: kernels return new ones. Nothing here needs a read-back.
"""

import functools
import importlib
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer.kernels.optimizers import Optimizer

DeviceTensor = Any
Vector = Any


class Layout(NamedTuple):
    """A tensor seen as [outer, channels, inner]. Channels-last and matrices have an inner of 1."""

    outer: int
    channels: int
    inner: int

    @property
    def per_channel(self) -> int:
        return self.outer * self.inner


class Norm(NamedTuple):
    """y = f(gamma * (x - mean) / sqrt(variance + epsilon) + beta), less the statistics.

    `a` is the neuron's parameter as a vector, for every neuron; `b` and `c` are as the formulas
    see them.
    """

    gamma: Vector
    beta: Vector
    epsilon: float
    neuron: Neuron
    a: Vector
    b: float
    c: float


class Moments(NamedTuple):
    """The mean and the biased variance of each channel."""

    mean: Vector
    variance: Vector


class Sums(NamedTuple):
    """The gradients of gamma, of beta and, for PReLU alone, of the slopes."""

    gamma: Vector
    beta: Vector
    slope: Vector | None = None


class Parameters(NamedTuple):
    """All that an update changes. SGD keeps its velocity in the first moments.

    `counters` has three values: optimiser steps taken, updates skipped, and the mass of the
    batches in the moving statistics.
    """

    gamma: Vector
    beta: Vector
    mean: Vector
    variance: Vector
    gamma_first: Vector
    gamma_second: Vector
    beta_first: Vector
    beta_second: Vector
    counters: Vector


class Averaging(NamedTuple):
    """How a batch joins the moving statistics.

    mass <- keep * mass + 1;  share = 1 / mass if debiased else 1 - keep
    mean <- (1 - share) * mean + share * batch mean
    variance <- (1 - share) * variance + share * correction * batch variance
    """

    keep: float
    debiased: bool
    correction: float


class Memory(Protocol):
    """Moving data. A *view* is what a caller passed, not yet copied: NumPy or a device array.

    A view that is not a tensor has NumPy's `strides`, `flags.c_contiguous` and `transpose`.
    """

    @property
    def dtypes(self) -> tuple[np.dtype[Any], ...]:
        """The types that tensors can have."""

    def view(self, given: Any) -> Any:
        """The caller's array, without a copy. Raises NormfoldError for what is not one."""

    def is_tensor(self, view: Any) -> bool:
        """Whether kernels can read and write it where it lies."""

    def copy(self, view: Any) -> DeviceTensor:
        """A new tensor with the view's values."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor: ...

    def assign(self, view: Any, tensor: DeviceTensor) -> None:
        """view[...] = tensor. The source may also be a vector, for a float32 view."""

    def overlap(self, view: Any, tensor: DeviceTensor) -> Literal["none", "same", "part"]:
        """Whether writing the view changes the tensor; "same" is element for element."""

    def vector(self, given: Any) -> Vector:
        """A new vector from a 1-D NumPy or device array."""

    def to_numpy(self, tensor: DeviceTensor | Vector) -> Array:
        """The values on the host; a copy only where one is needed."""

    def hand_back(self, tensor: DeviceTensor | Vector, like: Any) -> Any:
        """The tensor as the kind of array that the caller passed: NumPy for NumPy, and so on."""


class Kernels(Memory, Protocol):
    """The arithmetic. A result may be the very tensor of an operand, but never overlaps a part."""

    def statistics(self, x: DeviceTensor, layout: Layout) -> Moments: ...

    def merge(self, first: Moments, second: Moments, share: float) -> Moments:
        """The moments of two sets together, of whose values the second has this share."""

    def normalise(
        self, x: DeviceTensor, y: DeviceTensor, layout: Layout, norm: Norm, by: Moments
    ) -> None: ...

    def forward(self, x: DeviceTensor, y: DeviceTensor, layout: Layout, norm: Norm) -> Moments:
        """`statistics`, then `normalise` by them."""

    def backward(
        self,
        x: DeviceTensor,
        dy: DeviceTensor,
        dx: DeviceTensor | None,
        layout: Layout,
        norm: Norm,
        by: Moments,
        *,
        training: bool,
        add: bool,
    ) -> Sums:
        """All gradients. In training dx flows through the statistics too; `add` adds to dx."""

    def backward_pooled(
        self,
        x: DeviceTensor,
        dy: DeviceTensor,
        dx: DeviceTensor,
        layout: Layout,
        norm: Norm,
        by: Moments,
        sums: Sums,
        count: int,
        *,
        add: bool,
    ) -> None:
        """The second half of a training `backward`: dx from sums taken over `count` values."""

    def add(self, first: Vector, second: Vector) -> Vector: ...

    def update(
        self,
        old: Parameters,
        batch: Moments | None,
        averaging: Averaging,
        sums: Sums | None,
        optimizer: Optimizer,
    ) -> Parameters:
        """Move the statistics toward `batch`, and step gamma and beta by `sums`, where given.

        If a gradient or any new value is not finite, nothing changes but the count of skips.
        """


DEVICES = {"cpu": "cpu", "gpu": "gpu.wgsl", "cuda": "gpu.cuda", "reference": "reference"}
"""The module in this package that has each device's `open_kernels`."""


@functools.cache
def kernels_for(device: str) -> Kernels:
    if device not in DEVICES:
        raise NormfoldError(
            f"The layer cannot run on device {device!r}. Choose from {', '.join(DEVICES)}."
        )
    module = importlib.import_module(f"normfold.runtime.layer.kernels.{DEVICES[device]}")
    kernels: Kernels = module.open_kernels()
    return kernels
