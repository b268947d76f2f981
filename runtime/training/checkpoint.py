"""A training run's checkpoint: one safetensors file, with its position as JSON in the metadata."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, parsing
from normfold.runtime.base.files import staged
from normfold.runtime.base.types import Array

_KEY = "normfold.training"
_VERSION = 1
_WANTED = "a training checkpoint"


def write_checkpoint(
    path: Path, identity: Mapping[str, Any], position: Mapping[str, Any], arrays: Sequence[Array]
) -> None:
    """`identity` is all that must be the same for the run to go on from here."""
    header = {"version": _VERSION, "identity": identity, "position": position}
    text = json.dumps(header | {"digest": _digest(arrays)})
    with staged(path) as draft:
        try:
            save_file({str(i): array for i, array in enumerate(arrays)}, draft, {_KEY: text})
        except SafetensorError as error:
            raise NormfoldError(f"Cannot write {path}: {error}.") from error


def read_header(path: Path) -> dict[str, Any]:
    check_file(path)
    with parsing(path, _WANTED, "safetensors"), safe_open(path, "np") as file:
        if (text := (file.metadata() or {}).get(_KEY)) is None:
            raise NormfoldError(f"'{path}' is not a checkpoint of `normfold train`.")
        header: dict[str, Any] = json.loads(text)
        if header["version"] > _VERSION:
            raise NormfoldError(f"'{path}' was written by a newer normfold; upgrade to read it.")
        return header


def read_checkpoint(
    path: Path, identity: Mapping[str, Any], arrays: Sequence[Array]
) -> dict[str, Any]:
    """Fill the arrays, and return the position."""
    header = read_header(path)
    with parsing(path, _WANTED, "safetensors"), safe_open(path, "np") as file:
        for key, now in json.loads(json.dumps(identity)).items():
            if (then := header["identity"].get(key)) != now:
                shown = "" if key in ("model", "samples") else f" ({then}, not {now})"
                raise NormfoldError(
                    f"Cannot resume from '{path}': it differs in its {key.replace('_', ' ')}"
                    f"{shown}. Repeat the earlier command, or start afresh without --resume."
                )
        for index, array in enumerate(arrays):
            array[...] = file.get_tensor(str(index))
        if _digest(arrays) != header["digest"]:
            raise NormfoldError(f"Cannot resume from '{path}': it is damaged.")
        return dict(header["position"])


def _digest(arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()
