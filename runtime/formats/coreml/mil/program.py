"""Walks an ML Program's operations and applies the reading of each."""

import functools
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import MAX_NODES, check_limit
from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml import features
from normfold.runtime.formats.coreml.builder import Decoder, Unreadable, dtype, fixed, sizes
from normfold.runtime.formats.coreml.faults import note_op
from normfold.runtime.formats.coreml.features import Origin, Results, enum_name
from normfold.runtime.formats.coreml.mil.compression import as_array
from normfold.runtime.formats.coreml.mil.control_flow import CONTROL_FLOW
from normfold.runtime.formats.coreml.mil.table import READINGS, Reading
from normfold.runtime.formats.coreml.mil.values import Constants, tensor_type
from normfold.runtime.formats.coreml.refusals import Refusals
from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.interface import ImageSpec, format_shape
from normfold.runtime.graph.packed import PackedForm, remember_packed

_OPSETS = {f"CoreML{number}": number for number in range(5, 10)}  # iOS 15 to iOS 26.

# How a constant becomes an argument, by the annotation of the reading's parameter.
_CONVERSIONS: dict[Any, Callable[[list[Array]], Any]] = {
    bool: lambda arrays: bool(_single_value(arrays).item()),
    int: lambda arrays: int(_single_value(arrays).item()),
    float: lambda arrays: float(_single_value(arrays).item()),
    str: lambda arrays: str(_single_value(arrays).item()),
    list[int]: lambda arrays: [int(number) for array in arrays for number in array.ravel()],
    Array: lambda arrays: _single_value(arrays),
}


def main_function(spec: Any) -> tuple[Any, Any]:
    """The function that a prediction runs, and its block of operations."""
    name = spec.description.defaultFunctionName or "main"
    if name not in spec.mlProgram.functions:
        raise NormfoldError(f"Its program has no function '{name}'.")
    function = spec.mlProgram.functions[name]
    if function.opset not in _OPSETS or function.opset not in function.block_specializations:
        raise NormfoldError(
            f"Its opset is '{function.opset}'; the supported ones are {', '.join(_OPSETS)}."
        )
    return function, function.block_specializations[function.opset]


def read_program(
    b: Decoder,
    spec: Any,
    path: Path,
    inputs: Mapping[str, Tensor],
    origin: Origin,
    refusals: Refusals,
) -> Results:
    function, block = main_function(spec)
    check_limit("The program", sum(1 for _ in _operations(block)), "operations", MAX_NODES)
    b.opset = _OPSETS[function.opset]
    saved = [output.name for op in block.operations for output in op.outputs]
    if len({origin.name(name) for name in [*saved, *inputs]}) < len(saved) + len(inputs):
        raise NormfoldError("Its program gives two tensors the same name.")
    names = {name: b.unique(origin.name(name)) for name in saved}
    walk = _Walk(b, Constants(path), origin, refusals)
    for argument in function.inputs:
        with refusals.reading("input", argument.name):
            b.begin(argument.name)
            is_state = argument.type.HasField("stateType")
            declared = argument.type.stateType.wrappedType if is_state else argument.type
            kind, _ = tensor_type(declared)
            if argument.name not in inputs:
                raise ValueError("the model's description does not list it")
            given = b.cast(inputs[argument.name], kind)
            held = walk.state if is_state else walk.tensors
            held[argument.name] = _conformed(b, given, declared)
    walk.read(block, names)
    results = Results(classes=walk.classes, state=walk.state)
    refusals.check()
    results.outputs = {name: walk.tensors[name] for name in block.outputs if name in walk.tensors}
    for feature in features.description(spec).input:
        if features.is_image(feature):
            results.images[feature.name] = _preprocessing(feature, block, walk)
    return results


def _operations(block: Any) -> Iterator[Any]:
    for op in block.operations:
        yield op
        for inner in op.blocks:
            yield from _operations(inner)


class _Walk:
    """The tensors of a program so far, and what each state now holds, by saved name."""

    def __init__(
        self, b: Decoder, constants: Constants, origin: Origin, refusals: Refusals
    ) -> None:
        self._origin, self._refusals = origin, refusals
        self.state: dict[str, Tensor] = {}
        self.classes: list[str] | list[int] | None = None
        self._depth = 0
        self._b = b
        self._constants = constants
        self.tensors: dict[str, Tensor] = {}
        self._lost: set[str] = set()
        self._graph = b.graph
        self._stored: dict[str, tuple[Array, str] | PackedForm] = {}

    def read(self, block: Any, names: Mapping[str, str]) -> None:
        """`names` are those that the results of the block's ops get in the graph."""
        b = self._b
        for op in block.operations:
            first = self._origin.name(op.outputs[0].name if op.outputs else op.type)
            with self._refusals.reading(op.type, first):
                b.begin(first, op.type)
                if op.type == "classify":
                    self.classes = self.classify(op)
                else:
                    for output, tensor in zip(op.outputs, self.run(op), strict=True):
                        self.tensors[output.name] = tensor = _conformed(b, tensor, output.type)
                        b.name(tensor, names[output.name])
                    self._note_storage(op)
            self.stand_in(op.outputs)

    def _note_storage(self, op: Any) -> None:
        """Remember how weights were compressed, where reading them has expanded them."""

        def typed(value: Any) -> tuple[Array, str]:
            return self._constants.load(value), enum_name(value.type.tensorType, "dataType")

        if op.type == "const":
            kind = enum_name(op.outputs[0].type.tensorType, "dataType")
            if isinstance(array := self.tensors[op.outputs[0].name], np.ndarray):
                self._stored[op.outputs[0].name] = array, kind
        if not op.type.startswith("constexpr_") or op.type == "constexpr_cast":
            return
        arguments: dict[str, tuple[Array, str] | PackedForm] = {
            name: typed(value) for name, value in op.attributes.items() if name != "name"
        }
        for name, argument in op.inputs.items():
            binding = _single_value(argument.arguments)
            if not binding.HasField("value") and binding.name not in self._stored:
                return
            arguments[name] = self._stored.get(binding.name) or typed(binding.value)
        for index, output in enumerate(op.outputs):
            self._stored[output.name] = packed = PackedForm(op.type, arguments, index)
            array = self.tensors[output.name]
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim:
                remember_packed(self._graph, array, packed)

    def _read_nested(self, op: Any, block: Any, given: Sequence[Tensor]) -> list[Tensor]:
        """A block sees the tensors around it, and its own are gone after it."""
        b, outer, scope = self._b, self.tensors, self._b.scope
        saved = (output.name for inner in block.operations for output in inner.outputs)
        self.tensors = outer | {x.name: value for x, value in zip(block.inputs, given, strict=True)}
        self._depth += 1
        try:
            self.read(block, {name: b.unique(self._origin.name(name)) for name in saved})
            self._refusals.check()
            return [self.tensors[name] for name in block.outputs]
        finally:
            self.tensors, self._depth = outer, self._depth - 1
            b.begin(scope, op.type)

    def _use_state(self, op: Any) -> Sequence[Tensor]:
        name = _single_value(op.inputs["input"].arguments).name
        if name not in self.state:
            raise ValueError(f"'{name}' is no state")
        if op.type == "read_state":
            return [self.state[name]]
        if self._depth:
            raise Unreadable("inside a branch or loop")
        self.state[name] = self._bound(_single_value(op.inputs["data"].arguments))
        return []

    def run(self, op: Any) -> Sequence[Tensor]:
        if op.type in ("read_state", "write_state"):
            return self._use_state(op)
        if op.type in CONTROL_FLOW:
            read = functools.partial(self._read_nested, op)
            return CONTROL_FLOW[op.type](self._b, op, read, **self.arguments(op))
        if op.type == "const":
            return [self._constants.load(op.attributes["val"])]
        if op.type not in READINGS:
            raise Unreadable("")
        reading, arguments = READINGS[op.type], {}
        for name, tensors in self.arguments(op).items():
            if name not in (parameters := _parameters(reading)):
                raise Unreadable(f"with the parameter '{name}'")
            arguments[name] = _converted(name, tensors, parameters[name])
        result = reading(self._b, **arguments)
        note_op(self._b, op.type, arguments)
        return [result] if isinstance(result, Tensor) else result

    def arguments(self, op: Any) -> dict[str, list[Tensor]]:
        """Before iOS 18, the `constexpr_` ops carry theirs as attributes."""
        found: dict[str, list[Tensor]] = {
            name: [self._constants.load(value)]
            for name, value in sorted(op.attributes.items())
            if name != "name"
        }
        for name, argument in sorted(op.inputs.items()):
            found[name] = [self._bound(binding) for binding in argument.arguments]
        return found

    def _bound(self, binding: Any) -> Tensor:
        if binding.HasField("value"):
            return self._constants.load(binding.value)
        if binding.name not in self.tensors:
            raise ValueError(f"it reads '{binding.name}', which nothing before it makes")
        return self.tensors[binding.name]

    def classify(self, op: Any) -> list[str] | list[int]:
        """The dictionary output stands for the tensor of probabilities; the label is dropped."""
        arguments = self.arguments(op)
        classes = _converted("classes", arguments["classes"], Array)
        probabilities = _single_value(arguments["probabilities"])
        shape = sizes(probabilities)
        if None not in shape and math.prod(fixed(shape)) != classes.size:
            raise ValueError(f"it has {classes.size} classes for the shape {format_shape(shape)}")
        self.tensors[op.outputs[1].name] = probabilities
        self._lost.add(op.outputs[0].name)
        return list(classes.tolist())

    def stand_in(self, outputs: Sequence[Any]) -> None:
        """Give a refused op's results their declared types, so that later ops can be judged."""
        for output in outputs:
            if output.name not in self.tensors and output.name not in self._lost:
                try:
                    kind, shape = tensor_type(output.type)
                except (Unreadable, NormfoldError):
                    kind, shape = np.dtype(np.float32), ()
                stand_in = ir.val(output.name, ir.DataType.from_numpy(kind), list(shape))
                self.tensors[output.name] = stand_in


@functools.cache
def _parameters(reading: Reading) -> dict[str, Any]:
    """What each parameter must be, apart from None."""
    kinds = {}
    for name, parameter in list(inspect.signature(reading).parameters.items())[1:]:
        kind = parameter.annotation
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = Tensor if ir.Value in typing.get_args(kind) else typing.get_args(kind)[0]
        kinds[name] = kind
    return kinds


def _converted(name: str, tensors: list[Tensor], kind: Any) -> Any:
    if kind == list[Tensor]:
        return tensors
    if kind == Tensor:
        return _single_value(tensors)
    arrays = [tensor for tensor in map(as_array, tensors) if isinstance(tensor, np.ndarray)]
    if len(arrays) < len(tensors):
        raise Unreadable(f"with a computed '{name}'")
    return _CONVERSIONS[kind](arrays)


def _single_value(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"a parameter has {len(tensors)} values where one is needed")
    return tensors[0]


def _conformed(b: Decoder, x: Tensor, declared: Any) -> Tensor:
    """Check a tensor against its declared type, and learn from it the sizes that were unknown."""
    kind, shape = tensor_type(declared)
    if isinstance(x, ir.Value) and x.shape is None:
        x.shape = ir.Shape(shape)
    if {sizes(x), shape} == {(), (1,)}:  # MIL does not always tell these apart.
        x = b.reshape(x, fixed(shape))
    pairs = list(zip(sizes(x), shape, strict=False))
    differs = any(None not in pair and pair[0] != pair[1] for pair in pairs)
    if differs or len(sizes(x)) != len(shape) or dtype(x) != kind:
        raise ValueError(
            f"it is declared as {kind} {format_shape(shape)} "
            f"but is {dtype(x)} {format_shape(sizes(x))}"
        )
    if isinstance(x, ir.Value) and x.shape is not None and x.producer() is not None:
        known = zip(x.shape, shape, strict=True)
        x.shape = ir.Shape([own if size is None else size for own, size in known])
    return x


def _preprocessing(feature: Any, block: Any, walk: _Walk) -> ImageSpec:
    """coremltools writes an image's scale and bias as ops whose names say so."""
    layout = features.layout(feature)
    channels = 1 if layout == "GRAYSCALE" else 3
    steps = {"mul": (1.0,) * channels, "add": (0.0,) * channels}
    for op in block.operations:
        suffix = {"mul": "__scaled__", "add": "__biased__"}.get(op.type)
        if suffix is not None and op.outputs[0].name.startswith(feature.name + suffix):
            amount = walk.arguments(op)["y"][0]
            if isinstance(amount, np.ndarray) and amount.size in (1, channels):
                steps[op.type] = tuple(np.resize(amount, channels).tolist())
    return ImageSpec(layout, steps["mul"], steps["add"])
