"""Reads a Core ML file into the IR, from its saved bytes alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import features, package, state
from normfold.runtime.formats.coreml.app_features import described_features
from normfold.runtime.formats.coreml.builder import Decoder, dtype, rank
from normfold.runtime.formats.coreml.features import Origin, Results
from normfold.runtime.formats.coreml.mil.compression import settle_weights
from normfold.runtime.formats.coreml.mil.program import read_program
from normfold.runtime.formats.coreml.network.walk import (
    NETWORKS,
    implies_batch,
    mixes_samples,
    read_network,
)
from normfold.runtime.formats.coreml.refusals import Refusals
from normfold.runtime.formats.coreml.suppression import ends_in_suppression, read_detector
from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.features import mark_features, read_features
from normfold.runtime.graph.interface import ALIAS_KEY, mark_classes, mark_image
from normfold.runtime.graph.state import mark_state
from normfold.runtime.graph.suppression import SUPPRESSION_KEY
from normfold.runtime.graph.values import IR_VERSION


def read_coreml(path: Path) -> ir.Model:
    """The model as an ONNX graph with the types that were saved.

    An image input takes pixels, and its preprocessing is part of the graph. A classifier gives
    its probabilities as a tensor, and a detector its candidates; see `graph/suppression.py`.
    """
    spec = package.read_spec(path)
    try:
        if ends_in_suppression(spec):
            return read_detector(spec, lambda rest: _read(path, rest, batched=False))
        return _read(path, spec, has_implied_batch(spec))
    except NormfoldError as error:
        raise NormfoldError(f"Cannot read '{path}'. {error}") from error
    except OSError as error:
        raise NormfoldError(f"Cannot read '{path}': {error.strerror}.") from error


def stages(spec: Any) -> Iterator[Any]:
    """The models of a pipeline in order, or the model itself."""
    kind = spec.WhichOneof("Type")
    if kind not in ("pipeline", "pipelineClassifier", "pipelineRegressor"):
        yield spec
        return
    for model in (spec.pipeline if kind == "pipeline" else getattr(spec, kind).pipeline).models:
        yield from stages(model)


def has_implied_batch(spec: Any) -> bool:
    """Whether the graph has a batch axis that the model's description does not."""
    return all(map(implies_batch, stages(spec)))


def _read(path: Path, spec: Any, batched: bool) -> ir.Model:
    b, refusals = Decoder(), Refusals()
    origin, described = features.origin(spec), features.description(spec)
    for number, stage in enumerate(stages(spec), start=1):
        if (kind := stage.WhichOneof("Type")) not in ("mlProgram", *NETWORKS):
            refusals.add(f"a model of the kind {kind}", f"stage {number}")
    refusals.check()

    tensors: dict[str, Tensor] = {}
    given = [*described.input, *state.as_inputs(described)]
    for feature in given:
        with refusals.reading("input", feature.name):
            tensors[feature.name] = _add_input(b, feature, origin, batched)
    refusals.check()
    if batched and any(map(mixes_samples, stages(spec))):
        for value in b.graph.inputs:  # A prediction is of one sample, so its statistics are too.
            value.shape = ir.Shape([1, *(value.shape or ())[1:]])
    whole = Results(tensors)
    for stage in stages(spec):
        results = _read_stage(b, stage, path, whole.outputs, origin, refusals, batched)
        whole.outputs |= results.outputs
        whole.state |= results.state
        whole.images = results.images | whole.images
        whole.classes = results.classes or whole.classes
    for feature, value in zip(given, b.graph.inputs, strict=True):
        if (image := origin.images.get(feature.name, whole.images.get(feature.name))) is not None:
            mark_image(value, image)
    for feature in _tensor_outputs(described, whole):
        with refusals.reading("output", feature.name):
            _add_output(b, feature, whole.outputs, origin)
    refusals.check()
    if not b.graph.outputs:
        raise NormfoldError("It has no outputs.")
    with refusals.reading("state", ", ".join(whole.state)):
        pairs = state.add_outputs(b, whole.state, spec.description.metadata)
    refusals.check()
    settle_weights(b.graph)
    model = _model(b.graph, spec.description.metadata, whole)
    mark_state(model, pairs)
    mark_features(model, described_features(described, origin, batched, read_features(model).masks))
    return model


def _read_stage(
    b: Decoder,
    spec: Any,
    path: Path,
    tensors: Mapping[str, Tensor],
    origin: Origin,
    refusals: Refusals,
    batched: bool,
) -> Results:
    described = features.description(spec)
    names = [feature.name for feature in (*described.input, *described.state)]
    if missing := [name for name in names if name not in tensors]:
        raise NormfoldError(f"Nothing in its pipeline provides '{missing[0]}'.")
    inputs = {name: tensors[name] for name in names}
    if spec.WhichOneof("Type") == "mlProgram":
        return read_program(b, spec, path, inputs, origin, refusals)
    return read_network(b, spec, inputs, refusals, batched)


def _add_input(b: Decoder, feature: Any, origin: Origin, batched: bool) -> Tensor:
    """The graph takes what the source model took; the result is what Core ML is given."""
    name = origin.name(feature.name)
    if b.unique(name) != name:
        raise ValueError("its name is empty or taken")
    value = features.declare_input(feature, name, batched=batched)
    b.graph.inputs.append(value)
    b.begin(name)
    if name != feature.name:
        value.metadata_props[ALIAS_KEY] = feature.name
    saved = dtype(value)
    if feature.name in origin.dtypes:
        value.type = ir.TensorType(ir.DataType.from_numpy(origin.dtypes[feature.name]))
    if feature.name in origin.scalars:
        value.shape = ir.Shape([])
        return b.cast(b.reshape(value, [1]), saved)
    return b.cast(value, saved)


def _tensor_outputs(described: Any, results: Results) -> list[Any]:
    """A classifier loses its label, and its dictionary if another output holds the same numbers."""
    if results.classes is None:
        return list(described.output)
    kept = [f for f in described.output if f.name != described.predictedFeatureName]
    if not described.predictedProbabilitiesName:  # The label's name goes to the probabilities.
        kept = [f for f in described.output if f.name in results.outputs]
    arrays = [f for f in kept if not f.type.HasField("dictionaryType")]
    tensors = [results.outputs.get(feature.name) for feature in arrays]
    dictionaries = [
        feature
        for feature in kept
        if feature not in arrays
        and all(results.outputs.get(feature.name) is not t for t in tensors)
    ]
    return dictionaries + arrays


def _add_output(b: Decoder, feature: Any, tensors: Mapping[str, Tensor], origin: Origin) -> None:
    if feature.name not in tensors:
        raise ValueError("nothing in the model makes it")
    x, name = tensors[feature.name], origin.name(feature.name)
    b.begin(name)
    if features.holds_bytes(feature):
        x = b.op("Clip", x, 0.0, 255.0)
    if feature.name in origin.scalars and rank(x) > 0:
        x = b.reshape(x, [])
    value = b.add_output(b.cast(x, origin.dtypes.get(feature.name, dtype(x))), name)
    value.doc_string = feature.shortDescription or None
    if value.name != feature.name:
        value.metadata_props[ALIAS_KEY] = feature.name


def _model(graph: ir.Graph, metadata: Any, results: Results) -> ir.Model:
    props = {key: getattr(metadata, name) for key, name in features.METADATA_FIELDS.items()}
    props = {key: text for key, text in props.items() if text}
    props.update(sorted(metadata.userDefined.items()))
    props.pop(features.ORIGIN.key, None)
    props.pop(SUPPRESSION_KEY, None)  # Only a real stage makes a detector.
    model = ir.Model(
        graph,
        ir_version=IR_VERSION,
        producer_name="normfold",
        doc_string=metadata.shortDescription or None,
        metadata_props=props,
    )
    if results.classes is not None:
        mark_classes(model, results.classes)
    RemoveUnusedNodesPass()(model)
    return model
