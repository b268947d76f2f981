"""The threads of a call. Each does its own share of the tasks, then what is left of the others.

The caller posts its job on a board with some seats, and always works too, so a helper that is late
or busy delays nothing. A thread has the same share in each call, which its cache may still hold.

A helper watches the board for some tens of microseconds after a job, since waking it takes longer
than a small call does. Then it sleeps, and leaves the core to others, such as ONNX Runtime.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np
from llvmlite import ir

from normfold.runtime.base.cores import cores
from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.cpu.formulas import INT32, LANES, call
from normfold.runtime.layer.kernels.cpu.job import CREW, Job, array_data, scratch_size
from normfold.runtime.layer.kernels.cpu.plan import MOST_COLUMNS
from normfold.runtime.layer.kernels.cpu.tracing import Address, Emitter, Mutable, Whole, processor

_TAKEN, _SEATS, _FINISHED, _ARGUMENTS = range(4)
_LINE = 16  # Integers. Each share's count of claimed tasks has a cache line to itself.
_WATCH, _PATIENCE = 100_000, 2_000_000  # In processor cycles, roughly.


def thread_count() -> int:
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(name, "")).isdecimal() and int(text):
            return int(text)
    return cores()


def _relax(code: Emitter, waited: Mutable[Whole]) -> None:
    x86 = processor()[0].startswith("x86")
    if x86:
        call(code.builder, "llvm.x86.sse2.pause", ir.VoidType())
    waited.set(waited.get() + (64 if x86 else 1))


@functools.cache
def _work() -> int:
    """Run either stage, or both, on each tile of the tasks that this thread can claim."""
    code = Emitter(7)
    scratch, thread, record, counts, shares, reduce, write = code.arguments
    job = Job(code, record)
    groups = job.tasks // job.pieces
    for turn in code.range(thread, thread + shares):
        share = turn % shares
        low, high = job.tasks * share // shares, job.tasks * (share + 1) // shares
        claimed = code.address(counts) + share * _LINE
        index = Mutable(claimed.atomic("add", 1))
        with code.repeat(lambda: index.get() < high - low):  # noqa: B023
            # A second phase starts with what the first left in the cache.
            backwards = code.choose(reduce > 0, 0, job.reduce) > 0
            task = code.choose(backwards, high - 1 - index.get(), low + index.get())
            piece, start = task // groups, task % groups * job.group
            for first in code.range(start, (start + job.group).at_most(job.channels), job.tile):
                with code.when(reduce > 0):
                    code.run(reduce, record, scratch, piece, first, job.ahead)
                with code.when(write > 0):  # Once this tile is in the cache, fetch the next.
                    ahead = code.choose(reduce > 0, job.tile * job.inner, job.ahead)
                    code.run(write, record, scratch, piece, first, ahead)
            index.set(claimed.atomic("add", 1))
    code.builder.fence("seq_cst")  # For the streamed stores.
    return code.compiled()


@functools.cache
def _serve() -> Callable[[int, int, int], None]:
    """Take seats, until none has been offered for a while."""
    code = Emitter(3)
    board, scratch = (array_data(code, identity) for identity in code.arguments[:2])
    waited = Mutable(code.whole(0))
    with code.repeat(lambda: waited.get() < _WATCH):
        _relax(code, waited)
        seats = (board + _SEATS).peek()
        with code.when(seats > 0), code.when((board + _SEATS).replace(seats, seats - 1)):
            arguments = [(board + _ARGUMENTS + index).peek() for index in range(5)]
            code.run(code.whole(_work()), scratch.as_whole(), code.arguments[2], *arguments)
            (board + _FINISHED).atomic("add", 1)
            waited.set(code.whole(0))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.compiled())


@functools.cache
def _lead() -> Callable[[bytes], None]:
    """Run a whole job. It never returns while a helper still uses the job's arrays."""
    code = Emitter(1)
    (record,) = code.arguments
    job = Job(code, record)
    board, own = job.array("board"), job.array("scratch")
    seats = Mutable(code.whole(0))
    with code.when(job.helpers > 0), code.when((board + _TAKEN).replace(0, 1)):
        seats.set(job.helpers)
    shared, split, shares = seats.get() > 0, job.merge > 0, seats.get() + 1
    counts = code.either(shared, board + 2 * _LINE, own)

    # Where a channel lies in pieces, all are reduced and merged before any is written.
    for phase in code.range(0, code.choose(job.write > 0, code.choose(split, 2, 1), 1)):
        reduce = code.choose(phase == 0, job.reduce, 0)
        write = code.choose(phase == code.choose(split, 1, 0), job.write, 0)
        arguments = record, counts.as_whole(), shares, reduce, write
        for share in code.range(0, shares):
            (counts + share * _LINE).atomic("xchg", 0)
        with code.when(shared):
            for index, argument in enumerate((code.whole(0), *arguments)):
                (board + _FINISHED + index).atomic("xchg", argument)
            (board + _SEATS).atomic("xchg", seats.get())
        code.run(code.whole(_work()), (own + 1).as_whole(), 0, *arguments)
        with code.when(shared):
            _wait(code, board + _FINISHED, seats.get() - (board + _SEATS).atomic("xchg", 0))
        with code.when(split), code.when(phase == 0):
            code.run(job.merge, record)
    with code.when(shared):
        (board + _TAKEN).atomic("xchg", 0)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(code.compiled())


def _wait(code: Emitter, finished: Address, joined: Whole) -> None:
    waited = Mutable(code.whole(0))
    with code.repeat(lambda: finished.peek() < joined):
        _relax(code, waited)
        with code.when(waited.get() > _PATIENCE):  # The helper has lost its core.
            name, time = ("Sleep", 1) if sys.platform == "win32" else ("usleep", 50)
            call(code.builder, name, ir.VoidType(), INT32(time))


class Helpers:
    """Up to `most` threads, started when first wanted. A forked child starts its own."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._board = np.zeros((3 + self._most) * _LINE, np.int64)
        self._alarms: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def run(self, record: bytes, room: int, wanted: int) -> None:
        """Do a job that needs this `room` for scratch, with helpers if no other call has them."""
        count = wanted if wanted < self._most else self._most
        if self._started < count:
            self._start(count)
        while self._alarms.qsize() < count:
            self._alarms.put(None)
        scratch = np.empty(1 + room)
        _lead()(record + CREW.pack(id(scratch), id(self._board), count))

    def _start(self, count: int) -> None:
        serve = _serve()

        def keep_serving(thread: int, board: Array, alarms: SimpleQueue[None]) -> None:
            scratch = np.empty(scratch_size(MOST_COLUMNS + 3 * LANES))
            while True:
                alarms.get()
                serve(id(board), id(scratch), thread)

        # No thread can start while Python shuts down.
        with self._lock, contextlib.suppress(RuntimeError):
            while self._started < count:
                own = self._started + 1, self._board, self._alarms
                threading.Thread(None, keep_serving, "normfold", own, daemon=True).start()
                self._started += 1
