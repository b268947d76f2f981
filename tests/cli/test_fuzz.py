"""Seeded damage to each kind of file. A command may succeed or refuse, but never crash.

Set NORMFOLD_FUZZ_ROUNDS for a longer run.
"""

import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest
from input_files import write_input_files

ROUNDS = int(os.environ.get("NORMFOLD_FUZZ_ROUNDS", "40"))
PACKAGE = "net.mlpackage/Data/com.apple.CoreML"
TOKENS = [
    b"\0",
    b"\xff" * 4,
    b"\xff" * 9 + b"\1",
    b"-1",
    b"9" * 12,
    b'"',
    b"\n",
    b",",
    b"[",
    b"../",
]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        # Structure lies mostly at the two ends of a file, and numbers in between.
        at = int(rng.betavariate(0.5, 0.5) * len(data)) % max(len(data), 1)
        token = rng.choice(TOKENS)
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.choice([1, 8, len(data)])]
            case 1:
                data[at:at] = token
            case 2:
                data[at : at + len(token)] = token
            case _ if data:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def damage_member(path, member, rng):
    """Inside an archive, with a right checksum, so that the damage reaches our own parser."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = damaged(members[member], rng)
    with zipfile.ZipFile(
        path, "w", rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    ) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    write_input_files(folder := tmp_path_factory.mktemp("sound"))
    return folder


@pytest.mark.parametrize(
    ("target", "command"),
    [
        ("net.onnx", "convert net.onnx -o out.onnx"),
        ("split.onnx", "inspect split.onnx"),
        ("net.mlpackage/Manifest.json", "run net.mlpackage --inputs photo.png"),
        (f"{PACKAGE}/model.mlmodel", "run net.mlpackage --inputs photo.png"),
        (f"{PACKAGE}/weights/weight.bin", "run net.mlpackage --inputs photo.png"),
        ("samples.npy", "run net.onnx --inputs samples.npy"),
        ("samples.npz", "run net.onnx --inputs samples.npz"),
        ("samples.npz:x.npy", "run net.onnx --inputs samples.npz"),
        ("photo.png", "run net.onnx --inputs photo.png"),
        ("photo.jpg", "run net.onnx --inputs photo.jpg"),
        ("classes.csv", "run net.onnx --inputs samples.npy --classes classes.csv"),
        ("classes.json", "run net.onnx --inputs samples.npy --classes classes.json"),
        ("weights.safetensors", "convert net.onnx --weights weights.safetensors -o out.onnx"),
        ("weights.npz:bn.running_var.npy", "convert weights.npz --layer bn --shape 1,4 -o o.onnx"),
        ("weights.keras:config.json", "inspect weights.keras"),
    ],
)
def test_damage_is_refused_or_harmless(cli, sound_files, tmp_path, monkeypatch, target, command):
    monkeypatch.chdir(shutil.copytree(sound_files, tmp_path / "work"))
    file, _, member = target.partition(":")
    sound, refusals = Path(file).read_bytes(), 0
    assert cli(*command.split()).exit_code == 0

    for seed in range(ROUNDS):
        rng = random.Random(f"{target} {seed}")
        Path(file).write_bytes(sound if member else damaged(sound, rng))
        if member:
            damage_member(file, member, rng)
        result = cli(*command.split())  # An unexpected exception fails the test here.
        if result.exit_code == 2:
            assert result.stderr.startswith("Error: "), f"seed {seed}: {result.stderr}"
            refusals += 1

    assert refusals
