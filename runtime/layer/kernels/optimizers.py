"""SGD and Adam as Metal Performance Shaders compute them, with Turi Create's defaults.

An optimiser holds settings only, so one can serve many weights, and a change to it, such as a new
`learning_rate`, reaches them all. Both first prepare the gradient:

    g <- clip(g, ±gradient_clipping) + weight_decay * w      (a clipping of 0 is off)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import REAL, Array

_FRACTIONS = ("momentum", "beta1", "beta2")


@dataclass
class _OptimizerSettings:
    learning_rate: float = 1e-3

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self).__name__
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"{kind} has no setting {name!r}.")
        limit = 1 if name in _FRACTIONS else math.inf
        if not isinstance(value, REAL) or not 0 <= float(value) < limit:
            allowed = "at least 0 and below 1" if limit == 1 else "finite and at least 0"
            raise NormfoldError(f"{kind}'s {name} must be {allowed}, got {value!r}.")
        super().__setattr__(name, float(value))


@dataclass
class SGD(_OptimizerSettings):
    """m <- momentum * m + learning_rate * g;  w <- w - m

    The rate is inside the velocity, so a new rate takes effect gradually, unlike in PyTorch.
    """

    momentum: float = 0.9
    weight_decay: float = 0.0
    gradient_clipping: float = 0.0

    MOMENTS: ClassVar[int] = 1

    def apply(self, weight: Array, gradient: Array, moments: Sequence[Array], step: int) -> None:
        """Change the weight and its `MOMENTS` moments, which start at zero, in place."""
        work = _prepared(self, weight, gradient)
        velocity = moments[0]
        velocity *= self.momentum
        velocity += np.multiply(work, self.learning_rate, out=work)
        weight -= velocity


@dataclass
class Adam(_OptimizerSettings):
    """m <- β₁ m + (1 - β₁) g;  q <- β₂ q + (1 - β₂) g²
    w <- w - learning_rate * sqrt(1 - β₂ᵗ) / (1 - β₁ᵗ) * m / (sqrt(q) + epsilon)

    Epsilon joins the uncorrected root, unlike in PyTorch.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    gradient_clipping: float = 0.0

    MOMENTS: ClassVar[int] = 2

    def apply(self, weight: Array, gradient: Array, moments: Sequence[Array], step: int) -> None:
        """Change the weight and its `MOMENTS` moments in place; `step` counts from 1."""
        work = _prepared(self, weight, gradient)
        first, second = moments
        first *= self.beta1
        first += (1 - self.beta1) * work
        second *= self.beta2
        second += np.multiply(np.square(work, out=work), 1 - self.beta2, out=work)
        np.sqrt(second, out=work)
        work += self.epsilon
        np.divide(first, work, out=work)
        work *= self.learning_rate * math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        weight -= work


Optimizer = SGD | Adam


def _prepared(optimizer: Optimizer, weight: Array, gradient: Array) -> Array:
    work = np.array(gradient, weight.dtype)
    if optimizer.gradient_clipping:
        np.clip(work, -optimizer.gradient_clipping, optimizer.gradient_clipping, out=work)
    if optimizer.weight_decay:
        work += optimizer.weight_decay * weight
    return work
