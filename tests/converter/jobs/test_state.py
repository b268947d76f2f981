"""Core ML state, judged by ONNX Runtime on the source with the state handed on by the test."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from coreml_files import ct
from small_models import oracle, save_text
from written_packages import noise

import normfold
from normfold import CoreMLOptions, NormfoldError, ParityError
from normfold.cli.main import main

CELL = """(float[N,3] h, float[N,3] x, float[N,3] state)
        => (float[N,3] h2, float[N,3] y, float[N,3] state2)
    <float[3,3] r = {0.3, -0.5, 0.1, 0.4, 0.2, -0.6, -0.2, 0.5, 0.3}, float keep = {0.8}> {
    turned = MatMul(h, r)
    sum = Add(turned, x)
    h2 = Tanh(sum)
    kept = Mul(state, keep)
    state2 = Add(kept, h2)
    y = Sub(state2, h)
}"""
PAIRS = {"h": "h2", "state": "state2"}
STEPS = noise(20, 3)

# Each step adds less than float16 can hold beside the sum, once that has grown.
SLOW = """(float[1,4] x, float[1,4] s) => (float[1,4] y, float[1,4] s2)
    <float small = {0.0004}, float one = {1}> {
    floor = Max(s, one)
    size = Sigmoid(x)
    step = Mul(size, small)
    s2 = Add(floor, step)
    y = Identity(s2)
}"""


def expected(source, steps, rows=1, **start):
    held = {name: np.zeros((rows, 3), np.float32) for name in PAIRS} | start
    results = []
    for x in steps.reshape(-1, rows, 3):
        outputs = oracle(source, {"x": x, **held})
        held = {name: outputs[output] for name, output in PAIRS.items()}
        results.append(outputs["y"])
    return np.concatenate(results)


def invoke(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    source, package = save_text(folder / "m.onnx", CELL), folder / "m.mlpackage"
    said = invoke("convert", source, "-o", package, "--state", "h=h2", "--state", "state=state2")
    assert "raises the minimum OS to iOS18" in said
    return source, package


def test_an_app_sees_state_and_no_pair(files):
    spec = ct.utils.load_spec(str(files[1]))
    described = spec.description
    assert spec.specificationVersion == 9
    assert [f.name for f in (*described.input, *described.output)] == ["x", "y"]
    for feature in described.state:
        array = feature.type.stateType.arrayType
        assert (list(array.shape), array.dataType) == ([1, 3], array.FLOAT16)
    shown = json.loads(invoke("inspect", files[1], "--json"))
    names = [[spec["name"] for spec in shown[key]] for key in ("inputs", "outputs", "state")]
    assert names == [["x"], ["y"], ["h", "state"]]


def test_a_session_carries_it_from_call_to_call_until_it_is_reset(files):
    session, wanted = normfold.load(files[1]), expected(files[0], STEPS)
    for _ in range(2):
        parts = [session.run(STEPS[:7]), session.run({"x": STEPS[7:8]}), session.run(STEPS[8:])]
        np.testing.assert_allclose(np.concatenate([p["y"] for p in parts]), wanted, atol=1e-2)
        assert session.state["h"].any()
        session.reset()


def test_run_starts_from_the_first_state_in_the_samples(files, tmp_path):
    states = noise(20, 1, 3, seed=1)
    np.savez(tmp_path / "in.npz", x=STEPS, state=states)
    invoke("run", files[1], "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert list(saved) == ["y"]
        np.testing.assert_allclose(
            saved["y"], expected(files[0], STEPS, state=states[0]), atol=1e-2
        )


def test_verify_needs_no_flags_and_no_state(files):
    assert normfold.verify(*files).passed
    assert normfold.verify(*files, inputs=STEPS, strict=True).passed
    recorded = {"y": expected(files[0], STEPS)}
    assert normfold.verify(files[1], inputs=STEPS, expected=recorded).passed


def test_parallel_streams_are_never_padded(files, tmp_path):
    path, shape = tmp_path / "m.mlpackage", dict.fromkeys(("x", *PAIRS), (2, 3))
    normfold.convert(files[0], path, shape=shape, inputs=STEPS, coreml=CoreMLOptions(state=PAIRS))
    session = normfold.load(path)
    with pytest.raises(NormfoldError, match="multiple of 2"):
        session.run(STEPS[:5])
    np.testing.assert_allclose(session.run(STEPS)["y"], expected(files[0], STEPS, 2), atol=1e-2)


def test_converting_again_keeps_it_and_onnx_gets_the_pairs_back(files, tmp_path):
    package, plain = tmp_path / "again.mlpackage", tmp_path / "again.onnx"
    report = normfold.convert(files[1], package, plain, precision="fp32", inputs=STEPS)
    assert [output.precision for output in report.outputs] == ["fp32", "fp32"]
    wanted = expected(files[0], STEPS)
    np.testing.assert_allclose(normfold.load(package).run(STEPS)["y"], wanted, atol=1e-2)
    np.testing.assert_allclose(expected(plain, STEPS), wanted, atol=1e-2)
    assert not normfold.load(plain).state
    assert normfold.verify(files[0], package).passed


@pytest.mark.parametrize("inputs", [None, noise(4, 4)])
def test_drift_fails_where_one_step_passes(tmp_path, inputs):
    source, path = save_text(tmp_path / "m.onnx", SLOW), tmp_path / "m.mlpackage"
    normfold.convert(source, path)
    with pytest.raises(ParityError) as raised:
        normfold.convert(source, path, inputs=inputs, coreml=CoreMLOptions(state={"s": "s2"}))
    assert raised.value.report.outputs[0].parity.questions["precision"] == "failed"


def test_a_step_that_needs_mending_gets_more_room_with_state(tmp_path):
    text = """(float[1,64] x, float[1,64] s) => (float[1,64] y, float[1,64] s2)
        <float far = {1500}, float near = {12}> {
        a = Add(x, far)  a_mean = ReduceMean(a)  gross = Sub(a, a_mean)
        t = Tanh(gross)  u = Sin(t)  v = Tanh(u)  w = Softsign(t)  p = Add(v, w)
        b = Add(p, near)  b_mean = ReduceMean(b)  mild = Sub(b, b_mean)
        old = Tanh(s)  less = Softsign(old)  s2 = Add(less, mild)  y = Neg(s2)
    }"""
    source, path = save_text(tmp_path / "m.onnx", text), tmp_path / "m.mlpackage"
    inputs = {"x": noise(8, 64), "s": np.zeros((8, 64), np.float32)}

    plain, carried = (
        normfold.convert(source, path, inputs=inputs, coreml=options).outputs[0].float32_ops
        for options in (CoreMLOptions(), CoreMLOptions(state={"s": "s2"}))
    )

    assert plain == ["a", "a_mean", "gross"]
    assert carried == [*plain, "b", "b_mean", "mild"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CELL, {"state": PAIRS, "minimum_os": "iOS17"}, "needs iOS18"),
        (CELL, {"state": {"c": "h2"}}, "inputs are 'h', 'x', 'state'"),
        (CELL, {"state": {"h": "c"}}, "outputs are 'h2', 'y', 'state2'"),
        (CELL, {"state": PAIRS | {"x": "y"}}, "beside the state"),
        (
            "(float[2] x, int64[2] n) => (float[2] y, int64[2] m) { y = Relu(x) m = Add(n, n) }",
            {"state": {"n": "m"}},
            "integers",
        ),
        (
            "(float[2] x, float[2] s) => (float[2] y, float[4] t) "
            "{ y = Relu(x) t = Concat<axis=0>(s, x) }",
            {"state": {"s": "t"}},
            "type and shape",
        ),
    ],
)
def test_a_bad_pair_is_refused(tmp_path, text, options, message):
    source = save_text(tmp_path / "m.onnx", text)
    with pytest.raises(NormfoldError, match=message):
        normfold.convert(source, tmp_path / "m.mlpackage", coreml=CoreMLOptions(**options))
