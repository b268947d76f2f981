"""Conv, ConvTranspose, Gemm and MatMul as one kind of layer, which absorbs scales and shifts.

A layer computes  rows · (W (columns · x)) + offset.  Absorbing changes only those three float64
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
from normfold.runtime.graph.builder import builder_after
from normfold.runtime.graph.edits import set_inputs
from normfold.runtime.graph.lineage import mark_rescaled, takes_over
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.packed import count_packed, packed_form
from normfold.runtime.graph.values import add_constant, label
from normfold.runtime.graph.windows import read_window

_BLOCK = 1 << 18
"""Weights are scaled this many at a time, so that float64 copies stay small."""

_CANCELLATION = {2: 128.0, 4: 2048.0, 8: 1e10}
"""By bytes an element: the largest sum that a bias may have to cancel without losing the result."""


@dataclass(frozen=True)
class FoldedLayer(Linear):
    """A layer with the scales and shifts that it has absorbed so far."""

    rows: Reals
    columns: Reals
    offset: Reals
    merged: Reals | None = None
    """The weights of merged branches, which stand in for those that the node has."""

    @property
    def dtype(self) -> ir.DataType:
        assert self.x.dtype is not None
        return self.x.dtype

    @property
    def taps(self) -> tuple[int, ...]:
        """The size of the kernel."""
        return self.shape[2:]

    def weights(self) -> Array:
        return super().weights() if self.merged is None else self.merged

    def scaled(self, dtype: np.dtype[np.generic]) -> Array:
        """rows · W · columns, laid out as W is stored."""
        weights = self.weights()
        result = np.empty(weights.shape, dtype)
        source, target = self.grouped(weights), self.grouped(result)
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
        return self.grouped(self.scaled(np.dtype(np.float64)))

    def followed_by(self, after: Affine) -> "FoldedLayer":
        """W′ = s W,  b′ = s b + t"""
        scale, shift = after.along(self.out_axis, len(self.rows))
        return replace(self, rows=scale * self.rows, offset=scale * self.offset + shift)

    def preceded_by(self, before: Affine) -> "FoldedLayer":
        """W′ = W s,  b′ = b + W t"""
        scale, shift = before.along(self.in_axis, len(self.columns))
        if self.quantised:
            raise Refusal("the layer's weights are quantised by output channel")
        bias = self.offset
        if before.shifts:
            if self.node.op_type == "ConvTranspose":
                raise Refusal("a ConvTranspose would spread the shift unevenly")
            if read_window(self.node, self.taps).may_pad:
                raise Refusal("the Conv pads with zeros, which the shift would not reach")
            view = self.grouped(self.weights())
            offsets = (self.columns * shift).reshape(self.groups, -1)
            taps = view.reshape(*view.shape[:3], -1)
            added = self.rows * np.einsum("goik,gi->go", taps, offsets, dtype=np.float64).ravel()
            if np.abs(added).max() > _CANCELLATION[int(self.dtype.itemsize)]:
                raise Refusal("the shift is so large that the layer would lose the result in it")
            bias = bias + added
        return replace(self, columns=self.columns * scale, offset=bias)

    def require_fit(self, large_inputs: bool) -> None:
        """Refuse weights that overflow or, with `large_inputs`, that vanish."""
        require_fit(self.dtype, self.offset)
        if self.quantised and not self.quantised.can_take(self.rows):
            raise too_large(ir.DataType.from_numpy(self.quantised.scale.dtype))
        weights = self.weights()
        if self.dtype != ir.DataType.FLOAT16:
            peak = max(float(weights.max()), -float(weights.min()))
            if fits(peak * np.abs(self.rows) * np.abs(self.columns).max(), self.dtype):
                return
        sizes = np.abs(self.kernel())
        require_fit(self.dtype, sizes)
        if large_inputs and self.dtype == ir.DataType.FLOAT16:
            # Below this, fewer than seven bits of a channel's largest weight are left.
            faint, had = float(self.dtype.tiny) / 8, np.abs(self.grouped(weights))
            for others in ((2, *range(3, sizes.ndim)), (1, *range(3, sizes.ndim))):
                now = sizes.max(others)
                if ((now > 0) & (now < faint) & (had.max(others) > 8 * faint)).any():
                    raise too_large(self.dtype)


def read_layer(node: ir.Node) -> FoldedLayer:
    if (linear := read_linear(node)) is None or (bias := linear.bias()) is None:
        raise Refusal(f"the {node.op_type} has no constant weights in the shape of a layer's")
    if node.outputs[0].shape is None or linear.x.dtype is None:
        raise Refusal(f"the shapes of the {node.op_type} are not known")
    if linear.quantised and not linear.quantised_by_output:
        raise Refusal("the layer's weights are not quantised by output channel")
    if isinstance(node.graph, ir.Graph) and _is_packed(node.graph, linear):
        raise Refusal("the layer's weights would no longer be compressed")
    rows, columns = np.full(linear.outputs, linear.alpha), np.ones(linear.inputs)
    return FoldedLayer(**vars(linear), rows=rows, columns=columns, offset=bias)


def _is_packed(graph: ir.Graph, linear: Linear) -> bool:
    if linear.quantised or not count_packed(graph):
        return False
    return any(packed_form(graph, array) for array in (linear.weights(), linear.weights().T))


def write_layer(layer: FoldedLayer) -> None:
    """Give the node new weights. The old ones may be shared, and go only if they are not."""
    node = layer.node
    graph, name = node.graph, label(node)
    assert graph is not None
    weight = node.inputs[layer.weight_slot]
    if layer.merged is not None or (layer.rows != 1).any() or (layer.columns != 1).any():
        if layer.quantised:
            weight = layer.requantised(layer.rows)
        else:
            weight = add_constant(graph, f"{name}.weight", layer.scaled(layer.dtype.numpy()))
    inputs = [weight, layer.x] if layer.slot else [layer.x, weight]
    if node.op_type != "MatMul":
        node.attributes.pop("alpha", None)
        node.attributes.pop("beta", None)
        bias = layer.offset[0] if layer.offset.shape[:-1] == (1,) else layer.offset
        set_inputs(node, [*inputs, add_constant(graph, f"{name}.bias", bias, layer.dtype)])
        return
    set_inputs(node, inputs)
    if layer.offset.any():  # A MatMul has no bias of its own.
        shift, y = layer.offset[:, None] if layer.slot else layer.offset, node.outputs[0]
        bias_value = add_constant(graph, f"{name}.bias", shift, layer.dtype)
        total = builder_after(y).op("Add", None, bias_value, name=f"{name}.add", like=y)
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
