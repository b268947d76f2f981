"""Layer, group and RMS norms that are spelt out as means, squares and roots.

The squares overflow float16 from 256 and vanish below 2e-4, so each such norm becomes one op, which
keeps its statistics to itself. An RMS norm is the layer norm of x and −x side by side: their mean
is zero, and their variance is the mean square of x.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.bounds import holds_epsilon
from normfold.converter.passes.half.chains import scalar, squared, summed_axes, summed_count
from normfold.converter.passes.half.operands import is_float
from normfold.converter.passes.half.report import Repair
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder, builder_before
from normfold.runtime.graph.edits import supersede
from normfold.runtime.graph.norms import read_epsilon
from normfold.runtime.graph.ops import RESHAPES
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import constant, is_read, maker, op, sizes

_LONGEST_GAIN = 8192  # A layer norm stores a gain for each number; an instance norm, one a row.


class _Mean(NamedTuple):
    """`factor` times the mean of `x` along `axes`."""

    x: ir.Value
    axes: tuple[int, ...]
    factor: float


class _Norm(NamedTuple):
    """gain · d / sqrt(mean(d²) + epsilon) + shift, where d is x, less its mean if `centred`."""

    x: ir.Value
    axes: tuple[int, ...]
    centred: bool
    epsilon: float
    gain: Array
    shift: Array | None = None


def join_spelt_norms(graph: ir.Graph, untouchable: Collection[ir.Node]) -> list[Repair]:
    names = []
    for node in reversed(list(graph.all_nodes())):  # The longest spelling ends last.
        if node.graph is None or node in untouchable or not is_float(node.outputs[0]):
            continue
        name = source_name(node)
        if (norm := _read_norm(node)) is not None and _write(node, norm):
            names.append(name)
    if not names:
        return []
    count = "a spelt-out norm" if len(names) == 1 else f"each of {len(names)} spelt-out norms"
    return [Repair(names[-1], "norm", f"{count} is now one op, which holds its squares", "none")]


def _read_norm(node: ir.Node) -> _Norm | None:
    if op(node) == "RMSNormalization":
        x, gain = node.inputs[0], constant(node.inputs[1])
        if x is None or gain is None or not (rank := len(sizes(x) or ())):
            return None
        axes = tuple(range(node.attributes.get_int("axis", -1) % rank, rank))
        return _Norm(x, axes, False, read_epsilon(node), gain)
    if op(node) == "Div":
        return _read_ratio(node.inputs[0], node.inputs[1], 0.5)
    if op(node) == "Mul":
        a, b = node.inputs
        return _read_ratio(a, b, -0.5) or _read_ratio(b, a, -0.5)
    if op(node) == "Add":
        return _read_distributed(*node.inputs) or _read_distributed(*node.inputs[::-1])
    return None


def _read_ratio(top: ir.Value | None, root: ir.Value | None, exponent: float) -> _Norm | None:
    found = _read_root(root, exponent)
    if found is None or top is None:
        return None
    for value, gain in ((top, np.ones(())), _without_gain(top)):
        centred = _read_centred(value)
        same = centred == (found.x, found.axes) if found.centred else value is found.x
        if same:
            return found._replace(gain=found.gain * gain)
    return None


def _read_distributed(product: ir.Value | None, rest: ir.Value | None) -> _Norm | None:
    """x r + (β − mean r), as Keras has it."""
    mul, sub = maker(product), maker(rest)
    if mul is None or sub is None or (op(mul), op(sub)) != ("Mul", "Sub"):
        return None
    shift, moved = constant(sub.inputs[0]), maker(sub.inputs[1])
    if shift is None or moved is None or op(moved) != "Mul":
        return None
    for x, root in (mul.inputs, mul.inputs[::-1]):
        found = _read_root(root, -0.5) if root in moved.inputs else None
        if found is not None and found.centred and found.x is x:
            mean = moved.inputs[moved.inputs[0] is root]
            if _read_mean(mean) == (x, found.axes, 1) and _lines_up(mean, found):
                return found._replace(shift=shift)
    return None


def _read_root(value: ir.Value | None, exponent: float) -> _Norm | None:
    """A deviation or its inverse, perhaps times a gain."""
    if value is None:
        return None
    gain = np.ones(())
    if exponent < 0:
        value, gain = _without_gain(value)
    top, node = value, maker(_unshaped(value))
    if node is not None and exponent < 0 and op(node) in ("Div", "Reciprocal"):
        if op(node) == "Div" and scalar(node.inputs[0]) != 1:
            return None
        node, exponent = maker(_unshaped(node.inputs[-1])), 0.5
    power = (
        0.5 if op(node) == "Sqrt" else scalar(node.inputs[1]) if node and op(node) == "Pow" else 0
    )
    if node is None or power != exponent:
        return None
    variance, epsilon = _unshaped(node.inputs[0]), 0.0
    if (add := maker(variance)) is not None and op(add) == "Add":
        for rest, number in (add.inputs, add.inputs[::-1]):
            if (given := scalar(number)) is not None:
                variance, epsilon = rest, given
    if epsilon < 0 or (found := _read_variance(variance)) is None:
        return None
    norm, factor = found
    # A plain length divides its epsilon by the count, which can take it out of float16's range.
    if factor <= 0 or (factor > 2 and not holds_epsilon(epsilon / factor)):
        return None
    norm = norm._replace(epsilon=epsilon / factor, gain=gain / math.sqrt(factor))
    return norm if _lines_up(top, norm) else None


def _read_variance(value: ir.Value | None) -> tuple[_Norm, float] | None:
    """A multiple of mean(d²), or of mean(x²) − mean(x)², and the multiple."""
    value, factor = _unscaled(value)
    node = maker(value)
    if node is not None and op(node) in ("Clip", "Max", "Relu"):  # Against rounding below zero.
        bounds = [scalar(x) for x in node.inputs if constant(x) is not None]
        if bounds not in ([], [0]) or len([x for x in node.inputs if x]) != len(bounds) + 1:
            return None
        value = _unshaped(next(x for x in node.inputs if constant(x) is None))
        node = maker(value)
    if node is not None and op(node) == "Sub":
        power, mean = (
            _read_mean(node.inputs[0]),
            _read_mean(squared(maker(_unshaped(node.inputs[1])))),
        )
        if power is None or mean is None or not math.isclose(power.factor, 1, rel_tol=1e-6):
            return None
        if mean != (squared(maker(power.x)), power.axes, 1) or sizes(node.inputs[0]) != sizes(
            node.inputs[1]
        ):
            return None
        return _Norm(mean.x, mean.axes, True, 0.0, np.ones(())), factor
    if (power := _read_mean(value)) is None or (d := squared(maker(power.x))) is None:
        return None
    centred = _read_centred(d)
    x, is_centred = (centred[0], True) if centred and centred[1] == power.axes else (d, False)
    return _Norm(x, power.axes, is_centred, 0.0, np.ones(())), factor * power.factor


def _read_centred(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]] | None:
    """x and the axes, for x − mean(x)."""
    if (node := value.producer()) is None or op(node) != "Sub":
        return None
    mean = _read_mean(node.inputs[1])
    if mean is None or mean.x is not node.inputs[0] or mean.factor != 1:
        return None
    return (mean.x, mean.axes) if _lines_up(node.inputs[1], mean) else None


def _read_mean(value: ir.Value | None) -> _Mean | None:
    value, factor = _unscaled(value)
    node = maker(value)
    if node is None or op(node) not in ("GlobalAveragePool", "ReduceMean", "ReduceSum"):
        return None
    count = summed_count(node) if op(node) == "ReduceSum" else 1
    if count is None or not (axes := summed_axes(node)) or (x := node.inputs[0]) is None:
        return None
    factor *= count
    return _Mean(x, axes, 1.0 if math.isclose(factor, 1, rel_tol=1e-6) else factor)


def _unshaped(value: ir.Value | None) -> ir.Value | None:
    while (node := maker(value)) is not None and op(node) in (*RESHAPES, "Expand"):
        value = node.inputs[0]
    return value


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """What a statistic was before it was reshaped and multiplied by numbers, and their product."""
    factor = 1.0
    while (value := _unshaped(value)) is not None:
        rest, gain = _without_gain(value)
        if rest is value or gain.size != 1:
            break
        value, factor = rest, factor * gain.item()
    return value, factor


def _without_gain(value: ir.Value) -> tuple[ir.Value, Array]:
    node = value.producer()
    if node is not None and op(node) in ("Div", "Mul"):
        for rest, other in (node.inputs, node.inputs[::-1])[: 2 if op(node) == "Mul" else 1]:
            if rest is not None and (gain := constant(other)) is not None and gain.all():
                return rest, gain.astype(np.float64) ** (1 if op(node) == "Mul" else -1)
    return value, np.ones(())


def _lines_up(statistic: ir.Value | None, of: _Mean | _Norm) -> bool:
    """Whether a statistic broadcasts against x with each row on its own place."""
    while (node := maker(statistic)) is not None and op(node) == "Expand":
        statistic = node.inputs[0]
    shape = sizes(of.x) or ()
    return sizes(statistic) == tuple(1 if axis in of.axes else n for axis, n in enumerate(shape))


def _write(node: ir.Node, norm: _Norm) -> bool:
    shape, last = sizes(norm.x) or (), node
    lengths = [shape[axis] or 0 for axis in norm.axes]
    planes = norm.axes == tuple(range(2, len(shape))) and shape[1] is not None
    by_instance = planes and (len(lengths) > 1 or not 0 < lengths[0] <= _LONGEST_GAIN)
    if not (by_instance or all(lengths)) or not (norm.centred or lengths[-1]):
        return False
    if sizes(node.outputs[0]) != shape:  # A gain has broadcast it.
        return False
    gain, shift = norm.gain, norm.shift
    if shift is None:
        last, factor = _followed_by(last, "Mul")
        last, shift = _followed_by(last, "Add")
        gain = gain if factor is None else gain * factor
    b = builder_before(last, str(node.name or node.outputs[0].name))
    b.inferring = True
    x, axis = norm.x, norm.axes[-1]
    if not norm.centred:
        x = b.op("Concat", x, b.op("Neg", x), axis=axis)
        lengths[-1] *= 2
    trailing = norm.axes[0] == len(shape) - len(lengths)
    if by_instance:
        ones = np.ones(shape[1] or 1, np.float32)
        y = b.op("InstanceNormalization", x, ones, 0 * ones, epsilon=norm.epsilon)
    elif trailing and norm.centred and all(_spans(a, lengths) for a in (gain, shift)):
        y, gain, shift = _layer_norm(b, x, norm, lengths, gain, shift), np.ones(()), None
    elif trailing:
        y = _layer_norm(b, x, norm, lengths)
    else:
        order = [*(a for a in range(len(shape)) if a not in norm.axes), *norm.axes]
        y = _layer_norm(b, b.op("Transpose", x, perm=order), norm, lengths)
        y = b.op("Transpose", y, perm=np.argsort(order).tolist())
    if not norm.centred:
        y = b.op("Slice", y, [0], [lengths[-1] // 2], [axis])
    if (gain != 1).any():
        y = b.op("Mul", y, np.asarray(gain, np.float32))
    if shift is not None:
        y = b.op("Add", y, np.asarray(shift, np.float32))
    y.shape = last.outputs[0].shape
    supersede(last.outputs[0], y)
    return True


def _followed_by(node: ir.Node, kind: str) -> tuple[ir.Node, Array | None]:
    """The node's only reader and its constant, if it is of this kind; otherwise the node."""
    y = node.outputs[0]
    if (
        len(users := y.consumers()) == 1
        and op(user := users[0]) == kind
        and not y.is_graph_output()
    ):
        array = constant(user.inputs[user.inputs[0] is y])
        if array is not None and sizes(user.outputs[0]) == sizes(y) and is_read(user.outputs[0]):
            return user, array
    return node, None


def _spans(array: Array | None, lengths: list[int]) -> bool:
    """Whether a constant varies only along the last axes, which have these lengths."""
    return array is None or math.prod(array.shape[: -len(lengths)]) == 1


def _layer_norm(
    b: Builder,
    x: ir.Value,
    norm: _Norm,
    lengths: list[int],
    gain: Array | None = None,
    shift: Array | None = None,
) -> ir.Value:
    def full(array: Array | None, default: float) -> Array:
        given = default if array is None else array.reshape(array.shape[-len(lengths) :])
        return np.full(lengths, given, np.float32)

    parameters = full(gain, 1), full(shift, 0)
    return b.op("LayerNormalization", x, *parameters, axis=-len(lengths), epsilon=norm.epsilon)
