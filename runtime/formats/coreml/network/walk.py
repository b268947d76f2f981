"""Walks a NeuralNetwork's layers and applies the reading of each."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from normfold.runtime.base.limits import MAX_NODES, check_limit
from normfold.runtime.formats.coreml import features
from normfold.runtime.formats.coreml.builder import Decoder, Unreadable, fixed, rank, sizes
from normfold.runtime.formats.coreml.faults import note_layer
from normfold.runtime.formats.coreml.features import Results
from normfold.runtime.formats.coreml.mil import elementwise
from normfold.runtime.formats.coreml.network.blobs import Net
from normfold.runtime.formats.coreml.network.table import LAYERS, LEGACY_LAYERS
from normfold.runtime.formats.coreml.refusals import Refusals
from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.interface import ImageSpec, format_shape

NETWORKS = ("neuralNetwork", "neuralNetworkClassifier", "neuralNetworkRegressor")

_BIASES = {"RGB": ("red", "green", "blue"), "BGR": ("blue", "green", "red"), "GRAYSCALE": ("gray",)}


def _network(spec: Any) -> Any:
    return getattr(spec, spec.WhichOneof("Type"))


def implies_batch(spec: Any) -> bool:
    """Whether this is a legacy network, whose description leaves out the batch axis."""
    if spec.WhichOneof("Type") not in NETWORKS:
        return False
    network = _network(spec)
    exact = network.arrayInputShapeMapping or network.imageInputShapeMapping
    return not exact and all(layer.WhichOneof("layer") in LEGACY_LAYERS for layer in network.layers)


def mixes_samples(spec: Any) -> bool:
    """Whether a norm of the model takes its statistics from the whole batch."""
    if spec.WhichOneof("Type") not in NETWORKS:
        return False
    norms = (layer.batchnorm for layer in _network(spec).layers)
    return any(norm.computeMeanVar and not norm.instanceNormalization for norm in norms)


def read_network(
    b: Decoder, spec: Any, inputs: Mapping[str, Tensor], refusals: Refusals, batched: bool
) -> Results:
    """With `batched`, arrays come and go with a batch axis that the description leaves out."""
    network, net, results = _network(spec), Net(b, implies_batch(spec)), Results()
    check_limit("The network", len(network.layers), "layers", MAX_NODES)
    b.opset = 0
    blobs: dict[str, Tensor] = {}
    for feature in spec.description.input:
        with refusals.reading("input", feature.name):
            b.begin(feature.name)
            x = b.cast(inputs[feature.name], np.float32)
            if features.is_image(feature):
                x, results.images[feature.name] = _preprocessed(b, network, feature, x)
            blobs[feature.name] = _mapped(net, network, feature, x, batched)
    lost = set(inputs) - set(blobs)
    for layer in network.layers:
        kind = layer.WhichOneof("layer") or "layer of an unknown kind"
        with refusals.reading(kind, layer.name):
            lost.update(layer.output)
            if kind not in LAYERS:
                raise Unreadable("")
            if all(name in blobs or name not in lost for name in layer.input):
                _apply(net, layer, kind, blobs)
                lost.difference_update(layer.output)
    refusals.check()
    for feature in spec.description.output:
        if feature.name in blobs and feature.type.WhichOneof("Type") != "dictionaryType":
            with refusals.reading("output", feature.name):
                b.begin(feature.name)
                results.outputs[feature.name] = _output(net, feature, blobs[feature.name], batched)
    if spec.WhichOneof("Type") == "neuralNetworkClassifier":
        with refusals.reading("classifier", spec.description.predictedFeatureName):
            _classify(net, spec, blobs, results)
    return results


def _apply(net: Net, layer: Any, kind: str, blobs: dict[str, Tensor]) -> None:
    b, parameters = net.b, getattr(layer, kind)
    if len(UnknownFieldSet(parameters)):
        raise Unreadable("with a parameter that is newer than this coremltools")
    if missing := [name for name in layer.input if name not in blobs]:
        raise ValueError(f"it reads '{missing[0]}', which nothing before it makes")
    b.begin(layer.name, kind)
    result = LAYERS[kind](net, parameters, *(blobs[name] for name in layer.input))
    note_layer(b, kind, parameters, [blobs[name] for name in layer.input])
    made = [result] if isinstance(result, Tensor) else result
    if not 0 < len(layer.output) <= len(made):
        raise ValueError(f"it names {len(layer.output)} outputs but makes {len(made)}")
    for name, x in zip(layer.output, made, strict=False):
        blobs[name] = net.settle(b.unsqueeze(x, [0]) if rank(x) == 0 else x)
        b.name(blobs[name], b.unique(name))


def _preprocessed(b: Decoder, network: Any, feature: Any, x: Tensor) -> tuple[Tensor, ImageSpec]:
    """A mean image that varies within a channel counts as part of the model itself."""
    layout = features.layout(feature)
    channels = len(_BIASES[layout])
    scale, bias = 1.0, np.zeros(channels, np.float32)
    # The oldest files, which have one input, leave the name out.
    steps = [step for step in network.preprocessing if step.featureName in (feature.name, "")]
    if len(steps) > 1:
        raise Unreadable("with more than one step of preprocessing")
    for step in steps:
        if step.HasField("scaler"):
            scale = step.scaler.channelScale
            bias = np.array([getattr(step.scaler, f"{name}Bias") for name in _BIASES[layout]], "f4")
        elif step.HasField("meanImage"):
            mean = np.array(step.meanImage.meanImage, np.float32).reshape(fixed(sizes(x)[1:]))
            if (mean == mean[:, :1, :1]).all():
                bias = -mean[:, 0, 0]
            else:
                x = b.op("Sub", x, mean)
    x = elementwise.linear_activation(b, x, scale)
    if bias.any():
        x = b.op("Add", x, elementwise.per_channel(b, bias, x))
    return x, ImageSpec(layout, (scale,) * channels, tuple(bias.tolist()))


def _mapped(net: Net, network: Any, feature: Any, x: Tensor, batched: bool) -> Tensor:
    """An input as the first layers see it."""
    b = net.b
    if features.is_image(feature):
        return x if net.legacy or network.imageInputShapeMapping else b.unsqueeze(x, [0])
    shape = list(feature.type.multiArrayType.shape)
    if shape and rank(x) != len(shape) + batched:  # An earlier stage gave it another shape.
        x = b.reshape(x, [0, *shape] if batched else shape)
    if network.arrayInputShapeMapping:
        return x
    if rank(x) - batched not in (1, 3):
        raise ValueError(f"a legacy network takes [C] or [C, H, W], not {format_shape(shape)}")
    x = x if batched else b.unsqueeze(x, [0])
    return x if net.legacy else Net(b, legacy=True).lift(x, 5)


def _output(net: Net, feature: Any, x: Tensor, batched: bool) -> Tensor:
    b = net.b
    if net.legacy and rank(x) == 5:
        x = b.transpose(x, [1, 0, 2, 3, 4])
    if features.is_image(feature):
        x = net.lift(x)
        return b.unsqueeze(x, [0]) if rank(x) == 3 else b.squeeze(x, list(range(rank(x) - 4)))
    stated, own = list(feature.type.multiArrayType.shape), sizes(x)[1:]
    if net.legacy and len(stated) == 3:
        x = net.lift(x)
    elif net.legacy and len(stated) == 2 and [*stated, 1] == list(own):  # A detector's boxes.
        x = b.squeeze(x, [-1])
    elif net.legacy and sizes(x)[-2:] == (1, 1) and rank(x) > 2:
        x = b.squeeze(x, [-2, -1])
    if net.legacy and not batched:
        x = b.squeeze(x, [0])
    return (
        b.cast(x, features.feature_dtype(feature)) if feature.type.HasField("multiArrayType") else x
    )


def _classify(net: Net, spec: Any, blobs: Mapping[str, Tensor], results: Results) -> None:
    network, described = spec.neuralNetworkClassifier, spec.description
    classes = list(network.stringClassLabels.vector) or list(network.int64ClassLabels.vector)
    name = described.predictedProbabilitiesName or described.predictedFeatureName
    x = blobs[network.labelProbabilityLayerName or network.layers[-1].output[0]]
    net.b.begin(name)
    scores = sizes(x)[net.legacy :]
    if None not in scores and math.prod(fixed(scores)) != len(classes):
        raise ValueError(f"it has {len(classes)} classes for the shape {format_shape(scores)}")
    if rank(x) != 2:
        x = net.b.reshape(x, [int(not net.legacy), len(classes)])
    results.outputs[name], results.classes = x, classes
