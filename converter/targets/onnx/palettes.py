"""Packing weights that use few codes, as `runtime/formats/onnx/palettes.py` describes."""

import numpy as np
import onnx_ir as ir

from normfold.runtime.formats.coreml.blob import pack_bits
from normfold.runtime.formats.onnx.palettes import unpacking_steps
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.edits import make_names_unique, supersede
from normfold.runtime.graph.palettes import find_palette, wants_palettes
from normfold.runtime.graph.quantised import read_quantised


def with_palettes(model: ir.Model) -> ir.Model:
    """The model itself, unless it wants palettes."""
    if not wants_palettes(model.graph):
        return model
    model = model.clone()
    for number, node in enumerate(list(model.graph.all_nodes())):
        weights = read_quantised(node.outputs[0]) if node.outputs else None
        if weights is None or (palette := find_palette(weights)) is None:
            continue
        assert isinstance(node.graph, ir.Graph)
        b, stream = (
            Builder(node.graph, f"p{number}", node),
            pack_bits(palette.indices, palette.bits),
        )
        x = b.op("Cast", np.pad(stream, (0, -len(stream) % 3)).reshape(-1, 3), to=ir.DataType.INT32)
        for kind, operands in unpacking_steps(palette.bits, palette.indices.shape):
            x = b.op(kind, x, *operands)
        result = node.outputs[0]
        real = weights.scale.dtype if result.dtype is None else result.dtype.numpy()
        x = b.op("Gather", palette.entries.astype(real), x)
        supersede(result, b.op("Mul", x, weights.spread(weights.scale).astype(real), like=result))
    make_names_unique(model)
    return model
