"""Choosing the convolutions and pools that our kernels run, and tying them to their weights.

ONNX Runtime works a chunk at a time. For a large weight that changes, it would repack the weight,
and write out a whole gradient, for each chunk.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import attribute, constant, fixed_shape, op, operands
from normfold.runtime.training.convolution.direct import Direct
from normfold.runtime.training.convolution.kernels import panel_width
from normfold.runtime.training.convolution.max_pool import FusedPool, suits
from normfold.runtime.training.convolution.winograd import Winograd, is_faster
from normfold.runtime.training.convolution.workshop import Result, Workshop
from normfold.runtime.training.executor import Call
from normfold.runtime.training.rules import windows
from normfold.runtime.training.tape import Grads, Tape, shape

LEAST_PRODUCTS = 1 << 27
"""In a batch. Fewer do not repay the hand-over."""

LEAST_TERMS = 128
"""In each sum. With fewer, the copies cost as much as the products."""


class FusedConv:
    """Its weights, and their `gradient` if they are trained, are views of the arrays given."""

    def __init__(
        self,
        node: ir.Node,
        chunks: int,
        shop: Workshop,
        weights: list[Array],
        gradient: Array | None,
    ) -> None:
        x, (w, *bias) = operands(node)[0], weights
        window = windows.read_geometry(node, x, node.outputs[0], w.shape[2:])
        samples, (filters, channels) = chunks * shape(x)[0], w.shape[:2]
        self._w, self._bias = w.reshape(filters, channels, -1), next(iter(bias), None)
        self._gradient, self._shop = gradient, shop
        self._sizes = window, samples, filters, channels

    def _method(self, result: Result) -> Direct | Winograd:
        method = Winograd if is_faster(self._shop, *self._sizes, result) else Direct
        return method(self._shop, *self._sizes)

    def forward(self) -> Call:
        method, w, bias = self._method("y"), self._w, self._bias
        return self._shop.call(method.needs("y"), lambda x, y: method.forward(x, w, bias, y))

    def _input_gradient(self) -> Call:
        method, w = self._method("dx"), self._w
        return self._shop.call(method.needs("dx"), lambda dy, dx: method.input_gradient(dy, w, dx))

    def _weight_gradient(self, dw: Array) -> Call:
        method = self._method("dw")
        return self._shop.call(method.needs("dw"), partial(method.weight_gradient, dw=dw))

    def rule(self, calls: dict[ir.Node, Call], t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
        """Adds nodes that stand for its `calls`. That of the weight writes the gradient itself."""
        x = operands(node)[0]
        dx, _, db = windows.conv(t, node, dy)
        if self._gradient is not None:
            t.op("WeightGradient", x, dy)
            calls[t.nodes[-1]] = self._weight_gradient(self._gradient)
        if t.wants(x) and _fills_panels(shape(x)[1], self._shop.width):
            dx = t.op("InputGradient", dy)
            calls[t.nodes[-1]] = self._input_gradient()
        return dx, None, db


def _fills_panels(channels: int, width: int) -> bool:
    return 4 * channels >= 3 * width * -(-channels // width)


def fuse_convolutions(
    nodes: Iterable[ir.Node],
    chunks: int,
    shared: Mapping[ir.Value, Array],
    gradients: Mapping[str, Array],
) -> dict[ir.Node, FusedConv | FusedPool]:
    if (width := panel_width()) is None:
        return {}
    shop, fused = Workshop(width), dict[ir.Node, FusedConv | FusedPool]()
    for node in nodes:
        if any(x is None or x in shared or x.const_value for x in node.inputs[:1]):
            continue
        if op(node) == "MaxPool" and suits(node, chunks):
            fused[node] = FusedPool(node, shop)
        if op(node) != "Conv" or attribute(node, "group", 1) != 1:
            continue
        _, *values = operands(node)
        given = [shared[v] if v in shared else constant(v) for v in values]
        weights = [np.require(w, np.float32, ("C", "A")) for w in given if w is not None]
        sizes, gradient = fixed_shape(node.outputs[0]), gradients.get(str(values[0].name))
        tied = gradient is not None and len(values[0].uses()) > 1
        if len(weights) < len(values) or sizes is None or tied:
            continue
        terms = math.prod(weights[0].shape[1:])
        large = terms >= LEAST_TERMS and chunks * math.prod(sizes) * terms >= LEAST_PRODUCTS
        if large and _fills_panels(sizes[1], width):
            fused[node] = FusedConv(node, chunks, shop, weights, gradient)
    return fused
