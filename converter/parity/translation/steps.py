"""Running a model node by node, so that any tensor can be read, replaced or computed again."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from normfold.converter.parity.translation.kernels import NodeRunner, node_operands
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.emulation import widen
from normfold.runtime.graph.dtypes import dtypes
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.ops import LINEAR, RANDOM, RECURRENT, SIZE_READERS, VIEWS
from normfold.runtime.graph.values import op
from normfold.runtime.graph.walk import reads, subgraphs

LAYERS = LINEAR | RECURRENT | {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"}

_KEPT_BYTES = 1 << 29  # Of one run's tensors. Beyond it fewer are kept, and so pieces are wider.


@dataclass(frozen=True, eq=False)
class NodeRun:
    """A node as it ran. An If gives way to its arm, whose results it hands on as an Identity."""

    node: ir.Node
    op: str
    inputs: list[ir.Value | None]
    outputs: list[ir.Value]
    position: int


@dataclass(frozen=True)
class Piece:
    """The steps that compute `result`, in order, and the activations that they start from."""

    result: ir.Value
    steps: list[NodeRun]
    sources: list[ir.Value]

    @property
    def depth(self) -> int:
        """The most layers with weights on one path through the piece."""
        depths: dict[ir.Value | None, int] = {}
        for step in self.steps:
            before = max((depths.get(value, 0) for value in step.inputs), default=0)
            depths.update(dict.fromkeys(step.outputs, before + (step.op in LAYERS)))
        return depths.get(self.result, 0)


Visit = Callable[["Run", ir.Value, Array], Array]
"""Sees each tensor that a step makes, and returns what later steps are to read in its place."""

Alter = Callable[[NodeRun, list[Any]], tuple[list[Any], Mapping[str, float] | None]]
"""Given a step and its operands, the operands and float attributes to run it with."""


def is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def is_numeric(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "biuf"


class SteppedModel:
    """A model with float16 widened to float32; with `rounding`, each such result is rounded."""

    def __init__(self, model: ir.Model, rounding: bool = False) -> None:
        self.has_bfloat16 = ir.DataType.BFLOAT16 in dtypes(model)
        self.model = model = model.clone()
        if model.functions:
            common.InlinePass()(model)
        make_names_unique(model)
        if any(subgraphs(node) and op(node) != "If" for node in model.graph.all_nodes()):
            # A loop is one step, and its weights must be operands of that step.
            common.LiftConstantsToInitializersPass()(model)
            common.LiftSubgraphInitializersToMainGraphPass()(model)
        widen(model, rounding)
        nodes = list(model.graph.all_nodes())
        self.values = {value.name: value for node in nodes for value in node.outputs}
        for value in self.values.values():
            value.shape = None  # Stale ones are common, and ONNX Runtime would trust them.
        self.inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self.outputs = {value.name: value for value in model.graph.outputs}
        self.branches = any(op(node) == "If" for node in nodes)
        self.entered: set[tuple[ir.Node, bool]] = set()
        """The arms that any run has taken, whether or not it got through them."""
        self.kernels = NodeRunner(model)
        self._operands = {node: node_operands(node) for node in nodes}
        self._last_reader = {value: node for node in model.graph for value in reads(node)}
        self._constants: dict[ir.Value, Array | None] = {}

    def constant(self, value: ir.Value) -> Array | None:
        if value not in self._constants:
            tensor = ir.convenience.get_const_tensor(value)
            array = None if tensor is None else np.require(tensor.numpy(), requirements=("C", "A"))
            self._constants[value] = array
        return self._constants[value]

    def run(
        self, feeds: Tensors, visit: Visit | None = None, keep: Container[ir.Value] | None = ()
    ) -> "Run":
        """Keeps the outputs and the activations in `keep`; for None, as many as fit."""
        run = Run(self)
        for value in self.inputs:
            array = np.asarray(feeds[str(value.name)])
            run.arrays[value] = (
                array.astype(value.dtype.numpy(), copy=False) if value.dtype else array
            )
            run.activations.add(value)
        always = {*self.inputs, *self.outputs.values()}
        spare = _Spare(run.arrays)
        for node in self.model.graph:
            self._execute(run, node, visit)
            done = [v for v in self._operands[node] if v and self._last_reader.get(v) is node]
            for value in dict.fromkeys(done):
                if value not in run.activations or value in always or value in run.drawn:
                    continue
                if keep is None:
                    spare.offer(value)
                elif value not in keep:
                    del run.arrays[value]
        return run

    def _execute(self, run: "Run", node: ir.Node, visit: Visit | None) -> None:
        if op(node) == "Constant" and self.constant(node.outputs[0]) is not None:
            return
        if op(node) != "If":
            run.take(node, op(node) or "", self._operands[node], list(node.outputs), visit)
            return
        run.arms[node] = taken = bool(run.read(node.inputs[0]).item())
        self.entered.add((node, taken))
        arm = node.attributes["then_branch" if taken else "else_branch"].as_graph()
        for inner in arm:
            self._execute(run, inner, visit)
        for result, output in zip(arm.outputs, node.outputs, strict=True):
            run.take(node, "Identity", [result], [output], visit)


class _Spare:
    """Tensors that no step needs any more. When they outgrow their room, every other one goes."""

    def __init__(self, arrays: dict[ir.Value, Any]) -> None:
        self._arrays, self._offered, self._stride, self._bytes = arrays, 0, 1, 0
        self._kept: list[tuple[ir.Value, int]] = []
        self._buffers: set[int] = set()

    def offer(self, value: ir.Value) -> None:
        self._offered += 1
        if self._offered % self._stride:
            del self._arrays[value]
            return
        array = self._arrays[value]
        size = array.nbytes if is_numeric(array) and id(array) not in self._buffers else 0
        self._buffers.add(id(array))
        self._kept.append((value, size))
        self._bytes += size
        if self._bytes > _KEPT_BYTES:
            for dropped, size in self._kept[::2]:
                self._buffers.discard(id(self._arrays.pop(dropped)))
                self._bytes -= size
            self._kept, self._stride = self._kept[1::2], 2 * self._stride


@dataclass
class Run:
    """What one run did. `activations` depend on the numbers of an input, or on a random draw.

    `arrays` holds the activations that were kept, and all else that was computed, such as shapes.
    """

    program: SteppedModel
    arrays: dict[ir.Value, Any] = field(default_factory=dict)
    activations: set[ir.Value] = field(default_factory=set)
    makers: dict[ir.Value, NodeRun] = field(default_factory=dict)
    arms: dict[ir.Node, bool] = field(default_factory=dict)
    drawn: list[ir.Value] = field(default_factory=list)

    def read(self, value: ir.Value | None) -> Any:
        if value is None:
            return None
        return self.arrays[value] if value in self.arrays else self.program.constant(value)

    def take(
        self,
        node: ir.Node,
        kind: str,
        inputs: list[ir.Value | None],
        outputs: list[ir.Value],
        visit: Visit | None,
    ) -> None:
        step = NodeRun(node, kind, inputs, outputs, len(self.makers))
        arrays = [self.read(value) for value in inputs]
        random = _is_random(step, arrays)
        active = random or (kind not in SIZE_READERS and not self.activations.isdisjoint(inputs))
        for value, array in zip(outputs, self._compute(step, arrays), strict=True):
            if array is None:
                continue
            self.makers[value] = step
            if active:
                self.activations.add(value)
            if random:
                self.drawn.append(value)
            self.arrays[value] = visit(self, value, array) if visit and is_numeric(array) else array

    def _compute(
        self, step: NodeRun, arrays: list[Any], floats: Mapping[str, float] | None = None
    ) -> list[Any]:
        if step.op == "Identity":
            return arrays
        if step.op == "Cast":
            kinds = arrays[0].dtype, ir.DataType(step.node.attributes["to"].as_int()).numpy()
            if kinds[0] == kinds[1] or ir.DataType.BFLOAT16.numpy() in kinds:
                return [arrays[0].astype(kinds[1], copy=False)]
        return self.program.kernels.run(step.node, arrays, floats)

    def position(self, value: ir.Value) -> int:
        return self.makers[value].position if value in self.makers else -1

    def is_view(self, value: ir.Value) -> bool:
        """Whether a tensor holds the numbers of another, perhaps in another order or type."""
        return value in self.makers and self.makers[value].op in (*VIEWS, "Cast")

    def root(self, value: ir.Value) -> ir.Value:
        while self.is_view(value) and (source := self.makers[value].inputs[0]) is not None:
            value = source
        return value

    def active(self, piece: Piece) -> list[NodeRun]:
        """The steps of a piece that work on activations, rather than prepare its constants."""
        return [step for step in piece.steps if not self.activations.isdisjoint(step.outputs)]

    def piece(self, result: ir.Value, cuts: Container[ir.Value]) -> Piece:
        """The piece that ends at a tensor, and reaches back to cuts, inputs and random draws."""
        steps: set[NodeRun] = set()
        sources, seen, pending = [], {result}, [result]
        for value in pending:
            step = self.makers.get(value)
            if value in self.activations:
                if step is None or value in self.drawn or (value is not result and value in cuts):
                    sources.append(value)
                    continue
            elif step is None or not is_float(self.arrays[value]):
                continue
            steps.add(step)
            fresh = [v for v in dict.fromkeys(step.inputs) if v is not None and v not in seen]
            seen.update(fresh)
            pending += fresh
        return Piece(result, sorted(steps, key=lambda step: step.position), sources)

    def replay(
        self, piece: Piece, given: Mapping[ir.Value, Any] | None = None, alter: Alter | None = None
    ) -> Any:
        """The result of a piece, from this run's tensors and those `given` in their place."""
        found = (
            array for value, array in self.retrace(piece, given, alter) if value is piece.result
        )
        return next(found, self.read(piece.result))

    def retrace(
        self, piece: Piece, given: Mapping[ir.Value, Any] | None = None, alter: Alter | None = None
    ) -> Iterator[tuple[ir.Value, Any]]:
        """Like `replay`, but yields every tensor that the piece makes."""
        given = given or {}
        arrays: dict[ir.Value | None, Any] = dict(given.items())
        readers = Counter(value for step in piece.steps for value in step.inputs)
        for step in piece.steps:
            operands = [arrays[v] if v in arrays else self.read(v) for v in step.inputs]
            results = self._compute(step, *(alter(step, operands) if alter else (operands, None)))
            for value in step.inputs:
                readers[value] -= 1
                if not readers[value]:
                    arrays.pop(value, None)
            for value, array in zip(step.outputs, results, strict=True):
                if value not in given and value not in piece.sources:
                    arrays[value] = array
                    yield value, array


def _is_random(step: NodeRun, arrays: list[Any]) -> bool:
    if step.op == "Dropout":
        return len(arrays) > 2 and arrays[2] is not None and bool(arrays[2].item())
    if step.op in ("Loop", "Scan"):
        return any(op(node) in RANDOM for body in subgraphs(step.node) for node in body.all_nodes())
    return step.op in RANDOM
