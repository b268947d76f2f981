"""The channels of every tensor, and how a factor on one would pass through each node."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from normfold.converter.passes.half.channel_axis import WHOLE, ChannelAxis, usual_channels
from normfold.converter.passes.half.channel_maps import ChannelMap, map_channels, needs_one_factor
from normfold.converter.passes.half.layers import WeightedOp, read_weighted_op
from normfold.converter.passes.half.operands import is_float
from normfold.runtime.graph.ops import SAMPLE_NORMS, SIZE_READERS
from normfold.runtime.graph.quantised import read_quantised
from normfold.runtime.graph.values import extent, is_constant, is_read, op, rank

# These give the same result whatever one factor their first operand bears.
_INDIFFERENT = (*SAMPLE_NORMS, "ArgMax", "ArgMin", "LpNormalization", "Sign")


@dataclass
class ChannelGraph:
    """The computed float tensors of a graph, and the nodes that can cope with a factor on them.

    The tensors in `uniform` must bear the same factor on every channel. `tolerant` holds the uses,
    as node and slot, that absorb, pass on or ignore a factor.
    """

    graph: ir.Graph
    channels: dict[ir.Value, ChannelAxis] = field(default_factory=dict)
    layers: dict[ir.Node, WeightedOp] = field(default_factory=dict)
    maps: dict[ir.Node, list[ChannelMap]] = field(default_factory=dict)
    uniform: set[ir.Value] = field(default_factory=set)
    tolerant: set[tuple[ir.Node, int]] = field(default_factory=set)

    def can_make(self, value: ir.Value) -> bool:
        """Whether the tensor's producer can give it a factor."""
        return value.producer() in self.layers or value.producer() in self.maps

    def strict_uses(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """The uses that need the tensor as it is."""
        return [(user, slot) for user, slot in value.uses() if (user, slot) not in self.tolerant]

    def is_pinned(self, value: ir.Value) -> bool:
        """Whether a factor on the tensor takes a Mul of its own, to put on or to take off."""
        return not self.can_make(value) or value.is_graph_output() or bool(self.strict_uses(value))


def trace(
    graph: ir.Graph,
    untouchable: Collection[ir.Node] = (),
    wanted: Mapping[ir.Value, ChannelAxis] | None = None,
) -> ChannelGraph:
    """`wanted` says where the channels lie in tensors whose producers leave that open."""
    traced = ChannelGraph(graph)
    known = traced.channels
    known.update({value: usual_channels(value) for value in graph.inputs if is_float(value)})
    known.update(wanted or {})
    for node in graph:
        if node not in untouchable:
            _trace_node(traced, node)
        for value in node.outputs:
            if is_float(value) and value.name and value not in known and not is_constant(value):
                known[value] = _inherited_channels(value, node, known)
    sources = {layer.source for layer in traced.layers.values()}
    for value in known.keys() - sources:  # Quantised weights are judged with their layers.
        if read_quantised(value) and all(user in traced.layers for user in value.consumers()):
            del known[value]
    return traced


def _trace_node(traced: ChannelGraph, node: ir.Node) -> None:
    if (layer := read_weighted_op(node, traced.channels)) is not None:
        traced.layers[node] = layer
        traced.channels[layer.target] = layer.gives
        traced.tolerant.add((node, layer.slot))
        if not layer.aligned:
            traced.uniform.add(layer.source)
        return
    outputs, maps = map_channels(node, traced.channels)
    if maps:
        traced.maps[node] = maps
        traced.channels.update(outputs)
        traced.tolerant.update((node, mapping.slot) for mapping in maps)
        if needs_one_factor(node):
            traced.uniform.add(node.outputs[0])
    elif node.op_type in SIZE_READERS:
        traced.tolerant.add((node, 0))
    elif _is_indifferent(node) and (x := node.inputs[0]) in traced.channels:
        traced.tolerant.add((node, 0))
        traced.uniform.add(x)


def _is_indifferent(node: ir.Node) -> bool:
    """A norm's further outputs, its statistics, would bear the factor."""
    return op(node) in _INDIFFERENT and not any(map(is_read, node.outputs[1:]))


def _inherited_channels(
    value: ir.Value, node: ir.Node, known: dict[ir.Value, ChannelAxis]
) -> ChannelAxis:
    """Most ops leave the channels where they were."""
    for x in node.inputs:
        found = WHOLE if x is None else known.get(x, WHOLE)
        if found != WHOLE and rank(x) == rank(value) and extent(value, found.axis) == found.size:
            return found
    return usual_channels(value)
