"""Layers, data and oracles for the tests of the batch-norm layer."""

import math

import numpy as np

from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer.kernels.protocol import kernels_for
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.weights import BatchNormWeights

EPSILON = 1e-3
TOLERANCE = {np.float64: 1e-11, np.float32: 2e-5, np.float16: 2e-3}

NEURON_CASES = {
    "none": Neuron("none"),
    "relu": Neuron("relu"),
    "leaky": Neuron("relu", a=0.1),
    "linear": Neuron("linear", a=-1.5, b=0.25),
    "sigmoid": Neuron("sigmoid"),
    "hard_sigmoid": Neuron("hard_sigmoid", a=0.3, b=0.4),
    "tanh": Neuron("tanh", a=1.7, b=0.6),
    "absolute": Neuron("absolute"),
    "softplus": Neuron("softplus", a=0.7, b=1.4),
    "softsign": Neuron("softsign"),
    "elu": Neuron("elu", a=0.8),
    "prelu": Neuron("prelu", a=[0.25, -0.5, 0.0, 1.5, 0.1]),
    "relu6": Neuron("relun", a=0, b=6),
    "relun": Neuron("relun", a=0.2, b=1.5),
    "cube": Neuron("power", a=0.5, b=0.2, c=3),
    "root": Neuron("power", a=0.1, b=4, c=0.5),
    "exp": Neuron("exponential", a=0.3, b=-0.2, c=-1),
    "exp2": Neuron("exponential", a=0.4, b=0.1, c=2),
    "ln": Neuron("logarithm", a=0.1, b=4, c=-1),
    "log10": Neuron("logarithm", a=-0.1, b=4, c=10),
    "gelu": Neuron("gelu"),
    "silu": Neuron("silu"),
    "hard_swish": Neuron("hard_swish"),
}

# Five channels each: shape and axis.
LAYOUTS = {
    "1-d": ((3, 5, 19), 1),
    "2-d": ((3, 5, 7, 7), 1),
    "3-d": ((2, 5, 3, 4, 3), 1),
    "1-d last": ((3, 19, 5), -1),
    "2-d last": ((3, 7, 7, 5), -1),
    "3-d last": ((2, 3, 4, 3, 5), -1),
    "one image": ((5, 9, 11), 0),
    "one image last": ((9, 11, 5), -1),
    "matrix": ((37, 5), 1),
}


def make_layer(device, channels=5, neuron=None, axis=1, seed=0, **settings):
    """A layer whose values are far from the defaults, with gammas of both signs."""
    rng = np.random.default_rng(seed)
    weights = BatchNormWeights(
        channels,
        gamma=np.float32(rng.uniform(0.5, 2, channels) * (-1) ** np.arange(channels)),
        beta=np.float32(rng.uniform(-1, 1, channels)),
        mean=np.float32(rng.uniform(-1, 2, channels)),
        variance=np.float32(rng.uniform(2, 6, channels)),
        **{"epsilon": EPSILON, **settings},
    )
    return BatchNorm(weights, neuron, axis, device)


def make_data(shape, dtype=np.float32, seed=1):
    """x and dy."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape, np.float32 if math.prod(shape) > 1e5 else np.float64)
    dy = rng.standard_normal(shape, x.dtype)
    return (2 * x + 0.5).astype(dtype), (dy + 0.1).astype(dtype)


def float_types(device):
    return [dtype.type for dtype in kernels_for(device).dtypes]


def widest(device):
    return np.float64 if np.float64 in float_types(device) else np.float32


def assert_close(found, expected, tolerance):
    """No difference is above the tolerance, as a share of the largest expected value."""
    assert np.shape(found) == np.shape(expected)
    scale = max(np.abs(expected).max(), 1e-30)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def away_from_kinks(layer, x, dy, training):
    """dy with zeros where rounding could put the neuron on the other side of a kink."""
    plain = BatchNorm(layer.weights, None, layer.axis, "reference")
    z, _ = plain.forward(x.astype(np.float64), training)
    below, above = (layer.neuron.derivative(z + step, layer.axis) for step in (-1e-4, 1e-4))
    return np.where(np.abs(above - below) > 1e-2 * (1 + np.abs(above)), 0, dy).astype(dy.dtype)


def assert_matches_definition(layer, x, dy, training, tolerance=None):
    """Forward and backward agree with the float64 definition, run on dense copies."""
    tolerance = tolerance or TOLERANCE[x.dtype.type]
    dy[...] = away_from_kinks(layer, x, dy, training)
    definition = layer.copy("reference")
    y, state = definition.forward(x.astype(np.float64, order="C"), training)
    expected = definition.backward(dy.astype(np.float64, order="C"), state)

    found_y, found_state = layer.forward(x, training)
    found = layer.backward(dy, found_state)

    assert found_y.dtype == found.x.dtype == x.dtype
    assert_close(found_y, y, tolerance)
    assert_close(found.x, expected.x, tolerance)
    wide = min(tolerance, 1e-4)  # Sums are wide even for float16.
    assert_close(found_state.variance, state.variance, wide)
    assert np.all(np.abs(found_state.mean - state.mean) <= wide * np.sqrt(state.variance + 1))
    assert (found.slope is None) == (expected.slope is None)
    for name in ("gamma", "beta", "slope")[: 2 if expected.slope is None else 3]:
        sums = getattr(expected, name)
        typical = math.sqrt(x.size / sums.size)  # A sum may cancel to nearly nothing.
        np.testing.assert_allclose(getattr(found, name), sums, rtol=wide, atol=wide * typical)


def torch_neuron(neuron, z, slope=None):
    """The neuron in PyTorch's own ops, for channels on axis 1."""
    import torch
    import torch.nn.functional as F

    a, b, c = neuron.a, neuron.b, neuron.c
    base = math.e if c == -1 else c
    return {
        "none": lambda: z,
        "relu": lambda: F.leaky_relu(z, a),
        "linear": lambda: a * z + b,
        "sigmoid": lambda: z.sigmoid(),
        "hard_sigmoid": lambda: (a * z + b).clamp(0, 1),
        "tanh": lambda: a * (b * z).tanh(),
        "absolute": lambda: z.abs(),
        "softplus": lambda: a * F.softplus(b * z, threshold=500),
        "softsign": lambda: F.softsign(z),
        "elu": lambda: F.elu(z, a),
        "prelu": lambda: F.prelu(z, slope),
        "relun": lambda: F.leaky_relu(z, a).clamp(max=b),
        "power": lambda: (a * z + b) ** c,
        "exponential": lambda: torch.pow(base, a * z + b),
        "logarithm": lambda: (a * z + b).log() / math.log(base),
        "gelu": lambda: F.gelu(z),
        "silu": lambda: F.silu(z),
        "hard_swish": lambda: F.hardswish(z),
    }[neuron.name]()
