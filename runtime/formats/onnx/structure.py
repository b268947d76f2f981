"""The parts of a parsed ONNX file that need none of its weights: opset, limits and wiring."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx.version_converter

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import MAX_NESTING, MAX_NODES, check_limit

OLDEST_OPSET = 7
"""ONNX Runtime runs nothing older, so older models are raised to this as they are read."""

_STANDARD = ("", "ai.onnx")


def check_structure(model: onnx.ModelProto, path: Path) -> None:
    _check_opset(model, path)
    _check_size(model, path)
    if model.graph.sparse_initializer:
        raise NormfoldError(f"'{path}' has sparse weights; export it with dense ones.")
    for value in (*model.graph.input, *model.graph.output):
        if "map_type" in (
            kind.WhichOneof("value") for kind in (value.type, value.type.sequence_type.elem_type)
        ):
            raise NormfoldError(
                f"'{value.name}' of '{path}' is a map, and models must take and return tensors; "
                "export it without ZipMap."
            )
    if (fault := next(_faults(model), None)) is not None:
        raise NormfoldError(f"'{path}' is not a valid ONNX model: {fault}.")


def is_too_old(model: onnx.ModelProto) -> bool:
    return any(opset < OLDEST_OPSET for opset in _opsets(model))


def with_runnable_opset(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    if not is_too_old(model):
        return model
    refusal = f"'{path}' has opset {min(_opsets(model))}, and cannot be raised to {OLDEST_OPSET}"
    if (node := next(filter(_broadcasts_the_old_way, model.graph.node), None)) is not None:
        raise NormfoldError(
            f"{refusal}, where {node.op_type} broadcasts otherwise; export it again."
        )
    try:
        # The last step needs shapes, which onnx infers only from opset 6.
        for step in (OLDEST_OPSET - 1, OLDEST_OPSET):
            model = onnx.version_converter.convert_version(model, step)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        cause = " ".join(str(error).rpartition("failed: ")[2].split()).rstrip(".")
        raise NormfoldError(f"{refusal} ({cause}); export it again.") from error
    del model.graph.value_info[:]  # The converter leaves its own new tensors without a type.
    return model


def _broadcasts_the_old_way(node: onnx.NodeProto) -> bool:
    """onnx's converter would silently move the second operand of such a node to another axis."""
    return node.op_type == "PRelu" or {"axis", "broadcast"} <= {a.name for a in node.attribute}


def _opsets(model: onnx.ModelProto) -> list[int]:
    return [opset.version for opset in model.opset_import if opset.domain in _STANDARD]


def _check_opset(model: onnx.ModelProto, path: Path) -> None:
    newest = onnx.defs.onnx_opset_version()
    for opset in _opsets(model):
        if not 1 <= opset <= newest:
            remedy = "upgrade the onnx package" if opset > newest else "export it again"
            raise NormfoldError(
                f"'{path}' has opset {opset}, and normfold reads 1 to {newest}; {remedy}."
            )


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def _check_size(model: onnx.ModelProto, path: Path) -> None:
    """Count nodes as they will be once functions are inlined, which can multiply them."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    counted: dict[tuple[tuple[str, str, str], int], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise NormfoldError(
                f"'{path}' nests subgraphs and functions beyond the limit of {MAX_NESTING} levels."
            )
        total = len(nodes)
        check_limit(f"'{path}'", total, "nodes", MAX_NODES)
        for node in nodes:
            total += sum(count(graph.node, depth + 1) for graph in _subgraphs(node))
            if (called := (node.domain, node.op_type, node.overload)) in bodies:
                if (called, depth) not in counted:
                    counted[called, depth] = count(bodies[called], depth + 1)
                total += counted[called, depth]
        return total

    check_limit(f"'{path}'", count(model.graph.node, 0), "nodes", MAX_NODES)


def _faults(model: onnx.ModelProto) -> Iterator[str]:
    graph = model.graph
    if not graph.output:
        yield "it has no outputs"
    standard = any(node.domain in _STANDARD for node in graph.node)
    if standard and not _opsets(model):
        yield "it names no opset"
    weights = {tensor.name for tensor in graph.initializer}
    for value in graph.input:
        kind = value.type.WhichOneof("value")
        untyped = kind is None or (kind == "tensor_type" and not value.type.tensor_type.elem_type)
        if untyped and value.name not in weights:
            yield f"input '{value.name}' has no type"
    yield from _graph_faults(graph, ChainMap())
    for function in model.functions:
        yield from _node_faults(function.node, ChainMap(dict.fromkeys(function.input)))


def _graph_faults(graph: onnx.GraphProto, outer: ChainMap[str, None]) -> Iterator[str]:
    names = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    # Protobuf hands over text that is not UTF-8 as bytes.
    if not all(name and isinstance(name, str) for name in names):
        yield "an input or a weight has no readable name"
    scope = outer.new_child(dict.fromkeys(names))
    yield from _node_faults(graph.node, scope)
    for value in graph.output:
        if value.name not in scope:
            yield f"nothing computes output '{value.name}'"


def _node_faults(nodes: Sequence[onnx.NodeProto], scope: ChainMap[str, None]) -> Iterator[str]:
    defined = scope.maps[0]
    for node in nodes:
        texts = (node.name, node.domain, node.op_type, *node.output)
        if not all(isinstance(text, str) for text in texts) or not (node.op_type and node.output):
            yield "a node has no readable name, operator or output"
        for name in filter(None, node.output):
            if name in defined:
                yield f"tensor '{name}' is defined twice"
            defined[name] = None
    for node in nodes:
        for name in filter(None, node.input):
            if name not in scope:
                yield f"a {node.op_type} node reads '{name}', which nothing defines"
        for graph in _subgraphs(node):
            yield from _graph_faults(graph, scope)
