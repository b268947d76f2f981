import numpy as np
import onnx_ir as ir

from normfold.runtime.ort import exact_runner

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
