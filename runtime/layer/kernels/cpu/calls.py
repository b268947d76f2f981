"""The CPU kernels: the layer's calls as tasks for the compiled code and its threads."""

import functools
import time
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.cpu.channels import DGAMMA, MEAN, PIECES, SLOPE
from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.layer.kernels.cpu.lanes import NEURON_CODES
from normfold.runtime.layer.kernels.cpu.plan import TaskPlan, plan
from normfold.runtime.layer.kernels.cpu.sweeps import SUM_ROWS
from normfold.runtime.layer.kernels.cpu.tasks import (
    ADD,
    BACKWARD,
    REDUCE,
    STREAM,
    TRAINING,
    WRITE,
    compiled,
)
from normfold.runtime.layer.kernels.cpu.threads import Helpers
from normfold.runtime.layer.kernels.host import HostKernels
from normfold.runtime.layer.kernels.protocol import Kernels, Layout, Moments, Norm, Sums

_BYTES_A_THREAD = 512 << 10
_STREAM_BYTES = 16 << 20
_PATIENCE = 1_000_000

# The type in memory, where Numba has no float16, and the type of the arithmetic.
_TYPES: dict[np.dtype[Any], tuple[np.dtype[Any], np.dtype[Any]]] = {
    np.dtype(np.float16): (np.dtype(np.uint16), np.dtype(np.float32)),
    np.dtype(np.float32): (np.dtype(np.float32), np.dtype(np.float32)),
    np.dtype(np.float64): (np.dtype(np.float64), np.dtype(np.float64)),
}
_AS_RECTIFIER = ("none", "relu", "prelu")


class CpuKernels(HostKernels):
    def __init__(self) -> None:
        self.threads: int = numba.config.NUMBA_NUM_THREADS
        self._helpers = Helpers()
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            self.dtypes = tuple(dtype for dtype in self.dtypes if dtype != np.float16)

    def statistics(self, x: Array, layout: Layout) -> Moments:
        cut = plan(layout, x.itemsize, False)
        facts = _facts(cut, None, None)
        self._run(REDUCE, cut, facts, None, x)
        return _moments(cut, facts)

    def normalise(self, x: Array, y: Array, layout: Layout, norm: Norm, by: Moments) -> None:
        cut = plan(layout, x.itemsize, False)
        self._run(WRITE, cut, _facts(cut, norm, by, reduces=False), norm, x, out=y)

    def forward(self, x: Array, y: Array, layout: Layout, norm: Norm) -> Moments:
        cut = plan(layout, x.itemsize, True)
        facts = _facts(cut, norm, None)
        self._run(REDUCE | WRITE if cut.pieces == 1 else REDUCE, cut, facts, norm, x, out=y)
        batch = _moments(cut, facts)
        if cut.pieces > 1:
            self.normalise(x, y, layout, norm, batch)
        return batch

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
        needs_sums = training and dx is not None
        cut = plan(layout, 2 * x.itemsize, needs_sums)
        later = needs_sums and cut.pieces > 1
        flags = BACKWARD | REDUCE | TRAINING * training | ADD * add
        facts = _facts(cut, norm, by)
        self._run(flags if dx is None or later else flags | WRITE, cut, facts, norm, x, dy, dx)
        if cut.pieces == 1:
            totals = facts[DGAMMA:PIECES, : cut.channels].copy()
        else:
            with np.errstate(all="ignore"):
                totals = _by_piece(cut, facts).sum(0)
        sums = Sums(totals[0], totals[1], totals[2] if norm.neuron.name == "prelu" else None)
        if later:
            assert dx is not None
            self.backward_pooled(x, dy, dx, layout, norm, by, sums, layout.per_channel, add=add)
        return sums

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
        cut = plan(layout, 2 * x.itemsize, False)
        facts = _facts(cut, norm, by, reduces=False)
        facts[DGAMMA : DGAMMA + 2, : cut.channels] = sums[:2]
        self._run(BACKWARD | WRITE | TRAINING | ADD * add, cut, facts, norm, x, dy, dx, count)

    def _run(
        self,
        flags: int,
        cut: TaskPlan,
        facts: Array,
        norm: Norm | None,
        x: Array,
        dy: Array | None = None,
        out: Array | None = None,
        count: int = 0,
    ) -> None:
        stored, working = _TYPES[x.dtype]
        dy = x if dy is None else dy
        if out is None:
            out = np.empty(1, x.dtype)
        elif x.nbytes >= _STREAM_BYTES and not flags & ADD:
            # Lines that were just read are in the cache, and best overwritten there.
            flags |= STREAM * (self.overlap(out, x) == self.overlap(out, dy) == "none")
        name, epsilon, b, c = (
            (norm.neuron.name, norm.epsilon, norm.b, norm.c) if norm else ("none", 0.0, 0, 0)
        )
        progress = np.zeros(2, np.int64)
        work = functools.partial(
            compiled(stored, working),
            *(tensor.reshape(-1).view(stored) for tensor in (x, dy, out)),
            facts,
            np.array([b, c], working),
            progress,
            tuple(cut),
            flags,
            NEURON_CODES["relu" if name in _AS_RECTIFIER else name],
            epsilon,
            count or cut.outer * cut.inner,
        )
        threads = min(self.threads, cut.tasks, x.nbytes // _BYTES_A_THREAD)
        if threads > 1:
            self._helpers.offer(functools.partial(work, 0), threads - 1)
        while not work(_PATIENCE):  # A helper lost its core in the middle of a task.
            time.sleep(1e-4)


def _facts(cut: TaskPlan, norm: Norm | None, by: Moments | None, reduces: bool = True) -> Array:
    rows = PIECES + (SUM_ROWS * cut.pieces if reduces and cut.pieces > 1 else 0)
    padded = np.zeros((rows, cut.channels + LANES))  # Whole vectors are read from any column.
    facts = padded[:, : cut.channels]
    if norm is not None:
        facts[0], facts[1] = norm.gamma, norm.beta
        facts[SLOPE] = 1.0 if norm.neuron.name == "none" else norm.a
    if by is not None:
        facts[MEAN], facts[MEAN + 1] = by
    return padded


def _by_piece(cut: TaskPlan, facts: Array) -> Array:
    return facts[PIECES:, : cut.channels].reshape(cut.pieces, SUM_ROWS, cut.channels)


@np.errstate(all="ignore")
def _moments(cut: TaskPlan, facts: Array) -> Moments:
    if cut.pieces == 1:
        return Moments(*facts[MEAN : MEAN + 2, : cut.channels].copy())
    means, variances, _ = _by_piece(cut, facts).transpose(1, 0, 2)
    shares = _shares(cut)
    # Averaging differences keeps the mean of a constant channel exact.
    mean = means[0] + (shares * (means - means[0])).sum(0)
    return Moments(mean, (shares * (variances + (means - mean) ** 2)).sum(0))


@functools.lru_cache(maxsize=64)
def _shares(cut: TaskPlan) -> Array:
    """The share of a channel's values in each piece, as a column."""
    rows, runs = (
        np.minimum(part, whole - np.arange(0, whole, part)) / whole
        for whole, part in ((cut.outer, cut.rows), (cut.inner, cut.run))
    )
    return np.outer(rows, runs).reshape(-1, 1)


def open_kernels() -> Kernels:
    return CpuKernels()
