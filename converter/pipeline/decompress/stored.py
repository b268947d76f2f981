"""A model's stored arrays as matrices, with the grid that each number seems to be rounded to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.constants import set_input
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder, builder_before
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.quantised import expanded, read_quantised
from normfold.runtime.graph.respelling import Slots, plus
from normfold.runtime.graph.values import constant, is_constant, maker, op

_FEWEST = 8  # Numbers in an array that is worth compressing.
_MOST_LEVELS, _REPEATING = 256, 0.75
_ROWS_A_PALETTE = (32, 16, 8, 4, 2, 1)
_BLOCK = 32  # Weights of 4 bits share a scale with so many, or a multiple.


@dataclass(frozen=True)
class Levels:
    """For each number, the `gap` between the values that it could have, and the last of those."""

    gap: Array
    low: Array
    high: Array
    count: int


@dataclass(frozen=True)
class StoredArray:
    """An operand. As a matrix, a layer's has a row for each output, in any format's layout."""

    node: ir.Node
    slot: int
    array: Array
    layer: Linear | None

    def as_matrix(self, array: Array) -> Array:
        if self.layer is None:
            return array.reshape(-1, array.squeeze().shape[-1])
        grouped = self.layer.grouped(array.reshape(*array.shape[:2], -1))
        return grouped.reshape(self.layer.outputs, -1)

    @cached_property
    def matrix(self) -> Array:
        return self.as_matrix(self.array).astype(np.float32)

    def write(self, matrix: Array) -> None:
        array, old = np.empty(self.array.shape, np.float32), self.node.inputs[self.slot]
        assert old is not None and old.dtype is not None
        view = array.reshape(*array.shape[:2], -1) if self.layer else array
        view = self.layer.grouped(view) if self.layer else view
        view[...] = matrix.reshape(view.shape)
        with np.errstate(over="ignore"):
            new = builder_before(self.node).constant(array.astype(old.dtype.numpy()))
        set_input(self.node, self.slot, new)

    def grids(self) -> Iterator[Levels]:
        """That of its integers, or else those that its few values suggest, the finest first."""
        if (quantised := read_quantised(self.node.inputs[self.slot])) is not None:
            shape = quantised.codes.shape
            scale, zero = (
                self.as_matrix(np.broadcast_to(quantised.spread(x).astype(np.float32), shape))
                for x in (quantised.scale, quantised.zero)
            )
            codes = self.as_matrix(quantised.codes).astype(np.float32)
            own = _levels(codes, codes.size)
            # Few numbers leave gaps among the codes by chance; a palette's repeat themselves.
            gap = own.gap if _repeats(own.count, codes.size) else np.ones_like(codes)
            ends = [(end - zero) * scale for end in (own.low, own.high)]
            count = own.count if quantised.codes.itemsize == 1 else 1 << 32
            yield Levels(gap * np.abs(scale), np.minimum(*ends), np.maximum(*ends), count)
            return
        numbers, columns = self.matrix.ravel(), self.matrix.shape[1]
        blocks = np.sort(numbers[: numbers.size // _BLOCK * _BLOCK].reshape(-1, _BLOCK)[:1000])
        in_blocks = blocks.size and np.count_nonzero(np.diff(blocks), axis=1).max() < _BLOCK // 2
        for chunk in (numbers.size, *(rows * columns for rows in _ROWS_A_PALETTE), _BLOCK):
            if numbers.size % chunk == 0 and _repeats(len(np.unique(numbers[:chunk])), chunk):
                found = _levels(self.matrix, chunk)
                if found.count > 1 and _repeats(found.count, chunk):
                    yield replace(found, count=min(found.count, 16)) if in_blocks else found


def _repeats(count: int, among: int) -> bool:
    return count <= min(_MOST_LEVELS, _REPEATING * among)


def _levels(matrix: Array, chunk: int) -> Levels:
    """Where each run of `chunk` numbers has values of its own."""
    runs = matrix.reshape(-1, chunk)
    order = np.argsort(runs, axis=1)
    ascending = np.take_along_axis(runs, order, axis=1)
    fresh = np.ones(runs.shape, bool)
    fresh[:, 1:] = ascending[:, 1:] != ascending[:, :-1]
    values, counts = ascending[fresh], fresh.sum(axis=1)
    below = np.diff(values, prepend=0)
    below[np.cumsum(counts) - counts] = 0
    gaps = np.maximum(below, np.append(below[1:], 0))
    gap = np.empty_like(runs)
    np.put_along_axis(gap, order, gaps[np.cumsum(fresh) - 1].reshape(runs.shape), axis=1)
    low, high = (np.repeat(ascending[:, end], chunk).reshape(matrix.shape) for end in (0, -1))
    return Levels(gap.reshape(matrix.shape), low, high, int(counts.max()))


def stored_arrays(graph: ir.Graph) -> list[StoredArray]:
    found = []
    for node in graph.all_nodes():
        layer = read_linear(node)
        for slot, value in enumerate(() if op(node) == "DequantizeLinear" else node.inputs):
            own = layer if layer is not None and slot == layer.weight_slot else None
            array = stored_numbers(value)
            if array is not None and (own or array.size >= _FEWEST) and np.isfinite(array).all():
                found.append(StoredArray(node, slot, array, own))
    return found


def stored_numbers(value: ir.Value | None) -> Array | None:
    """Those of a float constant, be it stored as such or as integers."""
    if value is None or value.dtype is None or not value.dtype.is_floating_point():
        return None
    if (node := maker(value)) and op(node) == "DequantizeLinear" and is_constant(node.inputs[0]):
        return expanded(node)
    return constant(value)


def expanded_product(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    """ONNX Runtime's MatMulNBits, whose rows have a scale and a zero point for each block."""
    inputs, outputs, bits = (node.attributes.get_int(name, 4) for name in ("K", "N", "bits"))
    packed, scales, zeros = map(constant, x[1:4])
    if packed is None or scales is None or x[4] is not None:
        return None

    def unpacked(array: Array) -> Array:
        parts = array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray(parts & (2**bits - 1), np.float32).reshape(outputs, -1)

    scales = scales.reshape(outputs, -1, 1)
    zeros = np.full(scales.shape, 2.0 ** (bits - 1)) if zeros is None else zeros
    zeros = unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(outputs, -1)
    steps = unpacked(packed).reshape(*scales.shape[:2], -1) - zeros[:, : scales.shape[1], None]
    weights = (steps * scales).reshape(outputs, -1)[:, :inputs].T.astype(scales.dtype, order="C")
    return plus(b, b.op("MatMul", x[0], weights), x[5])
