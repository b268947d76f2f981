"""Ops that move, join or cut data, and those that compute shapes."""

import itertools

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, integers, mb
from normfold.converter.targets.coreml.sizes import (
    MilSize,
    elements,
    fixed_size,
    known,
    sliced,
    vector,
)
from normfold.runtime.graph import values

_FAR = 2**31 - 1  # Exporters write "to the end" as the largest integer; it arrives clamped.


def shape(node: ir.Node, x: Var) -> Var:
    get = node.attributes.get_int
    return vector(sizes.sizes(x)[get("start", 0) : get("end")])


def size(node: ir.Node, x: Var) -> Var:
    return sizes.reshape(vector([sizes.product(sizes.sizes(x))]), [])


def _from_shapes(x: Var) -> bool:
    """Whether a variable is computed from shapes and constants alone."""
    pending, seen = [x], set()
    while pending:
        if (op := pending.pop().op) is None:
            return False
        if op not in seen and op.op_type not in ("shape", "const"):
            seen.add(op)
            pending += op.get_flattened_inputs()
    return True


def reshape(node: ir.Node, x: Var, target: Var) -> Var:
    return sizes.reshape(x, target_sizes(node, sizes.sizes(x), target))


def target_sizes(node: ir.Node, given: list[MilSize], target: Var) -> list[MilSize]:
    """What a Reshape makes of the sizes `given`; one may be left as -1."""
    entries = sizes.refined(elements(target), node.outputs[0])
    for axis, entry in enumerate(entries[: len(given)]):
        if node.attributes.get_int("allowzero", 0):
            break
        if isinstance(entry, int):
            entries[axis] = entry or given[axis]
        elif not _from_shapes(entry):  # It may turn out to be 0, which copies x's size.
            copied = vector([given[axis]])
            entries[axis] = mb.select(cond=mb.equal(x=entry, y=0), a=copied, b=entry)
    if any(isinstance(entry, int) and entry == 0 for entry in entries):
        raise Unsupported("its output is empty, and Core ML has no empty tensors")
    return entries


def flatten(node: ir.Node, x: Var) -> Var:
    axis, every = node.attributes.get_int("axis", 1), sizes.sizes(x)
    return sizes.reshape(x, [sizes.product(every[:axis]), sizes.product(every[axis:])])


def squeeze(node: ir.Node, x: Var, axes: Var = None) -> Var:
    if axes is None and None in known(x):
        raise Unsupported("without axes its rank would depend on a flexible size")
    ones = [axis for axis, size in enumerate(known(x)) if size == 1]
    chosen = sorted(axis % x.rank for axis in (ones if axes is None else integers(axes)))
    if not set(chosen) <= set(ones):  # MIL would keep an axis that it cannot see to be 1.
        return sizes.reshape(x, [n for axis, n in enumerate(sizes.sizes(x)) if axis not in chosen])
    return mb.squeeze(x=x, axes=chosen) if chosen else x


def unsqueeze(node: ir.Node, x: Var, axes: Var) -> Var:
    return sizes.unsqueeze(x, integers(axes))


def transpose(node: ir.Node, x: Var) -> Var:
    return sizes.transpose(x, node.attributes.get_ints("perm", range(x.rank)[::-1]))


def concat(node: ir.Node, *xs: Var) -> Var:
    axis = node.attributes["axis"].as_int() % xs[0].rank
    parts = [x for x in xs if known(x)[axis] != 0] or [xs[0]]
    return parts[0] if len(parts) == 1 else mb.concat(values=parts, axis=axis)


def split(node: ir.Node, x: Var, lengths: Var = None) -> list[Var]:
    axis, count = node.attributes.get_int("axis", 0) % x.rank, len(node.outputs)
    if count == 1:
        return [x]
    if lengths is not None and lengths.val is not None and not lengths.val.all():
        ends = itertools.accumulate(integers(lengths), initial=0)
        return [sliced(x, {axis: slice(*pair)}) for pair in itertools.pairwise(ends)]
    if lengths is not None:
        return list(mb.split(x=x, split_sizes=lengths, axis=axis))
    if (total := (values.sizes(node.inputs[0]) or known(x))[axis] or known(x)[axis]) is None:
        length = mb.floor_div(x=mb.add(x=sizes.size(x, axis), y=count - 1), y=count)
        cuts = [None, *(sizes.product([length, index]) for index in range(1, count)), None]
        return [sliced(x, {axis: slice(*pair)}) for pair in itertools.pairwise(cuts)]
    most = -(-total // count)  # Only the last part may be shorter.
    chunks = [max(0, min(most, total - index * most)) for index in range(count)]
    return list(mb.split(x=x, split_sizes=chunks, axis=axis))


def slice_(node: ir.Node, x: Var, *arguments: Var) -> Var:
    limits = slice_limits(*arguments)
    return sliced(x, {axis: cut(known(x)[axis], *limits[axis]) for axis in limits})


def slice_limits(
    starts: Var, ends: Var, axes: Var = None, steps: Var = None
) -> dict[int, tuple[MilSize, MilSize, int]]:
    first, last = elements(starts), elements(ends)
    chosen = range(len(first)) if axes is None else integers(axes)
    strides = [1] * len(first) if steps is None else integers(steps)
    return dict(zip(chosen, zip(first, last, strides, strict=True), strict=True))


def cut(length: int | None, start: MilSize, stop: MilSize, step: int) -> slice:
    """A slice whose ends are in range where that can be known, and None where they are open."""
    if length is None or not isinstance(start, int) or not isinstance(stop, int):
        sign = 1 if step > 0 else -1
        open_start = isinstance(start, int) and (start == 0 if step > 0 else start >= _FAR)
        open_stop = isinstance(stop, int) and sign * stop >= _FAR
        return slice(None if open_start else start, None if open_stop else stop, step)
    taken = range(length)[max(start, -length) : stop : step]
    if not taken:
        raise Unsupported("its output is empty, and Core ML has no empty tensors")
    if step < 0:
        return slice(taken.start, taken.stop if taken.stop >= 0 else None, step)
    return slice(taken.start or None, taken.stop if taken.stop < length else None, step)


def tiled(x: Var, repeats: list[MilSize]) -> Var:
    if all(isinstance(count, int) and count == 1 for count in repeats):
        return x
    return mb.tile(x=x, reps=vector(repeats))


def tile(node: ir.Node, x: Var, repeats: Var) -> Var:
    return tiled(x, elements(repeats))


def expand(node: ir.Node, x: Var, target: Var) -> Var:
    entries = elements(target)
    x = sizes.unsqueeze(x, range(max(0, len(entries) - x.rank)))
    entries = sizes.refined([1] * (x.rank - len(entries)) + entries, node.outputs[0])
    repeats: list[MilSize] = []
    for axis, (length, wanted) in enumerate(zip(known(x), entries, strict=True)):
        if length == 1:
            repeats.append(wanted)
        elif length is not None or (isinstance(wanted, int) and wanted == 1):
            repeats.append(1)
        else:
            single = mb.equal(x=sizes.size(x, axis), y=1)  # It may be 0, so do not divide by it.
            repeats.append(mb.select(cond=single, a=sizes.vector([wanted]), b=sizes.vector([1])))
    return tiled(x, repeats)


def constant_of_shape(node: ir.Node, target: Var) -> Var:
    tensor = node.attributes.get_tensor("value")
    value = np.zeros((), np.float32) if tensor is None else tensor.numpy().reshape(())
    filler = mil.const(value.astype(mil.held_as(value.dtype)))
    return mb.fill(shape=target, value=filler) if fixed_size(target, 0) else filler


def range_(node: ir.Node, *limits: Var) -> Var:
    start, end, step = (sizes.reshape(limit, []) for limit in limits)
    return mb.range_1d(start=start, end=end, step=step)


def depth_to_space(node: ir.Node, x: Var) -> Var:
    if (block := node.attributes["blocksize"].as_int()) == 1:
        return x
    if node.attributes.get_string("mode", "DCR") == "CRD":
        return mb.pixel_shuffle(x=x, upscale_factor=block)
    return mb.depth_to_space(x=x, block_size=block)


def space_to_depth(node: ir.Node, x: Var) -> Var:
    if (block := node.attributes["blocksize"].as_int()) == 1:
        return x
    y = mb.space_to_depth(x=x, block_size=block)
    if node.attributes.get_string("mode", "DCR") == "DCR":
        return y
    batch, _, height, width = shape = sizes.sizes(y)
    blocks = sizes.reshape(y, [batch, block * block, sizes.size(x, 1), height, width])
    return sizes.reshape(sizes.swap(blocks, 1, 2), shape)
