"""The settings that decide what a training run computes."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from normfold.runtime.base.arguments import require_choice, require_fraction, require_whole
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import REAL, Array
from normfold.runtime.layer.kernels.optimizers import SGD, Adam, Optimizer
from normfold.runtime.training.losses import LossName
from normfold.runtime.training.network import Embeddings

Params = Literal["norms", "all", "head", "head+norms", "head+all"]


@dataclass(frozen=True)
class Recipe:
    params: Params
    optimizer: Optimizer
    batch_size: int
    seed: int
    loss: LossName
    loss_weight: float
    statistics: Literal["live", "frozen"]
    validation: float
    embeddings: Embeddings

    def __post_init__(self) -> None:
        require_whole(1, batch_size=self.batch_size)
        require_whole(0, seed=self.seed)
        require_fraction(validation=self.validation)
        require_choice("params", self.params, get_args(Params))
        require_choice("statistics", self.statistics, ("live", "frozen"))
        require_choice("loss", self.loss, get_args(LossName))
        if not (isinstance(weight := self.loss_weight, REAL) and 0 < weight < math.inf):
            raise NormfoldError(f"loss_weight must be finite and above 0, got {weight!r}.")
        if self.new_head and self.loss != "cross-entropy":
            raise NormfoldError(f"A new head is fitted by cross-entropy, not by {self.loss}.")

    @property
    def new_head(self) -> bool:
        return self.params.startswith("head")

    @property
    def stepped(self) -> str:
        """What gradient descent trains: "norms", "all" or, after a head alone, nothing."""
        return self.params.removeprefix("head").removeprefix("+")

    def split(self, count: int) -> tuple[Array, Array]:
        """The numbers of the samples to train on, and of those to hold out."""
        held = max(round(count * self.validation), 1) if self.validation else 0
        if held >= count:
            raise NormfoldError(f"A validation split of {count} samples leaves none to train on.")
        order = np.random.default_rng(self.seed).permutation(count)
        return order[held:], order[:held]

    def identity(self) -> dict[str, Any]:
        """What a checkpoint stores of the settings that do not depend on the samples."""
        return {
            "params": self.params,
            "loss": self.loss,
            "loss_weight": float(self.loss_weight),
            "optimizer": type(self.optimizer).__name__,
            **asdict(self.optimizer),
            "padding_index": {k: int(v) for k, v in self.embeddings.padding_index.items()},
            "scale_by_frequency": sorted(self.embeddings.scale_by_frequency),
            "seed": int(self.seed),
            "statistics": self.statistics,
        }


def usual_rate(params: Params) -> float:
    """Adam's steps do not shrink with the gradient, and would undo what a new head relies on."""
    return 1e-5 if params == "head+all" else Adam().learning_rate


def usual_statistics(params: Params) -> Literal["live", "frozen"]:
    """A new head is fitted to the features that the stored statistics give."""
    return "frozen" if str(params).startswith("head") else "live"


def choose_optimizer(
    optimizer: Optimizer | None, learning_rate: float | None, params: Params
) -> Optimizer:
    if not isinstance(optimizer := optimizer or Adam(usual_rate(params)), SGD | Adam):
        raise NormfoldError(f"optimizer must be SGD(...) or Adam(...), got {optimizer!r}.")
    return optimizer if learning_rate is None else replace(optimizer, learning_rate=learning_rate)
