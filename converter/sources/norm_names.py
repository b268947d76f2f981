"""Finding the batch norms of a checkpoint by what each framework calls their tensors.

A norm is recognised by its mean and variance. Layer and group norms store neither.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from normfold.converter.sources.keras_checkpoint import GAMMA_OR_BETA
from normfold.converter.sources.stored import Checkpoint
from normfold.runtime.layer.conventions import CONVENTIONS


@dataclass(frozen=True)
class Naming:
    """What a framework calls a norm's tensors, and its defaults."""

    name: str
    gamma: str
    beta: str
    mean: str
    variance: str
    epsilon: float
    channels_last: bool = False


def _epsilon(convention: str) -> float:
    return CONVENTIONS[convention].epsilon


NAMINGS = (
    Naming("PyTorch", "weight", "bias", "running_mean", "running_var", _epsilon("pytorch")),
    Naming(
        "Gluon and Turi Create", "gamma", "beta", "running_mean", "running_var", _epsilon("gluon")
    ),
    Naming("Keras", "gamma", "beta", "moving_mean", "moving_variance", _epsilon("keras"), True),
    # Its "running_std" is a variance.
    Naming("Keras 1", "gamma", "beta", "running_mean", "running_std", _epsilon("keras"), True),
    Naming("MXNet", "gamma", "beta", "moving_mean", "moving_var", _epsilon("mxnet")),
    Naming("Chainer", "gamma", "beta", "avg_mean", "avg_var", 2e-5),
    Naming("Darknet", "scales", "biases", "rolling_mean", "rolling_variance", _epsilon("darknet")),
    Naming("Paddle", "weight", "bias", "_mean", "_variance", _epsilon("paddle")),
    Naming("Paddle", "scale", "offset", "mean", "variance", _epsilon("paddle")),
    Naming("Core ML", "gamma", "beta", "mean", "variance", _epsilon("turi")),
    Naming("Flax", "scale", "bias", "mean", "var", _epsilon("flax"), True),
    Naming("ONNX", "scale", "B", "mean", "var", _epsilon("onnx")),
)

_GAMMAS = tuple(dict.fromkeys(framework.gamma for framework in NAMINGS))
_BETAS = tuple(dict.fromkeys(framework.beta for framework in NAMINGS))

# MXNet and Flax keep statistics apart from parameters; TensorFlow numbers its outputs.
_DECORATION = re.compile(r"^(arg:|aux:)|(?<![^./])(params|batch_stats)[./]|:0$")
_SEPARATORS = "./_"


@dataclass(frozen=True)
class NormKeys:
    """The names of one norm's tensors in a checkpoint; None for those that it does not have."""

    name: str
    framework: Naming
    gamma: str | None
    beta: str | None
    mean: str
    variance: str | None
    epsilon: str | None
    gamma_or_beta: str | None


def find_norms(checkpoint: Checkpoint) -> list[NormKeys]:
    """In the order of their names, with numbers in them compared as numbers."""
    keys = {_DECORATION.sub("", key): key for key in checkpoint.tensors}
    norms = [
        norm
        for plain, key in keys.items()
        if _is_vector(checkpoint.tensors[key].shape)
        and (norm := max(_readings(plain, keys), key=_own_names, default=None)) is not None
    ]
    return sorted(norms, key=lambda norm: re.sub(r"\d+", lambda n: n[0].zfill(20), norm.name))


def _is_vector(shape: tuple[int, ...]) -> bool:
    return bool(shape) and math.prod(shape) == max(shape) > 0


def _readings(plain: str, keys: dict[str, str]) -> Iterator[NormKeys]:
    """The norms that a tensor could be the mean of."""
    for framework in NAMINGS:
        prefix = plain.removesuffix(framework.mean)
        if prefix == plain or prefix[-1:] not in _SEPARATORS:
            continue

        def first(*names: str, prefix: str = prefix) -> str | None:
            return next((keys[prefix + name] for name in names if prefix + name in keys), None)

        # Ported models mix the spellings, and a gamma passed over would be a silent error.
        gamma, beta = first(framework.gamma, *_GAMMAS), first(framework.beta, *_BETAS)
        variance = first(framework.variance)
        if framework.mean == "mean" and "batch_stats" not in keys[plain]:
            convincing = variance and (gamma or beta)  # An input scaler has a "mean" too.
        else:
            convincing = variance or gamma or beta
        if convincing:
            name, epsilon = prefix[:-1] or "norm", first("epsilon", "eps")
            yield NormKeys(
                name, framework, gamma, beta, keys[plain], variance, epsilon, first(GAMMA_OR_BETA)
            )


def _own_names(norm: NormKeys) -> tuple[bool, int]:
    """How well the framework explains the norm's names."""
    spelt = ((norm.gamma, norm.framework.gamma), (norm.beta, norm.framework.beta))
    own = sum(_DECORATION.sub("", key).endswith(name) for key, name in spelt if key)
    return norm.variance is not None, own
