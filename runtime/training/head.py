"""Finding a model's last layer, and putting a new one for other classes in its place."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph import ops
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.graph.values import extent, maker, op, origin
from normfold.runtime.graph.walk import backward_slice, reads, values_of
from normfold.runtime.training.dataset import Dataset

_SOFTMAXES = {"LogSoftmax", "Softmax"}
_ON_SCORES = {
    *(ops.MOVES_DATA | ops.POOLS | ops.GLOBAL_POOLS | ops.QUANTISERS | ops.SIZE_READERS),
    *"Add Cast Div Mul ReduceMax ReduceMean ReduceSum Relu Sub".split(),
}
"""What may follow a last layer that has no softmax. A norm or another neuron marks features."""

_TOKEN_MASKS = ("attention_mask", "input_mask")


@dataclass(frozen=True)
class Cut:
    """A new head reads the `features`, each with the old layer that read it, if there was one."""

    output: ir.Value
    features: Mapping[ir.Value, Linear | None]
    layers: Sequence[Linear]


@dataclass(frozen=True)
class NewHead:
    """The names of its input, which is [sample, feature], its two weights and its result."""

    features: str
    weight: str
    bias: str
    output: str


def find_cut(output: ir.Value) -> Cut:
    """The last layer is the one that all of the output comes through, and works on each position
    alone; a distilled model has two side by side. A model without one gives features, so the head
    goes on its end."""
    assert output.graph is not None
    tail = backward_slice(list(output.graph), [output], _sources)
    layers = [layer for node in tail if (layer := read_linear(node)) is not None]
    bypassed = any(value.is_graph_input() for node in tail for value in _sources(node))
    kinds = {op(node) for node in tail if read_linear(node) is None}
    squashed = op(maker(origin(output, ops.VIEWS | {"Cast"}))) == "Sigmoid"
    scores = squashed or kinds & {*_SOFTMAXES, "Exp"} or kinds <= _ON_SCORES
    pointwise = all(layer.groups == math.prod(layer.shape[2:]) == 1 for layer in layers)
    below = backward_slice(list(output.graph), [layer.x for layer in layers])
    stacked = any(layer.node in below for layer in layers)  # As on a residual path.
    if layers and scores and pointwise and not (bypassed or stacked):
        return Cut(output, {layer.x: layer for layer in layers}, layers)
    return Cut(output, {origin(output, {"Cast", "Identity", *_SOFTMAXES}) or output: None}, [])


def _sources(node: ir.Node) -> list[ir.Value]:
    return [] if op(node) in ops.SIZE_READERS or read_linear(node) else reads(node)


def replace_head(
    model: ir.Model, cut: Cut, sizes: Sequence[Sequence[int]], data: Dataset, classes: int
) -> NewHead:
    """Make the first output the probabilities of a layer of zeros on the features' mean over all
    positions. `sizes` are those of the features in one run. Outputs made of the old scores go."""
    graph, x = model.graph, next(iter(cut.features))
    assert x.dtype is not None
    stale = _made_from(graph, [layer.node.outputs[0] for layer in cut.layers] or [x])
    stale = [value for value in stale if value.name not in state_pairs(model).values()]
    b = Builder(graph, "head", taken=[value.name for value in values_of(graph)], inferring=True)
    parts = [
        _pooled(b, v, cut.features[v], n, data) for v, n in zip(cut.features, sizes, strict=True)
    ]
    features = b.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    weight, bias = (
        b.constant(np.zeros(shape, x.dtype.numpy()), f"head.{role}")
        for role, shape in (("weight", (classes, extent(features, 1) or 0)), ("bias", (classes,)))
    )
    y = b.op("Softmax", b.op("Gemm", features, weight, bias, name="head.logits", transB=1), axis=1)
    if y.dtype != cut.output.dtype:
        y = b.op("Cast", y, to=cut.output.dtype)

    keeps_name = cut.output.is_graph_output() and (cut.layers or cut.output is not x)
    name = str(cut.output.name) if keeps_name else b.unique("probabilities")
    if keeps_name:
        y.metadata_props.update(cut.output.metadata_props)
        cut.output.name = b.unique(f"{name}.old")
    y.name, graph.outputs[:] = name, [y, *(v for v in graph.outputs if v not in stale)]
    discard(stale)
    return NewHead(str(features.name), str(weight.name), str(bias.name), name)


def _made_from(graph: ir.Graph, values: Collection[ir.Value]) -> list[ir.Value]:
    reached = set(values)
    for node in graph:
        if not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return [output for output in graph.outputs if output in reached]


def _pooled(
    b: Builder, x: ir.Value, layer: Linear | None, sizes: Sequence[int], data: Dataset
) -> ir.Value:
    if x.shape is None:
        x.shape = ir.Shape([None] * len(sizes))
    channels = _channel_axis(x, sizes) if layer is None else layer.in_axis % len(sizes)
    others = [axis for axis in range(len(sizes)) if axis != channels]
    samples = next((axis for axis in others if sizes[axis] == data.per_run), None)
    single = data.per_run == 1 and all(extent(value, 0) for value in b.graph.inputs)
    if not sizes or (samples is None and not single):
        raise NormfoldError(
            f"A new head cannot read '{x.name}', whose shape {format_shape(sizes)} has no axis "
            "for the samples. Name the tensor with the features by --target."
        )
    positions = [axis for axis in others if axis != samples]
    mask = _token_mask(b.graph.inputs, data.shapes, sizes) if channels == 2 else None
    if mask is not None:
        weights = b.op("Cast", b.op("Unsqueeze", mask, [2]), to=x.dtype)
        count = b.op("Max", b.op("ReduceSum", weights, [1], keepdims=0), 1.0)
        x = b.op("Div", b.op("ReduceSum", b.op("Mul", x, weights), [1], keepdims=0), count)
    elif positions:
        x = b.op("ReduceMean", x, positions, keepdims=0)
    if samples is not None and samples > channels:
        x = b.op("Transpose", x)
    return b.op("Reshape", x, [-1, sizes[channels]], name="head.features")


def _channel_axis(x: ir.Value, sizes: Sequence[int]) -> int:
    """With no layer to say, it is the usual axis or one as long as the nearest layer is wide."""
    rank, graph = max(len(sizes), 1), x.graph
    assert graph is not None
    layers = map(read_linear, backward_slice(list(graph), [x])[::-1])
    width = next((layer.outputs for layer in layers if layer is not None), None)
    usual = [1, rank - 1] if rank > 3 else [rank - 1, min(1, rank - 1)]
    return next((axis for axis in usual if sizes and sizes[axis] == width), usual[0])


def _token_mask(
    inputs: Collection[ir.Value], shapes: Mapping[str, tuple[int, ...]], sizes: Sequence[int]
) -> ir.Value | None:
    """The input that is 0 for padding, where the features are [sample, token, channel]."""
    masks = (v for v in inputs if any(name in str(v.name).lower() for name in _TOKEN_MASKS))
    return next((mask for mask in masks if shapes[str(mask.name)] == tuple(sizes[:-1])), None)
