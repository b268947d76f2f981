"""The definition of the layer, in plain float64 NumPy. For each channel, over its n values:

s = 1 / sqrt(variance + epsilon)    h = (x - mean) s    z = gamma h + beta    y = f(z)
g = dy f′(z)    dbeta = Σ g    dgamma = Σ g h
batch statistics:  dx = gamma s (g - dbeta / n - h dgamma / n)
fixed statistics:  dx = gamma s g
"""

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.graph.neurons import SLOPE_DERIVATIVE, evaluate
from normfold.runtime.layer.kernels.host import HostKernels
from normfold.runtime.layer.kernels.protocol import Kernels, Layout, Moments, Norm, Sums

_OTHER_AXES = (0, 2)


class ReferenceKernels(HostKernels):
    @np.errstate(all="ignore")
    def statistics(self, x: Array, layout: Layout) -> Moments:
        values = _wide(x, layout)
        return Moments(values.mean(_OTHER_AXES), values.var(_OTHER_AXES))

    @np.errstate(all="ignore")
    def normalise(self, x: Array, y: Array, layout: Layout, norm: Norm, by: Moments) -> None:
        _, _, z = _terms(x, layout, norm, by)
        y[...] = norm.neuron(z).reshape(y.shape)

    def forward(self, x: Array, y: Array, layout: Layout, norm: Norm) -> Moments:
        batch = self.statistics(x, layout)
        self.normalise(x, y, layout, norm, batch)
        return batch

    @np.errstate(all="ignore")
    def backward(
        self,
        x: Array,
        dy: Array,
        dx: Array | None,
        layout: Layout,
        norm: Norm,
        by: Moments,
        *,
        training: bool,
        add: bool,
    ) -> Sums:
        s, h, z = _terms(x, layout, norm, by)
        g = _wide(dy, layout) * norm.neuron.derivative(z)
        sums = Sums((g * h).sum(_OTHER_AXES), g.sum(_OTHER_AXES))
        if norm.neuron.name == "prelu":
            by_slope = _wide(dy, layout) * evaluate(SLOPE_DERIVATIVE, z, 0.0, 0.0, 0.0)
            sums = sums._replace(slope=by_slope.sum(_OTHER_AXES))
        if dx is not None and training:
            self.backward_pooled(x, dy, dx, layout, norm, by, sums, layout.per_channel, add=add)
        elif dx is not None:
            _store(dx, norm.gamma[:, None] * s * g, add)
        return sums

    @np.errstate(all="ignore")
    def backward_pooled(
        self,
        x: Array,
        dy: Array,
        dx: Array,
        layout: Layout,
        norm: Norm,
        by: Moments,
        sums: Sums,
        count: int,
        *,
        add: bool,
    ) -> None:
        s, h, z = _terms(x, layout, norm, by)
        g = _wide(dy, layout) * norm.neuron.derivative(z)
        through_statistics = (sums.beta[:, None] + h * sums.gamma[:, None]) / count
        _store(dx, norm.gamma[:, None] * s * (g - through_statistics), add)


def _wide(tensor: Array, layout: Layout) -> Array:
    return tensor.reshape(layout).astype(np.float64)


def _terms(x: Array, layout: Layout, norm: Norm, by: Moments) -> tuple[Array, Array, Array]:
    s = 1 / np.sqrt(by.variance[:, None] + norm.epsilon)
    h = (_wide(x, layout) - by.mean[:, None]) * s
    return s, h, norm.gamma[:, None] * h + norm.beta[:, None]


def _store(dx: Array, values: Array, add: bool) -> None:
    values = values.reshape(dx.shape)
    dx[...] = dx + values if add else values


def open_kernels() -> Kernels:
    return ReferenceKernels()
