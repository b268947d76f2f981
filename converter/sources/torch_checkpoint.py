"""A PyTorch checkpoint, loaded as weights only and freed of its wrappers."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.sources.stored import Checkpoint, Stored, require, without_wrappers
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import file_kind, parsing, unreadable
from normfold.runtime.base.limits import MAX_NESTING, MAX_NODES, check_limit
from normfold.runtime.base.types import Array

_WANTED = ("a PyTorch checkpoint", "zip", "pickle")

# The keys that training scripts keep the network under, in order of preference.
_MAIN_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
_TRAINING_STATE = re.compile(r"optim|opt$|scheduler|scaler|callbacks|loops|rng|random")

_SYSTEMS = ("Posix", "Windows", "PurePosix", "PureWindows")

# Settings and scores saved beside weights. None of these is imported or called: each loads as
# a stand-in.
_BYSTANDERS = (
    *("argparse.Namespace", "types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *(f"builtins.{name}" for name in ("bool", "bytes", "float", "frozenset", "int", "str")),
    *(f"builtins.{name}" for name in ("dict", "list", "range", "slice", "tuple")),
    *("decimal.Decimal", "fractions.Fraction", "uuid.UUID"),
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *(f"{m}.{os}Path" for m in ("pathlib", "pathlib._local") for os in _SYSTEMS),
)
_DICTIONARIES = (
    *("collections.defaultdict", "easydict.EasyDict"),
    *(f"{m}.utilities.parsing.AttributeDict" for m in ("pytorch_lightning", "lightning.pytorch")),
    *(f"{m}.utilities.data.AttributeDict" for m in ("lightning_fabric", "lightning.fabric")),
)


class _Skipped:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Dictionary:
    """PyTorch's safe loader fills only dictionaries and lists of the plain types."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _deque(*arguments: object) -> list[object]:
    return []


_STAND_INS = [
    *((_Skipped, name) for name in _BYSTANDERS),
    *((_Dictionary, name) for name in _DICTIONARIES),
    (_deque, "collections.deque"),
]


def read_torch_checkpoint(path: Path) -> Checkpoint:
    content = _load(path)
    notes = []
    others: dict[str, Stored] = {}
    prefix = ""
    for _ in range(MAX_NESTING):
        if (key := _wrapper_key(content, path)) is None:
            break
        for name, item in content.items():
            if name != key and _is_network(name, item, path):
                others |= _tensors(item, f"{prefix}{name}.", path)
                notes.append(
                    f"'{path.name}' holds more than one network: plain names are those under "
                    f"'{prefix}{key}', and names that start with '{prefix}{name}.' are the other's."
                )
        content, prefix = content[key], f"{prefix}{key}."
    tensors = {**others, **without_wrappers(_tensors(content, "", path))}
    if not tensors:
        raise NormfoldError(
            f"'{path}' holds no named PyTorch tensors. Save a state_dict, or NumPy arrays as .npz."
        )
    return Checkpoint(path, tensors, notes=tuple(notes))


def to_numpy(tensor: Any) -> Array:
    """The numbers of a PyTorch tensor, also in the dtypes that NumPy itself lacks."""
    import torch

    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(ir.DataType.BFLOAT16.numpy())
    return np.asarray(tensor.numpy(force=True))


def _load(path: Path) -> Any:
    if (kind := file_kind(path)) not in _WANTED[1:]:
        raise unreadable(path, *_WANTED)
    with parsing(path, *_WANTED):
        if kind == "zip":
            _check_archive(path)
        torch = require("torch", "torch", f"Reading '{path}'")
        allowed = torch.serialization.safe_globals(_STAND_INS)
        try:
            with allowed, warnings.catch_warnings(action="ignore"):
                return torch.load(path, "cpu", weights_only=True, mmap=kind == "zip")
        except pickle.UnpicklingError as error:
            if "Unsupported operand 149" in str(error):  # FRAME, which opens protocols 4 and 5.
                raise NormfoldError(
                    f"'{path}' has a pickle protocol that PyTorch cannot load as weights only; "
                    "save it with torch.save and its default protocol."
                ) from error
            if (found := re.search(r"GLOBAL ([\w.]+)", str(error))) is None:
                raise
            raise NormfoldError(
                f"'{path}' holds a Python object ({found[1]}), and loading that could run code. "
                "Save only the weights: torch.save(model.state_dict(), path)."
            ) from error


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in names:
        raise NormfoldError(
            f"'{path}' is a TorchScript program, which holds code. Export its model to ONNX, or "
            "save its weights: torch.save(torch.jit.load(path).state_dict(), new_path)."
        )
    if "archive_format" in names:
        raise NormfoldError(f"'{path}' is a torch.export program; name it .pt2 and add --trust.")
    if "data.pkl" not in names:
        raise NormfoldError(f"'{path}' is a zip archive, but not a PyTorch checkpoint.")


def _is_network(key: object, item: Any, path: Path) -> bool:
    if not isinstance(item, Mapping) or _TRAINING_STATE.search(str(key).lower()):
        return False
    return any(tensor.shape for tensor in _tensors(item, "", path).values())


def _wrapper_key(content: Any, path: Path) -> Any:
    """The key under which a dictionary of training state keeps the network, if it is one."""
    if not isinstance(content, Mapping):
        return None
    networks = [key for key, item in content.items() if _is_network(key, item, path)]
    if known := [key for key in _MAIN_KEYS if key in networks]:
        return known[0]
    loose = any(getattr(item, "ndim", 0) for item in content.values())
    return networks[0] if len(networks) == 1 and not loose else None


def _tensors(content: Any, prefix: str, path: Path) -> dict[str, Stored]:
    import torch

    tensors = {}
    for count, (name, item) in enumerate(_entries(content, prefix, 0, path)):
        check_limit(f"'{path}'", count, "entries", MAX_NODES)
        if isinstance(item, torch.Tensor):
            tensors[name] = Stored(tuple(item.shape), partial(to_numpy, item))
    return tensors


def _entries(content: Any, prefix: str, depth: int, path: Path) -> Iterator[tuple[str, Any]]:
    check_limit(f"'{path}'", depth, "levels of nesting", MAX_NESTING)
    if isinstance(content, Mapping | list | tuple):
        for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield f"{prefix}{key}", item
            if isinstance(item, Mapping) and not _TRAINING_STATE.search(str(key).lower()):
                yield from _entries(item, f"{prefix}{key}.", depth + 1, path)
