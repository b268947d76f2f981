"""A forecast of which ops would leave the Neural Engine, for where Core ML cannot be asked.

Apple documents only that the Neural Engine computes in float16 and which flexible shapes it
takes. The other limits are one third party's measurements of an M1 through private interfaces
(github.com/sbryngelson/ane-guide), and each reason that rests on them says so.
"""

from collections.abc import Iterator

import onnx_ir as ir

from normfold.runtime.engines.coreml.compute_plan import NEURAL_ENGINE, PlacedOp
from normfold.runtime.formats.coreml.builder import SAVED_AS
from normfold.runtime.graph.ops import CONVOLUTIONS, SIZE_READERS
from normfold.runtime.graph.shape_limits import shape_limits
from normfold.runtime.graph.values import label, sizes
from normfold.runtime.graph.walk import reads

_ELSEWHERE = "GPU or CPU"
_THIRD_PARTY = " (third-party measurement)"
_MAX_RANK = 5
_MAX_SIDE = 16384
_MAX_CHANNELS = 65536
_MAX_KERNEL_WIDTH = 13
_MAX_ARGMAX_AXIS = 2048

# Each family by its names in ONNX, in MIL and among NeuralNetwork layers.
_FAMILIES = {
    "it has no recurrent cells": (
        "GRU LSTM RNN gru lstm rnn biDirectionalLSTM simpleRecurrent uniDirectionalLSTM"
    ),
    "it has no branches or loops": "If Loop Scan cond while_loop",
    "it has no scatter": (
        "ScatterElements ScatterND scatter scatter_along_axis scatter_nd scatterAlongAxis scatterND"
    ),
    "it has only a narrow form of gather": (
        "Gather GatherElements GatherND gather gather_along_axis gather_nd gatherAlongAxis gatherND"
    ),
    "it has no such op": (
        "And Mod NonZero OneHot Or ReduceProd Shape Xor "
        "logical_and logical_or logical_xor mod non_zero one_hot reduce_prod shape "
        "getShape logicalAnd logicalOr logicalXor modBroadcastable oneHot reduceProd whereNonZero"
    ),
}
_ABSENT = {name: reason for reason, names in _FAMILIES.items() for name in names.split()}


def forecast_ops(model: ir.Model, *, typed: bool) -> Iterator[PlacedOp]:
    """`typed` says that float32 is binding, as it is in an ML Program and nowhere else."""
    ops: dict[tuple[str, str], list[ir.Node]] = {}
    computed = {value for value in model.graph.inputs if not value.is_initializer()}
    for node in model.graph:
        if computed.isdisjoint(reads(node)) or _is_static_shape(node):
            continue  # It becomes a constant.
        computed.update(node.outputs)
        name, kind = node.meta.get(SAVED_AS, (label(node), node.op_type))
        if kind is not None and not _converts_interface(node):
            ops.setdefault((name, kind), []).append(node)
    for (name, kind), nodes in ops.items():
        limit = _ABSENT.get(kind) or next(filter(None, map(_beyond_limits, nodes)), None)
        if typed and any(value.dtype == ir.DataType.FLOAT for value in nodes[-1].outputs):
            yield PlacedOp(name, kind, _ELSEWHERE, "it computes only in float16; this is float32")
        elif limit is not None:
            yield PlacedOp(name, kind, _ELSEWHERE, limit + _THIRD_PARTY)
        else:
            yield PlacedOp(name, kind, NEURAL_ENGINE)


def forecast_notes(model: ir.Model) -> list[str]:
    return [
        f"Input '{value.name}' takes a range of sizes, which can keep the model off the Neural "
        "Engine; enumerated shapes do not."
        for value in model.graph.inputs
        if (limits := shape_limits(value)) is not None and limits.ranges
    ]


def _is_static_shape(node: ir.Node) -> bool:
    """Converting an ONNX file fixes its sizes. A Core ML file asks only for flexible ones."""
    return node.op_type in SIZE_READERS and SAVED_AS not in node.meta


def _converts_interface(node: ir.Node) -> bool:
    x = node.inputs[0] if node.op_type == "Cast" else None
    return x is not None and (x.is_graph_input() or node.outputs[0].is_graph_output())


def _sizes(value: ir.Value | None) -> list[int]:
    """The shape, with 0 for a size that is not known."""
    return [size or 0 for size in sizes(value) or ()]


def _beyond_limits(node: ir.Node) -> str | None:
    x = _sizes(node.inputs[0])
    for shape in (x, *map(_sizes, node.outputs)):
        if len(shape) > _MAX_RANK:
            return f"it takes at most {_MAX_RANK} axes"
        if len(shape) >= 3 and max(shape[2:]) > _MAX_SIDE:
            return f"it takes heights and widths of at most {_MAX_SIDE}"
        if len(shape) >= 2 and shape[1] > _MAX_CHANNELS:
            return f"it takes at most {_MAX_CHANNELS} channels"
    if node.op_type in CONVOLUTIONS and (kernel := _sizes(node.inputs[1])[2:]):
        if len(kernel) == 3:
            return "it may not run 3-D convolutions"
        if kernel[-1] > _MAX_KERNEL_WIDTH:
            return f"it takes kernels at most {_MAX_KERNEL_WIDTH} wide"
    searches = node.op_type in ("ArgMax", "ArgMin") and x
    if searches and x[node.attributes.get_int("axis", 0) % len(x)] > _MAX_ARGMAX_AXIS:
        return f"it searches at most {_MAX_ARGMAX_AXIS} values for an extreme"
    return None
