"""Running a Core ML file that may be a detector, whose last stage is no part of its graph."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.coreml import engine, native
from normfold.runtime.engines.session import THRESHOLDS, Session
from normfold.runtime.graph.suppression import (
    DETECTIONS,
    Suppression,
    detected_specs,
    suppress,
    suppression_of,
)
from normfold.runtime.graph.values import extent


def load(path: Path, model: ir.Model, device: str, threads: int = 0) -> Session:
    if (stage := suppression_of(model)) is None:
        return engine.load(path, model, device, threads)
    outputs = detected_specs(model)
    emulated = native.why_unavailable() is not None
    inner = engine.load(path, model if emulated else _as_pipeline(model, stage), device, threads)
    names = [spec.name for spec in outputs[:2]]
    classes = extent(model.graph.outputs[0], 1)

    def execute(feeds: Tensors) -> dict[str, Array]:
        feeds = dict(feeds)
        iou, confidence = (feeds.pop(key, None) for key in THRESHOLDS)
        wanted = stage.with_thresholds(*(x if x is None else x.item() for x in (iou, confidence)))
        if emulated:
            return _suppressed(inner._execute(feeds), names, wanted)
        results = _predict(inner._execute, feeds, stage, wanted)
        return results | {names[0]: results[names[0]][:, :classes]}

    inputs = inner.inputs[: len(model.graph.inputs)]
    return replace(inner, inputs=inputs, outputs=outputs, suppression=stage, _execute=execute)


def _suppressed(results: Tensors, names: list[str], stage: Suppression) -> dict[str, Array]:
    kept = suppress(results[names[0]], results[names[1]], stage)
    return {**results, **dict(zip(names, kept, strict=True))}


def _as_pipeline(model: ir.Model, stage: Suppression) -> ir.Model:
    """A copy with the inputs and outputs that Core ML sees. Only they are used."""
    whole = model.clone()
    for given in filter(None, (stage.iou_input, stage.confidence_input)):
        whole.graph.inputs.append(ir.val(given.name, ir.DataType.DOUBLE, []))
    for value, padding in zip(whole.graph.outputs, (stage.padding or (), ()), strict=False):
        value.shape = ir.Shape([DETECTIONS, (extent(value, 1) or 0) + len(padding)])
    return whole


def _predict(
    run: Runner, feeds: dict[str, Array], stage: Suppression, wanted: Suppression
) -> dict[str, Array]:
    """Both thresholds are always passed, since a file need not mark them as optional."""
    if stage.iou_input is not None:
        feeds[stage.iou_input.name] = np.array(wanted.iou_threshold)
    if stage.confidence_input is not None:
        feeds[stage.confidence_input.name] = np.array(wanted.confidence_threshold)
    return run(feeds)
