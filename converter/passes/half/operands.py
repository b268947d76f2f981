"""Which nodes, and which of their operands, may be float16 at all."""

import functools
from collections.abc import Collection, Iterator

import onnx
import onnx_ir as ir

from normfold.converter.passes.half.report import Fault
from normfold.runtime.graph.ops import SIZE_READERS
from normfold.runtime.graph.values import OPSET, is_constant
from normfold.runtime.graph.walk import subgraphs

# Operands that hold coordinates or counts, which float16 cannot hold beyond 2048.
_EXACT_OPERANDS = {"Resize": (1, 2), "OneHot": (0, 1)}
_SELF_TYPED = ("BitCast", "MelWeightMatrix")  # Their results do not follow their operands' type.
_CHOSEN = "normfold.float32"
_RESPELL = "export that step with other ops"
_IN_THE_SOURCE = Fault("the source keeps it in float32", "make it float16 in the source")


def is_float(value: ir.Value | None) -> bool:
    """Whether a value is a float32 tensor: by the time we narrow, every float is one."""
    return (
        value is not None
        and isinstance(value.type, ir.TensorType)
        and value.dtype == ir.DataType.FLOAT
    )


def inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def with_inner_nodes(nodes: Collection[ir.Node]) -> set[ir.Node]:
    return {*nodes, *(inner for node in nodes for inner in inner_nodes(node))}


def half_inputs(node: ir.Node) -> list[int]:
    """The slots of the inputs that are float16 when the node is."""
    exact = _EXACT_OPERANDS.get(node.op_type, ())
    return [slot for slot in _half_slots(node, "inputs") if slot not in exact]


def half_outputs(node: ir.Node) -> list[int]:
    return _half_slots(node, "outputs")


def _half_slots(node: ir.Node, side: str) -> list[int]:
    allows = _allows_half(node.op_type, node.domain, node.version or OPSET, side)
    return [
        slot
        for slot, value in enumerate(getattr(node, side))
        if allows and is_float(value) and allows[min(slot, len(allows) - 1)]  # The last may repeat.
    ]


@functools.cache
def _allows_half(op_type: str, domain: str, opset: int, side: str) -> tuple[bool, ...]:
    if domain or not onnx.defs.has(op_type):
        return ()
    newer = not onnx.defs.has(op_type, opset)
    schema = onnx.defs.get_schema(op_type) if newer else onnx.defs.get_schema(op_type, opset)
    return tuple("tensor(float16)" in formal.types for formal in getattr(schema, side))


def touches_floats(node: ir.Node) -> bool:
    """Whether a node works on float numbers, rather than on integers or on a tensor's shape."""
    return node.op_type not in SIZE_READERS and any(map(is_float, (*node.inputs, *node.outputs)))


def keep_float32(node: ir.Node, why: Fault) -> None:
    """For a pass that comes before narrowing."""
    node.meta[_CHOSEN] = why


def remember_float32_ops(model: ir.Model) -> None:
    """In a model that is mostly float16 already, someone had a reason for each float32 op.

    Call this before widening a model that is to be narrowed again.
    """
    nodes = [node for node in model.graph.all_nodes() if node.op_type != "Cast" and node.outputs]
    wide = [node for node in nodes if is_float(node.outputs[0])]
    if len(wide) < sum(node.outputs[0].dtype == ir.DataType.FLOAT16 for node in nodes):
        for node in wide:
            keep_float32(node, _IN_THE_SOURCE)


def why_not_half(node: ir.Node) -> Fault | None:
    """Why a node cannot be float16, whatever its numbers."""
    if isinstance(why := node.meta.get(_CHOSEN), Fault):
        return why
    values = [v for v in (*node.inputs, *node.outputs) if v is not None and v.name]
    if node.domain:
        return Fault(f"{node.domain}.{node.op_type} is not a standard op", _RESPELL)
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return Fault("it works on a sequence, or on a value of unknown type", _RESPELL)
    if node.op_type == "Cast" or subgraphs(node) or not touches_floats(node):
        return None
    if not half_inputs(node) or "dtype" in node.attributes or node.op_type in _SELF_TYPED:
        return Fault(f"{node.op_type} has no float16 form", _RESPELL)
    return None


def index_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """Nodes that work out sizes and indices in floats. They must stay exact, and cost nothing.

    They are those that depend on shapes alone, and those between one integer and another.
    """
    sizes: set[ir.Value] = set()
    integral: set[ir.Value] = set()
    nodes = [node for node in graph.all_nodes() if not subgraphs(node)]
    found = set()
    for node in nodes:
        varying = [v for v in node.inputs if v is not None and not is_constant(v)]
        if node.op_type in SIZE_READERS:
            sizes.update(node.outputs)
        elif all(value in sizes for value in varying) and (varying or not half_inputs(node)):
            sizes.update(node.outputs)
            found.add(node)
        if all(value in integral or not is_float(value) for value in varying):
            integral.update(node.outputs)
    for node in reversed(nodes):
        feeds_index = any(
            user in found or slot not in half_inputs(user) or casts_to_integer(user)
            for value in node.outputs
            if is_float(value) and value in integral
            for user, slot in value.uses()
        )
        if feeds_index:
            found.add(node)
            found.update(u for v in node.outputs for u in v.consumers() if casts_to_integer(u))
    return found


def casts_to_integer(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return node.op_type == "Cast" and dtype is not None and dtype.is_integer()
