"""A call as the machine code sees it: the record that Python packs, and a stage's view of it."""

import struct
from typing import NamedTuple

from normfold.runtime.layer.kernels.cpu.formulas import LANES, Traced
from normfold.runtime.layer.kernels.cpu.plan import TaskPlan
from normfold.runtime.layer.kernels.cpu.tracing import Address, Emitter, Whole

TERMS = ("centre", "scale", "shift", "a", "tilt", "offset")
SUM_ROWS = 3

_INTEGERS = (*TaskPlan._fields, "reduce", "merge", "write")
_ARRAYS = "x dy out gamma beta a mean variance dgamma dbeta dslope partial".split()
_FLOATS = ("count", "epsilon", "b", "c")
_FIELDS = (*_INTEGERS, *_ARRAYS, *_FLOATS, "scratch", "board", "helpers")

PROGRAM = struct.Struct(f"{len(_INTEGERS)}q")
"""The record's first part: the plan, and the machine code of each stage, or 0."""

OPERANDS = struct.Struct(f"{len(_ARRAYS)}Q{len(_FLOATS)}d")
"""Its second: the `id` of each array, then the numbers. `partial` takes the pieces' results, and
`count` is how many values the gradients of gamma and beta are sums of."""

CREW = struct.Struct("3Q")
"""Its last: the `id` of the caller's scratch memory and of the board, and the helpers wanted."""


def scratch_size(pitch: int) -> int:
    """In float64 values, for one thread: the sums, and the terms by channel and by column."""
    return (SUM_ROWS + 2 * len(TERMS)) * pitch + LANES


def array_data(code: Emitter, identity: Whole, size: int = 8) -> Address:
    """NumPy's `PyArray_DATA`, the first field after an object's header.

    Asking for it from Python would take a microsecond an array.
    """
    return code.address(code.address(identity + object.__basicsize__).integer(), size)


class Job:
    """The fields of a record by name."""

    def __init__(self, code: Emitter, record: Whole) -> None:
        self.code, self._record = code, code.address(record)

    def __getattr__(self, name: str) -> Whole:
        return (self._record + _FIELDS.index(name)).integer()

    def array(self, name: str, size: int = 8) -> Address:
        return array_data(self.code, getattr(self, name), size)

    def number(self, name: str) -> Traced:
        return (self._record + _FIELDS.index(name)).broadcast()

    def extent(self, piece: Whole) -> tuple[Whole, Whole, Whole]:
        """Where a piece starts in the first channel, its rows, and its run."""
        runs = (self.inner + self.run - 1) // self.run
        top, left = piece // runs * self.rows, piece % runs * self.run
        start = top * self.channels * self.inner + left
        return start, (self.outer - top).at_most(self.rows), (self.inner - left).at_most(self.run)


class Specialty(NamedTuple):
    """What a stage is compiled for. `itemsize` is that of the tensors; `flat` says that a is 0."""

    itemsize: int
    planes: bool
    neuron: str = "none"
    flat: bool = True
    training: bool = False
    add: bool = False
    stream: bool = False


class Tile:
    """A stage's view of its tile: `size` channels from the `first`, in one piece.

    Its values are `rows` rows of `width`, from index `start` and `stride` apart. Each channel has
    a `run` of them in a row. The tables have `span` columns in use.
    """

    ARGUMENTS = 5

    def __init__(self, kind: Specialty) -> None:
        self.kind, self.code = kind, (code := Emitter(self.ARGUMENTS))
        record, scratch, self.piece, self.first, self.ahead = code.arguments
        self.job = job = Job(code, record)
        self.size = (job.channels - self.first).at_most(job.tile)
        start, self.rows, self.run = job.extent(self.piece)
        self.start, self.stride = start + self.first * job.inner, job.channels * job.inner
        self.width = self.size * self.run
        self.span = code.choose(job.period > 0, job.period, self.width)
        self.working = max(kind.itemsize, 4)
        self.x, self.dy, self.out = (job.array(n, kind.itemsize) for n in ("x", "dy", "out"))

        tables, pitch = code.address(scratch), job.pitch
        tables += tables.to_boundary()
        self.sums = [tables + row * pitch for row in range(SUM_ROWS)]
        terms = (tables + SUM_ROWS * pitch).of_size(self.working)
        self.by_column = {name: terms + row * pitch for row, name in enumerate(TERMS)}
        apart = code.choose(job.inner > 1, len(TERMS) * pitch, 0)
        self.by_channel = {name: row + apart for name, row in self.by_column.items()}
