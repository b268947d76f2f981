"""Writing files and folders so that an earlier one survives any failure, a kill included."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from normfold.runtime.base.errors import NormfoldError

StrPath = str | os.PathLike[str]

_PACKAGE_MARKS = {".mlpackage": "Manifest.json", ".aimodel": "main.mlirb"}
"""The outputs that are folders, and the file by which an earlier one is known."""


def check_output(path: StrPath, inputs: Iterable[object] = ()) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written.

    `inputs` are the files that the job reads, and folders of which it may read anything. Those
    that are not paths are passed over.
    """
    path = Path(path)
    if not path.parent.is_dir():
        raise NormfoldError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir() and any(path.iterdir()):
        mark = _PACKAGE_MARKS.get(path.suffix.lower())
        if mark is None or not (path / mark).is_file():
            raise NormfoldError(f"Cannot write {path}: it is a folder with other things in it.")
    elif path.is_dir() and path.suffix.lower() not in _PACKAGE_MARKS:
        raise NormfoldError(f"Cannot write {path}: it is a folder.")
    for source in (Path(item) for item in inputs if isinstance(item, str | os.PathLike)):
        if source.is_dir() and _lies_in(path.parent, source):
            raise NormfoldError(f"Cannot write {path}: it is inside the input {source}.")
        if path.exists() and source.exists() and _lies_in(source, path):
            raise NormfoldError(f"Cannot write {path}: it is also an input. Choose another name.")


def _lies_in(inner: Path, outer: Path) -> bool:
    """By the files' identity, so that links and a disk that ignores case are seen through."""
    if not outer.is_dir():
        return inner.samefile(outer)
    real = inner.resolve()
    return any(place.samefile(outer) for place in (real, *real.parents))


@contextmanager
def staged(path: StrPath) -> Iterator[Path]:
    """Yield where to write a file or folder; it replaces `path` if the block ends well."""
    with staged_together([Path(path)]) as [draft]:
        yield draft


@contextmanager
def staged_together(paths: Sequence[Path], obsolete: Collection[Path] = ()) -> Iterator[list[Path]]:
    """Yield where to write each output. If the block ends well, all take their places, or none.

    What is written beside a draft, such as external data, moves with it. An earlier output hands
    on its permissions and, if it is a folder, all in it that is neither rewritten nor `obsolete`.
    Obsolete files beside an output are removed last.
    """
    for path in paths:
        check_output(path)
    failing = ", ".join(map(str, paths))
    try:
        with ExitStack() as folders:
            drafts = [
                Path(folders.enter_context(_scratch_beside(path)), path.name) for path in paths
            ]
            yield drafts
            for draft, path in zip(drafts, paths, strict=True):
                check_output(failing := str(path))
                _flush(draft.parent)
                _inherit(draft, path, obsolete)
            with ExitStack() as undo:
                for draft, path in zip(drafts, paths, strict=True):
                    failing = str(path)
                    for companion in set(draft.parent.iterdir()) - {draft}:
                        _swap_in(companion, path.with_name(companion.name), undo)
                    if path is paths[-1] and draft.is_file():
                        draft.replace(path)  # One step on every system, and nothing follows it.
                    else:
                        _swap_in(draft, path, undo)
                undo.pop_all()
        for file in obsolete:
            if not any(file.is_relative_to(path) for path in paths):
                file.unlink(missing_ok=True)
    except OSError as error:
        raise NormfoldError(f"Cannot write {failing}: {error.strerror or error}.") from error


def _scratch_beside(path: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(".partial", ".normfold-", path.parent)


def _flush(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())


def _inherit(draft: Path, path: Path, obsolete: Collection[Path]) -> None:
    if path.is_file() and draft.is_file():
        for file in draft.parent.iterdir():  # Its weights are as private as it is.
            shutil.copymode(path, file)
    elif path.is_dir() and draft.is_dir():
        _inherit_folder(draft, path, obsolete)


def _inherit_folder(draft: Path, earlier: Path, obsolete: Collection[Path]) -> None:
    for old in earlier.iterdir():
        new = draft / old.name
        if old.is_dir() and not old.is_symlink() and not new.is_file():
            new.mkdir(exist_ok=True)
            _inherit_folder(new, old, obsolete)
        elif new.is_file() and old.is_file():
            shutil.copymode(old, new)
        elif not new.exists() and old not in obsolete:
            shutil.copy2(old, new, follow_symlinks=False)
    shutil.copymode(earlier, draft)


def _swap_in(draft: Path, path: Path, undo: ExitStack) -> None:
    """Put a draft in place, and leave on `undo` what brings back the earlier state."""
    if os.path.lexists(path):
        if _exchange(draft, path):
            undo.callback(_exchange, draft, path)
            return
        earlier = path.rename(draft.with_name(f"{draft.name}.earlier"))
        undo.callback(earlier.rename, path)
    draft.rename(path)
    undo.callback(path.rename, draft)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step where the system can: rename cannot replace a full folder."""
    if sys.platform == "win32":
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    here, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS.
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(here, a, here, b, swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(a, b, swap) == 0
