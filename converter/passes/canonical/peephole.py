"""Nodes that do nothing, or that a plainer node can stand for, now that their inputs are known."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.bodies import hoist_constants, replace_results, splice
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import alias, set_inputs, supersede
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.ops import POOLS
from normfold.runtime.graph.quantised import read_quantised, transpose_codes
from normfold.runtime.graph.values import (
    attribute,
    constant,
    extent,
    is_read,
    label,
    maker,
    op,
    operand,
    operands,
    pads_of_all_axes,
    rank,
    sizes,
    use_count,
)
from normfold.runtime.graph.windows import read_window

_MOST_PARTS = 1024  # A longer sequence is cheaper as it is than as a node for each part.


def _pass_through(node: ir.Node) -> None:
    assert node.inputs[0] is not None
    alias(node.outputs[0], node.inputs[0])


def _drop_if_single_input(node: ir.Node) -> None:
    if len(node.inputs) == 1:
        _pass_through(node)


def _dropout(node: ir.Node) -> None:
    training = operand(node, 2)
    if training is not None and ((flag := constant(training)) is None or flag.any()):
        return
    if not any(map(is_read, node.outputs[1:])):
        _pass_through(node)


def _cast(node: ir.Node) -> None:
    x = node.inputs[0]
    if x is not None and x.dtype == node.attributes.get_int("to"):
        _pass_through(node)


def _cast_like(node: ir.Node) -> None:
    x, like = node.inputs
    if like is not None and like.dtype is not None:
        node.op_type = "Cast"
        node.attributes.add(ir.AttrInt64("to", int(like.dtype)))
        set_inputs(node, [x])
        _cast(node)


def _transpose(node: ir.Node) -> None:
    """Channels-last exporters wrap every layer in a pair that cancels."""
    x, order = node.inputs[0], node.attributes.get_ints("perm")
    if x is not None and use_count(x) == 1 and read_quantised(x) is not None:
        transpose_codes(node)
        return
    if x is None or order is None:
        return
    before = x.producer()
    if before and op(before) == "Transpose" and (first := before.attributes.get_ints("perm")):
        x, order = before.inputs[0], [first[axis] for axis in order if 0 <= axis < len(first)]
    if x is not None and order and list(order) == list(range(len(node.attributes["perm"].value))):
        alias(node.outputs[0], x)


def _pool(node: ir.Node) -> None:
    """Drop a ceil_mode that adds only windows which start in the padding, and so do not count.

    Before opset 22 ONNX Runtime leaves those out as it runs, but counts them as it plans.
    """
    window, shape = read_window(node), (sizes(node.inputs[0]) or ())[2:]
    if not window.ceil_mode or "pads" not in node.attributes or None in shape:
        return
    lists = shape, window.kernel, window.pads, window.strides, window.dilations
    well_formed = len(set(map(len, lists))) == 1
    if well_formed and min(window.strides, default=0) > 0 and not any(window.overhang(shape)):
        del node.attributes["ceil_mode"]


def _pad(node: ir.Node) -> None:
    x, pads, axes = node.inputs[0], constant(operand(node, 1)), constant(operand(node, 3))
    if x is None or x.shape is None or pads is None or axes is None or pads.size != 2 * axes.size:
        return
    if all(-len(x.shape) <= axis < len(x.shape) for axis in axes.flat):
        whole = pads_of_all_axes(len(x.shape), axes.ravel(), pads)
        fill = filter(None, [operand(node, 2)])
        set_inputs(node, [x, builder_before(node).constant(whole), *fill])


def _conv(node: ir.Node) -> None:
    _drop_misshapen_bias(node)
    _take_padding(node)


def _drop_misshapen_bias(node: ir.Node) -> None:
    """PyTorch's exporter gives a Conv3d with no bias one of zeros in a shape that cannot run."""
    weight, given = node.inputs[1], operand(node, 2)
    if (bias := constant(given)) is None or weight is None or not weight.shape:
        return
    channels = weight.shape[0]
    if not isinstance(channels, int) or bias.shape == (channels,):
        return
    if bias.any():
        raise NormfoldError(
            f"Node '{label(node)}' is not a valid Conv: it has {channels} filters, and a bias of "
            f"shape {format_shape(bias.shape)}. Export the model again."
        )
    set_inputs(node, node.inputs[:2])


def _take_padding(node: ir.Node) -> None:
    """A Pad with zeros is the Conv's own padding. Keras and Paddle write it apart."""
    pad = maker(node.inputs[0])
    if pad is None or op(pad) != "Pad" or attribute(pad, "mode", "constant") != "constant":
        return
    fill = np.zeros(1) if operand(pad, 2) is None else constant(pad.inputs[2])
    if (pads := constant(pad.inputs[1])) is None or fill is None or fill.any() or operand(pad, 3):
        return
    own = node.attributes.get_ints("pads", [0] * (pads.size - 4))
    if read_window(node).is_same:
        return
    if pads.size != len(own) + 4 or pads.size % 2 or (pads < 0).any():
        return
    if not (sides := pads.reshape(2, -1))[:, :2].any():
        node.attributes.pop("auto_pad", None)
        node.attributes.add(ir.AttrInt64s("pads", (sides[:, 2:].ravel() + own).tolist()))
        set_inputs(node, [pad.inputs[0], *node.inputs[1:]])


def _resize(node: ir.Node) -> None:
    """Opset 11 had empty tensors stand for omitted inputs."""
    arrays = [constant(value) for value in node.inputs]
    pairs = zip(node.inputs, arrays, strict=True)
    set_inputs(node, [None if array is not None and not array.size else v for v, array in pairs])
    scales, grid = constant(operand(node, 2)), "coordinate_transformation_mode"
    plain = node.attributes.get_string(grid) == "asymmetric"
    if plain and scales is not None and (scales == 1).all():
        _pass_through(node)


def _stft(node: ir.Node) -> None:
    """PyTorch leaves out the signal's last axis. ONNX Runtime lets it, but onnx does not."""
    if rank(x := node.inputs[0]) == 2:
        node.replace_input_with(0, builder_before(node).op("Unsqueeze", x, [2]))


def _split_to_sequence(node: ir.Node) -> None:
    """PyTorch writes `chunk`, `split` and `unbind` so; as a Split, the sequence can go."""
    x, given, axis = node.inputs[0], operand(node, 1), node.attributes.get_int("axis", 0)
    lengths, dimensions = np.array(1) if given is None else constant(given), rank(x) or 0
    if lengths is None or not -dimensions <= axis < dimensions:
        return
    if lengths.ndim == 0:
        if not (size := extent(x, axis)) or size > _MOST_PARTS * lengths:
            return
        lengths = np.diff([*range(0, size, int(lengths)), size])
    b = builder_before(node)
    parts = [ir.val(f"{b.scope}.{index}") for index in range(len(lengths))]
    b.node("Split", [x, lengths.tolist()], parts, node.name, axis=axis)
    if given is None and not node.attributes.get_int("keepdims", 1):
        parts = [b.op("Squeeze", part, [axis]) for part in parts]
    supersede(node.outputs[0], b.op("SequenceConstruct", *parts))


def _items(node: ir.Node) -> list[ir.Value] | None:
    """The tensors of the sequence that a node reads, if they are known."""
    source = maker(node.inputs[0])
    if source is None or op(source) not in ("SequenceConstruct", "SequenceEmpty"):
        return None
    return operands(source)


def _sequence_at(node: ir.Node) -> None:
    items, index = _items(node), constant(node.inputs[1])
    if items is not None and index is not None and -len(items) <= index.item() < len(items):
        alias(node.outputs[0], items[index.item()])


def _sequence_length(node: ir.Node) -> None:
    if (items := _items(node)) is not None:
        alias(node.outputs[0], builder_before(node).constant(np.array(len(items), np.int64)))


def _sequence_insert(node: ir.Node) -> None:
    if (items := _items(node)) is not None and operand(node, 2) is None:
        node.op_type = "SequenceConstruct"
        set_inputs(node, [*items, node.inputs[1]])


def _concat_from_sequence(node: ir.Node) -> None:
    if not (items := _items(node)):
        return
    if node.attributes.pop("new_axis", ir.AttrInt64("new_axis", 0)).as_int():
        b, axis = builder_before(node), node.attributes["axis"].as_int()
        items = [b.op("Unsqueeze", item, [axis]) for item in items]
    node.op_type = "Concat"
    set_inputs(node, items)


def certain_branch(node: ir.Node) -> ir.Graph | None:
    """The branch of an If that always runs."""
    if op(node) != "If" or (condition := constant(node.inputs[0])) is None or condition.size != 1:
        return None
    return node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()


def _if(node: ir.Node) -> None:
    if (branch := certain_branch(node)) is None:
        return
    hoist_constants(branch, node)
    replace_results(node, splice(branch, node))


REWRITES: dict[str, Callable[[ir.Node], None]] = {
    **dict.fromkeys(("Concat", "Identity", "Max", "Mean", "Min", "Sum"), _drop_if_single_input),
    **dict.fromkeys(POOLS, _pool),
    "Cast": _cast,
    "CastLike": _cast_like,
    "ConcatFromSequence": _concat_from_sequence,
    "Conv": _conv,
    "Dropout": _dropout,
    "If": _if,
    "Pad": _pad,
    "Resize": _resize,
    "STFT": _stft,
    "SequenceAt": _sequence_at,
    "SequenceInsert": _sequence_insert,
    "SequenceLength": _sequence_length,
    "SplitToSequence": _split_to_sequence,
    "Transpose": _transpose,
}
