"""How far each norm's results are from what it was trained to give, and the inputs' gradients."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.runners import backward_runner
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.norms import NormParameters, read_norm
from normfold.runtime.graph.values import fixed_shape, op
from normfold.runtime.graph.walk import backward_slice, reads
from normfold.runtime.training.gradients import GRADIENTS, differentiate
from normfold.runtime.training.tape import Grads, Tape, shape

_LEAST_COVER = 1 / 3  # Of the layers must lie before some norm, or the norms say too little.
_FAINTEST = 1e-6  # A channel that a norm scales down this far is dead.


def telling_norms(graph: ir.Graph, nodes: Collection[ir.Node] | None = None) -> list[ir.Node]:
    """The trained norms among the nodes, or none if they see too few of the layers."""
    norms = [
        node
        for node in graph
        if (nodes is None or node in nodes) and (norm := read_norm(node)) is not None
        if _deviations(norm).any() and (norm.mean.any() or (norm.variance != 1).any())
    ]
    seen = backward_slice(list(graph), [node.outputs[0] for node in norms])
    layers = [sum(read_linear(node) is not None for node in some) for some in (seen, graph)]
    return norms if layers[0] >= _LEAST_COVER * layers[1] else []


def _deviations(norm: NormParameters) -> Array:
    """Of each channel of the result; 0 for one that is dead."""
    with np.errstate(invalid="ignore"):
        deviations = np.abs(norm.scale) * np.sqrt(norm.variance)
    alive = (norm.variance > norm.epsilon / 10) & (deviations > _FAINTEST)
    return np.where(alive, deviations, 0)


class MomentGradients:
    """Runs a model of fixed sizes to its last norm and back. It takes the model apart.

    Moments are the mean and the mean square of each channel of each norm's result.
    """

    def __init__(self, model: ir.Model, names: Sequence[str]) -> None:
        graph = model.graph
        inputs = [value for value in graph.inputs if value.name in names]
        nodes = telling_norms(graph, _differentiable(graph, inputs))
        if not nodes:
            raise NormfoldError("No gradient leads from the norms to the inputs.")
        norms = [norm for norm in map(read_norm, nodes) if norm is not None]
        self._names = names
        self._wanted = np.concatenate([_deviations(norm) for norm in norms])
        self._betas = np.concatenate([norm.beta for norm in norms])
        self._norms = np.repeat(np.arange(len(norms)), [len(norm.beta) for norm in norms])

        moments = _add_moments(graph, [node.outputs[0] for node in nodes])
        slope = ir.val("#slope", ir.DataType.FLOAT, shape(moments))
        forward = backward_slice(list(graph), [moments])
        rules = {node: _norm_gradient for node in forward if read_norm(node)}
        tape = differentiate(forward, inputs, moments, slope, rules)
        results = [tape.op("Identity", tape.gradient(x), name=f"#{x.name}", like=x) for x in inputs]
        self._run = backward_runner(model, tape, slope, [moments, *results])

    def run(self, feeds: Tensors, seen: Array | None) -> tuple[Array, dict[str, Array]]:
        """This run's moments, and the gradients of the mismatch of those `seen` in all runs."""
        slope = np.zeros(2 * len(self._wanted)) if seen is None else self._slope(seen)
        results = self._run({**feeds, "#slope": slope.astype(np.float32)})
        gradients = {name: np.nan_to_num(results[f"#{name}"]) for name in self._names}
        return results["#moments"].astype(np.float64), gradients

    def _slope(self, moments: Array) -> Array:
        """Of the sum over norms of the root mean square of their misses, in deviations."""
        mean, square = moments.reshape(2, -1)
        alive = self._wanted > 0
        unit = np.where(alive, self._wanted, 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0) + (unit / 10) ** 2)
        shift = alive * (mean - self._betas) / unit
        spread = alive * (deviation / unit - np.hypot(1, 0.1))
        misses = np.bincount(self._norms, shift**2 + spread**2) * np.bincount(self._norms, alive)
        weight = 1 / (unit * (np.sqrt(misses[self._norms]) + 1e-6))
        by_square = weight * spread / (2 * deviation)
        return np.concatenate([weight * shift - 2 * mean * by_square, by_square])


def _differentiable(graph: ir.Graph, inputs: Sequence[ir.Value]) -> set[ir.Node]:
    """The nodes that the inputs reach, and only through ops with a gradient rule.

    Inputs of bytes become floats, as do the tensors that only move those.
    """
    active, blocked, found = set(inputs), set[ir.Value](), set()
    for value in inputs:
        value.dtype = ir.DataType.FLOAT
    for node in graph:
        given = reads(node)
        if op(node) in ("Transpose", "Slice", "Gather", "Reshape") and given[0] in active:
            node.outputs[0].type = given[0].type
        floats = [y for y in node.outputs if y.dtype is None or y.dtype.is_floating_point()]
        if not blocked.isdisjoint(given):
            blocked.update(node.outputs)
        elif floats and not active.isdisjoint(given):
            if (op(node) in GRADIENTS or read_norm(node)) and fixed_shape(floats[0]) is not None:
                active.update(floats)
                found.add(node)
            else:
                blocked.update(node.outputs)
    return found


def _add_moments(graph: ir.Graph, tensors: Sequence[ir.Value]) -> ir.Value:
    b = Builder(graph, "#moments", inferring=True)
    means, squares = [], []
    for y in tensors:
        rows, channels, *_ = shape(y)
        planes = b.op("Reshape", y, [rows, channels, -1])
        means.append(b.op("ReduceMean", b.op("ReduceMean", planes, [2]), [0, 2], keepdims=0))
        total = b.op("ReduceMean", b.op("ReduceSumSquare", planes, [2]), [0, 2], keepdims=0)
        squares.append(b.op("Mul", total, 1 / shape(planes)[2]))
    return b.op("Concat", *means, *squares, axis=0, name="#moments")


def _norm_gradient(tape: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    norm = read_norm(node)
    assert norm is not None
    scale = norm.scale.reshape(-1, *[1] * (len(shape(dy)) - 2))
    return (tape.op("Mul", dy, scale.astype(np.float32)),)
