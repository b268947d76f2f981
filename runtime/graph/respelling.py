"""Replacing a node with several plainer ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import Builder, builder_before
from normfold.runtime.graph.edits import make_names_unique, supersede
from normfold.runtime.graph.values import (
    OPSET,
    constant,
    is_read,
    label,
    sizes,
)

CONTRIB = "com.microsoft"
Slots = Sequence[ir.Value | None]
Respelling = Callable[[Builder, ir.Node, Slots], ir.Value | Slots | None]
"""Makes what stands for a node's outputs, from its inputs; None leaves the node as it is."""

_MOST_INPUTS = 18  # Of any op here. Omitted ones are filled in with None.
_PER_AXIS_OPSET = 13


def respell(node: ir.Node, respelling: Respelling) -> bool:
    """Put what a respelling makes in a node's place, and say whether it made anything."""
    given = [*node.inputs, *[None] * (_MOST_INPUTS - len(node.inputs))]
    try:
        made = respelling(builder_before(node), node, given)
    except (AssertionError, LookupError, TypeError, ValueError) as error:  # No schema has seen it.
        raise NormfoldError(
            f"Node '{label(node)}' is not a valid {node.op_type}: an input or an attribute is "
            "missing or does not fit. Export the model again."
        ) from error
    if made is None:
        return False
    results = [made] if isinstance(made, ir.Value) else made
    for old, new in list(zip(node.outputs, results, strict=False)):
        if new is not None and is_read(old):
            new.type = new.type or old.type
            supersede(old, new)
    return True


def settings(node: ir.Node, *left_out: str) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if name not in left_out}


def respell_all(model: ir.Model, table: dict[tuple[str, str], Respelling]) -> bool:
    changed = False
    for node in list(model.graph.all_nodes()):
        if node.graph is not None and (respelling := table.get((node.domain, node.op_type))):
            changed |= respell(node, respelling)
    if changed:
        make_names_unique(model)
    return changed


def dequantised(b: Builder, triple: Slots, axis: int = 1) -> ir.Value:
    """The numbers that codes, a scale and a zero point stand for."""
    codes, scale, zero = triple
    step, shift = constant(scale), constant(zero)
    if step is None or (zero is not None and shift is None):
        return b.op("DequantizeLinear", codes, scale, zero)
    # DequantizeLinear wants both in one shape, where these ops let them differ.
    grid = np.broadcast_arrays(*(x.squeeze() for x in (step, shift) if x is not None))
    if grid[0].ndim == 0:
        return b.op("DequantizeLinear", codes, *grid)
    if b.graph.opset_imports.get("", OPSET) >= _PER_AXIS_OPSET:
        return b.op("DequantizeLinear", codes, *grid, axis=axis)
    trailing = len(sizes(codes) or ()) - 1 - axis if axis >= 0 else -1 - axis
    step, *shifts = (x.astype(step.dtype).reshape(-1, *[1] * trailing) for x in grid)
    steps = b.op("Cast", codes, to=ir.DataType.from_numpy(step.dtype))
    return b.op("Mul", b.op("Sub", steps, shifts[0]) if shifts else steps, step)


def plus(b: Builder, y: ir.Value, bias: ir.Value | None) -> ir.Value:
    return y if bias is None else b.op("Add", y, bias)
