"""Packing weights that use few codes, as `runtime/formats/onnx/palettes.py` describes."""

import numpy as np
import onnx_ir as ir

from normfold.runtime.formats.coreml.blob import pack_bits
from normfold.runtime.formats.onnx.palettes import unpacking_steps
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.edits import make_names_unique, supersede
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.palettes import find_palette, wants_palettes
from normfold.runtime.graph.quantised import Quantised, read_quantised
from normfold.runtime.graph.values import maker, op


def with_palettes(model: ir.Model) -> ir.Model:
    """The model itself, unless it wants palettes."""
    if not wants_palettes(model.graph):
        return model
    model = model.clone()
    for number, node in enumerate(list(model.graph.all_nodes())):
        weights = read_quantised(node.outputs[0]) if node.outputs else None
        if weights is None or _is_for_integers(weights):
            continue
        assert isinstance(node.graph, ir.Graph)
        b, result = Builder(node.graph, f"p{number}", node), node.outputs[0]
        real = weights.scale.dtype if result.dtype is None else result.dtype.numpy()
        if (palette := find_palette(weights)) is not None:
            stream = pack_bits(palette.indices, palette.bits)
            stream = np.pad(stream, (0, -len(stream) % 3)).reshape(-1, 3)
            x = b.op("Cast", stream, to=ir.DataType.INT32)
            for kind, operands in unpacking_steps(palette.bits, palette.indices.shape):
                x = b.op(kind, x, *operands)
            x = b.op("Gather", palette.entries.astype(real), x)
        elif weights.codes.dtype == np.int8 and weights.codes.ndim and not weights.zero.any():
            x = b.op("Cast", node.inputs[0], to=ir.DataType.from_numpy(real))
        else:
            continue
        supersede(result, b.op("Mul", x, weights.spread(weights.scale).astype(real), like=result))
    make_names_unique(model)
    return model


def _is_for_integers(weights: Quantised) -> bool:
    """Whether a layer reads them whose input is rounded too."""
    layers = map(read_linear, weights.node.outputs[0].consumers())
    return any(layer and op(maker(layer.x)) == "DequantizeLinear" for layer in layers)
