"""The files in an `.aimodel` folder, and what normfold stores in its metadata."""

import hashlib
from pathlib import Path

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.record import Record

PROGRAM, HASH, METADATA = "main.mlirb", "main.hash", "metadata.json"

GRAPH_FACTS = Record("normfold.graph", 1)
"""What the program does not show: under `tensors`, the metadata of each input and output, and under
`half`, whether it was narrowed. Weights that were rounded may have been widened again."""


def check_whole(path: Path) -> None:
    """Apple's runtime never looks at the hash, and runs a program whose weights are damaged."""
    if not path.exists():
        raise NormfoldError(f"Cannot read {path}: there is no such folder.")
    for name in (PROGRAM, HASH, METADATA):
        if not (path / name).is_file():
            raise NormfoldError(
                f"Cannot read {path}: an .aimodel is a folder with {name} in it. Copy all of it."
            )
    try:
        with (path / PROGRAM).open("rb") as program:
            whole = hashlib.file_digest(program, "sha256").digest() == (path / HASH).read_bytes()
    except OSError as error:
        raise NormfoldError(f"Cannot read {path}: {error.strerror}.") from error
    if not whole:
        raise NormfoldError(
            f"{path} is damaged: {PROGRAM} does not have the hash that was saved with it. "
            "Copy or convert it again."
        )
