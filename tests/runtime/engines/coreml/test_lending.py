"""Core ML gives inputs back late and without the GIL, so it must never hold the last reference."""

import gc
import subprocess
import sys
import weakref

import numpy as np
from coreml_files import mb, save_program
from stand_in_mac import Mac

import normfold


def test_an_input_outlives_its_session_until_core_ml_has_given_it_back(monkeypatch, tmp_path):
    mac, x = Mac(monkeypatch, tmp_path), np.ones((1, 3), np.float32)
    mac.answer = lambda x: {"y": x + 1}
    path = save_program(tmp_path / "m.mlpackage", lambda x: mb.relu(x=x, name="y"), {"x": x})
    normfold.load(path).run({"x": x})
    first = weakref.ref(mac.given[0]["x"])
    normfold.load(path).run({"x": x})  # Core ML still holds the first input.

    mac.given.clear()
    gc.collect()
    assert first() is not None

    normfold.load(path).run({"x": x})
    assert first() is None


def test_an_input_outlives_the_interpreter():
    code = """if True:
        import os, numpy as np
        from normfold.runtime.engines.coreml.lending import lent

        class Watched(np.ndarray):
            def __del__(self, write=os.write):
                write(1, b"freed")

        with lent([np.ones(3).view(Watched)]):
            pass
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stdout == b""
