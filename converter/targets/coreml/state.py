"""Binding a graph's pairs of an input and an output to Core ML's state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Var
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.interface import TensorSpec, format_shape


def placeholder(spec: TensorSpec) -> Any:
    half = mil.mil_type(np.dtype(np.float16))
    return mil.language().Builder.state_tensor_placeholder(spec.shape or (1,), half)


def read(given: Var) -> Var:
    """The numbers of an input, whether it is state or not."""
    language = mil.language()
    is_state = language.types.is_state(given.sym_type)
    return language.Builder.read_state(input=given) if is_state else given


def write(graph: ir.Graph, pairs: Mapping[str, str], inputs: list[Var], outputs: list[Var]) -> None:
    """Store the new state, after all has been computed from the old."""
    states = {value.name: var for value, var in zip(graph.inputs, inputs, strict=True)}
    results = {value.name: var for value, var in zip(graph.outputs, outputs, strict=True)}
    for name, output in pairs.items():
        shape, x = list(states[name].shape), results[output]
        found = sizes.known(x)
        if len(found) != len(shape) or any(
            a not in (None, b) for a, b in zip(found, shape, strict=True)
        ):
            raise NormfoldError(
                f"Cannot make state of '{name}', of shape {format_shape(shape)}: "
                f"'{output}' has the shape {format_shape(found)}."
            )
        x = sizes.reshape(mil.cast(x, np.float16), shape)
        mil.language().Builder.coreml_update_state(state=states[name], value=x)
