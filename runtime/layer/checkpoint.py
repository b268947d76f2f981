"""A checkpoint: one safetensors file, with the settings as JSON in its metadata."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, parsing
from normfold.runtime.base.files import staged
from normfold.runtime.base.record import Record
from normfold.runtime.base.types import Array

LAYER = Record("normfold.layer", 1)

T = TypeVar("T")


def write_checkpoint(
    path: str | os.PathLike[str], arrays: Mapping[str, Array], settings: Mapping[str, Any]
) -> None:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    data = save(dense, LAYER.dump(settings))
    with staged(path) as draft:
        draft.write_bytes(data)


def read_checkpoint(
    path: str | os.PathLike[str], build: Callable[[dict[str, Array], dict[str, Any]], T]
) -> T:
    """What `build` makes of the arrays and settings; whatever it trips over is a damaged file."""
    check_file(path := Path(path))
    with parsing(path, "a layer's checkpoint", "safetensors"), safe_open(path, "np") as file:
        metadata = file.metadata() or {}
        if LAYER.key not in metadata:
            raise NormfoldError(f"'{path}' was not saved by a normfold layer or its weights.")
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    try:
        return cast(T, LAYER.load(metadata, lambda settings: build(arrays, settings)))
    except NormfoldError as error:
        raise NormfoldError(f"Cannot load '{path}': {error}") from error
