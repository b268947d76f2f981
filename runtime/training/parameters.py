"""Which constants of a graph are its norms' parameters and its weights, and storing new ones."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.norms import read_norm
from normfold.runtime.graph.ops import CONVOLUTIONS, RECURRENT, SAMPLE_NORMS
from normfold.runtime.graph.values import add_constant, constant, op, operand, operands
from normfold.runtime.graph.walk import reads

_WEIGHT_SLOTS = {
    **dict.fromkeys(CONVOLUTIONS | SAMPLE_NORMS - {"RMSNormalization"}, (1, 2)),
    **dict.fromkeys(RECURRENT, (1, 2, 3)),
    "Einsum": (0, 1, 2, 3),
    "Gather": (0,),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1),
    "PRelu": (1,),
}
_ARITHMETIC = ("Add", "Concat", "Mul", "Sub", "Sum")
_VIEWS = ("Cast", "Expand", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")


def is_norm(node: ir.Node) -> bool:
    return op(node) == "BatchNormalization"


def own_norms(graph: ir.Graph) -> list[ir.Node]:
    """The norms that use stored statistics, each given four vectors that nothing else reads.

    Exporters merge equal constants, and one module called twice sees different data each time.
    """
    norms = [node for node in graph if read_norm(node) is not None]
    for node in norms[::-1]:  # The first reader keeps the name.
        for slot in range(1, 5):
            _unshare(graph, [(node, slot)])
    return norms


def own_weights(graph: ir.Graph) -> list[ir.Value]:
    """The weights outside norms. A matrix read by several layers stays tied; vectors are parted."""
    uses: dict[ir.Value | None, list[tuple[ir.Node, int]]] = {}
    for node, slot in dict.fromkeys(_weight_uses(graph)):
        uses.setdefault(node.inputs[slot], []).append((node, slot))
    weights = []
    for value, places in uses.items():
        array = constant(value)
        assert array is not None
        tied = array.squeeze().ndim > 1 and array.min() != array.max()
        groups = [places] if tied else [[place] for place in places[::-1]]
        weights += [_unshare(graph, group) for group in groups]
    return weights


def _weight_uses(graph: ir.Graph) -> Iterator[tuple[ir.Node, int]]:
    """Operands of layers, and biases and scales spelt as arithmetic on what a layer has made.

    That leaves out input preprocessing, scalars such as a neuron's, and masks of infinities.
    """
    learnt: set[ir.Value] = set()
    for node in graph:
        above = not learnt.isdisjoint(reads(node))
        arithmetic = above and node.op_type in _ARITHMETIC
        slots = range(len(node.inputs)) if arithmetic else _WEIGHT_SLOTS.get(node.op_type, ())
        for slot in slots if node.domain == "" else ():
            if (found := _source(node, slot)) is None:
                continue
            reader, place, array = found
            if not arithmetic or array.size > 1 or _is_bias(node):
                above = True
                yield reader, place
        if above or is_norm(node):
            learnt.update(node.outputs)


def _is_bias(node: ir.Node) -> bool:
    makers = (value.producer() for value in operands(node))
    return node.op_type == "Add" and any(
        n and n.op_type in ("Conv", "Einsum", "MatMul") for n in makers
    )


def _source(node: ir.Node, slot: int) -> tuple[ir.Node, int, Array] | None:
    """The finite float constant that an input shows, and the place where it is read."""
    if (value := operand(node, slot)) is None:
        return None
    if (maker := value.producer()) is not None:
        return _source(maker, 0) if maker.op_type in _VIEWS else None
    if value.dtype is None or not value.dtype.is_floating_point() or value.dtype.bitwidth < 16:
        return None
    array = constant(value)
    if array is None or not array.size or not np.isfinite(array).all():
        return None
    return node, slot, array


def _unshare(graph: ir.Graph, places: Sequence[tuple[ir.Node, int]]) -> ir.Value:
    """The constant read at these places, copied if anything else reads it too."""
    value = places[0][0].inputs[places[0][1]]
    array = constant(value)
    assert value is not None and array is not None
    if len(value.uses()) > len(places) or value.is_graph_output():
        value = add_constant(graph, str(value.name), array)
        for node, slot in places:
            node.replace_input_with(slot, value)
    return value


def store(graph: ir.Graph, arrays: Mapping[str, Array]) -> None:
    """Replace initializers, each in the type that it had. Float32 ones share the arrays given.

    A norm with a value too large for float16 gets float32 vectors, which ONNX allows.
    """
    kinds = {name: graph.initializers[name].dtype or ir.DataType.FLOAT for name in arrays}
    for name, array in arrays.items():
        if max(array.max(), -array.min()) > kinds[name].max:
            (reader, *_) = graph.initializers[name].consumers()
            if not is_norm(reader):
                raise NormfoldError(f"Weight '{name}' has outgrown {kinds[name]}. Lower --lr.")
            kinds |= {str(value.name): ir.DataType.FLOAT for value in operands(reader)[1:]}
    for name, array in arrays.items():
        value = graph.initializers[name]
        value.const_value = ir.tensor(array.astype(kinds[name].numpy(), copy=False), name=name)
        value.type = ir.TensorType(kinds[name])
