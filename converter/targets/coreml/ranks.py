"""Lowering the ops whose tensors have more axes than Core ML's five.

Pixel shuffles, window attention and YOLO's heads reshape to six or more axes, do little there,
and reshape back. Neighbouring axes that an op treats alike can be merged, so each such op becomes
the same op between two reshapes, and the tensor of high rank is never made.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from normfold.converter.targets.coreml import sizes
from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.converter.targets.coreml.mil import MAX_RANK, Unsupported, Var, integers, mb
from normfold.converter.targets.coreml.ops import layout
from normfold.converter.targets.coreml.sizes import MilSize, product
from normfold.runtime.graph.ops import ELEMENTWISE, REDUCTIONS

MilShape = list[MilSize]


@dataclass(frozen=True)
class Packed:
    """A tensor of any rank: `var` holds its numbers, in their order, in at most five axes."""

    var: Var
    shape: MilShape

    def view(self, shape: MilShape | None = None) -> Var:
        shape = self.shape if shape is None else shape
        if len(shape) > MAX_RANK:
            raise Unsupported(f"it needs {len(shape)} axes, and Core ML's limit is {MAX_RANK}")
        return sizes.reshape(self.var, shape)

    def around(self, axis: int) -> Var:
        """In three axes, of which `axis` is the middle one."""
        after = self.shape[axis:][1:]
        return self.view([product(self.shape[:axis]), self.shape[axis], product(after)])

    def replaced(self, axis: int, y: Var, middle: MilShape | None = None) -> "Packed":
        """The result `y` of an op along the middle axis of `around`."""
        middle = [sizes.size(y, 1)] if middle is None else middle
        return Packed(y, self.shape[:axis] + middle + self.shape[axis:][1:])


def is_high(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and len(value.shape) > MAX_RANK


def lower_packed(node: ir.Node, *inputs: Var | Packed) -> list[Var | Packed]:
    """Like the node's ordinary lowering, but tensors of high rank come and go packed."""
    if node.op_type not in RULES:
        raise Unsupported(f"it has a tensor of more axes than Core ML's {MAX_RANK}")
    packed = [
        x if x is None or isinstance(x, Packed) else Packed(x, sizes.sizes(x)) for x in inputs
    ]
    results = []
    for value, y in zip(node.outputs, RULES[node.op_type](node, *packed), strict=True):
        y = Packed(y.var, sizes.refined(y.shape, value))
        results.append(y if len(y.shape) > MAX_RANK else y.view())
    return results


def _lower_with(node: ir.Node, *inputs: Var, **attributes: Any) -> list[Var]:
    """The ordinary lowering of the node's op, with some attributes changed."""
    given = {**node.attributes, **attributes}
    other = ir.node(node.op_type, [None], given, num_outputs=len(node.outputs))
    results = LOWERINGS[node.op_type].lower(other, *inputs)
    return results if isinstance(results, list) else [results]


def _runs(kinds: Sequence[Any]) -> list[list[int]]:
    """Runs of neighbouring axes of one kind; an axis of kind None fits any run."""
    axes = [axis for axis, kind in enumerate(kinds) if kind is not None] or [0]
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]


def _merged(shape: MilShape, runs: list[list[int]]) -> MilShape:
    return [product(shape[axis] for axis in run) for run in runs]


def _broadcast(*shapes: MilShape) -> tuple[MilShape, list[MilShape]]:
    """The result's shape, and those of the operands with the axes merged that broadcast alike."""
    rank = max(map(len, shapes))
    aligned = [[1] * (rank - len(shape)) + shape for shape in shapes]
    axes = list(zip(*aligned, strict=True))
    result = [min(axis, key=lambda n: (n == 1, not isinstance(n, int))) for axis in axes]
    runs = _runs([None if set(axis) == {1} else [n == 1 for n in axis] for axis in axes])
    return result, [_merged(shape, runs) if rank else [] for shape in aligned]


def _shape(node: ir.Node, x: Packed) -> list[Packed]:
    picked = x.shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    return [Packed(sizes.vector(picked), [len(picked)])]


def _reshape(node: ir.Node, x: Packed, target: Packed) -> list[Packed]:
    shape = layout.target_sizes(node, x.shape, target.var)
    if -1 in shape:
        rest = product(size for size in shape if size != -1)
        left = mb.floor_div(x=sizes.vector([product(x.shape)]), y=sizes.vector([rest]))
        shape[shape.index(-1)] = sizes.elements(left)[0]
    return [Packed(x.var, shape)]


def _flatten(node: ir.Node, x: Packed) -> list[Packed]:
    axis = node.attributes.get_int("axis", 1)
    return [Packed(x.var, [product(x.shape[:axis]), product(x.shape[axis:])])]


def _squeeze(node: ir.Node, x: Packed, axes: Packed | None = None) -> list[Packed]:
    if axes is None:
        return [Packed(x.var, [size for size in x.shape if size != 1])]
    gone = {axis % len(x.shape) for axis in integers(axes.var)}
    return [Packed(x.var, [size for axis, size in enumerate(x.shape) if axis not in gone])]


def _unsqueeze(node: ir.Node, x: Packed, axes: Packed) -> list[Packed]:
    shape, added = list(x.shape), integers(axes.var)
    for axis in sorted(axis % (len(x.shape) + len(added)) for axis in added):
        shape.insert(axis, 1)
    return [Packed(x.var, shape)]


def _transpose(node: ir.Node, x: Packed) -> list[Packed]:
    """Move one run of axes into place at a time, until the rest is a transpose of few axes."""
    full = node.attributes.get_ints("perm", range(len(x.shape))[::-1])
    wanted = [axis for axis in full if x.shape[axis] != 1]
    y, order = x.var, sorted(wanted)
    while order != wanted:
        runs = _runs([wanted.index(axis) - place for place, axis in enumerate(order)])
        groups = [[order[place] for place in run] for run in runs]
        if len(groups) <= MAX_RANK:
            perm = sorted(range(len(groups)), key=lambda index: wanted.index(groups[index][0]))
        else:
            done = 1 if groups[0][0] == wanted[0] else 0
            following = wanted[len(groups[0]) if done else 0]
            due = next(index for index, group in enumerate(groups) if group[0] == following)
            parts = groups[:done], groups[done:due], groups[due : due + 1], groups[due + 1 :]
            groups, perm = [list(itertools.chain(*part)) for part in parts], [0, 2, 1, 3]
        y = sizes.transpose(sizes.reshape(y, _merged(x.shape, groups)), perm)
        order = [axis for index in perm for axis in groups[index]]
    return [Packed(y, [x.shape[axis] for axis in full])]


def _elementwise(node: ir.Node, *xs: Packed | None) -> list[Packed]:
    shape, merged = _broadcast(*(x.shape if x else [] for x in xs))
    views = [x and (x.view(to) if x.shape else x.var) for x, to in zip(xs, merged, strict=True)]
    return [Packed(LOWERINGS[node.op_type].lower(node, *views), shape)]


def _expand(node: ir.Node, x: Packed, target: Packed) -> list[Packed]:
    shape = sizes.refined(_broadcast(x.shape, sizes.elements(target.var))[0], node.outputs[0])
    old, new = _broadcast(x.shape, shape)[1]
    repeats = [wanted if size == 1 else 1 for size, wanted in zip(old, new, strict=True)]
    return [Packed(layout.tiled(x.view(old), repeats), shape)]


def _concat(node: ir.Node, *xs: Packed) -> list[Packed]:
    axis = node.attributes["axis"].as_int()
    return [xs[0].replaced(axis, *_lower_with(node, *(x.around(axis) for x in xs), axis=1))]


def _along_axis(default: int, node: ir.Node, x: Packed, *others: Packed) -> list[Packed]:
    axis = node.attributes.get_int("axis", default)
    results = _lower_with(node, x.around(axis), *(other and other.var for other in others), axis=1)
    return [x.replaced(axis, y) for y in results]


def _gather(node: ir.Node, x: Packed, indices: Packed) -> list[Packed]:
    axis = node.attributes.get_int("axis", 0)
    [y] = _lower_with(node, x.around(axis), indices.view([-1]), axis=1)
    return [x.replaced(axis, y, indices.shape)]


def _slice(node: ir.Node, x: Packed, *arguments: Packed | None) -> list[Packed]:
    for axis, limits in layout.slice_limits(*(given and given.var for given in arguments)).items():
        y = x.around(axis)
        x = x.replaced(axis, sizes.sliced(y, {1: layout.cut(sizes.known(y)[1], *limits)}))
    return [x]


def _pad(
    node: ir.Node, x: Packed, pads: Packed, value: Packed | None = None, axes: Packed | None = None
) -> list[Packed]:
    chosen = integers(axes.var) if axes else range(len(x.shape))
    amounts = sizes.elements(pads.var)
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if not all(isinstance(amount, int) and amount == 0 for amount in (before, after)):
            middle = sizes.vector([0, before, 0, 0, after, 0])
            x = x.replaced(axis, *_lower_with(node, x.around(axis), middle, value and value.var))
    return [x]


def _scatter_nd(node: ir.Node, x: Packed, indices: Packed, updates: Packed) -> list[Packed]:
    *places, depth = indices.shape
    rows = indices.view([product(places), depth])
    [y] = _lower_with(node, x.view(), rows, updates.view([product(places), *x.shape[depth:]]))
    return [Packed(y, x.shape)]


def _reduce(node: ir.Node, x: Packed, axes: Packed | None = None) -> list[Packed]:
    every = range(len(x.shape))
    chosen = {axis % len(every) for axis in (integers(axes.var) if axes else ())}
    if not chosen and not node.attributes.get_int("noop_with_empty_axes", 0):
        chosen = set(every)
    runs = _runs([axis in chosen for axis in every])
    reduced = sizes.vector([index for index, run in enumerate(runs) if run[0] in chosen])
    [y] = _lower_with(node, x.view(_merged(x.shape, runs)), reduced, keepdims=1)
    kept = [a for a in every if a not in chosen or node.attributes.get_int("keepdims", 1) != 0]
    return [Packed(y, [1 if axis in chosen else x.shape[axis] for axis in kept])]


def _matmul(node: ir.Node, a: Packed, b: Packed) -> list[Packed]:
    if min(len(a.shape), len(b.shape)) < 2:
        raise Unsupported("it multiplies a tensor of high rank by a vector")
    batch, (first, second) = _broadcast(a.shape[:-2], b.shape[:-2])
    [y] = _lower_with(node, a.view(first + a.shape[-2:]), b.view(second + b.shape[-2:]))
    return [Packed(y, [*batch, a.shape[-2], b.shape[-1]])]


RULES: dict[str, Callable[..., list[Packed]]] = {
    **dict.fromkeys(ELEMENTWISE & LOWERINGS.keys(), _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), functools.partial(_along_axis, -1)),
    "Split": functools.partial(_along_axis, 0),
    "Shape": _shape,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    "Pad": _pad,
    "ScatterND": _scatter_nd,
    "MatMul": _matmul,
}
