"""Freezing inputs into constants. Canonical form then computes whatever they decide."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder, Tensor
from normfold.runtime.graph.interface import TensorSpec, describe, format_shape, shape_fits
from normfold.runtime.graph.pins import Pin, record_pins
from normfold.runtime.graph.shapes import Shapes
from normfold.runtime.graph.walk import values_of


def resolve_pins(model: ir.Model, given: Mapping[str, ArrayLike], shapes: Shapes) -> dict[str, Pin]:
    """The user's values under the inputs' own names. `shapes` may give their dynamic sizes."""
    specs = [describe(value) for value in model.graph.inputs]
    known = {spec.alias: spec for spec in specs} | {spec.name: spec for spec in specs}
    pins = {}
    for name, value in given.items():
        if (spec := known.get(name)) is None:
            names = ", ".join(f"'{spec.name}'" for spec in specs)
            raise NormfoldError(f"--pin names '{name}', but the model's inputs are {names}.")
        array = _typed(value, spec)
        shape = _shape(spec, array, shapes.get(name, shapes.get(spec.name)))
        pins[spec.name] = Pin(tuple(_numbers(spec, array, shape).tolist()), shape)
    return pins


def _typed(value: ArrayLike, spec: TensorSpec) -> Array:
    try:
        given = np.asarray(value)
    except ValueError:  # Rows of different lengths.
        given = np.empty(0)
    if given.dtype.kind not in "biuf" or not given.size or spec.dtype.kind in "OSU":
        raise NormfoldError(
            f"--pin takes numbers for an input of numbers, not {value!r} for {spec}."
        )
    with np.errstate(all="ignore"):
        held = given.astype(spec.dtype)
    exact = spec.dtype.kind in "biu"
    if not (held == given if exact else np.isfinite(held)).all():
        raise NormfoldError(f"--pin gives {given.tolist()}, which {spec} cannot hold.")
    return held if exact else given.astype(np.float64)


def _shape(spec: TensorSpec, array: Array, given: Sequence[int] | None) -> tuple[int | None, ...]:
    if given is not None:
        if not shape_fits(given, spec.shape):
            raise NormfoldError(f"--shape {format_shape(given)} does not fit the input {spec}.")
        check_shape("--shape", given, MAX_INPUT_ELEMENTS)
        return tuple(given)
    if spec.shape is None:
        return array.shape
    own = (1,) * len(spec.shape) + array.shape
    return tuple(
        size if isinstance(size, int) else count if count > 1 else None
        for size, count in zip(spec.shape, own[array.ndim :], strict=True)
    )


def _numbers(spec: TensorSpec, array: Array, shape: tuple[int | None, ...]) -> Array:
    """One number, one for each place on the last axis, or one for each element."""
    sizes = [size or 1 for size in shape]
    if array.size == 1 or (array.ndim == 1 and array.size in (*sizes[-1:], math.prod(sizes))):
        return array.ravel()
    try:
        return np.broadcast_to(array, sizes).ravel()
    except ValueError:
        raise NormfoldError(
            f"--pin gives {array.size} numbers, which do not fill {spec}. Give one, a row for "
            "its last axis, or all of them."
        ) from None


def pin_inputs(model: ir.Model, pins: Mapping[str, Pin]) -> None:
    """Take these inputs out of the interface, in place. Their tensors keep their names."""
    graph = model.graph
    frozen = [value for value in graph.inputs if value.name in pins]
    free = [v for v in graph.inputs if v not in frozen and not v.is_initializer()]
    if not free:
        raise NormfoldError("--pin leaves the model with no input; leave one free.")
    taken = [value.name for scope in model.graphs() for value in values_of(scope)]
    for value in frozen:
        spec = describe(value)
        pin, b = pins[spec.name], Builder(graph, spec.name, next(iter(graph), None), taken=taken)
        graph.inputs.remove(value)
        graph.initializers.pop(spec.name, None)
        sizes = [_size(b, spec, axis, size, free) for axis, size in enumerate(pin.shape)]
        shape = b.op("Concat", *sizes, axis=0) if None in pin.shape else None
        numbers = pin.array().astype(spec.dtype)
        if shape is None:
            held = b.op("Identity", np.broadcast_to(numbers, [size or 0 for size in pin.shape]))
        else:
            held = b.op("Expand", numbers, shape)
        value.replace_all_uses_with(held, replace_graph_outputs=True)
        held.name, held.type, held.shape = spec.name, value.type, ir.Shape(pin.shape)
    record_pins(model, pins)


def _size(
    b: Builder, spec: TensorSpec, axis: int, size: int | None, free: Sequence[ir.Value]
) -> Tensor:
    """A dynamic size is that of an axis with the same name in an input that stays."""
    if size is not None:
        return np.array([size], np.int64)
    name = spec.shape[axis] if spec.shape else None
    for other in free:
        if name is not None and name in (shape := describe(other).shape or ()):
            # Shape has `start` and `end` only from opset 15.
            return b.op("Gather", b.op("Shape", other), [shape.index(name)])
    raise NormfoldError(f"--pin needs the dynamic sizes of {spec}; give --shape {spec.name}=SIZES.")
