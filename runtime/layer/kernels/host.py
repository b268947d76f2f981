"""What kernels that work in host memory share: NumPy arrays, and all per-channel arithmetic."""

from typing import Any, Literal

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.optimizers import Optimizer
from normfold.runtime.layer.kernels.protocol import Averaging, Moments, Parameters, Sums


def host_view(given: Any, other_kinds: str) -> Array:
    """A caller's array in host memory. `other_kinds` says what else the device would take."""
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    try:
        return np.from_dlpack(given)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise NormfoldError(
            f"Expected a NumPy array or {other_kinds}, got {type(given).__name__}."
        ) from error


class HostKernels:
    """Tensors are aligned C-ordered arrays, and vectors are float64 arrays."""

    dtypes: tuple[np.dtype[Any], ...] = (
        np.dtype(np.float32),
        np.dtype(np.float64),
        np.dtype(np.float16),
    )

    def view(self, given: Any) -> Array:
        if type(given) is np.ndarray:
            return given
        return host_view(given, "a tensor in host memory that needs no gradient")

    def is_tensor(self, view: Array) -> bool:
        flags = view.flags
        return flags.c_contiguous and flags.aligned

    def copy(self, view: Array) -> Array:
        tensor = self.empty(view.shape, view.dtype)
        tensor[...] = view
        return tensor

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def assign(self, view: Array, tensor: Array) -> None:
        view[...] = tensor

    def overlap(self, view: Array, tensor: Array) -> Literal["none", "same", "part"]:
        if not np.may_share_memory(view, tensor):
            return "none"
        return "same" if self.is_tensor(view) and view.ctypes.data == tensor.ctypes.data else "part"

    def vector(self, given: Any) -> Array:
        return np.array(given, np.float64)

    def to_numpy(self, tensor: Array) -> Array:
        return tensor

    def hand_back(self, tensor: Array, like: Any) -> Array:
        return tensor

    def add(self, first: Array, second: Array) -> Array:
        with np.errstate(all="ignore"):
            return first + second

    def merge(self, first: Moments, second: Moments, share: float) -> Moments:
        with np.errstate(all="ignore"):
            gap = second.mean - first.mean
            within = (1 - share) * first.variance + share * second.variance
            return Moments(first.mean + share * gap, within + share * (1 - share) * gap * gap)

    def update(
        self,
        old: Parameters,
        batch: Moments | None,
        averaging: Averaging,
        sums: Sums | None,
        optimizer: Optimizer,
    ) -> Parameters:
        table = np.array(old[:-1])
        gamma, beta, mean, variance = table[:4]
        steps, skips, mass = old.counters
        with np.errstate(all="ignore"):
            if batch is not None:
                mass = averaging.keep * mass + 1
                share = 1 / mass if averaging.debiased else 1 - averaging.keep
                mean[:] = (1 - share) * mean + share * batch.mean
                variance[:] = (1 - share) * variance + share * averaging.correction * batch.variance
            if sums is not None:
                steps += 1
                optimizer.apply(gamma, sums.gamma, list(table[4:6]), int(steps))
                optimizer.apply(beta, sums.beta, list(table[6:8]), int(steps))
        # Clipping would turn an infinite gradient into a finite step.
        if np.isfinite(table).all() and (sums is None or np.isfinite(sums[:2]).all()):
            return Parameters._make([*table, np.array([steps, skips, mass])])
        return old._replace(counters=old.counters + np.array([0, 1, 0]))
