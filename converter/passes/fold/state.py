"""What folding has decided, but not yet written into the graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from normfold.converter.passes.fold.gains import Gain, read_gain
from normfold.converter.passes.fold.layers import Layer, read_layer, write_layer
from normfold.converter.passes.fold.steps import Step, write_step
from normfold.runtime.graph.ops import SIZE_READERS
from normfold.runtime.graph.values import op, use_count


@dataclass
class State:
    """Parameters stay here in float64, through any number of moves, and are rounded once."""

    steps: dict[ir.Node, Step] = field(default_factory=dict)
    layers: dict[ir.Node, Layer] = field(default_factory=dict)
    gains: dict[ir.Node, Gain] = field(default_factory=dict)
    """Like `layers`, only those that have changed."""
    notes: dict[ir.Node, str] = field(default_factory=dict)
    """For each step, where it went or why it stays."""
    biases: set[ir.Node] = field(default_factory=set)
    """The Adds that stay as the bias of a MatMul, and so count as folded."""

    def layer(self, node: ir.Node) -> Layer:
        return self.layers.get(node) or read_layer(node)

    def gain(self, node: ir.Node) -> Gain:
        return self.gains.get(node) or read_gain(node)

    def steps_of(self, nodes: Iterable[ir.Node]) -> Iterable[Step]:
        """The steps among the nodes, each as it stands when its turn comes."""
        return (
            self.steps[node]
            for node in list(nodes)
            if node in self.steps and node.graph is not None
        )

    def write(self) -> None:
        for step in self.steps.values():
            if not step.written and step.node.graph is not None:
                write_step(step)
        for gain in self.gains.values():
            gain.write()
        for node in list(self.layers):  # Old weights are freed as fast as new ones are made.
            layer = self.layers.pop(node)
            if node.graph is not None:
                write_layer(layer)


def readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """The uses that depend on a tensor's numbers."""
    return [(node, slot) for node, slot in value.uses() if op(node) not in SIZE_READERS]


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs a tensor, if there is only one and it is in the same graph."""
    if value.is_graph_output() or use_count(value) != 1:
        return None
    (node,) = value.consumers()
    return node if node.graph is value.graph else None
