"""Stored noise in place of random draws, so that two runs of a model can be compared."""

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.edits import make_names_unique, supersede
from normfold.runtime.graph.values import label, op

_NOISE = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PERIOD = 4099  # A prime, so that the rows of a larger tensor do not repeat each other.


def noise_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph.all_nodes() if op(node) in _NOISE]


def fix_noise(model: ir.Model) -> None:
    for seed, node in enumerate(noise_nodes(model.graph)):
        assert isinstance(node.graph, ir.Graph)
        b, y = Builder(node.graph, label(node), node, inferring=True), node.outputs[0]
        if node.inputs:
            shape = b.op("Shape", node.inputs[0])
        else:
            shape = b.constant(np.array(node.attributes.get_ints("shape"), np.int64))
        zero, one, period = (np.array(n, np.int64) for n in (0, 1, _PERIOD))
        places = b.op("Range", zero, b.op("ReduceProd", shape, keepdims=0), one)
        numbers = b.op("Gather", _draw(node, seed), b.op("Mod", places, period))
        supersede(y, b.op("Reshape", numbers, shape, allowzero=1, like=y))
    make_names_unique(model)


def _draw(node: ir.Node, seed: int) -> Array:
    rng, setting = np.random.default_rng(seed), node.attributes.get_float
    if node.op_type.startswith("RandomNormal"):
        return rng.normal(setting("mean", 0.0), setting("scale", 1.0), _PERIOD).astype(np.float32)
    return rng.uniform(setting("low", 0.0), setting("high", 1.0), _PERIOD).astype(np.float32)
