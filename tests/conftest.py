import importlib.metadata
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner
from tools import missing

from normfold.cli.main import main

ROOT = Path(__file__).parent.parent


@dataclass
class Outcome:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli():
    """Run the command line in this process. A bug of ours surfaces as its exception."""

    def run(*arguments):
        words = ["--debug", *map(str, arguments)]
        result = CliRunner().invoke(main, words, catch_exceptions=False, prog_name="normfold")
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture(scope="session")
def fashion():
    return ROOT / "fixtures" / "fashion.onnx"


@pytest.fixture(scope="session")
def shared_models():
    folder = ROOT.parent / "shared" / "cases" / "models"
    if not folder.is_dir():
        pytest.skip("other people's models are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def paddle_models():
    """Paths of the PaddleOCR models, under the keys det, rec and cls."""
    try:
        files = importlib.metadata.files("rapidocr-onnxruntime")
    except importlib.metadata.PackageNotFoundError:
        missing("needs `uv pip install --no-deps rapidocr-onnxruntime==1.4.4`")
    return {f.name.split("_")[-2]: Path(f.locate()) for f in files if f.suffix == ".onnx"}
