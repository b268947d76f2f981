"""The parameters of a BatchNormalization node: refusing faulty ones, flagging doubtful ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from normfold.converter.passes.fold.affine import Reals
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.values import constant, label

ROLES = ("gamma", "beta", "mean", "variance")
_ADVICE = "Export the model from a sound checkpoint."


@dataclass(frozen=True)
class Statistics:
    gamma: Reals
    beta: Reals
    mean: Reals
    variance: Reals
    epsilon: float

    @property
    def deviation(self) -> Reals:
        return np.sqrt(self.variance + self.epsilon)


def read_statistics(node: ir.Node) -> Statistics | str:
    """The node's parameters, or why it has no fixed ones. Faulty ones are an error."""
    name = label(node)
    arrays = dict(zip(ROLES, map(constant, node.inputs[1:]), strict=True))
    given = {role: array.astype(np.float64) for role, array in arrays.items() if array is not None}
    training = node.attributes.get_int("training_mode", 0)
    for role, array in given.items():
        if not (training and role in ("mean", "variance")) and not np.isfinite(array).all():
            channel = int(np.isfinite(array).argmin())
            found = "NaN" if np.isnan(array[channel]) else "infinite"
            raise NormfoldError(
                f"The {role} of norm '{name}' is {found} in channel {channel}. {_ADVICE}"
            )
    if training:
        return "it is in training mode, and normalises with batch statistics"
    epsilon = node.attributes.get_float("epsilon", float(np.float32(1e-5)))
    if "variance" in given and not (positive := given["variance"] + epsilon > 0).all():
        channel = int(positive.argmin())
        variance = given["variance"][channel]
        problem = "negative" if variance < 0 else f"unusable with epsilon {epsilon:g}"
        raise NormfoldError(
            f"The variance of norm '{name}' is {problem} in channel {channel} ({variance:g}). "
            + _ADVICE
        )
    if len(given) < len(ROLES):
        return "its parameters are only known at run time"
    if not given["gamma"].size:
        return "it has no channels"
    return Statistics(**given, epsilon=epsilon)


def health(stats: Statistics) -> list[str]:
    """What is legal in these statistics, but suggests trouble."""
    return list(_doubts(stats))


def _doubts(stats: Statistics) -> Iterator[str]:
    if not stats.mean.any() and (stats.variance == 1).all():
        yield "mean 0 and variance 1 throughout, as if never trained"
    variance = stats.variance
    symptoms: dict[str, NDArray[Any]] = {
        "variance slightly negative": variance < 0,
        "variance below epsilon": (variance >= 0) & (variance < stats.epsilon),
        "variance beyond float16": variance > float(np.finfo(np.float16).max),
        "mean over 100 deviations from zero": np.abs(stats.mean) > 100 * stats.deviation,
        "gamma zero": stats.gamma == 0,
    }
    for symptom, found in symptoms.items():
        channels = np.flatnonzero(found)
        if len(channels) == 1:
            yield f"{symptom} in channel {channels[0]}"
        elif len(channels):
            yield f"{symptom} in {len(channels)} of {found.size} channels, first {channels[0]}"
