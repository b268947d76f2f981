"""The formats that are written. Each also has a row among the formats and the engines."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from normfold.converter.passes.compress.options import Compression, Packing
from normfold.converter.passes.half.report import HalfReport
from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.targets.coreai import target as coreai
from normfold.converter.targets.coreai.half import hold_float16
from normfold.converter.targets.coreml import target as coreml
from normfold.converter.targets.onnx import write as onnx
from normfold.runtime.base.errors import NormfoldError


@dataclass(frozen=True)
class Target:
    """A target `for_apps` is float16 unless told otherwise, and always has its norms folded.

    One that `takes_options` is written as `CoreMLOptions` say. `check_options` refuses those that
    must not be passed over in silence, even where another output takes them; it is also told
    whether image outputs were asked for.

    `prepare` fits a model to the format or refuses it, and returns notes for the user. `write`
    takes the path of the draft, then that of the output. `own_files` lists the parts of an earlier
    output that are of no use once it is replaced. `rounds_like_onnx` is false where the saved file
    rounds in other places than the graph does, so that float16 must be tried on the file itself.
    `after_narrowing` may instead rewrite the graph so that the file rounds alike.

    `packing` says how weights can be stored, or refuses the compression. `for_compression` raises
    a minimum OS that the user left open. One that `repacks` keeps what `graph/packed.py` remembers.
    """

    format: str
    suffix: str
    for_apps: bool
    rounds_like_onnx: bool
    prepare: Callable[[ir.Model, CoreMLOptions], list[str]]
    write: Callable[[ir.Model, Path, Path, CoreMLOptions], None]
    own_files: Callable[[Path], list[Path]]
    packing: Callable[[Compression, CoreMLOptions], Packing]
    takes_options: bool = False
    repacks: bool = False
    check_options: Callable[[CoreMLOptions, bool], None] = lambda options, image_outputs: None
    after_narrowing: Callable[[ir.Model, HalfReport], None] = lambda model, report: None
    for_compression: Callable[[Compression, CoreMLOptions], CoreMLOptions] = lambda _, given: given


TARGETS = (
    Target(
        "onnx",
        ".onnx",
        for_apps=False,
        rounds_like_onnx=True,
        prepare=lambda model, options: [],
        write=onnx.write,
        own_files=onnx.own_files,
        packing=lambda asked, options: Packing(integer_biases=True, layer_bytes=900),
    ),
    Target(
        "coreml",
        ".mlpackage",
        for_apps=True,
        rounds_like_onnx=False,
        prepare=coreml.prepare,
        write=coreml.write,
        own_files=coreml.own_files,
        packing=coreml.packing,
        for_compression=coreml.for_compression,
        takes_options=True,
        repacks=True,
    ),
    Target(
        "coreai",
        ".aimodel",
        for_apps=True,
        rounds_like_onnx=True,
        prepare=coreai.prepare,
        write=coreai.write,
        own_files=coreai.own_files,
        packing=coreai.packing,
        check_options=coreai.check_options,
        after_narrowing=hold_float16,
    ),
)

SUFFIXES = " or ".join(target.suffix for target in TARGETS)


def target_for(path: Path) -> Target:
    for target in TARGETS:
        if path.suffix.lower() == target.suffix:
            return target
    raise NormfoldError(f"Cannot write {path}: the name must end in {SUFFIXES}.")
