"""Layer, instance and group norms. They stay, but their gamma and beta absorb what follows."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Reals, Refusal, require_fit
from normfold.runtime.graph.edits import set_inputs
from normfold.runtime.graph.ops import SAMPLE_NORMS
from normfold.runtime.graph.values import add_constant, constant, label, operand

GAINS = SAMPLE_NORMS - {"RMSNormalization"}  # Which has no beta.


@dataclass(frozen=True)
class Gain:
    node: ir.Node
    gamma: Reals
    beta: Reals
    dtype: ir.DataType

    def followed_by(self, after: Affine) -> "Gain":
        """γ′ = s γ,  β′ = s β + t"""
        last = self.node.op_type == "LayerNormalization"
        scale, shift = after.along(after.rank - 1 if last else 1, len(self.gamma))
        gain = replace(self, gamma=scale * self.gamma, beta=scale * self.beta + shift)
        require_fit(self.dtype, gain.gamma, gain.beta)
        return gain

    def write(self) -> None:
        node = self.node
        assert node.graph is not None
        gamma = add_constant(node.graph, f"{label(node)}.gamma", self.gamma, self.dtype)
        beta = add_constant(node.graph, f"{label(node)}.beta", self.beta, self.dtype)
        set_inputs(node, [node.inputs[0], gamma, beta])


def read_gain(node: ir.Node) -> Gain:
    gamma, given = constant(node.inputs[1]), operand(node, 2)
    beta = np.zeros_like(gamma, float) if given is None else constant(given)
    if gamma is None or beta is None or gamma.ndim != 1 or beta.shape != gamma.shape:
        raise Refusal(f"the {node.op_type} has no constant gamma and beta for each channel")
    dtype = ir.DataType.from_numpy(gamma.dtype)
    return Gain(node, gamma.astype(np.float64), beta.astype(np.float64), dtype)
