"""`verify` of files that other tools have compressed, and of such files that are also spoilt."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from small_models import spoil
from tools import need
from tuning_models import save

import normfold
from normfold import CoreMLOptions

SAMPLES = np.random.default_rng(1).standard_normal((20, 32, 6, 6), np.float32)


def network(path, second="Clip(d, zero, six)"):
    text = f"""g (float[1,32,6,6] x) => (float[1,16] y) {{
        [first] a = Conv<pads=[1,1,1,1]>(x, w1)
        b = Norm(a, n1)
        c = Relu(b)
        [second] d = Conv<pads=[1,1,1,1]>(c, w2, b2)
        e = {second}
        f = MaxPool<kernel_shape=[3,3], strides=[3,3]>(e)
        flat = Flatten(f)
        [head] product = MatMul(flat, w3)
        y = Add(product, b3)
    }}"""
    rng = np.random.default_rng(2)
    w1, w2 = rng.standard_normal((2, 32, 32, 3, 3), np.float32) / 12
    w1 *= np.geomspace(0.03, 1, 32, dtype=np.float32).reshape(-1, 1, 1, 1)
    weights = {"w1": w1, "w2": w2, "b2": (32,), "w3": (128, 16), "b3": (16,)}
    return save(path, text, n1=32, zero=np.float32(0), six=np.float32(6), **weights)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": x[None]} for x in SAMPLES)

    def get_next(self):
        return next(self.feeds, None)


def static(form, **options):
    def compress(source):
        path, kind = source.with_name("small.onnx"), quantization.QuantFormat[form]
        quantization.quantize_static(onnx.load(source), path, Calibration(), kind, **options)
        return path

    return compress


def dynamic(source):
    quantization.quantize_dynamic(onnx.load(source), path := source.with_name("small.onnx"))
    return path


def four_bit_products(source):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantiser := MatMulNBitsQuantizer(onnx.load(source), block_size=32)).process()
    onnx.save(quantiser.model.model, path := source.with_name("small.onnx"))
    return path


def apples(step, settings, **options):
    def compress(source):
        ct = need("coremltools")
        from coremltools.optimize import coreml as tools

        plain, path = source.with_name("plain.mlpackage"), source.with_name("small.mlpackage")
        normfold.convert(source, plain, check=False, coreml=CoreMLOptions(minimum_os="iOS18"))
        config = tools.OptimizationConfig(getattr(tools, settings)(**options))
        model = ct.models.MLModel(str(plain), skip_model_load=True)
        getattr(tools, step)(model, config).save(str(path))
        return path

    return compress


def ours(suffix, **flags):
    def compress(source):
        path = source.with_name(f"small{suffix}")
        normfold.convert(source, path, inputs={"x": SAMPLES}, check=False, **flags)
        return path

    return compress


PALETTE = "palettize_weights", "OpPalettizerConfig"
INTEGERS = "linear_quantize_weights", "OpLinearQuantizerConfig"
TOOLS = {
    "palette": (apples(*PALETTE, mode="uniform", nbits=4), "4 bits"),
    "palettes": (apples(*PALETTE, mode="uniform", nbits=3, granularity="per_grouped_channel",
                        group_size=4), "bits"),
    "int8": (apples(*INTEGERS), "8 bits"),
    "int4": (apples(*INTEGERS, dtype="int4", granularity="per_block"), "4 bits"),
    "pruning": (apples("prune_weights", "OpMagnitudePrunerConfig", target_sparsity=0.5), "50%"),
    "QDQ": (static("QDQ", per_channel=True), "fixed grids"),
    "QOperator": (static("QOperator", activation_type=quantization.QuantType.QUInt8), "grids"),
    "dynamic": (dynamic, "as it runs"),
    "MatMulNBits": (four_bit_products, "4 bits"),
    "--bits": (ours(".onnx", bits=4), "4"),
    "--bits, iOS 16": (ours(".mlpackage", bits=4), "4"),
    "--int8": (ours(".onnx", int8=True), "fixed grids"),
}  # fmt: skip


@pytest.mark.parametrize("tool", TOOLS)
def test_compression_is_named_as_the_cause(tmp_path, tool):
    (compress, words), source = TOOLS[tool], network(tmp_path / "m.onnx")
    parity = normfold.verify(source, compress(source))
    assert not parity.passed
    assert parity.first_divergence.cause == "compression", parity.first_divergence
    assert words in parity.first_divergence.detail


def one_filter_doubled(weights):
    return weights * np.where(np.arange(32) == 5, 2, 1).reshape(-1, 1, 1, 1)


SPOILERS = {
    "filter": (1, one_filter_doubled),
    "noise": (1, lambda w: w + np.random.default_rng(0).normal(0, w.std(), w.shape)),
    "zeros": (1, lambda w: w * (np.random.default_rng(0).random(w.shape) < 0.5)),
    "flip": (1, lambda w: w[..., ::-1]),
    "bias": (2, lambda b: b + 3),
}


@pytest.mark.parametrize(
    ("tool", "spoiler"),
    [
        *((tool, "filter") for tool in ("pruning", "QDQ", "--int8")),
        *(("--bits", spoiler) for spoiler in SPOILERS),
        ("int4", "noise"),
        ("dynamic", "bias"),
        ("MatMulNBits", "zeros"),
    ],
)
def test_compression_does_not_excuse_a_later_spoilt_layer(tmp_path, tool, spoiler):
    source = network(tmp_path / "m.onnx")
    spoilt = spoil(source, tmp_path / "spoilt.onnx", "second", *SPOILERS[spoiler])
    parity = normfold.verify(source, TOOLS[tool][0](spoilt))
    assert not parity.passed
    assert parity.first_divergence.cause != "compression"
    assert "second" in parity.first_divergence.nodes
    assert "does not explain" in parity.notes[-1]


def test_compression_does_not_excuse_a_missing_activation(tmp_path):
    source, spoilt = network(tmp_path / "m.onnx"), network(tmp_path / "s.onnx", "Identity(d)")
    parity = normfold.verify(source, TOOLS["QDQ"][0](spoilt), inputs={"x": SAMPLES}, tolerance=0.02)
    assert parity.questions["translation"] == "failed"
    assert parity.first_divergence.cause != "compression"


def test_with_a_tolerance_precision_judges_the_loss(tmp_path):
    source = network(tmp_path / "m.onnx")
    small = TOOLS["QDQ"][0](source)
    for tolerance, answer in ((0.1, "passed"), (0.002, "failed")):
        parity = normfold.verify(source, small, inputs={"x": SAMPLES}, tolerance=tolerance)
        assert parity.questions == {
            "interface": "passed", "translation": "passed", "precision": answer
        }  # fmt: skip
        assert parity.passed == (answer == "passed")
