import subprocess
import sys

from normfold.runtime.formats.coreml import apple


def run_python(code, cwd=None):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


def test_reading_does_not_import_coremltools(tmp_path):
    from coreml_files import mb, save_program

    path = save_program(tmp_path / "m.mlpackage", lambda x: mb.relu(x=x), {"x": (2,)})
    run_python(f"""
import sys, pathlib
from normfold.runtime.formats.coreml.read import read_coreml
assert len(read_coreml(pathlib.Path({str(path)!r})).graph) == 1
assert "coremltools" not in sys.modules
""")


def test_messages_are_the_classes_that_coremltools_uses():
    assert apple.proto().Model_pb2.Model is apple.coremltools().proto.Model_pb2.Model


def test_import_is_silent_and_skips_frameworks_without_breaking_them(tmp_path):
    (tmp_path / "xgboost.py").write_text("__version__ = '1.0.0'\n")
    done = run_python(
        """
import logging, sys
from normfold.runtime.formats.coreml import apple
apple.skip_frameworks()
assert not apple.coremltools()._deps._HAS_XGBOOST
assert "torch" not in sys.modules and "xgboost" not in sys.modules
import xgboost
assert logging.getLogger("coremltools").level == logging.NOTSET
""",
        cwd=tmp_path,
    )
    assert done.stdout + done.stderr == ""
