"""What passes between the layer's calls: statistics, the state of a forward, and gradients."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from normfold.runtime.layer.kernels.protocol import DeviceTensor, Kernels, Moments, Norm, Vector
from normfold.runtime.layer.operands import Frame


@dataclass(frozen=True, eq=False)
class Statistics:
    """The mean and biased variance of each channel, over `count` values each.

    Statistics from elsewhere can leave the count out; they then count as one batch.
    """

    mean: Any
    variance: Any
    count: int | None = None


@dataclass(eq=False)
class Gradients:
    """`x` is None if it was skipped, and `slope` unless the neuron is PReLU."""

    x: Any = None
    gamma: Any = None
    beta: Any = None
    slope: Any = None


@dataclass(eq=False, repr=False)
class State:
    """What `backward` and `update` need of one `forward`.

    It keeps the parameters as they were then, but only refers to x, which must not change before
    `backward`. Its arrays are of the same kind as x: NumPy or on the device.
    """

    training: bool
    count: int
    kernels: Kernels
    input: DeviceTensor | None  # None once a gradient has been written over it.
    frame: Frame
    norm: Norm
    moments: Moments

    @property
    def mean(self) -> Any:
        return self._shown(self.moments.mean)

    @property
    def variance(self) -> Any:
        """The biased variance that x was normalised by."""
        return self._shown(self.moments.variance)

    @property
    def gamma(self) -> Any:
        return self._shown(self.norm.gamma)

    @property
    def beta(self) -> Any:
        return self._shown(self.norm.beta)

    @property
    def statistics(self) -> Statistics:
        return Statistics(self.mean, self.variance, self.count)

    def __repr__(self) -> str:
        return f"State(training={self.training}, shape={self.frame.shape})"

    def _shown(self, vector: Vector) -> Any:
        array = self.kernels.hand_back(vector, self.frame.like)
        return array.copy() if isinstance(array, np.ndarray) else array
