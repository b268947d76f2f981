"""The arrays of a .npy or .npz file, read a few rows at a time and never unpickled."""

import math
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, file_kind, parsing, unreadable
from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_limit, check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.samples.rows import Indices, LazyRows

UNNAMED = "arr_0"
"""What NumPy calls the first array saved without a name, and so what we call that of a .npy."""

_WANTED = ("a NumPy file", "npy", "zip")
_CHUNK_BYTES = 2**20
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that follow.


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    start: int

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.start + self.rows * self.row_bytes


def open_arrays(path: Path) -> dict[str, LazyRows]:
    """The arrays by name. Only their headers are read here."""
    check_file(path)
    with parsing(path, *_WANTED):
        if file_kind(path) != "zip":
            with path.open("rb") as file:
                layout = _read_layout(file, path.stat().st_size, f"'{path}'")
            return {UNNAMED: _rows(path, layout, partial(_read_file, path, 0, layout))}
        with zipfile.ZipFile(path) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            if archive.infolist() and not members:
                raise NormfoldError(f"'{path}' is a zip archive with no NumPy arrays in it.")
            return {info.filename[:-4]: _open_member(path, archive, info) for info in members}


def _read_layout(file: IO[bytes], size: int, what: str) -> _Layout:
    npy = np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, fortran, dtype = read(file)
    layout = _Layout(shape, dtype, fortran and len(shape) > 1, file.tell())
    if min(shape, default=0) < 0 or (layout.end > size and not dtype.hasobject):
        raise NormfoldError(f"{what} is truncated: it is too short for its shape {list(shape)}.")
    check_shape(f"A row of {what}", shape[1:], MAX_INPUT_ELEMENTS)
    check_limit(f"A row of {what}", layout.row_bytes, "bytes", 8 * MAX_INPUT_ELEMENTS)
    return layout


def _rows(path: Path, layout: _Layout, read: Callable[[Indices], Array]) -> LazyRows:
    def fetch(picked: Indices) -> Array:
        if layout.dtype.hasobject:
            raise NormfoldError(
                f"'{path}' holds pickled Python objects, which could run code; save plain arrays."
            )
        with parsing(path, *_WANTED):
            return read(picked)

    return LazyRows(layout.shape, layout.dtype, fetch)


def _open_member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> LazyRows:
    with archive.open(info) as member:
        layout = _read_layout(member, info.file_size, f"'{info.filename[:-4]}' in '{path}'")
    if info.compress_type != zipfile.ZIP_STORED:
        return _rows(path, layout, _Inflater(path, info, layout).read)
    if info.header_offset + info.file_size > path.stat().st_size:
        raise unreadable(path, *_WANTED)

    @cache
    def checked_offset() -> int:
        with _member(path, info) as member:
            while member.read(_CHUNK_BYTES):  # Reading to the end compares the checksum.
                pass
        with path.open("rb") as file:
            file.seek(info.header_offset)
            lengths: tuple[int, ...] = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            return file.tell() + sum(lengths)

    return _rows(path, layout, lambda picked: _read_file(path, checked_offset(), layout, picked))


@contextmanager
def _member(path: Path, info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(info) as member:
        yield member


def _read_file(path: Path, offset: int, layout: _Layout, picked: Indices) -> Array:
    with path.open("rb") as file:
        return _read_rows(file, offset, layout, picked)


def _read_rows(file: IO[bytes], offset: int, layout: _Layout, picked: Indices) -> Array:
    """Rows are copied out: the pages of a lasting memory map would count as our memory."""
    start = offset + layout.start
    if layout.fortran:  # Each row is spread over the whole file.
        stored = np.memmap(file, layout.dtype, "r", start, layout.shape, order="F")
        return np.ascontiguousarray(stored[picked])
    result = np.empty((len(picked), *layout.shape[1:]), layout.dtype)
    remaining = result.reshape(-1).view(np.uint8)
    for run in np.split(picked, np.flatnonzero(np.diff(picked) != 1) + 1):
        file.seek(start + int(run[0]) * layout.row_bytes)
        target, remaining = np.split(remaining, [len(run) * layout.row_bytes])
        for at in range(0, len(target), _CHUNK_BYTES):
            chunk = target[at : at + _CHUNK_BYTES]
            chunk[:] = np.frombuffer(file.read(len(chunk)), np.uint8, len(chunk))
    return result


class _Inflater:
    """A compressed array. Passes from front to back are inflated as they go; any other order
    first inflates the array into a temporary file, since a deflate stream has no index."""

    def __init__(self, path: Path, info: zipfile.ZipInfo, layout: _Layout) -> None:
        self._path, self._info, self._layout = path, info, layout
        self._file: IO[bytes] | None = None
        self._next_row = 0
        self._spilled = False
        self._lock = threading.Lock()
        self._open_files = ExitStack()
        weakref.finalize(self, self._open_files.close)

    def read(self, picked: Indices) -> Array:
        with self._lock:
            onward = picked[0] == 0 or picked[0] >= self._next_row
            in_order = onward and bool(np.all(np.diff(picked) > 0)) and not self._layout.fortran
            if not (in_order or self._spilled):
                self._spill()
            file = self._file or self._hold(_member(self._path, self._info))
            rows = _read_rows(file, 0, self._layout, picked)
            self._next_row = int(picked[-1]) + 1
            if self._next_row == self._layout.rows and not self._spilled:
                self._open_files.close()  # A checkpoint has hundreds of arrays, each read once.
                self._file, self._next_row = None, 0
            return rows

    def _hold(self, opening: AbstractContextManager[IO[bytes]]) -> IO[bytes]:
        self._open_files.close()
        self._file = self._open_files.enter_context(opening)
        return self._file

    def _spill(self) -> None:
        try:
            file = self._hold(tempfile.TemporaryFile())  # noqa: SIM115
            with _member(self._path, self._info) as member:
                shutil.copyfileobj(member, file, _CHUNK_BYTES)
            file.flush()
        except OSError as error:
            raise NormfoldError(
                f"Cannot unpack '{self._path}' into '{tempfile.gettempdir()}': {error.strerror}. "
                "Set TMPDIR, or save it with numpy.savez, which needs no unpacking."
            ) from error
        self._spilled = True
