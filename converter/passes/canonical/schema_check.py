"""Refusing malformed nodes: later passes take a standard op's inputs and attributes for granted.

onnx's checker asks more than runtimes do, and turns down real models for a stray attribute.
"""

from functools import cache
from typing import cast

import onnx
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.values import label


@cache
def _form(op_type: str, opset: int) -> tuple[int, int, dict[str, int], set[str]] | None:
    """The fewest and most inputs, the type of each attribute, and the required attributes."""
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    types = {name: int(cast(int, found.type)) for name, found in schema.attributes.items()}
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    return schema.min_input, schema.max_input, types, required


def check_form(node: ir.Node, opset: int) -> None:
    if node.domain != "" or (form := _form(node.op_type, opset)) is None:
        return
    fewest, most, types, required = form
    given = node.attributes
    if not fewest <= len(node.inputs) <= most:
        problem = f"it has {len(node.inputs)} inputs"
    elif None in node.inputs[:fewest] and node.op_type not in ("Loop", "Resize", "Scan"):
        problem = "a required input is left out"
    elif missing := required - given.keys():
        problem = f"it lacks the attribute '{min(missing)}'"
    elif wrong := [name for name, a in given.items() if types.get(name, a.type) != a.type]:
        problem = f"its attribute '{wrong[0]}' has the wrong type"
    elif node.op_type == "Constant" and len(given) != 1:
        problem = "it must have one value"
    else:
        return
    raise NormfoldError(
        f"Node '{label(node)}' is not a valid {node.op_type} of opset {opset}: {problem}. "
        "Export the model again."
    )
