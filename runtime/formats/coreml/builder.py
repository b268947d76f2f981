"""The builder with which Core ML ops are read. It infers every value's type and shape.

Readings see constants as arrays and computed tensors as values. An array becomes an initializer
only when a node uses it, so parameters such as strides never reach the graph.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.limits import check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.graph import values
from normfold.runtime.graph.builder import Builder, Operand, Tensor
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.values import OPSET, unique_name

Extents = tuple[int | None, ...]
T = TypeVar("T")

SAVED_AS = "normfold.saved_as"
"""In a node's `meta`: the name and kind of the Core ML op that it is part of."""


class Unreadable(Exception):
    """Valid Core ML that has no reading. The message completes "op ...", as in "with mode 'x'"."""


def choose(table: Mapping[str, T], key: str, parameter: str) -> T:
    if key not in table:
        raise Unreadable(f"with {parameter} '{key}'")
    return table[key]


def sizes(x: Tensor) -> Extents:
    """The shape, with None for a flexible size."""
    shape = x.shape if isinstance(x, np.ndarray) else values.sizes(x)
    if shape is None:
        raise Unreadable("on a tensor of unknown rank")
    return shape


def fixed(shape: Iterable[int | None]) -> list[int]:
    """Sizes that a reading cannot do without."""
    result = list(shape)
    if None in result:
        raise Unreadable("on an axis of flexible size")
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


class Decoder(Builder):
    def __init__(self) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
        super().__init__(graph, inferring=True)
        self._main = graph  # It holds all constants, so that every subgraph can read them.
        self.opset = 0
        """The number in the MIL opset's name, "CoreML7", for the few ops whose meaning changed."""
        self._kind: str | None = None
        self._node_names: set[str] = set()
        self._fresh: set[ir.Value] = set()
        # Arrays are not hashable; holding each keeps its id from being reused.
        self._constants: dict[int, tuple[Array, ir.Value | str]] = {}

    # Names

    def begin(self, scope: str, kind: str | None = None) -> None:
        """Start on the op or layer of this name and kind, or on an input or output."""
        self.scope, self._kind = scope, kind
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
                node.name = self._node_name(self.scope)

    def _node_name(self, name: str) -> str:
        self._node_names.add(name := unique_name(name, self._node_names))
        return name

    def add_output(self, x: Tensor, name: str) -> ir.Value:
        """Make a tensor an output. An inner value that held the name gives it up."""
        value = x if isinstance(x, ir.Value) else self.constant(x, f"{name}/constant")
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
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        name = self._node_name(f"{self.scope}/{op_type}")
        outputs = [ir.Value(name=self.unique(name)) for _ in range(count)]
        node = self.node(op_type, inputs, outputs, name, **attributes)
        node.meta[SAVED_AS] = (self.scope, self._kind)
        for value in outputs:
            check_shape(f"'{value.name}'", value.shape.dims if value.shape else ())
        self._fresh.update(outputs)
        return outputs

    def constant(self, array: Array, name: str = "") -> ir.Value:
        """One initializer for each array, under the name that the file gave it, if any."""
        _, known = self._constants.get(id(array), (array, None))
        if not isinstance(known, ir.Value):
            check_shape("A constant", array.shape)
            known = values.add_constant(self._main, known or self.unique(name), array)
            self._constants[id(array)] = (array, known)
        return known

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
            return self.op("Reshape", x, self.cast(shape, np.int64))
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
