"""Running a Core ML file on Apple's runtime, with the names and arrays of the emulation."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.coreml import compute_plan
from normfold.runtime.engines.coreml.compiling import compiled_model
from normfold.runtime.engines.coreml.lending import lent
from normfold.runtime.engines.coreml.native_state import NativeState
from normfold.runtime.formats.coreml import apple, features, package
from normfold.runtime.formats.coreml.read import has_implied_batch
from normfold.runtime.graph.interface import (
    TensorSpec,
    class_names,
    format_shape,
    input_specs,
    output_specs,
)
from normfold.runtime.graph.shape_limits import BATCH, check_feeds
from normfold.runtime.graph.state import state_pairs

# Core ML cannot be kept off the CPU: it runs there whatever the chosen unit cannot.
_UNITS = {"auto": "ALL", "cpu": "CPU_ONLY", "gpu": "CPU_AND_GPU", "ane": "CPU_AND_NE"}
_HARDWARE = {"gpu": "GPU", "ane": compute_plan.NEURAL_ENGINE}
_STDOUT = 1


def macos_version() -> tuple[int, ...]:
    """Empty on other systems."""
    return tuple(int(part) for part in platform.mac_ver()[0].split(".") if part)


def why_unavailable() -> str | None:
    if not macos_version():
        return "Core ML needs macOS"
    if macos_version() < (12,):
        return "Core ML packages need macOS 12 or later"
    if not hasattr(apple.coremltools(), "libcoremlpython"):
        return "this coremltools has no native library; install it from a wheel"
    return None


def has_plans() -> bool:
    """Whether Core ML can say which unit runs each op."""
    return macos_version() >= compute_plan.FIRST_MACOS and why_unavailable() is None


def compute_units(device: str) -> Any:
    """The `ComputeUnit` for a device that this Mac has."""
    ct = apple.coremltools()
    if device == "ane" and (platform.machine() != "arm64" or macos_version() < (13,)):
        raise NormfoldError("Choosing the Neural Engine needs Apple silicon and macOS 13 or later.")
    if device in _HARDWARE and macos_version() >= (14,):
        present = ct.models.compute_device.MLComputeDevice.get_all_compute_devices()
        if (name := _HARDWARE[device]) not in map(compute_plan.unit_name, present):
            raise NormfoldError(f"Core ML finds no {name} on this Mac; choose another device.")
    return ct.ComputeUnit[_UNITS[device]]


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Give a failure of Apple's runtime as one message, and nothing else of what it says."""
    try:
        with apple.quiet(), _without_stdout():
            yield
    except NormfoldError:
        raise
    except Exception as error:  # The bridge raises RuntimeError, ValueError and bare Exception.
        raise NormfoldError(f"Core ML cannot {action}: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Apple's compiler prints from native code, which would end up inside `--json` output."""
    original = os.dup(_STDOUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDOUT)
        yield
    finally:
        os.dup2(original, _STDOUT)
        os.close(original)


def _load(path: Path, spec: Any, device: str) -> Any:
    with reporting(f"load '{path}'"):
        units, compiled = compute_units(device), compiled_model(path)
        if device in _HARDWARE and has_plans():
            used = {op.unit for op in compute_plan.planned_ops(compiled, spec, units)}
            if used and _HARDWARE[device] not in used:
                raise NormfoldError(
                    f"Core ML would run none of '{path}' on the {_HARDWARE[device]}. "
                    "`normfold inspect` shows its plan; leave the device out to follow it."
                )
        return apple.coremltools().models.CompiledMLModel(str(compiled), units)


def load_native(path: Path, model: ir.Model, device: str) -> Callable[[Tensors], dict[str, Array]]:
    """`model` is what `read_coreml` gives for the file. Float16 results come back as float32."""
    spec = package.read_spec(path)
    described = features.description(spec)
    by_name = {feature.name: feature for feature in [*described.input, *described.output]}
    inputs, outputs, classes = input_specs(model), output_specs(model), class_names(model)
    pairs = state_pairs(model)
    one_by_one, values = has_implied_batch(spec), list(model.graph.inputs)
    runtime = _load(path, spec, device)
    with reporting(f"make the state of '{path}'"):
        state = NativeState(runtime, [s for s in inputs if s.name in pairs], pairs)
    inputs = [s for s in inputs if s.name not in pairs]
    outputs = [s for s in outputs if s.name not in pairs.values()]

    def predict(feeds: Tensors) -> dict[str, Array]:
        given = {
            (name := s.alias or s.name): _to_apple(feeds[s.name], by_name[name], one_by_one)
            for s in inputs
        }
        try:
            with lent(given.values()):
                results, following = state.predict(given, feeds)
        except Exception as error:
            raise NormfoldError(f"Core ML fails on these inputs: {_one_line(error)}") from error
        return following | {
            s.name: _from_apple(results[name := s.alias or s.name], s, by_name[name], classes)
            for s in outputs
        }

    def run(feeds: Tensors) -> dict[str, Array]:
        check_feeds(values, feeds)
        if not one_by_one:
            return predict(feeds)
        count = len(feeds[inputs[0].name])
        rows = [predict({s.name: feeds[s.name][i : i + 1] for s in inputs}) for i in range(count)]
        return {s.name: np.concatenate([row[s.name] for row in rows]) for s in outputs}

    return run


def _to_apple(array: Array, feature: Any, implied_batch: bool) -> Any:
    if feature.type.HasField("doubleType"):
        return float(array)
    if not features.is_image(feature):
        kind = features.feature_dtype(feature)
        # A copy, since the bridge wants a buffer that it may write to. It takes no float16.
        plain = np.float32 if kind.kind == "f" else kind
        return np.array(array[0] if implied_batch else array, plain, order="C", ndmin=1)
    from PIL import Image

    if not features.holds_bytes(feature):
        return Image.fromarray(array[0, 0].astype(np.float32))
    pixels = array[0, ::-1] if features.layout(feature) == "BGR" else array[0]  # PIL is always RGB.
    whole = np.clip(pixels, 0, 255).round()
    if not np.allclose(whole, pixels, rtol=0, atol=1e-3):
        raise NormfoldError(
            f"Input '{feature.name}' is an image: Core ML takes only whole numbers from 0 to 255."
        )
    rows = np.moveaxis(whole.astype(np.uint8), 0, -1)
    return Image.fromarray(np.ascontiguousarray(rows[..., 0] if len(pixels) == 1 else rows))


def _from_apple(
    result: Any, spec: TensorSpec, feature: Any, classes: list[str] | list[int] | None
) -> Array:
    if isinstance(result, Mapping):
        if classes is None or len(result) != len(classes):
            raise NormfoldError(
                f"Core ML gives '{spec.name}' by class name, and some classes share a name."
            )
        array = np.array([result[name] for name in classes])
    elif features.is_image(feature):
        array = np.moveaxis(np.atleast_3d(np.asarray(result))[..., :3], -1, 0)  # No alpha.
        array = array[None, ::-1] if features.layout(feature) == "BGR" else array[None]
    elif isinstance(result, str):
        raise NormfoldError(f"Core ML gives only this classifier's label, not '{spec.name}'.")
    else:
        array = np.asarray(result)
    kind = np.float32 if spec.dtype == np.float16 else spec.dtype
    return _shaped(array.astype(kind, copy=False), spec)


def _shaped(array: Array, spec: TensorSpec) -> Array:
    """Core ML adds and drops axes of size 1 in front, and behind for legacy networks."""
    if spec.shape is None:
        return array
    shape = [1 if size == BATCH else size for size in spec.shape]
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if sizes.count(-1) > 1 or not array.size:
        sizes = list(((1,) * len(sizes) + array.shape)[-len(sizes) :])
    try:
        return array.reshape(sizes)
    except ValueError:
        raise NormfoldError(
            f"Core ML gives '{spec.name}' the shape {format_shape(array.shape)}, but normfold "
            f"reads it as {format_shape(spec.shape)}."
        ) from None
