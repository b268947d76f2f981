"""A Mac in which only coremltools' native library, `libcoremlpython`, is replaced.

All of coremltools' Python runs as it would there. The stand-in keeps the rules that the library's
source states (what it accepts, prints and raises), and computes nothing: each test says what Core
ML answers. So it tests normfold's side of the boundary, and says nothing about a device.
"""

import os
import platform
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from coreml_files import ct
from PIL import Image

from normfold.runtime.engines.coreml.compiling import CACHE_VARIABLE

devices, plans = ct.models.compute_device, ct.models.compute_plan
DEVICES = {
    "cpu": devices.MLCPUComputeDevice,
    "gpu": devices.MLGPUComputeDevice,
    "ane": devices.MLNeuralEngineComputeDevice,
}


class Mac:
    """Set `answer` and `structure`; read `compiled`, `loaded` and `given`."""

    def __init__(self, monkeypatch, folder):
        self.version, self.machine, self.devices = "15.1", "arm64", list(DEVICES)
        self.compile_error = self.answer = None
        self.structure = plans.MLModelStructure(None, None, None)
        self.compiled, self.loaded, self.given = [], [], []
        self.cache, self._folder = folder / "cache", folder

        library = SimpleNamespace(_MLModelProxy=_model_proxy(self))
        monkeypatch.setenv(CACHE_VARIABLE, str(self.cache))
        monkeypatch.setattr(platform, "mac_ver", lambda: (self.version, ("",) * 3, self.machine))
        monkeypatch.setattr(platform, "machine", lambda: self.machine)
        monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", library)
        monkeypatch.setattr(ct, "libcoremlpython", library, raising=False)
        for module in (ct.models._compiled_model, devices, plans):
            monkeypatch.setattr(module, "_MLModelProxy", library._MLModelProxy)
        for device in DEVICES.values():
            monkeypatch.setattr(devices, f"_{device.__name__}Proxy", SimpleNamespace)
        monkeypatch.setattr(plans, "_MLComputePlanProxy", SimpleNamespace)
        for module in (ct.models._compiled_model, ct.models.utils):
            monkeypatch.setattr(module, "_macos_version", lambda: (15, 1))

    def compile(self, path):
        os.write(1, b"The compiler lists its inputs and outputs.\n")
        if self.compile_error:
            raise RuntimeError(f'{{\n    NSLocalizedDescription = "{self.compile_error}";\n}}')
        self.compiled.append(path)
        return tempfile.mkdtemp(".mlmodelc", dir=self._folder)


def _model_proxy(mac):
    class ModelProxy:
        compileModel = mac.compile

        def __init__(self, path, units, function, hints, asset):
            assert path.endswith(".mlmodelc") and Path(path).is_dir()
            mac.loaded.append(units)

        def predict(self, data, state):
            assert all(map(_convertible, data.values()))
            mac.given.append(data)
            return mac.answer(**data)

        @staticmethod
        def get_all_compute_devices():
            return [_device(name) for name in mac.devices]

        @staticmethod
        def get_compute_plan(path, units):
            assert Path(path).is_dir() and units in ct.ComputeUnit.__members__
            proxy = SimpleNamespace(
                model_structure=mac.structure,
                get_compute_device_usage_for_mlprogram_operation=lambda op: op.__proxy__.usage,
                get_compute_device_usage_for_neuralnetwork_layer=lambda op: op.__proxy__.usage,
                get_estimated_cost_for_mlprogram_operation=lambda op: op.__proxy__.cost,
            )
            return plans.MLComputePlan(proxy)

    return ModelProxy


def _convertible(value):
    if isinstance(value, float):
        return True
    if isinstance(value, Image.Image):
        return value.mode in ("RGB", "RGBA", "L", "F")
    usable = value.ndim and value.flags.writeable and value.flags.c_contiguous
    return usable and value.dtype in (np.float32, np.float64, np.int32, np.int8)


def _device(name):
    return DEVICES[name](SimpleNamespace())


def _placed(units, cost=None):
    """`units` names the devices that support an op, the preferred one first."""
    able = [_device(name) for name in units.split()]
    usage = plans.MLComputePlanDeviceUsage(able[0], able) if able else None
    return SimpleNamespace(usage=usage, cost=cost and plans.MLComputePlanCost(cost))


def program_plan(*ops):
    """Each op is (name, kind, units, cost)."""
    operations = [
        plans.MLModelStructureProgramOperation(
            {}, kind, [plans.MLModelStructureProgramNamedValueType(name, None)], [], _placed(*rest)
        )
        for name, kind, *rest in ops
    ]
    block = plans.MLModelStructureProgramBlock([], operations, [])
    functions = {"main": plans.MLModelStructureProgramFunction([], block)}
    return plans.MLModelStructure(None, plans.MLModelStructureProgram(functions), None)


def network_plan(*layers):
    """Each layer is (name, kind, units)."""
    placed = [
        plans.MLModelStructureNeuralNetworkLayer(name, kind, [], [], _placed(units))
        for name, kind, units in layers
    ]
    return plans.MLModelStructure(plans.MLModelStructureNeuralNetwork(placed), None, None)


def pipeline_plan(*stages):
    named = [(f"model{number}", stage) for number, stage in enumerate(stages)]
    return plans.MLModelStructure(None, None, plans.MLModelStructurePipeline(named))
