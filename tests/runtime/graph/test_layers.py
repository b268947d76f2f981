"""The readings of a window, a weighted layer and a norm, against ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from half_models import noise, parse, plain_session

from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.norms import norm_faults, norm_warnings, read_norm
from normfold.runtime.graph.windows import read_window


def run(text, x, **arrays):
    """The last node of a graph, and its result."""
    proto = parse(f"g (float{list(x.shape)} x) => (y) {{ {text} }}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(a, k) for k, a in arrays.items())
    proto = onnx.shape_inference.infer_shapes(proto)
    return ir.from_proto(proto).graph[-1], plain_session(proto).run(None, {"x": x})[0]


@pytest.mark.parametrize("size", [7, 8, 9])
@pytest.mark.parametrize(
    "padding",
    ['auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "pads=[1,2]", "ceil_mode=1", "ceil_mode=0"],
)
def test_a_window_pads_as_the_runtime_does(padding, size):
    x = noise(1, 1, size)
    node, y = run(f"y = MaxPool<kernel_shape=[4], strides=[3], {padding}>(x)", x)

    window = read_window(node)

    ((before, after),), (more,) = window.padding([size]), window.overhang([size])
    padded = np.pad(x.ravel(), (before, after + more), constant_values=-np.inf)
    expected = np.lib.stride_tricks.sliding_window_view(padded, 4)[::3].max(axis=1)
    np.testing.assert_array_equal(y.ravel(), expected)
    assert window.may_pad == (padding != "ceil_mode=0")
    assert (window.padding([None]) is None) == ("SAME" in padding)


LAYERS = {
    # graph: shapes of x and w
    "y = Conv<group=2>(x, w, b)": ((1, 4, 3), (6, 2, 1)),
    "y = ConvTranspose<group=2>(x, w, b)": ((1, 4, 3), (4, 3, 1)),
    "y = Gemm<alpha=2.0, beta=3.0, transA=1>(x, w, b)": ((4, 3), (4, 6)),
    "y = Gemm<transB=1>(x, w)": ((3, 4), (6, 4)),
    "y = MatMul(x, w)": ((2, 3, 4), (4, 6)),
    "y = MatMul(w, x)": ((2, 4, 3), (6, 4)),
    "d = DequantizeLinear(codes, b) y = MatMul(x, d)": ((3, 4), (4, 6)),
}


@pytest.mark.parametrize("text", LAYERS)
def test_a_layer_is_its_grouped_weights_and_bias(text):
    x, w = (noise(*shape) for shape in LAYERS[text])
    node, y = run(text, x, w=w, b=noise(6, seed=1), codes=(w * 20).astype(np.int8))

    layer = read_linear(node)

    assert (layer.inputs, layer.outputs) == (4, 6)
    weights = layer.grouped(layer.weights()).reshape(layer.groups, -1, 4 // layer.groups)
    rows = np.moveaxis(x, layer.in_axis, -1).reshape(-1, layer.groups, 4 // layer.groups)
    expected = layer.alpha * np.einsum("goi,ngi->ngo", weights, rows).reshape(-1, 6) + layer.bias()
    actual = np.moveaxis(y, layer.out_axis, -1).reshape(-1, 6)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_product_of_computed_tensors_is_no_layer():
    assert read_linear(run("y = MatMul(x, x)", noise(3, 3))[0]) is None


def test_a_norm_without_an_epsilon_has_the_default_one():
    vectors = {"g": noise(3), "b": noise(3, seed=1), "m": noise(3, seed=2)}
    x, variance = noise(2, 3), np.float32([1e-6, 1e-4, 2])
    node, y = run("y = BatchNormalization(x, g, b, m, v)", x, v=variance, **vectors)

    norm = read_norm(node)

    np.testing.assert_allclose(y, norm.scale * (x - norm.mean) + norm.beta, rtol=1e-5)


def test_health_is_judged_on_whichever_vectors_there_are():
    vectors = {"mean": np.array([0, np.nan, 0, 0]), "variance": np.array([-1, -1, -1e-6, 1e5])}

    assert list(norm_faults(vectors, 1e-5)) == [
        ("mean", "NaN in channel 1"),
        ("variance", "negative in 2 of 4 channels, first 0"),
    ]
    assert list(norm_warnings(vectors, 1e-5)) == [
        "variance slightly negative in channel 2",
        "variance beyond float16 in channel 3",
    ]
