"""`normfold devices`, and whole models on ONNX Runtime's GPU providers."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from layer_devices import lacking, require

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines import gpu_adapter
from normfold.runtime.engines import providers as devices

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has other providers")

# The WebGPU provider refuses Debian's software Vulkan, but takes the one that comes with Chromium.
SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
CUDA = "CUDAExecutionProvider"


@pytest.fixture
def samples(tmp_path):
    np.savez(tmp_path / "x.npz", image=np.random.default_rng(0).random((2, 1, 28, 28), np.float32))
    return tmp_path / "x.npz"


@pytest.fixture
def no_cuda_provider(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])


def listed(cli):
    return {(row["name"], row["use"]): row for row in cli("devices", "--json").json["devices"]}


def assert_logits_are_the_cpus(model, samples, saved):
    (expected,) = ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(
        None, dict(np.load(samples))
    )
    assert np.linalg.norm(np.load(saved)["logits"] - expected) < 1e-4 * np.linalg.norm(expected)


def test_every_use_of_every_device_is_listed_with_a_reason(cli, no_cuda_provider):
    rows, text = listed(cli), cli("devices")

    assert text.exit_code == 0
    assert len(rows) == len(text.stdout.splitlines()) - 1 == 16
    assert all(row["detail"] and row["detail"] in text.stdout for row in rows.values())
    assert all(row["available"] for (name, _), row in rows.items() if name == "cpu")
    assert not any(row["available"] for (name, _), row in rows.items() if name == "ane")
    assert "emulated" in rows["cpu", "Core ML models"]["detail"]
    assert "onnxruntime-gpu" in rows["cuda", "ONNX models"]["detail"]


@pytest.mark.parametrize(("kind", "software"), [("CPU", True), ("DiscreteGPU", False)])
def test_a_software_adapter_is_reported_as_one(cli, kind, software, monkeypatch):
    require("gpu")
    adapter = gpu_adapter.find_adapter()
    monkeypatch.setitem(adapter.info, "adapter_type", kind)

    row = listed(cli)["gpu", "BatchNorm layer"]

    assert row["available"]
    assert adapter.info["device"] in row["detail"]
    assert ("software adapter" in row["detail"]) == software


def test_a_missing_wgpu_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(NormfoldError, match=r"normfold\[gpu\]"):
        gpu_adapter.find_adapter.__wrapped__()


@pytest.mark.parametrize(
    ("device", "advice"),
    [("cuda", "onnxruntime-gpu"), ("gpu", "normfold[gpu]"), ("ane", "needs a Mac")],
)
def test_run_says_what_to_install(
    cli, fashion, samples, device, advice, no_cuda_provider, monkeypatch
):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    saved = samples.with_name("y.npz")

    result = cli("run", fashion, "--inputs", samples, "--device", device, "-o", saved)

    assert result.exit_code == 2
    assert advice in result.stderr
    assert not saved.exists()


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(CUDA in ort.get_available_providers(), reason="the provider may start here")
def test_a_provider_that_does_not_start_is_not_replaced_by_the_cpu(
    cli, fashion, samples, monkeypatch
):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA])
    result = cli("run", fashion, "--inputs", samples, "--device", "cuda")
    assert result.exit_code == 2
    assert "CUDA provider does not start" in result.stderr


def test_a_model_runs_on_the_cuda_provider(cli, fashion, samples):
    if not (row := listed(cli)["cuda", "ONNX models"])["available"]:
        lacking("cuda", row["detail"])
    saved = samples.with_name("y.npz")

    result = cli("run", fashion, "--inputs", samples, "--device", "cuda", "-o", saved, "--json")

    assert "CUDA provider" in result.json["engine"]
    assert_logits_are_the_cpus(fashion, samples, saved)


@pytest.fixture
def run_on_webgpu(cli):
    """In a process of its own, since the provider chooses its adapter once."""
    settings = {}
    if not (row := listed(cli)["gpu", "ONNX models"])["available"]:
        if platform.machine() != "x86_64":
            pytest.skip(row["detail"])
        if not SWIFTSHADER.exists():
            lacking("gpu", row["detail"])
        settings["VK_ICD_FILENAMES"] = str(SWIFTSHADER)
        settings["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"

    def run(model, *arguments):
        program = [sys.executable, "-c", "from normfold.cli.main import start; start()"]
        command = [*program, "run", model, *arguments, "--device", "gpu", "--json"]
        result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert not settings or result.returncode or "on a software adapter" in result.stdout
        return result

    return run


def test_a_model_runs_on_the_webgpu_provider_and_cpu_ops_are_named(run_on_webgpu, samples):
    model, saved = samples.with_name("net.onnx"), samples.with_name("y.npz")
    text = """
        <ir_version: 10, opset_import: ["": 17]>
        g (float[2,1,28,28] image) => (float[2,1] logits)
        <float[1] gamma = {-9}, float[1] beta = {3}, float[1] mean = {0.4}, float[1] var = {9}> {
            z = BatchNormalization(image, gamma, beta, mean, var)
            small = MaxPool<kernel_shape = [2, 2], strides = [14, 14]>(z)
            logits = Det(small)
        }"""
    onnx.save(onnx.parser.parse_model(text), model)

    result = run_on_webgpu(model, "--inputs", samples, "-o", saved)

    engine = json.loads(result.stdout)["engine"]
    assert "WebGPU provider" in engine
    assert engine.endswith("ops on the CPU (Det)")
    assert_logits_are_the_cpus(model, samples, saved)


def test_a_model_that_the_provider_takes_nothing_of_is_refused(run_on_webgpu, samples):
    model = samples.with_name("net.onnx")
    text = """
        <ir_version: 10, opset_import: ["": 17]>
        g (float[2,1,28,28] image) => (float[2,1] logits) { logits = Det(image) }"""
    onnx.save(onnx.parser.parse_model(text), model)

    result = run_on_webgpu(model, "--inputs", samples)

    assert result.returncode == 2
    assert "takes none of this model's ops (Det)" in result.stderr
