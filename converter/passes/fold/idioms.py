"""Arithmetic that belongs to a layer norm or a tanh GELU, as opsets before 17 and 20 spell them.

Runtimes fuse these spellings into one kernel, but only while they are whole. Folding their
constants away is exact, yet made a transformer block 3% and 15% slower on ONNX Runtime.
"""

from collections.abc import Collection

import onnx_ir as ir

from normfold.converter.passes.fold.scalers import Scaler
from normfold.converter.passes.fold.state import only_reader
from normfold.runtime.graph.values import is_constant, op


def is_idiom(scaler: Scaler) -> bool:
    return _is_layer_norm_affine(scaler) or _is_gelu_half(scaler)


def _is_layer_norm_affine(scaler: Scaler) -> bool:
    """The gamma and the beta of  x / sqrt(…) · gamma + beta."""
    kind, before = op(scaler.node), scaler.x.producer()
    scaling = scaler.node if kind == "Mul" else before if kind == "Add" else None
    if scaling is None or op(scaling) != "Mul" or not any(map(is_constant, scaling.inputs)):
        return False
    return _follows(scaling, "Sqrt", ("Cast", "Div", "Mul", "Reciprocal"), 3)


def _is_gelu_half(scaler: Scaler) -> bool:
    """The factor of  0.5 · x · (1 + tanh(…)),  however the product is grouped."""
    if op(scaler.node) != "Mul" or scaler.affine.axes or scaler.affine.scale.item() != 0.5:
        return False
    gate = only_reader(scaler.y)
    return _follows(gate if gate and op(gate) == "Mul" else scaler.node, "Tanh", ("Add", "Mul"), 2)


def _follows(node: ir.Node, kind: str, between: Collection[str], most: int) -> bool:
    """Whether an op of that kind leads to the node through one to `most` ops of `between`."""
    return any(
        any(op(source) == kind for source in before.predecessors())
        or (most > 1 and _follows(before, kind, between, most - 1))
        for before in node.predecessors()
        if op(before) in between
    )
