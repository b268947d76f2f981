"""Tables of positions, of which only a longer input reads the later rows.

A run at full length may cost more than all the others, so the tables themselves are compared first.
That only proposes a length: a run at it decides.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.float16 import SMALLEST
from normfold.runtime.graph.ops import SIZE_READERS
from normfold.runtime.graph.values import constant, ints, op, origin
from normfold.runtime.graph.walk import reads, values_of

_UNMATCHED = 512  # The length to try where the candidate holds nothing like the table.


def doubtful_lengths(
    reference: ir.Model, candidate: ir.Model, half: bool
) -> Iterator[tuple[ir.Node, int]]:
    """Each node that reads a table by an input's length, with the length that reaches the first row
    which the candidate does not hold."""
    for node, axis in _read_by_length(reference.graph):
        table = constant(origin(node.inputs[0], ("Cast", "Identity")))
        if table is None or table.dtype.kind in "OSU":
            continue
        rows, held = table.shape[axis], 0
        table = np.moveaxis(table, axis, 0)
        for value in values_of(candidate.graph):
            tensor = ir.convenience.get_const_tensor(value)
            if held == rows or tensor is None or tensor.dtype.is_string():
                continue
            if len(tensor.shape) != table.ndim:
                continue
            sizes = list(tensor.shape.numpy())
            common = min(rows, sizes.pop(axis))
            if tuple(sizes) == table.shape[1:] and table.size:
                other = np.moveaxis(tensor.numpy(), axis, 0)
                ours, theirs = (a[:common].astype(np.float32) for a in (table, other))
                close = np.isclose(theirs, ours, *((2**-10, SMALLEST) if half else (1e-5, 0)))
                alike = close.all(axis=tuple(range(1, table.ndim)))
                held = max(held, common if alike.all() else int(alike.argmin()))
        if held < rows:
            yield node, held + 1 if held else min(rows, _UNMATCHED)


def _read_by_length(graph: ir.Graph) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that pick from stored numbers by sizes alone, and the axis along which they do."""
    data = {value for value in graph.inputs if not value.is_initializer()}
    sized: set[ir.Value] = set()
    for node in graph:
        read = reads(node)
        if not data.isdisjoint(read):
            (sized if op(node) in SIZE_READERS else data).update(node.outputs)
        elif not sized.isdisjoint(read):
            sized.update(node.outputs)
            if op(node) == "Gather":
                yield node, node.attributes.get_int("axis", 0)
            elif op(node) == "Slice":
                yield from ((node, axis) for axis in ints(node, 3, [0]) or ())
