"""The CPU kernels: the layer's calls as jobs for the compiled stages and their threads."""

import functools
import math
from typing import Literal

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer.kernels.cpu import stages
from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.layer.kernels.cpu.job import (
    OPERANDS,
    PROGRAM,
    SUM_ROWS,
    Specialty,
    scratch_size,
)
from normfold.runtime.layer.kernels.cpu.plan import plan
from normfold.runtime.layer.kernels.cpu.threads import Helpers, thread_count
from normfold.runtime.layer.kernels.cpu.tracing import processor
from normfold.runtime.layer.kernels.host import HostKernels
from normfold.runtime.layer.kernels.protocol import Kernels, Layout, Moments, Norm, Sums

_BYTES_A_THREAD = 256 << 10
_STREAM_BYTES = 16 << 20
_NO_NORM = Norm(None, None, 0.0, Neuron(), None, 0.0, 0.0)

_Purpose = Literal["forward", "backward", "training backward"]


class CpuKernels(HostKernels):
    def __init__(self) -> None:
        self._helpers = Helpers(thread_count() - 1)
        triple, _, features = processor()
        if triple.startswith("x86") and "+f16c" not in features:
            self.dtypes = tuple(dtype for dtype in self.dtypes if dtype != np.float16)

    def statistics(self, x: Array, layout: Layout) -> Moments:
        batch = Moments(np.empty(layout.channels), np.empty(layout.channels))
        self._run("forward", True, layout, x, x, None, None, batch)
        return batch

    def normalise(self, x: Array, y: Array, layout: Layout, norm: Norm, by: Moments) -> None:
        self._run("forward", False, layout, x, x, y, norm, by)

    def forward(self, x: Array, y: Array, layout: Layout, norm: Norm) -> Moments:
        batch = Moments(np.empty(layout.channels), np.empty(layout.channels))
        self._run("forward", True, layout, x, x, y, norm, batch)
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
        slope = np.empty(layout.channels) if norm.neuron.name == "prelu" else None
        sums = Sums(np.empty(layout.channels), np.empty(layout.channels), slope)
        purpose: _Purpose = "training backward" if training else "backward"
        self._run(purpose, True, layout, x, dy, dx, norm, by, sums, layout.per_channel, add)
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
        self._run("training backward", False, layout, x, dy, dx, norm, by, sums, count, add)

    def _run(
        self,
        purpose: _Purpose,
        reduces: bool,
        layout: Layout,
        x: Array,
        dy: Array,
        out: Array | None,
        norm: Norm | None,
        by: Moments,
        sums: Sums | None = None,
        count: int = 0,
        add: bool = False,
    ) -> None:
        """The machine code trusts that tensors and vectors are as `HostKernels` makes them."""
        writes, stream = out is not None, False
        if out is None:
            out = x
        elif x.nbytes >= _STREAM_BYTES and not add:
            # Lines that were just read are in the cache, and best overwritten there.
            stream = self.overlap(out, x) == self.overlap(out, dy) == "none"
        mean, variance = by
        gamma, beta, epsilon, neuron, a, b, c = norm or _NO_NORM
        assert x.flags.c_contiguous and dy.flags.c_contiguous and out.flags.c_contiguous
        assert x.nbytes == dy.nbytes == out.nbytes
        assert mean.nbytes == variance.nbytes == 8 * layout.channels
        assert norm is None or gamma.nbytes == beta.nbytes == a.nbytes == mean.nbytes
        program, parts, room, helpers = _program(
            purpose, reduces, writes, layout, x.itemsize, neuron.name, not neuron.a, add, stream
        )
        dgamma, dbeta, dslope = sums or (None, None, None)
        partial = np.empty(parts) if parts else None
        operands = OPERANDS.pack(
            id(x), id(dy), id(out), id(gamma), id(beta), id(a), id(mean), id(variance),
            id(dgamma), id(dbeta), id(dslope), id(partial), count, epsilon, b, c,
        )  # fmt: skip
        self._helpers.run(program + operands, room, helpers)


@functools.lru_cache(maxsize=1024)
def _program(
    purpose: _Purpose,
    reduces: bool,
    writes: bool,
    layout: Layout,
    itemsize: int,
    neuron: str,
    flat: bool,
    add: bool,
    stream: bool,
) -> tuple[bytes, int, int, int]:
    """The plan packed with its stages; the sizes of `partial` and of scratch; helpers to use."""
    forward, training = purpose == "forward", purpose == "training backward"
    tensors = 1 if forward else 2
    two_passes = reduces and writes and (forward or training)
    cut = plan(layout, itemsize, tensors, reduces, two_passes)
    kind = Specialty(itemsize, cut.planes, neuron, flat)
    reduce = merge = write = 0
    if reduces:
        reduce = stages.moments(Specialty(itemsize, cut.planes)) if forward else stages.sums(kind)
    if reduces and cut.pieces > 1:
        merge = stages.merged_moments() if forward else stages.merged_sums(neuron == "prelu")
    if writes:
        aligned = cut.planes or cut.period > 0 or cut.channels * cut.inner % LANES == 0
        kind = kind._replace(training=training, add=add, stream=stream and aligned)
        write = stages.normalise(kind) if forward else stages.gradient(kind)
    threads = min(cut.tasks, math.prod(layout) * itemsize * tensors // _BYTES_A_THREAD)
    program = PROGRAM.pack(*cut, reduce, merge, write)
    parts = SUM_ROWS * cut.pieces * cut.channels if merge else 0
    return program, parts, scratch_size(cut.pitch), max(threads - 1, 0)


def open_kernels() -> Kernels:
    return CpuKernels()
