"""What a file really holds, for messages about files that are not what their name says."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from normfold.runtime.base.errors import NormfoldError

_HEAD_BYTES = 512

# What a failed download leaves behind, whichever format was wanted.
_STAND_INS = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": (
        "is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--|<!doctype html|<html|<head)": (
        "is a saved web page, not the file itself; download it again by its raw link"
    ),
}

_SIGNATURES = {
    "zip": (rb"PK(\x03\x04|\x05\x06)", "a zip archive, such as a .npz, .pt, .pt2 or .keras file"),
    "xls": (rb"\xd0\xcf\x11\xe0", "an Excel workbook"),
    "npy": (rb"\x93NUMPY", "a NumPy array (.npy)"),
    "hdf5": (rb"\x89HDF\r\n", "an HDF5 file (.h5)"),
    "safetensors": (rb'.{4}\x00{4}\{["}]', "a .safetensors checkpoint"),
    "pickle": (rb"\x80[\x02-\x05]", "a Python pickle, such as an old .pth checkpoint"),
    "gzip": (rb"\x1f\x8b\x08", "a gzip archive, which has to be unpacked"),
    "image": (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", "an image"),
    "tflite": (rb".{4}TFL3", "a TensorFlow Lite model"),
    "ort": (rb".{4}ORTM", "an ONNX Runtime .ort file"),
    "gguf": (rb"GGUF", "a GGUF model"),
    # Both start with a version. ONNX goes on with a producer's name or with its graph; Core ML
    # with a description, whose first field is an input.
    "mlmodel": (rb"\x08[\x01-\x1f]\x12[\x80-\xff]{0,3}[\x00-\x7f]\x0a", "a Core ML .mlmodel file"),
    "onnx": (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", "an ONNX model (.onnx)"),
    "text": (rb"[\t\n\r -~]+\Z", "plain text"),
}


def check_file(path: Path) -> None:
    """Refuse what is missing, unreadable or empty, or stands in for a file never downloaded."""
    head = _head(path)
    for pattern, problem in _STAND_INS.items():
        if re.match(pattern, head):
            raise NormfoldError(f"'{path}' {problem}.")


def file_kind(path: Path) -> str | None:
    """The key in `_SIGNATURES` that the first bytes match."""
    head = _head(path)
    kinds = (kind for kind, (start, _) in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(kinds, None)


def unreadable(path: Path, wanted: str, *kinds: str) -> NormfoldError:
    """The error for a file that failed to parse as `wanted`, a format that begins like `kinds`."""
    kind = file_kind(path)
    if kind is None or kind in kinds:
        return NormfoldError(f"'{path}' cannot be read as {wanted}: it is truncated or damaged.")
    return NormfoldError(f"'{path}' is not {wanted}: it looks like {_SIGNATURES[kind][1]}.")


@contextmanager
def parsing(path: Path, wanted: str, *kinds: str) -> Iterator[None]:
    """Turn a library's failure to parse `path` into `unreadable`.

    On damaged bytes, parsers raise nearly every built-in exception, and document none of them.
    """
    try:
        yield
    except (NormfoldError, MemoryError):
        raise
    except Exception as error:
        raise unreadable(path, wanted, *kinds) from error


def _head(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise NormfoldError(f"'{path}' is a folder, not a file.")
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise NormfoldError(f"'{path}' is not a regular file.")
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except FileNotFoundError:
        raise NormfoldError(f"'{path}' does not exist.") from None
    except OSError as error:
        raise NormfoldError(f"Cannot read '{path}': {error.strerror}.") from error
