"""How large a model's tensors get, judged by the statistics of its norms."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.graphs import constant
from normfold.runtime.interface import Array


@dataclass(frozen=True)
class Moments:
    """The mean and standard deviation of each channel of a tensor."""

    mean: Array
    deviation: Array


Statistics = dict[str, Moments]


def norm_statistics(model: ir.Model) -> Statistics:
    """What the norms know of their inputs and outputs, by tensor name. Folding erases it."""
    statistics: Statistics = {}
    for node in model.graph.all_nodes():
        if node.op_type != "BatchNormalization" or node.domain:
            continue
        x, y = node.inputs[0], node.outputs[0]
        arrays = [a.astype(np.float64) for a in map(constant, node.inputs[1:]) if a is not None]
        if len(arrays) < 4 or len({a.shape for a in arrays}) > 1:
            continue
        assert x is not None and x.name is not None and y.name is not None
        gamma, beta, mean, variance = arrays
        with np.errstate(all="ignore"):  # Folding refuses faulty parameters, with a message.
            share = variance / (variance + node.attributes.get_float("epsilon", 1e-5))
            statistics[x.name] = Moments(mean, np.sqrt(variance))
            statistics[y.name] = Moments(beta, np.abs(gamma) * np.sqrt(share))
    return statistics
