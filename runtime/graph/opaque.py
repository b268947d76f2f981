"""A model whose file cannot be read back into a graph, so that only its interface is known.

Its graph is one node that nothing can run: only the format's own engine computes its outputs. So
it is no source for a conversion and no reference, and a check can judge it by its outputs alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.values import OPSET

_DOMAIN, _OP, _CONTENTS = "normfold", "Opaque", "normfold.contents"


@dataclass(frozen=True)
class Contents:
    """What the file says of its inside. `ops` are counted under the format's own names."""

    ops: dict[str, int]
    parameters: int
    half: bool


def opaque_model(
    inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], contents: Contents
) -> ir.Model:
    node = ir.Node(_DOMAIN, _OP, inputs, outputs=outputs, name="model")
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={"": OPSET, _DOMAIN: 1})
    model = ir.Model(graph, ir_version=10)
    model.meta[_CONTENTS] = contents
    return model


def opaque_contents(model: ir.Model) -> Contents | None:
    """None for a model whose graph is known."""
    return model.meta.get(_CONTENTS)


def require_graph(model: ir.Model, path: object) -> None:
    if opaque_contents(model) is not None:
        raise NormfoldError(
            f"The graph of {path} cannot be read back, so it can only be run, timed, inspected, or "
            "given to verify as the candidate. Use the model that it was converted from."
        )
