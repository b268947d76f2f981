"""Checkpoints: opening one of any format, and the norms in it with their health."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normfold.converter.sources.keras_checkpoint import read_keras
from normfold.converter.sources.norm_names import NormKeys, find_norms
from normfold.converter.sources.stored import Checkpoint, read_npz, read_safetensors
from normfold.converter.sources.torch_checkpoint import read_torch_checkpoint
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.limits import MAX_CHANNELS, check_limit
from normfold.runtime.base.types import Array
from normfold.runtime.graph.norms import norm_faults, norm_warnings

READERS: dict[str, Callable[[Path], Checkpoint]] = {
    ".safetensors": read_safetensors,
    ".npz": read_npz,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".pth.tar"), read_torch_checkpoint),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), read_keras),
}


@dataclass(frozen=True)
class StoredNorm:
    """A norm of a checkpoint. It cannot be used if it has `faults`; `warnings` only look odd.

    `axis` holds the channels, according to the file or else to its framework's default.
    """

    name: str
    channels: int
    framework: str
    has_gamma: bool
    has_beta: bool
    epsilon: float
    epsilon_stored: bool
    axis: int
    faults: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class CheckpointReport:
    path: str
    tensors: int
    norms: list[StoredNorm]
    notes: list[str]


def is_checkpoint(path: StrPath) -> bool:
    return Path(path).name.lower().endswith(tuple(READERS))


def read_checkpoint(path: StrPath) -> Checkpoint:
    path = Path(path)
    check_file(path)
    for suffix, read in READERS.items():
        if path.name.lower().endswith(suffix):
            return read(path)
    raise NormfoldError(f"'{path}' is not a checkpoint, which ends in one of {' '.join(READERS)}.")


def inspect_checkpoint(path: StrPath) -> CheckpointReport:
    checkpoint = read_checkpoint(path)
    norms = [read_stored_norm(checkpoint, keys)[0] for keys in find_norms(checkpoint)]
    return CheckpointReport(str(path), len(checkpoint.tensors), norms, list(checkpoint.notes))


def read_stored_norm(checkpoint: Checkpoint, keys: NormKeys) -> tuple[StoredNorm, dict[str, Array]]:
    """What is known about a norm, and those of its four vectors that it has, by role."""
    roles = {"gamma": keys.gamma, "beta": keys.beta, "mean": keys.mean, "variance": keys.variance}
    sizes = {role: math.prod(checkpoint.tensors[key].shape) for role, key in roles.items() if key}
    channels = sizes["mean"]
    check_limit(f"Norm '{keys.name}' of '{checkpoint.path}'", channels, "channels", MAX_CHANNELS)
    with np.errstate(invalid="ignore"):  # A signalling NaN warns when it is cast.
        arrays = {
            role: checkpoint.array(key).astype(np.float64).ravel()
            for role, key in roles.items()
            if key and sizes[role] == channels
        }
    stored = checkpoint.epsilons.get(keys.name)
    if keys.epsilon is not None and math.prod(checkpoint.tensors[keys.epsilon].shape) == 1:
        stored = float(checkpoint.array(keys.epsilon).item())
    epsilon = keys.framework.epsilon if stored is None else stored
    norm = StoredNorm(
        keys.name,
        channels,
        keys.framework.name,
        has_gamma=keys.gamma is not None,
        has_beta=keys.beta is not None,
        epsilon=epsilon,
        epsilon_stored=stored is not None,
        axis=checkpoint.axes.get(keys.name, -1 if keys.framework.channels_last else 1),
        faults=list(_faults(keys, sizes, arrays, epsilon)),
        warnings=list(_warnings(keys, arrays, epsilon)),
    )
    return norm, arrays


def _faults(
    keys: NormKeys, sizes: dict[str, int], arrays: dict[str, Array], epsilon: float
) -> Iterator[str]:
    if keys.variance is None:
        yield f"its {keys.framework.variance} is missing"
    if keys.gamma_or_beta is not None:
        yield "it has one of gamma and beta, and only a whole .keras model says which"
    for role in (role for role in sizes if role not in arrays):
        yield f"its {role} has {sizes[role]} values, and its mean {sizes['mean']}"
    yield from (f"its {role} is {fault}" for role, fault in norm_faults(arrays, epsilon))


def _warnings(keys: NormKeys, arrays: dict[str, Array], epsilon: float) -> Iterator[str]:
    yield from norm_warnings(arrays, epsilon)
    if keys.framework.name == "MXNet" and np.any(arrays.get("gamma", 1) != 1):
        yield "gamma in use, which is right only if it was trained with fix_gamma=False"
