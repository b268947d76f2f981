from pathlib import Path

import pytest

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import staged, staged_together


def package(path, text):
    path.mkdir()
    (path / "Manifest.json").write_text(text)
    (path / text).touch()


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_package_is_replaced_whole(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr("normfold.runtime.base.files._exchange", lambda *_: False)
    package(tmp_path / "m.mlpackage", "old")
    with staged_together([tmp_path / "m.mlpackage"], [tmp_path / "m.mlpackage/old"]) as [draft]:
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


@pytest.mark.parametrize("can_swap", [True, False])
def test_outputs_already_in_place_go_back_if_the_last_cannot_follow(
    tmp_path, monkeypatch, can_swap
):
    if not can_swap:
        monkeypatch.setattr("normfold.runtime.base.files._exchange", lambda *_: False)
    paths = [tmp_path / name for name in ("m.mlpackage", "a.onnx", "new.onnx", "last.onnx")]
    package(paths[0], "old")
    paths[1].write_text("old")

    def locked(draft, path):
        raise OSError(13, "Permission denied")

    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(NormfoldError, match=r"last\.onnx"), staged_together(paths) as drafts:
        package(drafts[0], "new")
        for draft in (*drafts[1:], drafts[1].with_suffix(".data")):
            draft.write_text("new")
    left = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {"Manifest.json": "old", "old": "", "a.onnx": "old"}
