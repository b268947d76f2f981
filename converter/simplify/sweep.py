"""One pass in graph order that upgrades, simplifies, types and, if it can, computes each node.

A single pass is enough, since each node needs only what is known of its inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import onnx
import onnx_ir as ir

from normfold.converter.edits import alias, discard, is_read, op, subgraphs
from normfold.converter.simplify.constants import evaluate
from normfold.converter.simplify.opsets import upgrade
from normfold.converter.simplify.shapes import ShapeError, Sizes, infer, rank_only
from normfold.converter.simplify.shortcuts import SHORTCUTS, certain_branch
from normfold.runtime.errors import NormfoldError
from normfold.runtime.graphs import OPSET, add_constant, label


@dataclass
class Sweep:
    opset: int
    """That of the source."""
    growth: int
    strict: ir.Graph | None
    """The graph in which a shape that does not fit is the user's error, not an unknown."""
    sizes: Sizes = field(default_factory=dict)
    visited: set[ir.Node] = field(default_factory=set)

    def run(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.type = ir.TensorType(value.const_value.dtype)
                value.shape = ir.Shape(value.const_value.shape)
        for node in list(graph):
            if node.graph is not None:
                self._visit(node, self.opset)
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
        _check_form(node, opset)
        self._visit_new(lambda: node.inputs)
        if op(node) == "Constant" and "sparse_value" not in node.attributes:
            _lift(node)
            return
        certain = certain_branch(node)
        for inner in subgraphs(node) if certain is None else [certain]:
            for value in inner.inputs:
                value.shape = rank_only(value.shape)  # A loop may change them each time round.
            self.run(inner)
        upgrade(node, opset)
        self._visit_new(lambda: node.inputs)
        if node.graph is not None and (shortcut := SHORTCUTS.get(op(node) or "")):
            shortcut(node)
            self._visit_new(lambda: node.inputs)
        if node.graph is not None:
            self._compute(node, max(opset, OPSET))

    def _compute(self, node: ir.Node, opset: int) -> None:
        graph = node.graph
        assert graph is not None
        try:
            infer(node, opset, self.sizes)
        except ShapeError as error:
            if graph is self.strict:
                raise NormfoldError(
                    f"With these input shapes node '{label(node)}' ({node.op_type}) cannot run: "
                    f"{error}. Give --shape sizes that the model accepts."
                ) from error
            return
        if op(node) != "Identity" and (arrays := evaluate(node, opset, self.sizes, self.growth)):
            for value, array in zip(node.outputs, arrays, strict=True):
                if is_read(value):
                    alias(value, add_constant(graph, _constant_name(value), array))


def _constant_name(value: ir.Value) -> str:
    return f"{value.name}.value" if value.is_graph_output() else str(value.name)


def _lift(node: ir.Node) -> None:
    """Turn a Constant node into an initializer, without reading its data."""
    y, graph = node.outputs[0], node.graph
    tensor = ir.convenience.get_const_tensor(y)
    assert tensor is not None and graph is not None
    name = _constant_name(y)
    while name in graph.initializers:
        name += "_"
    value = ir.val(name, tensor.dtype, ir.Shape(tensor.shape), const_value=tensor)
    graph.register_initializer(value)
    y.type, y.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape)
    alias(y, value)


@cache
def _form(op_type: str, opset: int) -> tuple[int, int, dict[str, int], set[str]] | None:
    """The fewest and most inputs, the type of each attribute, and the required attributes."""
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    types = {name: int(attribute.type) for name, attribute in schema.attributes.items()}
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    return schema.min_input, schema.max_input, types, required


def _check_form(node: ir.Node, opset: int) -> None:
    """Later passes take a standard op's inputs and attributes for granted."""
    if node.domain != "" or (form := _form(node.op_type, opset)) is None:
        return
    fewest, most, types, required = form
    given = node.attributes
    if not fewest <= len(node.inputs) <= most:
        problem = f"it has {len(node.inputs)} inputs"
    elif None in node.inputs[:fewest] and node.op_type not in ("Loop", "Resize", "Scan"):
        problem = "a required input is left out"
    elif missing := required - given.keys():
        problem = f"it lacks the attribute '{min(missing)}'"
    elif wrong := [name for name, a in given.items() if types.get(name, a.type) != a.type]:
        problem = f"its attribute '{wrong[0]}' has the wrong type"
    elif node.op_type == "Constant" and len(given) != 1:
        problem = "it must have one value"
    else:
        return
    raise NormfoldError(
        f"Node '{label(node)}' is not a valid {node.op_type} of opset {opset}: {problem}. "
        "Export the model again."
    )
