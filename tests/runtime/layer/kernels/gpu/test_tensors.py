"""Tensors that stay on the device. The shared suite checks the NumPy path, the oracle here."""

import numpy as np
import pytest
from norm_cases import assert_close, float_types, make_data, make_layer

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.layer.kernels.protocol import kernels_for
from normfold.runtime.layer.state import Gradients

SHAPE = (4, 5, 6, 8)
ROOM = (9, 12, 14, 16)

# Each makes a view of SHAPE from an array of ROOM.
VIEWS = {
    "block": lambda a, permute: a[1:5, 2:7, 3:9, 4:12],
    "steps": lambda a, permute: a[1::2, 1:11:2, :12:2, ::2],
    "turned": lambda a, permute: permute(a[:8, :6, :5, :4], (3, 2, 1, 0)),
}


def step(layer, x, dy):
    y, state = layer.forward(x)
    grads = layer.backward(dy, state)
    layer.weights.update(state, grads)
    return y, state.mean, state.variance, state.gamma, grads.x, grads.gamma, grads.beta, layer(x)


@pytest.mark.parametrize("shape", [SHAPE, (9, 5, 1201)], ids=str)
def test_training_moves_nothing_between_host_and_device(kind, shape, monkeypatch):
    kernels = kernels_for(kind.device)
    for dtype in float_types(kind.device):
        layer, twin = (make_layer(kind.device, 5, "relu") for _ in range(2))
        batches = [make_data(shape, dtype, seed) for seed in range(3)]
        expected = [step(twin, *batch) for batch in batches]
        batches = [[kind.put(array) for array in batch] for batch in batches]
        layer(batches[0][0])  # Uploads the weights.

        with monkeypatch.context() as patch:
            for transfer in ("_upload", "_download"):
                patch.setattr(kernels, transfer, lambda *_: pytest.fail("data was moved"))
            found = [step(layer, *batch) for batch in batches]

        for tensors, arrays in zip(found, expected, strict=True):
            for tensor, array in zip(tensors, arrays, strict=True):
                np.testing.assert_array_equal(kind.get(tensor), array, strict=True)
        np.testing.assert_array_equal(layer.weights.variance, twin.weights.variance)
        assert layer.weights.steps == 3


@pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])
def test_dense_tensors_are_read_and_written_where_they_lie(kind, last, monkeypatch):
    layer, (x, dy) = make_layer(kind.device, 5, "relu"), make_data(SHAPE)
    y, state = layer.forward(x)
    expected = y, layer.backward(dy, state).x, layer(x)
    order, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if last else ((0, 1, 2, 3),) * 2
    x, dy = (kind.permute(kind.put(a.transpose(order).copy()), back) for a in (x, dy))
    monkeypatch.setattr(kernels_for(kind.device), "copy", lambda _: pytest.fail("made a copy"))

    y, state = layer.forward(x)
    assert layer.backward(dy, state, out=dy).x is dy
    assert layer(x, out=x) is x

    monkeypatch.undo()
    for tensor, array in zip((y, dy, x), expected, strict=True):
        assert_close(kind.get(tensor), array, 1e-5)


@pytest.mark.parametrize("view", VIEWS)
def test_views_work_and_nothing_around_them_is_touched(kind, view):
    for dtype in float_types(kind.device):
        layer, (x, dy) = make_layer(kind.device, 5, "relu"), make_data(ROOM, dtype)
        rooms = [x, dy, np.full_like(x, 7), np.full_like(x, 1)]
        tensors = [kind.put(room) for room in rooms]

        for arrays, permute in ((rooms, np.transpose), (tensors, kind.permute)):
            x, dy, y, dx = (VIEWS[view](array, permute) for array in arrays)
            layer.backward(dy, layer.forward(x, out=y)[1], out=dx, add_x=True)

        for tensor, room in zip(tensors, rooms, strict=True):
            np.testing.assert_array_equal(kind.get(tensor), room)


def test_a_view_with_more_axes_than_one_copy_takes(kind):
    layer, (x, _) = make_layer(kind.device, 2, "relu"), make_data((3,) * 8)
    corner = (slice(2),) * 8
    np.testing.assert_array_equal(kind.get(layer(kind.put(x)[corner])), layer(x[corner]))


@pytest.mark.parametrize("shift", [-3, 0, 3])
def test_a_tensor_may_start_anywhere_and_overlap_the_result(kind, shift):
    layer, (x, _) = make_layer(kind.device, 5, "relu"), make_data((50, 5))
    memory = kind.put(x)
    source, target = slice(5, 45), slice(5 + shift, 45 + shift)

    layer(memory[source], out=memory[target])

    x[target] = layer(x[source])
    assert_close(kind.get(memory), x, 1e-6)


def test_gradients_are_added_to_device_arrays(kind):
    layer, (x, dy) = make_layer(kind.device, 5, "relu"), make_data(SHAPE)
    plain = layer.backward(dy, layer.forward(x)[1])
    for dtype in float_types(kind.device):
        table = kind.put(np.full((5, 3), 2, dtype))
        out = Gradients(gamma=table[:, 0], beta=table[:, 2])

        layer.backward(kind.put(dy), layer.forward(kind.put(x))[1], out=out, add_gamma=True)

        expected = np.stack([plain.gamma + 2, np.full(5, 2), plain.beta], axis=1)
        assert_close(kind.get(table), expected, 1e-3)


def test_statistics_pool_on_the_device(kind):
    layer, (x, _) = make_layer(kind.device), make_data(SHAPE)
    pooled = layer.statistics(kind.put(x[1:]), layer.statistics(kind.put(x[:1])))
    assert_close(kind.get(pooled.mean), np.float64(x).mean((0, 2, 3)), 1e-5)
    assert_close(kind.get(pooled.variance), np.float64(x).var((0, 2, 3)), 1e-5)


def test_host_and_device_arrays_can_be_mixed(kind):
    layer, (x, _) = make_layer(kind.device, 5, "relu"), make_data(SHAPE)
    on_host, on_device = np.zeros_like(x), kind.put(np.zeros_like(x))
    layer(kind.put(x), out=on_host)
    layer(x, out=on_device)
    np.testing.assert_array_equal(on_host, layer(x))
    np.testing.assert_array_equal(kind.get(on_device), on_host)


def test_mistakes_get_clear_errors(kind):
    layer, x = make_layer(kind.device), kind.put(make_data(SHAPE)[0])
    with pytest.raises(NormfoldError, match="empty"):
        layer(x[:0])
    with pytest.raises(NormfoldError, match="out must be float32 of shape"):
        layer(x, out=x[:2])
    with pytest.raises(NormfoldError, match="Expected a NumPy array or"):
        layer([[1.0] * 5])
