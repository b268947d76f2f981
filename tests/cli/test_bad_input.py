"""Bad input through every command: exit 2, one line with the file and the cause, nothing lost."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from input_files import write_input_files
from tools import need

resource = need("resource")  # limits on file size stand in for a full disk

MODEL_COMMANDS = [
    "convert {} -o out.onnx",
    "convert {} -o out.mlpackage",
    "run {} --inputs samples.npz -o out.npz",
    "verify {} net.onnx",
    "verify net.onnx {}",
    "inspect {}",
    "evaluate net.onnx {} --inputs samples.npz --labels label",
    "bench {} --runs 1",
    "adapt {} --inputs samples.npz -o out.onnx",
    "train {} --inputs samples.npz --labels label -o out.onnx",
]
SAMPLE_COMMANDS = [
    "convert net.onnx --inputs {} -o out.onnx",
    "run net.onnx --inputs {} -o out.npz",
    "verify net.onnx net.onnx --inputs {}",
    "evaluate net.onnx --inputs {}",
    "bench net.onnx --inputs {} --runs 1",
    "adapt net.onnx --inputs {} -o out.onnx",
]
CHECKPOINT_COMMANDS = [
    "inspect {}",
    "convert {} --layer bn --shape 1,64 -o out.onnx",
    "convert net.onnx --weights {} -o out.onnx",
]
SPEC = "net.mlpackage/Data/com.apple.CoreML/model.mlmodel"
BLOB = "net.mlpackage/Data/com.apple.CoreML/weights/weight.bin"
COMMANDS_BY_FILE = {
    "bad.onnx": ("net.onnx", MODEL_COMMANDS),
    "bad.mlmodel": (SPEC, MODEL_COMMANDS),
    "bad.npy": ("samples.npy", SAMPLE_COMMANDS),
    "bad.png": ("photo.png", SAMPLE_COMMANDS),
    "bad.npz": (
        "samples.npz",
        [
            *SAMPLE_COMMANDS,
            *CHECKPOINT_COMMANDS,
            "train net.onnx --inputs {} --labels label -o out.onnx",
            "verify net.onnx --inputs samples.npz --expected {}",
        ],
    ),
    "bad.safetensors": ("weights.safetensors", CHECKPOINT_COMMANDS),
    "bad.h5": ("weights.h5", CHECKPOINT_COMMANDS),
    "bad.keras": ("weights.keras", CHECKPOINT_COMMANDS),
    "bad.pth": ("weights.keras", CHECKPOINT_COMMANDS),  # Any zip will do for a truncated one.
    "bad.pt2": ("weights.keras", ["convert {} --trust -o out.onnx", "inspect {} --trust"]),
}
STAND_INS = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "web page": b"\n\n<!DOCTYPE html>\n<html lang=en><title>net.onnx at main</title></html>",
}


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    write_input_files(folder := tmp_path_factory.mktemp("sound"), channels=64)
    shutil.copy(folder / "net.onnx", folder / "out.onnx")
    shutil.copy(folder / "samples.npz", folder / "out.npz")
    shutil.copytree(folder / "net.mlpackage", folder / "out.mlpackage")
    return folder


@pytest.fixture(autouse=True)
def folder(sound_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sound_files, tmp_path / "work"))


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def refused(cli):
    def check(commands, file, cause):
        before = contents()
        for command in commands:
            result = cli(*command.format(file).split())
            message = f"{command}: {result.stderr}"
            assert result.exit_code == 2 and len(result.stderr.splitlines()) == 1, message
            assert file in result.stderr and cause in result.stderr, message
            assert contents() == before, command

    return check


@pytest.mark.parametrize("file", COMMANDS_BY_FILE)
def test_a_missing_file(refused, file):
    refused(COMMANDS_BY_FILE[file][1], file, "does not exist")


@pytest.mark.parametrize("cause", STAND_INS)
@pytest.mark.parametrize("file", COMMANDS_BY_FILE)
def test_what_a_failed_download_leaves(refused, file, cause):
    Path(file).write_bytes(STAND_INS[cause])
    refused(COMMANDS_BY_FILE[file][1], file, cause)


@pytest.mark.parametrize("cause", STAND_INS)
def test_a_failed_download_of_class_names(refused, cause):
    Path("bad.txt").write_bytes(STAND_INS[cause])
    commands = ["run net.onnx --inputs photo.png", "convert net.onnx -o out.mlpackage"]
    refused([f"{command} --classes {{}}" for command in commands], "bad.txt", cause)


@pytest.mark.parametrize("file", COMMANDS_BY_FILE)
def test_a_truncated_file(refused, file):
    sound, commands = COMMANDS_BY_FILE[file]
    data = Path(sound).read_bytes()
    Path(file).write_bytes(data[: len(data) * 2 // 3])
    refused(commands, file, "truncated")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("bad.onnx", "weights.h5", "an HDF5 file"),
        ("bad.onnx", "weights.safetensors", ".safetensors"),
        ("bad.onnx", "photo.jpg", "an image"),
        ("bad.onnx", SPEC, "a Core ML"),
        ("bad.mlmodel", "net.onnx", "an ONNX model"),
        ("bad.npy", "classes.csv", "plain text"),
        ("bad.npz", "photo.png", "an image"),
        ("bad.png", "samples.npy", "a NumPy array"),
        ("bad.safetensors", "samples.npz", "a zip archive"),
        ("bad.h5", "net.onnx", "an ONNX model"),
        ("bad.keras", "samples.npz", "not a Keras model"),
        ("bad.pth", "weights.safetensors", ".safetensors"),
        ("bad.pth", "samples.npz", "not a PyTorch checkpoint"),
        ("bad.pt2", "samples.npz", "not a torch.export program"),
    ],
)
def test_a_mislabelled_file(refused, file, content, cause):
    shutil.copy(content, file)
    refused(COMMANDS_BY_FILE[file][1], file, cause)


@pytest.mark.parametrize("file", ["weights.safetensors", "weights.keras"])
def test_a_checkpoint_where_a_model_is_needed(refused, file):
    refused([command for command in MODEL_COMMANDS if "inspect" not in command], file, "no graph")


@pytest.mark.parametrize(("model", "data"), [("split.onnx", "split.data"), ("net.mlpackage", BLOB)])
def test_weights_kept_in_another_file(refused, model, data):
    os.truncate(data, 3000)
    refused(MODEL_COMMANDS, model, "truncated")
    Path(data).write_bytes(STAND_INS["Git LFS pointer"])
    refused([command.format(model) for command in MODEL_COMMANDS], Path(data).name, "Git LFS")
    Path(data).unlink()
    refused(MODEL_COMMANDS, model, "missing")


def test_external_data_outside_the_folder(refused):
    model = onnx.load("split.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../split.data"
    Path("split.onnx").write_bytes(model.SerializeToString())
    shutil.copy("split.data", "..")

    refused(MODEL_COMMANDS, "split.onnx", "outside its folder")


def test_package_paths_outside_the_package(refused):
    Path(BLOB).rename("weight.bin")
    Path(BLOB).symlink_to(Path("weight.bin").resolve())
    refused(MODEL_COMMANDS, "net.mlpackage", "outside")

    manifest = json.loads(Path("net.mlpackage/Manifest.json").read_text())
    manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"] = "../../model.mlmodel"
    Path("net.mlpackage/Manifest.json").write_text(json.dumps(manifest))
    shutil.copy(SPEC, ".")
    refused(MODEL_COMMANDS, "net.mlpackage", "outside")


def test_a_model_beyond_the_limits(refused):
    model = onnx.load("net.onnx")
    model.graph.initializer[0].dims[0] = 2**40
    onnx.save(model, "bad.onnx")

    refused(MODEL_COMMANDS, "bad.onnx", "beyond the limit")


def test_a_shape_beyond_the_limits(refused):
    commands = ["convert {} -o out.onnx", "verify {} {}", "inspect {}", "bench {}"]
    shaped = [f"{c.replace('{}', 'net.onnx')} --shape 9999999999,3,4,4" for c in commands]
    refused(shaped, "", "beyond the limit")


WRITERS = [
    "convert {model} -o {out}",
    "adapt {model} --inputs samples.npz -o {out}",
    "train {model} --inputs samples.npz --labels label --epochs 1 -o {out}",
]


@pytest.mark.parametrize(
    ("model", "out"),
    [
        ("net.onnx", "net.onnx"),
        ("net.onnx", "link.onnx"),
        ("net.mlpackage", "net.mlpackage"),
        (SPEC, "net.mlpackage"),
        ("split.onnx", "data.onnx"),
    ],
)
def test_an_output_that_is_the_model_or_its_data(refused, model, out):
    Path("link.onnx").symlink_to("net.onnx")
    Path("split.data").rename("data.onnx")
    split = onnx.load("split.onnx", load_external_data=False)
    for tensor in split.graph.initializer:
        tensor.external_data[0].value = "data.onnx"
    Path("split.onnx").write_bytes(split.SerializeToString())

    refused([command.format(model=model, out=out) for command in WRITERS], out, "input")


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("run net.onnx --inputs {0} -o {0}", "samples.npz"),
        ("verify {0} net.mlpackage --report {0}", "net.onnx"),
        ("verify split.onnx net.onnx --report {0}", "split.data"),
        ("train net.onnx --inputs {0} --labels label --checkpoint {0} -o out.onnx", "samples.npz"),
    ],
)
def test_other_outputs_that_are_inputs(refused, command, file):
    refused([command], file, "")


def test_an_output_in_a_missing_folder(refused):
    commands = [command.format(model="net.onnx", out="{}") for command in WRITERS]
    refused(commands, "nowhere/out.onnx", "does not exist")


@pytest.mark.parametrize(
    ("command", "out"),
    [
        *((writer.format(model="net.onnx", out="{}"), "out.onnx") for writer in WRITERS),
        ("convert net.onnx -o {}", "out.mlpackage"),
        ("run net.onnx --inputs samples.npz -o {}", "out.npz"),
        ("verify net.onnx net.mlpackage --report {}", "out.html"),
    ],
)
def test_a_full_disk(cli, command, out):
    assert cli(*command.format(out).split()).exit_code == 0  # Caches are now written too.
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        result = cli(*command.format(out).split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert result.exit_code == 2 and len(result.stderr.splitlines()) == 1
    assert out in result.stderr and "File too large" in result.stderr
    assert contents() == before


@pytest.mark.parametrize("out", ["out.onnx", "out.mlpackage"])
def test_an_earlier_output_survives_a_kill_in_mid_write(cli, out):
    # The kernel kills the process at the write that takes a file past 3000 bytes.
    script = """if True:
        import resource, signal
        from normfold.cli.main import start
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        start()"""
    before = contents()

    command = [sys.executable, "-B", "-c", script, "convert", "net.onnx", "-o", out]
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}  # Its log would be the first to grow.
    killed = subprocess.run(command, env=quiet, check=False)

    after = contents()
    assert killed.returncode == -signal.SIGXFSZ
    assert any(len(data or b"") == 3000 for path, data in after.items() if path not in before)
    assert {path: after[path] for path in before} == before
    assert cli("convert", "net.onnx", "-o", out).exit_code == 0
