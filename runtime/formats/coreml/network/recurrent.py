"""Readings of the recurrent layers, whose blobs are [sequence, batch, channel, 1, 1]."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import Unreadable, choose
from normfold.runtime.formats.coreml.mil import layout
from normfold.runtime.formats.coreml.mil.recurrent import Cell, recur
from normfold.runtime.formats.coreml.network.blobs import Net
from normfold.runtime.formats.coreml.network.weights import weights
from normfold.runtime.graph.builder import Tensor

_FUNCTIONS = {
    "sigmoid": "Sigmoid", "tanh": "Tanh", "ReLU": "Relu", "linear": "Affine",
    "scaledTanh": "ScaledTanh", "sigmoidHard": "HardSigmoid",
}  # fmt: skip
# coremltools' builder leaves alpha and beta out, which would make every gate zero. It was written
# for Keras, whose functions these are.
_UNSET = {"linear": (1.0, 0.0), "sigmoidHard": (0.2, 0.5)}
_CLIP = 50.0  # Core ML's limit on each gate's input, and by default on an LSTM's cell.
_LSTM_GATES = ("inputGate", "forgetGate", "outputGate", "blockInput")


def simple(net: Net, p: Any, x: Tensor, *state: Tensor) -> Sequence[Tensor]:
    inputs, hidden = p.inputVectorSize, p.outputVectorSize
    bias = weights(p.biasVector, [hidden]) if p.hasBiasVector else None
    matrices = weights(p.weightMatrix, [hidden, inputs]), weights(p.recursionMatrix, [hidden] * 2)
    cells = [(*matrices, bias, None)]
    return _run(net, "RNN", x, [state], cells, [p.activation], p.reverseInput, p.sequenceOutput)


def gru(net: Net, p: Any, x: Tensor, *state: Tensor) -> Sequence[Tensor]:
    cells = [_cell(p, p, ("resetGate", "outputGate", "updateGate"), p.hasBiasVectors)]
    return _run(net, "GRU", x, [state], cells, p.activations, p.reverseInput, p.sequenceOutput)


def lstm(net: Net, p: Any, x: Tensor, *state: Tensor) -> Sequence[Tensor]:
    cells, every = [_lstm_cell(p, p.weightParams)], p.params.sequenceOutput
    return _run(net, "LSTM", x, [state], cells, p.activations, p.reverseInput, every)


def bidirectional_lstm(net: Net, p: Any, x: Tensor, *state: Tensor) -> Sequence[Tensor]:
    forward, backward = (_lstm_cell(p, stored) for stored in p.weightParams)
    functions = [*p.activationsForwardLSTM, *p.activationsBackwardLSTM]
    states, every = [state[:2], state[2:]], p.params.sequenceOutput
    return _run(net, "LSTM", x, states, [forward, backward], functions, False, every)


def _joined(stored: Any, gates: Sequence[str], part: str, shape: list[int]) -> Array:
    return np.concatenate([weights(getattr(stored, gate + part), shape) for gate in gates])


def _cell(p: Any, stored: Any, gates: Sequence[str], biased: bool) -> Cell:
    inputs, hidden = p.inputVectorSize, p.outputVectorSize
    return (
        _joined(stored, gates, "WeightMatrix", [hidden, inputs]),
        _joined(stored, gates, "RecursionMatrix", [hidden, hidden]),
        _joined(stored, gates, "BiasVector", [hidden]) if biased else None,
        None,
    )


def _lstm_cell(p: Any, stored: Any) -> Cell:
    options, hidden = p.params, p.outputVectorSize
    if options.coupledInputAndForgetGate:
        raise Unreadable("with coupled input and forget gates")
    if 0 < options.cellClipThreshold < _CLIP:
        raise Unreadable(f"with a cell clipped below {_CLIP:.0f}")
    forward, recurrent, bias, peepholes = _cell(p, stored, _LSTM_GATES, options.hasBiasVectors)
    if options.forgetBias:
        bias = np.repeat(np.array([0, 1, 0, 0], np.float32), hidden) + (0 if bias is None else bias)
    if options.hasPeepholeVectors:
        peepholes = _joined(stored, _LSTM_GATES[:3], "PeepholeVector", [hidden])
    return forward, recurrent, bias, peepholes


def _run(
    net: Net,
    op_type: str,
    x: Tensor,
    states: Sequence[Sequence[Tensor]],
    cells: Sequence[Cell],
    functions: Sequence[Any],
    reverse: bool,
    every_step: bool,
) -> list[Tensor]:
    """The outputs, then each direction's final states. Absent initial states are zero."""
    b, hidden = net.b, cells[0][1].shape[1]
    x = b.squeeze(net.lift(x, 5), [3, 4])
    starts = []
    for slot in range(2 if op_type == "LSTM" else 1):
        given = [b.reshape(own[slot], [-1, hidden]) for own in states if own]
        zeros = b.join(b.shape(x, 1, 2), [hidden * len(cells)])
        starts.append(layout.concat(b, given, 1) if given else layout.fill(b, zeros))
    direction = "bidirectional" if len(cells) == 2 else "reverse" if reverse else "forward"
    y, *finals = recur(b, op_type, x, starts, cells, direction, every_step, **_gates(functions))
    parts = [layout.split(b, s, 1, 2) if len(cells) == 2 else [s] for s in finals]
    ends = [part[side] for side in range(len(cells)) for part in parts]
    return [b.unsqueeze(y, [3, 4]), *(b.unsqueeze(end, [0, 3, 4]) for end in ends)]


def _gates(functions: Sequence[Any]) -> dict[str, Any]:
    kinds = [str(function.WhichOneof("NonlinearityType")) for function in functions]
    names = [choose(_FUNCTIONS, kind, "activation") for kind in kinds]
    attributes: dict[str, Any] = {"activations": names}
    pairs = zip(kinds, functions, strict=True)
    if scaled := [_scaling(kind, f) for kind, f in pairs if hasattr(getattr(f, kind), "alpha")]:
        alphas, betas = zip(*scaled, strict=True)
        attributes |= {"activation_alpha": list(alphas), "activation_beta": list(betas)}
    if {"Relu", "Affine"} & set(names):  # The others are flat long before the limit.
        attributes["clip"] = _CLIP
    return attributes


def _scaling(kind: str, function: Any) -> tuple[float, float]:
    stored = getattr(function, kind)
    if stored.alpha or stored.beta:
        return stored.alpha, stored.beta
    if kind not in _UNSET:
        raise Unreadable(f"with a {kind} that states no alpha or beta")
    return _UNSET[kind]
