"""Convolutions and pools of random geometry, at fixed and flexible sizes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper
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


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_the_places_of_maxima_with_ties(seed):
    _, attributes, shape, _ = geometry(seed)
    attributes["kernel_shape"] = np.maximum(attributes["kernel_shape"], attributes["strides"])
    model = parse(f"(float{list(shape)} x) => (int64[] y) {{ whole = Floor(x) }}")
    model.graph.node.append(helper.make_node("MaxPool", ["whole"], ["top", "y"], **attributes))
    check(model, shape)


def test_unpooling_as_in_segnet():
    model = parse("""(float[2,3,4,6] x) => (float[] y) {
        top, places = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(top, places) }""")
    check(model, (2, 3, 4, 6))


def test_col2im_where_the_blocks_stop_short_of_the_edge():
    geometry = {"strides": [3, 2], "pads": [1, 0, 0, 1], "dilations": [1, 2]}
    check(
        one_node("Col2Im", (2, 12, 9), np.int64([9, 7]), np.int64([3, 2]), **geometry), (2, 12, 9)
    )


@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
def test_roi_align_with_boxes_that_are_tiny_or_leave_the_image(transform):
    boxes = np.float32([[1, 2, 9, 7], [-6, -5, 4, 3], [8, 6, 19, 17], [3, 3, 3.5, 3.2]])
    model = one_node(
        "RoiAlign", (2, 3, 5, 6), boxes, np.int64([1, 0, 1, 0]), output_height=2, output_width=3,
        sampling_ratio=2, spatial_scale=0.5, coordinate_transformation_mode=transform,
    )  # fmt: skip
    check(model, (2, 3, 5, 6))


def test_global_lp_pool():
    check(one_node("GlobalLpPool", (2, 3, 4, 5), p=3), (2, 3, 4, 5))


def test_a_computed_filter_and_bias():
    model = parse("""(float[2,2,3,3] x) => (float[2,2,1,1] y) {
        axes = Constant<value_ints = [1, 2, 3]>()
        bias = ReduceSum<keepdims = 0>(x, axes)
        y = Conv(x, x, bias) }""")
    check(model, (2, 2, 3, 3))
