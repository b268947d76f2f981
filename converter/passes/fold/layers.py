"""Conv, ConvTranspose, Gemm and MatMul as one kind of layer, which absorbs scales and shifts.

A layer computes  rows · (W (columns · x)) + bias.  Absorbing changes only those three float64
vectors; W is read, scaled and rounded once, when the layer is written.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import (
    Affine,
    Reals,
    Refusal,
    fits,
    require_fit,
    too_large,
)
from normfold.runtime.base.types import Array
from normfold.runtime.graph.edits import insert, op, operand, set_inputs
from normfold.runtime.graph.lineage import mark_rescaled, takes_over
from normfold.runtime.graph.quantised import Quantised, read_quantised
from normfold.runtime.graph.values import add_constant, constant, label
from normfold.runtime.graph.windows import read_window

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

_BLOCK = 1 << 18
"""Weights are scaled this many at a time, so that float64 copies stay small."""

_CANCELLATION = {2: 128.0, 4: 2048.0, 8: 1e10}
"""By bytes an element: the largest sum that a bias may have to cancel without losing the result."""


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    slot: int
    """That of the tensor; the weights are in the other of the first two."""
    stored: ir.Value | Quantised | Reals
    groups: int
    transposed: bool
    """Whether the weights are stored with inputs before outputs."""
    in_axis: int
    out_axis: int
    rows: Reals
    columns: Reals
    bias: Reals

    @property
    def x(self) -> ir.Value:
        value = self.node.inputs[self.slot]
        assert value is not None
        return value

    @property
    def dtype(self) -> ir.DataType:
        assert self.x.dtype is not None
        return self.x.dtype

    @property
    def taps(self) -> tuple[int, ...]:
        """The size of the kernel."""
        stored = self.stored.codes if isinstance(self.stored, Quantised) else self.stored
        assert stored.shape is not None
        return tuple(size for size in stored.shape if isinstance(size, int))[2:]

    def _weights(self) -> Array:
        if isinstance(self.stored, Quantised):
            return self.stored.dequantised()
        array = constant(self.stored) if isinstance(self.stored, ir.Value) else self.stored
        assert array is not None
        return array

    def _grouped(self, weights: Array) -> Array:
        """A view as (group, output, input, *kernel)."""
        view = weights.reshape(self.groups, -1, *weights.shape[1:])
        return view.swapaxes(1, 2) if self.transposed else view

    def scaled(self, dtype: np.dtype[np.generic]) -> Array:
        """rows · W · columns, laid out as W is stored."""
        weights = self._weights()
        result = np.empty(weights.shape, dtype)
        source, target = self._grouped(weights), self._grouped(result)
        kernel = [1] * (source.ndim - 3)
        rows = self.rows.reshape(self.groups, -1, 1, *kernel)
        columns = self.columns.reshape(self.groups, 1, -1, *kernel)
        count = max(1, _BLOCK * source.shape[1] // source.size)
        for start in range(0, source.shape[1], count):
            part = np.s_[:, start : start + count]
            block = source[part].astype(np.float64)
            block *= rows[part]
            if (columns != 1).any():
                block *= columns
            with np.errstate(over="ignore"):
                target[part] = block
        return result

    def kernel(self) -> Reals:
        """The weights in float64, as (group, output, input, *kernel)."""
        return self._grouped(self.scaled(np.dtype(np.float64)))

    def followed_by(self, after: Affine) -> "Layer":
        """W′ = s W,  b′ = s b + t"""
        scale, shift = after.along(self.out_axis, len(self.rows))
        return replace(self, rows=scale * self.rows, bias=scale * self.bias + shift)

    def preceded_by(self, before: Affine) -> "Layer":
        """W′ = W s,  b′ = b + W t"""
        scale, shift = before.along(self.in_axis, len(self.columns))
        if isinstance(self.stored, Quantised):
            raise Refusal("the layer's weights are quantised by output channel")
        bias = self.bias
        if before.shifts:
            if self.node.op_type == "ConvTranspose":
                raise Refusal("a ConvTranspose would spread the shift unevenly")
            if read_window(self.node, self.taps).may_pad:
                raise Refusal("the Conv pads with zeros, which the shift would not reach")
            view = self._grouped(self._weights())
            offsets = (self.columns * shift).reshape(self.groups, -1)
            taps = view.reshape(*view.shape[:3], -1)
            added = self.rows * np.einsum("goik,gi->go", taps, offsets, dtype=np.float64).ravel()
            if np.abs(added).max() > _CANCELLATION[int(self.dtype.itemsize)]:
                raise Refusal("the shift is so large that the layer would lose the result in it")
            bias = bias + added
        return replace(self, columns=self.columns * scale, bias=bias)

    def require_fit(self, shrinks: bool) -> None:
        """Refuse weights that overflow or, if the inputs are large (`shrinks`), that vanish."""
        require_fit(self.dtype, self.bias)
        if isinstance(self.stored, Quantised) and not self.stored.can_take(self.rows):
            raise too_large(ir.DataType.from_numpy(self.stored.scale.dtype))
        weights = self._weights()
        if self.dtype != ir.DataType.FLOAT16:
            peak = max(float(weights.max()), -float(weights.min()))
            if fits(peak * np.abs(self.rows) * np.abs(self.columns).max(), self.dtype):
                return
        sizes = np.abs(self.kernel())
        require_fit(self.dtype, sizes)
        if shrinks and self.dtype == ir.DataType.FLOAT16:
            # Below this, fewer than seven bits of a channel's largest weight are left.
            faint, had = float(self.dtype.tiny) / 8, np.abs(self._grouped(weights))
            for others in ((2, *range(3, sizes.ndim)), (1, *range(3, sizes.ndim))):
                now = sizes.max(others)
                if ((now > 0) & (now < faint) & (had.max(others) > 8 * faint)).any():
                    raise too_large(self.dtype)


def read_layer(node: ir.Node) -> Layer:
    """A node of one of the `LAYERS` types."""
    kind, attributes = op(node), node.attributes
    first = node.inputs[0]
    slot = int(kind == "MatMul" and first is not None and first.const_value is not None)
    x, weight, y = node.inputs[slot], node.inputs[1 - slot], node.outputs[0]
    assert x is not None and weight is not None
    stored = weight if weight.is_initializer() else read_quantised(weight)
    given = operand(node, 2)
    bias = np.zeros(1) if given is None else constant(given)
    if bias is None and (codes := read_quantised(given)) is not None:
        bias = codes.dequantised()
    if stored is None or bias is None or weight.is_graph_input():
        raise Refusal(f"the {kind} has no constant weights")
    if y.shape is None or weight.shape is None or x.dtype is None or 0 in weight.shape:
        raise Refusal(f"the shapes of the {kind} are not known")
    shape, rank = weight.shape.numpy(), len(y.shape)
    groups, gain = attributes.get_int("group", 1), 1.0
    bias = bias.astype(np.float64)
    if kind == "MatMul":
        if len(shape) != 2 or rank < 1 + slot:
            raise Refusal("the weights of the MatMul are not a matrix")
        transposed, in_axis, out_axis = not slot, rank - 1 - slot, rank - 1 - slot
    elif kind == "Gemm":
        transposed, out_axis = not attributes.get_int("transB", 0), 1
        in_axis = 0 if attributes.get_int("transA", 0) else 1
        gain, bias = attributes.get_float("alpha", 1.0), bias * attributes.get_float("beta", 1.0)
    else:
        transposed, in_axis, out_axis = kind == "ConvTranspose", 1, 1
    if len(shape) < 2 or groups < 1 or shape[0] % groups:
        raise Refusal(f"the weights of the {kind} do not suit it")
    outputs, inputs = (shape[0], shape[1] * groups)[:: -1 if transposed else 1]
    if bias.shape[-1:] not in ((), (1,), (outputs,)):
        raise Refusal(f"the bias of the {kind} does not suit it")
    if isinstance(stored, Quantised) and (
        stored.axis not in (None, int(transposed)) or (transposed and groups > 1)
    ):
        raise Refusal("the layer's weights are not quantised by output channel")
    rows, columns, bias = np.full(outputs, gain), np.ones(inputs), bias + np.zeros(outputs)
    return Layer(node, slot, stored, groups, transposed, in_axis, out_axis, rows, columns, bias)


def write_layer(layer: Layer) -> None:
    """Give the node new weights. The old ones may be shared, and go only if they are not."""
    node, stored = layer.node, layer.stored
    graph, name = node.graph, label(node)
    assert graph is not None
    weight = node.inputs[1 - layer.slot]
    if isinstance(stored, np.ndarray) or (layer.rows != 1).any() or (layer.columns != 1).any():
        if isinstance(stored, Quantised):
            weight = stored.write(node, layer.rows, int(layer.transposed), f"{name}.weight")
        else:
            weight = add_constant(graph, f"{name}.weight", layer.scaled(layer.dtype.numpy()))
    inputs = [weight, layer.x] if layer.slot else [layer.x, weight]
    if node.op_type != "MatMul":
        node.attributes.pop("alpha", None)
        node.attributes.pop("beta", None)
        bias = layer.bias[0] if layer.bias.shape[:-1] == (1,) else layer.bias
        set_inputs(node, [*inputs, add_constant(graph, f"{name}.bias", bias, layer.dtype)])
        return
    set_inputs(node, inputs)
    if layer.bias.any():  # A MatMul has no bias of its own.
        shift, y = layer.bias.reshape(-1, *[1] * layer.slot), node.outputs[0]
        bias_value = add_constant(graph, f"{name}.bias", shift, layer.dtype)
        total = insert(node, "Add", [None, bias_value], f"{name}.add", like=y)
        takes_over(total, y)
        total.metadata_props.update(y.metadata_props)
        y.metadata_props.clear()
        y.replace_all_uses_with(total, replace_graph_outputs=True)
        mark_rescaled(y, 1.0, -shift)
        if y.name == total.name:
            y.name = f"{y.name}.unbiased"
        adder = total.producer()
        assert adder is not None
        adder.replace_input_with(0, y)
        node.append(adder)
