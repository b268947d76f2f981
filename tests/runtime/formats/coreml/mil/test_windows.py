"""Paddings and cells that PyTorch has no word for, against plain NumPy."""

import numpy as np
import pytest
from coreml_files import emulate, mb, noise, save_program
from numpy.lib.stride_tricks import sliding_window_view

X, KERNEL = noise(1, 1, 8), noise(1, 1, 3)


def run(tmp_path, build, x=X):
    return emulate(save_program(tmp_path / "m.mlpackage", build, {"x": x}), {"x": x})


@pytest.mark.parametrize(("pad_type", "pad"), [("same", (0, 1)), ("same_lower", (1, 0))])
def test_same_padding_puts_the_odd_element_on_its_side(tmp_path, pad_type, pad):
    def build(x):
        options = {"x": x, "strides": [2], "pad_type": pad_type}
        return [
            mb.conv(weight=KERNEL, **options),
            mb.avg_pool(kernel_sizes=[3], **options),
            mb.l2_pool(kernel_sizes=[3], **options),
        ]

    windows = sliding_window_view(np.pad(X.ravel(), pad), 3)[::2]
    expected = windows @ KERNEL.ravel(), windows.mean(1), np.linalg.norm(windows, axis=1)
    np.testing.assert_allclose(np.squeeze(run(tmp_path, build)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"pad_type": "same"}, np.s_[:16]),
        ({"pad_type": "same", "output_shape": [1, 1, 15]}, np.s_[1:16]),
        ({"pad_type": "valid", "output_shape": [1, 1, 18]}, np.s_[:18]),
        ({"pad_type": "custom", "pad": [2, 1], "output_shape": [1, 1, 15]}, np.s_[2:17]),
    ],
)
def test_a_transposed_convolution_is_cropped_to_its_output(tmp_path, options, kept):
    (y,) = run(tmp_path, lambda x: mb.conv_transpose(x=x, weight=KERNEL, strides=[2], **options))

    spaced = np.stack([X.ravel(), np.zeros(8)], 1).ravel()
    np.testing.assert_allclose(y.ravel(), np.convolve(spaced, KERNEL.ravel())[kept], atol=1e-6)


def test_gru_gates_are_in_the_order_reset_output_update(tmp_path):
    x, start, forward, recurrent, bias = (
        noise(4, 2, 3),
        noise(2, 5),
        noise(15, 3),
        noise(15, 5),
        noise(15),
    )
    weights = {"weight_ih": forward, "weight_hh": recurrent, "bias": bias}

    every, last = run(
        tmp_path,
        lambda x: mb.gru(
            x=x, initial_h=start, direction="reverse", output_sequence=True, **weights
        ),
        x,
    )

    h, (r_h, o_h, z_h) = start, np.split(recurrent.T, 3, 1)
    for step in reversed(range(4)):
        r_x, o_x, z_x = np.split(x[step] @ forward.T + bias, 3, 1)
        reset, update = 1 / (1 + np.exp(-r_x - h @ r_h)), 1 / (1 + np.exp(-z_x - h @ z_h))
        h = (1 - update) * np.tanh(o_x + (reset * h) @ o_h) + update * h
        np.testing.assert_allclose(every[3 - step], h, atol=1e-5)
    np.testing.assert_allclose(last, h, atol=1e-5)


def test_a_local_response_norm_on_five_axes(tmp_path):
    x = noise(2, 4, 2, 3, 2)
    (y,) = run(tmp_path, lambda x: mb.local_response_norm(x=x, size=3, alpha=3.0, beta=1.0), x)
    squares = np.pad(x**2, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
    near = squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]
    np.testing.assert_allclose(y, x / (1 + near), atol=1e-6)


def test_nearest_sampling_takes_the_later_pixel_at_a_tie(tmp_path):
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 1, 4)
    at = np.array([[[[0.5, 0], [1.5, 0], [2.5, 0], [1, 1]]]], np.float32)
    modes = {"sampling_mode": "nearest", "coordinates_mode": "unnormalized", "align_corners": True}
    padding = {"padding_mode": "constant", "padding_value": 9.0}
    (y,) = run(tmp_path, lambda x: mb.resample(x=x, coordinates=at, **modes, **padding), x)
    np.testing.assert_array_equal(y.ravel(), [1, 2, 3, 9])
