"""Saving an IR model as ONNX."""

import itertools
import mmap
import re
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir

from normfold.converter.targets.onnx.palettes import with_palettes
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.ort import INLINE_BYTES
from normfold.runtime.formats.onnx.read import data_files, read_onnx
from normfold.runtime.formats.onnx.wire import write_lean
from normfold.runtime.graph.values import weights


def write(model: ir.Model, draft: Path, destination: Path, options: object = None) -> None:
    """Write at `draft` a file that will be moved to `destination`, with any data file beside it."""
    model = with_palettes(model)
    model.producer_name, model.producer_version = "normfold", version("normfold")
    model.graph.name = model.graph.name or "main"
    if sum(tensor.nbytes for tensor in weights(model)) <= INLINE_BYTES:
        with draft.open("wb") as file:
            write_lean(model, file)
        return
    # Never the name of a file that is there: an earlier output stays whole until it is replaced.
    names = (f"{destination.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    free = next(name for name in names if not destination.with_name(name).exists())
    ir.save(model, draft, format="protobuf", external_data=free, size_threshold_bytes=1024)


def own_files(path: Path) -> list[Path]:
    """The data files of an earlier output at `path`, which are of no use once it is replaced."""
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    if not path.is_file() or not any(pattern.fullmatch(p.name) for p in path.parent.iterdir()):
        return []
    try:
        earlier = read_onnx(path)
    except NormfoldError:
        return []
    if earlier.producer_name != "normfold":
        return []
    own = [file for file in data_files(earlier) if pattern.fullmatch(file.name)]
    copies = [p for p in path.parent.glob("*.onnx*") if p != path and p.suffix != ".data"]
    return [file for file in own if not any(_mentions(copy, file.name) for copy in copies)]


def _mentions(model: Path, name: str) -> bool:
    """Whether a model may keep its weights in the named file, as a backup of the output does."""
    if not (model.is_file() and model.stat().st_size):
        return False
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(name.encode()) >= 0
