"""Which output of a model each class folder stands for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normfold.runtime.samples.folders import ClassFolders

_SHOWN_FOLDERS = 20
_MATCHED_BY = {"name": "class name", "number": "number", "order": "sorted order"}


def folder_mapping(folders: "ClassFolders") -> str:
    pairs = sorted(folders.outputs.items(), key=lambda pair: pair[1])
    shown = ", ".join(f"{name} = {output}" for name, output in pairs[:_SHOWN_FOLDERS])
    if len(pairs) > _SHOWN_FOLDERS:
        shown += f", ... (--json has all {len(pairs):,})"
    return f"Folders to outputs, by {_MATCHED_BY[folders.matched_by]}: {shown}"
