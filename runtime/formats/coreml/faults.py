"""The table of ops that Core ML is known to get wrong on a device, each with its source.

Emulation computes what an op is defined to, so it shows none of these. The reader notes them as it
goes, and the writer avoids them all. None has been confirmed by normfold on Apple hardware.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.formats.coreml.builder import Decoder, dtype, rank, sizes
from normfold.runtime.graph.builder import Tensor

_KEY = "normfold.device_faults"
_TOOLS = "https://github.com/apple/coremltools"
_OP_TESTS = f"{_TOOLS}/blob/main/coremltools/converters/mil/mil/ops/tests"

Arguments = Mapping[str, Any]
"""A MIL op's inputs by name: arrays for constants, values for computed tensors, plain settings."""


@dataclass(frozen=True)
class KnownFault:
    """`effect` completes "On a device, ". A `certain` fault shows on every input and unit."""

    name: str
    ops: tuple[str, ...]
    applies: Callable[[Arguments], bool]
    effect: str
    source: str
    certain: bool = False


@dataclass(frozen=True)
class DeviceFault:
    """A known fault in a file; `ops` are the names of the ops that have it."""

    name: str
    ops: list[str]
    effect: str
    source: str
    certain: bool


def _is_half(given: Arguments) -> bool:
    """Only float16 reaches the Neural Engine, and all of a NeuralNetwork may run in it."""
    return bool(given.get("legacy") or dtype(given["x"]) == np.float16)


def _maximum_is_subtracted(x: Tensor) -> bool:
    if not isinstance(x, ir.Value) or (node := x.producer()) is None or node.op_type != "Sub":
        return False
    minuend, subtrahend = node.inputs
    peak = None if subtrahend is None else subtrahend.producer()
    return peak is not None and peak.op_type == "ReduceMax" and peak.inputs[0] is minuend


def _has_base_two(given: Arguments) -> bool:
    x, y = given["x"], given["y"]
    lone = isinstance(x, np.ndarray) and x.size == 1 and x.dtype.kind == "f"
    return bool(lone and x.item() == 2 and isinstance(y, ir.Value))


def _is_integer(given: Arguments) -> bool:
    return isinstance(given["x"], ir.Value) and dtype(given["x"]).kind == "i"


def _has_fractional_factor(given: Arguments) -> bool:
    return any(given.get(f"scale_factor_{side}", 1) % 1 for side in ("height", "width"))


KNOWN_FAULTS = (
    KnownFault(
        "softplus",
        ("softplus", "softplus_parametric"),
        _is_half,
        "softplus, and so Mish, gives 0 above about 10.4 on the Neural Engine",
        f"{_TOOLS}/issues/2687",
    ),
    KnownFault(
        "log_sum_exp",
        ("reduce_log_sum_exp",),
        lambda given: _is_half(given) and not _maximum_is_subtracted(given["x"]),
        "reduce_log_sum_exp gives 0 on the Neural Engine once the sum of exp(x) passes 65,504",
        f"{_TOOLS}/issues/2690",
    ),
    KnownFault(
        "power_of_two",
        ("pow",),
        _has_base_two,
        "pow(2, x) gives x squared",
        f"{_TOOLS}/pull/2742",
        certain=True,
    ),
    KnownFault(
        "integer_linear",
        ("linear",),
        _is_integer,
        "a model with a linear op on integers does not load",
        f"{_TOOLS}/issues/2575",
        certain=True,
    ),
    KnownFault(
        "integer_matmul",
        ("matmul",),
        _is_integer,
        "a matmul of integers may not load, as is reported of integer matrix products",
        f"{_TOOLS}/issues/2575",
    ),
    KnownFault(
        "scalar_gather",
        ("gather",),
        lambda given: (
            rank(given["x"]) == 5
            and isinstance(given["indices"], ir.Value)
            and rank(given["indices"]) == 0
        ),
        "a gather with a computed scalar index on five axes fails in the compiler",
        "https://github.com/microsoft/onnxruntime/pull/28278",
    ),
    KnownFault(
        "batch_norm_3d",
        ("batch_norm",),
        lambda given: rank(given["x"]) == 5,
        "batch_norm on five axes crashes the process",
        f"{_TOOLS}/issues/2572",
    ),
    KnownFault(
        "same_lower_pool",
        ("avg_pool", "max_pool", "l2_pool"),
        lambda given: rank(given["x"]) == 3 and given.get("pad_type") == "same_lower",
        "a 1-D pool with same_lower padding gives wrong numbers",
        f"{_OP_TESTS}/iOS14/test_pool.py (rdar://98852008)",
    ),
    KnownFault(
        "fractional_upsample",
        ("upsample_nearest_neighbor",),
        _has_fractional_factor,
        "upsample_nearest_neighbor by a fractional factor fails on the GPU",
        f"{_OP_TESTS}/iOS15/test_image_resizing.py (rdar://97398448)",
    ),
    KnownFault(
        "wide_squeeze",
        ("squeeze",),
        lambda given: any((sizes(given["x"])[i] or 1) > 1 for i in given.get("axes") or ()),
        "a squeeze that names an axis longer than 1 fails on the CPU",
        f"{_OP_TESTS}/iOS14/test_tensor_transformation.py (rdar://124555262)",
    ),
    KnownFault(
        "flexible_attention_mask",
        ("scaled_dot_product_attention",),
        lambda given: "attn_mask" in given and None in sizes(given["attn_mask"]),
        "scaled_dot_product_attention fails with a mask of flexible size",
        f"{_TOOLS}/blob/main/coremltools/converters/mil/frontend/torch/test/test_torch_ops.py "
        "(rdar://139460266)",
    ),
)


def note_op(b: Decoder, op: str, given: Arguments) -> None:
    """Record the faults of the MIL op that has just been read."""
    for fault in KNOWN_FAULTS:
        if op in fault.ops and fault.applies(given):
            b.graph.meta.setdefault(_KEY, {}).setdefault(fault, []).append(b.scope)


def note_layer(b: Decoder, kind: str, parameters: Any, inputs: list[Tensor]) -> None:
    """The same for a NeuralNetwork's layer. It shares the Neural Engine, not the compiler."""
    if kind == "activation":
        kind = parameters.WhichOneof("NonlinearityType")
    ops = {"softplus": "softplus", "parametricSoftplus": "softplus_parametric"}
    if (op := (ops | {"reduceLogSumExp": "reduce_log_sum_exp"}).get(kind)) is not None:
        note_op(b, op, {"x": inputs[0], "legacy": True})


def device_faults(model: ir.Model) -> list[DeviceFault]:
    """The known faults in the file that a model has just been read from."""
    return [
        DeviceFault(fault.name, ops, fault.effect, fault.source, fault.certain)
        for fault, ops in model.graph.meta.get(_KEY, {}).items()
    ]
