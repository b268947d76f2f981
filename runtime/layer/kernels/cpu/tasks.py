# mypy: disable-error-code="untyped-decorator"
"""The compiled kernel, which every thread of a call runs: it claims tasks until none is left."""

import ast
import contextlib
import functools
import hashlib
import pickle
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types

from normfold.runtime.layer.kernels.cpu.channels import (
    DGAMMA,
    MEAN,
    PIECES,
    Channels,
    clear_sums,
    finish_moments,
    finish_sums,
    gather_sums,
    set_pivots,
    set_terms,
    spread_terms,
)
from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.layer.kernels.cpu.lanes import aligned, fetch_add, peek, pointer
from normfold.runtime.layer.kernels.cpu.plan import TaskPlan
from normfold.runtime.layer.kernels.cpu.sweeps import (
    GRADIENT,
    MOMENTS,
    NORMALISE,
    SUM_ROWS,
    SUMS,
    TERM_ROWS,
    TILT,
    Job,
    Tile,
    internal,
    sweep,
)

REDUCE, WRITE, BACKWARD, TRAINING, ADD, STREAM = (1 << bit for bit in range(6))
"""What a call does."""

CLAIMED, DONE = range(2)
"""The counters of tasks that the threads of a call share."""


@internal
def _run_tile(
    job: Job,
    plan: TaskPlan,
    channels: Channels,
    tile: Tile,
    flags: int,
    piece: int,
    values: int,
) -> None:
    backward = flags & BACKWARD != 0
    ahead = plan.ahead
    if flags & REDUCE:
        row = (DGAMMA if backward else MEAN) if plan.pieces == 1 else PIECES + SUM_ROWS * piece
        if backward:
            set_terms(job, channels, values)
        else:
            set_pivots(job, channels, tile.start, plan.inner, row)
        spread_terms(job, channels, TILT if backward else 1)
        clear_sums(job, channels)
        sweep(SUMS if backward else MOMENTS, job, tile, ahead)
        gather_sums(job, channels, SUM_ROWS if backward else 2)
        if backward:
            finish_sums(job, channels, row)
        else:
            finish_moments(job, channels, tile.rows * tile.width // channels.size, row)
        ahead = plan.tile * plan.inner  # This tile is in the cache now, so fetch the next.
    if flags & WRITE:
        set_terms(job, channels, values)
        spread_terms(job, channels, TERM_ROWS if backward else TILT)
        sweep(GRADIENT if backward else NORMALISE, job, tile, ahead)


def _run_tasks(
    x: Any,
    dy: Any,
    out: Any,
    facts: Any,
    parameters: Any,
    progress: Any,
    sizes: Any,
    flags: int,
    neuron: int,
    epsilon: float,
    values: int,
    patience: int,
) -> bool:
    """Whether all tasks are done, after looking up to `patience` times for those of others."""
    plan = TaskPlan(*sizes)
    stride, runs = plan.channels * plan.inner, (plan.inner + plan.run - 1) // plan.run
    pitch = ((plan.period or plan.tile * plan.inner) // LANES + 3) * LANES
    spread = min(plan.inner, plan.period) if plan.tile == 1 and plan.period else plan.inner
    terms = np.empty(TERM_ROWS * pitch + LANES, parameters.dtype)
    sums = np.empty(SUM_ROWS * pitch + LANES)
    counters = pointer(progress)
    while True:
        task = fetch_add(counters, CLAIMED, 1)
        if task >= plan.tasks:
            break
        job = Job(
            pointer(x),
            pointer(dy),
            pointer(out),
            aligned(pointer(terms)),
            aligned(pointer(sums)),
            pitch,
            neuron,
            parameters[0],
            parameters[1],
            flags & TRAINING != 0,
            flags & ADD != 0,
            flags & STREAM != 0,
        )
        piece, group = divmod(task, plan.tasks // plan.pieces)
        top, left = piece // runs * plan.rows, piece % runs * plan.run
        rows, run = min(plan.rows, plan.outer - top), min(plan.run, plan.inner - left)
        last = min((group + 1) * plan.group, plan.channels)
        for first in range(group * plan.group, last, plan.tile):
            count = min(plan.tile, last - first)
            start, width = top * stride + first * plan.inner + left, count * run
            joined = rows if plan.period and width == stride else 1  # Rows with no gap between.
            tile = Tile(start, rows // joined, stride, width * joined, plan.period)
            span = plan.period or width
            channels = Channels(pointer(facts), facts.shape[1], first, count, spread, span, epsilon)
            _run_tile(job, plan, channels, tile, flags, piece, values)
        fetch_add(counters, DONE, 1)
    while patience and peek(counters, DONE) < plan.tasks:
        patience -= 1
    return bool(peek(counters, DONE) == plan.tasks)


def source_files(module: str) -> list[Path]:
    """The file of a module, and those of this package that it imports, at any depth."""
    package, files, pending = module.partition(".")[0], {}, [module]
    while pending:
        name = pending.pop()
        file = getattr(sys.modules.get(name), "__file__", None)
        if name in files or file is None or name.partition(".")[0] != package:
            continue
        files[name] = Path(file)
        for node in ast.parse(files[name].read_bytes()).body:
            if isinstance(node, ast.Import):
                pending += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                pending += [str(node.module), *(f"{node.module}.{a.name}" for a in node.names)]
    return [files[name] for name in sorted(files)]


@functools.cache
def _fingerprint() -> str:
    """Numba's cache notices changes only to the file of the function itself."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, source_files(__name__)))).hexdigest()[:12]


@functools.cache
def compiled(stored: np.dtype[Any], working: np.dtype[Any]) -> Any:
    """The kernel for one type, from the disk cache or compiled now."""
    element = numba.from_dtype(stored)
    source = types.Array(element, 1, "C", readonly=True)
    arrays = element[::1], types.float64[:, ::1], numba.from_dtype(working)[::1], types.int64[::1]
    whole, sizes = types.int64, types.UniTuple(types.int64, len(TaskPlan._fields))
    signature = (source, source, *arrays, sizes, whole, whole, types.float64, whole, whole)
    # The name picks the cache's file. Processes that fill one file with two types can mix them up.
    function = FunctionType(_run_tasks.__code__, globals())
    function.__qualname__ = f"kernel_{stored}_{_fingerprint()}"
    return compile_cached(function, signature)


def compile_cached(function: Any, signature: Any) -> Any:
    """The disk cache only saves time, so one that cannot be written or read is done without."""
    jit = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    kernel = jit(function)
    # Numba raises RuntimeError where no folder can be written, not even the user's cache.
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        kernel.enable_caching()
        kernel.compile(signature)
    if not kernel.signatures:  # If only saving failed, it is compiled already.
        kernel = jit(function)
        kernel.compile(signature)
    kernel.disable_compile()
    return kernel
