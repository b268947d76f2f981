"""Optimisers, moving statistics and checkpoints."""

import json
import math

import numpy as np
import pytest
from norm_cases import TOLERANCE, assert_close, make_data, make_layer, widest
from safetensors.numpy import save_file
from tools import need

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer import checkpoint
from normfold.runtime.layer.kernels.optimizers import SGD, Adam
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.state import Gradients
from normfold.runtime.layer.weights import BatchNormWeights

SHAPE = (6, 5, 4)


def train(layer, seeds):
    for seed in seeds:
        x, dy = make_data(SHAPE, seed=seed)
        _, state = layer.forward(x)
        layer.weights.update(state, layer.backward(dy, state))


def everything(weights):
    return {name: array.tobytes() for name, array in weights.contents()[0].items()}


def turi_steps(w, gradients, rates, use_sgd, clip, decay):
    """One value under the MPS optimisers, written out from their documentation."""
    m = q = 0.0
    for t, (g, rate) in enumerate(zip(gradients, rates, strict=True), start=1):
        g = (min(max(g, -clip), clip) if clip else g) + decay * w
        if use_sgd:
            m = 0.9 * m + rate * g
            w -= m
        else:
            m, q = 0.9 * m + 0.1 * g, 0.999 * q + 0.001 * g * g
            w -= rate * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (math.sqrt(q) + 1e-8)
    return w


@pytest.mark.parametrize("kind", [SGD, Adam])
@pytest.mark.parametrize(("clip", "decay"), [(0, 0), (0.5, 0.05)])
def test_optimisers_follow_turi(device, kind, clip, decay):
    layer = make_layer(device, optimizer=kind(gradient_clipping=clip, weight_decay=decay))
    weights, rates = layer.weights, [0.1, 0.1, 0.1, 0.01, 0.01, 0.3]
    start = np.array([weights.gamma, weights.beta])
    gradients = np.random.default_rng(0).standard_normal((6, 2, 5)).astype(np.float32)
    gradients[:, :, 0] *= 1e-7  # Where it matters what epsilon is added to.
    _, state = layer.forward(make_data(SHAPE)[0], training=False)
    mean = weights.mean

    for rate, (dgamma, dbeta) in zip(rates, gradients, strict=True):
        weights.learning_rate = rate
        weights.update(state, Gradients(gamma=dgamma, beta=dbeta))

    expected = [
        turi_steps(start[i], gradients[:, *i].tolist(), rates, kind is SGD, clip, decay)
        for i in np.ndindex(2, 5)
    ]
    assert_close(np.ravel([weights.gamma, weights.beta]), expected, TOLERANCE[widest(device)])
    assert weights.steps == 6
    np.testing.assert_array_equal(weights.mean, mean)


@pytest.mark.parametrize("momentum", [0.1, 0.4, None])
def test_training_with_the_pytorch_preset_follows_pytorch(device, momentum):
    torch = need("torch")
    module = torch.nn.BatchNorm1d(5, momentum=momentum).double()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    weights = BatchNormWeights(
        5, convention="pytorch", momentum=momentum, optimizer=SGD(0.01, weight_decay=0.1)
    )
    layer = BatchNorm(weights, "relu", device=device)

    for seed in range(5):
        x, dy = make_data(SHAPE, widest(device), seed)
        _, state = layer.forward(x)
        weights.update(state, layer.backward(dy, state))
        optimizer.zero_grad()
        module(torch.tensor(x).double()).relu().backward(torch.tensor(dy).double())
        optimizer.step()

    ours = (weights.gamma, weights.beta, weights.mean, weights.variance)
    for found, expected in zip(ours, module.state_dict().values(), strict=False):
        assert_close(found, expected.numpy(), TOLERANCE[widest(device)])


@pytest.mark.parametrize(
    ("settings", "keep", "ddof"),
    [
        ({}, 0.9, 0),
        ({"unbiased": True, "momentum": 0.5}, 0.5, 1),
        ({"convention": "pytorch"}, 0.9, 1),
        ({"convention": "cudnn", "momentum": 0.25}, 0.75, 1),
        ({"convention": "keras"}, 0.99, 0),
        ({"convention": "darknet"}, 0.99, 1),
    ],
)
def test_moving_statistics(device, settings, keep, ddof):
    weights, (x, _) = BatchNormWeights(5, **settings), make_data((7, 5))
    weights.update(BatchNorm(weights, device=device).forward(x)[1])
    assert_close(weights.mean, (1 - keep) * x.mean(0), 2e-5)
    assert_close(weights.variance, keep + (1 - keep) * x.var(0, ddof=ddof), 1e-5)
    assert weights.steps == 0


def test_caffe_divides_by_the_mass_of_its_batches(device):
    weights = BatchNormWeights(5, convention="caffe", momentum=0.8)
    mass = total = 0
    for seed in range(3):
        x, _ = make_data((7, 5), seed=seed)
        weights.update(BatchNorm(weights, device=device).forward(x)[1])
        mass, total = 0.8 * mass + 1, 0.8 * total + x.var(0, ddof=1)
    assert_close(weights.variance, total / mass, 1e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [0, 1], ids=["x", "dy"])
def test_a_non_finite_batch_changes_nothing(device, operand, poison):
    layer, clean = (make_layer(device, optimizer=Adam(gradient_clipping=1)) for _ in range(2))
    train(layer, [0])
    data = make_data(SHAPE)
    data[operand][2, 3, 1] = poison

    _, state = layer.forward(data[0])
    layer.weights.update(state, layer.backward(data[1], state))

    train(layer, [1])
    train(clean, [0, 1])
    assert (layer.weights.steps, layer.weights.skipped) == (2, 1)
    assert everything(layer.weights) | {"counters": 0} == everything(clean.weights) | {
        "counters": 0
    }


@pytest.mark.parametrize("optimizer", [SGD(0.01, 0.8, 0.1, 2), Adam(0.01, 0.8, 0.9, 1e-3, 0.1, 2)])
def test_a_resumed_checkpoint_continues_bit_for_bit(device, optimizer, tmp_path):
    neuron = Neuron("prelu", [0.1, 0.2, 0.3, 0.4, 0.5])
    layer = make_layer(
        device, 5, neuron, -2, optimizer=optimizer, convention="caffe", momentum=0.7, label="é/bn"
    )
    train(layer, range(3))
    layer.save(tmp_path / "layer.safetensors")
    layer.weights.save(tmp_path / "weights.safetensors")
    train(layer, range(3, 6))

    loaded = BatchNorm.load(tmp_path / "layer.safetensors", device)
    rebuilt = BatchNorm(BatchNormWeights.load(tmp_path / "weights.safetensors"), neuron, -2, device)
    for resumed in (loaded, rebuilt):
        train(resumed, range(3, 6))
        assert everything(resumed.weights) == everything(layer.weights)
        assert repr(resumed) == repr(layer)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    path = tmp_path / "w.safetensors"
    BatchNormWeights(2, gamma=[3, 4]).save(path)

    def disk_full(file, data):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", disk_full)
    with pytest.raises(NormfoldError, match="No space left"):
        BatchNormWeights(2).save(path)
    assert BatchNormWeights.load(path).gamma.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda arrays, settings: settings.update(version=2), "newer normfold"),
        (lambda arrays, settings: settings.pop("optimizer"), "damaged"),
        (lambda arrays, settings: arrays.pop("beta_first"), "damaged"),
        (lambda arrays, settings: arrays.update(mean=np.zeros(3)), "mean must have 2 values"),
        (lambda arrays, settings: arrays.update(variance=-np.ones(2)), "channel 0 is -1"),
    ],
)
def test_a_faulty_checkpoint_is_refused(tmp_path, damage, message):
    arrays, settings = BatchNormWeights(2).contents()
    settings["version"] = 1
    damage(arrays, settings)
    save_file(arrays, tmp_path / "w.safetensors", {checkpoint.LAYER.key: json.dumps(settings)})
    with pytest.raises(NormfoldError, match=message):
        BatchNormWeights.load(tmp_path / "w.safetensors")


def test_other_files_are_refused(tmp_path):
    save_file({"weight": np.ones(2)}, tmp_path / "foreign")
    (tmp_path / "cut").write_bytes((tmp_path / "foreign").read_bytes()[:20])
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    messages = {
        "foreign": "not saved by",
        "cut": "damaged",
        "absent": "not exist",
        "pointer": "git lfs pull",
    }
    for name, message in messages.items():
        with pytest.raises(NormfoldError, match=message):
            BatchNorm.load(tmp_path / name)


def test_loading_one_array_keeps_the_rest_and_the_moments(device):
    layer = make_layer(device)
    train(layer, [0])
    for name in ("gamma", "beta", "mean", "variance"):
        before, values = everything(layer.weights), np.arange(5.0).reshape(1, 5, 1, 1)
        setattr(layer.weights, name, values)
        values += 1
        assert everything(layer.weights) == before | {name: np.arange(5.0).tobytes()}
    x, _ = make_data(SHAPE)
    assert_close(layer(x), layer.copy("reference")(x), 1e-5)


def test_another_kind_of_optimiser_starts_afresh():
    layer = make_layer("cpu")
    train(layer, [0])
    layer.weights.optimizer = Adam(0.5)
    assert layer.weights.steps == 1
    layer.weights.optimizer = SGD()
    assert layer.weights.steps == 0
    assert not layer.weights.contents()[0]["gamma_first"].any()


def test_arrays_cannot_be_changed_behind_a_devices_back():
    with pytest.raises(ValueError, match="read-only"):
        BatchNormWeights(2).gamma[0] = 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BatchNormWeights(0), "at least 1"),
        (lambda: BatchNormWeights(3, gamma=[1, 2]), "gamma must have 3 values"),
        (lambda: BatchNormWeights(4, beta=np.eye(2)), "beta must have 4 values"),
        (lambda: BatchNormWeights(2, mean=[0, np.nan], label="bn1"), "'bn1' .* channel 1 is nan"),
        (lambda: BatchNormWeights(2, variance=[1, -1]), "at least 0; channel 1"),
        (lambda: BatchNormWeights(2, gamma=["a", "b"]), "real numbers"),
        (lambda: BatchNormWeights(2, momentum=1.5), "between 0 and 1"),
        (lambda: BatchNormWeights(2, convention="torch7"), "pytorch"),
        (lambda: BatchNormWeights(2, optimizer="adam"), "SGD"),
        (lambda: BatchNormWeights(2).update(None), "state from forward"),
        (lambda: Adam(beta2=1), "below 1"),
        (lambda: setattr(SGD(), "learning_rate", math.nan), "learning_rate must be finite"),
    ],
)
def test_mistakes_get_clear_errors(make, message):
    with pytest.raises(NormfoldError, match=message):
        make()
