"""What another ONNX converter writes, against its source."""

import pytest
from tools import need

import normfold
from normfold.runtime.formats.coreml import apple


@pytest.mark.parametrize("form", ["mlpackage", "mlmodel"])
def test_a_trained_network_matches_its_source(fashion, tmp_path, form):
    apple.coremltools()
    onnx2coreml = need("onnx2coreml")
    fixed, path = tmp_path / "fixed.onnx", tmp_path / f"m.{form}"
    normfold.convert(fashion, fixed, shape=(1, 1, 28, 28), keep_norms=True, check=False)
    with apple.quiet():
        options = {"compute_precision": "fp32"} if form == "mlpackage" else {}
        onnx2coreml.convert(str(fixed), format=form, **options).save(str(path))

    assert normfold.verify(fashion, path, tolerance=1e-5, device="cpu").passed
