"""Arithmetic on sizes that may be known only at run time, and the ops that take them.

A size is an int or a MIL vector of one element. Whatever is known now stays an int, so a model
of fixed shapes gets no shape ops, which would keep it off the Neural Engine.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import stored
from normfold.converter.targets.coreml.mil import (
    MAX_RANK,
    Unsupported,
    Var,
    cast,
    const,
    dtype,
    integers,
    mb,
    numeric,
)
from normfold.runtime.graph import values

MilSize: TypeAlias = int | Var

_MOVES = ("concat", "expand_dims", "gather", "reshape", "slice_by_index", "squeeze", "transpose")
_MAX_TRACED = 64


def known(x: Var) -> list[int | None]:
    """A variable's sizes, with None for those that are flexible."""
    return [int(size) if isinstance(size, int | np.integer) else None for size in x.shape]


def refined(entries: Sequence[MilSize], value: ir.Value) -> list[MilSize]:
    """The sizes of a tensor, with those that ONNX's inference knows made constant."""
    inferred = values.sizes(value) or [None] * len(entries)
    return [
        found if found is not None and not (isinstance(entry, int) and entry > 0) else entry
        for entry, found in zip(entries, inferred, strict=True)
    ]


def fixed_size(x: Var, axis: int) -> int:
    if (found := known(x)[axis]) is None:
        raise Unsupported(f"axis {axis % x.rank} of its input must have a fixed size")
    return found


def size(x: Var, axis: int) -> MilSize:
    found = known(x)[axis]
    return _element(mb.shape(x=x), axis % x.rank) if found is None else found


def sizes(x: Var) -> list[MilSize]:
    return [size(x, axis) for axis in range(x.rank)]


def _element(of: Var, index: int) -> Var:
    return of if of.shape == (1,) else mb.slice_by_index(x=of, begin=[index], end=[index + 1])


def elements(of: Var) -> list[MilSize]:
    """The sizes in a small tensor, flattened."""
    if of.val is not None:
        return list(integers(of))
    if (traced := _traced(of.op)) is not None:
        return traced
    count = math.prod(fixed_size(of, axis) for axis in range(of.rank))
    flat = reshape(of, [count])
    picked = (_element(flat, index) for index in range(count))
    return [entry if entry.val is None else integers(entry)[0] for entry in picked]


def _traced(op: Any) -> list[MilSize] | None:
    """Follow sizes back through an op that only moves them, so that the fixed ones stay ints."""
    if op is None or op.op_type not in _MOVES:
        return None
    arguments, role = dict(op.inputs), "values" if op.op_type == "concat" else "x"
    parts = arguments.pop(role) if role == "values" else [arguments.pop(role)]
    if any(argument.val is None for argument in arguments.values()) or any(
        None in known(part) or math.prod(part.shape) > _MAX_TRACED for part in parts
    ):
        return None
    entries: list[MilSize] = []
    places = []
    for part in parts:
        numbers = len(entries) + np.arange(math.prod(part.shape), dtype=np.int32)
        places.append(const(numbers.reshape(part.shape)))
        entries += elements(part)
    moved = getattr(mb, op.op_type)(
        **arguments, **{role: places if role == "values" else places[0]}
    )
    return None if moved.val is None else [entries[place] for place in integers(moved)]


def vector(entries: Sequence[MilSize]) -> Var:
    if all(isinstance(entry, int) for entry in entries):
        return const(np.array(entries, np.int32))
    parts = [vector([entry]) if isinstance(entry, int) else entry for entry in entries]
    return parts[0] if len(parts) == 1 else mb.concat(values=parts, axis=0)


def span(start: MilSize, end: MilSize) -> Var:
    """The integers from `start` up to `end`."""
    first, last = (reshape(vector([limit]), []) for limit in (start, end))
    return mb.range_1d(start=first, end=last, step=1)


def product(entries: Iterable[MilSize]) -> MilSize:
    entries = list(entries)
    factor = math.prod(entry for entry in entries if isinstance(entry, int))
    flexible = [entry for entry in entries if not isinstance(entry, int)]
    if not flexible:
        return factor
    factors = flexible if factor == 1 else [*flexible, factor]
    return functools.reduce(lambda a, b: mb.mul(x=a, y=b), factors)


def reshape(x: Var, target: Sequence[MilSize]) -> Var:
    """Reshape to sizes of which one may be -1."""
    unknown = [not isinstance(entry, int) or entry == -1 for entry in target]
    if sum(unknown) == 1:  # Core ML works it out, and the shape stays a constant.
        target = [-1 if open else entry for entry, open in zip(target, unknown, strict=True)]
    if not any(unknown) and list(target) == known(x):
        return x
    if not target:
        return mb.squeeze(x=reshape(x, [1]), axes=[0])
    if x.op is not None and x.op.op_type == "reshape":
        x = x.op.x
    return mb.reshape(x=x, shape=vector(target))


def unsqueeze(x: Var, axes: Sequence[int]) -> Var:
    if not axes:
        return x
    if x.rank == 0:  # Apple's compiler gives some scalars rank 1; a reshape is right either way.
        return reshape(x, [1] * len(axes))
    return mb.expand_dims(x=x, axes=sorted(axis % (x.rank + len(axes)) for axis in axes))


def transpose(x: Var, order: Sequence[int]) -> Var:
    if list(order) == sorted(order):
        return x
    if stored.is_compressed(x):
        return stored.transposed(x, order)
    return mb.transpose(x=x, perm=list(order))


def swap(x: Var, first: int, second: int) -> Var:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def sliced(x: Var, cuts: Mapping[int, slice]) -> Var:
    """NumPy's slicing, by axis. Starts and stops may be sizes."""
    whole = slice(None)
    every = [cuts.get(axis, cuts.get(axis - x.rank, whole)) for axis in range(x.rank)]
    if all(cut.start is None and cut.stop is None and cut.step in (None, 1) for cut in every):
        return x
    return mb.slice_by_index(
        x=x,
        begin=vector([0 if cut.start is None else cut.start for cut in every]),
        end=vector([0 if cut.stop is None else cut.stop for cut in every]),
        stride=[cut.step or 1 for cut in every],
        begin_mask=[cut.start is None for cut in every],
        end_mask=[cut.stop is None for cut in every],
    )


def take(x: Var, indices: Var, axis: int) -> Var:
    """NumPy's `take`, for indices that are not negative."""
    if x.rank == MAX_RANK and not indices.shape:  # Apple's compiler would make it rank 6.
        before, length, after = sizes(x)[:axis], size(x, axis), sizes(x)[axis + 1 :]
        rows = reshape(x, [product(before), length, product(after)])
        return reshape(take(rows, reshape(indices, [1]), 1), [*before, *after])
    return cast(mb.gather(x=numeric(x), indices=indices, axis=axis), dtype(x))


def pick(x: Var, axis: int, index: int) -> Var:
    """One position along an axis, which is dropped."""
    cut = slice(index, index + 1 or None)
    return mb.squeeze(x=sliced(x, {axis: cut}), axes=[axis % x.rank])


def along(array: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """A vector, shaped to broadcast along an axis."""
    return array.reshape([-1 if index == axis % rank else 1 for index in range(rank)])
