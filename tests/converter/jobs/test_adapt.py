import numpy as np
import onnx
import pytest
from tuning_models import cnn, images, norms_of, run, save, weights_of

import normfold
from normfold import NormfoldError


def moments(array):
    axes = (0, *range(2, array.ndim))
    return array.mean(axes, np.float64), array.var(axes, np.float64)


@pytest.mark.parametrize(("batch", "size"), [("N", 64), ("N", 16), ("N", 1), (1, 16), (4, 10)])
def test_first_norm_gets_the_exact_statistics_whatever_the_batches(tmp_path, batch, size):
    samples, out = images(51), tmp_path / "out.onnx"
    samples["x"] += 100
    source = cnn(tmp_path / "in.onnx", batch)

    report = normfold.adapt(source, out, inputs=samples, batch_size=size)

    expected = moments(run(cnn(tmp_path / "any.onnx"), samples, "a"))
    np.testing.assert_allclose(norms_of(out)[0][2:], expected, rtol=1e-5)
    assert (report.samples, {norm.values for norm in report.norms}) == (51, {51 * 36})
    before, after = onnx.load(source).graph, onnx.load(out).graph
    assert [v.type for v in (*after.input, *after.output)] == [
        v.type for v in (*before.input, *before.output)
    ]


@pytest.mark.parametrize(("size", "tolerance"), [(300, 1e-4), (16, 0.03)])
def test_deeper_norms_describe_what_the_adapted_model_feeds_them(tmp_path, size, tolerance):
    samples, out = images(300), tmp_path / "out.onnx"  # Sorted by class.

    normfold.adapt(cnn(tmp_path / "in.onnx"), out, inputs=samples, batch_size=size)

    mean, variance = moments(run(out, samples, "d"))
    assert (abs(norms_of(out)[1][2] - mean) < tolerance * np.sqrt(variance)).all()
    np.testing.assert_allclose(norms_of(out)[1][3], variance, rtol=2 * tolerance)


def test_only_statistics_change_and_the_report_ranks_them(tmp_path):
    source, out = cnn(tmp_path / "in.onnx"), tmp_path / "out.onnx"

    report = normfold.adapt(source, out, inputs=images(40))

    before, after = weights_of(source), weights_of(out)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"n1_mean", "n1_var", "n2_mean", "n2_var"}
    distances = [norm.shift + np.log(norm.spread) for norm in report.norms]
    assert distances[0] > distances[1] > 0
    again = normfold.adapt(out, tmp_path / "again.onnx", inputs=images(40))
    assert all(norm.shift < 1e-4 and norm.spread < 1.0001 for norm in again.norms)


def test_blend_keeps_that_share_and_later_norms_see_the_blend(tmp_path):
    source, out, samples = cnn(tmp_path / "in.onnx"), tmp_path / "out.onnx", images(6)

    report = normfold.adapt(source, out, inputs=samples, blend=0.75)

    for old, new, fed in zip(norms_of(source), norms_of(out), "ad", strict=True):
        expected = 0.75 * np.array(old[2:]) + 0.25 * np.array(moments(run(out, samples, fed)))
        np.testing.assert_allclose(new[2:], expected, rtol=1e-4, atol=1e-6)
    assert not report.conversion.warnings
    assert "--blend" in normfold.adapt(source, out, inputs=samples).conversion.warnings[0]


def test_norms_that_share_vectors_get_their_own_statistics(tmp_path):
    text = """g (float[N,3] x) => (float[N,3] y) {
        a = BatchNormalization(x, ones, zeros, zeros, ones)
        b = Gemm(a, w, zeros)
        y = BatchNormalization(b, ones, zeros, zeros, ones)
    }"""
    vectors = {"ones": np.ones(3, np.float32), "zeros": np.zeros(3, np.float32)}
    source, out = save(tmp_path / "in.onnx", text, w=(3, 3), **vectors), tmp_path / "out.onnx"
    x = np.random.default_rng(0).normal(5, 3, (50, 3)).astype(np.float32)

    normfold.adapt(source, out, inputs=x)

    for tensor, expected in (("a", [[0] * 3, [1] * 3]), ("y", [[0] * 3, [1] * 3])):
        np.testing.assert_allclose(moments(run(out, {"x": x}, tensor)), expected, atol=1e-3)
    np.testing.assert_allclose(moments(run(out, {"x": x}, "b"))[0], 0, atol=1e-5)


def test_inputs_with_no_batch_axis_common_inputs_and_subgraphs(tmp_path):
    text = """g (float[2,5] x, bool flip) => (float[1,2,5] y) {
        a = Unsqueeze(x, zero)
        b = Norm(a, n1)
        c = If(flip) <
            then_branch = t () => (float[1,2,5] u) { u = Mul(b, three) },
            else_branch = e () => (float[1,2,5] v) { v = Abs(b) }>
        y = Norm(c, n2)
    }"""
    source = save(tmp_path / "in.onnx", text, n1=2, n2=2, zero=[0], three=np.float32(3))
    x = np.random.default_rng(0).normal(2, 3, (40, 2, 5)).astype(np.float32)

    normfold.adapt(source, tmp_path / "out.onnx", inputs={"x": x, "flip": np.array(True)})

    (gamma, beta, *first), (_, _, *second) = norms_of(tmp_path / "out.onnx")
    np.testing.assert_allclose(first, moments(x), rtol=1e-5)
    np.testing.assert_allclose(second, [3 * beta, 9 * gamma**2], rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_source_keeps_its_precision(tmp_path, dtype):
    samples, out = images(40), tmp_path / "out.onnx"

    normfold.adapt(cnn(tmp_path / "in.onnx", dtype=dtype), out, inputs=samples)

    assert {array.dtype for array in norms_of(out)[0]} == {np.dtype(dtype)}
    expected = moments(run(cnn(tmp_path / "any.onnx"), samples, "a"))
    np.testing.assert_allclose(norms_of(out)[0][2:], expected, rtol=5e-3, atol=2e-3)


def test_a_variance_too_large_for_float16_is_stored_in_float32(tmp_path):
    x, out = images(40)["x"] * 300, tmp_path / "out.onnx"

    normfold.adapt(cnn(tmp_path / "in.onnx", dtype=np.float16), out, inputs=x)

    assert 65504 < norms_of(out)[0][3].max() < np.inf
    assert np.isfinite(run(out, {"x": x.astype(np.float16)})).all()


def test_core_ml_is_written_folded_or_with_norms_that_adapt_again(tmp_path):
    source, samples = cnn(tmp_path / "in.onnx"), images(40)
    kept, folded, out = (tmp_path / name for name in ("k.mlpackage", "f.mlpackage", "out.onnx"))
    normfold.convert(source, kept, keep_norms=True, precision="fp32")

    report = normfold.adapt(kept, out, folded, inputs=samples)

    assert all(output.parity.passed for output in report.conversion.outputs)
    np.testing.assert_allclose(norms_of(out)[0][2:], moments(run(source, samples, "a")), rtol=1e-4)
    with pytest.raises(NormfoldError, match=r"already folded.*--keep-norms.*--params all"):
        normfold.adapt(folded, tmp_path / "no.onnx", inputs=samples)


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "77 .* NaN"), (-np.inf, "sample 77"), (3e38, "norm '.*' is not finite")],
)
def test_samples_that_would_poison_the_model_are_refused(tmp_path, value, message):
    samples = images(100)
    samples["x"][77] = value
    with pytest.raises(NormfoldError, match=message):
        normfold.adapt(cnn(tmp_path / "in.onnx"), tmp_path / "out.onnx", inputs=samples)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("batch", ["N", 4])
def test_one_value_a_channel_is_refused_unless_blended(tmp_path, batch):
    text = f"g (float[{batch},3] x) => (float[{batch},3] y) {{ y = Norm(x, n) }}"
    source, x = save(tmp_path / "in.onnx", text, n=3), np.ones((1, 3), np.float32)
    with pytest.raises(NormfoldError, match="one value a channel"):
        normfold.adapt(source, tmp_path / "out.onnx", inputs=x)
    assert normfold.adapt(source, tmp_path / "out.onnx", inputs=x, blend=0.9).samples == 1
