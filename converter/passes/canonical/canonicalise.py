"""Canonical form: the one spelling of a graph that every later pass relies on.

One opset, functions inlined, constants computed and held in initializers, no node that does
nothing, and a type and shape on every tensor where they can be known. Tensors and nodes keep
their names.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import (
    InlinePass,
    LiftConstantsToInitializersPass,
    RemoveInitializersFromInputsPass,
    RemoveUnusedOpsetsPass,
)

from normfold.converter.passes.canonical.schema_check import check_form
from normfold.converter.passes.canonical.sweep import Sweep
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.edits import make_names_unique, reconciled
from normfold.runtime.graph.interface import describe, format_shape, shape_fits
from normfold.runtime.graph.values import IR_VERSION, OPSET

GROWTH = 1 << 16
"""Bytes that computing one constant may add to the model. Beyond it, the node stays."""


def canonicalise(
    model: ir.Model,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    growth: int = GROWTH,
    unroll: bool = False,
) -> None:
    """Bring a model to canonical form, in place, with the named inputs fixed to `shapes`.

    The name "" stands for the only input. A target that cannot compute large tables (Expand,
    Tile, Range) at run time raises `growth`. With `unroll`, short loops become straight code, a
    Scan becomes a Loop, and the loops that stay get the shapes that no step changes.
    """
    graph = model.graph
    _inline_functions(model)
    opset = graph.opset_imports.get("", OPSET)
    for node in graph.all_nodes():
        check_form(node, opset)
    RemoveInitializersFromInputsPass()(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    fixed = _fix_shapes(graph, shapes or {})
    graph.sort()

    stated = [value.shape for value in graph.outputs]
    Sweep(opset, growth, graph if fixed else None, unroll).run(graph, opset)
    for value, shape in zip(graph.outputs, stated, strict=True):
        value.shape = reconciled(value.shape, shape)

    graph.opset_imports[""] = max(opset, OPSET)
    model.ir_version = max(model.ir_version, IR_VERSION)
    RemoveUnusedOpsetsPass()(model)
    make_names_unique(model)


def _inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    imports = model.graph.opset_imports
    for function in model.functions.values():
        # ONNX lets a function state another version only where its ops mean the same in both.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = imports.setdefault(domain, version)
    try:
        InlinePass()(model)
    except (ValueError, RuntimeError) as error:
        cause = error.__cause__ or error
        raise NormfoldError(f"The model's functions cannot be inlined: {cause}.") from error


def _fix_shapes(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> bool:
    """Fix the sizes of inputs, and say whether any was open."""
    inputs = {value.name: value for value in graph.inputs}
    for value in graph.inputs:
        if value.shape is not None and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape(describe(value).shape or ())
    changed = False
    for name, shape in shapes.items():
        found = graph.inputs[0] if name == "" and len(inputs) == 1 else inputs.get(name)
        if found is None:
            problem = f"has no input '{name}'" if name else "has more inputs than one"
            raise NormfoldError(
                f"The model {problem}. Give --shape NAME=SIZES, where NAME is one of "
                f"{', '.join(map(repr, inputs))}."
            )
        had = describe(found).shape
        if not shape_fits(shape, had):
            raise NormfoldError(
                f"Input '{found.name}' has the shape {format_shape(had)}, which "
                f"{format_shape(shape)} does not fit. --shape can only fill in dynamic sizes."
            )
        changed |= had != tuple(shape)
        found.shape = ir.Shape(shape)
    return changed
