import numpy as np
import onnx_ir as ir
import pytest

from normfold.runtime.engines.emulation import widen
from normfold.runtime.engines.ort import exact_runner

MODEL = """<ir_version: 10, opset_import: ["": 20]>
    g (float16[n] x, bool flag) => (float16[n] y) {
        square = Mul(x, x)
        y = If(flag) <
            then_branch = a () => (float16[n] p) { more = Mul(square, x)  p = Div(more, square) },
            else_branch = b () => (float16[n] q) { q = Sqrt(square) }>
    }"""


def test_rounding_gives_numpys_float16_results_overflow_and_subnormals_included():
    x = (10.0 ** np.random.default_rng(0).uniform(-4.5, 3, 500)).astype(np.float16)
    run = exact_runner(ir.from_onnx_text(MODEL), rounding=True, extra_outputs=["square"])
    with np.errstate(all="ignore"):
        square = x * x
        for flag, y in ((True, square * x / square), (False, np.sqrt(square))):
            outputs = run({"x": x, "flag": np.array(flag)})
            np.testing.assert_array_equal(outputs["square"], square)
            np.testing.assert_array_equal(outputs["y"], y)
    assert np.isinf(square).any()
    assert (square == 0).any()


def test_without_rounding_float16_runs_as_float32_and_the_model_is_untouched():
    model = ir.from_onnx_text(MODEL)
    before = ir.to_proto(model).SerializeToString()
    outputs = exact_runner(model)({"x": np.array([400], np.float16), "flag": np.array(False)})
    assert outputs["y"] == 400
    assert ir.to_proto(model).SerializeToString() == before


@pytest.mark.parametrize("external", [False, True])
def test_large_weights_reach_every_kind_of_reader(external, tmp_path):
    model = ir.from_onnx_text("""<ir_version: 10, opset_import: ["": 20]>
        g (float[n, 200] x, bool flag, float[200, 200] listed)
          => (float[n, 200] y, float[200, 200] returned)
          <float[1] listed = {0}, float[1] captured = {0}, float[1] returned = {0}> {
            h = MatMul(x, listed)
            y = If(flag) <
                then_branch = a () => (float[n, 200] p) { p = MatMul(h, captured) },
                else_branch = b () => (float[n, 200] q) { q = MatMul(h, returned) }>
        }""")
    rng = np.random.default_rng(0)
    weights = {name: rng.random((200, 200), np.float32).T for name in model.graph.initializers}
    for name, value in model.graph.initializers.items():
        value.const_value, value.shape = ir.tensor(weights[name], name=name), ir.Shape([200, 200])
    ir.save(model, tmp_path / "m.onnx", external_data="m.data" if external else None)
    model = ir.load(tmp_path / "m.onnx")
    before = ir.to_proto(model).SerializeToString()

    run, x = exact_runner(model), rng.random((3, 200), np.float32)
    for flag, last in ((True, "captured"), (False, "returned")):
        outputs = run({"x": x, "flag": np.array(flag)})
        expected = x.astype(np.float64) @ weights["listed"] @ weights[last]
        np.testing.assert_allclose(outputs["y"], expected, rtol=1e-5)
        np.testing.assert_array_equal(outputs["returned"], weights["returned"])
    assert ir.to_proto(model).SerializeToString() == before


def test_rounding_leaves_an_omitted_output_omitted():
    model = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 20]>
        g (float16[2,3] x, float16[3] w) => (float16[2,3] y, float[2,1] spread) {
            y, , spread = LayerNormalization(x, w)
        }""")
    widen(model, rounding=True)
    assert model.graph[0].outputs[1].name == ""
    assert [value.name for value in model.graph.outputs] == ["y", "spread"]
