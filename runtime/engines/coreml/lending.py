"""Keeping input arrays alive for as long as Core ML holds them.

Core ML lets go of a prediction's inputs about a second later, on a queue of its own and without
the GIL (https://github.com/apple/coremltools/pull/2829). If that frees an array, Python 3.12 and
later crash. So the last reference is always ours, even after the model is gone.
"""

import atexit
import ctypes
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from normfold.runtime.base.types import Array

_held: list[Array] = []
_lock = threading.Lock()


@contextmanager
def lent(inputs: Iterable[object]) -> Iterator[None]:
    """Hold these inputs from the end of a prediction on, and free those that Core ML gave back."""
    arrays = [value for value in inputs if isinstance(value, np.ndarray)]  # Images are copied.
    try:
        yield
    finally:
        with _lock:
            _held.append(np.empty(0))  # Only the list has this one, so it shows what to count.
            *counts, unshared = map(sys.getrefcount, _held)
            kept = [array for array, n in zip(_held, counts, strict=False) if n > unshared]
            _held[:] = kept + arrays


@atexit.register
def _never_free() -> None:
    """Python drops the list as it exits, which would leave Core ML with the last references."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held))
