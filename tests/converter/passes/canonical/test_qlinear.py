"""Models as ONNX Runtime's own quantisers leave them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from written_packages import emulate, noise, op_types, oracle, with_weights

import normfold

SHAPE = (1, 3, 12, 12)
STORED = "constexpr_affine_dequantize"


def network(opset=13):
    return with_weights(
        """(float[1,3,12,12] x) => (float[1,5] y, float[1,5] z) {
            a = Conv<pads=[1,1,1,1]>(x, w, b)
            leaky = LeakyRelu<alpha=0.2>(a)
            top = MaxPool<kernel_shape=[2,2], strides=[2,2]>(leaky)
            mean = AveragePool<kernel_shape=[2,2], strides=[2,2]>(leaky)
            gate = Sigmoid(mean)
            gated = Mul(top, gate)
            sum = Add(gated, mean)
            both = Concat<axis=1>(sum, top)
            pooled = GlobalAveragePool(both)
            flat = Flatten(pooled)
            logits = Gemm<transB=1>(flat, v, c)
            y = Softmax(logits)
            product = MatMul(flat, u)
            z = Add(product, d)
        }""",
        opset,
        w=noise(8, 3, 3, 3) / 5, b=noise(8, seed=1), v=noise(5, 16, seed=2) / 4,
        c=noise(5, seed=3), d=noise(5), u=noise(16, 5, seed=4) / 4,
    )  # fmt: skip


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": noise(*SHAPE, seed=seed)} for seed in range(8)])

    def get_next(self):
        return next(self.feeds, None)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize(
    ("form", "per_channel", "minimum_os"),
    [("QOperator", True, "iOS16"), ("QOperator", False, "iOS17"), ("QDQ", True, "iOS17")],
)
def test_static_quantisation_converts(tmp_path, form, per_channel, minimum_os):
    source, output = tmp_path / "m.onnx", tmp_path / "m.mlpackage"
    quantization.quantize_static(
        network(), source, Calibration(), quantization.QuantFormat[form], per_channel=per_channel,
        activation_type=quantization.QuantType.QUInt8, reduce_range=True,
    )  # fmt: skip
    options = normfold.CoreMLOptions(minimum_os=minimum_os)
    (report,) = normfold.convert(source, output, coreml=options).outputs
    assert report.parity.questions["translation"] == "passed"
    assert op_types(output).count(STORED) == 4  # Three layers, and what is added to the last.
    feeds = {"x": noise(*SHAPE, seed=20)}
    for got, want in zip(emulate(output, feeds), oracle(onnx.load(source), feeds), strict=True):
        assert error(got, want) < 2e-2


def dynamic(path, proto, optimised=False, **options):
    quantization.quantize_dynamic(proto, path, reduce_range=True, **options)
    if optimised:
        session = onnxruntime.SessionOptions()
        session.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        session.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(path.read_bytes(), session)
    return path


@pytest.mark.parametrize(("opset", "optimised"), [(11, False), (17, True)])
def test_dynamic_quantisation_keeps_its_weights_and_says_so(tmp_path, opset, optimised):
    source = dynamic(tmp_path / "m.onnx", network(opset), optimised, per_channel=True)
    output, feeds = tmp_path / "m.mlpackage", {"x": noise(*SHAPE)}
    report = normfold.convert(source, output)
    assert any("computes in floats" in note for note in report.notes)
    assert op_types(output).count(STORED) == 3
    for parity in (report.outputs[0].parity, normfold.verify(source, output)):
        assert parity.questions["translation"] == "passed"
        assert any("float activations" in note for note in parity.notes)
    for got, want in zip(emulate(output, feeds), oracle(onnx.load(source), feeds), strict=True):
        assert error(got, want) < 2e-2


def test_other_weights_still_fail_against_a_dynamic_source(tmp_path):
    source, other = dynamic(tmp_path / "m.onnx", network()), network()
    other.graph.initializer[-1].CopyFrom(numpy_helper.from_array(noise(16, 5, seed=9) / 4, "u"))
    normfold.convert(dynamic(tmp_path / "other.onnx", other), tmp_path / "m.mlpackage", check=False)
    assert normfold.verify(source, tmp_path / "m.mlpackage").questions["translation"] == "failed"


def test_an_onnx_output_keeps_its_integer_products(tmp_path):
    report = normfold.convert(dynamic(tmp_path / "m.onnx", network()), tmp_path / "out.onnx")
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node}
    assert not any("float activations" in note for note in report.outputs[0].parity.notes)


FUSED_FORMS = {
    "DynamicQuantizeLSTM": (
        """(float[4,1,6] x) => (float[4,2,1,5] y) {
            y = LSTM<hidden_size=5, direction="bidirectional">(x, w, r)
        }""",
        {"w": noise(2, 20, 6) / 3, "r": noise(2, 20, 5, seed=1) / 3},
        noise(4, 1, 6),
    ),
    "QAttention": (
        """(int32[1,4] x) => (float[1,4,8] y) <float[1,4,8] e> {
            e, count = com.microsoft.EmbedLayerNormalization(x, x, t, t, t, g, g)
            y = com.microsoft.Attention<num_heads=2>(e, w, b)
        }""",
        {"t": noise(5, 8), "g": 1 + noise(8) / 4, "w": noise(8, 24) / 8, "b": noise(24)},
        np.int32([[4, 0, 2, 1]]),
    ),
}


@pytest.mark.parametrize("kind", FUSED_FORMS)
def test_fused_dynamic_ops_convert(tmp_path, kind):
    text, arrays, x = FUSED_FORMS[kind]
    proto = with_weights(text, 14, **arrays)
    proto.opset_import.add(domain="com.microsoft", version=1)
    source, output = dynamic(tmp_path / "m.onnx", proto, per_channel=True), tmp_path / "m.mlpackage"
    assert kind in {node.op_type for node in onnx.load(source).graph.node}
    assert normfold.convert(source, output).outputs[0].parity.passed
    assert error(emulate(output, {"x": x})[0], oracle(onnx.load(source), {"x": x})[0]) < 2e-2


def test_sums_that_wrap_around_in_the_source_are_not_reproduced(tmp_path):
    """The second channel is dead, and its bias is the lowest that fits."""
    proto = with_weights(
        """(float[1,3,4,4] x) => (float[1,2,4,4] y) {
            q = QuantizeLinear(x, step, zero)
            c = QLinearConv(q, step, zero, w, fine, none, step, zero, b)
            y = DequantizeLinear(c, step, zero)
        }""",
        step=np.float32(0.03), zero=np.uint8(128), fine=np.float32([0.01, 1e-8]),
        w=np.full((2, 3, 1, 1), 30, np.int8), none=np.int8([0, 0]), b=np.int32([5, 9 - 2**31]),
    )  # fmt: skip
    onnx.save(proto, tmp_path / "m.onnx")
    output = tmp_path / "m.mlpackage"
    parity = normfold.convert(tmp_path / "m.onnx", output).outputs[0].parity
    assert any("wrap around" in note for note in parity.notes)
    feeds = {"x": noise(1, 3, 4, 4)}
    assert oracle(proto, feeds)[0][0, 1].max() > 0 > emulate(output, feeds)[0][0, 1].max()


@pytest.mark.parametrize("spoilt", [{"zero": np.uint8(127)}, {"step": np.float32(0.0306)}])
def test_codes_on_another_grid_fail(tmp_path, spoilt):
    text = "(float[1,3,9,9] x) => (uint8[1,3,9,9] y) { y = QuantizeLinear(x, step, zero) }"
    grid = {"step": np.float32(0.03), "zero": np.uint8(128)}
    onnx.save(with_weights(text, **grid), tmp_path / "a.onnx")
    onnx.save(with_weights(text, **grid | spoilt), tmp_path / "b.onnx")
    parity = normfold.verify(tmp_path / "a.onnx", tmp_path / "b.onnx")
    assert parity.questions["translation"] == "failed"
