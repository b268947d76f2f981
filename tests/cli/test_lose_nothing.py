"""No command removes, replaces or exposes what it was not asked to."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import oracle, residual_net, save_text

import normfold
from normfold.runtime.formats.coreml.package import read_spec

X = np.random.default_rng(0).standard_normal((40, 4, 10, 10), np.float32)
PROGRAM = [sys.executable, "-c", "import normfold.cli.main as m; m.start()"]
TUNING = {"adapt": [], "train": ["--labels", "label", "--epochs", 1]}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    residual_net("m.onnx", batch="n")
    np.savez("s.npz", x=X, label=np.arange(40) % 5)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def save_with_external_data(path, location):
    model = onnx.load("m.onnx")
    model.producer_name = "normfold"
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


@pytest.mark.parametrize("command", ["convert", *TUNING])
def test_the_sources_external_weights_outlive_the_output_that_owned_them(cli, command):
    save_with_external_data("model.onnx", "model.onnx.data")
    shutil.copy("model.onnx", "backup.bak")
    flags = TUNING.get(command, [])
    assert (
        cli(command, "backup.bak", "--inputs", "s.npz", "-o", "model.onnx", *flags).exit_code == 0
    )
    np.testing.assert_array_equal(*(oracle(p, {"x": X})["y"] for p in ("backup.bak", "m.onnx")))


def test_weights_that_a_copy_of_the_output_needs_are_kept():
    save_with_external_data("model.onnx", "model.onnx.data")
    shutil.copy("model.onnx", "backup.onnx")
    normfold.convert("m.onnx", "model.onnx", check=False)
    assert Path("model.onnx.data").exists()


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx --inputs d -o d/deep/a.npz",
        "run m.onnx --inputs linked -o d/deep/a.npz",
        "run external.onnx --inputs s.npz -o weights.npz",
        "run p.mlpackage --inputs s.npz -o p.mlpackage/Data/o.npz",
        "verify m.onnx p.mlpackage --report p.mlpackage/Data/o.html",
        "convert p.mlpackage -o p.mlpackage/inner.onnx",
        "convert p.mlpackage/Data/com.apple.CoreML/model.mlmodel -o p.mlpackage",
        "convert m.onnx -o p.mlpackage -o p.mlpackage/inner.onnx",
        "train m.onnx --inputs d --labels label -o o.onnx --checkpoint d/deep/a.npz",
    ],
)
def test_nothing_that_is_read_is_written_over(cli, line):
    Path("d/deep").mkdir(parents=True)
    shutil.copy("s.npz", "d/deep/a.npz")
    Path("linked").symlink_to("d")
    save_with_external_data("external.onnx", "weights.npz")
    normfold.convert("m.onnx", "p.mlpackage", check=False)
    before = contents()
    assert cli(*line.split()).exit_code == 2
    assert contents() == before


def test_an_output_may_lie_beside_the_samples(cli):
    for _ in range(2):
        assert cli("convert", "m.onnx", "--inputs", ".", "-o", "o.onnx").exit_code == 0


@pytest.mark.parametrize("name", ["o.mlpackage", "O.MLPACKAGE"])
def test_replacing_a_package_keeps_the_users_files_in_it(cli, name):
    normfold.convert("m.onnx", name, check=False)
    own = {Path(name, "labels.txt"): "a\nb\nc\nd\ne\n", Path(name, "Data/notes/why.md"): "so"}
    for path, text in own.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    stale = Path(name, "Data/com.apple.CoreML/weights/weight2.bin")
    stale.touch()
    assert cli("convert", "m.onnx", "-o", name, "--classes", f"{name}/labels.txt").exit_code == 0
    assert {path: path.read_text() for path in own} == own
    assert normfold.load(name).classes == list("abcde")
    assert not stale.exists()


def test_a_replaced_output_keeps_its_permissions(monkeypatch):
    monkeypatch.setattr("normfold.converter.targets.onnx.write.INLINE_BYTES", 0)
    Path("o.onnx").touch(0o600)
    Path("o.mlpackage").mkdir(0o700)
    normfold.convert("m.onnx", "o.onnx", "o.mlpackage", check=False)
    modes = {path.name: path.stat().st_mode & 0o777 for path in Path().glob("o.*")}
    assert modes == {"o.onnx": 0o600, "o.onnx.data": 0o600, "o.mlpackage": 0o700}


@pytest.mark.parametrize("command", TUNING)
def test_tuning_writes_all_of_its_outputs_or_none(cli, monkeypatch, command):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("normfold.runtime.formats.coreml.package.write_spec", full)
    Path("o.onnx").write_text("earlier")
    outputs = ("-o", "o.onnx", "-o", "o.mlpackage")
    result = cli(command, "m.onnx", "--inputs", "s.npz", *outputs, *TUNING[command])
    assert result.exit_code == 2 and "No space" in result.stderr
    assert Path("o.onnx").read_text() == "earlier" and not Path("o.mlpackage").exists()


@pytest.mark.parametrize("command", ["convert", *TUNING])
@pytest.mark.parametrize(
    "flags",
    [
        "--minimum-os iOS15 --range 1..2..9,4,10,10",
        "--minimum-os iOS18 --enumerate 4,4,10,10 --enumerate [1X4X10X10]",
    ],
)
def test_a_package_keeps_its_minimum_os_and_flexible_shapes(cli, command, flags):
    cli("convert", "m.onnx", "-o", "a.mlpackage", "--keep-norms", "--no-check", *flags.split())
    words = ("--inputs", "s.npz", "-o", "b.mlpackage", *TUNING.get(command, []))
    assert cli(command, "a.mlpackage", *words).exit_code == 0
    a, b = (read_spec(Path(f"{name}.mlpackage")) for name in "ab")
    assert a.specificationVersion == b.specificationVersion != 7
    assert a.description.input == b.description.input


def test_tuning_takes_the_output_flags_of_convert(cli):
    Path("c.txt").write_text("a\nb\nc\nd\ne\n")
    flags = "--inputs s.npz -o o.mlpackage --classes c.txt --minimum-os iOS17"
    assert cli("adapt", "m.onnx", *flags.split()).exit_code == 0
    spec = read_spec(Path("o.mlpackage"))
    assert (spec.specificationVersion, bool(spec.description.predictedFeatureName)) == (8, True)


@pytest.mark.parametrize("name", ["o.onnx", "o.mlpackage"])
def test_exporters_stack_traces_are_not_shipped(name):
    model, trace = onnx.load("m.onnx"), 'File "/home/someone/net.py", line 7'
    for item in (model, model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        item.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    for node in model.graph.node:
        node.doc_string = trace
    model.metadata_props.add(key="license", value="free to all")
    onnx.save(model, "traced.bin.onnx")
    normfold.convert("traced.bin.onnx", name, keep_norms=True)
    saved = b"".join(data for path, data in contents().items() if path.parts[0] == name)
    assert b"someone" not in saved and b"free to all" in saved


def test_run_saves_the_same_whatever_the_batches(cli):
    text = """(float[2,3] x) => (float[2,3] y, int64 total, bool[2,3] big) <float k = {0}> {
        y = Relu(x)  total = Size(x)  big = Greater(x, k) }"""
    x = X.ravel()[:21].reshape(7, 3)
    np.save("x.npy", x)
    result = cli("run", save_text("r.onnx", text), "--inputs", "x.npy", "-o", "o.npz", "--json")
    saved = np.load("o.npz")
    np.testing.assert_array_equal(saved["y"], np.maximum(x, 0))
    np.testing.assert_array_equal(saved["big"], x > 0)
    np.testing.assert_array_equal(saved["total"], [6] * 4)
    assert [row["classes"][0]["index"] for row in result.json["top"]] == list(saved["y"].argmax(1))


def peak_memory(*words):
    job = subprocess.Popen([*PROGRAM, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    job.returncode = status
    assert status == 0
    return usage.ru_maxrss


def test_run_does_not_hold_its_outputs():
    text = """(float[n,1,64,64] x) => (float[n,64,64,64] y) <int64[4] k = {1,64,1,1}> {
        y = Tile(x, k) }"""
    save_text("wide.onnx", text)
    peaks = []
    for count in (20, 200):  # A mebibyte of output each.
        np.save("x.npy", np.ones((count, 1, 64, 64), np.float32))
        peaks.append(peak_memory("run", "wide.onnx", "--inputs", "x.npy", "-o", "o.npz"))
    assert peaks[1] < 1.2 * peaks[0]


def test_sigterm_cleans_up_as_ctrl_c_does():
    waiting = (
        "import time, normfold.converter.jobs.run as r; r._summary = lambda *_: time.sleep(60)"
    )
    program = [*PROGRAM[:2], f"{waiting}; {PROGRAM[2]}"]
    before = contents()
    job = subprocess.Popen([*program, "run", "m.onnx", "--inputs", "s.npz", "-o", "o.npz"])
    while not list(Path().glob(".normfold-*")):
        assert job.poll() is None
        time.sleep(0.05)
    time.sleep(0.2)
    job.terminate()
    assert job.wait() == 128 + signal.SIGTERM
    assert contents() == before and not list(Path().glob(".normfold-*"))


def test_names_outside_the_consoles_code_page_are_escaped():
    Path("c.txt").write_text("猫\n犬\n鳥\n魚\n馬\n", "utf-8")
    words = ["run", "m.onnx", "--inputs", "s.npz", "--classes", "c.txt", "--top", "5"]
    console = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert rb"\u732b" in subprocess.check_output([*PROGRAM, *words], env=console)


def test_epochs_are_counted_in_english(cli):
    words = ("--inputs", "s.npz", "--labels", "label", "-o", "o.onnx", "--no-check")
    assert "for 3 epochs" in cli("train", "m.onnx", *words).stdout
