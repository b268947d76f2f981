"""The layer's results, against oracles, on every device."""

import warnings

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from norm_cases import (
    EPSILON,
    LAYOUTS,
    NEURON_CASES,
    TOLERANCE,
    assert_close,
    assert_matches_definition,
    float_types,
    make_data,
    make_layer,
    torch_neuron,
    widest,
)
from tools import need

from normfold.runtime.graph.neurons import NEURONS, Neuron
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.state import Statistics
from normfold.runtime.layer.weights import BatchNormWeights

MODES = pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
EVERY_NEURON = pytest.mark.parametrize("neuron", NEURON_CASES.values(), ids=NEURON_CASES)


def channels_first(array, axis):
    return array[None] if axis == 0 else np.moveaxis(array, axis, 1).copy()


def test_the_cases_cover_the_table():
    assert {neuron.name for neuron in NEURON_CASES.values()} == set(NEURONS)


@MODES
@EVERY_NEURON
def test_every_layout_agrees_with_pytorch(device, neuron, training):
    torch = need("torch")
    dtype = widest(device)
    for shape, axis in LAYOUTS.values():
        layer = make_layer(device, 5, neuron, axis)
        x, dy = make_data(shape, dtype)
        y, state = layer.forward(x, training)
        grads = layer.backward(dy, state)

        weights = layer.weights
        slopes = neuron.a if neuron.name == "prelu" else 0.0
        tx, gamma, beta, slope = (
            torch.tensor(np.array(array), dtype=torch.float64, requires_grad=True)
            for array in (channels_first(x, axis), weights.gamma, weights.beta, slopes)
        )
        mean, variance = torch.tensor(weights.mean), torch.tensor(weights.variance)
        z = torch.nn.functional.batch_norm(tx, mean, variance, gamma, beta, training, 0, EPSILON)
        ty = torch_neuron(neuron, z, slope)
        ty.backward(torch.tensor(channels_first(dy, axis), dtype=torch.float64))

        tolerance = TOLERANCE[dtype] * (1 if dtype is np.float64 else 5)
        assert_close(channels_first(y, axis), ty.detach().numpy(), tolerance)
        assert_close(channels_first(grads.x, axis), tx.grad.numpy(), tolerance)
        assert_close(grads.gamma, gamma.grad.numpy(), tolerance)
        assert_close(grads.beta, beta.grad.numpy(), tolerance)
        if neuron.name == "prelu":
            assert_close(grads.slope, slope.grad.numpy(), tolerance)


@MODES
@EVERY_NEURON
def test_every_layout_agrees_with_finite_differences(device, neuron, training):
    """The slope of the float64 loss along a random direction in x, gamma, beta and the slopes."""
    rng, dtype = np.random.default_rng(2), widest(device)
    for shape, axis in LAYOUTS.values():
        layer = make_layer(device, 5, neuron, axis)
        x, dy = make_data(shape, dtype)
        grads = layer.backward(dy, layer.forward(x, training)[1])

        def loss(name, change, layer=layer, x=x, dy=dy):
            moved = layer.copy("cpu" if x.dtype == np.float64 and device == "cpu" else "reference")
            if name == "slope":
                moved.neuron = Neuron("prelu", np.add(neuron.a, change))
            elif name != "x":
                setattr(moved.weights, name, getattr(moved.weights, name) + change)
            wide = x.astype(np.float64) + (change if name == "x" else 0)
            return np.sum(moved.forward(wide, training)[0] * dy)

        for name, gradient in vars(grads).items():
            if gradient is not None:
                direction = rng.standard_normal(gradient.shape)
                slope = (loss(name, 1e-7 * direction) - loss(name, -1e-7 * direction)) / 2e-7
                limit = np.linalg.norm(gradient) * (2e-6 if dtype is np.float64 else 1e-4)
                assert np.sum(gradient * direction) == pytest.approx(slope, abs=float(limit)), name


@EVERY_NEURON
def test_float32_agrees_with_the_definition(device, neuron):
    for shape, axis in (((3, 5, 9, 11), 1), ((3, 9, 11, 5), -1)):
        for training in (True, False):
            assert_matches_definition(
                make_layer(device, 5, neuron, axis), *make_data(shape), training
            )


@MODES
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["relu", "silu", "prelu"])
def test_every_type_agrees_with_the_definition(device, name, layout, training):
    shape, axis = LAYOUTS[layout]
    for dtype in float_types(device):
        layer = make_layer(device, 5, NEURON_CASES[name], axis)
        assert_matches_definition(layer, *make_data(shape, dtype), training)


@pytest.mark.parametrize(
    "shape",
    [
        (4, 1, 400, 400),  # Fewer channels than threads.
        (2, 3, 70_001),
        (8, 700, 7, 7),
        (5, 37, 1003),
        (3000, 33, 3),
        (200_000, 1),
        (100_003, 3),
        (4001, 72),
        (33, 9001),
    ],
    ids=str,
)
def test_work_is_shared_out_without_gaps(device, shape):
    layer = make_layer(device, shape[1], Neuron("prelu", np.linspace(-1, 1, shape[1])))
    for training in (True, False):
        assert_matches_definition(layer, *make_data(shape), training)


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 70)),
    axis=st.integers(-3, 2),
    training=st.booleans(),
    half=st.booleans(),
)
def test_any_shape_and_axis(device, shape, axis, training, half):
    dtype = np.float16 if half and np.float16 in float_types(device) else np.float32
    training = training and np.prod(shape) > 4 * shape[axis]  # With fewer, dx is all rounding.
    layer = make_layer(device, shape[axis], Neuron("relu", a=0.1), axis)
    assert_matches_definition(layer, *make_data(shape, dtype), training)


@pytest.mark.parametrize(
    "shape", [(16, 3, 56, 56), (32, 40, 7, 7), (50_000, 3), (3000, 80)], ids=str
)
def test_a_large_mean_does_not_swamp_the_variance(device, shape):
    x, dy = make_data(shape)
    x = (x - 0.5) / 2 + 1000
    layer = BatchNorm(BatchNormWeights(shape[1]), device=device)
    y, state = layer.forward(x)
    dx = layer.backward(dy, state).x

    definition = layer.copy("reference")
    expected, exact = definition.forward(x.astype(np.float64))
    np.testing.assert_allclose(y, expected, atol=1e-3)
    np.testing.assert_allclose(state.variance, exact.variance, rtol=1e-4)
    np.testing.assert_allclose(dx, definition.backward(np.float64(dy), exact).x, atol=1e-3)


@pytest.mark.parametrize("shape", [(4, 2, 20_000), (80_000, 2)], ids=str)
def test_an_outlier_in_first_place_does_not_spoil_the_statistics(device, shape):
    x, _ = make_data(shape)
    x.flat[0] = 3e4
    found = make_layer(device, 2).statistics(x)
    others = (0, 2)[: len(shape) - 1]
    np.testing.assert_allclose(found.variance, np.float64(x).var(others), rtol=1e-4)
    np.testing.assert_allclose(found.mean, np.float64(x).mean(others), atol=1e-3)


@pytest.mark.parametrize("shape", [(8, 2, 3000), (24_000, 2)], ids=str)
def test_float16_sums_are_wide(device, shape):
    if np.float16 not in float_types(device):
        pytest.skip("the device has no float16")
    x, dy = make_data(shape)
    layer = make_layer(device, 2, "relu")
    assert_matches_definition(layer, np.float16(300 * x + 5000), np.float16(dy + 20), True)


@pytest.mark.parametrize("shape", [(4, 3, 50), (200, 3)], ids=str)
def test_a_constant_channel_gives_beta_with_the_smallest_epsilon(device, shape):
    layer = make_layer(device, 3, epsilon=float(np.finfo(np.float32).tiny))
    y, state = layer.forward(np.full(shape, 0.1, np.float32))
    assert not state.variance.any()
    np.testing.assert_allclose(np.moveaxis(y, 1, -1) - layer.weights.beta, 0, atol=1e-7)


@EVERY_NEURON
def test_nan_passes_through_the_neuron(device, neuron):
    x, _ = make_data((2, 5, 21))
    x[1, 2, 3] = np.nan
    layer = make_layer(device, 5, neuron)
    np.testing.assert_array_equal(np.isnan(layer(x)), np.isnan(x))
    lost = np.isnan(layer.forward(x)[0])
    assert lost[:, 2].all()
    assert lost.sum() == 2 * 21


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "softplus", "elu", "gelu", "silu"])
def test_smooth_neurons_hold_far_from_zero(device, name):
    x = np.float32([[-1e4, -200, -89, -30, -1e-3, 1e-3, 30, 89, 200, 1e4]]).T
    layer = BatchNorm(BatchNormWeights(1, epsilon=0), name, device=device)
    y, state = layer.forward(x, training=False)
    np.testing.assert_allclose(y, Neuron(name)(x), rtol=1e-5, atol=1e-6)
    dx = layer.backward(np.ones_like(x), state).x
    np.testing.assert_allclose(dx, Neuron(name).derivative(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(6, 4, 90, 90), (40_000, 6)], ids=str)
def test_results_are_the_same_from_run_to_run(device, shape):
    layer, (x, dy) = make_layer(device, shape[1], "relu"), make_data(shape)

    def run():
        y, state = layer.forward(x.copy())
        grads = layer.backward(dy.copy(), state)
        return [a.tobytes() for a in (y, state.mean, state.variance, grads.x, grads.gamma)]

    assert run() == run() == run()


def test_the_recorded_output_of_apples_matrix_kernels(device):
    x = np.float32([[1, 2, 3], [4, 5, 7], [2, 8, 1], [9, 1, 5]])
    weights = BatchNormWeights(3, gamma=[1.5, 0.75, 2], beta=[0.5, -0.5, 1], epsilon=1e-3)
    layer = BatchNorm(weights, device=device)

    y, state = layer.forward(x, training=True, statistics=Statistics([4, 5, 4], [8, 6, 6]))
    dx = layer.backward(x, state).x

    recorded_y = [
        [-1.090891, -1.418482, 0.183571],
        [0.5, -0.5, 3.449286],
        [-0.560594, 0.418482, -1.449286],
        [3.151485, -1.724643, 1.816429],
    ]
    recorded_dx = [0.298056, -0.076629, -0.136185, 0, 0.306161, 0.408554, 0.198704, 0.688951]
    np.testing.assert_allclose(y, recorded_y, atol=2e-6)
    np.testing.assert_allclose(dx.ravel()[:8], recorded_dx, atol=2e-6)


@pytest.fixture(scope="session")
def onnx_node_tests():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import onnx.backend.test.case.node.batch_normalization  # noqa: F401
    return {case.name: case for case in node._NodeTestCases if "test_batchnorm" in case.name}


@pytest.mark.parametrize(
    "name", ["example", "epsilon", "example_training_mode", "epsilon_training_mode"]
)
def test_onnx_node_tests(device, onnx_node_tests, name):
    case = onnx_node_tests[f"test_batchnorm_{name}"]
    (x, *arrays), expected = case.data_sets[0]
    attributes = {
        a.name: onnx.helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute
    }
    training = bool(attributes.pop("training_mode", 0))
    weights = BatchNormWeights(x.shape[1], *arrays, convention="onnx", **attributes)

    y, state = BatchNorm(weights, device=device).forward(x, training)
    weights.update(state)

    assert len(expected) == (3 if training else 1)
    for found, wanted in zip((y, weights.mean, weights.variance), expected, strict=False):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
