"""The range of inputs that a file records, and what happens outside it."""

import numpy as np
import onnx
import pytest
from half_models import noise, plain_session
from onnx.reference import ReferenceEvaluator
from verdict_cases import F, model, weights

import normfold

STEPS = [
    "{y} = MatMul({x}, w)",
    "{y} = MatMul({x}, loud)",
    "{y} = Relu({x})",
    "{y} = Add({x}, bias)",
    "{y} = Mul({x}, {x})",
    "{y} = Mul({x}, x)",
    "{y} = CumSum({x}, axis)",
    "{y}s = Sigmoid({x}) {y} = Mul({x}, {y}s)",
    "{y}s = ReduceSum({x}, last) {y} = Add({x}, {y}s)",
    "{y}a = Abs({x}) {y}f = Add({y}a, one) {y} = Log({y}f)",
    "{y}q = ReduceSumSquare<axes=[1]>({x}) {y}f = Add({y}q, one) {y} = Div({x}, {y}f)",
    "{y} = LayerNormalization({x}, bias)",
]


def of_steps(steps):
    names = ["x", *(f"t{at}" for at in range(len(steps) - 1)), "y"]
    body = " ".join(
        step.format(x=x, y=y) for step, x, y in zip(steps, names, names[1:], strict=False)
    )
    constants = {"w": weights(24, 24), "loud": weights(24, 24, gain=20), "one": 1.0, "axis": 1}
    text = f"(float[4,24] x) => (float[4,24] y) {{ {body} }}"
    return model(text, **constants, last=[1], bias=np.linspace(0.5, 2, 24))


@pytest.mark.parametrize("seed", range(16))
def test_nothing_overflows_inside_the_safe_range(seed, tmp_path):
    """onnx's evaluator computes each tensor in its own type, and shows them all."""
    rng = np.random.default_rng(seed)
    onnx.save(of_steps(rng.choice(STEPS, rng.integers(2, 6))), source := tmp_path / "source.onnx")

    report = normfold.convert(source, out := tmp_path / "half.onnx", precision="fp16", check=False)

    low, high = report.outputs[0].safe_inputs["x"]
    assert low <= -1 and high >= 1
    evaluator = ReferenceEvaluator(str(out))
    for scale in {min(scale, high) for scale in (1, 255, 32767)}:
        for x in (rng.uniform(-1, 1, (4, 24)), rng.uniform(0, 1, (4, 24)), np.zeros((4, 24))):
            with np.errstate(all="ignore"):
                seen = evaluator.run(None, {"x": F(scale * x)}, intermediate=True)
            made = [name for node in onnx.load(out).graph.node for name in node.output]
            assert all(np.isfinite(seen[name]).all() for name in made)


@pytest.fixture(scope="module")
def quotient(tmp_path_factory):
    """Its divisor overflows to infinity, which leaves finite zeros."""
    folder = tmp_path_factory.mktemp("quotient")
    source = of_steps(["{y}s = Sigmoid({x}) {y} = Mul({x}, {y}s)", STEPS[-2]])
    onnx.save(source, folder / "source.onnx")
    report = normfold.convert(folder / "source.onnx", folder / "half.mlpackage")
    return source, folder, report.outputs[0].safe_inputs


def test_inspect_shows_the_range_that_convert_reported(quotient, cli):
    _, folder, safe = quotient

    assert cli("inspect", folder / "half.mlpackage", "--json").json["safe_inputs"] == safe
    assert f"'x' from {safe['x'][0]:g} to" in cli("inspect", folder / "half.mlpackage").stdout
    assert cli("inspect", folder / "source.onnx", "--json").json["safe_inputs"] is None


def test_run_refuses_an_overflow_that_leaves_finite_numbers_and_verify_fails_it(quotient, cli):
    _, folder, safe = quotient
    package, loud = folder / "half.mlpackage", {"x": 1000 * noise(4, 24)}
    np.savez(inputs := folder / "loud.npz", **loud)

    with pytest.raises(normfold.NormfoldError, match=f"'x' .* safe range is {safe['x'][0]:g}"):
        normfold.load(package, device="cpu").run(loud)
    ran = cli("run", package, "--inputs", inputs, "-o", folder / "out.npz")

    assert ran.exit_code == 2 and not (folder / "out.npz").exists()
    assert cli("verify", folder / "source.onnx", package, "--inputs", inputs).exit_code == 1


def test_an_input_outside_the_range_that_does_not_overflow_is_a_result(quotient):
    source, folder, safe = quotient
    x = noise(4, 24)
    x[0, 0] = 1.5 * safe["x"][1]

    y = normfold.load(folder / "half.mlpackage", device="cpu").run({"x": x})["y"]

    np.testing.assert_allclose(y, plain_session(source).run(None, {"x": x})[0], atol=1e-3)


def test_a_float32_file_is_as_safe_as_float32_whatever_its_source_recorded(quotient):
    _, folder, _ = quotient

    report = normfold.convert(folder / "half.mlpackage", folder / "wide.onnx", precision="fp32")

    largest = float(np.finfo(F).max)
    assert report.outputs[0].safe_inputs == {"x": [-largest, largest]}
