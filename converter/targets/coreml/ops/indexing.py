"""Gathers, scatters and masks. Indices are made non-negative, as Core ML demands from iOS 17."""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, integers, mb
from normfold.converter.targets.coreml.sizes import fixed_size, known, sliced

_SCATTER_MODES = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _from_start(indices: Var, lengths: list[sizes.MilSize]) -> Var:
    if indices.val is not None and np.all(indices.val >= 0):
        return indices
    length = sizes.vector(lengths)
    length = sizes.reshape(length, []) if len(lengths) == 1 else length
    return mb.select(cond=mb.less(x=indices, y=0), a=mb.add(x=indices, y=length), b=indices)


def gather(node: ir.Node, x: Var, indices: Var) -> Var:
    axis = node.attributes.get_int("axis", 0) % x.rank
    if indices.val is not None and indices.rank <= 1:  # The Neural Engine has slices.
        taken = integers(indices)
        if indices.rank == 0:
            return sizes.pick(x, axis, taken[0])
        if taken and taken[0] >= 0 and taken == list(range(taken[0], taken[-1] + 1)):
            return sliced(x, {axis: slice(taken[0], taken[-1] + 1)})
    return sizes.take(x, _from_start(indices, [sizes.size(x, axis)]), axis)


def gather_elements(node: ir.Node, x: Var, indices: Var) -> Var:
    axis = node.attributes.get_int("axis", 0) % x.rank
    # ONNX lets the indices be shorter than the data on the other axes too.
    shorter = {
        other: slice(None, length)
        for other, length in enumerate(known(indices))
        if other != axis and length is not None and length != known(x)[other]
    }
    indices = _from_start(indices, [sizes.size(x, axis)])
    y = mb.gather_along_axis(x=mil.numeric(sliced(x, shorter)), indices=indices, axis=axis)
    return mil.cast(y, mil.dtype(x))


def gather_nd(node: ir.Node, x: Var, indices: Var) -> Var:
    batch = node.attributes.get_int("batch_dims", 0)
    if batch and mil.version() < mil.IOS16:
        raise Unsupported("batch_dims needs --minimum-os iOS16")
    indices = _from_start(indices, sizes.sizes(x)[batch : batch + fixed_size(indices, -1)])
    y = mb.gather_nd(x=mil.numeric(x), indices=indices, batch_dims=batch or None)
    return mil.cast(y, mil.dtype(x))


def _scatter(op: str, node: ir.Node, data: Var, indices: Var, updates: Var, **more: int) -> Var:
    reduction = node.attributes.get_string("reduction", "none")
    if (mode := _SCATTER_MODES.get(reduction)) is None:
        raise Unsupported(f"Core ML's scatters have no {reduction} reduction")
    y = getattr(mb, op)(
        data=mil.numeric(data), indices=indices, updates=mil.numeric(updates), mode=mode, **more
    )
    return mil.cast(y, mil.dtype(data))


def scatter_elements(node: ir.Node, data: Var, indices: Var, updates: Var) -> Var:
    axis = node.attributes.get_int("axis", 0) % data.rank
    indices = _from_start(indices, [sizes.size(data, axis)])
    pairs = enumerate(zip(known(data), known(indices), strict=True))
    shorter = [(i, n) for i, (m, n) in pairs if i != axis and m and n and n < m]

    def scatter(part: Var, cuts: list[tuple[int, int]]) -> Var:
        """MIL wants the indices as long as the data on the other axes, so the rest is set aside."""
        if not cuts:
            return _scatter("scatter_along_axis", node, part, indices, updates, axis=axis)
        other, length = cuts[0]
        head, tail = mb.split(x=part, split_sizes=[length, part.shape[other] - length], axis=other)
        return mb.concat(values=[scatter(head, cuts[1:]), tail], axis=other)

    return scatter(data, shorter)


def scatter_nd(node: ir.Node, data: Var, indices: Var, updates: Var) -> Var:
    indices = _from_start(indices, sizes.sizes(data)[: fixed_size(indices, -1)])
    plain = node.attributes.get_string("reduction", "none") == "none"
    if not plain or (slab := _slab(data, indices)) is None:
        return _scatter("scatter_nd", node, data, indices, updates)
    # PyTorch's `y[..., a:b] = z`. The Neural Engine has no scatter, and the indices would be huge.
    axis, start, stop = slab
    shape = sizes.sizes(data)
    parts = [sizes.reshape(updates, [*shape[:axis], stop - start, *shape[axis + 1 :]])]
    if start > 0:
        parts.insert(0, sliced(data, {axis: slice(start)}))
    if stop < shape[axis]:
        parts.append(sliced(data, {axis: slice(stop, None)}))
    return mb.concat(values=parts, axis=axis) if len(parts) > 1 else parts[0]


def _slab(data: Var, indices: Var) -> tuple[int, int, int] | None:
    """The axis, start and stop, if the indices are those of one slice, in order."""
    depth = fixed_size(indices, -1)
    if indices.val is None or None in known(data)[:depth]:
        return None
    rows = indices.val.reshape(-1, depth)
    box = rows[-1] + 1 - rows[0]
    partial = np.flatnonzero(box != data.shape[:depth])
    if len(partial) > 1 or box.min() < 1 or box.prod() != len(rows):
        return None
    if not np.array_equal(rows - rows[0], np.indices(box).reshape(depth, -1).T):
        return None
    axis = int(partial[0]) if len(partial) else 0
    return axis, int(rows[0, axis]), int(rows[-1, axis]) + 1


def non_zero(node: ir.Node, x: Var) -> Var:
    return mb.transpose(x=mb.non_zero(x=x), perm=[1, 0])


def reverse_sequence(node: ir.Node, x: Var, lengths: Var) -> Var:
    """tf2onnx spells flips and backward recurrences so."""
    time, shape = node.attributes.get_int("time_axis", 0), sizes.sizes(x)
    steps = sizes.unsqueeze(sizes.span(0, shape[time]), [1 - time])
    mirrored = mb.sub(x=mb.sub(x=sizes.unsqueeze(lengths, [time]), y=1), y=steps)
    order = mb.select(cond=mb.less(x=mirrored, y=0), a=steps, b=mirrored)
    rows = sizes.unsqueeze(sizes.span(0, shape[1 - time]), [time])
    first, second = (rows, order) if time else (order, rows)
    places = mb.add(x=mb.mul(x=first, y=shape[1]), y=second)
    return sizes.take(sizes.reshape(x, [sizes.product(shape[:2]), *shape[2:]]), places, 0)


def one_hot(node: ir.Node, indices: Var, depth: Var, values: Var) -> Var:
    axis, count = node.attributes.get_int("axis", -1), integers(depth)[0]
    indices = sizes.unsqueeze(_from_start(mil.cast(indices, np.int32), [count]), [axis])
    hot = mb.equal(x=indices, y=sizes.along(np.arange(count, dtype=np.int32), axis, indices.rank))
    return mb.gather(x=values, indices=mil.cast(hot, np.int32), axis=0)


def trilu(node: ir.Node, x: Var, k: Var = None) -> Var:
    rows, columns = (sizes.span(0, sizes.size(x, axis)) for axis in (-2, -1))
    diagonal = mb.sub(x=columns, y=sizes.unsqueeze(rows, [1]))
    compare = mb.greater_equal if node.attributes.get_int("upper", 1) else mb.less_equal
    kept = compare(x=diagonal, y=0 if k is None else sizes.reshape(k, []))
    return mb.select(cond=kept, a=x, b=mil.scalar(0, x))
