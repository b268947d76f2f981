"""`run`: a model on any number of samples, whose outputs pass through and are never all held."""

import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from normfold.converter.jobs.detections import Detection, check_drawable, drawn, list_detections
from normfold.converter.jobs.pictures import Album, class_numbers, output_pictures
from normfold.converter.pipeline.outputs import files_read
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import check_output, staged
from normfold.runtime.base.types import Array, Progress, Tensors
from normfold.runtime.engines.preprocessing import check_image_files
from normfold.runtime.engines.session import plan_runs, stream, take_samples
from normfold.runtime.engines.table import engine_for, load_for_use
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.features import read_features
from normfold.runtime.graph.interface import TensorSpec, format_shape
from normfold.runtime.samples.class_names import read_class_names
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import are_pictures, row_names


@dataclass
class OutputSummary:
    """One output over all samples. `span` is its least and greatest number, if it has any."""

    shape: tuple[int, ...]
    dtype: str
    span: tuple[float, float] | None = None


@dataclass
class RunReport:
    engine: str
    emulated: bool
    samples: int
    outputs: dict[str, OutputSummary] = field(default_factory=dict)
    top: list[dict[str, Any]] = field(default_factory=list)
    saved: Path | None = None
    detections: list[Detection] | None = None


def run(
    path: Path,
    *,
    inputs: Path,
    images: ImageOptions,
    output: Path | None,
    classes: Path | None,
    top: int,
    ranked: int | None,
    device: str,
    progress: Progress,
    iou_threshold: float | None = None,
    confidence_threshold: float | None = None,
) -> RunReport:
    """The best `top` classes are listed for the first `ranked` samples, or for all."""
    if output is not None and output.suffix.lower() not in (".npz", ".png"):
        raise NormfoldError(f"Cannot write {output}: the name must end in .npz or .png.")
    png = output if output is not None and output.suffix.lower() == ".png" else None
    names = None if classes is None else read_class_names(classes)
    engine, model = engine_for(path, device), read_model(path)
    read = [] if output is None else files_read([path, classes], [inputs], [model])
    if output is not None:
        check_output(output, read)
    masks = read_features(model).masks
    session = load_for_use(engine, path, model, device, 0)
    session = session.with_thresholds(iou=iou_threshold, confidence=confidence_threshold)
    samples = take_samples(session, inputs, images)
    check_image_files(model, samples, images)
    del model
    runs, known, files = plan_runs(session, samples), names or session.classes, row_names(samples)
    report = RunReport(session.engine, session.emulated, runs.count, saved=output)
    if session.suppression is not None:
        report.detections = []
    if png is not None and report.detections is not None:
        check_drawable(session, runs.count, png)
    with ExitStack() as stack:
        archive = album = None
        if output is not None and png is None:
            archive = _Archive(stack.enter_context(staged(output)), stack)
        elif png is not None and report.detections is None:
            album = Album(png, stack.enter_context(staged(png)), read)
        firsts = range(0, runs.count, max(runs.size, 1))
        for first, outputs in zip(firsts, stream(session, runs, progress), strict=True):
            scores = None
            if report.detections is not None:
                file = files[first] if files else None
                report.detections += list_detections(session, outputs, first, file, known)
            else:
                scores = _class_scores(outputs, min(max(runs.size, 1), runs.count - first), known)
            if scores is None and names is not None and report.detections is None:
                _require_mask(outputs, session.outputs, masks, names, classes)
            if album is not None:
                album.add(
                    output_pictures(outputs, session.outputs, masks, len(known) if known else None)
                )
            if scores is not None and top:
                wanted = scores if ranked is None else scores[: max(ranked - first, 0)]
                report.top += _ranking(wanted, first, top, known, files)
            for name, array in outputs.items():
                report.outputs[name] = _summary(array, report.outputs.get(name))
                if archive is not None:
                    archive.add(name, array)
        if archive is not None:
            archive.write({name: summary.shape for name, summary in report.outputs.items()})
    if png is not None and report.detections is not None:
        spec, source = session.inputs[0], inputs / files[0] if files and inputs.is_dir() else inputs
        shown = source if are_pictures(samples[spec.name]) else None
        with staged(png) as draft:
            fed = runs.batch(0).feeds[spec.name]
            drawn(report.detections, fed, spec, shown, images).save(draft, "PNG")
    return report


def _require_mask(
    outputs: Tensors,
    specs: Sequence[TensorSpec],
    masks: Sequence[str],
    names: Sequence[object],
    file: Path | None,
) -> None:
    """Class names that fit no scores of a whole sample must fit those of its pixels."""
    if all(class_numbers(outputs[s.name], s.name in masks, len(names)) is None for s in specs):
        shapes = ", ".join(f"'{n}' is {format_shape(a.shape)}" for n, a in outputs.items())
        raise NormfoldError(f"{file} has {len(names)} class names, which fit no output: {shapes}.")


def _summary(array: Array, earlier: OutputSummary | None) -> OutputSummary:
    numbers = array.dtype.kind in "fiu" and array.size
    ends = [array.min(), array.max()] if numbers else []
    shape = array.shape
    if earlier is not None:
        shape, ends = (earlier.shape[0] + shape[0], *shape[1:]), [*ends, *(earlier.span or ())]
    span = (float(np.min(ends)), float(np.max(ends))) if ends else None
    return OutputSummary(shape, array.dtype.name, span)


def _class_scores(outputs: Tensors, samples: int, names: Sequence[object] | None) -> Array | None:
    """The first output that is one score a class for each sample."""
    for array in outputs.values():
        width = array.size // samples
        vector = array.dtype.kind == "f" and width > 1 and width * samples == array.size
        if vector and width in array.shape and (names is None or len(names) == width):
            return array.reshape(samples, width)
    return None


def _ranking(
    scores: Array, first: int, top: int, names: Sequence[object] | None, files: Sequence[str] | None
) -> list[dict[str, Any]]:
    return [
        {
            "sample": sample,
            "file": files[sample] if files else None,
            "classes": [
                {"index": int(i), "name": str(names[i]) if names else None, "score": float(row[i])}
                for i in (-row).argsort(kind="stable")[:top]
            ],
        }
        for sample, row in enumerate(scores, start=first)
    ]


class _Archive:
    """An .npz whose arrays arrive a few rows at a time.

    A zip file takes one member after another, so each waits in a nameless file beside it.
    """

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._numbers: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}
        self._texts: dict[str, list[Array]] = {}

    def add(self, name: str, array: Array) -> None:
        if array.dtype.kind in "OSU":  # Their width is known only at the end.
            self._texts.setdefault(name, []).append(array.astype(str).ravel())
            return
        if name not in self._numbers:
            spool = self._stack.enter_context(tempfile.TemporaryFile(dir=self._path.parent))  # noqa: SIM115
            self._numbers[name] = spool, array.dtype
        self._numbers[name][0].write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def write(self, shapes: dict[str, tuple[int, ...]]) -> None:
        with zipfile.ZipFile(self._path, "w") as archive:
            for name, shape in shapes.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    if name in self._texts:
                        np.save(member, np.concatenate(self._texts[name]).reshape(shape))
                        continue
                    spool, dtype = self._numbers[name]
                    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)
                    spool.close()
