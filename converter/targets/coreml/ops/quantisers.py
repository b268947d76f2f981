"""QuantizeLinear and DequantizeLinear, of weights and of activations.

Like all integers, codes are held as int32. From iOS 17 a quantiser's own 8-bit result goes
straight to its dequantiser, which is the pair that Core ML runs in integers where it can.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes, stored
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.ops.elementwise import round_to_even
from normfold.runtime.graph.quantised import BYTES, read_quantised


def quantize(node: ir.Node, x: Var, scale: Var, zero: Var = None) -> Var:
    """clip(round(x / scale) + zero)"""
    kind = _code_type(node, node.outputs[0])
    if _is_native(kind, x, scale, zero):
        grid = _grid(node, kind, mil.cast(scale, mil.dtype(x)), zero)
        return mb.cast(x=mb.quantize(input=x, output_dtype=kind.name, **grid), dtype="int32")
    steps = round_to_even(mb.real_div(x=x, y=_spread(node, mil.cast(scale, mil.dtype(x)), x)))
    if kind.itemsize > 1:
        steps = mil.cast(steps, np.float32)
    if _shifts(zero):
        steps = mb.add(x=steps, y=_spread(node, mil.cast(zero, mil.dtype(steps)), x))
    limits = np.iinfo(kind)
    return mil.cast(mb.clip(x=steps, alpha=float(limits.min), beta=float(limits.max)), np.int32)


def dequantize(node: ir.Node, x: Var, scale: Var, zero: Var = None) -> Var:
    """(x − zero) · scale"""
    real = mil.held_as((node.outputs[0].dtype or ir.DataType.FLOAT).numpy())
    scale = mil.cast(scale, real)
    if (weights := read_quantised(node.outputs[0])) is not None:
        codes = weights.codes
        if codes.dtype in BYTES and codes.ndim and mil.version() >= mil.IOS16:
            return stored.quantised(replace(weights, scale=weights.scale.astype(real)))
        return mil.const(np.asarray(mil.rounded(weights.dequantised(), real)))
    kind = _code_type(node, node.inputs[0])
    if _is_native(kind, x, scale, zero):
        direct = x.op is not None and x.op.op_type == "cast" and mil.dtype(x.op.x) == kind
        codes = x.op.x if direct else mb.cast(x=x, dtype=kind.name)
        return mb.dequantize(input=codes, **_grid(node, kind, scale, zero))
    exact = real if kind.itemsize == 1 else np.float32
    steps = mil.cast(x, exact)
    if _shifts(zero):
        steps = mb.sub(x=steps, y=_spread(node, mil.cast(zero, exact), x))
    return mil.cast(mb.mul(x=steps, y=_spread(node, mil.cast(scale, exact), x)), real)


def _code_type(node: ir.Node, codes: ir.Value | None) -> np.dtype[Any]:
    if node.attributes.get_int("block_size", 0):
        raise Unsupported("it quantises a computed tensor in blocks")
    assert codes is not None and codes.dtype is not None
    return codes.dtype.numpy()


def _is_native(kind: np.dtype[Any], x: Var, scale: Var, zero: Var) -> bool:
    constant = scale.val is not None and (zero is None or zero.val is not None)
    return mil.version() >= mil.IOS17 and kind in BYTES and x.rank > 0 and constant


def _grid(node: ir.Node, kind: np.dtype[Any], scale: Var, zero: Var) -> dict[str, Any]:
    """The parameters of Core ML's own ops, which refuse an axis beside a single scale."""
    step = np.ravel(scale.val)
    shift = np.zeros(step.shape, kind) if zero is None else np.ravel(zero.val).astype(kind)
    if step.size == 1:
        return {"scale": step[0], "zero_point": shift[0]}
    return {"scale": step, "zero_point": shift, "axis": node.attributes.get_int("axis", 1)}


def _shifts(zero: Var) -> bool:
    return zero is not None and (zero.val is None or bool(np.any(zero.val)))


def _spread(node: ir.Node, parameter: Var, x: Var) -> Var:
    """A scale or zero point, shaped to broadcast against `x`."""
    if sizes.known(parameter) in ([], [1]):
        return sizes.reshape(parameter, [])
    axis = node.attributes.get_int("axis", 1) % x.rank
    return sizes.unsqueeze(parameter, [other for other in range(x.rank) if other != axis])
