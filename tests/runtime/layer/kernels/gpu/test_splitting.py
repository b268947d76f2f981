"""Tensors that are more than one binding, or one row of workgroups, can take."""

import numpy as np
import pytest
from layer_devices import GPU_DEVICES, chosen, require
from norm_cases import assert_close, assert_matches_definition, float_types, make_data, make_layer

from normfold.runtime.layer.kernels.gpu.plan import plan_tiles
from normfold.runtime.layer.kernels.protocol import Layout, kernels_for
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.weights import BatchNormWeights

FAST_DEVICES = pytest.mark.parametrize("device", chosen(["gpu", "cuda"]))


@FAST_DEVICES
def test_a_tensor_above_128_mib(device):
    """The oracle works in place, since the definition would take gigabytes."""
    layer = BatchNorm(BatchNormWeights(16, epsilon=0), device=require(device))
    rng = np.random.default_rng(0)
    x, dy = rng.random((2, 11, 16, 196_000), np.float32)
    x += np.float32(rng.uniform(-0.5, 0.5, (11, 16, 1)))
    assert x.nbytes > 128 << 20

    y, state = layer.forward(x)
    grads = layer.backward(dy, state)

    def mean(array):
        return np.float32(array.mean((0, 2), np.float64, keepdims=True))

    x -= mean(x)
    deviation = np.sqrt(mean(x * x))
    x /= deviation
    assert np.abs(y - x).max() < 1e-4
    by_gamma, by_beta = mean(dy * x), mean(dy)
    np.testing.assert_allclose(grads.gamma / state.count, by_gamma.ravel(), atol=1e-5)
    np.testing.assert_allclose(grads.beta / state.count, by_beta.ravel(), atol=1e-5)
    assert np.abs(grads.x * deviation - (dy - by_beta - x * by_gamma)).max() < 1e-4


@FAST_DEVICES
def test_more_workgroups_than_one_dimension_allows(device):
    layout = Layout(1, 66_000, 128)
    assert plan_tiles(layout, 4, 4, 1 << 27, False).pieces[0].blocks > 65_535
    layer, (x, _) = make_layer(require(device), layout.channels), make_data(layout)
    weights = layer.weights
    scale = weights.gamma / np.sqrt(weights.variance + weights.epsilon)
    expected = (x - weights.mean[:, None]) * scale[:, None] + weights.beta[:, None]
    assert np.abs(layer(x) - expected).max() < 1e-4


@pytest.mark.parametrize("device", chosen(GPU_DEVICES))
@pytest.mark.parametrize(
    "shape",
    [(40, 5, 36), (700, 5), (2, 9, 300), (3, 2500), (2, 3, 2501), (2, 3, 2504), (3, 1, 999)],
    ids=str,
)
def test_rows_channels_and_planes_can_each_be_cut(device, shape, monkeypatch):
    monkeypatch.setattr(kernels_for(require(device)), "window", 4096)
    for dtype in float_types(device):
        x, dy = make_data(shape, dtype)
        x[0] += 5  # With three values a channel, close ones would make dx all rounding.
        for training in (True, False):
            assert_matches_definition(make_layer(device, shape[1], "relu"), x, dy, training)


def test_a_view_that_spans_several_bindings_is_copied_in_parts(kind, monkeypatch):
    monkeypatch.setattr(kernels_for(kind.device), "window", 4096)
    layer, (x, _) = make_layer(kind.device, 5, "relu"), make_data((9, 7, 300))
    memory, inside = kind.put(x), np.s_[1:, 1:6, 3:]

    layer(memory[inside], out=memory[inside])

    x[inside] = layer.copy("reference")(x[inside])
    assert_close(kind.get(memory), x, 1e-5)
