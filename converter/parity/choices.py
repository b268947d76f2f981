"""Selections and thresholds, where a near tie may fall either way.

The reference's choosing nodes are handed the candidate's operands, if those are within rounding of
its own. It then makes the candidate's choices, but by its own rule: another op, threshold or order
in the candidate still shows in the outputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.metric import run_error, squeezed
from normfold.converter.parity.parts import PartFinder, Parts
from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.emulation import widen
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph import ops
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.dtypes import HALVES
from normfold.runtime.graph.values import constant, op
from normfold.runtime.graph.walk import backward_slice, reads, values_of

_ROUNDING = {"Cast", "Ceil", "Floor", "Round"}
_LISTING = {"NonMaxSuppression", "NonZero", "TopK"}
_PASSING_ON = {"Shrink", "ThresholdedRelu", "TopK"}  # Their first result is still real numbers.
_CHOOSING = ops.COMPARISONS | _ROUNDING | _LISTING | _PASSING_ON
_CHOOSING |= {"ArgMax", "ArgMin", "Hardmax", "Sign"}
_NOT_REAL = ops.SIZE_READERS | {"DynamicQuantizeLinear", "IsInf", "IsNaN", "QuantizeLinear"}

_MOST_STAGES = 8  # Choices that can be paired only once earlier ones have been followed.
_PEAK_MARGIN = 10  # Single numbers are this much further off than the norm, as at a mask's edges.
_THRESHOLD_ROUNDING = 2.0**-8  # A constant threshold, stored as bfloat16 at worst.
_SIGNALS = 4  # As in the measure, an offset counts only up to so many times the signal on it.
_LEAST_FOR_SIGNAL = 4
# Each run's noise and common shift, as shares of the limit. A rounded threshold acts as a shift.
_NUDGES = [(1 / 2, 0.0)] * 12 + [(1 / 8, 0.0), (1 / 32, 0.0)] * 4 + [(0, 1 / 4), (0, -1 / 4)]


@dataclass(frozen=True)
class _Operand:
    """Input `slot` of the graph's node at `place`. A `threshold` is a constant."""

    place: int
    slot: int
    name: str
    rounds: bool
    threshold: Array | None

    def feed(self, role: str) -> str:
        return f"#{role}.{self.place}.{self.slot}"


def _chooses(node: ir.Node) -> bool:
    if op(node) == "Cast":
        return not ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    return op(node) in _CHOOSING


def _choosing_operands(graph: ir.Graph) -> list[_Operand]:
    """Only where rounding can reach: arithmetic on sizes, indices and counts has no ties."""
    inexact = {x for x in graph.inputs if x.dtype is not None and x.dtype.is_floating_point()}
    found = []
    for place, node in enumerate(graph):
        reached = not inexact.isdisjoint(reads(node))
        if reached and _chooses(node):
            for slot, value in enumerate(node.inputs):
                fixed = constant(value)
                limit = fixed if fixed is not None and fixed.dtype.kind not in "biu" else None
                if value is not None and (value in inexact or limit is not None):
                    found.append(
                        _Operand(place, slot, str(value.name), op(node) in _ROUNDING, limit)
                    )
            inexact.update(node.outputs[: op(node) in _PASSING_ON])
        elif op(node) in ops.LINEAR | ops.NORMS | ops.RECURRENT or (
            reached and op(node) not in _NOT_REAL
        ):
            inexact.update(node.outputs)
    return found


def _outputs_after(graph: ir.Graph, starts: set[ir.Node]) -> set[str]:
    reached: set[ir.Value] = set()
    for node in graph:
        if node in starts or (reached and not reached.isdisjoint(reads(node))):
            reached.update(node.outputs)
    return {str(value.name) for value in graph.outputs if value in reached}


def _is_whole(array: Array) -> bool:
    """Ids and pixels stored as floats are exact: to round one is a fault, not a tie."""
    return bool(np.all(array == np.rint(array)))


class Choices:
    """The choosing nodes of a model's main graph. With `rounding`, its float16 is emulated.

    `outputs` are those that depend on a choice, and `lists` those in which a choice may change
    the order or number of rows.

    A model that is itself in question is given some `usual` feeds. Its nudges then stay small
    beside what those make its operands vary by, or a dead layer would make a tie of every choice.
    """

    def __init__(self, model: ir.Model, rounding: bool, usual: Iterable[Tensors] = ()) -> None:
        self._model, self._rounding, self._usual = model, rounding, usual
        self._operands = _choosing_operands(model.graph)
        self._varying = [x for x in self._operands if x.threshold is None]
        nodes = list(model.graph) if self._operands else []
        choosing = {nodes[x.place] for x in self._operands}
        self.outputs = _outputs_after(model.graph, choosing)
        listing = {node for node in nodes if op(node) in _LISTING or op(node) == "Compress"}
        self.lists = self.outputs & _outputs_after(model.graph, listing)

    def first_operands(self, output: ir.Value) -> list[str]:
        """The tensors that are chosen by on the way to an output, before any list is made."""
        nodes = list(self._model.graph)
        before = set(backward_slice(nodes, [output]))
        listed: set[ir.Value] = set()
        for node in nodes:
            if op(node) in _LISTING or op(node) == "Compress" or not listed.isdisjoint(reads(node)):
                listed.update(node.outputs)
        places = ((x, nodes[x.place]) for x in self._varying)
        return [
            x.name for x, node in places if node in before and node.inputs[x.slot] not in listed
        ]

    def look(self, feeds: Tensors) -> tuple[Tensors, list[list[Array]]]:
        """A run's outputs, and the operands of each choosing node."""
        results = {**feeds, **self._plain(feeds)}
        nodes: dict[int, list[Array]] = {}
        for x in self._operands:
            array = results[x.name] if x.threshold is None else x.threshold.astype(np.float32)
            nodes.setdefault(x.place, []).append(array)
        return results, list(nodes.values())

    def follow(
        self, feeds: Tensors, theirs: list[list[Array]], limit: float, rows: int
    ) -> tuple[Tensors, bool]:
        """The outputs with another model's choices, and whether every choice found its partner.

        `theirs` is from that model's `look`.
        """
        parts, forced = self._parts(feeds), dict[str, Array]()
        for _ in range(_MOST_STAGES):
            given = dict(feeds)
            for x in self._operands:
                given[x.feed("forced")] = np.array(x.feed("value") in forced)
                given[x.feed("value")] = np.zeros((), self._types[x.name].numpy())
            results = {**feeds, **self._forcible(given | forced)}
            before, forced = forced, dict(self._pair(results, theirs, parts, limit, rows))
            if before.keys() == forced.keys():
                paired = (x.feed("value") in forced for x in self._varying)
                return results, all(paired)
        return self._plain(feeds), False

    def _pair(
        self,
        results: Tensors,
        theirs: list[list[Array]],
        parts: dict[str, Parts],
        limit: float,
        rows: int,
    ) -> Iterator[tuple[str, Array]]:
        """The feeds that force each operand to the nearest of theirs, if that is near enough."""
        partners: dict[int, list[Array]] = {}
        for x in self._varying:
            own = results[x.name]
            options = [
                (run_error(array, own, rows, parts[x.name]), array, node)
                for node in theirs
                for array in node
                if squeezed(array.shape) == squeezed(own.shape)
            ]
            error, array, node = min(options, key=lambda o: o[0], default=(np.inf, own, []))
            if error > limit:
                continue
            array, finite = array.reshape(own.shape).astype(own.dtype), np.isfinite(own)
            with np.errstate(invalid="ignore"):
                gaps = np.abs(array - own)
            reach = _PEAK_MARGIN * limit * _magnitude(own[finite], parts[x.name], np.max)
            tied = gaps <= (min(reach, 1) if x.rounds else reach)
            partners[x.place] = node
            yield x.feed("value"), own if _is_whole(own) else np.where(tied, array, own)
        for x in self._operands:
            for array in partners.get(x.place, ()):
                if x.threshold is None or array.size != x.threshold.size:
                    continue
                stored = array.reshape(x.threshold.shape).astype(self._types[x.name].numpy())
                if np.allclose(stored, x.threshold, min(limit, _THRESHOLD_ROUNDING) / 4, 0):
                    yield x.feed("value"), stored

    def nudged(self, feeds: Tensors, limit: float) -> Iterator[Tensors]:
        """The outputs of several runs in which each operand is moved at random, within `limit`."""
        results, parts = {**feeds, **self._plain(feeds)}, self._parts(feeds)
        for noise, shift in _NUDGES:
            given = dict(feeds)
            for x in self._varying:
                own = results[x.name]
                step = 0.0 if _is_whole(own) else limit * self._damping.get(x.name, 1.0)
                usual = _magnitude(own[np.isfinite(own)], parts[x.name], np.mean)
                given[x.feed("relative")] = np.array(noise * step, own.dtype)
                given[x.feed("absolute")] = np.array(noise * step * usual, own.dtype)
                given[x.feed("shift")] = np.array(shift * step * usual, own.dtype)
            yield self._nudgeable(given)

    @cached_property
    def _damping(self) -> dict[str, float]:
        """For each operand, the share of its size that is signal."""
        figures: dict[str, list[tuple[float, ...]]] = {x.name: [] for x in self._varying}
        for feeds in self._usual:
            results, parts = {**feeds, **self._plain(feeds)}, self._parts(feeds)
            for name, rows in figures.items():
                own = results[name][np.isfinite(results[name])].astype(np.float64)
                if own.size:
                    terms = 0.0 if (squares := parts[name].terms) is None else squares.mean()
                    rows.append((own.size, own.mean(), own.var(), terms))
        shares = {}
        for name, rows in figures.items():
            counts, means, variances, terms = np.reshape(rows, (-1, 4)).T
            if counts.sum() >= _LEAST_FOR_SIGNAL:
                mean = np.average(means, weights=counts)
                variance = np.average(variances + np.square(means - mean), weights=counts)
                signal = max(_SIGNALS**2 * variance, np.average(terms, weights=counts))
                shares[name] = min(1.0, math.sqrt(signal / (variance + mean**2 or 1)))
        return shares

    @cached_property
    def _parts(self) -> PartFinder:
        return PartFinder(self._model, {x.name for x in self._varying})

    @cached_property
    def _types(self) -> dict[str | None, ir.DataType]:
        double, single = ir.DataType.DOUBLE, ir.DataType.FLOAT
        return {
            v.name: double if v.dtype == double else single for v in values_of(self._model.graph)
        }

    @cached_property
    def _plain(self) -> Runner:
        return self._runner(self._model)

    @cached_property
    def _forcible(self) -> Runner:
        def forced(b: Builder, x: _Operand, own: ir.Value) -> ir.Value:
            def branch(value: ir.Value) -> ir.Graph:
                graph = ir.Graph([], [], nodes=[], name=b.unique(f"{b.scope}.branch"))
                graph.outputs.append(Builder(graph, str(graph.name)).op("Identity", value))
                return graph

            flag = _new_input(b, x.feed("forced"), ir.DataType.BOOL)
            given = _new_input(b, x.feed("value"), self._types[x.name])
            return b.op("If", flag, then_branch=branch(given), else_branch=branch(own))

        return self._rewired(self._operands, forced)

    @cached_property
    def _nudgeable(self) -> Runner:
        def nudged(b: Builder, x: _Operand, own: ir.Value) -> ir.Value:
            kind = self._types[x.name]
            roles = ("relative", "absolute", "shift")
            relative, absolute, shift = (_new_input(b, x.feed(role), kind) for role in roles)
            seed = float(1 + 8 * x.place + x.slot)
            noise = b.op("RandomUniformLike", own, low=-1.0, high=1.0, seed=seed)
            factor = b.op("Add", b.op("Mul", noise, relative), np.ones((), kind.numpy()))
            return b.op("Sum", b.op("Mul", own, factor), b.op("Mul", noise, absolute), shift)

        return self._rewired(self._varying, nudged)

    def _rewired(
        self, chosen: Sequence[_Operand], change: Callable[[Builder, _Operand, ir.Value], ir.Value]
    ) -> Runner:
        model = self._model.clone()
        nodes = list(model.graph)
        widen(model, self._rounding)
        for x in chosen:
            node = nodes[x.place]
            own = node.inputs[x.slot]
            assert own is not None
            b = Builder(model.graph, x.feed("choice"), node)
            node.replace_input_with(x.slot, change(b, x, own))
            if op(node) == "TopK" and model.graph.opset_imports[""] >= 11:
                _keep_own_values(b, node, own)
        run = self._runner(model)
        halves = {x.name for x in self._model.graph.inputs if x.dtype in HALVES}
        return lambda feeds: run(
            {name: a.astype(np.float32) if name in halves else a for name, a in feeds.items()}
        )

    def _runner(self, model: ir.Model) -> Runner:
        names = [x.name for x in self._varying]
        return exact_runner(model, rounding=self._rounding, extra_outputs=names)


def _magnitude(array: Array, parts: Parts, over: Callable[[Array], Array]) -> float:
    """The root of the mean or largest square: of the numbers or, for a lone one, of its terms."""
    if not array.size:
        return 0.0
    squares = float(over(np.square(array, dtype=np.float64)))
    return math.sqrt(max(squares, 0.0 if parts.terms is None else float(over(parts.terms))))


def _new_input(b: Builder, name: str, kind: ir.DataType) -> ir.Value:
    b.graph.inputs.append(value := ir.Value(name=name, type=ir.TensorType(kind)))
    return value


def _keep_own_values(b: Builder, top: ir.Node, own: ir.Value) -> None:
    """Only TopK's indices are a choice. Its values are picked from the model's own numbers."""
    values, indices = top.outputs
    name, values.name = values.name, b.unique(f"{b.scope}.values")
    axis = top.attributes.get_int("axis", -1)
    picked = b.move_after(indices).op("GatherElements", own, indices, like=values, axis=axis)
    values.replace_all_uses_with(picked, replace_graph_outputs=True)
    picked.name = name
