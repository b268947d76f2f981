"""A norm of a graph, with the neuron after it, run by our kernels over the whole batch."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.neuron_matching import match_neuron
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.graph.norms import read_epsilon
from normfold.runtime.graph.values import label, operands
from normfold.runtime.layer.kernels.protocol import Layout, Moments, Norm, kernels_for
from normfold.runtime.training.executor import Call
from normfold.runtime.training.tape import Grads, Tape, shape

Chooser = Callable[["FusedNorm", Array], Moments | None]
"""The statistics by which to normalise an input; None for its own, with gradients through them."""


def live(norm: "FusedNorm", x: Array) -> None:
    return None


def stored(norm: "FusedNorm", x: Array) -> Moments:
    return Moments(norm.kernels.vector(norm.mean), norm.kernels.vector(norm.variance))


class FusedNorm:
    """Takes the place of the neuron in the graph. Its vectors are views of the arrays given."""

    def __init__(
        self,
        node: ir.Node,
        chunks: int,
        parameters: Mapping[str, Array],
        gradients: Mapping[str, Array],
    ) -> None:
        x, *vectors = operands(node)
        names = [str(value.name) for value in vectors]
        self.name, self.epsilon = label(node), read_epsilon(node)
        self.gamma, self.beta, self.mean, self.variance = (parameters[name] for name in names)
        self._gradients = [gradients[name] for name in names[:2]]
        self.layout = Layout(chunks * shape(x)[0], self.gamma.size, math.prod(shape(x)[2:]))
        self.kernels = kernels_for("cpu")
        self.choose: Chooser = stored
        self._neuron = Neuron("none")
        if (match := match_neuron(node.outputs[0])) is not None:
            self._neuron = match.neuron
            match.output.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)

    def forward(self, x: Array, y: Array | None = None) -> None:
        """Afterwards `moments` are the statistics that were used."""
        x = x.reshape(self.layout)
        given = self.choose(self, x)
        if y is None:
            return
        vector, (a, b, c) = self.kernels.vector, self._neuron.coefficients()
        slopes = vector(np.full(self.layout.channels, a))
        norm = Norm(vector(self.gamma), vector(self.beta), self.epsilon, self._neuron, slopes, b, c)
        self._norm, self._live = norm, given is None
        if given is None:
            self.moments = self.kernels.forward(x, y.reshape(x.shape), self.layout, norm)
        else:
            self.moments = given
            self.kernels.normalise(x, y.reshape(x.shape), self.layout, norm, given)

    def rule(self, calls: dict[ir.Node, Call], t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
        """Adds a node that stands for a call, which writes gamma's and beta's gradients itself."""
        dx = t.op("NormGradient", node.inputs[0], dy)
        calls[t.nodes[-1]] = Call(self._backward)
        return dx, None, None

    def _backward(self, x: Array, dy: Array, dx: Array | None = None) -> None:
        layout = self.layout
        tensors = x.reshape(layout), dy.reshape(layout), None if dx is None else dx.reshape(layout)
        sums = self.kernels.backward(
            *tensors, layout, self._norm, self.moments, training=self._live, add=False
        )
        self._gradients[0][...], self._gradients[1][...] = sums.gamma, sums.beta
