"""Taking out what exporters record of the machine and the code that a model came from."""

import onnx_ir as ir

from normfold.runtime.graph.interface import FORMER_KEY
from normfold.runtime.graph.walk import values_of


def strip_export_traces(model: ir.Model) -> None:
    """Stack traces hold local paths and lines of source, and a shipped file is public.

    PyTorch's exporters leave them in each node's doc string, or in metadata under `pkg.`.
    """
    _strip(model.metadata_props)
    for graph in model.graphs():
        _strip(graph.metadata_props)
        for value in values_of(graph):
            _strip(value.metadata_props)
        for node in graph:
            node.doc_string = None
            _strip(node.metadata_props)


def _strip(metadata: dict[str, str]) -> None:
    for key in list(metadata):
        if key.startswith("pkg.") or key in ("namespace", FORMER_KEY) or "stack_trace" in key:
            del metadata[key]
