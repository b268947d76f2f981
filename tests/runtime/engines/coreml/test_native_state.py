"""State on normfold's side of Apple's runtime, against a stand-in. It says nothing of a device."""

import numpy as np
import pytest
from coreml_files import ct, noise
from small_models import save_text
from stand_in_mac import Mac

import normfold

LEAKY = """(float[1,3] x, float[1,3] state) => (float[1,3] y, float[1,3] next)
    <float keep = {0.5}> {
    kept = Mul(state, keep)
    next = Add(kept, x)
    y = Neg(next)
}"""
SAVED = "var_state"  # "state" is a word of Core ML's language.


class State:
    """What `newState` gives: float16 buffers of zeros, by the names in the description."""

    def __init__(self):
        self.buffers = {SAVED: np.zeros((1, 3), np.float16)}

    def read_state(self, name):
        return self.buffers[name].astype(np.float32)

    def write_state(self, name, value):
        assert value.dtype == np.float32 and value.shape == self.buffers[name].shape
        self.buffers[name][...] = value


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    source, package = save_text(folder / "m.onnx", LEAKY), folder / "m.mlpackage"
    options = normfold.CoreMLOptions(state={"state": "next"})
    normfold.convert(source, package, coreml=options, check=False)
    assert [f.name for f in ct.utils.load_spec(str(package)).description.state] == [SAVED]
    return source, package


@pytest.fixture
def mac(files, monkeypatch, tmp_path):
    mac = Mac(monkeypatch, tmp_path)
    mac.stored = 1

    def predict(self, data, state):
        assert list(data) == ["x"]
        following = 0.5 * state.buffers[SAVED] + data["x"]
        state.buffers[SAVED][...] = mac.stored * following
        return {"y": -following}

    proxy = ct.libcoremlpython._MLModelProxy
    proxy.newState, proxy.predict = lambda self: State(), predict
    return mac


def test_core_ml_holds_the_state(mac, files):
    session, x = normfold.load(files[1]), np.ones((3, 3), np.float32)
    assert not session.emulated
    assert session.run(x)["y"][:, 0].tolist() == [-1, -1.5, -1.75]
    assert session.run(x[:1])["y"][0, 0] == -1.875 == -session.state["state"][0, 0]
    session.reset()
    assert session.run(x[:1])["y"][0, 0] == -1


@pytest.mark.parametrize(("stored", "answer"), [(1, "passed"), (0, "failed")])
def test_a_device_that_loses_the_state_fails(mac, files, stored, answer):
    mac.stored = stored
    parity = normfold.verify(*files, inputs=noise(8, 3))
    assert parity.questions["precision"] == answer and not parity.emulated
