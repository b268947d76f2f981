"""The recording script, with emulation behind the stand-in. This says nothing about a device."""

import importlib
import json
import os
from pathlib import Path

import mac_cases
import numpy as np
import pytest
from PIL import Image
from stand_in_mac import Mac, program_plan

import normfold
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.formats.coreml.read import read_coreml
from normfold.runtime.graph.interface import class_names, output_specs

BENCHMARKS = Path(__file__).parents[4] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("mac_record")


def record(script, folder, *names, gain=1):
    """The exit code and results, on a Mac with no Neural Engine and a plan that shuns the GPU."""

    def answer(**feeds):
        model = read_coreml(Path(mac.compiled[-1]))
        for name, x in feeds.items():
            if isinstance(x, Image.Image):
                feeds[name] = np.moveaxis(np.array(x, np.float32), -1, 0)[None]
        (spec,), (y,) = output_specs(model), exact_runner(model, rounding=True)(feeds).values()
        by_class = dict(zip(class_names(model) or [], y.ravel(), strict=False))
        return {spec.alias or spec.name: gain * y, "classLabel_probs": by_class}

    with pytest.MonkeyPatch.context() as patch:
        mac = Mac(patch, folder)
        mac.answer, mac.devices = answer, ["cpu", "gpu"]
        mac.structure = program_plan(("y", "relu", "cpu gpu"))
        code = script.main([str(folder / "out"), "--only", *names], lambda f, *given: f(*given))
    return code, json.loads((folder / "out" / "results.json").read_text())["results"]


@pytest.mark.parametrize(("name", "runs"), [("image_classifier", 1), ("ranged_sizes", 3)])
def test_recordings_replay_without_the_mac(script, tmp_path, name, runs):
    code, results = record(script, tmp_path, name)

    assert code == 0, results
    assert [row["result"] for row in results] == ["passed", "skipped", "skipped", "passed"]
    folder = tmp_path / "out" / name
    for number in range(runs):
        files = {
            "inputs": folder / f"inputs-{number}.npz",
            "expected": folder / f"cpu-{number}.npz",
        }
        parity = normfold.verify(folder / "model.mlpackage", **files)
        assert parity.passed and parity.emulated


def test_a_wrong_device_fails_and_so_does_its_recording(script, tmp_path):
    code, results = record(script, tmp_path, "two_to_the_power", gain=1.1)

    assert code == 1 and results[0]["result"] == "failed"
    folder = tmp_path / "out" / "two_to_the_power"
    files = {"inputs": folder / "inputs-0.npz", "expected": folder / "cpu-0.npz"}
    assert not normfold.verify(folder / "model.mlpackage", **files).passed


def test_a_crash_costs_one_result(script):
    assert script.isolated(os._exit, 11) == ("failed", "it died with code 11")


def test_the_zoo_joins_the_cases(tmp_path):
    (tmp_path / "resnet18.onnx").touch()
    np.savez(tmp_path / "resnet18.npz", x=np.ones(1))
    *own, last = mac_cases.cases(tmp_path)
    assert (last.name, last.provider) == ("resnet18", True)
    assert len({case.name for case in own}) == len(own)
