"""One pass in graph order that upgrades, simplifies, types and, if it can, computes each node.

Each node needs only what is known of its inputs, so one pass is enough. onnx_ir's passes for
shapes, identities and dead nodes each take the whole model, and would have to be repeated once
for every size computed from another: in a transformer, once a layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from normfold.converter.passes.canonical import lists, loops
from normfold.converter.passes.canonical.constants import evaluate
from normfold.converter.passes.canonical.fused import FUSED
from normfold.converter.passes.canonical.opsets import upgrade
from normfold.converter.passes.canonical.peephole import REWRITES, certain_branch
from normfold.runtime.graph.edits import alias, discard
from normfold.runtime.graph.expansion import EXPANDING, check_result_size
from normfold.runtime.graph.inference import KnownSizes, ShapeError, infer, rank_only
from normfold.runtime.graph.respelling import respell
from normfold.runtime.graph.values import OPSET, add_constant, is_read, label, op, sizes
from normfold.runtime.graph.walk import subgraphs

_MOST_COPIES = 50_000
"""Nodes that may be copied out of loops in all. Loops within loops multiply."""


@dataclass
class Sweep:
    opset: int
    """The opset in which the source's nodes are written."""
    growth: int
    strict: ir.Graph | None
    """The graph in which a shape that does not fit is the user's error, not an unknown."""
    unroll: bool = False
    copies: int = _MOST_COPIES
    sizes: KnownSizes = field(default_factory=dict)
    visited: set[ir.Node] = field(default_factory=set)

    def run(self, graph: ir.Graph, opset: int) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.type = ir.TensorType(value.const_value.dtype)
                value.shape = ir.Shape(value.const_value.shape.numpy())
        for node in list(graph):
            if node.graph is not None:
                self._visit(node, opset)
        self._visit_new(lambda: graph.outputs)
        discard([value for node in graph for value in node.outputs])
        discard(list(graph.initializers.values()))

    def _visit_new(self, values: Callable[[], Sequence[ir.Value | None]]) -> None:
        """Nodes that an edit made are visited when their results are first needed."""
        for slot in range(len(values())):
            while (value := values()[slot]) and (node := value.producer()):
                if node in self.visited:
                    break
                self._visit(node, max(self.opset, OPSET))

    def _visit(self, node: ir.Node, opset: int) -> None:
        self.visited.add(node)
        if not any(map(is_read, node.outputs)):
            discard(node.outputs)
            return
        self._visit_new(lambda: node.inputs)
        if self.unroll and loops.is_loop(node):
            self._visit_loop(node, opset)
            return
        certain = certain_branch(node)
        for inner in subgraphs(node) if certain is None else [certain]:
            for value in inner.inputs:
                value.shape = rank_only(value.shape)  # A loop may change them each time round.
            self.run(inner, opset)
        if self.unroll and op(node) == "Scan" and opset >= 9:
            self._rewrite(node, loops.scan_as_loop)
        if node.graph is None:
            return
        if (fused := FUSED.get((node.domain, node.op_type))) and respell(node, fused):
            return
        upgrade(node, opset)
        self._visit_new(lambda: node.inputs)
        if node.graph is not None and (rewrite := REWRITES.get(op(node) or "")):
            rewrite(node)
            self._visit_new(lambda: node.inputs)
        if node.graph is not None:
            self._compute(node, max(opset, OPSET))

    def _visit_loop(self, node: ir.Node, opset: int) -> None:
        body = loops.body_of(node)

        def affords(copies: int) -> bool:
            self.copies -= copies * len(list(body.all_nodes()))
            return self.copies >= 0

        loops.settle_shapes(node, (lambda copy: self.run(copy, opset)) if affords(1) else None)
        self.run(body, opset)
        steps = loops.count_steps(node, max(opset, OPSET))
        loops.shape_results(node, steps)
        if steps is not None and loops.is_short(node, steps) and affords(steps):
            self._rewrite(node, lambda loop: loops.unroll(loop, steps))
        elif (slot := lists.appended_list(node)) is not None:
            self._rewrite(node, lambda loop: lists.stack_list(loop, slot))

    def _rewrite(self, node: ir.Node, edit: Callable[[ir.Node], None]) -> None:
        """Visit the new nodes in order: by need, a long chain of them would recurse too deep."""
        graph = node.graph
        assert graph is not None
        old = set(graph)
        edit(node)
        for new in [made for made in graph if made not in old]:
            if new.graph is not None and new not in self.visited:
                self._visit(new, max(self.opset, OPSET))

    def _compute(self, node: ir.Node, opset: int) -> None:
        graph = node.graph
        assert graph is not None
        try:
            infer(node, opset, self.sizes)
        except ShapeError as error:
            if graph is self.strict:
                raise ShapeError(
                    f"With these input shapes node '{label(node)}' ({node.op_type}) cannot run: "
                    f"{error}.",
                    "Give --shape sizes that the model accepts.",
                ) from error
            return
        if op(node) in EXPANDING:
            check_result_size(node, sizes(node.outputs[0]) or ())
        if op(node) != "Identity" and (arrays := evaluate(node, opset, self.sizes, self.growth)):
            for value, array in zip(node.outputs, arrays, strict=True):
                if is_read(value):
                    name = f"{value.name}.value" if value.is_graph_output() else str(value.name)
                    alias(value, add_constant(graph, name, array))
