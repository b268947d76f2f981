"""What a model takes, returns and holds, and what converting it would do to its norms."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.fold.fold import fold
from normfold.converter.passes.fold.report import NormFate
from normfold.converter.sources.options import ImportOptions
from normfold.converter.sources.source import open_source
from normfold.runtime.engines.coreml.placement import Placement, forecast_placement
from normfold.runtime.engines.first_norms import Fit, usual_fits
from normfold.runtime.engines.table import engine_for
from normfold.runtime.formats.coreml.faults import DeviceFault, device_faults
from normfold.runtime.formats.table import format_of
from normfold.runtime.graph.features import AppFeature
from normfold.runtime.graph.interface import TensorSpec, class_names, input_specs, output_specs
from normfold.runtime.graph.opaque import Contents, opaque_contents
from normfold.runtime.graph.pins import Pin, recorded_pins
from normfold.runtime.graph.safe_inputs import SafeInputs, safe_inputs
from normfold.runtime.graph.shapes import Shapes, resolve_shapes, with_sizes
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.graph.suppression import Suppression, detected_specs, suppression_of
from normfold.runtime.graph.values import weights


@dataclass(frozen=True)
class Inspection:
    """Ops are counted by ONNX type, also for Core ML, subgraphs and functions included.

    `preprocessing` has, for each input that has norms to ask, the usual choices that fit them.
    `safe_inputs` is None for a file that does not record it.
    An opaque model has its format's own ops, nothing to fold, and no `placement`.
    """

    path: Path
    format: str
    opset: int | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    classes: list[str] | list[int] | None
    parameters: int
    ops: dict[str, int]
    folded_ops: dict[str, int]
    norms: list[NormFate]
    merged_branches: int
    placement: Placement | None
    preprocessing: dict[str, list[Fit]]
    detector: Suppression | None = field(default=None, kw_only=True)
    device_faults: list[DeviceFault]
    state: list[TensorSpec] = field(default_factory=list)
    pins: dict[str, Pin] = field(default_factory=dict)
    safe_inputs: SafeInputs | None = None
    app_features: list[AppFeature] = field(default_factory=list)


def inspect(path: Path, shapes: Shapes | None = None, trust: bool = False) -> Inspection:
    """Fold a model in memory and report on it. Nothing is written."""
    model = open_source(path, ImportOptions(trust=trust), {}, opaque=True).model
    if (contents := opaque_contents(model)) is not None:
        return _inspect_opaque(path, model, contents, shapes or {})
    engine, opset = engine_for(path), model.graph.opset_imports.get("")
    ops, faults = _count_ops(model), device_faults(model)
    # A file for an app runs as it was saved; any other would be folded first.
    saved = None if engine.placement is None else engine.placement(path, model, "auto")
    canonicalise(model, resolve_shapes(shapes or {}, input_specs(model)))
    inputs, outputs = input_specs(model), detected_specs(model)
    parameters = sum(tensor.size for tensor in weights(model))
    fits = {spec.name: usual_fits(model, spec.name) for spec in inputs}
    report, pairs = fold(model), state_pairs(model)
    return Inspection(
        path,
        "pt2" if path.suffix.lower() == ".pt2" else format_of(path).name,
        None if saved else opset,
        [spec for spec in inputs if spec.name not in pairs],
        [spec for spec in outputs if spec.name not in pairs.values()],
        class_names(model),
        parameters,
        ops,
        _count_ops(model),
        report.norms,
        report.merged_branches,
        saved or forecast_placement(model),
        {name: found for name, found in fits.items() if found is not None},
        faults,
        detector=suppression_of(model),
        state=[spec for spec in inputs if spec.name in pairs],
        pins=recorded_pins(model),
        safe_inputs=safe_inputs(model),
        app_features=format_of(path).app_features(path),
    )


def _inspect_opaque(path: Path, model: ir.Model, contents: Contents, shapes: Shapes) -> Inspection:
    chosen = resolve_shapes(shapes, input_specs(model))
    return Inspection(
        path,
        format_of(path).name,
        opset=None,
        inputs=[with_sizes(spec, chosen.get(spec.name)) for spec in input_specs(model)],
        outputs=output_specs(model),
        classes=class_names(model),
        parameters=contents.parameters,
        ops=contents.ops,
        folded_ops=contents.ops,
        norms=[],
        merged_branches=0,
        placement=None,
        preprocessing={},
        device_faults=[],
        pins=recorded_pins(model),
        safe_inputs=safe_inputs(model),
    )


def _count_ops(model: ir.Model) -> dict[str, int]:
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    nodes = (node for body in bodies for node in body.all_nodes())
    names = (f"{node.domain}.{node.op_type}" if node.domain else node.op_type for node in nodes)
    return dict(Counter(names).most_common())
