"""Activations that a graph rounds to a fixed grid, and the same graph without that rounding."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import alias, discard, make_names_unique
from normfold.runtime.graph.ops import SELECTIONS, SIZE_READERS
from normfold.runtime.graph.values import constant, is_constant, is_read, op, operand

_ON_CODES = SELECTIONS | {"MaxPool", "Resize"}


@dataclass(frozen=True)
class RoundedActivation:
    """Its `codes` are only moved about, until the `dequantisers` read them on the same grid.

    That grid runs from `low` to `high`.
    """

    quantiser: ir.Node
    codes: list[ir.Value]
    dequantisers: list[ir.Node]
    low: float
    high: float

    def lift(self, low: float = -np.inf, high: float = np.inf) -> None:
        """Hand on the exact numbers, within these bounds."""
        x, b = self.quantiser.inputs[0], builder_before(self.quantiser)
        assert x is not None
        kind = x.dtype or ir.DataType.FLOAT
        if (low, high) == (0, np.inf):
            x = b.op("Relu", x, like=x)
        elif np.isfinite([low, high]).any():
            x = b.op("Clip", x, *(np.array(end, kind.numpy()) for end in (low, high)), like=x)
        for value in self.codes:
            value.type = ir.TensorType(kind)  # A clone shares the old one.
        self.codes[0].replace_all_uses_with(x)
        discard(self.codes[:1])
        for node in self.dequantisers:
            assert node.inputs[0] is not None
            alias(node.outputs[0], node.inputs[0])


def rounded_activations(graph: ir.Graph) -> list[RoundedActivation]:
    quantisers = (node for node in graph.all_nodes() if op(node) == "QuantizeLinear")
    return [found for node in quantisers if (found := _follow(node)) is not None]


def without_rounding(model: ir.Model) -> None:
    """Each grid's ends stay, since a quantiser may stand for the ReLU before it."""
    for found in rounded_activations(model.graph):
        found.lift(found.low, found.high)
    make_names_unique(model)


def _follow(quantiser: ir.Node) -> RoundedActivation | None:
    if is_constant(quantiser.inputs[0]) or (grid := _grid(quantiser)) is None:
        return None
    codes, ends = [quantiser.outputs[0]], []
    for value in codes:
        if value.is_graph_output():
            return None
        for reader, slot in value.uses():
            if op(reader) == "DequantizeLinear" and _grid(reader) == grid:
                ends.append(reader)
            elif op(reader) in _ON_CODES and slot == 0:
                results = reader.outputs if op(reader) == "Split" else reader.outputs[:1]
                codes += filter(is_read, results)
            elif op(reader) not in SIZE_READERS:
                return None
    zero = operand(quantiser, 2)
    kind = (zero.dtype if zero else codes[0].dtype) or ir.DataType.UINT8
    if not ends or not kind.is_integer():
        return None
    low, high = ((end - grid[1]) * grid[0] for end in (kind.min, kind.max))
    return RoundedActivation(quantiser, codes, ends, float(low), float(high))


def _grid(node: ir.Node) -> tuple[float, float] | None:
    """The step and the zero point, if there is one of each."""
    given = operand(node, 2)
    step, zero = constant(node.inputs[1]), np.zeros(1) if given is None else constant(given)
    if step is None or zero is None or (step.size, zero.size) != (1, 1) or not step.item() > 0:
        return None
    return float(step.item()), float(zero.item())
