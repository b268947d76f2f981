"""The formats that are written. Each also has a row among the formats and the engines."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.targets.coreml import target as coreml
from normfold.converter.targets.onnx import write as onnx
from normfold.runtime.base.errors import NormfoldError


@dataclass(frozen=True)
class Target:
    """A target `for_apps` takes `CoreMLOptions`, and is float16 unless told otherwise.

    `prepare` fits a model to the format or refuses it, and returns notes for the user. `write`
    takes the path of the draft, then that of the output. `own_files` lists the parts of an earlier
    output that are of no use once it is replaced. `rounds_like_onnx` is false where the saved file
    rounds in other places than the graph does, so that float16 must be tried on the file itself.
    """

    format: str
    suffix: str
    for_apps: bool
    rounds_like_onnx: bool
    prepare: Callable[[ir.Model, CoreMLOptions], list[str]]
    write: Callable[[ir.Model, Path, Path, CoreMLOptions], None]
    own_files: Callable[[Path], list[Path]]


TARGETS = (
    Target("onnx", ".onnx", False, True, lambda model, options: [], onnx.write, onnx.own_files),
    Target("coreml", ".mlpackage", True, False, coreml.prepare, coreml.write, coreml.own_files),
)

SUFFIXES = " or ".join(target.suffix for target in TARGETS)


def target_for(path: Path) -> Target:
    for target in TARGETS:
        if path.suffix.lower() == target.suffix:
            return target
    raise NormfoldError(f"Cannot write {path}: the name must end in {SUFFIXES}.")
