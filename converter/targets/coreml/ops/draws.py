"""Random draws. They are made in float32, and are not those of any other runtime for a seed."""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Var, mb
from normfold.runtime.graph import values


def normal(node: ir.Node, like: Var = None) -> Var:
    mean, deviation = (
        node.attributes.get_float("mean", 0.0),
        node.attributes.get_float("scale", 1.0),
    )
    y = mb.random_normal(shape=_shape(node, like), mean=mean, stddev=deviation, seed=_seed(node))
    return _as_result(node, y)


def uniform(node: ir.Node, like: Var = None) -> Var:
    low, high = node.attributes.get_float("low", 0.0), node.attributes.get_float("high", 1.0)
    y = mb.random_uniform(shape=_shape(node, like), low=low, high=high, seed=_seed(node))
    return _as_result(node, y)


def bernoulli(node: ir.Node, chance: Var) -> Var:
    """MIL's own takes only one constant chance."""
    drawn = mb.random_uniform(shape=_shape(node, chance), low=0.0, high=1.0, seed=_seed(node))
    return _as_result(node, mb.less(x=drawn, y=mil.cast(chance, np.float32)))


def multinomial(node: ir.Node, logits: Var) -> Var:
    """The classes come back in the type of the logits, and float16 cannot count beyond 2,048."""
    size, wide = node.attributes.get_int("sample_size", 1), mil.cast(logits, np.float32)
    return mil.cast(mb.random_categorical(x=wide, size=size, seed=_seed(node)), np.int32)


def _shape(node: ir.Node, like: Var) -> Var:
    shape = node.attributes["shape"].as_ints() if like is None else sizes.sizes(like)
    return sizes.vector(shape or [1])


def _seed(node: ir.Node) -> int:
    seed = node.attributes.get_float("seed")
    return -1 if seed is None else int(seed) % 2**31


def _as_result(node: ir.Node, y: Var) -> Var:
    result = node.outputs[0]
    y = mil.cast(y, mil.held_as((result.dtype or ir.DataType.FLOAT).numpy()))
    return sizes.reshape(y, []) if values.rank(result) == 0 else y
