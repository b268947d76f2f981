"""How the layer is called: views, aliases, switches, reloads, copies and refusals."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from norm_cases import (
    EPSILON,
    assert_close,
    assert_matches_definition,
    float_types,
    make_data,
    make_layer,
)

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.state import Gradients, Statistics
from normfold.runtime.layer.weights import BatchNormWeights

MODES = pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
SHAPES = pytest.mark.parametrize(
    "shape", [(3, 5, 7, 7), (2, 5, 300), (41, 5), (9, 5, 1201)], ids=str
)
PRELU = Neuron("prelu", [0.25, -0.5, 0.0, 1.5, 0.1])

# Each makes a (4, 5, 6, 7) view of a (12, 12, 14, 14) array.
VIEWS = {
    "offset": lambda a: a.ravel()[3:843].reshape(4, 5, 6, 7),
    "block": lambda a: a[1:5, 2:7, 3:9, 4:11],
    "steps": lambda a: a[::3, 1:11:2, :12:2, ::2],
    "reversed": lambda a: a[3::-1, 4::-1, :6, 6::-1],
    "channels last": lambda a: a.ravel()[:840].reshape(4, 6, 7, 5).transpose(0, 3, 1, 2),
    "fortran": lambda a: a.ravel()[:840].reshape(7, 6, 5, 4).T,
    "unaligned": lambda a: a.ravel().view("u1")[1:3361].view("f4").reshape(4, 5, 6, 7),
}


def placed(view, values):
    base = np.full((12, 12, 14, 14), 7, np.float32)
    VIEWS[view](base)[...] = values
    return base, VIEWS[view](base)


@pytest.mark.parametrize("source", VIEWS)
@pytest.mark.parametrize("target", ["block", "channels last", "offset"])
def test_views_work_and_nothing_around_them_is_touched(device, source, target):
    layer, (x, dy) = make_layer(device, 5, PRELU), make_data((4, 5, 6, 7))
    y, state = layer.forward(x)
    dx = layer.backward(dy, state).x
    (y_base, y_out), (dx_base, dx_out) = placed(target, 0), placed(target, 1)

    found, state = layer.forward(placed(source, x)[1], out=y_out)
    grads = layer.backward(placed(source, dy)[1], state, out=dx_out, add_x=True)

    assert found is y_out
    assert grads.x is dx_out
    assert_close(y_base, placed(target, y)[0], 1e-5)
    assert_close(dx_base, placed(target, dx + 1)[0], 1e-5)
    assert_close(layer(placed(source, x)[1]), layer(x), 1e-5)


def test_a_channels_last_view_keeps_its_order_in_memory(device):
    x = make_data((2, 3, 4, 5))[0].transpose(0, 3, 1, 2)
    assert make_layer(device)(x).strides == x.strides


def test_read_only_and_broadcast_arrays_can_be_read(device):
    layer, (x, _) = make_layer(device, 5, "relu"), make_data((3, 5, 8))
    x.flags.writeable = False
    _, state = layer.forward(x)
    found = layer.backward(np.broadcast_to(np.float32(2), x.shape), state)
    np.testing.assert_array_equal(found.x, layer.backward(np.full_like(x, 2), state).x)


def test_a_sub_block_of_a_matrix(device):
    matrix, result = make_data((10, 9))[0], np.zeros((10, 9), np.float32)
    layer = BatchNorm(BatchNormWeights(4, epsilon=0), device=device)

    _, state = layer.forward(matrix[2:8, 3:7], out=result[:6, 1:5])

    block, expected = np.float64(matrix[2:8, 3:7]), np.zeros((10, 9))
    expected[:6, 1:5] = (block - block.mean(0)) / block.std(0)
    assert_close(result, expected, 1e-5)
    assert_close(state.mean, block.mean(0), 1e-5)
    assert_close(state.variance, block.var(0), 1e-5)


@MODES
@SHAPES
def test_out_may_be_the_input_or_the_incoming_gradient(device, shape, training):
    for dtype in float_types(device):
        layer, (x, dy) = make_layer(device, 5, PRELU), make_data(shape, dtype)
        y, state = layer.forward(x, training)
        expected = layer.backward(dy, state)

        buffer = x.copy()
        np.testing.assert_array_equal(layer(buffer, out=buffer), layer(x))
        buffer, gradient = x.copy(), dy.copy()
        _, state = layer.forward(buffer, training, out=buffer)
        found = layer.backward(gradient, state, out=gradient)
        np.testing.assert_array_equal(buffer, y)
        np.testing.assert_array_equal(gradient, expected.x)
        np.testing.assert_array_equal(found.gamma, expected.gamma)
        np.testing.assert_array_equal(found.slope, expected.slope)

        buffer = x.copy()
        layer.backward(dy, layer.forward(buffer, training)[1], out=buffer)
        np.testing.assert_array_equal(buffer, expected.x)


@pytest.mark.parametrize("shift", [-3, 3])
def test_out_may_overlap_part_of_an_operand(device, shift):
    layer, (x, dy) = make_layer(device, 5, "relu"), make_data((4, 5, 50))
    y, state = layer.forward(x)
    dx = layer.backward(dy, state).x

    def overlapping(values):
        memory = np.zeros(1010, np.float32)
        memory[5:1005] = values.ravel()
        return (memory[start : start + 1000].reshape(x.shape) for start in (5, 5 + shift))

    np.testing.assert_array_equal(layer(*overlapping(x)), layer(x))
    source, target = overlapping(x)
    found, state = layer.forward(source, out=target)
    np.testing.assert_array_equal(found, y)
    source, target = overlapping(dy)
    np.testing.assert_array_equal(layer.backward(source, state, out=target).x, dx)


def test_a_state_whose_input_was_overwritten_is_refused():
    layer, (x, dy) = make_layer("cpu"), make_data((4, 5))
    _, state = layer.forward(x)
    layer.backward(dy, state, out=x)
    with pytest.raises(NormfoldError, match="wrote dx over"):
        layer.backward(dy, state)
    layer.weights.update(state)


@MODES
@SHAPES
@pytest.mark.parametrize("switch", ["x", "gamma", "beta", "slope"])
def test_each_add_switch_works_alone(device, switch, shape, training):
    layer, (x, dy) = make_layer(device, 5, PRELU), make_data(shape)
    _, state = layer.forward(x, training)
    plain = layer.backward(dy, state)
    arrays = {name: np.full_like(array, 3) for name, array in vars(plain).items()}

    found = layer.backward(dy, state, out=Gradients(**arrays), **{f"add_{switch}": True})

    for name, array in arrays.items():
        assert getattr(found, name) is array
        assert_close(array, getattr(plain, name) + 3 * (name == switch), 1e-6)


@MODES
@SHAPES
def test_dx_can_be_skipped(device, shape, training):
    layer, (x, dy) = make_layer(device, 5, PRELU), make_data(shape)
    _, state = layer.forward(x, training)
    full, found = layer.backward(dy, state), layer.backward(dy, state, skip_x=True)
    assert found.x is None
    for name in ("gamma", "beta", "slope"):
        assert_close(getattr(found, name), getattr(full, name), 1e-6)


@SHAPES
def test_pooled_batches_behave_as_one(device, shape):
    layer, (x, dy) = make_layer(device, 5, PRELU, unbiased=True), make_data(shape)
    x[:1] += 3
    whole = layer.copy("reference")
    y, state = whole.forward(x)
    expected = whole.backward(dy, state)
    whole.weights.update(state, expected)
    parts = (slice(0, 1), slice(1, None))

    pooled = layer.statistics(x[parts[1]], layer.statistics(x[parts[0]]))
    ys, states = zip(*(layer.forward(x[part], statistics=pooled) for part in parts), strict=True)
    total = layer.backward(dy[parts[0]], states[0], skip_x=True)
    adding = {"add_gamma": True, "add_beta": True, "add_slope": True}
    layer.backward(dy[parts[1]], states[1], out=total, skip_x=True, **adding)
    dxs = [layer.backward(dy[p], s, pooled=total).x for p, s in zip(parts, states, strict=True)]
    layer.weights.update(states[1], total)

    assert pooled.count == x.size // 5
    assert_close(np.concatenate(ys), y, 1e-5)
    assert_close(np.concatenate(dxs), expected.x, 2e-5)
    assert_close(total.slope, expected.slope, 2e-5)
    assert_close(layer.weights.variance, whole.weights.variance, 1e-5)


def test_epsilon_momentum_and_affine_can_be_read_and_set(device):
    layer, (x, dy) = make_layer(device), make_data((9, 5))
    weights = layer.weights
    assert (layer.epsilon, layer.momentum, layer.affine) == (EPSILON, 0.9, True)
    layer(x)

    layer.epsilon, layer.momentum, layer.affine = 0.5, 0.0, False

    assert_close(layer(x), (x - weights.mean) / np.sqrt(weights.variance + 0.5), 1e-5)
    assert_matches_definition(layer, x, dy, training=True)
    gamma, (_, state) = weights.gamma, layer.forward(x)
    weights.update(state, layer.backward(dy, state))
    assert_close(weights.mean, x.mean(0), 1e-5)
    np.testing.assert_array_equal(weights.gamma, gamma)


def test_backward_uses_the_parameters_that_forward_saw(device):
    layer, (x, dy) = make_layer(device, 5, "relu"), make_data((9, 5))
    _, state = layer.forward(x, training=False)
    expected = layer.backward(dy, state)

    layer.weights.update(state, expected)
    layer.weights.variance, layer.epsilon, layer.neuron = np.ones(5), 1.0, "tanh"

    np.testing.assert_array_equal(layer.backward(dy, state).x, expected.x)


def test_each_pair_reloads_from_a_state_and_from_the_weights(device):
    layer, (x, _) = make_layer(device), make_data((9, 5))
    other = make_layer(device, seed=5)
    stored, (trained, state) = layer(x), other.forward(x)

    layer.reload_statistics(state)
    assert_close(layer(x), layer.forward(x)[0], 1e-5)
    layer.reload_gamma_beta(state)
    assert_close(layer(x), trained, 1e-5)
    assert_close(layer.copy("reference")(x), trained, 1e-5)
    layer.reload_statistics()
    mixed = other.weights.gamma * (stored - layer.weights.beta) / layer.weights.gamma
    assert_close(layer(x), mixed + other.weights.beta, 1e-5)
    layer.reload_gamma_beta()
    np.testing.assert_array_equal(layer(x), stored)


def test_any_object_with_the_attributes_is_a_data_source(device):
    source = SimpleNamespace(gamma=[2, 3], beta=None, mean=[1, 1], variance=[3, 8], epsilon=1.0)
    layer, x = BatchNorm(source, device=device), np.float32([[3, 4]])
    assert_close(layer(x), [[2, 3]], 1e-6)

    source.beta, source.mean = [10, 20], [-1, -2]
    assert_close(layer(x), [[2, 3]], 1e-6)
    layer.reload_gamma_beta()
    assert_close(layer(x), [[12, 23]], 1e-6)
    layer.reload_statistics()
    assert_close(layer(x), [[14, 26]], 1e-6)


@pytest.mark.parametrize(
    "duplicate",
    [BatchNorm.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_computes_the_same_and_is_independent(device, duplicate):
    layer, (x, dy) = make_layer(device, 5, PRELU, axis=-1), make_data((3, 4, 5))
    twin, y = duplicate(layer), layer(x)
    np.testing.assert_array_equal(twin(x), y)

    twin.weights.learning_rate = 0.5
    _, state = twin.forward(x)
    twin.weights.update(state, twin.backward(dy, state))

    assert twin.device == device
    assert not np.allclose(twin(x), y)
    np.testing.assert_array_equal(layer(x), y)
    assert layer.weights.learning_rate == 1e-3


def test_layers_on_two_devices_follow_the_same_weights(device):
    layer, (x, dy) = make_layer(device), make_data((9, 5))
    other = BatchNorm(layer.weights, device="reference")
    for trainer in (layer, other, layer):
        before, (_, state) = layer(x), trainer.forward(x)
        layer.weights.update(state, trainer.backward(dy, state))
        assert not np.allclose(layer(x), before)
        assert_close(layer(x), other(x), 1e-5)


def test_threads_can_share_a_layer(device):
    layer = make_layer(device, 6, "relu")

    def step(seed):
        x, dy = make_data((4, 6, 20_000) if seed % 2 else (70_000, 6), seed=seed)
        y, state = layer.forward(x)
        return y.tobytes(), layer.backward(dy, state).x.tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(step, range(8))) == list(map(step, range(8)))


X = np.ones((4, 5, 3), np.float32)
FROZEN = np.broadcast_to(X, X.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, _: layer(X[:, :4]), r"5 channels on axis 1, but x has shape \(4, 4, 3\)"),
        (lambda layer, _: layer(X[0]), "pass axis=0"),
        (lambda layer, _: layer(X[0, 0]), "5 channels on axis 1"),
        (lambda layer, _: layer(X.astype(int)), "int64"),
        (lambda layer, _: layer(X.astype(">f4")), "has type"),
        (lambda layer, _: layer("x"), "str"),
        (lambda layer, _: layer(X[:0]), "empty"),
        (lambda layer, _: layer.forward(X[:, :, :0]), "empty"),
        (lambda layer, _: layer.forward(X[:1, :, :1]), "more than one value a channel"),
        (lambda layer, _: layer(X, out=X[:2].copy()), "out must be float32 of shape"),
        (lambda layer, _: layer(X, out=np.float16(X)), "but it is float16"),
        (lambda layer, _: layer(X, out=FROZEN), "read-only"),
        (lambda layer, _: layer.forward(X, statistics=Statistics([0], [1])), r"shape \(5,\)"),
        (lambda layer, _: layer.forward(X, statistics=(0, 1)), "Expected Statistics"),
        (lambda layer, state: layer.backward(X[:2], state), "dy must be"),
        (lambda layer, state: layer.backward(X, None), "state that forward returned"),
        (lambda layer, state: layer.backward(X, state, add_x=True), "nothing to add to"),
        (lambda layer, state: layer.backward(X, state, add_beta=True), "nothing to add to"),
        (lambda layer, state: layer.backward(X, state, out=Gradients(gamma=X)), "out.gamma"),
        (lambda layer, state: make_layer(layer.device, 4).backward(X, state), "5 channels"),
        (lambda layer, _: setattr(layer, "neuron", Neuron("prelu", [1, 2])), "2 slopes for 5"),
        (lambda layer, _: setattr(layer, "epsilon", -1), "epsilon must be"),
        (lambda layer, _: BatchNorm(SimpleNamespace(gamma=1, beta=0)), "has no mean"),
        (lambda layer, _: layer.copy("tpu"), "Choose from cpu, gpu, cuda"),
    ],
)
def test_mistakes_get_clear_errors(device, call, message):
    layer = make_layer(device)
    _, state = layer.forward(X)
    with pytest.raises(NormfoldError, match=message):
        call(layer, state)


def test_one_value_a_channel_is_fine_in_inference(device):
    assert_matches_definition(make_layer(device, axis=0), *make_data((5,)), training=False)
