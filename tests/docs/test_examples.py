"""Every `normfold` command and Python example in the manual runs, page by page, in order."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:uv run )?normfold (.*)$", re.MULTILINE)


def examples(page):
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            yield code
        else:
            lines = COMMAND.findall(code.replace("\\\n", " "))
            yield from (shlex.split(line, comments=True) for line in lines)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    rng = np.random.default_rng(0)
    image = rng.random((96, 1, 7, 7), np.float32).repeat(4, axis=2).repeat(4, axis=3)
    np.savez(tmp_path / "samples.npz", image=image, label=rng.integers(0, 10, 96))
    (tmp_path / "classes.txt").write_text("".join(f"garment {n}\n" for n in range(10)))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_examples_run(page, workspace, cli):
    names = {}
    for example in examples(page):
        if isinstance(example, str):
            if "import torch" in example:
                pytest.importorskip("torch")
            exec(example, names)
        else:
            result = cli(*example)
            assert result.exit_code == 0, (example, result.stdout, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)
