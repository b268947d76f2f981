"""A training run's checkpoint: one safetensors file, with its position as JSON in the metadata.

Version 2 knows its model by the source file's content, and holds each array under the name of its
parameter. So it does not depend on canonical form. `first_checkpoints.py` reads version 1.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, parsing
from normfold.runtime.base.files import staged
from normfold.runtime.base.record import Record
from normfold.runtime.base.types import Array

_RECORD = Record("normfold.training", 2)
_WANTED = ("a training checkpoint", "safetensors")
_DIGESTS = ("model", "samples")


@dataclass(frozen=True)
class RunHeader:
    """`identity` is all that must be the same for the run to go on from `position`.

    A `finished` run has written its result, so nothing is lost with its checkpoint.
    """

    identity: Mapping[str, Any]
    position: Mapping[str, Any]
    finished: bool = False
    version: int = _RECORD.version
    digest: str = ""


def write_checkpoint(path: Path, header: RunHeader, arrays: Mapping[str, Array]) -> None:
    fields = {"identity": header.identity, "position": header.position}
    metadata = _RECORD.dump({**fields, "finished": header.finished, "digest": _digest(arrays)})
    with staged(path) as draft:
        try:
            save_file(dict(arrays), draft, metadata)
        except SafetensorError as error:
            raise NormfoldError(f"Cannot write {path}: {error}.") from error


def read_header(path: Path) -> RunHeader:
    check_file(path)
    with parsing(path, *_WANTED), safe_open(path, "np") as file:
        header = _RECORD.load(file.metadata() or {}, lambda fields: RunHeader(**fields))
    if header is None:
        raise NormfoldError(f"'{path}' is not a checkpoint of `normfold train`.")
    return header


def read_arrays(path: Path, header: RunHeader) -> dict[str, Array]:
    with parsing(path, *_WANTED):
        arrays = load_file(path)
    if _digest(arrays) != header.digest:
        raise NormfoldError(f"Cannot resume from '{path}': it is damaged.")
    return arrays


def check_identity(path: Path, header: RunHeader, identity: Mapping[str, Any]) -> None:
    for key, now in json.loads(json.dumps(identity)).items():
        if (then := header.identity.get(key)) != now:
            raise another_run(path, key + ("" if key in _DIGESTS else f" ({then}, not {now})"))


def another_run(path: Path, difference: str) -> NormfoldError:
    return NormfoldError(
        f"Cannot resume from '{path}': it differs in its {difference.replace('_', ' ')}. "
        "Repeat the earlier command, or remove the checkpoint and start without --resume."
    )


def mark_finished(path: Path) -> None:
    """Only a checkpoint in today's form can say so."""
    if (header := read_header(path)).version == _RECORD.version:
        write_checkpoint(path, replace(header, finished=True), read_arrays(path, header))


def check_replaceable(path: Path, epochs: int, named: bool) -> None:
    """A new run may write only over a finished run's checkpoint, and only if the user named it."""
    advice = "Move that file, or name another with --checkpoint."
    try:
        header = read_header(path)
    except NormfoldError as error:
        raise NormfoldError(f"The checkpoint would replace a file. {error} {advice}") from error
    # Version 1 does not say, but it does tell whether it has all the epochs that are asked for.
    complete = header.version == 1 and len(header.position["history"]) >= epochs
    if header.finished and not named:
        raise NormfoldError(f"'{path}' is the checkpoint of an earlier run. {advice}")
    if not (named and (header.finished or complete)):
        raise NormfoldError(
            f"'{path}' holds an unfinished run, at step {header.position['step']}. Add --resume to "
            "go on with it; to start afresh, remove it or name another with --checkpoint."
        )


def content_digest(sources: Iterable[Path]) -> str:
    """Of files and packages, whatever they are called. A package's model lies under Data."""
    digests = []
    for source in sources:
        for file in (source / "Data").rglob("[!.]*") if source.is_dir() else [source]:
            if file.is_file():
                with file.open("rb") as stream:
                    digests.append(hashlib.file_digest(stream, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _digest(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return digest.hexdigest()
