import tracemalloc

import numpy as np
import pytest
from small_models import oracle, residual_net, save_text

import normfold

X = np.random.default_rng(0).standard_normal((6, 4, 10, 10), np.float32)


def test_recorded_outputs_replay(tmp_path, cli):
    model = residual_net(tmp_path / "m.onnx")
    y = oracle(residual_net(tmp_path / "free.onnx", batch="n"), {"x": X})["y"]
    data = tmp_path / "data.npz"
    np.savez(data, x=X, y=y)
    assert cli("verify", model, "--inputs", data, "--expected", data).exit_code == 0
    y[4] *= 1.001
    np.savez(data, x=X, y=y)
    result = cli("verify", model, "--inputs", data, "--expected", data, "--json")
    assert (result.exit_code, result.json["outputs"][0]["worst_sample"]) == (1, 4)
    np.savez(data, x=X, label=y)
    assert cli("verify", model, "--inputs", data, "--expected", data).exit_code == 2


@pytest.fixture
def two(tmp_path):
    text = "(float[n,4] x) => (float[n,4] boxes, float[n,4] scores) {boxes=Relu(x) scores=Neg(x)}"
    x = X[:, 0, 0, :4]
    return save_text(tmp_path / "two.onnx", text), x, {"boxes": np.maximum(x, 0), "scores": -x}


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (["boxes", "score"], "no recording of 'scores', and no output is called 'score'"),
        (["boxes"], "no recording of 'scores'"),
        (["boxes", "scores", "masks"], "no output is called 'masks'"),
    ],
)
def test_a_partial_match_is_refused_unless_asked_for(two, keys, complaint):
    model, x, outputs = two
    expected = {key: outputs.get(key, x) for key in keys}
    with pytest.raises(normfold.NormfoldError, match=f"{complaint}.*--partial"):
        normfold.verify(model, inputs=x, expected=expected)
    parity = normfold.verify(model, inputs=x, expected=expected, partial=True)
    assert parity.passed
    assert [output.name for output in parity.outputs] == [key for key in keys if key in outputs]


def test_inputs_and_labels_may_lie_beside_the_recording(two):
    model, x, outputs = two
    assert normfold.verify(model, inputs=x, expected={"x": x, "labels": x[:, 0], **outputs}).passed


def test_a_lone_array_serves_a_lone_output_unless_it_is_the_input(tmp_path):
    model = save_text(tmp_path / "m.onnx", "(float[n,4] x) => (float[n,4] y) {y = Abs(x)}")
    x = np.abs(X[:, 0, 0, :4])
    assert normfold.verify(model, inputs=x, expected={"output_0": x}).passed
    with pytest.raises(normfold.NormfoldError, match="no array named after an output"):
        normfold.verify(model, inputs=x, expected={"x": x})


@pytest.mark.parametrize("batch", [1, 4, "n"])
@pytest.mark.parametrize("rows", [5, 6, 7])
def test_a_recording_needs_one_row_a_sample(tmp_path, batch, rows):
    text = f"(float[{batch},4] x) => (float[{batch},4] y) {{y = Neg(x)}}"
    x = X[:, 0, 0, :4]
    model, expected = save_text(tmp_path / "m.onnx", text), np.resize(-x, (rows, 4))
    assert normfold.verify(model, inputs=x, expected=expected).passed == (rows == len(x))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_recording(tmp_path, save):
    text = "(float[1,8,64,64] x) => (float[1,8,64,64] y) {y = Neg(x)}"
    model, data, peaks = save_text(tmp_path / "m.onnx", text), tmp_path / "data.npz", []
    for count in (20, 200):
        x = np.ones((count, 8, 64, 64), np.float32)
        save(data, x=x, y=-x)
        tracemalloc.start()
        assert normfold.verify(model, inputs=data, expected=data).passed
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
