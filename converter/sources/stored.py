"""What every checkpoint reader returns, and the two readers that need no framework."""

import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import parsing
from normfold.runtime.base.limits import check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.samples.array_files import open_arrays

# DataParallel and torch.compile add these to the names of the module that they wrap.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


@dataclass(frozen=True)
class Stored:
    """A tensor that is read only when it is wanted."""

    shape: tuple[int, ...]
    load: Callable[[], Array]


@dataclass(frozen=True)
class Checkpoint:
    """`epsilons` and channel `axes` are those that the file states, by layer."""

    path: Path
    tensors: Mapping[str, Stored]
    epsilons: Mapping[str, float] = field(default_factory=dict)
    axes: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def array(self, name: str) -> Array:
        what = f"Tensor '{name}' of '{self.path}'"
        check_shape(what, self.tensors[name].shape)
        with parsing(self.path, "a checkpoint", "safetensors", "hdf5", "zip", "pickle"):
            array = self.tensors[name].load()
        if not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise NormfoldError(f"{what} holds {array.dtype} values, not real numbers.")
        return array


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def without_wrappers(tensors: Mapping[str, Stored]) -> Mapping[str, Stored]:
    plain = {unwrapped(name): tensor for name, tensor in tensors.items()}
    return plain if len(plain) == len(tensors) else tensors


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NormfoldError(
            f"{purpose} needs {module}; install it with: pip install 'normfold[{extra}]'"
        ) from error


def read_npz(path: Path) -> Checkpoint:
    arrays = open_arrays(path)
    tensors = {name: Stored(rows.shape, partial(np.asarray, rows)) for name, rows in arrays.items()}
    return Checkpoint(path, without_wrappers(tensors))


def read_safetensors(path: Path) -> Checkpoint:
    from safetensors import safe_open

    with parsing(path, "a safetensors checkpoint", "safetensors"):
        file: Any = safe_open(path, framework="numpy")
        tensors = {
            name: Stored(tuple(file.get_slice(name).get_shape()), partial(file.get_tensor, name))
            for name in file.keys()  # noqa: SIM118 (it is not a mapping)
        }
    return Checkpoint(path, without_wrappers(tensors))
