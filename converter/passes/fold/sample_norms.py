"""Layer, instance and group norms. They stay, but their gamma and beta absorb what follows."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Reals, Refusal, require_fit
from normfold.runtime.graph.edits import set_inputs
from normfold.runtime.graph.ops import SAMPLE_NORMS
from normfold.runtime.graph.values import add_constant, constant, label, operand

GAMMA_BETA_NORMS = SAMPLE_NORMS - {"RMSNormalization"}  # That one has no beta.


@dataclass(frozen=True)
class SampleNorm:
    node: ir.Node
    gamma: Reals
    beta: Reals
    dtype: ir.DataType

    def followed_by(self, after: Affine) -> "SampleNorm":
        """γ′ = s γ,  β′ = s β + t"""
        axis = -1 if self.node.op_type == "LayerNormalization" else 1
        scale, shift = after.along(axis, len(self.gamma))
        norm = replace(self, gamma=scale * self.gamma, beta=scale * self.beta + shift)
        require_fit(self.dtype, norm.gamma, norm.beta)
        return norm

    def write(self) -> None:
        node = self.node
        assert node.graph is not None
        gamma = add_constant(node.graph, f"{label(node)}.gamma", self.gamma, self.dtype)
        beta = add_constant(node.graph, f"{label(node)}.beta", self.beta, self.dtype)
        set_inputs(node, [node.inputs[0], gamma, beta])


def read_sample_norm(node: ir.Node) -> SampleNorm:
    gamma, given = constant(node.inputs[1]), operand(node, 2)
    beta = np.zeros_like(gamma, float) if given is None else constant(given)
    if gamma is None or beta is None or gamma.ndim != 1 or beta.shape != gamma.shape:
        raise Refusal(f"the {node.op_type} has no constant gamma and beta for each channel")
    dtype = ir.DataType.from_numpy(gamma.dtype)
    return SampleNorm(node, gamma.astype(np.float64), beta.astype(np.float64), dtype)
