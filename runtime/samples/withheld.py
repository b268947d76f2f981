"""Arrays that samples may hold although the model does not take them: pins and state."""

from collections.abc import Mapping, Sequence

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.pins import Pin
from normfold.runtime.samples.fitting import fit_array
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, described, stored_arrays
from normfold.runtime.samples.rows import LazyRows

_ROWS = 256  # Compared at a time.


def check_pinned(source: SampleSource, pins: Mapping[str, Pin], inputs: int) -> None:
    """Refuse samples that were made for other values. The model is left with so many `inputs`."""
    for arrays, path in stored_arrays(source) if pins else ():
        _require_names(arrays, inputs)
        for name in pins.keys() & arrays.keys():
            if not _agrees(arrays[name], pins[name]):
                raise NormfoldError(
                    f"{described(name, path)} holds other values than {pins[name]}, to which that "
                    "input is pinned. Give samples that were made for it, or convert with another "
                    "--pin."
                )


def _agrees(rows: LazyRows, pin: Pin) -> bool:
    wanted = pin.array().ravel()
    if rows.dtype.kind not in "biuf":
        return False
    # 0.1 is the same number whether it was typed, or stored as float32 or float16.
    slack = max(np.finfo(rows.dtype).eps, np.finfo(np.float32).eps) if rows.dtype.kind == "f" else 0
    step = _ROWS * wanted.size
    for start in range(0, len(rows), step):
        held = (rows[start : start + step] if rows.shape else rows[...]).ravel()
        if held.size % wanted.size and held.size > 1:
            return False
        width = min(held.size, wanted.size) or 1
        if not np.allclose(held.reshape(-1, width), wanted, rtol=float(slack), atol=0):
            return False
    return True


def starting_state(
    source: SampleSource, state: Sequence[TensorSpec], inputs: int
) -> dict[str, Array]:
    """The first entry of each state that the samples hold. The model has so many other `inputs`."""
    arrays, path = next(stored_arrays(source), ({}, None))
    _require_names(arrays, inputs)
    found = {}
    for spec in state:
        if (key := next((key for key in (spec.name, spec.alias) if key in arrays), None)) is None:
            continue
        rows, shape = arrays[key], [size for size in spec.shape or () if isinstance(size, int)]
        rows = fit_array(rows, spec, ImageOptions(), described(key, path))
        first = rows[:1][0] if len(rows.shape) > len(shape) else rows[: shape[0]] if shape else rows
        if list(np.shape(first)) != shape:
            raise NormfoldError(f"{described(key, path)} is too short for the state {spec}.")
        found[spec.name] = np.array(first)
    return found


def _require_names(arrays: Mapping[str, LazyRows], inputs: int) -> None:
    """Arrays in the order of the source's inputs would go to the wrong ones of those left."""
    if "arr_0" in arrays and f"arr_{inputs}" in arrays:
        raise NormfoldError(
            "The samples hold more unnamed arrays than the model has inputs beside its pins and "
            "state. Name them, as in numpy.savez(file, x=x)."
        )
