"""Gradients of LSTM, GRU and RNN, by backpropagation through time.

One step is spelt out in plain ops, and the other rules differentiate it. A Scan runs it forwards
for the states, and a second one backwards. The weights' gradients are one product over all steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.gates import GateFunction, read_directions
from normfold.runtime.graph.values import attribute, operand, operands
from normfold.runtime.graph.walk import backward_slice
from normfold.runtime.training.tape import Grads, Tape, no_rule, shape

Differentiate = Callable[..., Tape]

_NAMES = "Elu HardSigmoid LeakyRelu Relu Sigmoid Softplus Softsign Tanh ThresholdedRelu"
_OPS = {name.lower(): name for name in _NAMES.split()}


def _typed(value: ir.Value, sizes: Sequence[int]) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(sizes)
    return value


def _pick(t: Tape, value: Tensor, index: int, axis: int = 0) -> ir.Value:
    return t.op("Gather", value, np.array(index, np.int64), axis=axis)


@dataclass
class _Step:
    """A step of one direction, written on a tape of its own.

    `state` is [batch, hidden], and has the cell beside it in an LSTM. `driven` is the input's share
    of the gates. `live` is 0 for a sample
    that has ended. `products` are the factors and results of the products with parts of R.
    """

    t: Tape
    node: ir.Node
    functions: Sequence[GateFunction]
    state: ir.Value
    driven: ir.Value
    live: ir.Value
    products: list[tuple[ir.Value, ir.Value]] = field(default_factory=list)

    def apply(self, index: int, x: ir.Value, clipped: bool = True) -> ir.Value:
        t, (name, numbers) = self.t, self.functions[index]
        if clipped and (limit := attribute(self.node, "clip", None)) is not None:
            x = t.op("Clip", x, -limit, limit)
        if name == "affine":
            return t.op("Add", t.product(x, numbers[0]), numbers[1])
        if name == "scaledtanh":
            return t.product(t.op("Tanh", t.product(x, numbers[1])), numbers[0])
        if name not in _OPS:
            raise no_rule(self.node, f"it has the activation '{name}'")
        alpha, beta = (*numbers, None, None)[:2]
        return t.op(_OPS[name], x, alpha=alpha, beta=beta)

    def project(self, h: ir.Value, weight: ir.Value, bias: ir.Value) -> ir.Value:
        y = self.t.op("Gemm", h, weight, bias, transB=1)
        self.products.append((h, y))
        return y

    def split(self, x: ir.Value, *shares: int) -> Sequence[ir.Value]:
        sizes = [shape(x)[1] * share // sum(shares) for share in shares]
        parts = [ir.Value(name=self.t.unique("normfold.part")) for _ in sizes]
        return self.t.node("Split", [x, sizes], parts, parts[0].name, axis=1).outputs

    def blend(self, share: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.t.op("Add", second, self.t.product(share, self.t.op("Sub", first, second)))


RowBlocks = Sequence[tuple[ir.Value, ir.Value]]
"""R and its bias, cut by rows where a step multiplies by them separately."""


def _lstm(s: _Step, parts: RowBlocks, peepholes: Sequence[ir.Value]) -> ir.Value:
    """Gates are in the order input, output, forget, cell."""
    t, (h, c) = s.t, s.split(s.state, 1, 1)
    gates = s.split(t.op("Add", s.driven, s.project(h, *parts[0])), 1, 1, 1, 1)

    def gate(index: int, c: ir.Value) -> ir.Value:
        x = gates[index]
        return s.apply(0, t.op("Add", x, t.product(c, peepholes[index])) if peepholes else x)

    i = gate(0, c)
    f = t.op("Sub", 1.0, i) if attribute(s.node, "input_forget", 0) else gate(2, c)
    c = t.op("Add", t.product(f, c), t.product(i, s.apply(1, gates[3])))
    return t.op("Concat", t.product(gate(1, c), s.apply(2, c, clipped=False)), c, axis=1)


def _gru(s: _Step, parts: RowBlocks, peepholes: Sequence[ir.Value]) -> ir.Value:
    t, h, (both, new) = s.t, s.state, s.split(s.driven, 2, 1)
    update, reset = s.split(s.apply(0, t.op("Add", both, s.project(h, *parts[0]))), 1, 1)
    if attribute(s.node, "linear_before_reset", 0):
        kept = t.product(reset, s.project(h, *parts[1]))
    else:
        kept = s.project(t.product(reset, h), *parts[1])
    return s.blend(update, h, s.apply(1, t.op("Add", new, kept)))


def _rnn(s: _Step, parts: RowBlocks, peepholes: Sequence[ir.Value]) -> ir.Value:
    return s.apply(0, s.t.op("Add", s.driven, s.project(s.state, *parts[0])))


_CELLS = {"GRU": (_gru, (2, 1)), "LSTM": (_lstm, (4,)), "RNN": (_rnn, (1,))}
"""The step, and how many gates each part of R has."""


class _Direction:
    """The tensors of one direction, as `gradients` needs them."""

    def __init__(
        self, t: Tape, node: ir.Node, index: int, reverse: bool, functions: Sequence[GateFunction]
    ) -> None:
        self.t, self.node, self.index = t, node, index
        self.reverse, self.functions = reverse, functions
        x, w, r = operands(node)[:3]
        (self.steps, self.batch, _), (_, self.width, self.hidden) = shape(x), shape(r)
        self.states = 2 if node.op_type == "LSTM" else 1
        self.w, r = _pick(t, w, index), _pick(t, r, index)
        biases = t.reshape(self._own(operand(node, 3), [2 * self.width]), [2, -1])
        self.driven = t.op(
            "Add", t.op("MatMul", x, t.transpose(self.w, [1, 0])), _pick(t, biases, 0)
        )

        self.parts, start = [], 0
        for gates in _CELLS[node.op_type][1]:
            rows = gates * self.hidden
            weight, bias = (
                t.op("Slice", v, [start], [start + rows]) for v in (r, _pick(t, biases, 1))
            )
            self.parts.append((_typed(weight, [rows, self.hidden]), _typed(bias, [rows])))
            start += rows
        self.peepholes = []
        if (peepholes := operand(node, 7)) is not None:
            rows3 = t.reshape(_pick(t, peepholes, index), [3, -1])
            self.peepholes = [_typed(_pick(t, rows3, i), [self.hidden]) for i in range(3)]

        lengths: Tensor = operand(node, 4) or np.full(self.batch, self.steps, np.int32)
        times = np.arange(self.steps, dtype=np.int32).reshape(-1, 1, 1)
        self.live = t.mask("Less", times, t.reshape(lengths, [-1, 1]))

    def _own(self, value: ir.Value | None, sizes: Sequence[int]) -> ir.Value:
        return self.t.zeros(sizes) if value is None else _pick(self.t, value, self.index)

    def _state(self, values: Sequence[ir.Value | None]) -> ir.Value:
        parts = (self._own(value, [self.batch, self.hidden]) for value in values[: self.states])
        return self.t.op("Concat", *parts, axis=1)

    def _input(self, width: int) -> ir.Value:
        return _typed(ir.Value(name=self.t.unique("normfold.step")), [self.batch, width])

    def _step(self) -> tuple[_Step, ir.Value]:
        """A new copy of the step, and the next state."""
        tape = Tape(set(), self.t.names)
        tape.inferring = True
        state, driven, live = map(self._input, (self.states * self.hidden, self.width, 1))
        s = _Step(tape, self.node, self.functions, state, driven, live)
        new = _CELLS[self.node.op_type][0](s, self.parts, self.peepholes)
        return s, tape.op("Where", tape.op("Cast", s.live, to=ir.DataType.BOOL), new, s.state)

    def _scan(
        self,
        body: Tape,
        nodes: Sequence[ir.Node],
        inputs: dict[ir.Value, ir.Value],
        results: Sequence[ir.Value],
        reverse: bool,
    ) -> Sequence[ir.Value]:
        """The first input and result are carried, and the others have a row for each step."""
        outputs = [body.op("Identity", value, like=value) for value in results]
        used = backward_slice([*nodes, *body.nodes], outputs)
        graph = ir.Graph(list(inputs), outputs, nodes=used, name=self.t.unique("normfold.body"))
        made = [ir.Value(name=self.t.unique("normfold.scanned")) for _ in results]
        return self.t.node(
            "Scan",
            list(inputs.values()),
            made,
            graph.name,
            body=graph,
            num_scan_inputs=len(inputs) - 1,
            scan_input_directions=[int(reverse)] * (len(inputs) - 1),
            scan_output_directions=[int(reverse)] * (len(results) - 1),
        ).outputs

    def gradients(self, differentiate: Differentiate) -> list[ir.Value]:
        """Of X, W, R, B and the initial states, without the axis of directions."""
        t, node, hidden = self.t, self.node, self.hidden
        s, new = self._step()
        start = self._state([operand(node, 5), operand(node, 6)])
        inputs = {s.state: start, s.driven: self.driven, s.live: self.live}
        _, states = self._scan(s.t, [], inputs, [new, s.state], self.reverse)

        given = [t.gradients.get(y) for y in node.outputs] + [None] * 2
        every = t.zeros([self.steps, self.batch, hidden])
        if given[0] is not None:
            every = t.product(_pick(t, given[0], self.index, axis=1), self.live)
        every = t.op("Pad", every, [0, 0, 0, 0, 0, (self.states - 1) * hidden])
        last = t.product(self._state(given[1:]), _pick(t, self.live, 0))  # No steps give zeros.

        s, new = self._step()
        forward = list(s.t.nodes)
        later, now = (self._input(self.states * hidden) for _ in range(2))
        dy = s.t.op("Add", later, now)
        back = differentiate(forward, [s.state, s.driven], new, dy, names=t.names)
        results = [back.gradient(s.state), back.gradient(s.driven)]
        results += [value for h, y in s.products for value in (h, back.gradient(y))]
        inputs = {
            later: last,
            now: every,
            s.state: states,
            s.driven: self.driven,
            s.live: self.live,
        }
        d_start, d_driven, *pairs = self._scan(back, s.t.nodes, inputs, results, not self.reverse)

        def rows(value: ir.Value) -> ir.Value:
            return t.op("Flatten", value, axis=2)

        def outer(dy: ir.Value, x: ir.Value) -> ir.Value:
            return t.op("Gemm", rows(dy), rows(x), transA=1)

        sums = (t.op("ReduceSum", dy, [0, 1], keepdims=0) for dy in (d_driven, *pairs[1::2]))
        return [
            t.op("MatMul", d_driven, self.w),
            outer(d_driven, operands(node)[0]),
            t.op("Concat", *map(outer, pairs[1::2], pairs[::2]), axis=0),
            t.op("Concat", *sums, axis=0),
            *(
                t.op("Slice", d_start, [i * hidden], [(i + 1) * hidden], [1])
                for i in range(self.states)
            ),
        ]


def through_time(differentiate: Differentiate, t: Tape, node: ir.Node) -> Grads:
    """An LSTM's peepholes get no gradient."""
    if attribute(node, "layout", 0):
        raise no_rule(node, "its samples come before its steps")
    directions = [
        _Direction(t, node, index, *direction).gradients(differentiate)
        for index, direction in enumerate(read_directions(node))
    ]
    dx, *others = zip(*directions, strict=True)
    dw, dr, db, *starts = (
        t.op("Concat", *(t.op("Unsqueeze", part, [0]) for part in parts), axis=0)
        for parts in others
    )
    return t.op("Sum", *dx), dw, dr, db, None, *starts
