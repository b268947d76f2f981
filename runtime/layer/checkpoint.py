"""A checkpoint: one safetensors file, with the settings as JSON in its metadata."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import staged
from normfold.runtime.base.types import Array

METADATA_KEY = "normfold.layer"
_VERSION = 1

T = TypeVar("T")


def write_checkpoint(
    path: str | os.PathLike[str], arrays: Mapping[str, Array], settings: Mapping[str, Any]
) -> None:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    data = save(dense, {METADATA_KEY: json.dumps({"version": _VERSION, **settings})})
    with staged(path) as draft:
        draft.write_bytes(data)


def read_checkpoint(
    path: str | os.PathLike[str], build: Callable[[dict[str, Array], dict[str, Any]], T]
) -> T:
    """What `build` makes of the arrays and settings; whatever it trips over is a damaged file."""
    try:
        with safe_open(path, "np") as file:
            if (text := (file.metadata() or {}).get(METADATA_KEY)) is None:
                raise NormfoldError("it was not saved by a normfold layer or its weights.")
            settings = json.loads(text)
            if settings.pop("version") > _VERSION:
                raise NormfoldError("it was written by a newer normfold; upgrade to read it.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return build(arrays, settings)
    except (NormfoldError, OSError) as error:
        raise NormfoldError(f"Cannot load '{path}': {error}") from error
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise NormfoldError(f"Cannot load '{path}': it is damaged ({error}).") from error
