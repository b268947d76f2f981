"""Recurrent layers that Core ML has no op for, against ONNX Runtime."""

import numpy as np
import pytest
from written_packages import check, emulate, noise, one_node, oracle, with_weights, write

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
HARD = {"activation_alpha": [0.3], "activation_beta": [0.4]}


def layer(kind, shape, lengths=None, peephole=False, **attributes):
    ways, rows = 1 + (attributes.get("direction") == "bidirectional"), 4 * GATES[kind]
    weights = noise(ways, rows, 3, seed=1), noise(ways, rows, 4, seed=2) / 2
    constants = [*weights, noise(ways, 2 * rows, seed=3), lengths and np.int32(lengths)]
    if shape[1]:
        constants += [noise(ways, shape[1], 4, seed=4)] * (1 + (kind == "LSTM"))
    constants += [noise(ways, 12, seed=5)] * peephole
    outputs = 2 + (kind == "LSTM")
    return one_node(kind, shape, *constants, outputs=outputs, hidden_size=4, **attributes)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"], **HARD}),
        ("LSTM", {"activations": ["HardSigmoid", "Softsign", "Relu"], "direction": "reverse"}),
        ("LSTM", {"clip": 0.5, "peephole": True, "direction": "bidirectional"}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"lengths": [2, 0], "direction": "bidirectional"}),
        ("GRU", {"activations": ["Sigmoid", "ScaledTanh"], **HARD}),
        ("GRU", {"clip": 0.5, "linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.7]}),
        ("RNN", {"activations": ["Affine"], "clip": 1.5, **HARD}),
        ("RNN", {"activations": ["LeakyRelu"], "lengths": [1, 3], "direction": "reverse", **HARD}),
    ],
)
def test_any_gate_a_clip_and_lengths(kind, options):
    check(layer(kind, (3, 2, 3), **options), (3, 2, 3))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"clip": 0.5, "direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {"direction": "reverse"}),
    ],
)
def test_a_flexible_length_is_a_loop(kind, options):
    saved = check(layer(kind, (None, None, 3), **options), (1, 1, 3), (7, 2, 3))
    assert "while_loop" in saved


def test_a_long_sequence_is_a_loop():
    assert "while_loop" in check(layer("GRU", (1100, 1, 3)), (1100, 1, 3))


def test_lengths_may_be_an_input(tmp_path):
    proto = with_weights(
        """(float[4,2,3] x, int32[2] n) => (float[4,1,2,2] y, float[1,2,2] h) {
            y, h = GRU<hidden_size=2, direction="reverse">(x, w, r, , n)
        }""",
        w=noise(1, 6, 3, seed=1), r=noise(1, 6, 2, seed=2),
    )  # fmt: skip
    path, feeds = (
        write(proto, tmp_path / "m.mlpackage"),
        {"x": noise(4, 2, 3), "n": np.int32([4, 2])},
    )
    for got, want in zip(emulate(path, feeds), oracle(proto, feeds), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
