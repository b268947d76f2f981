"""The weights of one norm, the state of their optimiser, and the rule that updates them."""

import copy
import math
import os
import threading
from dataclasses import asdict
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from normfold.runtime.base.arguments import require_whole
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import REAL, Array
from normfold.runtime.layer.checkpoint import read_checkpoint, write_checkpoint
from normfold.runtime.layer.conventions import CONVENTIONS
from normfold.runtime.layer.kernels.optimizers import SGD, Adam, Optimizer
from normfold.runtime.layer.kernels.protocol import Averaging, Kernels, Parameters, Sums
from normfold.runtime.layer.operands import read_vector
from normfold.runtime.layer.state import Gradients, State

_STARTING_VALUES = {"gamma": 1.0, "beta": 0.0, "mean": 0.0, "variance": 1.0}
_SETTINGS = ("epsilon", "momentum", "unbiased", "affine", "convention", "label")
_OPTIMIZERS = {"SGD": SGD, "Adam": Adam}


class DataSource(Protocol):
    """Anything that a layer can take its values from. `epsilon` and `label` are read if present."""

    @property
    def gamma(self) -> ArrayLike | None: ...
    @property
    def beta(self) -> ArrayLike | None: ...
    @property
    def mean(self) -> ArrayLike | None: ...
    @property
    def variance(self) -> ArrayLike | None: ...


class _PerChannel:
    """One of the four arrays. Reading fetches it from the device; assigning checks and loads it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, weights: "BatchNormWeights", owner: type) -> Array:
        if weights is None:
            return self
        array: Array = getattr(weights.parameters(), self.name).view()
        array.flags.writeable = False  # A device's copy would not see the change.
        return array

    def __set__(self, weights: "BatchNormWeights", values: ArrayLike | None) -> None:
        weights.assign(**{self.name: values})


class BatchNormWeights:
    """Gamma, beta and the moving mean and variance of a norm, with their optimiser's state.

    Missing arrays start as gamma 1, beta 0, mean 0 and variance 1. Assign to an attribute to load
    it; the optimiser's state stays. `convention` names a framework: it supplies the defaults of
    epsilon, momentum and `unbiased`, and says what momentum means. By default it is the share of
    the old value that is kept. A momentum of None averages all batches equally.
    """

    gamma = _PerChannel()
    beta = _PerChannel()
    mean = _PerChannel()
    variance = _PerChannel()

    def __init__(
        self,
        channels: int,
        gamma: ArrayLike | None = None,
        beta: ArrayLike | None = None,
        mean: ArrayLike | None = None,
        variance: ArrayLike | None = None,
        *,
        epsilon: float | None = None,
        momentum: float | Literal["default"] | None = "default",
        unbiased: bool | None = None,
        affine: bool = True,
        convention: str = "turi",
        optimizer: Optimizer | None = None,
        label: str = "",
    ) -> None:
        require_whole(1, channels=channels)
        if convention not in CONVENTIONS:
            raise NormfoldError(
                f"There is no convention {convention!r}. Choose from {', '.join(CONVENTIONS)}."
            )
        preset = CONVENTIONS[convention]
        self._channels, self._convention = int(channels), convention
        self._lock = threading.RLock()
        zeros = [np.zeros(self._channels)] * 8
        # Equal copies by device, with the host's under None. A change leaves only one.
        self._copies: dict[Kernels | None, Parameters] = {
            None: Parameters._make([*zeros, np.zeros(3)])
        }
        self.label = label
        self.affine = affine
        self.unbiased = preset.unbiased if unbiased is None else unbiased
        self.epsilon = preset.epsilon if epsilon is None else epsilon
        self.momentum = preset.momentum if momentum == "default" else momentum
        self._optimizer: Optimizer = Adam()
        if optimizer is not None:
            self.optimizer = optimizer
        self.assign(gamma=gamma, beta=beta, mean=mean, variance=variance)

    @classmethod
    def from_source(cls, source: DataSource) -> Self:
        """Weights with the values that any object has in attributes of the same names."""
        if missing := [name for name in _STARTING_VALUES if not hasattr(source, name)]:
            raise NormfoldError(
                "Expected BatchNormWeights, or an object with gamma, beta, mean and variance "
                f"(None for a default); this {type(source).__name__} has no {missing[0]}."
            )
        arrays = {name: getattr(source, name) for name in _STARTING_VALUES}
        if not (sizes := [np.size(array) for array in arrays.values() if array is not None]):
            raise NormfoldError("The data source has no arrays, so its channels are unknown.")
        settings = {
            key: getattr(source, key) for key in ("epsilon", "label") if hasattr(source, key)
        }
        return cls(sizes[0], **arrays, **settings)

    @property
    def channels(self) -> int:
        return self._channels

    @property
    def convention(self) -> str:
        return self._convention

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        if not isinstance(value, REAL) or not 0 <= value < math.inf:
            raise NormfoldError(f"epsilon must be finite and at least 0, got {value!r}.")
        self._epsilon = float(value)

    @property
    def momentum(self) -> float | None:
        return self._momentum

    @momentum.setter
    def momentum(self, value: float | None) -> None:
        if value is not None and not (isinstance(value, REAL) and 0 <= value <= 1):
            raise NormfoldError(f"momentum must be between 0 and 1, or None, got {value!r}.")
        self._momentum = None if value is None else float(value)

    @property
    def optimizer(self) -> Optimizer:
        """One of the same kind takes over the moments and step count; another starts afresh."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, SGD | Adam):
            raise NormfoldError(f"optimizer must be SGD(...) or Adam(...), got {optimizer!r}.")
        with self._lock:
            if type(optimizer) is not type(self._optimizer):
                old = self.parameters()
                fresh = [*old[:4], *[np.zeros(self.channels)] * 4, old.counters * [0, 1, 1]]
                self._copies = {None: Parameters._make(fresh)}
            self._optimizer = optimizer

    @property
    def learning_rate(self) -> float:
        return self._optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._optimizer.learning_rate = value

    @property
    def steps(self) -> int:
        """How many steps the optimiser has taken."""
        return int(self.parameters().counters[0])

    @property
    def skipped(self) -> int:
        """How many updates were dropped because they were not finite."""
        return int(self.parameters().counters[1])

    def assign(self, **arrays: ArrayLike | None) -> None:
        """Load any of gamma, beta, mean and variance: all of those given or, on an error, none."""
        checked = {name: self._checked(name, values) for name, values in arrays.items()}
        with self._lock:
            self._copies = {None: self.parameters()._replace(**checked)}

    def parameters(self, kernels: Kernels | None = None) -> Parameters:
        """The current values as vectors of a device, or of the host. They move only when stale."""
        if (found := self._copies.get(kernels)) is not None:
            return found
        with self._lock:
            if kernels is not None:
                vectors = [kernels.vector(array) for array in self.parameters()]
            elif (home := next(iter(self._copies))) is None:
                return self._copies[None]
            else:
                vectors = [np.asarray(home.to_numpy(v), np.float64) for v in self._copies[home]]
            return self._copies.setdefault(kernels, Parameters._make(vectors))

    def update(self, state: State, gradients: Gradients | None = None) -> None:
        """Take an optimiser step and, after a training forward, move the statistics.

        Without gradients only the statistics move. An update that is not finite is dropped
        whole and counted in `skipped`. All of it runs on the state's device.
        """
        if not isinstance(state, State) or not isinstance(gradients, Gradients | None):
            raise NormfoldError("update takes the state from forward and what backward returned.")
        if (found := state.frame.layout.channels) != self.channels:
            raise NormfoldError(f"The state has {found} channels, the weights {self.channels}.")
        kernels, sums = state.kernels, None
        if gradients is not None and self.affine:
            sums = Sums(
                read_vector(kernels, gradients.gamma, self.channels, "The gradient of gamma"),
                read_vector(kernels, gradients.beta, self.channels, "The gradient of beta"),
            )
        batch = state.moments if state.training else None
        averaging = self._averaging(state.count)
        with self._lock:
            old = self.parameters(kernels)
            self._copies = {kernels: kernels.update(old, batch, averaging, sums, self._optimizer)}

    def copy(self) -> Self:
        """Weights, and an optimiser, that change independently of these."""
        return copy.copy(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically, from which training continues bit for bit."""
        write_checkpoint(path, *self.contents())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what these weights, or a layer, saved."""
        return read_checkpoint(path, cls.from_contents)

    def contents(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Everything that a checkpoint holds: arrays, and settings that JSON can take."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings |= {"affine": bool(self.affine), "unbiased": bool(self.unbiased)}
        optimizer = {"kind": type(self._optimizer).__name__, **asdict(self._optimizer)}
        return self.parameters()._asdict(), {"weights": settings, "optimizer": optimizer}

    @classmethod
    def from_contents(cls, arrays: dict[str, Array], settings: dict[str, Any]) -> Self:
        options = dict(settings["optimizer"])
        optimizer = _OPTIMIZERS[options.pop("kind")](**options)
        weights = cls(arrays["gamma"].size, optimizer=optimizer, **settings["weights"])
        vectors = [weights._checked(name, arrays[name]) for name in Parameters._fields]
        weights._copies = {None: Parameters._make(vectors)}
        return weights

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_contents, self.contents()

    def __repr__(self) -> str:
        settings = "".join(f", {name}={getattr(self, name)!r}" for name in _SETTINGS)
        return f"BatchNormWeights({self.channels}{settings}, optimizer={self._optimizer})"

    def _averaging(self, count: int) -> Averaging:
        preset = CONVENTIONS[self._convention]
        correction = count / (count - 1) if self.unbiased and count > 1 else 1.0
        if self._momentum is None:
            return Averaging(1.0, True, correction)
        keep = 1 - self._momentum if preset.weighs_batch else self._momentum
        return Averaging(keep, preset.debiased, correction)

    def _checked(self, name: str, values: ArrayLike | None) -> Array:
        if values is None:
            return np.full(self.channels, _STARTING_VALUES[name])
        where = f"{name} of '{self.label}'" if self.label else name
        try:
            array = np.asarray(values).astype(np.float64, casting="same_kind")
        except (RuntimeError, TypeError, ValueError) as error:
            raise NormfoldError(f"{where} must be an array of real numbers: {error}") from error
        size = 3 if name == "counters" else self.channels
        if array.size != size or max(array.shape, default=1) != size:  # [1, C, 1, 1] is fine.
            raise NormfoldError(f"{where} must have {size} values, got shape {array.shape}.")
        array = array.ravel()
        signed = name not in ("variance", "gamma_second", "beta_second", "counters")
        if not (sound := np.isfinite(array) & (signed | (array >= 0))).all():
            channel = int(np.argmin(sound))
            rule = "finite" if signed else "finite and at least 0"
            raise NormfoldError(f"{where} must be {rule}; channel {channel} is {array[channel]}.")
        return array
