"""The forecast that `inspect` gives where Core ML cannot be asked."""

import numpy as np
import onnx_ir as ir
import pytest
from coreml_files import ct, mb, network, noise, program, save_converted, save_program, save_spec

HALF = np.ones((1, 2, 4, 20), np.float16)


@pytest.fixture
def forecast(cli, monkeypatch):
    monkeypatch.setattr("platform.mac_ver", lambda: ("", ("",) * 3, ""))

    def run(path):
        placed = cli("inspect", path, "--json").json["placement"]
        assert placed["forecast"]
        return placed

    return run


def leaving(placed):
    return {op["name"]: op["reason"] for op in placed["ops"] if op["unit"] != "Neural Engine"}


def test_each_op_that_would_leave_is_named_with_its_reason(tmp_path, forecast, cli):
    def build(x):
        x = mb.conv(x=x, weight=np.float16(noise(2, 2, 1, 3)), name="narrow")
        x = mb.conv(x=x, weight=np.float16(noise(2, 2, 1, 15)), name="wide")
        x = mb.silu(x=mb.reduce_prod(x=x, axes=[3], name="product"), name="silu")
        return mb.exp(x=mb.cast(x=x, dtype="fp32", name="cast"), name="exp")

    path = save_program(tmp_path / "m.mlpackage", build, {"x": HALF})
    placed = forecast(path)

    assert placed["counts"] == {"GPU or CPU": 4, "Neural Engine": 2}
    reasons = leaving(placed)
    assert list(reasons) == ["wide", "product", "cast", "exp"]
    assert "13 wide (third-party" in reasons["wide"] and "float32" in reasons["exp"]
    text = " ".join(cli("inspect", path).stdout.split())
    assert "forecast (from published limits, not from a device)" in text and "wide (conv)" in text


def test_the_older_format_is_not_bound_to_float32(tmp_path, forecast):
    builder = network({"x": (3,)})
    builder.add_activation("relu", "RELU", "x", "y")
    assert forecast(save_spec(tmp_path / "m.mlmodel", builder.spec))["counts"] == {
        "Neural Engine": 1
    }


def test_shape_arithmetic_in_onnx_is_not_counted(tmp_path, forecast):
    model = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 20]>
        g (float[N,C,4] x, float[N,6] other) => (float[N,6] y) <int64[1] first = {0}> {
            shape = Shape(other)
            rows = Gather(shape, first)
            columns = Shape<start = 1>(other)
            both = Concat<axis = 0>(rows, columns)
            flat = Reshape(x, both)
            y = Mod<fmod = 1>(flat, other)
        }""")
    ir.save(model, tmp_path / "m.onnx")
    ops = forecast(tmp_path / "m.onnx")["ops"]
    assert [op["kind"] for op in ops if op["reason"]] == ["Mod"]


@pytest.mark.parametrize(
    ("shape", "notes"),
    [((1, ct.RangeDim(2, 4)), 1), (ct.EnumeratedShapes([(1, 2), (1, 4)]), 0)],
)
def test_only_a_range_of_sizes_earns_a_note(tmp_path, forecast, shape, notes):
    source = program(lambda x: mb.relu(x=x), {"x": (1, ct.converters.mil.get_new_symbol())})
    path = save_converted(tmp_path / "m.mlpackage", source, inputs=[ct.TensorType("x", shape)])
    assert len(forecast(path)["notes"]) == notes
