import numpy as np
import pytest
from small_models import oracle, residual_net, save_text

import normfold

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("batch", [1, 4, "n"])
@pytest.mark.parametrize("count", [1, 3, 4, 301])
def test_any_number_of_samples_runs_whatever_the_batch_size(tmp_path, batch, count):
    x = RNG.standard_normal((count, 4, 10, 10), np.float32)
    expected = oracle(residual_net(tmp_path / "free.onnx", batch="n"), {"x": x})["y"]
    session, steps = normfold.load(residual_net(tmp_path / "m.onnx", batch=batch)), []

    actual = session.run({"x": x}, lambda *step: steps.append(step))["y"]

    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert steps[-1] == (count, count)


def test_a_free_axis_whose_rows_mix_is_not_cut(tmp_path):
    path = save_text(
        tmp_path / "m.onnx", "(float[n,2] x) => (float[n,2] y) {y = Softmax<axis=0>(x)}"
    )
    x = RNG.standard_normal((1000, 2))  # Float64, so that the direct path is not taken.
    np.testing.assert_allclose(normfold.load(path).run({"x": x})["y"].sum(axis=0), 1, rtol=1e-4)


def test_padding_that_would_change_the_answers_is_refused(tmp_path):
    path = save_text(
        tmp_path / "m.onnx", "(float[4,2] x) => (float[4,2] y) {y = Softmax<axis=0>(x)}"
    )
    session = normfold.load(path)
    assert session.run({"x": RNG.standard_normal((8, 2))})["y"].shape == (8, 2)
    with pytest.raises(normfold.NormfoldError, match="multiple of 4"):
        session.run({"x": RNG.standard_normal((6, 2))})


def test_inputs_without_samples_go_with_each_run_and_unbatched_outputs_are_stacked(tmp_path):
    path = save_text(
        tmp_path / "m.onnx",
        """(float[1,3] x, float[3] gain, float offset) => (float[1,3] y, float total) {
            scaled = Mul(x, gain)
            y = Add(scaled, offset)
            total = ReduceSum<keepdims=0>(y)
        }""",
    )
    x, gain = RNG.standard_normal((5, 3)), np.array([1.0, 2, 3])
    outputs = normfold.load(path).run({"x": x, "gain": gain, "offset": np.array(0.5)})
    np.testing.assert_allclose(outputs["y"], x * gain + 0.5, atol=1e-6)
    np.testing.assert_allclose(outputs["total"], (x * gain + 0.5).sum(axis=1), atol=1e-5)


def test_unequal_sample_counts_are_refused(tmp_path):
    path = save_text(
        tmp_path / "m.onnx", "(float[1,3] a, float[1,3] b) => (float[1,3] y) {y = Add(a, b)}"
    )
    with pytest.raises(normfold.NormfoldError, match="different numbers of samples"):
        normfold.load(path).run({"a": np.ones((5, 3)), "b": np.ones((4, 3))})


@pytest.mark.parametrize("opset", [11, 20])
def test_float64_convolutions_run_although_onnx_runtime_has_no_kernel(tmp_path, opset):
    path = save_text(
        tmp_path / "m.onnx",
        """(double[1,1,4] x) => (double[1,1,4] y)
        <double[1,1,1] w = {3}, double[1] g = {2}, double[1] b = {1}, double[1] m = {5},
         double[1] v = {16}> {
            h = Conv(x, w)
            y = BatchNormalization<epsilon = 0.0>(h, g, b, m, v)
        }""",
        opset,
    )
    x = RNG.standard_normal((1, 1, 4))
    np.testing.assert_allclose(normfold.load(path).run({"x": x})["y"], (3 * x - 5) / 2 + 1, 1e-12)


@pytest.mark.parametrize("device", ["ane", "cuda", "tpu"])
def test_a_named_device_never_falls_back(tmp_path, fashion, device, monkeypatch):
    monkeypatch.setattr(
        "normfold.runtime.engines.coreml.native.why_unavailable", lambda: "No Core ML"
    )
    normfold.convert(fashion, tmp_path / "m.mlpackage", check=False)
    assert normfold.load(tmp_path / "m.mlpackage").emulated
    with pytest.raises(normfold.NormfoldError, match=f"(?i){device}"):
        normfold.load(tmp_path / "m.mlpackage", device)


@pytest.mark.parametrize(
    "options",
    [
        normfold.CoreMLOptions(ranges={"x": [normfold.SizeRange(2, 4), 3]}),
        normfold.CoreMLOptions(enumerated={"x": [(4, 3), (2, 3)]}),
    ],
)
def test_a_flexible_batch_runs_in_sizes_that_core_ml_allows(tmp_path, options):
    def package(body):
        source = save_text(tmp_path / "m.onnx", f"(float[n,3] x) => (float[n,3] y) {{ {body} }}")
        normfold.convert(source, tmp_path / "m.mlpackage", precision="fp32", coreml=options)
        return normfold.load(tmp_path / "m.mlpackage")

    x = np.random.default_rng(0).standard_normal((9, 3), np.float32)
    session = package("y = Tanh(x)")
    for count in (1, 3, 4, 9):
        found = session.run({"x": x[:count]})["y"]
        np.testing.assert_allclose(found, np.tanh(x[:count]), atol=1e-6)
    with pytest.raises(normfold.NormfoldError, match=r"shape \[8, 3\]"):
        package("y = Softmax<axis = 0>(x)").run({"x": x[:8]})
