"""Recurrent cells spelt out in plain ops, for all that Core ML's own LSTM cannot do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.control_flow import repeat
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.ops import activations
from normfold.runtime.graph.gates import GateFunction
from normfold.runtime.graph.neurons import Neuron

MAX_UNROLLED_STEPS = 1024
"""Unrolled steps can run on the Neural Engine. More of them, or a flexible number, are a loop."""

Gate = Callable[[Var], Var]
Step = Callable[..., list[Var]]
"""(the input's share of the gates, *states) -> the next states, the output first"""


def _neuron(name: str) -> Callable[..., Var]:
    return lambda x, *numbers: activations.apply(Neuron(name, *numbers), x)


def _affine(x: Var, alpha: float, beta: float) -> Var:
    return x if (alpha, beta) == (1, 0) else mb.add(x=mb.mul(x=x, y=alpha), y=beta)


_GATES: dict[str, Callable[..., Var]] = {
    "affine": _affine,
    "elu": _neuron("elu"),
    "hardsigmoid": _neuron("hard_sigmoid"),
    "leakyrelu": _neuron("relu"),
    "relu": lambda x: mb.relu(x=x),
    "scaledtanh": lambda x, a, b: mb.mul(x=mb.tanh(x=mb.mul(x=x, y=b)), y=a),
    "sigmoid": _neuron("sigmoid"),
    "softplus": _neuron("softplus"),
    "softsign": _neuron("softsign"),
    "tanh": _neuron("tanh"),
    "thresholdedrelu": lambda x, a: mb.select(cond=mb.greater(x=x, y=a), a=x, b=0.0),
}


def gate_function(function: GateFunction) -> Gate:
    if function.name not in _GATES:
        raise Unsupported(f"it has the activation '{function.name}'")
    return lambda x: _GATES[function.name](x, *function.numbers)


def clipped(node: ir.Node, gate: Gate) -> Gate:
    limit = node.attributes.get_float("clip", np.inf)

    def function(x: Var) -> Var:
        within = limit < float(np.finfo(mil.dtype(x)).max)
        return gate(mb.clip(x=x, alpha=-limit, beta=limit) if within else x)

    return function


def lstm_step(node: ir.Node, gates: Sequence[Gate], weight: Var, peephole: Any) -> Step:
    """Gates are in the order input, output, forget, cell. The cell's state is not clipped."""
    gate, block, squash = clipped(node, gates[0]), clipped(node, gates[1]), gates[2]

    def peeping(x: Var, index: int, c: Var) -> Var:
        return gate(x if peephole is None else mb.add(x=x, y=mb.mul(x=c, y=peephole[index])))

    def step(driven: Var, h: Var, c: Var) -> list[Var]:
        total = mb.add(x=driven, y=mb.linear(x=h, weight=weight))
        i, o, f, new = mb.split(x=total, num_splits=4, axis=1)
        i = peeping(i, 0, c)
        coupled = node.attributes.get_int("input_forget", 0)
        f = mb.sub(x=1.0, y=i) if coupled else peeping(f, 2, c)
        c = mb.add(x=mb.mul(x=f, y=c), y=mb.mul(x=i, y=block(new)))
        return [mb.mul(x=peeping(o, 1, c), y=squash(c)), c]

    return step


def gru_step(node: ir.Node, gates: Sequence[Gate], weight: Var, bias: Any) -> Step:
    """MIL's own GRU puts a bias elsewhere than PyTorch's and Keras's do."""
    gate, block, width = clipped(node, gates[0]), clipped(node, gates[1]), weight.shape[-1]
    gate_weight, new_weight = map(mil.const, np.split(weight.val, [2 * width]))
    gate_bias, new_bias = map(mil.const, np.split(bias.astype(mil.dtype(weight)), [2 * width]))

    def step(driven: Var, h: Var) -> list[Var]:
        both, new = mb.split(x=driven, split_sizes=[2 * width, width], axis=1)
        both = mb.add(x=both, y=mb.linear(x=h, weight=gate_weight, bias=gate_bias))
        update, reset = mb.split(x=gate(both), num_splits=2, axis=1)
        if node.attributes.get_int("linear_before_reset", 0):
            kept = mb.mul(x=reset, y=mb.linear(x=h, weight=new_weight, bias=new_bias))
        else:
            kept = mb.linear(x=mb.mul(x=reset, y=h), weight=new_weight, bias=new_bias)
        new = block(mb.add(x=new, y=kept))
        return [mb.add(x=new, y=mb.mul(x=update, y=mb.sub(x=h, y=new)))]

    return step


def rnn_step(node: ir.Node, gates: Sequence[Gate], weight: Var) -> Step:
    gate = clipped(node, gates[0])
    return lambda driven, h: [gate(mb.add(x=driven, y=mb.linear(x=h, weight=weight)))]


def run_steps(step: Step, driven: Var, states: list[Var], reverse: bool, lengths: Var) -> list[Var]:
    """Every step's output, then the final states.

    Past its own length, if `lengths` are given, a sample keeps its states and outputs zeros.
    """
    ends = None if lengths is None else sizes.reshape(lengths, [-1, 1])

    def advance(time: Any, row: Var, old: Sequence[Var]) -> tuple[Var, list[Var]]:
        new = step(row, *old)
        if ends is None:
            return new[0], new
        running = mb.greater(x=ends, y=time)
        held = [mb.select(cond=running, a=a, b=b) for a, b in zip(new, old, strict=True)]
        return mb.select(cond=running, a=new[0], b=0.0), held

    count = sizes.size(driven, 0)
    if isinstance(count, int) and count <= MAX_UNROLLED_STEPS:
        rows = {}
        for time in range(count)[:: -1 if reverse else 1]:
            rows[time], states = advance(time, sizes.pick(driven, 0, time), states)
        every = stack([rows[time] for time in range(count)], 0)
    else:
        last = mb.sub(x=sizes.vector([count]), y=1)

        def body(index: Var, so_far: Var, *old: Var) -> list[Var]:
            time = mb.sub(x=last, y=index) if reverse else index
            row = mb.squeeze(x=mb.gather(x=driven, indices=time, axis=0), axes=[0])
            y, new = advance(time, row, old)
            updates = sizes.unsqueeze(y, [0])
            return [mb.scatter(data=so_far, indices=time, updates=updates, mode="update"), *new]

        shape = sizes.vector([count, *sizes.sizes(states[0])])
        empty = mb.fill(shape=shape, value=mil.scalar(0, driven))
        every, *states = repeat(sizes.vector([count]), [empty, *states], body)
    if ends is not None:  # As in ONNX Runtime, an empty sequence ends in zeros.
        states = [mb.select(cond=mb.greater(x=ends, y=0), a=state, b=0.0) for state in states]
    return [every, *states]


def stack(xs: Sequence[Var], axis: int) -> Var:
    parts = [sizes.unsqueeze(x, [axis]) for x in xs]
    return parts[0] if len(parts) == 1 else mb.concat(values=parts, axis=axis)
