"""The one way to make ONNX nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.inference import infer, set_type
from normfold.runtime.graph.values import OPSET, add_constant, label, unique_name

Tensor = ir.Value | np.ndarray
Operand = Tensor | float | Sequence[int] | None
"""An array keeps its type, a number takes that of the tensors beside it, and a sequence becomes
an int64 vector. None leaves an optional input out."""


class Builder:
    """Adds nodes to a graph, in order, in front of the node `before` or else at the end.

    Names start with `scope`, and differ from each other and from those `taken`. A pass that does
    not list the graph's names there ends with `make_names_unique`. With `inferring`, each result
    gets its type and shape as it is made.
    """

    def __init__(
        self,
        graph: ir.Graph,
        scope: str = "",
        before: ir.Node | None = None,
        *,
        taken: Iterable[str | None] = (),
        inferring: bool = False,
    ) -> None:
        self.graph, self.scope, self.inferring = graph, scope, inferring
        self._before = before
        self._after: ir.Node | None = None
        self.names = set(taken)

    def move_after(self, value: ir.Value) -> "Builder":
        """Go on at the first place where a value of this graph can be read."""
        self._after = value.producer()
        self._before = next(iter(self.graph), None) if self._after is None else None
        return self

    def unique(self, name: str) -> str:
        """Claim this name or, if it is taken, one like it."""
        self.names.add(name := unique_name(name, self.names))
        return name

    def op(
        self,
        op_type: str,
        *inputs: Operand,
        name: str | None = None,
        like: ir.Value | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """The result of a new node. Both are called `name`; `like` lends its type and shape."""
        result = ir.Value(name=self.unique(name or f"{self.scope}.{op_type}"))
        if like is not None:
            set_type(result, like.type, like.shape)
        self.node(op_type, inputs, [result], result.name, **attributes)
        return result

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        outputs: Sequence[ir.Value],
        name: str | None,
        /,
        **attributes: Any,
    ) -> ir.Node:
        """A new node that makes the given values. An attribute of None is left out."""
        values = [self._operand(x, inputs, f"{name}.{slot}") for slot, x in enumerate(inputs)]
        node = ir.node(op_type, values, attributes, outputs=outputs, name=name)
        if self.inferring:
            infer(node, self.graph.opset_imports.get("", OPSET))
        self._place(node)
        return node

    def _place(self, node: ir.Node) -> None:
        if self._after is not None:
            self._after.append(node)
            self._after = node
        elif self._before is not None:
            self._before.prepend(node)
        else:
            self.graph.append(node)

    def constant(self, array: np.ndarray, name: str = "") -> ir.Value:
        return add_constant(self.graph, self.unique(name or f"{self.scope}.constant"), array)

    def _operand(self, x: Operand, beside: Sequence[Operand], name: str) -> ir.Value | None:
        if x is None or isinstance(x, ir.Value):
            return x
        if not isinstance(x, np.ndarray):
            with np.errstate(over="ignore"):
                x = np.array(x, np.int64 if isinstance(x, Sequence) else self._number_type(beside))
        return self.constant(x, name)

    def _number_type(self, operands: Sequence[Operand]) -> np.dtype[Any]:
        """The type of the first operand that has one other than bool, or else float32."""
        for x in operands:
            if isinstance(x, Tensor) and x.dtype is not None:
                kind = x.dtype if isinstance(x, np.ndarray) else x.dtype.numpy()
                if kind != np.bool_:
                    return kind
        return np.dtype(np.float32)


def builder_before(node: ir.Node, scope: str = "") -> Builder:
    assert isinstance(node.graph, ir.Graph)
    return Builder(node.graph, scope or label(node), node)


def builder_after(value: ir.Value, scope: str = "") -> Builder:
    assert value.graph is not None
    return Builder(value.graph, scope or str(value.name)).move_after(value)
