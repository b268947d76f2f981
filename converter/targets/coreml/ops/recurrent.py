"""Recurrent layers, as text recognisers and audio networks put them after their convolutions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Var, mb
from normfold.converter.targets.coreml.ops import cells
from normfold.runtime.base.types import Array
from normfold.runtime.graph import values
from normfold.runtime.graph.gates import read_directions

_NATIVE_GATES = {"sigmoid", "tanh", "relu"}  # Those for which Core ML's LSTM needs no parameters.


@dataclass(frozen=True)
class Direction:
    """One pass over `x`, [steps, batch, features]. `lengths` is None where all are the whole."""

    index: int
    reverse: bool
    x: Var
    lengths: Var
    states: list[Var]
    names: list[str]
    gates: list[cells.Gate]

    def run(self, step: cells.Step, weight: Var, bias: Array) -> list[Var]:
        """Every step's output, then the final states."""
        driven = mb.linear(x=self.x, weight=weight.val[self.index], bias=bias)
        return cells.run_steps(step, driven, self.states, self.reverse, self.lengths)


def _layer(
    node: ir.Node,
    x: Var,
    lengths: Var,
    states: list[Var],
    run: Callable[[Direction], list[Var]],
) -> list[Var]:
    """What all three kinds share: layouts, directions and initial states."""
    if batch_first := node.attributes.get_int("layout", 0):
        x, *states = (None if part is None else sizes.swap(part, 0, 1) for part in (x, *states))
    if lengths is not None and _are_whole(lengths, x):
        lengths = None
    hidden = values.sizes(node.inputs[2])
    assert hidden is not None and hidden[-1] is not None
    zeros = mb.fill(shape=sizes.vector([sizes.size(x, 1), hidden[-1]]), value=mil.scalar(0, x))
    results = []
    for index, (reverse, functions) in enumerate(read_directions(node)):
        starts = [zeros if state is None else sizes.pick(state, 0, index) for state in states]
        names, gates = [f.name for f in functions], list(map(cells.gate_function, functions))
        results.append(run(Direction(index, reverse, x, lengths, starts, names, gates)))
    y, *finals = (cells.stack(parts, parts[0].rank - 2) for parts in zip(*results, strict=True))
    if batch_first:
        return [sizes.transpose(y, [2, 0, 1, 3]), *(sizes.swap(state, 0, 1) for state in finals)]
    return [y, *finals]


def _are_whole(lengths: Var, x: Var) -> bool:
    return lengths.val is not None and set(mil.integers(lengths)) == {sizes.known(x)[0]}


def _biases(bias: Var, weight: Var, index: int) -> Array:
    """The biases of the input and of the state."""
    return np.zeros((2, weight.shape[1])) if bias is None else mil.wide(bias)[index].reshape(2, -1)


def lstm(
    node: ir.Node, x: Var, w: Var, r: Var, bias: Var = None, lengths: Var = None,
    h: Var = None, c: Var = None, peephole: Var = None,
) -> list[Var]:  # fmt: skip
    plain = "clip" not in node.attributes and not node.attributes.get_int("input_forget", 0)

    def gates(array: Array) -> Array:
        """ONNX's order is input, output, forget, cell; MIL has the middle two swapped."""
        i, o, f, *cell = np.split(array, len(array) // r.shape[-1])
        return np.concatenate([i, f, o, *cell])

    def run(d: Direction) -> list[Var]:
        if plain and d.lengths is None and set(d.names) <= _NATIVE_GATES:
            return native(d.x, d.index, d.reverse, d.names, d.states)
        peeps = None if peephole is None else peephole.val[d.index].reshape(3, -1)
        step = cells.lstm_step(node, d.gates, mil.const(r.val[d.index]), peeps)
        return d.run(step, w, _biases(bias, w, d.index).sum(axis=0))

    def native(x: Var, index: int, reverse: bool, names: list[str], states: list[Var]) -> list[Var]:
        given = mil.dtype(x)
        to = given if mil.version() >= mil.IOS17 else np.float32  # Float16 came with iOS 17.
        # Sources disagree on the order of a reverse LSTM's outputs, so it always runs forwards.
        every, *finals = mb.lstm(
            x=mil.cast(mb.reverse(x=x, axes=[0]) if reverse else x, to),
            initial_h=mil.cast(states[0], to),
            initial_c=mil.cast(states[1], to),
            weight_ih=gates(mil.wide(w)[index]),
            weight_hh=gates(mil.wide(r)[index]),
            bias=gates(_biases(bias, w, index).sum(axis=0)),
            peephole=None if peephole is None else gates(mil.wide(peephole)[index]),
            direction="forward",
            output_sequence=True,
            recurrent_activation=names[0],
            cell_activation=names[1],
            activation=names[2],
        )
        every = mb.reverse(x=every, axes=[0]) if reverse else every
        return [mil.cast(result, given) for result in (every, *finals)]

    return _layer(node, x, lengths, [h, c], run)


def gru(
    node: ir.Node, x: Var, w: Var, r: Var, bias: Var = None, lengths: Var = None, h: Var = None
) -> list[Var]:
    def run(d: Direction) -> list[Var]:
        input_bias, state_bias = _biases(bias, w, d.index)
        step = cells.gru_step(node, d.gates, mil.const(r.val[d.index]), state_bias)
        return d.run(step, w, input_bias)

    return _layer(node, x, lengths, [h], run)


def rnn(
    node: ir.Node, x: Var, w: Var, r: Var, bias: Var = None, lengths: Var = None, h: Var = None
) -> list[Var]:
    def run(d: Direction) -> list[Var]:
        step = cells.rnn_step(node, d.gates, mil.const(r.val[d.index]))
        return d.run(step, w, _biases(bias, w, d.index).sum(axis=0))

    return _layer(node, x, lengths, [h], run)
