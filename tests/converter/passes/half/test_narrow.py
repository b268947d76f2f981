"""The models that a plain cast to float16 ruins, and real ones, from end to end."""

import half_cases
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import rendered_text
from fold_cases import Net
from half_models import half_error, narrowed, noise, op_types, plain_session, relative_error
from onnx.reference import ReferenceEvaluator

import normfold
from normfold.converter.passes.half.casts import cast_to_half
from normfold.runtime.engines.ort import exact_runner

cases = pytest.mark.parametrize("build", half_cases.CASES, ids=lambda build: build.__name__)
MOST_FLOAT32_OPS = {"mean_dwarfs_deviation": 3, "output_beyond_half": 1}


def make(build):
    net = Net(build.__name__)
    all_half = build(net)
    return net.model(), all_half, net.shapes["x"][1:]


@cases
@pytest.mark.parametrize("measured", [True, False], ids=["measured", "estimated"])
def test_each_case_is_right_on_fresh_inputs(build, measured):
    source, all_half, shape = make(build)

    model, report = narrowed(source, {"x": noise(8, *shape)} if measured else None)

    fresh = [{"x": noise(1, *shape, seed=seed)} for seed in range(1, 17)]
    assert half_error(source, model, *fresh) < 2e-3
    wide = op_types(model, ir.DataType.FLOAT)
    assert len(wide) == len(report.float32_ops)
    assert len(wide) == (0 if all_half else MOST_FLOAT32_OPS[build.__name__])
    assert report.repairs and not report.warnings


@cases
def test_numpy_in_real_float16_agrees_with_the_emulation(build):
    """onnx's evaluator computes in each tensor's own type, and shares nothing with our rounding."""
    source, _, shape = make(build)
    feeds = {"x": noise(1, *shape, seed=1)}
    (expected,) = plain_session(source).run(None, feeds)
    plain = ir.from_proto(onnx.shape_inference.infer_shapes(source))
    cast_to_half(plain, (), {})
    repaired, _ = narrowed(source)

    with np.errstate(all="ignore"):
        for model, right in ((plain, False), (repaired, True)):
            (in_numpy,) = ReferenceEvaluator(ir.to_proto(model)).run(None, feeds)
            (emulated,) = exact_runner(model, rounding=True)(feeds).values()
            assert (relative_error(in_numpy, expected) < 5e-3) == right
            assert (relative_error(emulated, expected) < 5e-3) == right


@cases
@pytest.mark.parametrize("suffix", [".onnx", ".mlpackage"])
def test_each_case_converts_to_both_formats_with_no_layer_diverging(build, suffix, tmp_path, cli):
    source, all_half, shape = make(build)
    onnx.save(source, path := tmp_path / "source.onnx")
    np.savez(fresh := tmp_path / "fresh.npz", x=noise(4, *shape, seed=1))

    done = cli(
        "convert", path, "-o", out := tmp_path / f"out{suffix}", "--precision=fp16", "--json"
    )
    checked = cli("verify", path, out, "--inputs", fresh, "--tolerance=5e-3", "--layers", "--json")

    assert done.exit_code == 0
    assert (done.json["outputs"][0]["float32_ops"] == []) == all_half
    assert checked.json["first_divergence"] is None
    assert checked.exit_code == 0


@pytest.mark.parametrize("name", ["det", "rec"])
@pytest.mark.parametrize("measured", [True, False], ids=["measured", "estimated"])
def test_paddle_ocr_passes_on_another_page(name, measured, paddle_models, tmp_path):
    lines = rendered_text.LINES
    height, width, size = (160, 320, 16) if name == "det" else (48, 320, 30)
    page, other = (rendered_text.render(text, height, width, size) for text in (lines, lines[::-1]))
    out = tmp_path / "half.onnx"

    report = normfold.convert(
        paddle_models[name], out, precision="fp16", inputs=page if measured else None, check=False
    )

    assert report.outputs[0].float32_ops == []
    assert half_error(onnx.load(paddle_models[name]), ir.load(out), {"x": other}) < 2e-2
