"""Quantised sources: their bytes reach the package, and come back from it."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from written_packages import check, emulate, noise, op_types, oracle, with_weights, write

import normfold
from normfold.runtime.formats.coreml import apple
from normfold.runtime.formats.coreml.read import read_coreml
from normfold.runtime.graph.quantised import read_quantised

STORED = "constexpr_affine_dequantize"


def layer(nodes, x_shape, shape, axis, kind=np.int8):
    rng, count = np.random.default_rng(1), () if axis is None else (shape[axis],)
    limits = np.iinfo(kind)
    proto = with_weights(
        f"""(float{list(x_shape)} x) => (float y) {{
            w = DequantizeLinear<axis={axis or 0}>(codes, scale, zero)
            {nodes}
        }}""",
        codes=rng.integers(limits.min, limits.max, shape, endpoint=True).astype(kind),
        scale=rng.uniform(1e-3, 4e-3, count).astype(np.float32),
        zero=rng.integers(0, 9, count).astype(kind),
    )
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


def stored_weights(path):
    found = (read_quantised(node.outputs[0]) for node in read_coreml(path).graph)
    return [weights for weights in found if weights is not None]


LAYERS = {
    "conv": ("y = Conv(x, w)", (1, 3, 6, 6), (4, 3, 3, 3), 0),
    "dilated": ("y = Conv<dilations=[2,2]>(x, w)", (1, 3, 6, 6), (4, 3, 2, 2), None),
    "transposed": ("y = ConvTranspose<strides=[2,2]>(x, w)", (1, 3, 4, 4), (3, 4, 2, 2), 1),
    "gemm": ("y = Gemm(x, w)", (2, 6), (6, 4), 1),
    "gemm_flipped": ("y = Gemm<transB=1>(x, w)", (2, 6), (4, 6), 0),
    "matmul": ("y = MatMul(x, w)", (1, 2, 6), (6, 4), 1),
    "matmul_rank4": ("y = MatMul(x, w)", (1, 2, 2, 6), (6, 4), None),
    "transpose": ("t = Transpose(w) y = MatMul(x, t)", (1, 2, 6), (4, 6), 0),
    "gather": ("i = ArgMax<axis=1>(x) y = Gather(w, i)", (2, 6), (6, 4), 0),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kind", [np.int8, np.uint8])
def test_weights_keep_their_bytes(tmp_path, name, kind):
    proto = layer(*LAYERS[name], kind)
    path, feeds = write(proto, tmp_path / "m.mlpackage"), {"x": noise(*LAYERS[name][1])}
    np.testing.assert_allclose(emulate(path, feeds)[0], oracle(proto, feeds)[0], atol=1e-5)
    assert op_types(path).count(STORED) == 1 and "transpose" not in op_types(path)
    (weights,), codes = stored_weights(path), numpy_helper.to_array(proto.graph.initializer[0])
    assert weights.codes.dtype == kind
    assert codes.tolist() in (weights.codes.tolist(), weights.codes.T.tolist())


def test_coremltools_expands_the_weights_to_the_source_s(tmp_path):
    proto = layer(*LAYERS["matmul"])
    ct, path = apple.coremltools(), write(proto, tmp_path / "m.mlpackage")
    with apple.quiet():
        model = ct.models.MLModel(str(path), skip_model_load=True)
        plain = ct.optimize.coreml.decompress_weights(model)
    (linear,) = plain._mil_program.functions["main"].find_ops(op_type="linear")
    codes, scale, zero = map(numpy_helper.to_array, proto.graph.initializer)
    np.testing.assert_allclose(linear.weight.val.T, (codes.astype(float) - zero) * scale, rtol=1e-6)


def test_a_package_stays_small_when_converted_again(tmp_path):
    onnx.save(layer("y = MatMul(x, w)", (1, 2, 256), (256, 256), 1), tmp_path / "m.onnx")
    paths = [tmp_path / name for name in ("m.onnx", "a.mlpackage", "b.mlpackage", "c.onnx")]
    for source, output in pairwise(paths):
        (report,) = normfold.convert(source, output).outputs
        assert report.parity.questions["translation"] == "passed"
        assert report.size < 1.15 * 256 * 256


@pytest.mark.parametrize("block", [0, 32])
def test_four_bit_weights_stay_so(tmp_path, block):
    codes = np.random.default_rng(0).integers(-8, 8, (128, 256))
    proto = with_weights(
        f"""(float[1,128] x) => (float[1,256] y) {{
            w = DequantizeLinear<axis={int(not block)}, block_size={block}>(codes, scale)
            y = MatMul(x, w)
        }}""",
        opset=21,
        codes=codes.astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)),
        scale=abs(noise(4, 256) if block else noise(256)) / 50 + 0.01,
    )
    onnx.save(proto, tmp_path / "m.onnx")
    options = normfold.CoreMLOptions(minimum_os="iOS18")
    report = normfold.convert(tmp_path / "m.onnx", path := tmp_path / "m.mlpackage", coreml=options)
    assert report.outputs[0].size < 0.7 * codes.size and not (report.notes or report.warnings)
    feeds = {"x": noise(1, 128)}
    np.testing.assert_allclose(emulate(path, feeds)[0], oracle(proto, feeds)[0], atol=2e-2)


def test_before_ios16_weights_are_expanded():
    assert STORED not in check(layer(*LAYERS["conv"]), LAYERS["conv"][1], minimum_os="iOS15")


def test_a_table_is_stored_whole(tmp_path):
    proto = with_weights(
        "(int64[3] x) => (float[3,4] y) { r = Gather(t, x) y = DequantizeLinear(r, s, z) }",
        t=np.arange(200, 240, dtype=np.uint8).reshape(10, 4), s=np.float32(0.5), z=np.uint8(210),
    )  # fmt: skip
    path, feeds = write(proto, tmp_path / "m.mlpackage"), {"x": np.array([9, 0, -2])}
    np.testing.assert_array_equal(emulate(path, feeds)[0], oracle(proto, feeds)[0])
    assert stored_weights(path)[0].codes.shape == (10, 4)


@pytest.mark.parametrize("minimum_os", ["iOS16", "iOS17"])
@pytest.mark.parametrize(
    ("scale", "zero"),
    [
        (0.01, np.uint8(100)),
        ([0.5, 0.01, 0.02], np.int8([0, -20, 7])),
        (1e-4, np.int16(-300)),
    ],
)
def test_activations_are_rounded_and_clipped_as_in_the_source(minimum_os, scale, zero):
    proto = with_weights(
        """(float[2,3,50] x) => (float[2,3,50] y) {
            q = QuantizeLinear(x, s, z)
            y = DequantizeLinear(q, s, z)
        }""",
        opset=21, s=np.float32(scale), z=zero,
    )  # fmt: skip
    saved = check(proto, (2, 3, 50), minimum_os=minimum_os)
    assert (saved == ["quantize", "dequantize"]) == (minimum_os == "iOS17" and zero.itemsize == 1)
