import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from coreml_files import ct, emulate, mb, noise, save_program

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import package
from normfold.runtime.formats.coreml.read import read_coreml

WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("package") / "m.mlpackage"
    return save_program(path, lambda x: mb.add(x=x, y=noise(20)), {"x": (20,)})


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "m.mlpackage")


def test_apple_opens_a_package_that_we_lay_out(original, tmp_path):
    ours = tmp_path / "ours.mlpackage"
    shutil.copy(original / WEIGHTS, package.create_package(ours))
    package.write_spec(ours, package.read_spec(original))

    opened = ct.models.MLModel(str(ours), skip_model_load=True)

    assert opened.get_spec() == package.read_spec(original)
    assert Path(opened.weights_dir, "weight.bin").read_bytes() == (original / WEIGHTS).read_bytes()


def test_a_model_converts_and_runs_without_apples_libraries(tmp_path):
    source = Path(__file__).parents[4] / "fixtures/fashion.onnx"
    code = f"""
import sys
for name in ("libmilstoragepython", "libmodelpackage", "libcoremlpython"):
    sys.modules["coremltools." + name] = None
import normfold
from normfold.runtime.formats.coreml import apple
apple.skip_frameworks()
normfold.convert({str(source)!r}, "m.mlpackage", precision="fp32")
assert normfold.verify({str(source)!r}, "m.mlpackage").passed
from coremltools.converters.mil.backend.mil.load import BlobWriter
assert BlobWriter is None
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_model_file_inside_a_package_reads_too(path):
    (y,) = emulate(package.spec_file(path), {"x": np.zeros(20, np.float32)})
    np.testing.assert_array_equal(y, noise(20))


@pytest.mark.parametrize("absolute", [False, True])
def test_a_manifest_may_not_point_outside(path, absolute):
    outside = shutil.copy(package.spec_file(path), path.parent / "outside.mlmodel")
    manifest = json.loads((path / "Manifest.json").read_text())
    entry = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]
    entry["path"] = str(outside) if absolute else "../../outside.mlmodel"
    (path / "Manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(NormfoldError, match="leads outside"):
        read_coreml(path)


def test_a_weight_reference_may_not_point_outside(path):
    shutil.copy(path / WEIGHTS, path.parent / "outside.bin")
    spec = package.read_spec(path)
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    place = block.operations[0].attributes["val"].blobFileValue
    place.fileName = "@model_path/../../../outside.bin"
    package.write_spec(path, spec)
    with pytest.raises(NormfoldError, match="leads outside"):
        read_coreml(path)


@pytest.mark.parametrize("part", [WEIGHTS, "Manifest.json", "Data"])
def test_a_link_may_not_point_outside(path, part):
    (path / part).symlink_to(shutil.move(path / part, path.parent / "outside"))
    with pytest.raises(NormfoldError, match="leads outside"):
        read_coreml(path)


def test_the_package_itself_may_be_a_link(path):
    (path.parent / "link.mlpackage").symlink_to(path)
    assert len(read_coreml(path.parent / "link.mlpackage").graph) == 1


@pytest.mark.parametrize(
    ("part", "content", "message"),
    [
        ("Manifest.json", None, "'Manifest.json' is missing"),
        ("Manifest.json", b"[1, 2", "truncated or damaged"),
        ("Manifest.json", b'{"fileFormatVersion": "2.0"}', "version 2.0"),
        ("Data/com.apple.CoreML/model.mlmodel", b"\xff" * 50, "truncated or damaged"),
        (WEIGHTS, None, "weight.bin' is missing"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_missing_and_junk_parts_are_named(path, part, content, message):
    (path / part).unlink()
    if content is not None:
        (path / part).write_bytes(content)
    with pytest.raises(NormfoldError, match=message):
        read_coreml(path)


def test_a_compiled_model_is_refused(path):
    with pytest.raises(NormfoldError, match="compiled model"):
        read_coreml(path.rename(path.with_suffix(".mlmodelc")))
