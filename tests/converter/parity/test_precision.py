import numpy as np
import pytest
from small_models import oracle, relative_error, residual_net, save_text, spoil

import normfold

X = np.random.default_rng(0).standard_normal((6, 4, 10, 10), np.float32)


def pair(tmp_path, signature, reference, candidate):
    return [
        save_text(tmp_path / f"{name}.onnx", f"{signature} {{{body}}}")
        for name, body in (("a", reference), ("b", candidate))
    ]


def test_the_error_is_the_worst_samples_relative_distance(tmp_path):
    source = residual_net(tmp_path / "a.onnx", batch="n")
    other = spoil(source, tmp_path / "b.onnx", "conv1", 1, lambda w: w * 1.01)
    expected, actual = (oracle(path, {"x": X})["y"] for path in (source, other))
    errors = list(map(relative_error, actual, expected))

    (output,) = normfold.verify(source, other, inputs={"x": X}).outputs

    assert not output.passed
    assert output.error == pytest.approx(max(errors), rel=1e-3)
    assert output.worst_sample == np.argmax(errors)
    assert output.max_difference == pytest.approx(np.abs(actual - expected).max(), rel=1e-3)
    assert output.top1_agreement == np.mean(actual.argmax(1) == expected.argmax(1))
    assert normfold.verify(source, other, inputs={"x": X}, tolerance=0.1).passed


def test_nan_never_passes_even_against_itself(tmp_path):
    a, b = pair(tmp_path, "(float[1,3] x) => (float[1,3] y)", "y = Sqrt(x)", "y = Sqrt(x)")
    parity = normfold.verify(a, b, inputs=-np.ones((1, 3)), tolerance=1e9)
    assert not parity.passed
    assert "reference gives NaN" in parity.outputs[0].problem
    assert normfold.verify(a, b).passed  # Generated inputs are redrawn until they suit a root.


def test_a_zero_reference_is_judged_absolutely(tmp_path):
    a, b = pair(tmp_path, "(float[1,3] x) => (float[1,3] y)", "y = Sub(x, x)", "y = Abs(x)")
    assert normfold.verify(a, b, inputs=np.full((1, 3), 1e-6)).outputs[0].passed
    assert not normfold.verify(a, b, inputs=np.full((1, 3), 1e-3)).outputs[0].passed


def test_a_neighbouring_label_is_a_wrong_one(tmp_path):
    body = "k = Constant<value_int={}>()  y = Add(x, k)"
    a, b = pair(tmp_path, "(int64[1] x) => (int64[1] y)", body.format(99999), body.format(99998))
    assert not normfold.verify(a, b).passed


@pytest.mark.parametrize("wrong", ["then", "else"])
def test_both_values_of_a_boolean_are_tried(tmp_path, wrong):
    body = """y = If(flag) <then_branch = a () => (float[2] p) {{p = {}(x)}},
                            else_branch = b () => (float[2] q) {{q = {}(x)}}>"""
    ops = ("Sin", "Exp") if wrong == "then" else ("Exp", "Sin")
    signature = "(float[2] x, bool flag) => (float[2] y)"
    assert not normfold.verify(
        *pair(tmp_path, signature, body.format("Exp", "Exp"), body.format(*ops))
    ).passed


def test_generated_inputs_find_sizes_that_run(tmp_path):
    body = "s = Constant<value_ints=[-1, 49]>()  y = Reshape(x, s)"
    assert normfold.verify(
        *pair(tmp_path, "(float[n,1,h,w] x) => (float[m,49] y)", body, body)
    ).passed


def test_the_limit_rises_for_a_touchy_model_on_generated_inputs_only(tmp_path):
    weights = ", ".join(map(str, np.linspace(3000, 9000, 8)))
    signature = f"(float[1,8] x) => (float[1,8] y) <float[1,8] w = {{{weights}}}, float k = {{3}}>"
    plain = "h = Mul(x, w)  t = Mul(h, k)  y = Sin(t)"
    a, b = pair(tmp_path, signature, plain, "h = Mul(x, k)  t = Mul(h, w)  y = Sin(t)")
    parity = normfold.verify(a, b)
    assert parity.passed
    assert 1e-4 < parity.error < parity.outputs[0].tolerance
    assert not normfold.verify(a, b, inputs=X[:, 0, 0, :8]).passed
    assert not normfold.verify(
        *pair(tmp_path, signature, plain, plain.replace("Sin", "Cos"))
    ).passed
