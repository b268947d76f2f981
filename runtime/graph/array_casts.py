"""Casting weights between float32 and float16, which NumPy does a number at a time."""

import functools
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import IR_VERSION

_LARGE = 1 << 14  # Below this, a call costs more than it saves.


def cast_array(array: Array, dtype: DTypeLike) -> Array:
    """As `astype` with no needless copy. What float16 cannot hold becomes infinite, silently."""
    wanted = np.dtype(dtype)
    if array.size >= _LARGE and {array.dtype, wanted} == {np.dtype("f2"), np.dtype("f4")}:
        (result,) = _session(array.dtype, wanted).run(None, {"x": np.ascontiguousarray(array)})
        return np.asarray(result)
    with np.errstate(over="ignore"):
        return array.astype(wanted, copy=False)


@functools.cache
def _session(given: np.dtype[Any], wanted: np.dtype[Any]) -> Any:
    import onnxruntime

    make = onnx.helper
    source, target = map(make.np_dtype_to_tensor_dtype, (given, wanted))
    graph = make.make_graph(
        [make.make_node("Cast", ["x"], ["y"], to=target)],
        "cast",
        [make.make_tensor_value_info("x", source, None)],
        [make.make_tensor_value_info("y", target, None)],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
