"""Builds an ONNX graph node by node, with every value's type and shape inferred as it is made.

Readings see constants as arrays and computed tensors as values. An array becomes an initializer
only when a node uses it, so parameters such as strides never reach the graph.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from normfold.runtime.base.limits import check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.values import OPSET

Tensor = ir.Value | np.ndarray
Operand = Tensor | float | list[int] | None
"""A number takes the type of the tensors beside it; a list becomes an int64 vector."""

Sizes = tuple[int | None, ...]
T = TypeVar("T")

SAVED_AS = "normfold.saved_as"
"""In a node's `meta`: the name and kind of the Core ML op that it is part of."""

_SHAPE_DATA_LIMIT = 64  # Inference reads the contents of shapes and axes, never of weights.

MALFORMED = (
    ArithmeticError, LookupError, TypeError, ValueError,
    onnx.checker.ValidationError, onnx.shape_inference.InferenceError,
)  # fmt: skip
"""What a reading raises when a file's parameters contradict each other."""


class Unsupported(Exception):
    """Valid Core ML that has no reading. The message completes "op ...", as in "with mode 'x'"."""


def choose(table: Mapping[str, T], key: str, parameter: str) -> T:
    if key not in table:
        raise Unsupported(f"with {parameter} '{key}'")
    return table[key]


def sizes(x: Tensor) -> Sizes:
    """The shape, with None for a flexible size."""
    if x.shape is None:
        raise Unsupported("on a tensor of unknown rank")
    return tuple(size if isinstance(size, int) else None for size in x.shape)


def fixed(shape: Iterable[int | None]) -> list[int]:
    """Sizes that a reading cannot do without."""
    result = list(shape)
    if None in result:
        raise Unsupported("on an axis of flexible size")
    return [size for size in result if size is not None]


def rank(x: Tensor) -> int:
    return len(sizes(x))


def dtype(x: Tensor) -> np.dtype[Any]:
    if isinstance(x, np.ndarray):
        return x.dtype
    assert x.dtype is not None
    return x.dtype.numpy()


def positive(axis: int, count: int) -> int:
    """An axis, counted from the front of `count` axes."""
    if not -count <= axis < count:
        raise ValueError(f"axis {axis} does not exist at rank {count}")
    return axis % count


class Builder:
    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
        self.opset = 0
        """The number in the MIL opset's name, "CoreML7", for the few ops whose meaning changed."""
        self._scope = ""
        self._kind: str | None = None
        self._names: set[str] = set()
        self._node_names: set[str] = set()
        self._fresh: set[ir.Value] = set()
        # Arrays are not hashable; holding each keeps its id from being reused.
        self._constants: dict[int, tuple[Array, ir.Value | str]] = {}

    # Names

    def reserve(self, names: Iterable[str]) -> None:
        """Keep helper values from taking names that the file will use."""
        self._names.update(names)

    def unique(self, name: str) -> str:
        return _claim(self._names, name)

    def begin(self, scope: str, kind: str | None = None) -> None:
        """Start on the op or layer of this name and kind, or on an input or output."""
        self._scope, self._kind = scope, kind
        self._fresh.clear()

    def name(self, x: Tensor, name: str) -> None:
        """Name a result of the current op, unless it is an input that passed straight through."""
        if isinstance(x, np.ndarray):
            self._constants.setdefault(id(x), (x, name))
        elif x in self._fresh:
            self._fresh.remove(x)
            x.name = name
            node = x.producer()
            assert node is not None
            if x is node.outputs[0]:
                node.name = _claim(self._node_names, self._scope)

    def add_output(self, x: Tensor, name: str) -> ir.Value:
        """Make a tensor an output. An inner value that held the name gives it up."""
        value = self.value(x)
        if value.name != name or value.is_initializer():
            if value not in self._fresh:
                value = self.op("Identity", value)
            if any(name == given.name for given in self.graph.inputs):
                name = self.unique(name)
            held = [v for node in self.graph for v in node.outputs if v.name == name]
            if name in self.graph.initializers:
                held.append(self.graph.initializers[name])
            for holder in held:
                holder.name = self.unique(f"{name}/inner")
            value.name = name
        self.graph.outputs.append(value)
        return value

    # Nodes

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, count: int, *inputs: Operand, **attributes: Any) -> list[ir.Value]:
        """A node with `count` outputs."""
        tensors = [x for x in inputs if isinstance(x, Tensor) and dtype(x) != np.bool_]
        values = [self._operand(x, tensors) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        name = _claim(self._node_names, f"{self._scope}/{op_type}")
        outputs = [ir.Value(name=self.unique(name)) for _ in range(count)]
        node = ir.node(op_type, values, attributes, outputs=outputs, name=name)
        node.meta[SAVED_AS] = (self._scope, self._kind)
        _infer(node)
        self.graph.append(node)
        self._fresh.update(outputs)
        return outputs

    def value(self, x: Tensor) -> ir.Value:
        """A tensor as a value of the graph."""
        if isinstance(x, ir.Value):
            return x
        _, known = self._constants.get(id(x), (x, None))
        if isinstance(known, ir.Value):
            return known
        check_shape("A constant", x.shape)
        name = known or self.unique(f"{self._scope}/constant")
        tensor = ir.tensor(np.asarray(x, order="C"), name=name)
        value = ir.val(name, tensor.dtype, x.shape, const_value=tensor)
        self.graph.register_initializer(value)
        self._constants[id(x)] = (x, value)
        return value

    def _operand(self, x: Operand, tensors: Sequence[Tensor]) -> ir.Value | None:
        if x is None:
            return None
        if isinstance(x, list):
            return self.value(np.array(x, np.int64))
        if isinstance(x, Tensor):
            return self.value(x)
        with np.errstate(over="ignore"):
            return self.value(np.array(x, dtype(tensors[0]) if tensors else np.float32))

    # Steps that many readings share. Each leaves no node where it has nothing to do.

    def cast(self, x: Tensor, to: Any) -> Tensor:
        to = np.dtype(to)
        if dtype(x) == to:
            return x
        if isinstance(x, np.ndarray):
            with np.errstate(over="ignore", invalid="ignore"):
                return x.astype(to)
        return self.op("Cast", x, to=int(ir.DataType.from_numpy(to)))

    def reshape(self, x: Tensor, shape: Tensor | list[int]) -> Tensor:
        """As in ONNX, 0 keeps a size and -1 takes what is left."""
        if isinstance(shape, np.ndarray):
            shape = [int(size) for size in shape.ravel()]
        if isinstance(shape, ir.Value):
            y = self.op("Reshape", x, self.cast(shape, np.int64))
            if y.shape is None:
                (count,) = fixed(sizes(shape))
                y.shape = ir.Shape([None] * count)
            return y
        if tuple(shape) == sizes(x):
            return x
        if isinstance(x, np.ndarray) and 0 not in shape:
            return x.reshape(shape)
        y = self.op("Reshape", x, shape)
        before, after = sizes(x), sizes(y)
        if None not in before + after and math.prod(fixed(before)) != math.prod(fixed(after)):
            raise ValueError(f"it reshapes {format_shape(before)} to {format_shape(after)}")
        return y

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        order = [positive(axis, rank(x)) for axis in order]
        if sorted(order) != list(range(rank(x))):
            raise ValueError(f"{order} is no permutation of {rank(x)} axes")
        if order == sorted(order):
            return x
        if isinstance(x, np.ndarray):
            return x.transpose(order)
        return self.op("Transpose", x, perm=order)

    def unsqueeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if not axes:
            return x
        if isinstance(x, np.ndarray):
            return np.expand_dims(x, tuple(axes))
        return self.op("Unsqueeze", x, sorted(positive(i, rank(x) + len(axes)) for i in axes))

    def squeeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if not axes:
            return x
        if isinstance(x, np.ndarray):
            return np.squeeze(x, tuple(axes))
        return self.op("Squeeze", x, sorted(positive(axis, rank(x)) for axis in axes))

    def shape(self, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
        """Sizes as an int64 vector, which is constant where they are."""
        start, end, _ = slice(start, end).indices(rank(x))
        if None not in (part := sizes(x)[start:end]):
            return np.array(part, np.int64)
        return self.op("Shape", x, start=start, end=end)

    def join(self, *parts: Tensor | list[int]) -> Tensor:
        """Integer vectors, end to end."""
        vectors = [np.array(x, np.int64) if isinstance(x, list) else x for x in parts]
        vectors = [self.cast(x, np.int64) for x in vectors]
        if all(isinstance(x, np.ndarray) for x in vectors):
            return np.concatenate([np.asarray(x) for x in vectors])
        return self.op("Concat", *(x for x in vectors if sizes(x) != (0,)), axis=0)


def _claim(taken: set[str], name: str) -> str:
    result, suffix = name, len(taken)
    while result in taken or not result:
        result, suffix = f"{name}_{suffix}", suffix + 1
    taken.add(result)
    return result


def _infer(node: ir.Node) -> None:
    types, data = {}, {}
    for value in node.inputs:
        if value is not None:
            assert value.name is not None
            types[value.name] = ir.serde.serialize_value(value).type
            if value.const_value is not None and value.const_value.size <= _SHAPE_DATA_LIMIT:
                data[value.name] = ir.serde.serialize_tensor(value.const_value)
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    proto = ir.serde.serialize_node(node)
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    for value in node.outputs:
        assert value.name is not None
        value.type = ir.serde.deserialize_type_proto_for_type(inferred[value.name])
        value.shape = ir.serde.deserialize_type_proto_for_shape(inferred[value.name])
        if value.shape is not None:
            check_shape(f"'{value.name}'", sizes(value))
