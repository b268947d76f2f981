import numpy as np
from tuning_models import run, save

from normfold.converter.passes.half import switchboard
from normfold.runtime.formats.onnx.read import read_onnx


def test_an_output_that_is_left_out_is_not_rounded(tmp_path, monkeypatch):
    text = "g (float[3,1,2] x) => (float[1,1,2] y) { every, y = LSTM<hidden_size=2>(x, w, r) }"
    path = save(tmp_path / "in.onnx", text, w=(1, 8, 2), r=(1, 8, 2))
    model, feeds = read_onnx(path), {"x": np.full((3, 1, 2), 0.1, np.float32)}
    [node] = model.graph
    node.outputs[0].name, node.outputs[0].type = "", node.outputs[1].type
    monkeypatch.setattr(switchboard, "Candidate", lambda _, runner: runner)

    board = switchboard.Switchboard(model, [node])

    exact = run(path, feeds)
    np.testing.assert_allclose(board([node])(feeds)["y"], exact, atol=1e-6)
    assert 1e-6 < abs(board([])(feeds)["y"] - exact).max() < 1e-2
