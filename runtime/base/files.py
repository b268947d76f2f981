"""Writing files and folders so that an earlier one survives any failure, a kill included."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from normfold.runtime.base.errors import NormfoldError

StrPath = str | os.PathLike[str]


def check_output(path: StrPath, inputs: Iterable[object] = ()) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written.

    `inputs` is what the job reads; those that are not paths are passed over.
    """
    path = Path(path)
    if not path.parent.is_dir():
        raise NormfoldError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir() and not (path.suffix == ".mlpackage" and _is_package_or_empty(path)):
        raise NormfoldError(f"Cannot write {path}: it is a folder with other things in it.")
    for source in (Path(item) for item in inputs if isinstance(item, str | os.PathLike)):
        if not (source.exists() and path.exists()):
            continue
        if path.samefile(source) or source.resolve().is_relative_to(path.resolve()):
            raise NormfoldError(f"Cannot write {path}: it is also an input. Choose another name.")


def _is_package_or_empty(folder: Path) -> bool:
    return (folder / "Manifest.json").is_file() or not any(folder.iterdir())


@contextmanager
def staged(path: StrPath) -> Iterator[Path]:
    """Yield where to write a file or folder; it replaces `path` if the block ends well.

    Whatever else is written beside it, such as external data, moves into place first.
    """
    check_output(path)
    path = Path(path)
    try:
        with tempfile.TemporaryDirectory(".partial", ".normfold-", path.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            for file in Path(folder).rglob("*"):
                if file.is_file():
                    with file.open("rb+") as stream:
                        os.fsync(stream.fileno())
            for companion in set(Path(folder).iterdir()) - {draft}:
                companion.replace(path.with_name(companion.name))
            _replace(draft, path)
    except OSError as error:
        raise NormfoldError(f"Cannot write {path}: {error.strerror or error}.") from error


def _replace(draft: Path, path: Path) -> None:
    if not (draft.is_dir() and path.exists()):
        draft.replace(path)
    elif not _exchange(draft, path):
        earlier = path.rename(draft.with_name("earlier"))
        try:
            draft.rename(path)
        except BaseException:
            earlier.rename(path)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step where the system can: rename cannot replace a full folder."""
    if sys.platform == "win32":
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    here, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS.
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(here, a, here, b, swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(a, b, swap) == 0
