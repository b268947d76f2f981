"""Samples and labels from whatever `--inputs` names: arrays, images, or a folder of either."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, file_kind
from normfold.runtime.base.types import Array, Rows
from normfold.runtime.graph.interface import TensorSpec, format_shape
from normfold.runtime.samples.array_files import UNNAMED, open_arrays
from normfold.runtime.samples.fitting import fit_array, is_picture
from normfold.runtime.samples.folders import ClassFolders, folder_labels, is_image, sample_files
from normfold.runtime.samples.images import image_rows
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.rows import LazyRows, in_memory, joined

SampleSource = str | os.PathLike[str] | Mapping[str, Any] | Array | Image | Sequence[Image]


def read_samples(
    source: SampleSource, specs: Sequence[TensorSpec], images: ImageOptions | None = None
) -> dict[str, Rows]:
    """Rows for each of `specs`, in its dtype, that stay on disk until they are indexed.

    Each has its input's rank, or one more where samples are stacked for an input with no batch
    axis. There may be any number of rows, whatever the model's batch size.
    """
    optional = [spec for spec in specs if spec.default is not None]
    held = _keys(source) if 0 < len(optional) < len(specs) else None
    left_out = [s for s in optional if held is not None and held.isdisjoint((s.name, s.alias))]
    given = [spec for spec in specs if spec not in left_out]
    samples = _read(source, given, images or ImageOptions())
    for spec in left_out:
        count, sizes = next(iter(samples.values())).shape[:1] or (1,), spec.shape or ()
        shape = [
            n if isinstance(n, int) else 1 if axis else count[0] for axis, n in enumerate(sizes)
        ]
        samples[spec.name] = in_memory(np.broadcast_to(np.asarray(spec.default, spec.dtype), shape))
    return samples


def _keys(source: SampleSource) -> set[str]:
    if not isinstance(source, str | os.PathLike):
        return set(source) if isinstance(source, Mapping) else set()
    root, names = _files(Path(source))
    return set() if _holds_images(root / names[0]) else set(open_arrays(root / names[0]))


def _read(
    source: SampleSource, specs: Sequence[TensorSpec], images: ImageOptions
) -> dict[str, Rows]:
    if not isinstance(source, str | os.PathLike):
        return _from_memory(source, specs, images)
    path = Path(source)
    root, names = _files(path)
    if _holds_images(root / names[0]):
        if len(specs) != 1:
            raise NormfoldError(
                f"'{path}' holds images, but the model takes {len(specs)} inputs "
                f"({_listed([spec.name for spec in specs])}); give it a .npz with one array each."
            )
        files = [root / name for name in names]
        return {specs[0].name: image_rows(files, names, specs[0], images, f"'{path}'")}
    parts = [_fit_all(open_arrays(root / name), specs, images, root / name) for name in names]
    if not path.is_dir():
        return {**parts[0]}
    return {s.name: _join([part[s.name] for part in parts], names, path) for s in specs}


def read_labels(
    source: SampleSource,
    key: str | None,
    classes: Sequence[str] | Sequence[int] | None = None,
) -> tuple[Rows, ClassFolders | None]:
    """The array named `key`, as it is stored, or the classes that a folder's sub-folders give.

    The latter come with each sub-folder's output. `classes` are the model's, if they are known.
    """
    if not isinstance(source, str | os.PathLike):
        return _labels(_given(source), key, None), None
    path = Path(source)
    root, names = _files(path)
    if not path.is_dir():
        if _holds_images(path):
            raise NormfoldError(
                f"'{path}' is one image, with no label; give a folder with a sub-folder per class."
            )
        return _labels(open_arrays(path), key, path), None
    if not _holds_images(root / names[0]) and key in open_arrays(root / names[0]):
        parts = [_labels(open_arrays(root / name), key, root / name) for name in names]
        return _join(parts, names, path), None
    return folder_labels(path, names, classes)


def stored_arrays(source: SampleSource) -> Iterator[tuple[dict[str, LazyRows], Path | None]]:
    """The arrays of each file as they are stored, and its path. Images have none."""
    if not isinstance(source, str | os.PathLike):
        yield _given(source), None
        return
    root, names = _files(Path(source))
    if not _holds_images(root / names[0]):
        yield from ((open_arrays(root / name), root / name) for name in names)


def row_names(samples: Mapping[str, Rows]) -> Sequence[str] | None:
    """The file that each sample came from, for an image or a folder; otherwise None."""
    names = (rows.names for rows in samples.values() if isinstance(rows, LazyRows))
    return next(names, None)


def are_pictures(rows: Rows) -> bool:
    return isinstance(rows, LazyRows) and rows.pictures


def _files(path: Path) -> tuple[Path, list[str]]:
    return (path, sample_files(path)) if path.is_dir() else (path.parent, [path.name])


def _holds_images(file: Path) -> bool:
    check_file(file)
    if is_image(file.name):
        return True
    return file.suffix.lower() not in (".npy", ".npz") and file_kind(file) == "image"


def _from_memory(source: Any, specs: Sequence[TensorSpec], images: ImageOptions) -> dict[str, Rows]:
    """Each input is an array, a PIL image or a list of those."""
    named = source if isinstance(source, Mapping) else {UNNAMED: source}
    found: dict[str, Rows] = {}
    for spec in specs:
        keys = (spec.name, spec.alias, *([UNNAMED] if len(specs) == 1 else []))
        given = next((named[key] for key in keys if key in named), None)
        items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        if items and all(isinstance(item, Image) for item in items):
            found[spec.name] = image_rows(items, None, spec, images, f"'{spec.name}'")
    if not found:
        return {**_fit_all(_given(named), specs, images, None)}
    rest = [spec for spec in specs if spec.name not in found]
    arrays = {key: named[key] for spec in rest for key in (spec.name, spec.alias) if key in named}
    found |= _fit_all(_given(arrays), rest, ImageOptions(), None)
    return {spec.name: found[spec.name] for spec in specs}


def _given(source: Any) -> dict[str, LazyRows]:
    def lazy(rows: Any) -> LazyRows:
        return rows if isinstance(rows, LazyRows) else in_memory(np.asarray(rows))

    named = source if isinstance(source, Mapping) else {UNNAMED: source}
    return {name: lazy(rows) for name, rows in named.items()}


def _fit_all(
    arrays: Mapping[str, LazyRows],
    specs: Sequence[TensorSpec],
    images: ImageOptions,
    path: Path | None,
) -> dict[str, LazyRows]:
    if list(arrays) == [UNNAMED] and len(specs) > 1:
        raise NormfoldError(
            f"{described(UNNAMED, path)} is one array, but the model takes {len(specs)} "
            f"({_listed([spec.name for spec in specs])}); give it a .npz with one array each."
        )
    # Beside a picture, the other inputs are not what the options describe.
    scaled = [spec for spec in specs if is_picture(spec)] or specs
    fitted = {}
    for place, spec in enumerate(specs):
        keys = (spec.name, spec.alias, f"arr_{place}")  # The last is numpy.savez's own naming.
        if (key := next((key for key in keys if key in arrays), None)) is None:
            raise _missing(spec.name, arrays, path)
        options = images if spec in scaled else ImageOptions()
        fitted[spec.name] = fit_array(arrays[key], spec, options, described(key, path))
    return fitted


def _labels(arrays: Mapping[str, LazyRows], key: str | None, path: Path | None) -> LazyRows:
    if key is None or key not in arrays:
        raise _missing(key or "labels", arrays, path)
    rows = arrays[key]
    if not np.can_cast(rows.dtype, np.float64, "same_kind"):
        raise NormfoldError(
            f"{described(key, path)} holds {rows.dtype} values, but labels must be numbers."
        )
    return rows if rows.shape else LazyRows((1,), rows.dtype, rows.fetch)


def _join(parts: Sequence[LazyRows], names: Sequence[str], folder: Path) -> LazyRows:
    for part, name in zip(parts, names, strict=True):
        if part.shape[1:] != parts[0].shape[1:]:
            raise NormfoldError(
                f"The arrays in '{folder}' differ in shape: '{names[0]}' has "
                f"{format_shape(parts[0].shape)} and '{name}' has {format_shape(part.shape)}."
            )
    return joined(parts, names)


def described(key: str, path: Path | None) -> str:
    if path is None:
        return "The array given" if key == UNNAMED else f"'{key}'"
    return f"'{path}'" if key == UNNAMED else f"'{key}' in '{path}'"


def _missing(name: str, arrays: Mapping[str, LazyRows], path: Path | None) -> NormfoldError:
    holder = "The samples have" if path is None else f"'{path}' has"
    present = f"only {_listed(list(arrays))}" if arrays else "nor any other"
    return NormfoldError(f"{holder} no array named '{name}', {present}.")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(f"'{name}'" for name in names[:8]) + more
