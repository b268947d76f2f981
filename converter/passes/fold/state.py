"""What folding has decided, but not yet written into the graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

import onnx_ir as ir

from normfold.converter.passes.fold.layers import FoldedLayer, read_layer, write_layer
from normfold.converter.passes.fold.sample_norms import SampleNorm, read_sample_norm
from normfold.converter.passes.fold.scalers import Scaler, write_scaler
from normfold.runtime.graph.ops import SIZE_READERS
from normfold.runtime.graph.values import op, use_count


@dataclass
class FoldState:
    """Parameters stay here in float64, through any number of folds, and are rounded once."""

    scalers: dict[ir.Node, Scaler] = field(default_factory=dict)
    layers: dict[ir.Node, FoldedLayer] = field(default_factory=dict)
    sample_norms: dict[ir.Node, SampleNorm] = field(default_factory=dict)
    """These two hold only the nodes whose parameters have changed."""
    notes: dict[ir.Node, str] = field(default_factory=dict)
    """For each scaler, where it went or why it stays."""
    biases: set[ir.Node] = field(default_factory=set)
    """The Adds that stay as the bias of a MatMul, and so count as folded."""

    def __post_init__(self) -> None:
        self._read_layer = cache(read_layer)  # Merging branches asks for each layer many times.

    def layer(self, node: ir.Node) -> FoldedLayer:
        return self.layers.get(node) or self._read_layer(node)

    def sample_norm(self, node: ir.Node) -> SampleNorm:
        return self.sample_norms.get(node) or read_sample_norm(node)

    def scalers_of(self, nodes: Iterable[ir.Node]) -> Iterable[Scaler]:
        """The scalers among the nodes, each as it stands when its turn comes."""
        return (
            self.scalers[node]
            for node in list(nodes)
            if node in self.scalers and node.graph is not None
        )

    def write(self) -> None:
        self._read_layer.cache_clear()  # It would keep old quantised weights alive.
        for scaler in self.scalers.values():
            if not scaler.written and scaler.node.graph is not None:
                write_scaler(scaler)
        for norm in self.sample_norms.values():
            norm.write()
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
