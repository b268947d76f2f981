"""Compiled Core ML models, kept so that Apple's compiler runs once for each model."""

import hashlib
import os
import platform
import shutil
import tempfile
from pathlib import Path

from normfold.runtime.formats.coreml import apple

CACHE_VARIABLE = "NORMFOLD_CACHE"
MAX_CACHED = 16

_LAYOUT = "coreml-1"  # Names the folder, so that a new way of caching starts afresh.


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or Path.home() / "Library/Caches/normfold", _LAYOUT)


def compiled_model(path: Path) -> Path:
    """The `.mlmodelc` for a model's present contents. A failed compile raises and leaves nothing.

    `MLModel` would compile on every load, and only warn when that fails.
    """
    folder = cache_folder()
    target = folder / f"{_digest(path)}.mlmodelc"
    if not target.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            fresh = Path(scratch, "model.mlmodelc")
            apple.coremltools().utils.compile_model(str(path), destination_path=str(fresh))
            try:
                fresh.rename(target)
            except OSError:
                if not target.is_dir():  # Otherwise another process has just done the same.
                    raise
    os.utime(target)
    for stale in sorted(folder.glob("*.mlmodelc"), key=os.path.getmtime)[:-MAX_CACHED]:
        shutil.rmtree(stale, ignore_errors=True)
    return target


def _digest(path: Path) -> str:
    """Of the files, and of the system, whose compiler shapes the result."""
    total = hashlib.sha256(f"{platform.mac_ver()}".encode())
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                total.update(os.fsencode(file.relative_to(path)))
                total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()[:32]
