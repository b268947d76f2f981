import pickle

import numpy as np
import onnx
import pytest
import verdict_cases
from precision_checks import against_recording, in_float16, precision, saved
from small_models import oracle, relative_error, residual_net, save_text, spoil
from verdict_cases import CASES, normal, weights

import normfold
from normfold.converter.parity.judge import Gauge
from normfold.converter.parity.metric import Tally
from normfold.converter.parity.parts import PartFinder
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.samples.batching import plan

X = np.random.default_rng(0).standard_normal((6, 4, 10, 10), np.float32)


def pair(tmp_path, signature, reference, candidate):
    return [
        save_text(tmp_path / f"{name}.onnx", f"{signature} {{{body}}}")
        for name, body in (("a", reference), ("b", candidate))
    ]


def test_a_vector_with_no_batch_axis_is_one_sample(tmp_path):
    nudge = "k = Constant<value_float = 0.001>() y = Add(x, k)"
    paths = pair(tmp_path, "(float[6] x) => (float[6] y)", "y = Identity(x)", nudge)
    x = X[:, 0, 0, 0]

    report = normfold.verify(*paths, inputs={"x": x})

    assert report.samples == 1
    assert report.outputs[0].error == pytest.approx(relative_error(x + 0.001, x), rel=1e-2)
    assert normfold.load(paths[0]).run({"x": x.astype(np.float64)})["y"].shape == (6,)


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


@pytest.mark.parametrize("case", CASES["wrong"])
def test_a_wrong_file_fails_on_samples(tmp_path, case):
    files = verdict_cases.saved(case, tmp_path)
    assert precision(*files).answer == "failed"
    assert against_recording(*files).answer == "failed"
    assert against_recording(*files, graph=False).answer == "failed"


@pytest.mark.parametrize("case", CASES["right"])
def test_a_right_file_passes_on_samples_and_is_unproved_without(tmp_path, case):
    reference, candidate, inputs = verdict_cases.saved(case, tmp_path)
    assert precision(reference, candidate, inputs).answer == "passed"
    assert precision(reference, candidate).answer == "unproved"
    if case is not verdict_cases.outputs_renamed_and_reordered:  # A recording goes by name.
        assert against_recording(reference, candidate, inputs).answer != "failed"


def test_the_worst_part_is_named(tmp_path):
    files = verdict_cases.saved(verdict_cases.sigmoid_applied_twice, tmp_path)
    found = precision(*files)
    assert found.outputs[0].part == "scores"
    assert found.reason.endswith("off in its part 'scores'")
    assert against_recording(*files, graph=False).outputs[0].part == "[:, 4:7]"


@pytest.mark.parametrize("seed", range(20))
def test_a_fault_in_any_part_shows_at_its_own_size(tmp_path, seed):
    """Parts of any magnitudes, joined and shuffled at random, of which one is 5% too large."""
    rng = np.random.default_rng(seed)
    widths, spoilt = rng.integers(2, 6, 3), rng.integers(3)
    tails = ["y = Transpose<perm=[2,0,1]>(j)", "y = Reshape(j, flat)", "y = Gather<axis=2>(j, at)"]
    text = f"""(float[1,16,8] x) => (float[] y) {{
        p0 = MatMul(x, w0)  p1 = MatMul(x, w1)  p2 = MatMul(x, w2)
        inner = Concat<axis=2>(p0, p1)
        j = Concat<axis=-1>(inner, p2)
        {tails[seed % 3]}
    }}"""
    constants = {
        f"w{i}": normal(rng, 8, n) * 10 ** rng.uniform(-2, 3) for i, n in enumerate(widths)
    }
    constants |= {"flat": [1, -1], "at": rng.permutation(widths.sum())}
    source = saved(tmp_path / "a.onnx", text, **constants)
    constants[f"w{spoilt}"] *= 1.05
    wrong, x = in_float16(saved(tmp_path / "b.onnx", text, **constants)), normal(rng, 5, 16, 8)

    assert precision(source, in_float16(source), x).answer == "passed"
    (output,) = precision(source, wrong, x).outputs
    assert (output.passed, output.part) == (False, f"p{spoilt}")
    assert output.error == pytest.approx(0.05, rel=0.03)


def test_parts_follow_a_size_that_changes(tmp_path):
    text = """(float[1,n] x) => (float[1,m] y) {
        large = Mul(x, k)  small = Mul(x, c)  y = Concat<axis=1>(large, small)
    }"""
    a, b = (saved(tmp_path / f"{c}.onnx", text, k=1e4, c=c) for c in (1.0, 1.1))
    finder = PartFinder(read_model(a), ["y"])
    for n in (2, 3):
        assert finder({"x": X[0, 0, :1, :n]})["y"].labels.tolist() == [[0] * n + [1] * n]
    assert precision(a, b).answer == "failed"


def test_a_lone_logit_is_measured_against_its_terms(tmp_path):
    text = "(float[1,64] x) => (float[1,1] y) { h = MatMul(x, w)  y = Add(h, b) }"
    w, x = weights(64, 1, gain=4), normal(np.random.default_rng(0), 1, 64)
    source = saved(tmp_path / "a.onnx", text, w=w, b=1e-4 - x @ w)
    wrong = saved(tmp_path / "b.onnx", text, w=w, b=0.5 - x @ w)
    assert precision(source, in_float16(source), x).answer == "passed"
    error = precision(source, wrong, x).outputs[0].error
    assert error == pytest.approx(0.5 / np.linalg.norm(x * w.T), rel=1e-2)


def test_float16_fails_where_an_offset_leaves_no_room_for_the_signal(tmp_path):
    text = "(float[1,32] x) => (float[1,32] y) { y = Add(x, offset) }"
    x = normal(np.random.default_rng(0), 4, 32)
    for offset, answer in ((10.0, "passed"), (2000.0, "failed")):
        source = saved(tmp_path / "a.onnx", text, offset=offset)
        assert precision(source, in_float16(source), x).answer == answer
    assert precision(source, in_float16(source), 0 * x + 0.3).answer == "passed"  # No signal.


@pytest.mark.parametrize("where", [5, 600])
def test_one_loud_sample_does_not_hide_a_wrong_one(where):
    reference = normal(np.random.default_rng(0), 700, 16)
    reference[0] *= 1e6
    candidate, tally = reference.copy(), Tally("y")
    candidate[where] *= 1.5
    for first in range(0, 700, 100):
        tally.add(candidate[first:][:100], reference[first:][:100], first, 100, 100)
    assert (tally.verdict(0.2).passed, tally.verdict(0.2).worst_sample) == (False, where)


def test_a_tally_keeps_nothing_of_later_samples():
    rows, tally, sizes = normal(np.random.default_rng(0), 300, 4), Tally("y"), []
    for first in (0, 300, 600):
        tally.add(rows * 1.001, rows, first, 300, 300)
        sizes.append(len(pickle.dumps(tally)))
    assert sizes[2] <= sizes[0] + 16


def test_a_given_limit_holds_for_its_output_and_is_never_raised(tmp_path, monkeypatch):
    text = "(float[1,8] x) => (float[1,8] a, float[1,8] b) { a = Mul(x, k)  b = Mul(x, k) }"
    files = [saved(tmp_path / f"{k}.onnx", text, k=k) for k in (1.0, 1.05)]
    outputs = precision(*files, X[:, 0, 0, :8], {"a": 0.1, "": 0.01}).outputs
    assert [(o.passed, o.tolerance) for o in outputs] == [(True, 0.1), (False, 0.01)]
    monkeypatch.setattr("normfold.converter.passes.half.narrow.mend_rounding", lambda *_: ({}, []))
    touchy = verdict_cases.saved(verdict_cases.touchy_on_noise, tmp_path)[:2]
    for name in ("", "y"):
        assert precision(*touchy, tolerances={name: 0.02}).answer == "failed"


def test_an_overflow_on_generated_inputs_fails(tmp_path):
    text = "(float[1,64] x) => (float[1,64] y) { h = Mul(x, k)  s = Mul(h, h)  y = Sqrt(s) }"
    source = saved(tmp_path / "a.onnx", text, k=1000.0)
    found = precision(source, in_float16(source))
    assert found.answer == "failed"
    assert "candidate gives NaN or infinity" in found.reason


def test_the_reference_sees_the_same_batches_as_a_candidate_that_fixes_them(tmp_path):
    text = "(float[{0},8] x) => (float[{0},8] y) {{ top = ReduceMax(x)  y = Sub(x, top) }}"
    files = [saved(tmp_path / f"{n}.onnx", text.format(n)) for n in ("n", 1)]
    assert precision(*files, X[:, 0, 0, :8]).answer == "passed"


NOISY = """(float[1,8] x) => (float[1,8] mean, float[1,8] y) {
    mean = MatMul(x, w)
    noise = RandomNormalLike(mean)
    latent = Add(mean, noise)
    y = MatMul(latent, v)
}"""


def test_two_models_that_draw_noise_get_the_same(tmp_path):
    w, x = weights(8, 8), X[:, 0, 0, :8]
    source = saved(tmp_path / "a.onnx", NOISY, w=w, v=w)
    assert precision(source, in_float16(source), x).answer == "passed"
    found = precision(source, saved(tmp_path / "b.onnx", NOISY, w=w, v=1.01 * w), x)
    assert [output.passed for output in found.outputs] == [True, False]


def test_outputs_are_judged_around_draws_that_cannot_be_shared(tmp_path):
    w, x = weights(8, 8), X[:, 0, 0, :8]
    source = saved(tmp_path / "a.onnx", NOISY, w=w, v=w)
    elsewhere = NOISY.replace("Like", "Like<seed=5.0>")
    found = precision(source, source, x, device=saved(tmp_path / "b.onnx", elsewhere, w=w, v=w))
    assert (found.answer, [output.name for output in found.outputs]) == ("unproved", ["mean"])
    for changed in ({"w": 1.01 * w, "v": w}, {"w": w, "v": 1000 * w}):
        wrong = saved(tmp_path / "b.onnx", elsewhere, **changed)
        assert precision(source, wrong, x, device=wrong).answer == "failed"


@pytest.mark.parametrize("case", [verdict_cases.sound_detector, verdict_cases.topk_near_ties])
def test_the_gauge_gives_the_errors_that_the_question_would(tmp_path, case):
    reference, _, inputs = case(np.random.default_rng(0))
    onnx.save(reference, source := tmp_path / "a.onnx")
    model, half = read_model(source), read_model(in_float16(source))
    gauge = Gauge(model, plan(input_specs(model), inputs, 1))
    outputs = precision(source, in_float16(source), inputs).outputs

    errors = gauge.errors(exact_runner(half, rounding=True), half)

    assert errors == {output.name: output.error for output in outputs}
    assert 0 < max(errors.values()) < 2e-3
    assert max(gauge.errors(exact_runner(half, rounding=True)).values()) < 2e-3
    assert max(gauge.errors(exact_runner(model)).values()) == 0
