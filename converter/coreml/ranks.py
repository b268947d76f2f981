"""Rewriting the parts of a graph whose tensors have more axes than Core ML's five.

Pixel shuffles and window attention reshape to six or more axes, do little there, and reshape
back. Neighbouring axes that an op treats alike can be merged, so each such op becomes the same op
between two reshapes, and the tensor of high rank is never made.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from normfold.converter.coreml.mil import MAX_RANK
from normfold.converter.coreml.sizes import declared
from normfold.runtime.graphs import add_constant, constant, label

Shape = list[int]
"""A flexible size is -1, and so is its product with others."""

_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_ELEMENTWISE = {
    "Abs", "Add", "And", "Cast", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor",
    "Gelu", "Greater", "HardSigmoid", "HardSwish", "LeakyRelu", "Less", "Log", "Max", "Min", "Mul",
    "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Sub",
    "Sum", "Tanh", "Where",
}  # fmt: skip


class _Impossible(Exception):
    """The node stays, and the check for support then refuses it by name."""


class _Rewriter:
    def __init__(self, graph: ir.Graph, node: ir.Node, stand_ins: dict[ir.Value, ir.Value]) -> None:
        self.graph, self.node, self.stand_ins = graph, node, stand_ins
        self.nodes: list[ir.Node] = []

    def op(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[ir.Value]:
        name = f"{label(self.node)}.{len(self.nodes)}"
        values = [
            x if isinstance(x, ir.Value | None) else self._integers(f"{name}.{slot}", x)
            for slot, x in enumerate(inputs)
        ]
        self.nodes.append(ir.node(op, values, attributes, num_outputs=outputs, name=name))
        for index, value in enumerate(self.nodes[-1].outputs):
            value.name = f"{name}.merged{index}"
        return list(self.nodes[-1].outputs)

    def _integers(self, name: str, values: Sequence[int]) -> ir.Value:
        return add_constant(self.graph, name, values, ir.DataType.INT64)

    def view(self, x: ir.Value | None, shape: Shape) -> ir.Value:
        assert x is not None
        if len(shape) > MAX_RANK or shape.count(-1) > 1:
            raise _Impossible
        return self.op("Reshape", self.stand_ins.get(x, x), shape)[0]

    def again(self, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        """The node's own op, with some attributes changed."""
        kept = {**self.node.attributes, **attributes}
        return self.op(self.node.op_type, *inputs, outputs=len(self.node.outputs), **kept)


def lower_ranks(graph: ir.Graph) -> bool:
    """Rewrite what can be, and say whether anything was; the graph then needs canonicalising."""
    stand_ins: dict[ir.Value, ir.Value] = {}  # The same numbers in the same order, in few axes.
    changed = False
    for node in list(graph):
        rule = _rule(node)
        if rule is None or not any(map(_is_high, (*node.inputs, *node.outputs))):
            continue
        rewriter = _Rewriter(graph, node, stand_ins)
        try:
            results = [
                result if _is_high(value) else rewriter.view(result, _shape(value))
                for value, result in zip(node.outputs, rule(rewriter, node), strict=True)
            ]
        except _Impossible:
            continue
        graph.insert_before(node, rewriter.nodes)
        for value, result in zip(node.outputs, results, strict=True):
            if _is_high(value):
                stand_ins[value] = result
            else:
                result.name, result.type, result.shape = value.name, value.type, value.shape
                value.replace_all_uses_with(result, replace_graph_outputs=True)
                value.name = f"{value.name}.unused"
        changed = True
    return changed


def _is_high(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and len(value.shape) > MAX_RANK


def _shape(value: ir.Value | None) -> Shape:
    if (shape := declared(value)) is None:
        raise _Impossible
    return [-1 if size is None else size for size in shape]


def _integers(value: ir.Value | None) -> list[int]:
    if (array := constant(value)) is None:
        raise _Impossible
    return [int(number) for number in array.ravel()]


def _product(sizes: Sequence[int]) -> int:
    return -1 if -1 in sizes else math.prod(sizes)


def _runs(kinds: Sequence[Any]) -> list[list[int]]:
    """Runs of neighbouring axes of one kind; an axis of kind None fits any run."""
    axes = [axis for axis, kind in enumerate(kinds) if kind is not None] or [0]
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]


def _merged(shape: Shape, runs: list[list[int]]) -> Shape:
    return [_product([shape[axis] for axis in run]) for run in runs]


def _around(shape: Shape, axis: int) -> Shape:
    return [_product(shape[:axis]), shape[axis], _product(shape[axis:][1:])]


def _reshape(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
    assert node.inputs[0] is not None
    return [r.stand_ins.get(node.inputs[0], node.inputs[0])]


def _transpose(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
    """Move one run of axes into place at a time, until the rest is a transpose of few axes."""
    x, shape = _reshape(r, node)[0], _shape(node.inputs[0])
    wanted = [a for a in node.attributes.get_ints("perm", range(len(shape))[::-1]) if shape[a] != 1]
    order = sorted(wanted)
    while order != wanted:
        runs = _runs([wanted.index(axis) - place for place, axis in enumerate(order)])
        groups = [[order[place] for place in run] for run in runs]
        if len(groups) <= MAX_RANK:
            perm = sorted(range(len(groups)), key=lambda index: wanted.index(groups[index][0]))
        else:
            done = int(groups[0][0] == wanted[0])
            following = wanted[len(groups[0]) * done]
            due = next(index for index, group in enumerate(groups) if group[0] == following)
            parts = groups[:done], groups[done:due], groups[due : due + 1], groups[due + 1 :]
            groups, perm = [list(itertools.chain(*part)) for part in parts], [0, 2, 1, 3]
        [x] = r.op("Transpose", r.view(x, _merged(shape, groups)), perm=perm)
        order = [axis for index in perm for axis in groups[index]]
    return [x]


def _broadcast(node: ir.Node, operands: Sequence[ir.Value | None]) -> tuple[list[Shape], Shape]:
    """The shapes of the operands and the result, merged where all broadcast alike."""
    result = _shape(node.outputs[0])
    shapes = [[1] * (len(result) - len(shape)) + shape for shape in map(_shape, operands)]
    runs = _runs(
        [None if n == 1 else [shape[i] == 1 for shape in shapes] for i, n in enumerate(result)]
    )
    return [_merged(shape, runs) for shape in shapes], _merged(result, runs)


def _elementwise(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
    operands = [x for x in node.inputs if x is not None and _shape(x)]
    shapes = dict(zip(operands, _broadcast(node, operands)[0], strict=True))
    return r.again(*(r.view(x, shapes[x]) if x in shapes else x for x in node.inputs))


def _expand(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
    [shape], result = _broadcast(node, node.inputs[:1])
    if any(old == 1 and new == -1 for old, new in zip(shape, result, strict=True)):
        raise _Impossible
    return r.again(r.view(node.inputs[0], shape), [max(size, 1) for size in result])


def _along_axis(default: int, data: slice) -> "Rule":
    """An op that works along its `axis` attribute, on the inputs that `data` picks."""

    def rule(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
        axis, inputs = node.attributes.get_int("axis", default), list(node.inputs)
        inputs[data] = [r.view(x, _around(_shape(x), axis)) for x in inputs[data]]
        if node.op_type == "Gather":
            inputs[1] = r.view(inputs[1], [-1]) if _shape(inputs[1]) else inputs[1]
        return r.again(*inputs, axis=1)

    return rule


def _slice(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
    x, shape, result = node.inputs[0], _shape(node.inputs[0]), _shape(node.outputs[0])
    starts, ends, axes, steps = (*node.inputs[1:], None, None)[:4]
    count = len(_integers(starts))
    chosen = range(count) if axes is None else _integers(axes)
    strides = [1] * count if steps is None else _integers(steps)
    for axis, *cut in zip(chosen, _integers(starts), _integers(ends), strides, strict=True):
        [x] = r.op("Slice", r.view(x, _around(shape, axis)), cut[:1], cut[1:2], [1], cut[2:])
        shape[axis] = result[axis]
    assert x is not None
    return [x]


def _reduce(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
    shape = _shape(node.inputs[0])
    axes = {axis % len(shape) for axis in _integers((*node.inputs, None)[1])}
    if not axes:
        raise _Impossible
    runs = _runs([axis in axes for axis in range(len(shape))])
    reduced = [index for index, run in enumerate(runs) if run[0] in axes]
    return r.again(r.view(node.inputs[0], _merged(shape, runs)), reduced, keepdims=1)


def _matmul(r: _Rewriter, node: ir.Node) -> list[ir.Value]:
    rank, shapes = len(_shape(node.outputs[0])), list(map(_shape, node.inputs))
    if min(map(len, shapes)) < 2:
        raise _Impossible
    a, b = ([1] * (rank - len(shape)) + shape for shape in shapes)
    runs = _runs(
        [None if m == n == 1 else (m == 1, n == 1) for m, n in zip(a[:-2], b[:-2], strict=True)]
    )
    pairs = zip(node.inputs, (a, b), strict=True)
    return r.again(*(r.view(x, _merged(shape, runs) + shape[-2:]) for x, shape in pairs))


Rule = Callable[[_Rewriter, ir.Node], list[ir.Value]]

_RULES: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"), _reduce),
    "Transpose": _transpose,
    "Expand": _expand,
    "Slice": _slice,
    "MatMul": _matmul,
    "Concat": _along_axis(0, slice(None)),
    "Split": _along_axis(0, slice(1)),
    "Gather": _along_axis(0, slice(1)),
    "Softmax": _along_axis(-1, slice(1)),
    "LogSoftmax": _along_axis(-1, slice(1)),
}


def _rule(node: ir.Node) -> Rule | None:
    return None if node.domain else _RULES.get(node.op_type)
