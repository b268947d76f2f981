"""Which files of a folder are samples, and the classes that its sub-folders stand for."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.samples.class_names import plain_name

ARRAY_SUFFIXES = (".npy", ".npz")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm"),
)
_UNDECODABLE = (".heic", ".heif", ".avif", ".jxl")  # Photographs, so not to be passed over.
_HOUSEKEEPING = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # "." covers macOS's "._" files.
_is_synset = re.compile(r"n\d{8}").fullmatch


@dataclass(frozen=True)
class ClassFolders:
    """The output of the model that each sub-folder stands for, and what decided that."""

    outputs: dict[str, int]
    matched_by: Literal["name", "number", "order"]


def is_image(name: str) -> bool:
    if name.lower().endswith(_UNDECODABLE):
        raise NormfoldError(f"'{name}' is in a format that is not read; export it as JPEG or PNG.")
    return name.lower().endswith(IMAGE_SUFFIXES)


def sample_files(folder: Path) -> list[str]:
    """The images below a folder or, if there is none, its array files: relative, and sorted."""
    try:
        files = list(_walk(folder, "", ()))
    except OSError as error:
        raise NormfoldError(f"Cannot read '{error.filename}': {error.strerror}.") from error
    names = [name for name in files if is_image(name)]
    names = names or [name for name in files if name.lower().endswith(ARRAY_SUFFIXES)]
    if not names:
        raise NormfoldError(f"'{folder}' holds no images, .npy or .npz files.")
    return names


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
    if (real := folder.resolve()) in ancestors:  # A link back up the tree.
        return
    with os.scandir(folder) as listing:
        entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    for name, is_folder in entries:
        if name.startswith(_HOUSEKEEPING):
            continue
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", (*ancestors, real))
        else:
            yield prefix + name


def folder_labels(
    folder: Path, files: Sequence[str], classes: Sequence[str] | Sequence[int] | None
) -> tuple[Array, ClassFolders]:
    """The class of each file, from its sub-folder.

    A sub-folder is the class of that name in `classes`; else the number that it is named by; else
    its place in sorted order, as in torchvision and Keras. ImageNet's synsets are no names.
    """
    if loose := next((name for name in files if "/" not in name), None):
        raise NormfoldError(
            f"'{folder / loose}' has no label: put each sample in a sub-folder named for its class."
        )
    owners = [name.partition("/")[0] for name in files]
    # An empty sub-folder still takes its place, or every class after it would shift.
    found = sorted(
        entry.name
        for entry in folder.iterdir()
        if entry.is_dir() and not entry.name.startswith(_HOUSEKEEPING)
    )
    known = None if classes is None else [plain_name(str(name)) for name in classes]
    strangers = sorted(name for name in set(owners) if plain_name(name) not in (known or ()))
    if known is not None and not strangers:
        used = sorted(set(owners))
        if twice := [name for name in used if known.count(plain_name(name)) > 1]:
            raise NormfoldError(
                f"More than one class is named '{twice[0]}'; give each a name of its own with "
                f"--classes, or name the sub-folders of '{folder}' by their classes' numbers."
            )
        folders = ClassFolders({name: known.index(plain_name(name)) for name in used}, "name")
    elif all(name.isdecimal() and len(name) < 10 for name in found):
        folders = ClassFolders({name: int(name) for name in found}, "number")
    elif known is not None and not (len(found) == len(known) and all(map(_is_synset, found))):
        raise NormfoldError(
            f"Sub-folder '{strangers[0]}' of '{folder}' is not one of the classes "
            f"({', '.join(known[:5])}, ...); name it by its class, or by that class's number."
        )
    else:
        folders = ClassFolders({name: place for place, name in enumerate(found)}, "order")
    return np.array([folders.outputs[owner] for owner in owners], np.int64), folders
