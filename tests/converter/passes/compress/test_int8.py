"""`--int8`, against ONNX Runtime's own runs and what its optimiser makes of the file."""

import tracemalloc
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from small_models import oracle, relative_error
from tools import need
from tuning_models import save, weights_of

import normfold
from normfold import CoreMLOptions, NormfoldError, ParityError
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.compress.calibration import calibrate
from normfold.converter.passes.compress.int8.quantise import quantise
from normfold.converter.passes.compress.options import Packing
from normfold.runtime.formats.coreml.package import read_spec

FASHION = "fixtures/fashion.onnx"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def residual(path, **changes):
    text = """g (float[N,4,8,8] x) => (float[N,10] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)
        b = Relu(a)
        c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
        d = Conv<pads=[1,1,1,1], group=8>(c, w2)
        e = Clip(d, zero, six)
        f = Conv(e, w3, b3)
        sum = Add(f, c)
        h = Relu(sum)
        both = Concat<axis=1>(h, c)
        pooled = AveragePool<kernel_shape=[2,2], strides=[2,2]>(both)
        flat = Flatten(pooled)
        y = Gemm<transB=1>(flat, w4, b4)
    }"""
    weights = {
        "w1": noise(8, 4, 3, 3) / 6, "b1": (8,), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "b3": (8,),
        "w4": (10, 64), "b4": (10,), "zero": np.float32(0), "six": np.float32(6),
    }  # fmt: skip
    return save(path, text, **weights | changes)


def fused(path, feeds):
    """The outputs of ONNX Runtime's integer kernels, and the ops that it runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".fused"))
    options.add_session_config_entry("session.x64quantprecision", "1")  # For CPUs without VNNI.
    outputs = onnxruntime.InferenceSession(path, options).run(None, feeds)
    graph = onnx.load(options.optimized_model_filepath, format="protobuf").graph
    return outputs, Counter(node.op_type for node in graph.node)


def convert(source, sizes, suffix=".onnx", **keywords):
    """The report, and the error on other samples."""
    output = source.with_name(f"int8{suffix}")
    report = normfold.convert(
        source, output, int8=True, inputs={"x": noise(80, *sizes)}, **keywords
    )
    feeds = {"x": noise(40, *sizes, seed=1)}
    y = fused(output, feeds)[0][0] if suffix == ".onnx" else normfold.load(output).run(feeds)["y"]
    return report.outputs[0], relative_error(y, oracle(source, feeds)["y"])


def test_onnx_runtime_computes_all_of_it_in_integers(tmp_path):
    report, error = convert(residual(tmp_path / "m.onnx"), (4, 8, 8))
    assert 1e-3 < error < 0.03
    assert [layer.integer for layer in report.compression.layers] == [True] * 4
    onnx.checker.check_model(report.path, full_check=True)
    assert fused(report.path, {"x": noise(1, 4, 8, 8)})[1] == {
        "QuantizeLinear": 1, "QLinearConv": 3, "MaxPool": 1, "QLinearAdd": 1, "QLinearConcat": 1,
        "QLinearAveragePool": 1, "Flatten": 1, "QGemm": 1,
    }  # fmt: skip


def test_a_package_has_core_mls_own_quantisers_around_each_layer(tmp_path):
    need("coremltools")
    source = residual(tmp_path / "m.onnx")
    report, error = convert(source, (4, 8, 8), ".mlpackage")
    assert 1e-3 < error < 0.03
    assert report.float32_ops == []
    assert set(report.parity.questions.values()) == {"passed"}
    spec = read_spec(report.path)
    assert spec.specificationVersion == 8  # iOS 17
    [block] = spec.mlProgram.functions["main"].block_specializations.values()
    makers = {op.outputs[0].name: op for op in block.operations}

    def maker(op, role):
        return makers[op.inputs[role].arguments[0].name]

    layers = [op for op in block.operations if op.type in ("conv", "linear")]
    assert len(layers) == 4
    for layer in layers:
        assert maker(layer, "weight").type == "constexpr_affine_dequantize"
        assert maker(layer, "x").type == "dequantize"
        assert maker(maker(layer, "x"), "input").type == "quantize"

    with pytest.raises(NormfoldError, match="from iOS17 on"):
        convert(source, (4, 8, 8), ".mlpackage", coreml=CoreMLOptions(minimum_os="iOS16"))


@pytest.mark.parametrize("activation", ["Relu(a)", "LeakyRelu(a)", "Tanh(a)"])
@pytest.mark.parametrize("size", [1e-4, 1])
def test_quiet_channels_do_not_drown(tmp_path, activation, size):
    """Unequalised, the quietest channel would lie within a few steps of zero."""
    text = f"""g (float[N,4,6,6] x) => (float[N,8,4,4] y) {{
        a = Conv(x, w1)
        b = {activation}
        y = Conv<group=8>(b, w2)
    }}"""
    gains = (size * np.geomspace(1 / 200, 1 / 2, 8)).astype(np.float32).reshape(8, 1, 1, 1)
    w1 = noise(8, 4, 1, 1)
    w1 *= gains / np.linalg.norm(w1, axis=1, keepdims=True)
    source = save(tmp_path / "m.onnx", text, w1=w1, w2=noise(8, 1, 3, 3) / gains)
    report, error = convert(source, (4, 6, 6), precision="fp16" if size < 1 else None)
    assert all(layer.integer for layer in report.compression.layers)
    assert report.float32_ops == [] or activation == "Tanh(a)"  # No factor passes that.
    assert error < 0.05


def test_a_layer_whose_input_bytes_cannot_hold_stays_float(tmp_path):
    """The signal is a small ripple on a large offset."""
    text = """g (float[N,8] x) => (float[N,8] y) {
        a = MatMul(x, w1)
        b = Tanh(a)
        twice = Concat<axis=1>(b, b)
        shifted = Add(twice, offsets)
        raised = Abs(shifted)
        c = MatMul(raised, w2)
        d = Add(c, bias)
        e = Tanh(d)
        y = MatMul(e, w3)
    }"""
    w2, offsets = noise(16, 8) / 4, np.full(16, 500, np.float32)
    weights = {"w1": (8, 8), "w2": w2, "w3": (8, 8), "offsets": offsets, "bias": -offsets @ w2}
    report, error = convert(save(tmp_path / "m.onnx", text, **weights), (8,))
    assert [layer.integer for layer in report.compression.layers] == [True, False, True]
    assert error < 0.06  # ONNX Runtime must not round that input on its own account.


def test_weights_of_8_bits_alone_leave_onnx_runtime_exact_inputs(tmp_path):
    text = "g (float[N,16] x) => (float[N,8] y) { y = MatMul(x, w) }"
    source, output = save(tmp_path / "m.onnx", text, w=(16, 8)), tmp_path / "small.onnx"
    feeds = {"x": noise(80, 16)}
    normfold.convert(source, output, bits=8, inputs=feeds)
    assert relative_error(fused(output, feeds)[0][0], oracle(output, feeds)["y"]) < 1e-5


def test_a_dead_channels_bias_does_not_overflow_the_sum(tmp_path):
    w1 = noise(8, 4, 3, 3) / 6
    w1[:2] *= np.float32([0, 1e-9]).reshape(2, 1, 1, 1)
    source = residual(tmp_path / "m.onnx", w1=w1, b1=np.ones(8, np.float32))
    report, error = convert(source, (4, 8, 8))
    biases = [array for array in weights_of(report.path).values() if array.dtype == np.int32]
    assert 2**28 < max(np.abs(array).max() for array in biases) <= 2**30
    assert error < 0.03


def test_tables_and_shared_and_transposed_weights(tmp_path):
    text = """g (int64[N,6] ids) => (float[N,4,12] y) {
        rows = Gather(table, ids)
        a = MatMul(rows, w)
        b = Gelu(a)
        c = MatMul(b, w)
        d = Transpose<perm=[0,2,1]>(c)
        y = ConvTranspose<strides=[2], group=2>(d, up, bias)
    }"""
    weights = {"table": (300, 16), "w": (16, 16), "up": (16, 2, 2), "bias": (4,)}
    source, output = save(tmp_path / "m.onnx", text, **weights), tmp_path / "int8.onnx"
    ids = np.random.default_rng(0).integers(0, 300, (120, 6))
    normfold.convert(source, output, int8=True, inputs={"ids": ids[:80]})
    [y] = onnxruntime.InferenceSession(output).run(None, {"ids": ids[80:]})
    assert relative_error(y, oracle(source, {"ids": ids[80:]})["y"]) < 0.04
    stored = weights_of(output)
    assert (
        max(array.size for array in stored.values() if array.dtype.kind == "f") == 300
    )  # Its scales.


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_stay_near_their_source(tmp_path, seed):
    rng = np.random.default_rng(seed)
    steps = (
        "Conv<pads=[1,1,1,1]>({x}, w{n}, b{n})", "Conv<pads=[1,1,1,1]>({x}, w{n})", "Relu({x})",
        "Add({x}, {other})", "LeakyRelu({x})", "HardSwish({x})", "Transpose<perm=[0,1,3,2]>({x})",
        "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})", "Mul({x}, g{n})", "Sub({x}, {other})",
    )  # fmt: skip
    lines, weights = [], {}
    for n in range(1, 10):
        step = steps[0] if n in (2, 8) else rng.choice(steps)
        other = f"t{rng.integers(n - 1)}" if n > 1 else "g1"
        lines.append(f"t{n} = " + step.format(x=f"t{n - 1}", other=other, n=n))
        gains = np.exp(rng.normal(0, 1, (4, 1, 1))).astype(np.float32)
        weights |= {f"w{n}": noise(4, 4, 3, 3, seed=n) * gains[:, None] / 6, f"g{n}": gains}
        weights[f"b{n}"] = (4,)
    shape, inner = "float[N,4,5,5]", rng.integers(2, 9)
    text = f"g ({shape} t0) => ({shape} t9, {shape} t{inner}) {{ {' '.join(lines)} }}"
    source, output = save(tmp_path / "m.onnx", text, **weights), tmp_path / "int8.onnx"
    normfold.convert(source, output, int8=True, inputs={"t0": noise(80, 4, 5, 5)}, check=seed < 3)
    feeds = {"t0": noise(20, 4, 5, 5, seed=1)}
    for y, expected in zip(fused(output, feeds)[0], oracle(source, feeds).values(), strict=True):
        assert relative_error(y, expected) < 0.15


def test_norms_stand_in_for_samples(tmp_path):
    output = tmp_path / "int8.onnx"
    [report] = normfold.convert(FASHION, output, int8=True).outputs
    assert report.compression.made_samples
    coarse = np.random.default_rng(0).random((32, 1, 7, 7), np.float32)
    feeds = {"image": coarse.repeat(4, axis=2).repeat(4, axis=3)}
    [expected], ([y], ops) = oracle(FASHION, feeds).values(), fused(output, feeds)
    assert ops["QLinearConv"] and not ops["Conv"]
    assert relative_error(y, expected) < 0.1


def test_refusals_name_their_cause(tmp_path):
    source = residual(tmp_path / "m.onnx")
    with pytest.raises(ParityError, match="by compression"):
        convert(source, (4, 8, 8), tolerance=1e-3)
    again = convert(source, (4, 8, 8))[0].path.rename(tmp_path / "again.onnx")
    with pytest.raises(NormfoldError, match="already rounds its activations"):
        convert(again, (4, 8, 8))
    normfold.convert(source, half := tmp_path / "half.onnx", precision="fp16", check=False)
    with pytest.raises(NormfoldError, match="--precision fp32"):
        convert(half, (4, 8, 8))
    plain = save(tmp_path / "plain.onnx", "g (float[N,4] x) => (float[N,4] y) { y = Tanh(x) }")
    with pytest.raises(NormfoldError, match="no convolution or matrix product"):
        convert(plain, (4,))
    text = "g (float[N,4] x) => (float[N,4] y) { a = Log(x) y = MatMul(a, w) }"
    with pytest.raises(NormfoldError, match="no range for 'a'"):
        convert(save(tmp_path / "log.onnx", text, w=(4, 4)), (4,))


def test_memory_does_not_grow_with_the_samples(tmp_path):
    text = "g (float[1,3,64,64] x) => (float[1,16,64,64] y) { y = Conv(x, w) }"
    source, peaks = save(tmp_path / "m.onnx", text, w=(16, 3, 1, 1)), []
    for count in (20, 200):
        canonicalise(model := ir.load(source))
        calibration = calibrate(model, {"x": noise(count, 3, 64, 64)}, {}, {})
        tracemalloc.start()
        quantise(model, calibration, Packing(), half=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
