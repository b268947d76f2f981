"""Running one node on ONNX Runtime. Nodes that differ only in their operands share a session."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Runner
from normfold.runtime.engines import ort
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.values import IR_VERSION, op
from normfold.runtime.graph.walk import captured, subgraphs


def node_operands(node: ir.Node) -> list[ir.Value | None]:
    """A node's inputs, then the values that its subgraphs capture."""
    return [*node.inputs, *dict.fromkeys(captured(node))]


class NodeRunner:
    def __init__(self, model: ir.Model) -> None:
        self._opsets = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
        self._forms: dict[ir.Node, tuple[onnx.NodeProto, list[str], bytes]] = {}
        self._runners: dict[Hashable, Runner] = {}

    def run(
        self, node: ir.Node, arrays: Sequence[Any], floats: Mapping[str, float] | None = None
    ) -> list[Any]:
        """The node's results for its `node_operands`; `floats` replaces float attributes."""
        if node not in self._forms:
            self._forms[node] = _anonymous(node)
        proto, names, form = self._forms[node]
        feeds = {name: array for name, array in zip(names, arrays, strict=True) if name}
        # ONNX Runtime cannot be fed the types that NumPy lacks, such as four-bit integers.
        stored = {n: feeds.pop(n) for n, a in list(feeds.items()) if _is_exotic(a)}
        kinds = tuple(_kind(array) for array in feeds.values())
        key = (form, kinds, node if stored else None, *(floats or {}).items())
        if key not in self._runners:
            self._runners[key] = self._open(node, proto, feeds, stored, floats or {})
        results = self._runners[key](feeds)
        return [results.get(name) for name in proto.output]

    def _open(
        self,
        node: ir.Node,
        proto: onnx.NodeProto,
        feeds: Mapping[str, Any],
        stored: Mapping[str, Any],
        floats: Mapping[str, float],
    ) -> Runner:
        graph = onnx.helper.make_graph(
            [proto],
            "node",
            [_declared(name, array) for name, array in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in proto.output if name],
            [onnx.numpy_helper.from_array(array, name) for name, array in stored.items()],
        )
        for attribute in graph.node[0].attribute:
            if attribute.name in floats:
                attribute.f = floats[attribute.name]
        model = onnx.helper.make_model(graph, opset_imports=self._opsets, ir_version=IR_VERSION)
        # There are dozens of these sessions, so none keeps memory, and few keep threads.
        options = ort.session_options(optimise=False, threads=0 if op(node) in LINEAR else 1)
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        try:
            session = ort.open_session(
                model.SerializeToString(),
                optimise=False,
                options=options,
                providers=["CPUExecutionProvider"],
            )
        except ort.NoKernelError:
            if any(isinstance(array, list) for array in feeds.values()):
                raise
            return ort.exact_runner(ir.from_proto(model))
        return ort.session_runner(session)


def _anonymous(node: ir.Node) -> tuple[onnx.NodeProto, list[str], bytes]:
    """The node without its own names, the names of its operands, and a key for both."""
    proto = ir.serde.serialize_node(node)
    names = [value.name or "" if value else "" for value in node_operands(node)]
    for field in ("name", "doc_string", "metadata_props"):
        proto.ClearField(field)
    if not subgraphs(node):  # Those read outer values by name.
        names = [name and f"x{slot}" for slot, name in enumerate(names)]
        proto.input[:] = names
        proto.output[:] = [name and f"y{slot}" for slot, name in enumerate(proto.output)]
    return proto, names, proto.SerializeToString()


def _is_exotic(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.isbuiltin == 2


def _kind(array: Any) -> tuple[bool, np.dtype[Any]]:
    """Whether an operand is a sequence, and its element type."""
    if isinstance(array, np.ndarray):
        return False, array.dtype
    if isinstance(array, list) and all(isinstance(item, np.ndarray) for item in array):
        return True, array[0].dtype if array else np.dtype(np.float32)
    raise NormfoldError("A node reads something that is neither a tensor nor a list of them.")


def _declared(name: str, array: Any) -> onnx.ValueInfoProto:
    listed, dtype = _kind(array)
    code = int(ir.DataType.from_numpy(dtype))
    if listed:
        return onnx.helper.make_tensor_sequence_value_info(name, code, None)
    return onnx.helper.make_tensor_value_info(name, code, None)
