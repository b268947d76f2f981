"""The parts of an output: quantities that share a tensor, and must not be judged as one.

A detector's scores beside its boxes in pixels are the usual case. Where each part ends up is found
by sending its number through the same Concat, reshapes and gathers as its data.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph import ops
from normfold.runtime.graph.builder import Builder, Operand
from normfold.runtime.graph.values import constant, is_constant, maker, op, operands, origin, sizes
from normfold.runtime.graph.walk import subgraphs, values_of

_SMALL_OUTPUT = 64  # Numbers a sample; a larger output is not searched for lone sums.
_GAP = 30  # Slices this many times smaller than the next are another quantity.
_LEAST_IN_SLICE = 8  # Fewer numbers say little about a slice's magnitude.

_MOVES = ops.SELECTIONS | {"Cast"}
_SQUASHING = {"HardSigmoid", "Sigmoid", "Softmax"}
_KEEPS_RANGE = _MOVES | ops.RESAMPLING | {"AveragePool", "MaxPool", "ReduceMax", "ReduceMean"}
_ONE_QUANTITY = ops.LINEAR | ops.NORMS | ops.UNARY | ops.RECURRENT | ops.REDUCTIONS
_ONE_QUANTITY |= ops.POOLS | ops.GLOBAL_POOLS | ops.ALONG_AXIS | {"Clip", "PRelu"}


@dataclass(frozen=True)
class Parts:
    """How one run's output divides. The default is that of an output with no graph.

    `floors` are the least norms to measure against. `labels` holds each number's part, and `terms`
    the sum of the squares of the terms that add up to it. An output that is `mixed` may hold
    quantities that the graph does not tell apart.
    """

    names: Sequence[str | None] = (None,)
    floors: Sequence[float] = (0.0,)
    labels: Array | None = None
    terms: Array | None = None
    mixed: bool = True


@dataclass(frozen=True)
class Slices:
    """Parts that are told apart by magnitude: `groups` has the part of each index of `axis`."""

    axis: int
    groups: Array

    def parts(self, array: Array) -> Parts:
        """A faint slice is measured as a probability is, unless the whole is fainter still."""
        count, labels = int(self.groups.max()) + 1, np.zeros((), np.intp)
        if array.ndim > self.axis and array.shape[self.axis] == len(self.groups):
            labels = self.groups.reshape(-1, *[1] * (array.ndim - self.axis - 1))
        names = [self._name(np.flatnonzero(self.groups == group)) for group in range(count)]
        floor = min(1.0, float(np.abs(array[np.isfinite(array)]).max(initial=0)))
        floors = [floor] * (count - 1) + [0.0]
        return Parts(names, floors, np.broadcast_to(labels, array.shape))

    def _name(self, indices: Array) -> str:
        first, last = indices[0], indices[-1]
        if last - first + 1 == len(indices):
            return f"[{':, ' * self.axis}{first}:{last + 1}]"
        return f"[{':, ' * self.axis}{first} and {len(indices) - 1} more]"


def slices_by_magnitude(array: Array, batched: bool) -> Slices | None:
    """The slices of the axis with the widest gap in magnitude, if any is wide enough."""
    squares = np.square(np.nan_to_num(array, posinf=0, neginf=0), dtype=np.float64)
    best, widest = None, float(_GAP)
    for axis, length in enumerate(array.shape):
        if axis < batched or length < 2 or array.size < _LEAST_IN_SLICE * length:
            continue
        levels = np.sqrt(squares.mean(axis=tuple(a for a in range(array.ndim) if a != axis)))
        ordered = np.sort(levels[levels > 0])
        gaps = ordered[1:] / ordered[:-1]
        if gaps.max(initial=0) > widest:
            groups = np.searchsorted(ordered[1:][gaps > _GAP], levels, side="right")
            best, widest = Slices(axis, groups), gaps.max()
    return best


class PartFinder:
    """Gives the parts of some tensors of a model, for the inputs of a run."""

    def __init__(self, model: ir.Model, names: Iterable[str]) -> None:
        values = {value.name: value for value in values_of(model.graph)}
        self._model = model
        self._known: dict[str, Parts] = {}
        self._joined: list[str] = []
        self._summed: list[str] = []
        self._follows_data = False
        self._last: tuple[list[tuple[int, ...]], dict[str, Parts]] | None = None
        for name in names:
            moves, leaves = joined_from(values[name])
            floors = [_probability_scale(leaf) for leaf in leaves]
            if len(leaves) > 1:
                self._joined.append(name)
                self._known[name] = Parts([leaf.name for leaf in leaves], floors, mixed=False)
                self._follows_data |= any(map(_picks_by_data, moves))
            else:
                mixed = not floors[0] and op(maker(leaves[0])) not in _ONE_QUANTITY
                self._known[name] = Parts(floors=floors, mixed=mixed)
            if _is_small(values[name]) and any(map(_path_to_sum, leaves)):
                self._summed.append(name)
                self._follows_data = True

    def __call__(self, feeds: Tensors) -> dict[str, Parts]:
        if not (self._joined or self._summed):
            return self._known
        shapes = [np.shape(array) for array in feeds.values()]
        if self._follows_data or self._last is None or self._last[0] != shapes:
            self._last = shapes, self._find(feeds)
        return self._last[1]

    def _find(self, feeds: Tensors) -> dict[str, Parts]:
        try:
            results = self._run(feeds)
        except NormfoldError:  # An opset or a type that the added nodes do not suit.
            self._known |= {name: Parts() for name in self._joined}
            self._joined, self._summed = [], []
            return self._known
        found = dict(self._known)
        for name in self._joined:
            found[name] = replace(found[name], labels=results[f"{name}#labels"].astype(np.intp))
        for name in self._summed:
            found[name] = replace(found[name], terms=results[f"{name}#terms"])
        return found

    @cached_property
    def _run(self) -> Runner:
        model = self._model.clone()
        values = {value.name: value for value in values_of(model.graph)}
        b = Builder(model.graph, "#parts", taken=values)

        def terms(leaf: ir.Value, _: int) -> ir.Value:
            zeros, path = _filled(b, leaf, 0), _path_to_sum(leaf)
            return b.op("Add", zeros, _squared_terms(b, path)) if path else zeros

        for name in self._joined:
            labels = _moved_like(b, values[name], lambda leaf, part: _filled(b, leaf, part))
            model.graph.outputs.append(b.op("Identity", labels, name=f"{name}#labels"))
        for name in self._summed:
            squares = _moved_like(b, values[name], terms)
            model.graph.outputs.append(b.op("Identity", squares, name=f"{name}#terms"))
        return exact_runner(model)


def _data_inputs(node: ir.Node | None) -> list[ir.Value]:
    """The inputs whose numbers a node only moves."""
    if node is None:
        return []
    return operands(node) if op(node) == "Concat" else operands(node)[: op(node) in _MOVES]


def joined_from(value: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that only move numbers into a value, in order, and the values they start from."""
    moves: set[ir.Node] = set()
    leaves: dict[ir.Value, None] = {}
    waiting = [value]
    while waiting:
        current = waiting.pop()
        if (node := maker(current)) is None or not _data_inputs(node):
            leaves[current] = None
        elif node not in moves:
            moves.add(node)
            waiting += reversed(_data_inputs(node))
    return [node for node in value.graph or () if node in moves], list(leaves)


def _picks_by_data(node: ir.Node) -> bool:
    gathers = op(node) in ("Gather", "GatherElements", "GatherND")
    return gathers and not is_constant(node.inputs[1])


def _is_small(value: ir.Value) -> bool:
    return math.prod(size or 1 for size in (sizes(value) or ())[1:]) <= _SMALL_OUTPUT


def _probability_scale(value: ir.Value | None) -> float:
    """1 for probabilities, 100 for the same in percent, and 0 for anything else."""
    value = origin(value, _KEEPS_RANGE | {"TopK"})
    if (node := maker(value)) is None:
        return 0.0
    if op(node) in _SQUASHING or (op(node) == "Exp" and op(maker(node.inputs[0])) == "LogSoftmax"):
        return 1.0
    if op(node) == "Concat":
        return min(map(_probability_scale, node.inputs))
    if op(node) == "If":
        slot = [output is value for output in node.outputs].index(True)
        return min(_probability_scale(arm.outputs[slot]) for arm in subgraphs(node))
    if op(node) not in ("Mul", "Sub"):
        return 0.0
    first, second = (_scalar(x) or _probability_scale(x) for x in node.inputs)
    return first * second if op(node) == "Mul" else float(first == second == 1)


def _scalar(value: ir.Value | None) -> float:
    array = constant(value)
    return abs(float(array.item())) if array is not None and array.size == 1 else 0.0


def _path_to_sum(value: ir.Value) -> list[ir.Node]:
    """The sum that a value is a shifted or scaled copy of, and the nodes from there; or none."""
    path: list[ir.Node] = []
    while (node := maker(value)) is not None:
        path.insert(0, node)
        if op(node) in ops.LINEAR or op(node) in ("GlobalAveragePool", "ReduceMean", "ReduceSum"):
            return path
        varying = [x for x in operands(node) if not is_constant(x)]
        if op(node) in ops.VIEWS or op(node) in ("Cast", "Relu", "Tanh"):
            value = operands(node)[0]
        elif (op(node) in ("Add", "Mul", "Sub") and len(varying) == 1) or (
            op(node) == "Div" and varying == operands(node)[:1]
        ):
            value = varying[0]
        else:
            break
    return []


def _squared_terms(b: Builder, path: list[ir.Node]) -> ir.Value:
    """For y = Σ x·w, that is Σ x²·w². A constant shift is no term: it may be an offset."""

    def squared(value: ir.Value) -> ir.Value:
        single = b.op("Cast", value, to=int(ir.DataType.FLOAT))
        return b.op("Mul", single, single)

    total, inputs = path[0], operands(path[0])
    if op(total) in ops.LINEAR:
        bias = [np.zeros(1, np.float32)] * (op(total) == "Gemm")
        (result,) = _copy(b, total, [*map(squared, inputs[:2]), *bias])
    else:
        (result,) = _copy(b, total, [squared(inputs[0]), *inputs[1:]])
    for node in path[1:]:
        if op(node) in ops.VIEWS:
            (result,) = _copy(b, node, [result, *node.inputs[1:]])
        elif op(node) in ("Div", "Mul"):
            result = b.op(node.op_type, result, squared(*filter(is_constant, operands(node))))
        elif op(node) == "Tanh":
            result = b.op("Min", result, np.ones((), np.float32))
    return result


def _filled(b: Builder, like: ir.Value, number: int) -> ir.Value:
    fill = ir.tensor(np.full(1, number, np.float32))
    return b.op("ConstantOfShape", b.op("Shape", like), value=fill)


def _copy(b: Builder, node: ir.Node, inputs: Sequence[Operand]) -> list[ir.Value]:
    outputs = [ir.Value(name=b.unique(f"{b.scope}.{node.op_type}")) for _ in node.outputs]
    b.node(node.op_type, inputs, outputs, outputs[0].name, **node.attributes)
    return outputs


def _moved_like(
    b: Builder, value: ir.Value, stand_in: Callable[[ir.Value, int], ir.Value]
) -> ir.Value:
    """What a value would be with a stand-in for each of its parts."""
    moves, leaves = joined_from(value)
    twins = {leaf: stand_in(leaf, part) for part, leaf in enumerate(leaves)}
    for node in moves:
        data = [twins[x] for x in _data_inputs(node)]
        made = data if op(node) == "Cast" else _copy(b, node, [*data, *node.inputs[len(data) :]])
        twins.update(zip(node.outputs, made, strict=True))
    return twins[value]
