"""Class names from a text file."""

import os
from pathlib import Path

from normfold.runtime.file_kinds import check_file


def read_class_names(path: str | os.PathLike[str]) -> list[str]:
    path = Path(path)
    check_file(path)
    return [line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()]
