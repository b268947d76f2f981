"""Frozen inputs, judged by ONNX Runtime on the source with the same values fed."""

import numpy as np
import onnx
import pytest
import tools
from click.testing import CliRunner
from small_models import oracle, relative_error, save_text
from written_packages import noise

import normfold
from normfold import NormfoldError
from normfold.cli.main import main

RATE = """(float[N,2] x, int64 rate, float[2] gain) => (float[N,2] y)
    <int64 high = {16000}, float[2] gamma = {2, -1}, float[2] beta = {1, 3},
     float[2] mean = {0.5, -2}, float[2] var = {4, 0.25}> {
    wide = Equal(rate, high)
    h = If(wide) <then_branch = a () => (float[N,2] p) { p = Mul(x, gain) },
                  else_branch = b () => (float[N,2] q) { q = Tanh(x) }>
    y = BatchNormalization(h, gamma, beta, mean, var)
}"""
RESIZE = """(float[1,1,32,32] x, float[1] ratio) => (float[1,1,32,32] y)
    <float[2] ones = {1, 1}, int64[4] full = {1, 1, 32, 32},
     float[1,1,3,3] w = {0.1, -0.4, 0.3, 0.9, 0.2, -0.7, 0.5, 0.6, -0.1}> {
    scales = Concat<axis=0>(ones, ratio, ratio)
    small = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, , scales)
    c = Conv<pads=[1,1,1,1]>(small, w)
    y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(c, , , full)
}"""
PINS = {"rate": 16000, "gain": [0.1, -3]}
FEEDS = {"x": noise(8, 2), "rate": np.array(16000), "gain": np.float32([0.1, -3])}


@pytest.fixture
def source(tmp_path):
    return save_text(tmp_path / "m.onnx", RATE)


@pytest.mark.parametrize("name", ["out.onnx", "out.mlpackage"])
def test_pins_leave_the_interface_and_verify_needs_no_flags(source, tmp_path, name):
    flags = ["--pin", "rate=16000", "--pin", "gain=0.1,-3"]
    result = CliRunner().invoke(main, ["convert", str(source), "-o", str(tmp_path / name), *flags])
    assert result.exit_code == 0, result.output
    session = normfold.load(tmp_path / name)
    assert [spec.name for spec in session.inputs] == ["x"]
    assert relative_error(session.run(FEEDS["x"])["y"], oracle(source, FEEDS)["y"]) < 2e-3
    parity = normfold.verify(source, tmp_path / name, inputs=FEEDS, strict=True)
    assert parity.passed and "'rate' = 16000" in parity.reasons["interface"]
    assert (
        "Pinned: gain = 0.1,-3"
        in CliRunner().invoke(main, ["inspect", str(tmp_path / name)]).output
    )


def test_the_branch_goes_and_a_false_record_fails(source, tmp_path):
    normfold.convert(source, path := tmp_path / "out.onnx", pin=PINS)
    model = onnx.load(path)
    assert "If" not in {node.op_type for node in model.graph.node}
    record = next(entry for entry in model.metadata_props if entry.key == "normfold.pins")
    record.value = record.value.replace("16000", "8000")
    onnx.save(model, path)
    assert not normfold.verify(source, path).passed


@pytest.mark.parametrize("with_samples", [False, True])
def test_a_pinned_ratio_makes_a_resize_writable(tmp_path, with_samples):
    source, package = save_text(tmp_path / "m.onnx", RESIZE), tmp_path / "m.mlpackage"
    feeds = {"x": noise(1, 1, 32, 32), "ratio": np.float32([0.25])}
    normfold.convert(source, package, pin={"ratio": 0.25}, inputs=feeds if with_samples else None)
    assert relative_error(normfold.load(package).run(feeds)["y"], oracle(source, feeds)["y"]) < 2e-2


def test_samples_for_other_values_are_refused(source, tmp_path):
    path, other = tmp_path / "out.onnx", FEEDS | {"rate": np.array([16000] * 7 + [8000])}
    normfold.convert(source, path, pin=PINS)
    for job in (
        lambda: normfold.convert(source, tmp_path / "other.onnx", pin=PINS, inputs=other),
        lambda: normfold.adapt(source, tmp_path / "other.onnx", pin=PINS, inputs=other),
        lambda: normfold.verify(source, path, inputs=other),
        lambda: normfold.load(path).run(other),
    ):
        with pytest.raises(NormfoldError, match="'rate' holds other values than 16000"):
            job()


def test_adapt_and_train_work_behind_the_pins(source, tmp_path):
    x, path = noise(64, 2), tmp_path / "out.onnx"
    normfold.adapt(source, path, inputs=x, pin=PINS)
    y = oracle(path, {"x": x})["y"]
    np.testing.assert_allclose([y.mean(0), y.std(0)], [[1, 3], [2, 1]], atol=2e-3)
    normfold.train(source, path, inputs=x, labels=(x[:, 0] > 0).astype(int), pin=PINS, epochs=1)
    assert [spec.name for spec in normfold.load(path).inputs] == ["x"]


def test_a_pin_follows_the_sizes_of_another_input(tmp_path):
    text = "(float[B,T] x, float[B,T] mask) => (float[B,U] y) { y = Concat<axis=1>(x, mask) }"
    normfold.convert(save_text(tmp_path / "m.onnx", text), tmp_path / "out.onnx", pin={"mask": 1})
    x = noise(2, 3)
    np.testing.assert_array_equal(oracle(tmp_path / "out.onnx", {"x": x})["y"], np.c_[x, 1 + 0 * x])


def test_a_module_is_fed_its_pins(tmp_path):
    torch = tools.need("torch")

    class Scaled(torch.nn.Module):
        def forward(self, x, gain):
            return x * gain

    path, example = tmp_path / "out.onnx", (torch.ones(1, 3), torch.ones(1))
    normfold.convert(Scaled().eval(), path, example_inputs=example, pin={"gain": 3})
    np.testing.assert_allclose(oracle(path, {"x": noise(1, 3)}).popitem()[1], 3 * noise(1, 3))


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ({"sr": 1}, "inputs are 'x', 'rate', 'gain'"),
        ({"rate": 0.5}, "cannot hold"),
        ({"gain": 1e60}, "cannot hold"),
        ({"gain": [1, 2, 3]}, "3 numbers"),
        ({"gain": "loud"}, "takes numbers"),
        ({"x": 1}, "give --shape x=SIZES"),
        (PINS | {"x": 1}, "no input"),
    ],
)
def test_a_bad_pin_is_refused(source, tmp_path, pin, message):
    with pytest.raises(NormfoldError, match=message):
        normfold.convert(source, tmp_path / "out.onnx", pin=pin)
