"""The kernel protocol's arithmetic as launches, which are the same for WGSL and CUDA."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from normfold.runtime.layer.kernels.gpu.arrays import DeviceArray
from normfold.runtime.layer.kernels.gpu.memory import FLOAT32, GpuMemory, Operands, Variant
from normfold.runtime.layer.kernels.gpu.plan import (
    THREADS,
    LaunchPiece,
    TilePlan,
    divide_up,
    plan_tiles,
)
from normfold.runtime.layer.kernels.optimizers import Adam, Optimizer
from normfold.runtime.layer.kernels.protocol import (
    Averaging,
    Layout,
    Moments,
    Norm,
    Parameters,
    Sums,
)

_TILE_SCALARS = struct.Struct("<I4f")  # add, epsilon, b, c, count
_VECTOR_SCALARS = struct.Struct("<5I13f")  # The fields of `Arguments` in vectors.cu, in order.
_VECTOR_OPERANDS = 22
_VECTORS = Variant("vectors")
_NO_TENSORS = (None, None, None)
_NO_SUMS = (0, 0, 0)
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class GpuKernels(GpuMemory):
    """`pack_widths` gives, by the size of a type, how many values the widest load fetches."""

    pack_widths: dict[int, int]

    def statistics(self, x: DeviceArray, layout: Layout) -> Moments:
        operands = (x, None, None)
        return self._reduce_moments(operands, layout, self._plan(operands, layout, reducing=True))

    def normalise(
        self, x: DeviceArray, y: DeviceArray, layout: Layout, norm: Norm, by: Moments
    ) -> None:
        operands = (x, None, y)
        plan = self._plan(operands, layout, reducing=False)
        self._tiles("normalise", plan, operands, norm, by)

    def forward(self, x: DeviceArray, y: DeviceArray, layout: Layout, norm: Norm) -> Moments:
        operands = (x, None, y)
        plan = self._plan(operands, layout, reducing=True)
        if plan.chunks == 1:
            batch = Moments(*self._results(2, layout.channels))
            self._tiles("forward", plan, operands, norm, batch)
        else:
            batch = self._reduce_moments((x, None, None), layout, plan)
            self._tiles("normalise", plan, operands, norm, batch)
        return batch

    def backward(
        self,
        x: DeviceArray,
        dy: DeviceArray,
        dx: DeviceArray | None,
        layout: Layout,
        norm: Norm,
        by: Moments,
        *,
        training: bool,
        add: bool,
    ) -> Sums:
        operands, count = (x, dy, dx), layout.per_channel
        plan = self._plan(operands, layout, reducing=True)
        sums = Sums(*self._results(3 if norm.neuron.name == "prelu" else 2, layout.channels))
        if dx is not None and training and plan.chunks == 1:
            self._tiles("backward", plan, operands, norm, by, sums, count=count, add=add)
            return sums
        partials = self._partials(plan, layout)
        # With fixed statistics dx does not depend on the sums, so one pass gives both.
        kernel = "gradient_sums" if training or dx is None else "backward_fixed"
        self._tiles(kernel, plan, operands, norm, by, sums, partials, add=add)
        if partials is not None:
            self._merge("merge_sums", plan, (0, 0, *_sum_addresses(sums)), partials)
        if dx is not None and training:
            self._tiles("input_gradient", plan, operands, norm, by, sums, count=count, add=add)
        return sums

    def backward_pooled(
        self,
        x: DeviceArray,
        dy: DeviceArray,
        dx: DeviceArray,
        layout: Layout,
        norm: Norm,
        by: Moments,
        sums: Sums,
        count: int,
        *,
        add: bool,
    ) -> None:
        operands = (x, dy, dx)
        plan = self._plan(operands, layout, reducing=False)
        self._tiles("input_gradient", plan, operands, norm, by, sums, count=count, add=add)

    def merge(self, first: Moments, second: Moments, share: float) -> Moments:
        both = Moments(*self._results(2, first.mean.shape[0]))
        self._vectors("pool", [*first, *second, *both], shares=(1 - share, share, 1.0))
        return both

    def add(self, first: DeviceArray, second: DeviceArray) -> DeviceArray:
        (total,) = self._results(1, first.shape[0])
        self._vectors("add", [first, second, total])
        return total

    def update(
        self,
        old: Parameters,
        batch: Moments | None,
        averaging: Averaging,
        sums: Sums | None,
        optimizer: Optimizer,
    ) -> Parameters:
        new = Parameters._make(self._own_vector(vector.shape[0]) for vector in old)
        adam = isinstance(optimizer, Adam)
        self._vectors(
            "update",
            [*old, *new, *(batch or (None, None)), *(sums or (None, None))[:2]],
            switches=(batch is not None, sums is not None, averaging.debiased, adam),
            shares=(averaging.keep, 1 - averaging.keep, averaging.correction),
            settings=_settings(optimizer),
        )
        return new

    def _results(self, count: int, channels: int) -> list[DeviceArray]:
        """Unset vectors that the caller may be handed."""
        return [self._own_vector(channels) for _ in range(count)]

    def _partials(self, plan: TilePlan, layout: Layout) -> DeviceArray | None:
        return None if plan.chunks == 1 else self._own_vector(3 * layout.channels * plan.chunks)

    def _plan(self, operands: Operands, layout: Layout, reducing: bool) -> TilePlan:
        x, dy, out = operands
        assert x is not None
        itemsize = x.dtype.itemsize
        widest = self.pack_widths[itemsize]
        if (x.address | (dy or x).address | (out or x).address) % (widest * itemsize):
            widest = 1
        return plan_tiles(layout, itemsize, widest, self.window, reducing)

    def _reduce_moments(self, operands: Operands, layout: Layout, plan: TilePlan) -> Moments:
        batch, partials = Moments(*self._results(2, layout.channels)), self._partials(plan, layout)
        self._tiles("statistics", plan, operands, None, batch, None, partials)
        if partials is not None:
            results = (batch.mean.address, batch.variance.address, *_NO_SUMS)
            self._merge("merge_statistics", plan, results, partials)
        return batch

    def _tiles(
        self,
        kernel: str,
        plan: TilePlan,
        operands: Operands,
        norm: Norm | None,
        by: Moments,
        sums: Sums | None = None,
        partials: DeviceArray | None = None,
        *,
        count: int = 0,
        add: bool = False,
    ) -> None:
        if norm is None:
            neuron, parameters, scalars = "none", (0, 0, 0), bytes(_TILE_SCALARS.size)
        else:
            neuron = norm.neuron.name
            parameters = (norm.gamma.address, norm.beta.address, norm.a.address)
            # GPUs flush subnormal numbers, which would turn a tiny epsilon into none.
            epsilon = norm.epsilon and max(norm.epsilon, _TINY)
            scalars = _pack(_TILE_SCALARS, add, epsilon, norm.b, norm.c, count)
        vectors = (
            *parameters,
            by.mean.address,
            by.variance.address,
            *(_NO_SUMS if sums is None else _sum_addresses(sums)),
            0 if partials is None else partials.address,
        )
        assert operands[0] is not None
        program = Variant("tiles", operands[0].dtype, plan.width, plan.grouped, neuron)
        for piece in plan.pieces:
            self._launch(program, kernel, piece, operands, vectors, scalars)

    def _merge(
        self, kernel: str, plan: TilePlan, results: Sequence[int], parts: DeviceArray
    ) -> None:
        vectors, scalars = (0, 0, 0, *results, parts.address), bytes(_TILE_SCALARS.size)
        self._launch(Variant("tiles", FLOAT32), kernel, plan.merge, _NO_TENSORS, vectors, scalars)

    def _vectors(
        self,
        kernel: str,
        vectors: Sequence[Any],
        switches: Sequence[bool] = (False,) * 4,
        shares: Sequence[float] = (0.0,) * 3,
        settings: Sequence[float] = (0.0,) * 10,
    ) -> None:
        channels = vectors[0].shape[0]
        addresses = [0 if vector is None else vector.address for vector in vectors]
        addresses += [0] * (_VECTOR_OPERANDS - len(vectors))
        scalars = _pack(_VECTOR_SCALARS, channels, *switches, *shares, *settings)
        # One block updates all channels, since one bad channel must stop the others.
        blocks = 1 if kernel == "update" else divide_up(channels, THREADS)
        self._launch(
            _VECTORS, kernel, LaunchPiece(0, 0, blocks, b""), _NO_TENSORS, addresses, scalars
        )


def _sum_addresses(sums: Sums) -> tuple[int, int, int]:
    return sums.gamma.address, sums.beta.address, 0 if sums.slope is None else sums.slope.address


def _pack(layout: struct.Struct, *values: float) -> bytes:
    try:
        return layout.pack(*values)
    except OverflowError:  # A setting beyond float32.
        return layout.pack(*(v if abs(v) <= _HUGE else v * math.inf for v in values))


def _settings(optimizer: Optimizer) -> list[float]:
    """Each decay comes with 1 - itself and its logarithm, which float32 would get badly wrong."""
    if isinstance(optimizer, Adam):
        decays, epsilon = (optimizer.beta1, optimizer.beta2), optimizer.epsilon
    else:
        decays, epsilon = (optimizer.momentum, 0.0), 0.0
    return [
        optimizer.learning_rate,
        optimizer.weight_decay,
        optimizer.gradient_clipping,
        epsilon and max(epsilon, _TINY),
        *(value for d in decays for value in (d, 1 - d, math.log(max(d, _TINY)))),
    ]
