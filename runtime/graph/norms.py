"""A batch norm's stored parameters, and whether they are sound."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import LARGEST
from normfold.runtime.graph.values import constant, op

ROLES = ("gamma", "beta", "mean", "variance")
"""The inputs of a BatchNormalization after the first."""

DEFAULT_EPSILON = float(np.float32(1e-5))
"""ONNX's for every kind of norm, as a float attribute holds it."""


class NormParameters(NamedTuple):
    """y = gamma (x − mean) / sqrt(variance + epsilon) + beta, in float64."""

    gamma: Array
    beta: Array
    mean: Array
    variance: Array
    epsilon: float

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt(self.variance + self.epsilon))

    @property
    def scale(self) -> Array:
        return np.asarray(self.gamma / self.deviation)


def read_epsilon(node: ir.Node) -> float:
    return node.attributes.get_float("epsilon", DEFAULT_EPSILON)


def in_training_mode(node: ir.Node) -> bool:
    return node.attributes.get_int("training_mode", 0) != 0


def stored_vectors(node: ir.Node) -> dict[str, Array]:
    """Those of a BatchNormalization's vectors that are constant and in use, in float64, by role."""
    roles = ROLES[:2] if in_training_mode(node) else ROLES
    arrays = zip(roles, map(constant, node.inputs[1:]), strict=False)
    return {role: array.astype(np.float64) for role, array in arrays if array is not None}


def read_norm(node: ir.Node) -> NormParameters | None:
    """The parameters of a BatchNormalization that normalises with constant statistics."""
    if op(node) != "BatchNormalization" or len(vectors := stored_vectors(node)) < len(ROLES):
        return None
    if any(vector.shape != (vectors["gamma"].size,) for vector in vectors.values()):
        return None
    return NormParameters(**vectors, epsilon=read_epsilon(node))


def norm_faults(vectors: Mapping[str, Array], epsilon: float) -> Iterator[tuple[str, str]]:
    """What makes a norm unusable, as a role and what it is: ("mean", "NaN in channel 2")."""
    for role, vector in vectors.items():
        problems = {"NaN": np.isnan(vector), "infinite": np.isinf(vector)}
        if role == "variance":
            unusable = vector + epsilon <= 0
            problems["negative"] = unusable & (vector < 0)
            problems[f"unusable with epsilon {epsilon:g}"] = unusable & (vector >= 0)
        yield from ((role, finding) for finding in _located(problems))


def norm_warnings(vectors: Mapping[str, Array], epsilon: float) -> Iterator[str]:
    """What is legal in a norm, but suggests trouble. Any of the roles may be missing."""
    mean, variance = vectors.get("mean"), vectors.get("variance")
    if mean is None or variance is None:
        return
    if not mean.any() and (variance == 1).all():
        yield "mean 0 and variance 1 throughout, as if never trained"
    usable = np.isfinite(variance) & (variance + epsilon > 0)
    deviation = np.sqrt(np.where(usable, variance + epsilon, np.inf))
    symptoms = {
        "variance slightly negative": usable & (variance < 0),
        "variance below epsilon": (variance >= 0) & (variance < epsilon),
        "variance beyond float16": usable & (variance > LARGEST),
        "mean over 100 deviations from zero": np.abs(mean) > 100 * deviation,
        "gamma zero": vectors.get("gamma", np.ones(1)) == 0,
    }
    yield from _located(symptoms)


def _located(findings: Mapping[str, Array]) -> Iterator[str]:
    """Each finding that holds in some channel, with where."""
    for finding, found in findings.items():
        channels = np.flatnonzero(found)
        if len(channels) == 1:
            yield f"{finding} in channel {channels[0]}"
        elif len(channels):
            yield f"{finding} in {len(channels)} of {found.size} channels, first {channels[0]}"
