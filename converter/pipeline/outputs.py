"""The files that a job will write, and the files that it must leave alone."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from normfold.converter.passes.interface.detector import with_image_input
from normfold.converter.passes.interface.inherit import inherit
from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.pipeline.settings import Settings
from normfold.converter.targets.table import SUFFIXES, Target, target_for
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath, check_output
from normfold.runtime.formats.onnx.read import data_files
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.shapes import resolve_shapes
from normfold.runtime.samples.folders import sample_files


@dataclass(frozen=True)
class Output:
    """`obsolete` are the files of an earlier output that go when it is replaced."""

    path: Path
    target: Target
    settings: Settings
    obsolete: list[Path]

    @property
    def half(self) -> bool:
        precision = self.settings.precision
        return precision == "fp16" or (precision is None and self.target.for_apps)


def files_read(
    paths: Iterable[object], samples: Iterable[object] = (), models: Iterable[ir.Model] = ()
) -> list[Path]:
    """What to give `check_output`: the paths, each file of samples, and the models' weights."""
    files = [Path(path) for path in paths if isinstance(path, str | os.PathLike)]
    for source in (Path(item) for item in samples if isinstance(item, str | os.PathLike)):
        files += [source / name for name in sample_files(source)] if source.is_dir() else [source]
    return files + [file for model in models for file in data_files(model)]


def output_paths(outputs: Iterable[StrPath | Sequence[StrPath]]) -> list[Path]:
    """Refuse what can be before anything is read."""
    groups = ([item] if isinstance(item, str | os.PathLike) else item for item in outputs)
    paths = [Path(path) for group in groups for path in group]
    if not paths:
        raise NormfoldError(f"Name an output, ending in {SUFFIXES}.")
    for index, path in enumerate(paths):
        target_for(path)
        check_output(path)
        for other in paths[:index]:
            if path.resolve() == other.resolve():
                raise NormfoldError(f"The output {path} is named twice.")
            if (
                other.resolve() in path.resolve().parents
                or path.resolve() in other.resolve().parents
            ):
                raise NormfoldError(f"One of the outputs {other} and {path} is inside the other.")
    return paths


def plan_outputs(
    paths: Sequence[Path], settings: Settings, source: ir.Model, read: Sequence[Path]
) -> list[Output]:
    """`source` is the model as it was read, and `read` is from `files_read`."""
    targets = [target_for(path) for path in paths]
    for target in targets:
        target.check_options(settings.app, bool(settings.image_outputs))
    if settings.app != CoreMLOptions() and not any(target.takes_options for target in targets):
        raise NormfoldError("Core ML options were given, but no output is an .mlpackage.")
    settings = replace(settings, coreml=with_image_input(settings.app, source, settings.images))
    shapes = resolve_shapes(settings.shape, input_specs(source))
    app = inherit(settings.app, source, shapes)
    if (asked := settings.compression) is not None:
        for target in targets:
            app = app if settings.app.minimum_os else target.for_compression(asked, app)
            target.packing(asked, app)
    settings = replace(settings, shape=shapes, coreml=app)
    outputs = []
    for path, target in zip(paths, targets, strict=True):
        check_output(path, read)
        own = target.own_files(path)
        obsolete = [file for file in own if not any(_same_file(file, other) for other in read)]
        outputs.append(Output(path, target, settings, obsolete))
    return outputs


def size_of_draft(draft: Path) -> int:
    """A draft has a folder to itself, and to the data files beside it."""
    return sum(file.stat().st_size for file in draft.parent.rglob("*") if file.is_file())


def _same_file(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)
