"""Canonical form: the one spelling of a graph that every later pass relies on.

One opset, functions inlined, constants computed and held in initializers, no node that does
nothing, and a type and shape on every tensor where they can be known. Tensors and nodes keep
their names.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

from normfold.converter.edits import make_names_unique, subgraphs
from normfold.converter.simplify.opsets import OLDEST
from normfold.converter.simplify.sweep import Sweep
from normfold.runtime.errors import NormfoldError
from normfold.runtime.graphs import IR_VERSION, OPSET
from normfold.runtime.interface import describe, format_shape

GROWTH = 1 << 16
"""Bytes that computing one constant may add to the model. Beyond it, the node stays."""


def canonicalise(
    model: ir.Model, shapes: Mapping[str, Sequence[int]] | None = None, *, growth: int = GROWTH
) -> None:
    """Bring a model to canonical form, in place, with the named inputs fixed to `shapes`.

    The name "" stands for the only input. A target that cannot compute large tables (Expand,
    Tile, Range) at run time raises `growth`.
    """
    graph = model.graph
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    _inline_functions(model)
    opset = graph.opset_imports.get("", OPSET)
    if opset < OLDEST:
        raise NormfoldError(
            f"The model has opset {opset}, and the oldest that normfold reads is {OLDEST}. "
            "Export it again, or raise its opset with onnx.version_converter."
        )
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    pinned = _pin(graph, shapes or {})
    if not _is_sorted(graph, set()):
        try:
            graph.sort()
        except ValueError as error:
            raise NormfoldError("The model's graph has a cycle; export it again.") from error

    stated = [value.shape for value in graph.outputs]
    Sweep(opset, growth, strict=graph if pinned else None).run(graph)
    for value, shape in zip(graph.outputs, stated, strict=True):
        value.shape = _reconciled(value.shape, shape)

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


def _pin(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> bool:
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
        if had is not None and (
            len(had) != len(shape)
            or any(isinstance(a, int) and a != b for a, b in zip(had, shape, strict=True))
        ):
            raise NormfoldError(
                f"Input '{found.name}' has the shape {format_shape(had)}, which "
                f"{format_shape(shape)} does not fit. --shape can only fill in dynamic sizes."
            )
        changed |= had != tuple(shape)
        found.shape = ir.Shape(shape)
    return changed


def _is_sorted(graph: ir.Graph, seen: set[ir.Node | None]) -> bool:
    seen.add(None)
    for node in graph:
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            return False
        if not all(_is_sorted(inner, seen) for inner in subgraphs(node)):
            return False
        seen.add(node)
    return True


def _reconciled(inferred: ir.Shape | None, stated: ir.Shape | None) -> ir.Shape | None:
    """An output's shape: what inference found, filled in from what the model states."""
    if stated is None or (inferred is not None and len(inferred) != len(stated)):
        return inferred
    sizes = []
    for axis, said in enumerate(stated):
        found = ir.SymbolicDim(None) if inferred is None else inferred[axis]
        if isinstance(said, int):
            vague = not isinstance(found, int) and found.value is None
            sizes.append(said if vague and said >= 0 else found)
        else:
            sizes.append(found if isinstance(found, int) or said.value is None else said)
    return ir.Shape(sizes)
