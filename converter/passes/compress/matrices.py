"""The weights that can be compressed, each seen as a matrix for each group of channels."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.constants import set_input
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.quantised import read_quantised
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import constant, is_constant, op, use_count
from normfold.runtime.graph.walk import reads
from normfold.runtime.graph.windows import read_window

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SMALLEST_TABLE = 4096  # A smaller one is as likely to hold coordinates or counts.


@dataclass(frozen=True)
class Matrix:
    """A stored tensor, as (group, row, column): each row is summed over its columns.

    A convolution's columns go by tap and then by input channel. A transposed one has a row for
    each tap of each output channel. `layers` is empty for a table whose rows are looked up.
    """

    value: ir.Value
    shape: tuple[int, ...]
    readers: list[ir.Node]
    layers: list[Linear]

    @property
    def name(self) -> str:
        return source_name(self.readers[0])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def groups(self) -> int:
        return self.layers[0].groups if self.layers else 1

    @property
    def transposed(self) -> bool:
        return bool(self.layers) and self.layers[0].transposed

    @property
    def outputs(self) -> int:
        return self.layers[0].outputs if self.layers else self.shape[0]

    @property
    def columns(self) -> int:
        return self.shape[0] // self.groups if self.transposed else self.size // self.shape[0]

    @property
    def scales(self) -> int:
        """How many scales it can have. No axis runs over the outputs of transposed groups."""
        return self.groups if self.transposed and self.groups > 1 else self.outputs

    def read(self) -> Array:
        quantised = read_quantised(self.value)
        stored = constant(self.value) if quantised is None else quantised.dequantised()
        assert stored is not None
        stored = stored.astype(np.float32, copy=False)
        if self.transposed:
            return stored.reshape(self.groups, self.columns, -1).swapaxes(1, 2)
        by_tap = stored.reshape(*self.shape[:2], -1).swapaxes(1, 2)
        return by_tap.reshape(self.groups, -1, self.columns)

    def as_stored(self, matrix: Array) -> Array:
        if not self.transposed:
            matrix = matrix.reshape(self.shape[0], -1, self.shape[1])
        return matrix.swapaxes(1, 2).reshape(self.shape)

    def write(self, codes: Array, scale: Array) -> None:
        """Put codes · scale in the tensor's place. There are `scales` of those, or just one."""
        axis = int(self.transposed and self.groups == 1)
        scale = np.repeat(scale, self.shape[axis] // scale.size) if scale.size > 1 else scale[0]
        assert self.value.dtype is not None and self.value.graph is not None
        b, name = builder_before(_first_reader(self.value)), f"{self.value.name}"
        stored = b.constant(self.as_stored(codes), f"{name}.codes")
        scales = b.constant(np.asarray(scale, self.value.dtype.numpy()), f"{name}.scale")
        new = b.op("DequantizeLinear", stored, scales, name=f"{name}.q", like=self.value, axis=axis)
        self.value.replace_all_uses_with(new)
        discard([self.value])


def _first_reader(value: ir.Value) -> ir.Node:
    """The first node of the value's own graph that reads it, perhaps within a subgraph."""
    assert value.graph is not None
    return next(node for node in value.graph if value in reads(node))


def find_matrices(model: ir.Model) -> list[Matrix]:
    """Finite float tensors that only layers of one form read, or only look-ups."""
    found: dict[ir.Value, Matrix | None] = {}
    for node in model.graph.all_nodes():
        layer = read_linear(node)
        value = node.inputs[layer.weight_slot if layer else 0] if layer or _looks_up(node) else None
        if value is not None and value not in found:
            found[value] = _matrix(value)
    return [matrix for matrix in found.values() if matrix and np.isfinite(matrix.read()).all()]


def _matrix(value: ir.Value) -> Matrix | None:
    if value.dtype not in _FLOATS or value.shape is None or value.is_graph_output():
        return None
    shape, readers = value.shape.numpy(), [node for node, _ in value.uses()]
    if all(map(_looks_up, readers)):
        large = len(shape) == 2 and math.prod(shape) >= _SMALLEST_TABLE and shape[1] >= 8
        return Matrix(value, shape, readers, []) if large else None
    layers = [
        layer
        for node, slot in value.uses()
        if (layer := read_linear(node)) is not None and slot == layer.weight_slot
    ]
    forms = {(layer.groups, layer.transposed) for layer in layers}
    if len(forms) > 1:
        return None
    others = [node for node in readers if all(node is not layer.node for layer in layers)]
    return Matrix(value, shape, readers, layers) if all(map(_looks_up, others)) else None


def _looks_up(node: ir.Node) -> bool:
    if op(node) != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    return is_constant(node.inputs[0]) or read_quantised(node.inputs[0]) is not None


def bias_site(layer: Linear) -> tuple[ir.Node, int] | None:
    """The input that holds a layer's bias, or could."""
    if op(layer.node) != "MatMul":
        return None if layer.bias() is None else (layer.node, 2)
    y = layer.node.outputs[0]
    if use_count(y) != 1 or y.is_graph_output() or layer.out_axis != -1:
        return None
    [(add, slot)] = y.uses()
    bias = constant(add.inputs[1 - slot]) if op(add) == "Add" else None
    return (add, 1 - slot) if bias is not None and bias.shape[-1:] == (layer.outputs,) else None


def takes_mean(layer: Linear) -> bool:
    """Whether a bias can make up for all that an error in the weights does to the mean input."""
    if (
        op(layer.node) == "ConvTranspose"
        and max(read_window(layer.node, layer.shape[2:]).strides) > 1
    ):
        return False  # Each phase of the output would need a bias of its own.
    return bias_site(layer) is not None


def shift_bias(layer: Linear, shift: Array) -> None:
    """Add to each output channel of W x."""
    if (site := bias_site(layer)) is None:
        return
    node, slot = site
    old = layer.bias() if node is layer.node else constant(node.inputs[slot])
    assert old is not None and layer.x.dtype is not None
    node.attributes.pop("beta", None)
    bias = (old + layer.alpha * shift).astype(layer.x.dtype.numpy())
    node.resize_inputs(max(slot + 1, len(node.inputs)))
    set_input(node, slot, builder_before(node).constant(bias, f"{node.outputs[0].name}.bias"))
