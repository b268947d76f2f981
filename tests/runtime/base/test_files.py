import pytest

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import staged


def package(path, text):
    path.mkdir()
    (path / "Manifest.json").write_text(text)
    (path / text).touch()


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_package_is_replaced_whole(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr("normfold.runtime.base.files._exchange", lambda *_: False)
    package(tmp_path / "m.mlpackage", "old")
    with staged(tmp_path / "m.mlpackage") as draft:
        package(draft, "new")
    assert {p.name for p in tmp_path.rglob("*")} == {"m.mlpackage", "Manifest.json", "new"}


def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(NormfoldError, match="No space"), staged(tmp_path / "m.onnx") as draft:
        draft.write_text("half")
        raise OSError(28, "No space left on device")
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_a_folder_that_is_no_package_is_never_replaced(tmp_path):
    (tmp_path / "m.mlpackage").mkdir()
    (tmp_path / "m.mlpackage" / "thesis.tex").touch()
    with pytest.raises(NormfoldError, match="other things"), staged(tmp_path / "m.mlpackage"):
        pass
