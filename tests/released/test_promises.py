"""A program that follows the released manual keeps working."""

import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from manual import examples, run_examples
from release_record import flags, key_paths, public_names
from tools import missing

import normfold

ROOT = Path(__file__).parents[2]
PROMISED = json.loads(Path(__file__).with_name("files").joinpath("promised.json").read_text())


@pytest.mark.parametrize("line", PROMISED["json"])
def test_json_keeps_its_keys(stored, cli, line):
    assert set(PROMISED["json"][line]) <= key_paths(cli(*line.split(), "--json").json)


@pytest.mark.parametrize("name", PROMISED["names"])
def test_public_names_keep_their_parameters_and_members(name):
    then, now = PROMISED["names"][name], public_names()[name]
    assert now["positional"][: len(then["positional"])] == then["positional"]
    assert set(then["keywords"]) <= set(now["keywords"])
    assert set(then["members"]) <= set(now["members"])


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_commands_keep_their_flags(command):
    assert set(PROMISED["flags"][command]) <= set(flags()[command])


@pytest.mark.parametrize("page", [p for p, text in PROMISED["examples"].items() if examples(text)])
def test_the_released_examples_run(page, tmp_path, cli):
    run_examples(PROMISED["examples"][page], tmp_path, cli)


def test_public_objects_survive_pickling(stored):
    def copy(item):
        return pickle.loads(pickle.dumps(item))

    report = normfold.convert("classifier.onnx", "o.onnx")
    values = [
        report,
        normfold.verify("classifier.onnx", "o.onnx"),
        normfold.adapt("classifier.onnx", "a.onnx", inputs="samples.npz", check=False),
        normfold.CoreMLOptions(
            {"x": normfold.ImageInput()}, ["a", "b"], ranges={"x": [normfold.SizeRange(1, 4)]}
        ),
        normfold.ImageOptions(resize=8, mean=(0.5,)),
        normfold.Neuron("relu", a=0.1),
        normfold.SGD(momentum=0.5),
        normfold.Adam(),
    ]
    assert list(map(repr, copy(values))) == list(map(repr, values))
    assert str(copy(normfold.NormfoldError("cause"))) == "cause"
    assert repr(copy(normfold.ParityError("cause", report)).report) == repr(report)

    layer, known = normfold.BatchNorm.load("layer.safetensors"), np.load("layer.npz")
    np.testing.assert_allclose(copy(layer)(known["x"]), known["y"], atol=1e-6)
    np.testing.assert_array_equal(copy(layer.weights).gamma, layer.weights.gamma)
    _, state = layer.forward(known["x"], training=True)
    gradients = layer.backward(known["dy"], state)
    np.testing.assert_array_equal(copy(gradients).x, gradients.x)
    np.testing.assert_array_equal(copy(state.statistics).mean, state.statistics.mean)


def test_a_built_wheel_does_the_main_job_outside_the_checkout(tmp_path, fashion):
    if (uv := shutil.which("uv")) is None:
        missing("needs uv, to build the wheel")
    source, site = tmp_path / "source", tmp_path / "site"
    folders = ("api", "cli", "converter", "runtime")
    for folder in folders:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*cache*"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    files = {p.relative_to(source).as_posix() for p in source.glob("*/**/*") if p.is_file()}
    subprocess.run([uv, "build", "-q", "--wheel", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"normfold/{name.removeprefix('api/')}" for name in files} <= {*wheel.namelist()}
        wheel.extractall(site)

    program = (
        f"import sys; sys.path.insert(0, {str(site)!r}); from importlib import metadata; "
        "[script] = metadata.distribution('normfold').entry_points; start = script.load(); "
        "assert start.__code__.co_filename.startswith(sys.path[0]); start()"
    )
    for words in (
        ["convert", fashion, "-o", "m.mlpackage"],
        ["verify", fashion, "m.mlpackage", "--report", "page.html"],
    ):
        subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, check=True)
    assert "6 of 6 norms folded" in (tmp_path / "page.html").read_text("utf-8")
