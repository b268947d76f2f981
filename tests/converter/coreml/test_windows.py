"""Convolutions and pools of random geometry, at fixed and flexible sizes, against ONNX Runtime."""

import numpy as np
import pytest
from written_packages import check, noise, one_node, parse

SEEDS = range(16)
PADDINGS = ["NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


def geometry(seed):
    """Attributes, the declared shape, and the shapes to run. Odd seeds are flexible."""
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 4))
    kernel = rng.integers(1, 5, count)
    attributes = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, count).tolist()}
    if (padding := rng.choice(PADDINGS)) == "NOTSET":
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
    else:
        attributes["auto_pad"] = padding
    shapes = [(2, 4, *rng.integers(7, 12, count).tolist()) for _ in range(1 + 2 * (seed % 2))]
    return rng, attributes, (2, 4, *[None] * count) if seed % 2 else shapes[0], shapes


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    rng, attributes, declared, shapes = geometry(seed)
    kernel, groups = attributes["kernel_shape"], int(rng.choice([1, 2, 4]))
    if "pads" in attributes:
        attributes["dilations"] = rng.integers(1, 3, len(kernel)).tolist()
    weight = noise(8, 4 // groups, *kernel)
    ops = check(one_node("Conv", declared, weight, noise(8), group=groups, **attributes), *shapes)
    assert ops == ["conv"]


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    rng, attributes, declared, shapes = geometry(seed)
    groups, strides = int(rng.choice([1, 2])), attributes["strides"]
    if "auto_pad" in attributes:  # With a shorter kernel, ONNX Runtime's SAME is not ONNX's.
        attributes["kernel_shape"] = np.maximum(attributes["kernel_shape"], strides).tolist()
    else:
        attributes["dilations"] = rng.integers(1, 3, len(strides)).tolist()
        attributes["output_padding"] = rng.integers(0, strides).tolist()
    weight = noise(4, 3, *attributes["kernel_shape"])
    model = one_node(
        "ConvTranspose", declared, weight, noise(3 * groups), group=groups, **attributes
    )
    check(model, *shapes)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("seed", SEEDS)
def test_pool(op, seed):
    rng, attributes, declared, shapes = geometry(seed)
    if "auto_pad" in attributes:  # ONNX Runtime pads by a negative amount for a shorter kernel.
        attributes["kernel_shape"] = np.maximum(attributes["kernel_shape"], attributes["strides"])
    else:
        attributes["ceil_mode"] = int(rng.random() < 0.7)
    if op == "AveragePool":
        attributes["count_include_pad"] = int(rng.integers(2))
    check(one_node(op, declared, opset=22, **attributes), *shapes)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_dilated_pool(op):
    geometry = {
        "kernel_shape": [3, 2],
        "dilations": [2, 3],
        "strides": [2, 1],
        "pads": [2, 0, 1, 1],
    }
    check(one_node(op, (1, 2, 9, 8), **geometry), (1, 2, 9, 8))


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    model = one_node("MaxPool", (1, 1, 5), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    check(model, (1, 1, 5))


def test_global_lp_pool():
    check(one_node("GlobalLpPool", (2, 3, 4, 5), p=3), (2, 3, 4, 5))


def test_a_computed_filter_and_bias():
    model = parse("""(float[2,2,3,3] x) => (float[2,2,1,1] y) {
        axes = Constant<value_ints = [1, 2, 3]>()
        bias = ReduceSum<keepdims = 0>(x, axes)
        y = Conv(x, x, bias) }""")
    check(model, (2, 2, 3, 3))
