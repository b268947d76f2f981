"""Storing weights as their source did, where the graph holds them expanded."""

from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Var
from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.blob import SUB_BYTE_BITS, unpack_bits
from normfold.runtime.graph.packed import PackedForm, count_packed, packed_form


def repack(graph: ir.Graph, function: Any) -> None:
    """Put a `constexpr_` op for each constant that has a form which this version can hold."""
    for op in list(mil.operations(function)) if count_packed(graph) else ():
        if op.op_type != "const" or not isinstance((old := op.outputs[0]).val, np.ndarray):
            continue
        packed = packed_form(graph, old.val) if old.child_ops else None
        if packed is not None and mil.version() >= _least_version(packed):
            with op.enclosing_block as block:
                new = _build(packed, old.val.dtype, op, {})
                if new.shape == old.shape:
                    block.replace_uses_of_var_after_op(op, old, new, force_replace=True)


def _least_version(packed: PackedForm) -> int:
    old = "shape" in packed.arguments or packed.op == "constexpr_affine_dequantize"
    return mil.IOS16 if old else mil.IOS18


def _build(packed: PackedForm, real: Any, before: Any, built: dict[int, Any]) -> Var:
    """`built` has the results of each op so far, of which another may read two."""
    if id(packed.arguments) not in built:
        given = {
            name: _build(x, real, before, built) if isinstance(x, PackedForm) else _typed(*x, real)
            for name, x in packed.arguments.items()
        }
        if "shape" in given and mil.version() >= mil.IOS18:
            _modernise(given)
        made = getattr(mil.language().Builder, packed.op)(**given, before_op=before)
        built[id(packed.arguments)] = made if isinstance(made, list | tuple) else [made]
    return built[id(packed.arguments)][packed.index]


def _typed(array: Array, kind: str, real: Any) -> Any:
    types = mil.language().types
    array = np.array(array, real if array.dtype.kind == "f" else None, order="C")
    if kind in SUB_BYTE_BITS:
        array = array.view(types.nptype_from_builtin(types.string_to_builtin(kind.lower())))
    return array if array.ndim else array[()]


def _modernise(given: dict[str, Any]) -> None:
    """From iOS 18, indices and masks have a shape and a type, where they were streams of bits."""
    shape = given.pop("shape")
    role, bits = ("indices", len(given["lut"]).bit_length() - 1) if "lut" in given else ("mask", 1)
    numbers = unpack_bits(given[role], bits, int(np.prod(shape))).reshape(shape)
    given[role] = _typed(numbers, f"UINT{bits}", None)
    if "lut" in given:
        given["lut"] = given["lut"].reshape(*[1] * len(shape), -1, 1)
