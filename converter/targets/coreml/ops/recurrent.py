"""Recurrent layers, as text recognisers and audio networks put them after their convolutions."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.runtime.base.types import Array
from normfold.runtime.graph import values

MAX_UNROLLED_STEPS = 1024

Direction = Callable[..., list[Var]]
"""(x, direction's index, backwards, activations, initial states) -> [all outputs, final states]"""


def _layer(
    node: ir.Node, x: Var, lengths: Var, states: list[Var], usual: list[str], run: Direction
) -> list[Var]:
    """What all three kinds share: layouts, directions and initial states."""
    direction = node.attributes.get_string("direction", "forward")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    given = node.attributes.get_strings("activations", usual * len(backwards))
    names = [name.lower() for name in given]
    if "clip" in node.attributes or not set(names) <= {"sigmoid", "tanh", "relu"}:
        raise Unsupported("it clips, or has an activation other than Sigmoid, Tanh and Relu")
    if batch_first := node.attributes.get_int("layout", 0):
        x, *states = (None if part is None else sizes.swap(part, 0, 1) for part in (x, *states))
    if lengths is not None and set(mil.integers(lengths)) != {sizes.known(x)[0]}:
        raise Unsupported("its sequences differ in length")
    hidden = values.sizes(node.inputs[2])
    assert hidden is not None and hidden[-1] is not None
    zeros = mb.fill(shape=sizes.vector([sizes.size(x, 1), hidden[-1]]), value=mil.scalar(0, x))
    results = [
        run(
            x, index, reverse, names[index * len(usual) :],
            [zeros if state is None else sizes.pick(state, 0, index) for state in states],
        )
        for index, reverse in enumerate(backwards)
    ]  # fmt: skip
    y, *finals = (_stack(list(parts), parts[0].rank - 2) for parts in zip(*results, strict=True))
    if batch_first:
        return [sizes.transpose(y, [2, 0, 1, 3]), *(sizes.swap(state, 0, 1) for state in finals)]
    return [y, *finals]


def _stack(xs: list[Var], axis: int) -> Var:
    parts = [sizes.unsqueeze(x, [axis]) for x in xs]
    return parts[0] if len(parts) == 1 else mb.concat(values=parts, axis=axis)


def _biases(bias: Var, weight: Var, index: int) -> Array:
    """The biases of the input and of the state."""
    return np.zeros((2, weight.shape[1])) if bias is None else mil.wide(bias)[index].reshape(2, -1)


def lstm(
    node: ir.Node, x: Var, w: Var, r: Var, bias: Var = None, lengths: Var = None,
    h: Var = None, c: Var = None, peephole: Var = None,
) -> list[Var]:  # fmt: skip
    if node.attributes.get_int("input_forget", 0):
        raise Unsupported("it couples its input and forget gates")

    def gates(array: Array) -> Array:
        """ONNX's order is input, output, forget, cell; MIL has the middle two swapped."""
        i, o, f, *cell = np.split(array, len(array) // r.shape[-1])
        return np.concatenate([i, f, o, *cell])

    def run(x: Var, index: int, reverse: bool, names: list[str], states: list[Var]) -> list[Var]:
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

    return _layer(node, x, lengths, [h, c], ["sigmoid", "tanh", "tanh"], run)


def _unrolled(driven: Var, h: Var, reverse: bool, step: Callable[[Var, Var], Var]) -> list[Var]:
    count = sizes.fixed_size(driven, 0)
    if count > MAX_UNROLLED_STEPS:
        raise Unsupported(f"it has {count} steps, and at most {MAX_UNROLLED_STEPS} are unrolled")
    outputs = {}
    for time in range(count)[:: -1 if reverse else 1]:
        h = outputs[time] = step(sizes.pick(driven, 0, time), h)
    return [_stack([outputs[time] for time in range(count)], 0), h]


def gru(
    node: ir.Node, x: Var, w: Var, r: Var, bias: Var = None, lengths: Var = None, h: Var = None
) -> list[Var]:
    """Unrolled, because MIL's own GRU puts a bias elsewhere than PyTorch's and Keras's do."""
    width, to = r.shape[-1], mil.dtype(x)

    def run(x: Var, index: int, reverse: bool, names: list[str], states: list[Var]) -> list[Var]:
        input_bias, state_bias = _biases(bias, w, index)
        gate_weight, new_weight = map(mil.const, np.split(r.val[index], [2 * width]))
        gate_bias, new_bias = map(mil.const, np.split(state_bias.astype(to), [2 * width]))

        def step(driven: Var, h: Var) -> Var:
            gates, new = mb.split(x=driven, split_sizes=[2 * width, width], axis=1)
            gates = mb.add(x=gates, y=mb.linear(x=h, weight=gate_weight, bias=gate_bias))
            update, reset = mb.split(x=getattr(mb, names[0])(x=gates), num_splits=2, axis=1)
            if node.attributes.get_int("linear_before_reset", 0):
                kept = mb.mul(x=reset, y=mb.linear(x=h, weight=new_weight, bias=new_bias))
            else:
                kept = mb.linear(x=mb.mul(x=reset, y=h), weight=new_weight, bias=new_bias)
            new = getattr(mb, names[1])(x=mb.add(x=new, y=kept))
            return mb.add(x=new, y=mb.mul(x=update, y=mb.sub(x=h, y=new)))

        driven = mb.linear(x=x, weight=w.val[index], bias=input_bias)
        return _unrolled(driven, states[0], reverse, step)

    return _layer(node, x, lengths, [h], ["sigmoid", "tanh"], run)


def rnn(
    node: ir.Node, x: Var, w: Var, r: Var, bias: Var = None, lengths: Var = None, h: Var = None
) -> list[Var]:
    def run(x: Var, index: int, reverse: bool, names: list[str], states: list[Var]) -> list[Var]:
        weight = mil.const(r.val[index])

        def step(driven: Var, h: Var) -> Var:
            return getattr(mb, names[0])(x=mb.add(x=driven, y=mb.linear(x=h, weight=weight)))

        driven = mb.linear(x=x, weight=w.val[index], bias=_biases(bias, w, index).sum(axis=0))
        return _unrolled(driven, states[0], reverse, step)

    return _layer(node, x, lengths, [h], ["tanh"], run)
