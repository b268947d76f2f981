"""Readings of the MIL ops that run over a sequence: x is [steps, batch, features]."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import Decoder, Unreadable, choose, dtype, sizes
from normfold.runtime.formats.coreml.mil.layout import reverse
from normfold.runtime.graph.builder import Tensor

# The ops give no parameters for hard_sigmoid and scaled_tanh, so those are not read.
_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


def lstm(
    b: Decoder,
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    peephole: Array | None = None,
    weight_ih_back: Array | None = None,
    weight_hh_back: Array | None = None,
    bias_back: Array | None = None,
    peephole_back: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> Sequence[Tensor]:
    if clip is not None:
        raise Unreadable("with clip, which ONNX applies to the gates and not to the cell")
    cells = [(weight_ih, weight_hh, bias, peephole)]
    if direction == "bidirectional":
        if weight_ih_back is None or weight_hh_back is None:
            raise ValueError("it has no backward weights")
        cells.append((weight_ih_back, weight_hh_back, bias_back, peephole_back))
    functions = _functions(recurrent_activation, cell_activation, activation) * len(cells)
    states = [initial_h, initial_c]
    return recur(b, "LSTM", x, states, cells, direction, output_sequence, activations=functions)


def gru(
    b: Decoder,
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
) -> Sequence[Tensor]:
    if reset_after:
        raise Unreadable("with reset_after")
    cells = [(weight_ih, weight_hh, bias, None)]
    functions = _functions(recurrent_activation, activation)
    return recur(b, "GRU", x, [initial_h], cells, direction, output_sequence, activations=functions)


def rnn(
    b: Decoder,
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> Sequence[Tensor]:
    cells = [(weight_ih, weight_hh, bias, None)]
    functions = _functions(activation)
    return recur(b, "RNN", x, [initial_h], cells, direction, output_sequence, activations=functions)


def _functions(*names: str) -> list[str]:
    return [choose(_ACTIVATIONS, name.lower(), "activation") for name in names]


Cell = tuple[Array, Array, Array | None, Array | None]
"""One direction's input weights, recurrent weights, bias and peepholes, gates in MIL's order."""

# Where ONNX's gates are found in MIL's order, which is (input, forget, output, cell) for an LSTM
# and (reset, output, update) for a GRU.
_GATES = {"LSTM": [0, 2, 1, 3], "GRU": [2, 0, 1], "RNN": [0]}


def recur(
    b: Decoder,
    op_type: str,
    x: Tensor,
    states: Sequence[Tensor],
    cells: Sequence[Cell],
    direction: str,
    output_sequence: bool,
    **attributes: Any,
) -> list[Tensor]:
    """The outputs, [steps or 1, batch, directions * hidden], then each final state.

    A reverse layer gives its steps in the order of computing, the last time step first. Only the
    backward half of a bidirectional one is aligned with the input.
    """
    count, gates = choose(_DIRECTIONS, direction, "direction"), _GATES[op_type]
    hidden = cells[0][1].shape[1]
    if sizes(x)[-1] not in (None, cells[0][0].shape[1]) or count != len(cells):
        raise ValueError("its weights do not suit its input or direction")

    def stacked(slot: int, order: Sequence[int]) -> Array:
        arrays = [cell[slot] for cell in cells]
        given = [np.zeros(len(order) * hidden) if a is None else a for a in arrays]
        by_gate = np.stack(given).reshape(count, len(order), hidden, -1)[:, order]
        return by_gate.reshape(count, *given[0].shape).astype(dtype(x))

    bias = np.pad(stacked(2, gates), [(0, 0), (0, len(gates) * hidden)])  # ONNX has two.
    starts = [b.transpose(b.reshape(s, [-1, count, hidden]), [1, 0, 2]) for s in states]
    peepholes = [stacked(3, gates[:3])] if any(cell[3] is not None for cell in cells) else []
    operands = x, stacked(0, gates), stacked(1, gates), bias, None, *starts, *peepholes
    every, *finals = b.ops(
        op_type, 1 + len(states), *operands, hidden_size=hidden, direction=direction, **attributes
    )
    merged = [b.reshape(b.transpose(s, [1, 0, 2]), [0, count * hidden]) for s in finals]
    if not output_sequence:
        return [b.unsqueeze(merged[0], [0]), *merged]
    every_step = reverse(b, every, [0]) if direction == "reverse" else every
    return [b.reshape(b.transpose(every_step, [0, 2, 1, 3]), [0, 0, count * hidden]), *merged]
