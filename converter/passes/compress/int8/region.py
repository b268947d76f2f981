"""Which nodes compute in integers, and so which tensors are rounded to 8 bits.

The patterns are those that ONNX Runtime fuses and that coremltools writes for the Neural Engine:
dequantise, an op, perhaps a ReLU, quantise.
"""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from normfold.converter.passes.half.operands import is_float
from normfold.runtime.graph.linear import Linear
from normfold.runtime.graph.ops import CONVOLUTIONS, VIEWS
from normfold.runtime.graph.values import constant, is_constant, is_read, maker, op, operand, rank

_CARRIERS = VIEWS | {"MaxPool", "Resize", "Slice", "Split"}
"""These give only numbers that they are given, so their results stay on the same grid."""
_BRIDGES = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu")
"""Worth computing in integers where they lie between layers that do."""


@dataclass(frozen=True)
class Region:
    """`tensors` are rounded, and each names the tensor whose grid it shares, which may be itself.

    `nodes` read the rounded tensors. Those that `nodes` make exist only rounded; of the others,
    float ops go on reading the exact numbers.
    """

    nodes: set[ir.Node]
    tensors: dict[ir.Value, ir.Value]

    def needing(self, values: Collection[ir.Value]) -> set[ir.Node]:
        """The nodes that read or make these tensors, with those before a ReLU that makes one."""
        nodes = {node for value in values for node in (value.producer(), *value.consumers())}
        clamps = (maker(value) for value in values if op(maker(value)) in ("Clip", "Relu"))
        nodes.update(maker(node.inputs[0]) for node in clamps if node in self.nodes)
        return {node for node in nodes if node in self.nodes}


def find_region(graph: ir.Graph, layers: Collection[Linear]) -> Region:
    """A product's result may leave as floats, but a convolution's must be rounded."""
    by_node = {layer.node: layer for layer in layers}
    available = {layer.x for layer in layers}
    steps = []
    for node in graph:
        if node in by_node:
            given = [by_node[node].x]
        elif not (given := _rounded_operands(node)) or not available.issuperset(given):
            continue
        bounded = op(node) in CONVOLUTIONS or op(node) == "Add"
        chain = [node, *(_clamp_after(node) if bounded else ())]
        results = [] if op(node) in ("Gemm", "MatMul") else list(filter(is_read, chain[-1].outputs))
        available.update(results)
        steps.append((chain, given, results))

    wanted, chosen = set[ir.Value](), []
    for chain, given, results in reversed(steps):
        if chain[0] in by_node or not wanted.isdisjoint(results):
            wanted.update(given)
            chosen.append((chain, given, results))

    region = Region(set(), {})
    for chain, given, results in reversed(chosen):
        region.nodes.update(chain)
        for x in given:
            region.tensors.setdefault(x, x)
        for y in results:
            region.tensors[y] = region.tensors[given[0]] if op(chain[0]) in _CARRIERS else y
    return region


def _rounded_operands(node: ir.Node) -> list[ir.Value]:
    """The operands that would be codes; none if the node cannot work on codes."""
    kind = op(node)
    if kind not in _CARRIERS and kind not in _BRIDGES:
        return []
    if kind == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
        return []
    given = node.inputs if kind in _BRIDGES else node.inputs[:1]
    results = filter(is_read, node.outputs)
    sound = all(is_float(x) and not is_constant(x) and rank(x) != 0 for x in (*given, *results))
    return [x for x in given if x is not None] if sound else []


def _clamp_after(node: ir.Node) -> list[ir.Node]:
    """A ReLU or Clip that alone reads the result. Saturating at the grid's ends does its work."""
    y = node.outputs[0]
    if len(y.uses()) != 1 or y.is_graph_output() or (after := y.consumers()[0]).graph != node.graph:
        return []
    if op(after) == "Clip" and after.inputs[0] is y:
        low, high = (operand(after, slot) for slot in (1, 2))
        bounds = [constant(bound) for bound in (low, high)]
        holds_zero = (low is None or (bounds[0] is not None and bounds[0].item() <= 0)) and (
            high is None or (bounds[1] is not None and bounds[1].item() > 0)
        )
        return [after] * holds_zero
    return [after] * (op(after) == "Relu")
